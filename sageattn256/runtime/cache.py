"""The disk cache: compiled kernels, and what was measured about them on this machine.

A missing or damaged entry is made again. A timing may then come out otherwise, and change a route.
A frozen cache is only read, and what it lacks is not made: see docs/deploying.md.
"""

import hashlib
import logging
import os
import uuid
from functools import cache
from pathlib import Path

from ..errors import KernelError
from ..utils.environment import is_on
from ..utils.files import InUseError, replacing

FROZEN = "SAGEATTN256_FROZEN"

_DIGEST_BYTES = hashlib.sha256().digest_size
# The cache where there is no home: a path that cannot be created. A shared temporary folder would
# let other users plant kernels for us to run.
_NOWHERE = Path(os.devnull, "no-home-directory")


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "sageattn256")
    try:
        return Path(os.environ.get("SAGEATTN256_CACHE") or default).expanduser()
    except RuntimeError:  # as in a container run under a bare user id
        return _NOWHERE


def is_frozen() -> bool:
    return is_on(FROZEN, default=False)


def refuse_if_frozen(missing: str) -> None:
    """Raise KernelError in place of making an entry that a frozen cache lacks."""
    if is_frozen():
        raise KernelError(
            f"{FROZEN} is 1, and {directory()} has no {missing}. To add it, make such a call"
            f" without {FROZEN}, on this model of GPU and with the same packages"
        )


def hint() -> str:
    """How to get a cache that can be written."""
    if is_frozen():
        return f"unset {FROZEN}"
    return "set SAGEATTN256_CACHE in the environment to a folder that you can write"


def why_unwritable() -> str | None:
    """Why nothing can be stored, if so."""
    if is_frozen():
        return f"{FROZEN} is 1"
    folder = directory()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # On Windows, tempfile takes a denial for a name that is in use, and tries for hours.
        probe = folder / f".{uuid.uuid4().hex}"
        probe.write_bytes(b"")
        probe.unlink()
    except OSError as error:
        return f"{folder} cannot be written ({error.strerror})"
    return None


def read(key: str) -> bytes | None:
    """What was stored under the key, unless it is missing or damaged."""
    try:
        stored = (directory() / key).read_bytes()
    except OSError:
        return None
    content = stored[_DIGEST_BYTES:]
    return content if stored[:_DIGEST_BYTES] == _digest(key, content) else None


def write(key: str, content: bytes) -> None:
    """Store under the key. Other processes see all of it or none."""
    if is_frozen() or read(key) == content:  # another process was first, and may be reading it
        return
    folder = directory()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / key) as draft:
            draft.write_bytes(_digest(key, content) + content)
    except InUseError:  # no fault of the folder's, and what is stored stays whole
        return
    except OSError as error:
        _warn_once(folder, error.strerror)


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


@cache
def _warn_once(folder: Path, cause: str | None) -> None:
    logging.getLogger("sageattn256").warning(
        "cannot write kernels to %s (%s), so each process compiles them again; %s",
        folder,
        cause,
        hint(),
    )
