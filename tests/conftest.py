from unittest import mock

import pytest
import torch
from fake_gpu import fake_gpu  # noqa: F401

from sageattn256 import router
from sageattn256.integrations.diffusers.hooks import Interception


class RootIsNoPackage:
    """The top-level __init__.py is ComfyUI's way in, and pytest would import it."""

    def pytest_collect_directory(self, path, parent):
        return pytest.Dir.from_parent(parent, path=path) if path == parent.config.rootpath else None


def pytest_configure(config):
    config.pluginmanager.register(RootIsNoPackage())  # this file's own hooks end at its folder


def pytest_collection_modifyitems(config, items):
    skipped = {}
    if not torch.cuda.is_available():
        skipped["gpu"] = "needs an NVIDIA GPU"
    if "matrix" not in config.option.markexpr:
        skipped["matrix"] = "left to make kernels, or -m matrix"
    for item in items:
        for marker in filter(item.get_closest_marker, skipped):
            item.add_marker(pytest.mark.skip(reason=skipped[marker]))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_remembered_routes():
    router.forget()


@pytest.fixture(autouse=True)
def no_patch_outlives_its_test():
    """A patch holds torch's name for attention until it is undone, which later tests would see."""
    made, initialize = [], Interception.__init__

    def remembered(self, *arguments):
        initialize(self, *arguments)
        made.append(self)

    with mock.patch.object(Interception, "__init__", remembered):
        yield
    for each in reversed(made):
        each.undo()
