"""Launches the kernels of one cubin: the forward pass, the backward pass or sparse selection.

Each of those states its params struct, its workspace's regions and its kernels' grids, once for
a problem. A call then only allocates the workspace, fills in pointers and launches.
"""

import ctypes
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor

from ...runtime import driver, nvrtc
from ...runtime.driver import KernelLaunch
from ...utils.torch_private import current_stream
from .structs import POINTER

_REGION_ALIGNMENT = 128  # bytes


class Cubin(Hashable, Protocol):
    """A variant of some kernels, which is compiled and loaded once for each device."""

    @property
    def kernels(self) -> Mapping[str, int]:
        """Their names, each with the most dynamic shared memory that it is launched with."""

    def build(self) -> nvrtc.Binary: ...


class Workspace:
    """The layout of the scratch memory that a call's kernels share."""

    def __init__(self) -> None:
        self.size = 0
        self.mask_bytes = 0  # of the regions that classify_mask fills, which come first
        self.beside = 0  # bytes that the call allocates apart from this
        self.zeroed: list[tuple[int, int]] = []  # offsets, each with a count of 32-bit words
        self.pointers: dict[str, int] = {}  # fields of the params that point here, with offsets

    def reserve(self, size: int, zeroed: bool = False) -> int:
        """Add a region of `size` bytes, and return its offset. Unless zeroed, it holds garbage."""
        offset = self.size
        self.size += size + -size % _REGION_ALIGNMENT
        if zeroed and size:
            self.zeroed.append((offset, -(-size // 4)))
        return offset


class Launcher:
    """Runs kernels in order on the current stream. Safe to share between threads and streams.

    `params` has everything but its pointers. `pointers` names the fields that a call fills, as "q"
    or "qk.q". A launch of no blocks is left out.
    """

    def __init__(
        self,
        cubin: Cubin,
        device: torch.device,
        params: ctypes.Structure,
        workspace: Workspace,
        launches: Iterable[KernelLaunch],
        pointers: Iterable[str],
    ) -> None:
        self._device, self._workspace = device, workspace
        self._params = bytes(params)
        self._as_words = ctypes.c_uint64 * (len(self._params) // 8)
        word_of = {name: offset // 8 for name, offset in _pointer_fields(type(params))}
        self._tensor_words = [(index, word_of[name]) for index, name in enumerate(pointers)]
        self._workspace_words = [(word_of[name], at) for name, at in workspace.pointers.items()]
        self._chain = driver.Chain(
            _load(cubin, device.index),
            [launch for launch in launches if launch.blocks],
            device.index,
            overlap=torch.cuda.get_device_capability(device) >= (9, 0),
        )

    def __call__(self, tensors: Sequence[Tensor | None], memory: Tensor | None = None) -> None:
        """Takes a tensor, or None, for each of `pointers`, and the workspace if that is shared."""
        device, workspace = self._device, self._workspace
        if memory is None:
            # torch's allocator hands this out again only to later work on the same stream.
            memory = torch.empty(workspace.size, dtype=torch.uint8, device=device)
        base, words = memory.data_ptr(), self._as_words.from_buffer_copy(self._params)
        for index, word in self._tensor_words:
            if (x := tensors[index]) is not None:
                words[word] = x.data_ptr()
        for word, offset in self._workspace_words:
            words[word] = base + offset
        stream = current_stream(device.index)
        self._chain.launch(stream, ctypes.addressof(words), base, workspace.zeroed)


@cache
def _load(cubin: Cubin, device: int) -> dict[str, ctypes.c_void_p]:
    return driver.load(cubin.build().cubin, device, cubin.kernels)


def _pointer_fields(struct: Any) -> Iterator[tuple[str, int]]:
    """The dotted name and the offset of each pointer, in nested structs too."""
    for name, kind in struct._fields_:
        offset = getattr(struct, name).offset
        if kind is POINTER:
            yield name, offset
        elif issubclass(kind, ctypes.Structure):
            yield from ((f"{name}.{inner}", offset + at) for inner, at in _pointer_fields(kind))
