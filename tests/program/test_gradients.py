"""Sites that the density depends on, and that its gradient does not reach."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrouq as uq
from pyrouq.fitting import bind
from pyrouq.fitting.gradients import check_gradients
from tests.program.test_arguments import X, Y


def with_mean(mean):
    def model(x, y=None):
        a = pyro.sample("a", dist.Normal(0.0, 1.0))
        b = pyro.sample("b", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
        with pyro.plate("row", len(x)):
            pyro.sample("y", dist.Normal(mean(a, b, x), 0.5), obs=y)

    return bind(model, X, Y)


CUT = [
    lambda a, b, x: a + torch.tensor([b[0].item(), b[1].item()]).sum() * x,
    lambda a, b, x: a + b[0] * (x > b[1]),
    lambda a, b, x: a + b.floor().sum() * x,
]


@pytest.mark.parametrize("mean", CUT)
def test_a_site_with_no_gradient_is_named(mean):
    model = with_mean(mean)
    for method in (uq.SVI(), uq.MAP(), uq.Laplace(), uq.MCLMC()):
        with pytest.raises(uq.UnsupportedError, match="depends on 'b', but"):
            check_gradients(model, method)
    with pytest.warns(uq.UQWarning, match="'b'.*accept step"):
        assert check_gradients(model, uq.NUTS()) == ()


def test_a_gradient_that_is_partly_cut_fails_the_diagnosis():
    model = with_mean(lambda a, b, x: a + a.detach() * x + b.sum())
    fit = uq.fit(model, X, Y, method=uq.MAP(5, starts=1), seed=0, compile=False)
    assert "depends on 'a', but" in fit.diagnose().problems[0]


@pytest.mark.filterwarnings("error::pyrouq.UQWarning")
@pytest.mark.parametrize(
    "mean",
    [
        lambda a, b, x: a * x,
        lambda a, b, x: a + b[0] * (x - b[1]).relu(),
        lambda a, b, x: (a * x if a > 0 else a * x / 2) + b.abs().max(),
        lambda a, b, x: (a + b[0] * x).clamp(-0.1, 0.1),
    ],
)
def test_kinks_and_unused_sites_pass(mean):
    assert check_gradients(with_mean(mean), uq.SVI()) == ()
