"""uq.scan against a Python loop."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrouq as uq
from pyrouq.compiler import compile_kernel, native, tracing
from pyrouq.core.torch_internals import tree_map

needs_compiler = pytest.mark.skipif(native.find_compiler() is None, reason="needs a C++ compiler")


def by_hand(step, carry, xs):
    ys, carry = [], tree_map(torch.as_tensor, carry)
    for t in range(len(xs["x"])):
        carry, y = step(carry, {name: x[t] for name, x in xs.items()})
        ys.append(y)
    return carry, torch.stack(ys)


def series(scan, length=12):
    def fn(theta):
        theta = theta.detach().requires_grad_()
        decay = theta.sigmoid()

        def step(carry, row):
            level, count = carry
            inner, _ = scan(lambda c, r: (c * decay[0] + r["x"], c), level, {"x": theta})
            level = (decay * inner + row["x"] * theta.detach()).tanh() + theta[row["which"]]
            return (level, count + 1), level * count

        xs = {"x": torch.arange(length) * theta[1], "which": torch.arange(length) % 3}
        (last, _), path = scan(step, (0.5, 0), xs)  # The first step makes the level a vector.
        return [last, path, torch.autograd.grad(path.sin().sum() + last[0], theta)[0]]

    return fn


THETA = torch.tensor([0.3, -0.2, 0.1], dtype=torch.float64)


@needs_compiler
def test_a_nested_scan_and_its_gradient_are_those_of_a_python_loop():
    kernel = compile_kernel(series(uq.scan), [THETA], calls=10**4)
    assert kernel.backend.name == "native", kernel.why_slow
    wanted = [result.detach() for result in series(by_hand)(2 * THETA)]
    torch.testing.assert_close(kernel(2 * THETA), wanted)


def test_the_graph_does_not_grow_with_the_length():
    short, long = (tracing.record(series(uq.scan, n), [THETA]).graph for n in (5, 50))
    assert len(short.nodes) == len(long.nodes)


def test_a_step_that_samples_is_unrolled():
    def fn(start):
        names = iter("abcde")

        def step(level, x):
            return level + pyro.sample(next(names), dist.Delta(x), obs=x), None

        return [uq.scan(step, start, torch.ones(4, dtype=start.dtype))[0]]

    assert "loop" not in {node.name for node in tracing.record(fn, [THETA]).graph.nodes}


@pytest.mark.parametrize("xs", [[1.0, 2.0], (torch.ones(2), torch.ones(3)), torch.ones(0), None])
def test_xs_must_be_tensors_of_one_length(xs):
    with pytest.raises(uq.InputError, match="one length"):
        uq.scan(lambda carry, x: (carry, x), 0.0, xs)


def test_a_step_must_return_a_pair():
    with pytest.raises(uq.InputError, match="pair"):
        uq.scan(lambda carry, x: carry + x, 0.0, torch.ones(3))
