"""Finding a compiler, and the cache of what it built."""

import os
import sys

import pytest
import torch

from pyrouq.compiler import compile_kernel, native
from pyrouq.compiler.compile import WORK
from pyrouq.compiler.native import build

pytestmark = pytest.mark.skipif(native.find_compiler() is None, reason="needs a C++ compiler")
ONES = torch.ones(3, dtype=torch.float64)


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PYROUQ_CACHE", str(tmp_path))


def built():
    return compile_kernel(lambda a: [(a * 0 / 0).isnan()], [ONES], calls=10**4)


def with_flags(flags, monkeypatch):
    monkeypatch.setenv("CXX", " ".join([*native.find_compiler().program, flags]))


@pytest.mark.parametrize("suffix", ["so", "json"])
def test_a_file_that_is_cut_short_is_rebuilt_even_while_it_is_in_use(suffix, tmp_path):
    first, before = built(), WORK["compilations"]
    (file,) = tmp_path.glob(f"*/*.{suffix}")
    os.truncate(file, file.stat().st_size // 3)
    assert built().backend.name == "native"
    assert WORK["compilations"] == before + 1
    assert first(ONES)[0].all()


def test_flags_are_used_and_are_part_of_the_key_but_cannot_lose_nan(monkeypatch):
    built()
    before = WORK["compilations"]
    with_flags("-O1 -ffast-math", monkeypatch)
    assert built().backend.name == "native"
    assert WORK["compilations"] == before + 1


def test_a_failed_build_is_reported_in_the_compilers_words(monkeypatch):
    with_flags("--no-such-flag", monkeypatch)
    kernel = built()
    assert "the build failed" in kernel.why_slow and "no-such-flag" in kernel.why_slow
    assert kernel(ONES)[0].all()


def test_ziglang_is_the_last_resort_and_is_named_where_there_is_nothing(monkeypatch):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(build, "find_spec", lambda name: None)
    assert "pip install ziglang" in built().why_slow
    monkeypatch.setattr(build, "find_spec", lambda name: name == "ziglang")
    assert native.find_compiler().program == (sys.executable, "-m", "ziglang", "c++")
