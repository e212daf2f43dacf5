"""The errors that callers may want to tell apart."""


class UnsupportedError(ValueError):
    """The call is valid attention, but not one that can run quantized here.

    `reason` is a short phrase without the call's own values, for counting.
    """

    def __init__(self, message: str, reason: str = "unsupported call") -> None:
        self.args = (message,)  # under torch.compile, torch 2.8 fails after `super().__init__`
        self.reason = reason


class SetupError(RuntimeError):
    """NVRTC or the NVIDIA driver is missing or too old. The message says what mends it."""


class SelfCheckError(RuntimeError):
    """A compiled kernel failed its comparison with float64. The message says what to report."""


class KernelError(RuntimeError):
    """A kernel could not be compiled, loaded or launched. The message has the cause."""


class OverwriteError(RuntimeError):
    """A call with `out=q` failed once its kernels had begun, so it cannot be tried again."""
