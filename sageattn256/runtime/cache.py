"""The disk cache of compiled kernels. Whatever goes wrong with it only costs a compile."""

import hashlib
import logging
import os
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("SAGEATTN256_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sageattn256"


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
    folder = directory()
    partial = folder / f"{key}.{uuid.uuid4().hex}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_digest(key, content) + content)
        partial.replace(folder / key)
    except OSError as problem:
        _warn_once(folder, problem.strerror)
        with suppress(OSError):
            partial.unlink()


def _digest(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


@cache
def _warn_once(folder: Path, cause: str | None) -> None:
    logging.getLogger("sageattn256").warning(
        "cannot write kernels to %s (%s), so each process compiles them again; "
        "set SAGEATTN256_CACHE to a writable folder",
        folder,
        cause,
    )
