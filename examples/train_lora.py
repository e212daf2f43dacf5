"""Teaches a small diffusion model to draw striped discs, with 8-bit attention in both directions.

    python examples/train_lora.py                  # a LoRA on the attention layers; needs peft
    python examples/train_lora.py --full           # all weights
    python examples/train_lora.py --full --exact   # the same seeds, with torch's attention

It prints the loss on images that it does not train on. A GPU takes under a minute.
"""

import argparse

import torch
from diffusers import DDPMScheduler, UNet2DModel
from torch import Tensor

from sageattn256 import patch_diffusers

MODEL = "google/ddpm-cifar10-32"


def striped_discs(count: int, generator: torch.Generator) -> Tensor:
    """Images of 32 x 32 pixels that look like nothing in CIFAR-10."""

    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        size = (count, channels, 1, 1)
        return low + (high - low) * torch.rand(size, generator=generator, device=generator.device)

    x = torch.linspace(-1, 1, 32, device=generator.device)
    y = x[:, None]
    inside = (x - uniform(-0.4, 0.4)).hypot(y - uniform(-0.4, 0.4)) < uniform(0.4, 0.8)
    angle = uniform(0, torch.pi)
    stripes = (uniform(8, 20) * (x * angle.cos() + y * angle.sin())).sin().sign()
    return torch.where(inside, stripes * uniform(-1, 1, 3), uniform(-1, 1, 3))


def denoising_loss(
    unet: UNet2DModel, scheduler: DDPMScheduler, count: int, generator: torch.Generator
) -> Tensor:
    images = striped_discs(count, generator)
    noise = torch.empty_like(images).normal_(generator=generator)
    times = torch.randint(len(scheduler), (count,), generator=generator, device=images.device)
    with torch.autocast(images.device.type, torch.bfloat16, enabled=images.is_cuda):
        predicted = unet(scheduler.add_noise(images, noise, times), times).sample
    return torch.nn.functional.mse_loss(predicted.float(), noise)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a name or a folder (default: %(default)s)")
    parser.add_argument("--full", action="store_true", help="train all weights, not a LoRA")
    parser.add_argument("--exact", action="store_true", help="leave attention to torch")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args(arguments)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(args.seed)
    unet = UNet2DModel.from_pretrained(args.model)
    scheduler = DDPMScheduler.from_pretrained(args.model)
    if not args.full:
        from peft import LoraConfig, inject_adapter_in_model

        layers = ["to_q", "to_k", "to_v", "to_out.0"]
        inject_adapter_in_model(LoraConfig(r=8, lora_alpha=8, target_modules=layers), unet)
    unet.to(device)
    # These layers have 256 tokens at most, where torch is faster, so they need `always`.
    patch = None if args.exact else patch_diffusers(unet, train=True, always=True)

    weights = [weight for weight in unet.parameters() if weight.requires_grad]
    optimizer = torch.optim.Adam(weights, lr=5e-5 if args.full else 2e-3, fused=True)
    decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, args.steps)
    data = torch.Generator(device).manual_seed(args.seed)
    for step in range(args.steps + 1):
        if step % 25 == 0 or step == args.steps:
            held_out = torch.Generator(device).manual_seed(args.seed + 1)
            with torch.no_grad():
                loss = denoising_loss(unet, scheduler, 16 * args.batch, held_out)
            print(f"step {step:4}: held-out loss {loss:.6f}", flush=True)
        if step < args.steps:
            denoising_loss(unet, scheduler, args.batch, data).backward()
            optimizer.step()
            optimizer.zero_grad()
            decay.step()
    if patch is not None:
        print(patch.stats)


if __name__ == "__main__":
    main()
