"""Writing a file so that a failure leaves whatever was there before."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PAUSES = (0.001, 0.01, 0.05, 0.25)  # seconds


class InUseError(PermissionError):
    """The folder can be written, but the file cannot be replaced just now."""


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write, which takes the place of `path` if the block ends without an error."""
    target = Path(os.path.realpath(path))  # so that a symbolic link stays one
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: the folder {target.parent} does not exist")
    draft = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
    try:
        yield draft
        _replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def _replace(draft: Path, target: Path) -> None:
    """Windows refuses while either file is open, as it briefly is in a reader or a scanner."""
    for pause in _PAUSES:
        try:
            draft.replace(target)
            return
        except PermissionError:
            time.sleep(pause)
    raise InUseError(f"cannot replace {target}: it is open in another program, or protected")
