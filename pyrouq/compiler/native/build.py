"""Builds generated source, keeps the result on disk, and calls it."""

import ctypes
import hashlib
import json
import os
import platform
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pyrouq.compiler.native.codegen import NotLowered

_HERE = Path(__file__).parent
_FLAGS = [
    *("-std=gnu++17", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-exceptions", "-w"),
    *("-fopenmp-simd", "-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math"),
]
_X86 = platform.machine().lower() in ("x86_64", "amd64")
_FLAGS += ["-march=native", "-mprefer-vector-width=512"] if _X86 else []


def find_compiler() -> str | None:
    """The compiler that ``CXX`` names, or else the first usual one on the path."""
    names = [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++", "c++"]
    return next(filter(None, map(shutil.which, names)), None)


@dataclass(frozen=True)
class Library:
    """A loaded kernel.

    Attributes
    ----------
    metadata
        Plain values that were stored with it.
    """

    function: Any
    scratch_bytes: int
    metadata: dict[str, Any]

    @classmethod
    def cached(cls, key: str) -> "Library | None":
        """The kernel that was stored under this key, on this machine, by this version."""
        try:
            return cls._load(_cache_folder() / key)
        except (OSError, ValueError):
            return None

    @classmethod
    def build(
        cls, key: str, source: str, scratch_bytes: int, metadata: dict[str, Any]
    ) -> "Library":
        """Compile, store and load."""
        folder = _cache_folder()
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, key)
            text = (_HERE / "runtime.hpp").read_text() + source
            draft.with_suffix(".cpp").write_text(text)
            draft.with_suffix(".json").write_text(json.dumps([scratch_bytes, metadata]))
            command = [find_compiler() or "c++", *_FLAGS, f"{draft}.cpp", "-o", f"{draft}.so"]
            done = subprocess.run(command, capture_output=True, text=True, check=False)
            if done.returncode:
                raise NotLowered(f"the C++ compiler failed: {done.stderr[:500]}")
            for suffix in (".cpp", ".so", ".json"):  # Other processes never see half a file.
                draft.with_suffix(suffix).replace((folder / key).with_suffix(suffix))
        return cls._load(folder / key)

    @classmethod
    def _load(cls, stem: Path) -> "Library":
        scratch_bytes, metadata = json.loads(stem.with_suffix(".json").read_text())
        function = ctypes.CDLL(str(stem.with_suffix(".so"))).run  # CDLL lets go of the GIL.
        function.restype = None
        return cls(function, scratch_bytes, metadata)

    def bind(self, tensors: Sequence[Tensor], chains: int, blocks: int) -> Callable[[], None]:
        """A call on these tensors, whose first two axes are chains and blocks."""
        scratch = torch.empty(self.scratch_bytes + 64, dtype=torch.uint8)
        call = [chains, blocks, scratch.data_ptr(), len(tensors)]
        for t in tensors:
            call += [t.data_ptr(), t.stride(0) * t.itemsize, t.stride(1) * t.itemsize]
        run = partial(self.function, (ctypes.c_longlong * len(call))(*call))
        vars(run)["memory"] = (scratch, tensors)  # The call holds bare addresses.
        return run


def _cache_folder() -> Path:
    """``PYROUQ_CACHE`` or the user's cache folder; where neither can be written, a private one."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("PYROUQ_CACHE") or Path(home, "pyrouq"), _build_tag())
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(_temporary_folder().name)


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="pyrouq-")


@cache
def _build_tag() -> str:
    """Changes with the generator, torch and the processor: clusters share home folders."""
    files = [*sorted(_HERE.glob("*.[ph]*[yp]")), _HERE.parent / "tracing.py"]
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = next((s for s in lines if s.startswith(("flags", "Features"))), platform.node())
    parts = [*(file.read_text(encoding="utf-8") for file in files), torch.__version__, features]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:16]
