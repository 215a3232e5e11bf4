"""Generated C++ against torch, for each family of operations, values and gradients alike."""

import pytest
import torch
from torch.nn import functional as F

from pyrouq.compiler import compile_kernel, native

pytestmark = pytest.mark.skipif(native.find_compiler() is None, reason="needs a C++ compiler")

ROWS = torch.tensor([4, 0, 0, -1, 2])
COLUMNS = torch.tensor([1, 6, 3, 0, 0])


def elementwise(a, b):
    p = a.abs() + 0.1
    return [
        *(f(a) for f in (torch.exp, torch.tanh, torch.sigmoid, torch.erf, torch.sin, torch.expm1)),
        *(f(a) for f in (F.softplus, F.relu, F.gelu, F.silu, F.elu, F.leaky_relu, F.logsigmoid)),
        torch.special.log_ndtr(3 * a),
        *(f(p) for f in (torch.log, torch.log1p, torch.sqrt, torch.rsqrt, torch.lgamma)),
        p**b + a**2 + a**3 + p**-1.5 + 2**a,
        torch.where(a > b, a, 2 - b) + torch.maximum(a, b) + a.clamp(-0.5, 0.2),
        torch.xlogy(b, p) + torch.logaddexp(a, b) + torch.add(a, b, alpha=3) / 7,
    ]


def shapes(a, b):
    return [
        a.T.reshape(-1)[3:20:2] * 2,
        torch.cat([a[:, :2].exp(), b[:, 3:]], 1),
        torch.stack([a, b], -1).permute(2, 0, 1)[1, 2],
        a[:, None, :] * b[None, :3, :],
        a[:5, :5].diagonal().diag_embed() + torch.eye(5) + b[:5, :5].tril(-1),
        F.pad(a, (1, -2, 0, 1), value=0.5).flip(0),
        a[ROWS] + b.index_select(0, ROWS.abs()),
        a[ROWS, COLUMNS] + a[0, COLUMNS] + F.embedding(COLUMNS, b)[:, 0],
        a[:5].gather(1, COLUMNS[:, None]) * torch.arange(2.0, 5.0),
    ]


def reductions(a, b):
    return [
        a.sum(),
        (a * b).sum(0) + a.mean(0) + a.var(0),
        a.amax(1) + a.logsumexp(1) + (a > 0).any(1) + (a > -2).all(1),
        a.softmax(-1) + b.log_softmax(0),
        a.cumsum(0) + b.cumsum(1) + a.sigmoid().cumprod(1),
        a.max(1).values + a.min(1).indices + a.max(),
    ]


def algebra(a, b):
    factor = torch.linalg.cholesky(a.T @ a + torch.eye(7))
    return [
        a @ b.T,
        a.T @ b,
        F.linear(a, b[:3], b[3, :3]),
        a @ b[0] + b[:, 0] @ a[:, 0],
        a[:36].reshape(3, 12, 7) @ b[:21].reshape(3, 7, 7),
        factor,
        torch.linalg.solve_triangular(factor, b.T, upper=False),
        torch.linalg.solve_triangular(factor.T, b, upper=True, left=False),
    ]


def in_place(a, b):
    c = a.clone()
    c[2] = b[0]
    c[:, 1:3].mul_(b[:, :2].detach())
    return [c + 1]


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        (elementwise, torch.float32),
        (elementwise, torch.float64),
        (shapes, torch.float64),
        (reductions, torch.float32),
        (algebra, torch.float32),
        (algebra, torch.float64),
        (in_place, torch.float64),
    ],
)
def test_values_and_gradients_match_torch(family, dtype):
    def fn(a, b):
        a, b = a.detach().requires_grad_(), b.detach().requires_grad_()
        values = family(a, b)
        total = sum((value * (i + 1)).sin().sum() for i, value in enumerate(values))
        return [*values, *torch.autograd.grad(total, [a, b])]

    generator = torch.Generator().manual_seed(0)
    first, second = torch.randn(2, 2, 37, 7, generator=generator, dtype=dtype)
    kernel = compile_kernel(fn, list(first), calls=1, compile=True, native_only=True)
    assert kernel.backend.name == "native", kernel.why_slow
    tolerance = 1e-9 if dtype == torch.float64 else 2e-3
    for found, wanted in zip(kernel(*second), fn(*second), strict=True):
        scale = wanted.abs().max().item()
        torch.testing.assert_close(found, wanted.detach(), rtol=0, atol=tolerance * scale)


def test_float32_functions_are_accurate_over_their_whole_range():
    functions = (torch.exp, torch.log, torch.log1p, torch.tanh, torch.sigmoid, F.softplus)
    sizes = torch.cat([torch.logspace(-44, 38, 2000), torch.linspace(0, 110, 2000)])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.inf, -torch.inf, torch.nan, -1.0])])
    kernel = compile_kernel(
        lambda x: [f(x) for f in functions], [torch.rand(len(x))], calls=1, compile=True
    )
    assert kernel.backend.name == "native"
    for found, f in zip(kernel(x), functions, strict=True):
        torch.testing.assert_close(
            found, f(x.double()).float(), rtol=6e-7, atol=1.2e-38, equal_nan=True
        )


def test_random_numbers_are_the_ones_that_torch_would_draw():
    def fn(a):
        return [torch.distributions.Normal(a, 2.0).rsample() + torch.rand(3)]

    kernel = compile_kernel(fn, [torch.zeros(20, 3)], calls=1, compile=True)
    assert kernel.backend.name == "native"
    with torch.random.fork_rng():
        torch.manual_seed(5)
        first, second = kernel(torch.ones(20, 3))[0], kernel(torch.ones(20, 3))[0]
        torch.manual_seed(5)
        torch.testing.assert_close(first, fn(torch.ones(20, 3))[0])
    assert not torch.equal(first, second)


def test_a_tensor_in_another_layout_is_refused():
    kernel = compile_kernel(lambda a: [a + 1], [torch.zeros(3, 4)], calls=1, compile=True)
    with pytest.raises(ValueError, match="strides"):
        kernel(torch.zeros(4, 3).T)
