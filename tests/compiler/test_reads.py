"""Python may read the data, and compiled code raises where torch does."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.nn import functional as F

import pyrouq as uq
from pyrouq.compiler import compile_kernel, native
from tests.oracles import assert_draws_match

pytestmark = pytest.mark.skipif(native.find_compiler() is None, reason="needs a C++ compiler")
A = torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=torch.float64)


def test_reads_of_the_data_are_compiled_and_follow_a_change_in_place():
    groups = torch.tensor([0, 2, 0, 1])

    def fn(a):
        kept = a[groups > 0].sum() * len(groups.unique()) + a[: int(groups.max())].sum()
        return [kept + groups.tolist()[0] if groups.sum() > 3 else -kept]

    kernel, result = compile_kernel(fn, [A], calls=10**4), torch.zeros((), dtype=A.dtype)
    assert kernel.backend.name == "native", kernel.why_slow
    run = kernel.bind([2 * A], [result])
    run()
    assert result == -(12 * 3 + 6)
    groups[0] = 3
    run()
    assert result == 14 * 4 + 12 + 3


def test_a_size_and_a_mask_from_the_data_give_the_right_posterior():
    def model(x, y):
        means = pyro.sample("means", dist.Normal(0.0, 1.0).expand([int(x.max()) + 1]).to_event(1))
        pyro.sample("y", dist.Normal(means[x[y > -9]], 1.0).to_event(1), obs=y[y > -9])

    x = np.arange(300) // 100
    y = np.where(np.arange(300) % 4, x, -99.0)
    fit = uq.fit(model, x, y, seed=0)
    assert fit.info["backend"] == "native"
    assert_draws_match(fit.posterior["means"][..., 2], 2 * 75 / 76, 76**-0.5)


def test_lkj_is_compiled_and_has_its_known_marginal():
    fit = uq.fit(lambda: pyro.sample("root", dist.LKJCholesky(3, 2.0)), seed=0)
    assert fit.info["backend"] == "native"
    assert_draws_match(fit.posterior["root"][..., 1, 0], 0, (2 * 2 + 3 - 1) ** -0.5)


def test_each_fault_that_torch_raises_is_raised():
    def fn(a, i):
        return [
            a[i[0]],
            a.index_select(0, i[1]),
            a.gather(0, i[2]),
            a.scatter_add(0, i[3], a),
            a.index_put([i[4]], a[:2]),
            F.embedding(i[5], a[:, None]),
            F.one_hot(i[6], 4),
            7 // i[7],
        ]

    fine = torch.tensor([[1, 2]] * 8)
    kernel = compile_kernel(fn, [A, fine], calls=10**4)
    assert kernel.backend.name == "native", kernel.why_slow
    for row in range(8):
        for index in (4, 0, -1, -4, -5):
            given = fine.clone()
            given[row, 1] = index
            try:
                wanted = fn(A, given)
            except (IndexError, RuntimeError):
                with pytest.raises((IndexError, RuntimeError), match=r"out of bounds|ZeroDivision"):
                    kernel(A, given)
            else:
                torch.testing.assert_close(kernel(A, given), wanted)


def test_an_index_that_leaves_its_range_stops_nuts_with_torchs_error():
    def model():
        place = pyro.sample("place", dist.Normal(0.0, 1.0))
        pyro.factor("table", torch.zeros(3)[(place.abs().long())[None]].sum())

    with pytest.raises(IndexError, match="out of bounds"):
        uq.fit(model, seed=0)
