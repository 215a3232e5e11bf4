"""Metropolis–Hastings with a proposal of the user's."""

import pyro
import pyro.distributions as dist
import pytest
import torch

import pyrouq as uq

pytestmark = pytest.mark.filterwarnings("ignore::pyrouq.errors.DiagnosisWarning")


def model():
    rate = pyro.sample("rate", dist.Gamma(1.0, 1.0))
    pyro.sample("count", dist.Poisson(rate), obs=torch.tensor(2.0))


def fitted(proposal, draws=1000):
    method = uq.Metropolis(chains=1, draws=draws, warmup=20, proposal=proposal)
    return uq.fit(model, method=method, compile=False, seed=0)


@pytest.mark.parametrize(
    "proposal",
    [
        lambda now: {"rate": dist.LogNormal(now["rate"].log(), 1.2)},
        lambda now: {"rate": dist.Normal(0.5, 2.0)},
    ],
)
def test_an_uneven_proposal_is_corrected(proposal):
    # The posterior is Gamma(3, 2), and the Monte Carlo error of its mean about 0.06. With no
    # correction the first proposal gives a mean of 1, and with the ratio upside down 0.5.
    rate = fitted(proposal).posterior["rate"]
    assert rate.mean().item() == pytest.approx(1.5, abs=0.18)
    assert rate.std().item() == pytest.approx(0.75**0.5, abs=0.18)


def test_such_a_fit_is_saved_and_described(tmp_path):
    fit = fitted(lambda now: {"rate": dist.Exponential(1.0)}, draws=20)
    assert "0x" not in fit.methods_paragraph()
    fit.save(tmp_path / "fit.nc")
    assert uq.load(tmp_path / "fit.nc", model=model).posterior.equals(fit.posterior)


@pytest.mark.parametrize(
    "found", [{}, {"rate": 1.0}, {"rate": dist.Normal(torch.zeros(2), 1.0)}, dist.Normal(0.0, 1.0)]
)
def test_a_proposal_that_does_not_suit_the_sites_is_refused(found):
    with pytest.raises(uq.InputError, match="proposal"):
        fitted(lambda now: found)
