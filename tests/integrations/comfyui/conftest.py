import pytest
from comfyui_server import ROOT, serving


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """ComfyUI with a clone of this repository in custom_nodes, and sageattn256 not installed."""
    with serving(tmp_path_factory.mktemp("comfyui"), ROOT) as server:
        yield server
