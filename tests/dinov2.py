"""Real activations that stand in for a video model's.

DINOv2 sees the frames of a pan over a photograph, and the patches of all frames make one sequence.
"""

from unittest import mock

import torch
from matplotlib.cbook import get_sample_data
from matplotlib.image import imread
from transformers import Dinov2Model

MODEL = "facebook/dinov2-small"
LAYERS, TOKENS = (1, 4, 7, 10), 16384
FRAMES, WINDOW, STEP, RESOLUTION = 12, 340, (8, 14), 518  # in pixels


def pan(photograph):
    pixels = torch.tensor(imread(photograph))[..., :3].permute(2, 0, 1)
    pixels = 2 * (pixels if pixels.is_floating_point() else pixels / 255) - 1
    windows = pixels.unfold(1, WINDOW, STEP[0]).unfold(2, WINDOW, STEP[1])
    diagonal = torch.stack([windows[:, frame, frame] for frame in range(FRAMES)])
    return torch.nn.functional.interpolate(diagonal, RESOLUTION, mode="bicubic")


def activations():
    """Q, K and V of each layer, as bfloat16 HND. The photograph is matplotlib's."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    photograph = get_sample_data("grace_hopper.jpg", asfileobj=False)
    model = Dinov2Model.from_pretrained(MODEL).to(device, torch.float32)
    functional = torch.nn.functional
    spy = mock.Mock(wraps=functional.scaled_dot_product_attention)
    with mock.patch.object(functional, "scaled_dot_product_attention", spy), torch.no_grad():
        model(pan(photograph).to(device))

    def as_video(x):
        patches = x[:, :, 1:]  # without the class token
        return torch.cat(patches.split(1), 2)[:, :, :TOKENS].to("cpu", torch.bfloat16)

    return [tuple(map(as_video, spy.call_args_list[layer].args[:3])) for layer in LAYERS]
