"""Loading the node pack, with stand-ins for the two modules that it takes from ComfyUI."""

import runpy
import sys
from unittest.mock import Mock


def test_it_loads_where_its_folder_cannot_be_made(tmp_path, monkeypatch, request):
    (tmp_path / "models").touch()  # stops root too, which a read-only folder would not
    monkeypatch.setitem(sys.modules, "folder_paths", Mock(models_dir=str(tmp_path / "models")))
    monkeypatch.setitem(sys.modules, "server", Mock())
    pack = runpy.run_path(str(request.config.rootpath / "examples/comfyui_node/__init__.py"))
    assert list(pack["NODE_CLASS_MAPPINGS"]) == ["SageAttn256"]
