import re
import sys
from argparse import Namespace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from diffusers import (
    DDPMPipeline,
    DDPMScheduler,
    FlowMatchEulerDiscreteScheduler,
    Ideogram4Pipeline,
    UNet2DModel,
)
from PIL import Image
from tiny_models import tiny

from sageattn256.cli.demo import psnr
from sageattn256.cli.options import CommandError
from sageattn256.cli.pipelines import DEFAULT_PROMPT, _call_arguments, generate


def save_unet(folder, attention=True):
    unet = UNet2DModel(
        sample_size=8,
        block_out_channels=[32],
        layers_per_block=1,
        down_block_types=["DownBlock2D"],
        up_block_types=["UpBlock2D"],
        attention_head_dim=32,
        add_attention=attention,
    )
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(folder)


def decibels(out):
    return float(re.search(r"([\d.]+|inf) dB", out)[1])


def test_a_local_pipeline_is_sampled_twice_from_the_same_noise(command):
    save_unet("model")
    status, out, _ = command("demo --model model --steps 3 --images 2 --device cpu")
    assert status == 0
    assert "No GPU in use" in out and "Backend: reference" in out
    assert "3 quantized, 0 left to torch" in out
    assert 45 < decibels(out) < float("inf")
    with Image.open("demo.png") as picture:
        left, right = (picture.crop((x, 24, x + 128, 152)).resize((8, 8)) for x in (8, 144))
        assert picture.size == (280, 296)
    assert all(abs(a - b) <= 2 for a, b in zip(left.tobytes(), right.tobytes(), strict=True))
    assert len(set(left.tobytes())) > 10


def test_a_model_without_attention_is_not_passed_off_as_quantized(command):
    save_unet("model", attention=False)
    status, _, err = command("demo --model model --steps 1 --device cpu")
    assert status == 1 and "no attention call of 'model' ran quantized" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--prompt cat", "DDPMPipeline takes no --prompt, but got 'cat'"),
        ("--steps 0", "got '0'"),
        ("--steps 2000", "2000"),
        ("--backend hopper", "needs an NVIDIA GPU"),
        ("--out missing/demo.png", "'missing' does not exist"),
        ("--model .", "cannot load a diffusers pipeline from '.'"),
    ],
)
def test_bad_input_gets_a_message_and_keeps_the_old_picture(command, flags, message):
    save_unet("model")
    Path("demo.png").write_text("old")
    status, _, err = command(f"demo --model model --device cpu {flags}")
    assert status and message in err
    assert Path("demo.png").read_text() == "old"


def test_a_missing_package_is_named_with_its_extra(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    status, _, err = command("demo --device cpu")
    assert status == 1 and "-m pip install diffusers" in err


def test_flags_reach_a_video_pipeline_under_its_own_names():
    def pipe(prompt, generator, output_type, num_inference_steps=28, num_videos_per_prompt=1):
        assert (prompt, num_inference_steps, generator.initial_seed()) == (DEFAULT_PROMPT, 28, 7)
        return (torch.zeros(num_videos_per_prompt, 5, 4, 6, 3).numpy(),)

    class Pipeline:
        __call__ = staticmethod(pipe)

    args = Namespace(prompt=None, steps=None, images=2, height=None, width=None, seed=7)
    assert generate(Pipeline(), args).shape == (10, 4, 6, 3)


def test_ideogram_takes_any_number_of_steps(monkeypatch):
    model, inputs = tiny("Ideogram 4", side=4)
    pipe = Ideogram4Pipeline(FlowMatchEulerDiscreteScheduler(), None, None, None, model, model)
    encoded = ("encoder_hidden_states", "position_ids", "segment_ids", "indicator")
    monkeypatch.setattr(pipe, "encode_prompt", lambda *_, **__: [inputs[name] for name in encoded])
    args = Namespace(prompt=None, steps=3, images=None, height=64, width=64)
    arguments = _call_arguments(pipe, args)
    assert arguments["guidance_schedule"] == [7, 7, 3]
    assert pipe(**arguments, max_sequence_length=16, output_type="latent").images.isfinite().all()


def test_a_pipeline_that_needs_more_than_the_flags_gets_a_message():
    class Inpainting:
        def __call__(self, mask_image, generator, output_type):
            pytest.fail("called")

    args = Namespace(prompt=None, steps=None, images=None, height=None, width=None, seed=0)
    with pytest.raises(CommandError, match=r"Inpainting runs only from Python.*'mask_image'"):
        generate(Inpainting(), args)


def test_a_model_too_large_for_the_device_gets_a_message(command, monkeypatch):
    save_unet("model")
    monkeypatch.setattr(DDPMPipeline, "to", Mock(side_effect=torch.OutOfMemoryError))
    status, _, err = command("demo --model model --device cpu")
    assert status == 1 and "does not fit cpu in float32: try --dtype bfloat16" in err


def test_psnr_of_a_known_error():
    assert psnr(torch.full((4,), 0.51), torch.full((4,), 0.5)) == pytest.approx(40, abs=1e-3)


@pytest.mark.hub
def test_the_pretrained_model_stays_within_45_decibels(command):
    status, out, _ = command("demo --steps 5 --images 1")
    assert status == 0 and "30 quantized, 0 left to torch" in out
    assert decibels(out) >= 45
