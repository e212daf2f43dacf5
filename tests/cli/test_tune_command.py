"""`python -m sageattn256 tune`, on a small pipeline in a folder."""

import pytest

from sageattn256 import capture
from sageattn256.cli.main import main
from sageattn256.profile import Profile


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    unet = UNet2DModel(
        sample_size=4,
        block_out_channels=(32,),
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        attention_head_dim=32,
    )
    folder = tmp_path_factory.mktemp("model")
    DDPMPipeline(unet, DDPMScheduler()).save_pretrained(folder)
    return str(folder)


def test_it_writes_a_table_a_profile_a_picture_and_a_capture(model, tmp_path, capsys):
    (tmp_path / "profile.json").write_text("old")
    flags = "--device cpu --steps 2 --always --max-error 4% --capture worst.safetensors --force"
    assert main(["tune", model, *flags.split()]) == 0
    layer = "unet.mid_block.attentions.0"
    assert f"| {layer} | int8/int8/fp32 |" in capsys.readouterr().out
    profile = Profile.load("profile.json")
    assert list(profile.layers) == [layer] and "4%" in profile.note
    assert (tmp_path / "profile.png").read_bytes().startswith(b"\x89PNG")
    assert capture.load("worst.safetensors").layer == layer


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--out edited.json", "edited.json exists"),
        ("--out a.png", "different names"),
        ("--capture edited.json --out edited.json --force", "different names"),
        ("--backend hopper", "needs an NVIDIA GPU"),
        ("--backend fast", "'fast'"),
        ("--prompt cat", "takes no --prompt"),
    ],
)
def test_mistakes_are_messages_and_write_nothing(model, tmp_path, capsys, flags, message):
    (tmp_path / "edited.json").write_text("mine")
    assert main(["tune", model, "--device", "cpu", *flags.split()]) == 1
    assert message in capsys.readouterr().err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"edited.json": "mine"}


@pytest.mark.parametrize(
    "flags", ["--max-error 2", "--max-error 1,5%", "--out missing/a.json", "--picture errors.pgf"]
)
def test_bad_values_are_shown(model, capsys, flags):
    with pytest.raises(SystemExit):
        main(["tune", model, *flags.split()])
    assert repr(flags.split()[1].split("/")[0]) in capsys.readouterr().err
