"""`demo`: the same noise through a pretrained model, with exact and with quantized attention."""

import argparse
import math
from pathlib import Path

import torch
from PIL import Image, ImageDraw

from .. import backends, patch_diffusers
from ..utils.files import replacing
from .options import CommandError, output_of_type
from .pipelines import add_model_arguments, generate, load_pipeline

# A 35-million-parameter UNet whose attention has one head of 256 channels.
DEFAULT_MODEL = "google/ddpm-cifar10-32"
DEFAULT_MODEL_IMAGES = 4
DEFAULT_MODEL_STEPS = 25
MOST_ROWS = 8
SMALLEST_SIDE = 128
MARGIN = 8
CAPTION_HEIGHT = 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--model",
        default=DEFAULT_MODEL,
        help="a diffusers pipeline's Hugging Face name or folder (default: %(default)s)",
    )
    add_model_arguments(parser)
    parser.add_argument("--backend", help="of sageattn (default: the best for the device)")
    parser.add_argument(
        "--out",
        type=output_of_type(".png"),
        default="demo.png",
        metavar="PNG",
        help="for the side-by-side picture (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        backend, precision = backends.select(args.device, args.backend)
    except ValueError as error:
        raise CommandError(error) from error
    if args.device.type == "cpu":
        print(f"No GPU in use: the {backend} backend shows the kernels' error, not their speed.")

    pipe = load_pipeline(args.model, args)
    if args.model == DEFAULT_MODEL:
        from diffusers import DDIMScheduler

        # The model's own sampler leaves noise in the images unless it gets hundreds of steps.
        pipe.scheduler = DDIMScheduler.from_config(pipe.scheduler.config)
        args.steps = args.steps or DEFAULT_MODEL_STEPS
        args.images = args.images or DEFAULT_MODEL_IMAGES
    exact = _sample(pipe, args, "exact")
    with patch_diffusers(pipe, always=True, backend=args.backend) as patch:
        quantized = _sample(pipe, args, "quantized")
    _save_side_by_side({"exact": exact, "quantized": quantized}, args.out)

    left = ", ".join(f"{count} ({reason})" for reason, count in patch.stats.exact.items())
    print(f"Backend: {backend}, {precision}")
    print(f"Attention calls: {patch.stats.quantized} quantized, {left or 0} left to torch")
    print(f"PSNR against exact attention: {psnr(quantized, exact):.1f} dB, in {args.dtype}")
    print(f"Wrote {args.out}")
    if not patch.stats.quantized:
        raise CommandError(f"no attention call of {args.model!r} ran quantized")
    return 0


def psnr(images: torch.Tensor, expected: torch.Tensor) -> float:
    """The peak signal-to-noise ratio in decibels, for values in 0..1."""
    squared_error = float((images.double() - expected.double()).square().mean())
    return -10 * math.log10(squared_error) if squared_error else math.inf


def _sample(pipe: object, args: argparse.Namespace, label: str) -> torch.Tensor:
    print(f"Sampling with {label} attention", flush=True)
    # cuDNN would round float32 convolutions to TF32, and add its own noise to the comparison.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        try:
            return generate(pipe, args)
        except ValueError as error:  # how a pipeline refuses a size or a number of steps
            raise CommandError(f"cannot sample from {args.model!r}: {error}") from error


def _save_side_by_side(columns: dict[str, torch.Tensor], path: Path) -> None:
    """Save a captioned column for each run. A video or a large batch is sampled evenly."""
    count, height, width, _ = next(iter(columns.values())).shape
    shown = range(0, count, math.ceil(count / MOST_ROWS))
    zoom = math.ceil(SMALLEST_SIDE / min(height, width))
    step_x, step_y = zoom * width + MARGIN, zoom * height + MARGIN
    size = (MARGIN + len(columns) * step_x, CAPTION_HEIGHT + len(shown) * step_y)
    sheet = Image.new("RGB", size, "white")
    for column, (caption, images) in enumerate(columns.items()):
        left = MARGIN + column * step_x
        ImageDraw.Draw(sheet).text((left, MARGIN - 2), caption, fill="black")
        for row, index in enumerate(shown):
            pixels = (255 * images[index]).round().clamp(0, 255).byte().squeeze(-1).numpy()
            tile = Image.fromarray(pixels).resize(
                (zoom * width, zoom * height), Image.Resampling.NEAREST
            )
            sheet.paste(tile, (left, CAPTION_HEIGHT + row * step_y))
    with replacing(path) as draft:
        sheet.save(draft, "PNG")
