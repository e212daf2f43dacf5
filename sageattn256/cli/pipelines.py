"""Loading and running a diffusers pipeline from command-line arguments."""

import argparse
import inspect
import os
import warnings
from typing import Any

import torch

from .options import CommandError, add_device_argument, positive

# DDPM's own default of 1,000 steps would take an hour on a CPU.
MOST_DEFAULT_STEPS = 50
DEFAULT_PROMPT = "a lighthouse on a rocky coast at dusk"
CHECKPOINT_SUFFIXES = (".safetensors", ".sft", ".ckpt", ".gguf", ".pt", ".pth", ".bin")


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", help=f"for models that take one (default: {DEFAULT_PROMPT!r})")
    parser.add_argument(
        "--steps",
        type=positive,
        help=f"denoising steps (default: the pipeline's own, at most {MOST_DEFAULT_STEPS})",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the noise (default: %(default)s)")
    parser.add_argument("--images", type=positive, help="how many, in one batch")
    parser.add_argument("--height", type=positive, help="in pixels (default: the pipeline's own)")
    parser.add_argument("--width", type=positive, help="in pixels (default: the pipeline's own)")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        default="float32",
        help="of the model's weights (default: %(default)s)",
    )
    add_device_argument(parser)


def load_pipeline(model: str, args: argparse.Namespace) -> Any:
    """The pipeline with this Hugging Face name or in this folder, on `args.device`."""
    if os.path.isfile(model) or model.lower().endswith(CHECKPOINT_SUFFIXES):
        raise CommandError(
            f"{model!r} names a single file, and this needs a whole diffusers pipeline: the folder"
            " that holds its model_index.json, or its Hugging Face name. Use a checkpoint with the"
            " ComfyUI nodes, or from Python after diffusers' from_single_file"
        )
    from diffusers import DiffusionPipeline

    # The newer name, `dtype`, is ignored by the diffusers releases that run on Python 3.10.
    warnings.filterwarnings("ignore", "`torch_dtype` is deprecated")
    try:
        pipe = DiffusionPipeline.from_pretrained(model, torch_dtype=getattr(torch, args.dtype))
    except (OSError, ValueError) as error:
        raise CommandError(f"cannot load a diffusers pipeline from {model!r}: {error}") from error
    try:
        return pipe.to(args.device)
    except torch.OutOfMemoryError as error:
        hint = "--dtype bfloat16" if args.dtype == "float32" else "offloading it, from Python"
        raise CommandError(
            f"{model!r} does not fit {args.device} in {args.dtype}: try {hint}"
        ) from error


def generate(pipe: Any, args: argparse.Namespace) -> torch.Tensor:
    """Run the pipeline: its images or frames as float32 [count, height, width, channels] in 0..1.

    The noise is drawn on the CPU, so that a seed means the same on every device.
    """
    generator = torch.Generator().manual_seed(args.seed)
    arguments = _call_arguments(pipe, args) | {"generator": generator, "output_type": "np"}
    try:
        inspect.signature(pipe.__call__).bind(**arguments)
    except TypeError as error:
        raise CommandError(f"{type(pipe).__name__} runs only from Python: {error}") from None
    output = pipe(**arguments)
    return torch.as_tensor(output[0], dtype=torch.float32).flatten(end_dim=-4)


def _call_arguments(pipe: Any, args: argparse.Namespace) -> dict[str, Any]:
    """The flags under this pipeline's names for them. A flag that it cannot honour is an error."""
    parameters = inspect.signature(pipe.__call__).parameters
    arguments: dict[str, Any] = {}
    if "prompt" in parameters:
        arguments["prompt"] = DEFAULT_PROMPT
    if steps := parameters.get("num_inference_steps"):
        own = steps.default if isinstance(steps.default, int) else MOST_DEFAULT_STEPS
        arguments["num_inference_steps"] = min(own, MOST_DEFAULT_STEPS)
    for flag, names in {
        "prompt": ["prompt"],
        "steps": ["num_inference_steps"],
        "images": ["batch_size", "num_images_per_prompt", "num_videos_per_prompt"],
        "height": ["height"],
        "width": ["width"],
    }.items():
        if (value := getattr(args, flag)) is None:
            continue
        name = next((name for name in names if name in parameters), None)
        if name is None:
            raise CommandError(f"{type(pipe).__name__} takes no --{flag}, but got {value!r}")
        arguments[name] = value
    # Ideogram 4 wants a guidance weight for each step. Stretch its own schedule, keeping the ends.
    if schedule := getattr(parameters.get("guidance_schedule"), "default", None):
        places = torch.linspace(0, len(schedule) - 1, arguments["num_inference_steps"])
        arguments["guidance_schedule"] = [schedule[round(place)] for place in places.tolist()]
    return arguments
