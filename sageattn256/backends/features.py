"""What each backend can do. Other code asks this table, and compares no backend's name."""

from typing import NamedTuple

from ..core.architectures import Capability


class Features(NamedTuple):
    oldest_gpu: Capability | None  # None if it runs on any device
    built_for_speed: bool = True  # if not, its times say nothing, and no GPU gets it unasked
    sparse: bool = True  # takes `block_mask` and `density`
    gradients: bool = True
    linear_softmax: bool = True
    uses_nvrtc: bool = False  # its kernels are those in csrc/
    warp_specialized: bool = False  # persistent blocks, in which a producer warp feeds wgmma
    calibrated: bool = False  # `calibrate` chooses among its configurations
    optional: bool = False  # it needs a package that a sound installation may lack


FEATURES = {
    "hopper": Features((9, 0), uses_nvrtc=True, warp_specialized=True),
    "mma": Features((7, 5), uses_nvrtc=True, calibrated=True),
    "triton": Features((8, 0), sparse=False, gradients=False, linear_softmax=False, optional=True),
    "reference": Features(None, built_for_speed=False),
}


def features_of(backend: str) -> Features:
    """Also takes a name with a card, such as "mma:sm_89"."""
    return FEATURES[backend.partition(":")[0]]
