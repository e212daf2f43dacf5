"""examples/train_lora.py on a tiny model, and the picture of its losses."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


@pytest.fixture
def model(tmp_path):
    from diffusers import DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ["DownBlock2D"] * 3, "up_block_types": ["UpBlock2D"] * 3}
    sizes = {"block_out_channels": (4, 4, 32), "layers_per_block": 1, "attention_head_dim": 32}
    UNet2DModel(32, norm_num_groups=2, **blocks, **sizes).save_pretrained(tmp_path)
    DDPMScheduler().save_pretrained(tmp_path)
    return str(tmp_path)


def test_a_log_in_another_encoding_is_named(tmp_path, capsys):
    (log := tmp_path / "exact.txt").write_text("step    0: held-out loss 0.5", "utf-16")
    with pytest.raises(SystemExit):
        example("plot_losses")["main"]([str(log), "--output", str(tmp_path / "losses.png")])
    assert "exact.txt is not UTF-8" in capsys.readouterr().err


def test_a_lora_learns_in_8_bits_as_it_does_exactly(model, tmp_path, capsys):
    train, plot = example("train_lora")["main"], example("plot_losses")
    logs = {tmp_path / "exact.txt": ["--exact"], tmp_path / "8-bit.txt": []}
    for (log, flags), encoding in zip(logs.items(), ("utf-8-sig", "utf-8"), strict=True):
        train(["--model", model, "--steps", "4", "--batch", "1", *flags])
        log.write_text(capsys.readouterr().out, encoding)
    assert "6 quantized, 0 exact" in log.read_text("utf-8")
    exact, quantized = (losses[0] - losses[4] for losses in map(plot["read_losses"], logs))
    assert exact > 0 and quantized == pytest.approx(exact, rel=0.1)

    plot["main"]([*map(str, logs), "--output", str(tmp_path / "losses.png")])
    assert (tmp_path / "losses.png").read_bytes().startswith(b"\x89PNG")
