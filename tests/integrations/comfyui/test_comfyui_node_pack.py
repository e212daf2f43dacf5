"""Loading the node pack, with stand-ins for the two modules that it takes from ComfyUI."""

import importlib.util
import shutil
import subprocess
import sys
from unittest.mock import Mock

import pytest
from comfyui_server import PACK, ROOT


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Imports a folder as ComfyUI does."""
    monkeypatch.setitem(sys.modules, "folder_paths", Mock(models_dir=str(tmp_path / "models")))
    monkeypatch.setitem(sys.modules, "server", Mock())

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
    ("extra_data", "workflow"),
    [({"extra_pnginfo": {"workflow": {"id": "a1"}}}, "a1"), ({"extra_pnginfo": None}, None)],
)
def test_a_report_names_the_workflow_that_is_running(load, extra_data, workflow):
    server = sys.modules["server"].PromptServer.instance
    server.prompt_queue.get_current_queue_volatile.return_value = [(0, "job", {}, extra_data)], []
    load(PACK).host.Panel("12:3").show("text")
    assert server.send_sync.call_args[0][1] == dict(workflow=workflow, node="12:3", text="text")


@pytest.mark.parametrize("name", ["auraflow.json", "auraflow.jpg"])
def test_a_clone_has_the_packs_template_where_comfyui_looks(name):
    assert (ROOT / "examples" / name).read_bytes() == (
        PACK / "example_workflows" / name
    ).read_bytes()
