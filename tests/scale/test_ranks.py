"""Two torchrun ranks, each with a shard of the rows."""

import numpy as np
import pytest

import pyrouq as uq
from benchmarks.clusters import torchrun
from tests.scale import sharded
from tests.scale.cases import PRIOR_SD, conjugate, errors, linear_model
from tests.scale.sharded import X, Y


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(2, sharded.__file__, folder)
    return [dict(np.load(folder / f"{rank}.npz")) for rank in range(2)]


@pytest.mark.slow
def test_the_conjugate_posterior_with_the_prior_counted_once(ranks):
    mean_error, sd_error = errors(ranks[0]["shards"], X, Y)
    assert mean_error < 0.2
    assert sd_error < 0.07
    (mean, sd), twice = conjugate(X, Y), conjugate(X, Y, PRIOR_SD / 2**0.5)[0]
    assert np.abs((twice - mean) / sd).max() > 2


@pytest.mark.slow
def test_all_ranks_get_the_same_fit_also_from_a_checkpoint(ranks):
    for name, values in ranks[0].items():
        np.testing.assert_array_equal(values, ranks[1][name])
    np.testing.assert_array_equal(ranks[0]["shards"], ranks[0]["resumed"])


@pytest.mark.slow
def test_scales_are_those_of_all_the_rows(ranks):
    y = 1000 + 10 * Y
    np.testing.assert_allclose(ranks[0]["scale"], [y.mean(), y.std()])
    design = np.column_stack([X, np.ones(len(X))])
    least_squares = design @ np.linalg.lstsq(design, y)[0]
    assert np.abs(ranks[0]["line"] - least_squares).mean() < 10 / len(y) ** 0.5


@pytest.mark.slow
def test_a_loader_with_a_distributed_sampler(ranks):
    assert errors(ranks[0]["loader"], X, Y)[0] < 0.2


@pytest.mark.slow
def test_ranks_that_hold_the_same_rows_are_refused(ranks):
    assert "count twice" in str(ranks[0]["twice"])


def test_without_torchrun_it_says_how_to_start(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    with pytest.raises(uq.InputError, match="torchrun"):
        uq.fit(linear_model(), X, Y, method="svi", distributed=True)
