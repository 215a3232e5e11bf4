"""Simulation-based calibration of real methods, on a posterior with a strong correlation."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest

import pyrouq as uq


def model(x, y=None):
    w = pyro.sample("w", dist.Normal(0.0, 1.0).expand([2]).to_event(1))
    with pyro.plate("row", len(x)):
        pyro.sample("y", dist.Normal(x @ w, 0.5), obs=y)


@pytest.mark.slow
def test_nuts_passes_and_mean_field_is_caught():
    rng = np.random.default_rng(0)
    a = rng.normal(size=20)
    x = np.c_[a, a + 0.1 * rng.normal(size=20)]
    exact, narrow = (
        uq.checks.sbc(model, x, a, method=method, replicates=40, draws=19)
        for method in (uq.NUTS(chains=1, draws=200, warmup=100), uq.SVI())
    )
    assert (exact.table["fault"] == "").all()
    assert narrow.table.loc[["w[0]", "w[1]"], "fault"].tolist() == ["too narrow"] * 2
