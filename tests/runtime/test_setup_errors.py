"""A missing or old part of CUDA gives a message with the cure."""

import subprocess
import sys
from types import SimpleNamespace

import pytest

from sageattn256 import SetupError
from sageattn256.runtime import driver, nvrtc


@pytest.fixture
def install(monkeypatch):
    """Stands in for cuda-bindings. Each library is a version, or None if it is missing."""

    def missing():
        raise RuntimeError('Failure finding "libnv.so"\nand a long list of folders')

    def bindings(compiler=(13, 0), cuda=(13, 0)):
        fake = SimpleNamespace(
            nvrtc=SimpleNamespace(nvrtcVersion=lambda: (0, *(compiler or missing()))),
            driver=SimpleNamespace(
                cuDriverGetVersion=lambda: (0, 1000 * cuda[0] + 10 * cuda[1] if cuda else missing())
            ),
        )
        monkeypatch.setitem(sys.modules, "cuda.bindings", fake)

    monkeypatch.setattr(nvrtc, "_library", nvrtc._library.__wrapped__)
    monkeypatch.setattr(driver, "_api", driver._api.__wrapped__)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    return bindings


def complaint(check=driver.check_setup):
    with pytest.raises(SetupError) as caught:
        check()
    return str(caught.value)


@pytest.mark.parametrize("check", [nvrtc.version, driver.version])
@pytest.mark.parametrize(("cuda", "extra"), [("12.8", "cu12"), ("13.0", "cu13"), (None, "cu13")])
def test_missing_bindings_name_the_extra_that_suits_torch(install, monkeypatch, check, cuda, extra):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr("torch.version.cuda", cuda)
    assert complaint(check).endswith(f'pip install --upgrade ".[{extra}]"')


def test_missing_nvrtc_gives_the_cause_and_the_cure_on_one_line(install):
    install(compiler=None)
    message = complaint()
    assert "libnv.so" in message and '".[cu13]"' in message and "\n" not in message


def test_old_nvrtc_names_both_versions(install):
    install(compiler=(12, 6))
    message = complaint()
    assert "12.6 is older than 12.8" in message and "pip install" in message


def test_a_missing_driver_says_where_to_get_one(install):
    install(cuda=None)
    assert "nvidia.com/drivers" in complaint()


def test_an_old_driver_can_be_updated_or_given_an_older_nvrtc(install):
    install(compiler=(13, 0), cuda=(12, 4))
    message = complaint()
    assert "CUDA 12.4" in message and "release 580" in message and '".[cu12]"' in message


def test_a_driver_too_old_for_any_nvrtc_can_only_be_updated(install):
    install(compiler=(12, 8), cuda=(11, 8))
    message = complaint()
    assert "release 525" in message and "pip" not in message


@pytest.mark.parametrize("versions", [((12, 8), (12, 2)), ((12, 8), (13, 0)), ((13, 1), (13, 0))])
def test_a_driver_of_the_same_major_version_or_later_will_do(install, versions):
    install(*versions)
    driver.check_setup()
    assert (nvrtc.version(), driver.version()) == versions


IMPORT = """
import sys, torch

def touched(*arguments):
    sys.exit("asked torch about CUDA")

torch.cuda._lazy_init = torch.cuda.is_available = torch.cuda.device_count = touched
torch.cuda.get_device_capability = torch.cuda.get_device_properties = touched
before = set(sys.modules)
import sageattn256

print(*{name.partition(".")[0] for name in set(sys.modules) - before})
"""


def test_importing_the_package_touches_neither_cuda_nor_triton_nor_diffusers(request):
    command = [sys.executable, "-c", IMPORT]
    done = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    imported = set(done.stdout.split())
    assert "sageattn256" in imported, done.stderr
    assert not imported & {"cuda", "triton", "diffusers"}
