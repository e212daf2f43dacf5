"""The sizes that the benchmark measures, and random inputs for them."""

from dataclasses import dataclass, replace

import torch

from ..capture import Capture


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    tokens: int
    head_dim: int
    keys: int | None = None  # None means as many as the queries
    causal: bool = False
    name: str = ""

    @classmethod
    def parse(cls, text: str) -> "Shape":
        parts = [part.strip() for part in text.strip("() ").split(",")]
        causal = parts[-1] == "causal"
        sizes = [int(part) if part.isdecimal() else 0 for part in parts[: -1 if causal else None]]
        if len(sizes) not in (4, 5) or 0 in sizes:
            raise ValueError(
                "expected BATCH,HEADS,TOKENS,HEAD_DIM[,KEYS][,causal] with positive sizes,"
                f" got {text!r}"
            )
        if sizes[3] > 256:
            raise ValueError(f"head_dim is at most 256, got {sizes[3]} in {text!r}")
        return cls(sizes[0], sizes[1], sizes[2], sizes[3], sizes[4] if sizes[4:] else None, causal)

    def __str__(self) -> str:
        sizes = (self.batch, self.heads, self.tokens, self.head_dim)
        keys = f", {self.keys} keys" if self.keys else ""
        return f"{self.name} {sizes}{keys}{', causal' if self.causal else ''}".strip()

    def longer(self, factor: int) -> "Shape":
        return replace(self, tokens=self.tokens * factor, keys=self.keys and self.keys * factor)

    def inputs(self, device: torch.device) -> Capture:
        """Seeded Gaussian bfloat16, as HND views of NHD memory, as diffusers passes them."""
        generator = torch.Generator(device).manual_seed(0)
        # Turing has no bfloat16 products, so torch would be timed on its slow path.
        turing = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
        dtype = torch.float16 if turing else torch.bfloat16

        def normal(tokens: int) -> torch.Tensor:
            size = (self.batch, tokens, self.heads, self.head_dim)
            values = torch.randn(size, generator=generator, device=device, dtype=dtype)
            return values.transpose(1, 2)

        keys = self.keys or self.tokens
        q, k, v = normal(self.tokens), normal(keys), normal(keys)
        return Capture(q, k, v, is_causal=self.causal, layer=str(self))


AURAFLOW = Shape(2, 12, 4360, 256, name="AuraFlow 1024 px")
MODELS = [
    AURAFLOW,
    Shape(2, 12, 9480, 256, name="AuraFlow 1536 px"),
    Shape(1, 18, 16384, 256, name="Ideogram 4"),
    Shape(16, 8, 8192, 256, causal=True),
    Shape(1, 24, 4608, 128, name="Flux"),
    Shape(1, 32, 4608, 128, name="Qwen-Image 2.1"),
    Shape(1, 40, 32760, 128, name="Wan 480p"),
    Shape(1, 56, 37760, 128, name="MiniMax-H3"),
    Shape(2, 10, 4096, 64, name="SDXL"),
    Shape(2, 30, 17776, 64, name="CogVideoX"),
]
GRID = [
    Shape(1, heads, tokens, head_dim)
    for head_dim in (64, 128, 256)
    for heads in (16, 32)
    for tokens in (1024, 2048, 4096, 8192)
]
# Shapes at which quantizing barely pays, or does not: small images and short cross-attention.
SMALL = [
    Shape(2, 10, 4096, 64, name="SDXL"),
    Shape(2, 20, 1024, 64, name="SDXL"),
    Shape(2, 10, 4096, 64, keys=77, name="SDXL"),
    Shape(2, 20, 1024, 64, keys=77, name="SDXL"),
    Shape(2, 8, 4096, 40, name="SD 1.5"),
    Shape(2, 8, 256, 160, name="SD 1.5"),
    Shape(1, 40, 32760, 128, keys=512, name="Wan 480p"),
]
WIDE = Shape(1, 32, 8192, 256)
