"""The kernels' arguments as ctypes structures, read from their declarations in csrc/."""

import ctypes
import re
from collections.abc import Iterator
from typing import Any

from ...runtime import nvrtc

POINTER = ctypes.c_uint64
_C_TYPES = {
    "int": ctypes.c_int32,
    "float": ctypes.c_float,
    "i64": ctypes.c_int64,
    "Strides": ctypes.c_int64 * 4,
    "Region": ctypes.c_int64,
}


def declarations(header: str, struct: str) -> Iterator[tuple[str, str]]:
    """The name and type of each field of a struct that has only data, and one pointer a line."""
    text = re.sub(r"//.*", "", nvrtc.sources()[header].decode())
    (body,) = re.findall(rf"struct {struct} {{(.*?)}};", text, re.DOTALL)
    for statement in body.split(";")[:-1]:
        kind, names = statement.replace("const ", "").split(maxsplit=1)
        yield from ((name.strip(), kind) for name in names.split(","))


def fields(header: str, struct: str) -> list[tuple[str, Any]]:
    """The struct's `_fields_`."""
    return [
        (name, POINTER if kind.endswith("*") else _C_TYPES[kind.partition("<")[0]])
        for name, kind in declarations(header, struct)
    ]


class Params(ctypes.Structure):
    """The one argument of the forward kernels. csrc/params.cuh explains its fields."""

    __slots__ = ()  # so that a misspelt field raises
    _fields_ = fields("params.cuh", "Arguments")


# The workspace's arrays in order, each with the type of its elements.
REGIONS = {
    name: kind.removeprefix("Region<").removesuffix(">")
    for name, kind in declarations("params.cuh", "Arguments")
    if kind.startswith("Region<")
}
