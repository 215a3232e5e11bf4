"""Tracing, its traps, the cache, and the slower backends."""

import pytest
import torch

from pyrouq.compiler import compile as kernel
from pyrouq.compiler import compile_kernel, native

needs_compiler = pytest.mark.skipif(native.find_compiler() is None, reason="needs a C++ compiler")
ONES = torch.ones(3, dtype=torch.float64)


@pytest.mark.parametrize(
    "read",
    [
        lambda a: a * a.tolist()[0],
        lambda a: a * torch.tensor([a[0]]),
        lambda a: a * torch.from_numpy(a.detach().numpy().copy()),
        lambda a: a * a[0].item(),
        lambda a: a * a[0] if a[0] > 2 else a,
    ],
)
def test_a_value_read_in_python_is_never_frozen(read):
    built = compile_kernel(lambda a: [read(a)], [ONES], calls=10**4)
    torch.testing.assert_close(built(5 * ONES)[0], 25 * ONES)


@needs_compiler
def test_closure_tensors_are_inputs_and_python_numbers_are_not():
    def scaled(tensor, number):
        return compile_kernel(lambda a: [a * tensor + number], [ONES], calls=10**4)

    scaled(ONES * 2, 1.0)
    before = kernel.WORK.copy()
    assert scaled(ONES * 3, 1.0)(ONES)[0].tolist() == [4.0] * 3
    assert before == kernel.WORK
    # Too close for any numerical check to tell apart.
    assert scaled(ONES * 3, 1 + 1e-12)(ONES)[0].tolist() == [4 + 1e-12] * 3


@needs_compiler
def test_compiled_code_that_is_wrong_is_not_used(monkeypatch, tmp_path):
    monkeypatch.setenv("PYROUQ_CACHE", str(tmp_path))
    monkeypatch.setitem(native.lowering.RULES, "cos", native.lowering.RULES["sin"])
    built = compile_kernel(lambda a: [a.cos()], [ONES], calls=10**4)
    assert built.backend.name == "torchscript"
    torch.testing.assert_close(built(ONES)[0], ONES.cos())


@pytest.mark.parametrize("backend", ["native", "torchscript", "eager"])
def test_a_failed_cholesky_is_confined_to_its_chain(backend, monkeypatch):
    if backend == "torchscript":
        monkeypatch.setenv("CXX", "no-such-compiler")
    elif backend == "native" and native.find_compiler() is None:
        pytest.skip("needs a C++ compiler")
    built = compile_kernel(
        lambda a: [torch.linalg.cholesky(a.diag_embed()).sum()],
        [ONES],
        calls=1 if backend == "eager" else 10**4,
    )
    assert built.backend.name == backend
    totals = torch.zeros(3, dtype=torch.float64)
    built.bind([torch.stack([4 * ONES, -ONES, 9 * ONES])], [totals])()
    torch.testing.assert_close(totals, totals.new_tensor([6, torch.nan, 9]), equal_nan=True)


@pytest.mark.slow
@needs_compiler
def test_inductor_takes_what_the_generator_lacks():
    built = compile_kernel(lambda a: [(a / 4).erfinv() * 2], [ONES], calls=1, compile=True)
    assert built.backend.name == "inductor"
    torch.testing.assert_close(built(2 * ONES)[0], (ONES / 2).erfinv() * 2)
