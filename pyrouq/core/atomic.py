"""Writing a file so that it is either whole or as it was."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyrouq.errors import InputError


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path beside `path`. If the block ends well, that file takes its place."""
    final = Path(path).expanduser().resolve()
    if final.is_dir():
        raise InputError(f"{path} is a folder: give the name of a file.")
    if not final.parent.is_dir():
        raise InputError(f"Cannot write {path}: the folder {final.parent} does not exist.")
    scratch = final.with_name(f".{final.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        scratch.touch()
        if final.exists():
            shutil.copymode(final, scratch)
        yield scratch
        with scratch.open("rb+") as file:
            os.fsync(file.fileno())
        scratch.replace(final)
    finally:
        scratch.unlink(missing_ok=True)
