"""A server for test_deploying.py. It prints each request's route, and the one-off work that it did.

    python deployed_server.py DEVICE DRIVERS_AHEAD REQUEST...

On a CPU the GPU, the compiler and the results of timings and self-checks are fakes. The cache's
keys, the tables and the choice of kernels are the real ones.
"""

import hashlib
import json
import os
import sys
from types import SimpleNamespace
from unittest import mock

import torch
from fake_gpu import Host

from sageattn256 import backends
from sageattn256.backends import selfcheck
from sageattn256.backends.cuda import launcher
from sageattn256.cli.main import main
from sageattn256.router import measure, workload
from sageattn256.router.decision import Timing
from sageattn256.runtime import cache, driver, nvrtc

ONE_OFF = {"compiled": (nvrtc, "_compile"), "timed": (measure, "_time")}
ONE_OFF["checked"] = selfcheck, "find_fault"


def fake_an_h100():
    card = SimpleNamespace(name="H100", major=9, minor=0, multi_processor_count=132)
    torch.cuda.get_device_properties = lambda _: card
    torch.cuda.get_device_capability = lambda _: (9, 0)
    workload._on_gpu = lambda target, _: target._replace(capability=(9, 0))
    backends._default = lambda _: "hopper"
    backends._why_unusable = lambda *_: None
    driver.version = nvrtc.version = lambda: (13, 0)
    driver.load, driver.Chain, launcher.current_stream = mock.Mock(), mock.Mock(), mock.Mock()
    nvrtc._compile = lambda *_: nvrtc.Binary(b"a cubin", "")
    measure._time = lambda *_: Timing(2.0, 1.0)
    selfcheck._is_compiled = lambda _: True
    selfcheck.find_fault = lambda *_: None


def watch_the_cache():
    """Returns a list that gets every attempt to change it, which root's permissions would allow."""
    attempts, folder = [], str(cache.directory())

    def audit(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = writes or event in ("os.mkdir", "os.rename", "os.remove")
        if changes and str(arguments[0]).startswith(folder):
            attempts.append(event)

    sys.addaudithook(audit)
    return attempts


def serve(request, device):
    """A request is its tokens, then "+mask" for key padding."""
    tokens, _, masked = request.partition("+")
    torch.manual_seed(0)
    x = torch.randn(1, 16, int(tokens), 128, device=device, dtype=torch.bfloat16)
    mask = torch.arange(x.shape[2], device=device).view(1, 1, 1, -1) > 9 if masked else None
    host = Host()
    q, k, v = (x.roll(heads, 1) for heads in range(3))
    out = host.attend(q, k, v, mask)
    if out is None:
        return {"route": next(iter(host.stats.exact))}
    if not out.is_cuda:
        return {"route": "quantized"}
    q, k, v = (x[0, 0].double() for x in (q, k, v))
    exact = (q[:64] @ k.T / 128**0.5).softmax(-1) @ v
    error = float((out[0, 0, :64] - exact).norm() / exact.norm())
    bits = hashlib.sha256(out.cpu().view(torch.int16).numpy().tobytes()).hexdigest()
    return {"route": "quantized", "error": error, "bits": bits}


if __name__ == "__main__":
    device, drivers_ahead, *requests = sys.argv[1:]
    if device == "cpu":
        fake_an_h100()
    major, minor = driver.version()
    driver.version = lambda: (major, minor + int(drivers_ahead))
    spies = {name: mock.Mock(wraps=getattr(*where)) for name, where in ONE_OFF.items()}
    for name, where in ONE_OFF.items():
        setattr(*where, spies[name])
    writes = watch_the_cache()
    answers = {request: serve(request, device) for request in requests}
    doctor = main(["doctor", "--device", device]) if cache.is_frozen() else None
    work = {name: spy.call_count for name, spy in spies.items()} | {"written": len(writes)}
    print(json.dumps({"answers": answers, "work": work, "doctor": doctor}))
