"""Writing a file so that it is either whole or as it was."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None  # Not the scratch name.
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_file(path: str | os.PathLike[str], data: bytes | memoryview) -> None:
    """Replace a file with `data`. A pipe or a device is simply written to."""
    if _is_stream(path):
        Path(path).write_bytes(data)
        return
    with replacing(path) as scratch:
        scratch.write_bytes(data)


def require_writable(path: str | os.PathLike[str]) -> None:
    """Fail now, and not after long work, if a file cannot be put at `path`."""
    if not _is_stream(path):
        with suppress(_Enough), replacing(path) as scratch:
            scratch.write_bytes(b"\0")
            raise _Enough


class _Enough(Exception):
    pass


def _is_stream(path: str | os.PathLike[str]) -> bool:
    file = Path(path)
    return file.exists() and not (file.is_file() or file.is_dir())
