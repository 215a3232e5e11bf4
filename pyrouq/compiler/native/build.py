"""Builds generated source, keeps the result on disk, and calls it."""

import ctypes
import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

_HERE = Path(__file__).parent
_DEFAULTS = ["-std=gnu++17", "-O2", "-fvisibility=hidden", "-fno-exceptions", "-w", "-fopenmp-simd"]
_X86 = platform.machine().lower() in ("x86_64", "amd64")
_DEFAULTS += ["-march=native", "-mprefer-vector-width=512"] if _X86 else []
# These follow the user's flags. Fused with an addition, a * b - a * b would not be 0, as in torch.
_REQUIRED = ["-shared", "-fPIC", "-fno-fast-math", "-ffp-contract=off"]
_REQUIRED += ["-fno-math-errno", "-fno-trapping-math"]


class BuildError(Exception):
    """The C++ compiler failed."""


class Compiler(NamedTuple):
    """The words that run a C++ compiler, and the user's flags."""

    program: tuple[str, ...]
    flags: tuple[str, ...] = ()


def find_compiler() -> Compiler | None:
    """What ``CXX`` names; or else the first usual compiler on the path, or PyPI's ziglang."""
    if words := shlex.split(os.environ.get("CXX", "")):
        _, *program = takewhile(lambda word: not word.startswith("-"), ["", *words])
        path = shutil.which(words[0])
        return Compiler((path, *program[1:]), tuple(words[len(program) :])) if path else None
    if path := next(filter(None, map(shutil.which, ["g++", "clang++", "c++"])), None):
        return Compiler((path,))
    return Compiler((sys.executable, "-m", "ziglang", "c++")) if find_spec("ziglang") else None


def why_no_compiler() -> str:
    if named := os.environ.get("CXX"):
        return f"there is no C++ compiler at CXX={named!r}"
    return "there is no C++ compiler; install g++ or clang++, or else `pip install ziglang`"


@dataclass(frozen=True)
class Library:
    """A loaded kernel.

    Attributes
    ----------
    metadata
        Plain values that were stored with it, among them the bytes of "scratch" that it needs.
    """

    functions: ctypes.CDLL
    metadata: dict[str, Any]

    @classmethod
    def cached(cls, key: str, compiler: Compiler) -> "Library | None":
        """The kernel that was stored under this key, on this machine, if it is still whole."""
        stem = _cache_folder(compiler) / key
        try:
            digest, metadata = json.loads(stem.with_suffix(".json").read_text())
            binary = stem.with_suffix(".so").read_bytes()
            if digest == _digest(binary, metadata):
                return cls(_loaded(binary, stem.parent), metadata)
        except (OSError, ValueError, TypeError):
            pass
        return None

    @classmethod
    def build(
        cls, key: str, compiler: Compiler, source: str, metadata: dict[str, Any]
    ) -> "Library":
        """Compile, store and load."""
        folder = _cache_folder(compiler)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            draft = Path(scratch, key)
            draft.with_suffix(".cpp").write_text((_HERE / "runtime.hpp").read_text() + source)
            flags = [*_DEFAULTS, *compiler.flags, *_REQUIRED, *_workarounds(compiler)]
            command = [*compiler.program, *flags, f"{draft}.cpp", "-o", f"{draft}.so"]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            if done.returncode:
                lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
                first = next((line for line in lines if "error" in line), lines[0])
                raise BuildError(f"{shlex.join(compiler.program)} said {first[-200:]!r}")
            binary = draft.with_suffix(".so").read_bytes()
            draft.with_suffix(".json").write_text(json.dumps([_digest(binary, metadata), metadata]))
            for suffix in (".cpp", ".so", ".json"):  # Other processes never see half a file.
                draft.with_suffix(suffix).replace((folder / key).with_suffix(suffix))
        return cls(_loaded(binary, folder), metadata)


class BoundLibrary:
    """A call of a kernel on some tensors, whose first two axes are chains and blocks.

    Attributes
    ----------
    call
        The argument of ``run`` in runtime.hpp.
    """

    def __init__(
        self, library: Library, tensors: Sequence[Tensor], chains: int, blocks: int
    ) -> None:
        self.functions, self._run = library.functions, library.functions.run
        self._tensors = tensors  # The call holds bare addresses.
        self._scratch = torch.empty(library.metadata["scratch"] // 8 + 8, dtype=torch.int64)
        self._scratch[0] = 0
        call = [chains, blocks, self._scratch.data_ptr(), len(tensors)]
        for t in tensors:
            call += [t.data_ptr(), t.stride(0) * t.itemsize, t.stride(1) * t.itemsize]
        self.call = (ctypes.c_longlong * len(call))(*call)

    def __call__(self) -> None:
        if self._run(self.call):  # CDLL lets go of the GIL.
            self.raise_fault()

    def raise_fault(self) -> None:
        """Raise what torch would have raised in the last call, if anything."""
        kind, index, size = self._scratch[:3].tolist()
        if kind == 3:
            raise RuntimeError("ZeroDivisionError")
        if kind:
            error = IndexError if kind == 1 else RuntimeError
            raise error(f"index {index} is out of bounds for a dimension with size {size}")


def _digest(binary: bytes, metadata: Any) -> str:
    return hashlib.sha256(binary + json.dumps(metadata).encode()).hexdigest()


@cache
def _loaded(binary: bytes, folder: Path) -> ctypes.CDLL:
    """From a copy, since a mapped file that is cut short kills the process."""
    with tempfile.NamedTemporaryFile(suffix=".loading", dir=folder) as copy:
        copy.write(binary)
        copy.flush()
        return ctypes.CDLL(copy.name)


def _cache_folder(compiler: Compiler) -> Path:
    """``PYROUQ_CACHE`` or the user's cache folder; where neither can be written, a private one."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("PYROUQ_CACHE") or Path(home, "pyrouq"), _build_tag(compiler))
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(_temporary_folder(compiler).name)


@cache
def _temporary_folder(compiler: Compiler) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="pyrouq-")


@cache
def _version(compiler: Compiler) -> bytes:
    with suppress(OSError):  # The build will say what is wrong with it.
        return subprocess.run([*compiler.program, "--version"], capture_output=True).stdout
    return b""


def _workarounds(compiler: Compiler) -> list[str]:
    """In wide moves, g++ 12.2 copies a constant such as {2, 2, 0, 0} as {2, 2, 2, 2}."""
    faulty = _X86 and re.search(rb"\) 12\..*Free Software", _version(compiler), re.DOTALL)
    return ["-mmove-max=128", "-mstore-max=128"] if faulty else []


@cache
def _build_tag(compiler: Compiler) -> str:
    """Changes with the generator, torch, the compiler and the processor: clusters share homes."""
    files = [*sorted(_HERE.glob("*.[ph]*[yp]")), _HERE / "../tracing.py", _HERE / "../graph.py"]
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    features = next((s for s in lines if s.startswith(("flags", "Features"))), platform.node())
    sources = [file.read_text(encoding="utf-8") for file in files]
    parts = sources, torch.__version__, features, compiler, _version(compiler)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
