"""Real activations of a video transformer with 3-D rotary positions: V-JEPA 2 on a short clip.

This saves some heads of four layers side by side as one capture, for
`bench --suite sparse --replay`. It needs transformers and PyAV.
"""

import argparse
from itertools import islice
from unittest import mock

import av
import torch
from torch.nn import functional
from transformers import VJEPA2Model

from sageattn256.capture import Capture

MODEL = "facebook/vjepa2-vitl-fpc64-256"
LAYERS, HEADS = (4, 10, 16, 22), [0, 3, 6, 9]
FRAMES, STRIDE, RESOLUTION = 64, 2, 256
MEAN, DEVIATION = 0.45, 0.225  # of a pixel


def pixels_of(clip):
    with av.open(clip) as file:
        frames = islice(file.decode(video=0), 0, FRAMES * STRIDE, STRIDE)
        images = [torch.from_numpy(x.to_ndarray(format="rgb24")).movedim(2, 0) for x in frames]
    size = RESOLUTION, RESOLUTION
    small = functional.interpolate(torch.stack(images) / 255, size, mode="bilinear", antialias=True)
    return (small - MEAN) / DEVIATION


def activations(clip):
    """Q, K and V as bfloat16 HND, with the layers' heads side by side."""
    encoder = VJEPA2Model.from_pretrained(MODEL).encoder
    spy = mock.Mock(wraps=functional.scaled_dot_product_attention)
    with mock.patch.object(functional, "scaled_dot_product_attention", spy), torch.no_grad():
        encoder(pixels_of(clip)[None])
    calls = [spy.call_args_list[layer].args[:3] for layer in LAYERS]
    return [
        torch.cat([x[:, HEADS] for x in each], 1).bfloat16() for each in zip(*calls, strict=True)
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capture", help="the file to write")
    parser.add_argument("clip", help=f"a video of at least {FRAMES * STRIDE} frames")
    args = parser.parse_args()
    Capture(*activations(args.clip), layer="V-JEPA 2").save(args.capture)
