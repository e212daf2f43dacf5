"""Loading the node pack, with stand-ins for the modules that it takes from ComfyUI."""

import importlib.util
import os
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest
from comfyui_server import PACK, ROOT, node
from comfyui_stand_in import Model


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a folder as ComfyUI does."""
    monkeypatch.setitem(sys.modules, "folder_paths", Mock(models_dir=str(tmp_path / "models")))
    for name in ("server", "aiohttp"):
        monkeypatch.setitem(sys.modules, name, Mock())

    def load(folder):
        spec = importlib.util.spec_from_file_location("pack", folder / "__init__.py")
        pack = sys.modules["pack"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(pack)
        return pack

    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] == "pack"]:
        del sys.modules[name]


@pytest.mark.parametrize("folder", [PACK, ROOT], ids=["pack", "clone"])
def test_it_loads_where_its_folder_cannot_be_made(load, folder, tmp_path):
    (tmp_path / "models").touch()  # stops root too, which a read-only folder would not
    path = list(sys.path)
    pack = load(folder)
    assert list(pack.NODE_CLASS_MAPPINGS) == ["SageAttn256", "SageAttn256Tune"]
    assert (folder / pack.WEB_DIRECTORY / "report.js").is_file()
    assert sys.path == path


def test_a_clone_does_not_hide_the_package_from_a_script_beside_it(tmp_path):
    package = tmp_path / "sageattn256" / "sageattn256"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("name = 'the package'", "utf-8")
    shutil.copy(ROOT / "__init__.py", package.parent)
    script = "import sys; sys.path.insert(0, ''); import sageattn256; print(sageattn256.name)"
    found = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert found.strip() == "the package"


def test_tuning_fails_before_sampling_where_it_could_not_save(load, tmp_path):
    pytest.importorskip("matplotlib")
    (tmp_path / "models").touch()
    sys.modules["folder_paths"].get_folder_paths.return_value = [tmp_path / "models" / "profiles"]
    tuning = load(PACK).NODE_CLASS_MAPPINGS["SageAttn256Tune"]()
    with pytest.raises(OSError, match=r"cannot save a profile in .*profiles"):
        tuning.patch(Mock(), "tuned", 3.0, False, node_id="1")


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        (
            {"pv_dtype": "int8", "pv_accum_dtype": "fp16"},
            'pv_accum_dtype "fp16" needs pv_dtype "fp8" or "fp16", got "int8", which sums',
        ),
        (
            {"density": 0.5, "max_error": 0.03},
            "max_error 0.03 finds each head's density, so density 0.5 would do nothing; set only",
        ),
        ({"denoiser": "unet"}, 'denoiser "unet" names a part of a profile'),
        (
            {"exact_blocks": "12"},
            'exact_blocks has "12", but this model\'s blocks are: blocks.0-11',
        ),
    ],
)
def test_a_wrong_value_is_explained_in_the_nodes_words(load, inputs, message):
    attention = load(PACK).NODE_CLASS_MAPPINGS["SageAttn256"]()
    with pytest.raises(ValueError, match=f"^{message}"):
        attention.patch(Model(), node_id="1", **node(**inputs)[1])


@pytest.mark.parametrize("name", sorted(os.listdir(PACK / "example_workflows")))
def test_a_clone_has_the_packs_template_where_comfyui_looks(name):
    assert (ROOT / "examples" / name).read_bytes() == (
        PACK / "example_workflows" / name
    ).read_bytes()
