import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, stats

import pyrouq as uq
from pyrouq.data.target import Target
from pyrouq.prediction import Prediction, chunks, prediction
from pyrouq.protocols import Component, FromDistribution


def of(family, *parameters, own_var=None, **options):
    """A prediction from (draw, row) parameters of a Pyro distribution."""
    tensors = torch.broadcast_tensors(*(torch.tensor(p, dtype=torch.float64) for p in parameters))
    draws, rows = tensors[0].shape

    def source(some):
        return FromDistribution(family(*(t[:, some] for t in tensors)), own_var)

    return Prediction(source, pd.RangeIndex(rows), Target(), draws, **options)


@pytest.fixture
def gaussians():
    rng = np.random.default_rng(0)
    return rng.normal(size=(7, 11)), rng.uniform(0.1, 2, (7, 11)), rng.dirichlet(np.ones(7))


def test_weighted_mixture_matches_closed_forms(gaussians):
    mean, sd, w = gaussians
    pred, y = Prediction.from_gaussians(mean, sd, weights=w), np.linspace(-2, 2, 11)
    parts = pred.decompose()
    np.testing.assert_allclose(pred.mean, w @ mean)
    np.testing.assert_allclose(parts.aleatoric_var, w @ sd**2)
    np.testing.assert_allclose(parts.epistemic_var, w @ mean**2 - (w @ mean) ** 2)
    np.testing.assert_allclose(pred.sd**2, parts.total_var)
    np.testing.assert_allclose(pred.cdf(y), w @ stats.norm.cdf(y, mean, sd))
    np.testing.assert_allclose(pred.log_prob(y), np.log(w @ stats.norm.pdf(y, mean, sd)))
    for q in (1e-6, 0.05, 0.5, 0.999):
        exact = optimize.brentq(
            lambda t, q=q: w @ stats.norm.cdf(t, mean[:, 3], sd[:, 3]) - q, -30, 30
        )
        assert pred.quantile(q)[3] == pytest.approx(exact, abs=1e-7)


@pytest.mark.parametrize(
    ("family", "parameters", "oracle"),
    [
        (dist.Cauchy, (3.0, 2.0), stats.cauchy(3, 2)),
        (dist.StudentT, (1.5, 1e6, 1e-3), stats.t(1.5, 1e6, 1e-3)),
        (dist.LogNormal, (0.0, 6.0), stats.lognorm(6)),
        (dist.Gamma, (0.02, 1.0), stats.gamma(0.02)),
        (dist.Normal, (1.7e9, 0.01), stats.norm(1.7e9, 0.01)),
        (dist.Normal, (0.0, 1e-30), stats.norm(0, 1e-30)),
        (dist.Beta, (0.3, 0.3), stats.beta(0.3, 0.3)),
        (dist.Poisson, (0.01,), stats.poisson(0.01)),
        (dist.Poisson, (4.0,), stats.poisson(4)),
        (dist.Poisson, (1e7,), stats.poisson(1e7)),
        (dist.NegativeBinomial, (0.3, 0.99), stats.nbinom(0.3, 0.01)),
    ],
)
def test_quantiles_of_awkward_families(family, parameters, oracle):
    pred, q = of(family, *([[p]] for p in parameters)), [0.001, 0.05, 0.4, 0.95, 0.999]
    np.testing.assert_allclose(pred.quantile(q)[:, 0], oracle.ppf(q), rtol=1e-6)


def test_far_apart_modes_are_not_collapsed_to_one_gaussian():
    pred = Prediction.from_gaussians([[-100.0], [100.0]], 0.01)
    np.testing.assert_allclose(pred.quantile([0.25, 0.75])[:, 0], [-100, 100])


def test_a_quantile_takes_few_cdf_evaluations(monkeypatch):
    rng, calls = np.random.default_rng(0), []
    pred = Prediction.from_gaussians(rng.normal(size=(200, 200)), rng.uniform(0.5, 2, (200, 200)))
    cdf = FromDistribution.cdf
    monkeypatch.setattr(FromDistribution, "cdf", lambda *a: calls.append(1) or cdf(*a))
    pred.quantile(0.95)
    assert len(calls) <= 6


def test_quantiles_come_from_samples_where_there_is_no_cdf():
    pred = of(dist.GammaPoisson, [[5.0]], [[1.0]])
    assert pred.quantile(0.55).item() == stats.nbinom(5, 0.5).ppf(0.55)


def test_chunks_change_nothing_and_bound_the_rows_evaluated(gaussians, monkeypatch):
    mean, sd, w = gaussians
    whole = Prediction.from_gaussians(mean, sd, weights=w)
    monkeypatch.setattr(prediction, "rows_per_chunk", lambda n: 4)
    seen = []

    def source(rows):
        seen.append((rows.start, rows.stop))
        return whole.chunks.source(rows)

    pieces = Prediction(source, whole.index, Target(), 7, torch.tensor(w).log())
    assert not seen
    pd.testing.assert_frame_equal(pieces.to_dataframe(), whole.to_dataframe())
    assert seen == [(0, 4), (4, 8), (8, 11)]
    assert pieces.draws.equals(whole.draws)
    seen.clear()
    coupled = Prediction(source, whole.index, Target(), 7, coupled=True)
    repr(coupled), coupled.sd
    assert seen == [(0, 11)]
    assert chunks.rows_per_chunk(10**9) == 1


def test_interval_of_the_mean_leaves_out_the_noise():
    mean = np.random.default_rng(0).normal(size=(101, 3))
    lower, _ = Prediction.from_gaussians(mean, 50.0).interval(0.8, of="mean")
    np.testing.assert_allclose(lower, np.quantile(mean, 0.1, axis=0, method="hazen"))
    gp = of(dist.Normal, [[1.0]], [[5.0]], own_var=torch.tensor(4.0).double())
    assert gp.interval(0.9, of="mean")[1].item() == pytest.approx(stats.norm(1, 2).ppf(0.95))
    assert gp.decompose().aleatoric_var.item() == 21


def test_samples_follow_the_weights_and_leave_the_generator_alone():
    pred = Prediction.from_gaussians([[0.0, 0.0], [50.0, 50.0]], 1.0, weights=[3, 1])
    state = torch.get_rng_state()
    samples = pred.sample(4000, seed=1)
    assert torch.equal(state, torch.get_rng_state())
    assert samples.equals(pred.sample(4000, seed=1))
    assert ((samples[:, 0] > 25) == (samples[:, 1] > 25)).all()
    assert (samples > 25).mean() == pytest.approx(0.25, abs=1e-3)
    assert stats.kstest(samples.values[samples.values < 25], "norm").pvalue > 0.001


def test_classes_keep_their_labels_and_split_entropy():
    p = np.array([[[1.0, 0.0], [0.2, 0.8]], [[0.0, 1.0], [0.2, 0.8]]])
    pred = Prediction.from_probs(p, ["no", "yes"], index=["a", "b"])
    parts = pred.decompose()
    np.testing.assert_allclose(parts.epistemic_entropy, [np.log(2), 0], atol=1e-15)
    np.testing.assert_allclose(parts.aleatoric_entropy, [0, stats.entropy([0.2, 0.8])])
    assert pred.label.sel(row="b") == "yes"
    np.testing.assert_allclose(pred.log_prob(["no", "no"]), np.log([0.5, 0.2]))
    assert set(pred.sample(50, seed=0).values.ravel()) == {"no", "yes"}
    assert list(pred.to_dataframe())[:3] == ["label", "prob_no", "prob_yes"]
    assert pred.draws.probs.dims == ("draw", "row", "class")
    with pytest.raises(uq.UnsupportedError, match="use probs"):
        _ = pred.mean


def test_several_targets():
    mean = np.random.default_rng(0).normal(size=(3, 4, 2))
    pred, second = Prediction.from_gaussians(mean, 1.0), Prediction.from_gaussians(mean[..., 1], 1)
    np.testing.assert_allclose(pred.to_dataframe().y1_upper, second.interval()[1])
    assert pred.sample(2).dims == ("sample", "row", "output")
    y = pd.DataFrame({"y1": np.ones(4), "y0": np.zeros(4)})
    np.testing.assert_allclose(pred.cdf(y).sel(output="y1"), second.cdf(1.0))
    assert uq.score(pred, y)["crps[y1]"] == pytest.approx(uq.score(second, y.y1)["crps"])


class MeanOnly(Component):
    reason, caveat = "it is a point forecast", "a guess"

    def mean(self):
        return torch.tensor([[1.0, 2.0]]).double()


def test_a_head_with_no_density_gives_what_it_can():
    pred = Prediction(lambda rows: MeanOnly(), pd.RangeIndex(2), Target(), 1)
    assert uq.score(pred, [1.0, 2.0]) == {"rmse": 0.0}
    assert list(pred.to_dataframe()) == ["mean"]
    for missing in (pred.decompose, pred.interval, lambda: pred.log_prob(0.0), lambda: pred.sd):
        with pytest.raises(uq.UnsupportedError, match="point forecast"):
            missing()


def test_a_caveat_reaches_the_split():
    class Heuristic(MeanOnly):
        aleatoric_var = MeanOnly.mean

    pred = Prediction(lambda rows: Heuristic(), pd.RangeIndex(2), Target(), 1)
    assert pred.decompose().attrs["caveat"] == "a guess"


def test_targets_are_matched_to_rows():
    pred = Prediction.from_gaussians([0.0, 5.0, 9.0], 1.0, index=["a", "b", "c"])
    y = pd.Series([9.0, 0.0, 5.0], ["c", "a", "b"])
    np.testing.assert_allclose(pred.cdf(y), 0.5)
    np.testing.assert_allclose(pred.cdf(np.array([[0.0], [5.0], [9.0]])), 0.5)
    with pytest.warns(uq.UQWarning, match="other rows"):
        pred.cdf(y.set_axis(["x", "y", "z"]))
    with pytest.raises(uq.InputError, match="another order"):
        Prediction.from_gaussians([0.0, 5.0, 9.0], 1.0).cdf(y.set_axis([2, 0, 1]))
    with pytest.raises(uq.InputError, match="2 rows and the prediction has 3"):
        pred.cdf([1.0, 2.0])


def test_any_index_is_kept_and_results_are_copies():
    index = pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=["site", "day"])
    pred = Prediction.from_gaussians(np.arange(4.0), 1.0, index=index)
    pred.mean.values[:] = 0
    assert pred.mean.sel(site="b", day=1) == 2
    assert pred.to_dataframe().index.equals(index)


def test_display_escapes_labels():
    pred = Prediction.from_probs(np.full((9, 2), 0.5), ["<script>", "b"])
    assert "<script>" not in pred._repr_html_()
    assert "9 rows" in repr(pred)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Prediction.from_gaussians([0, np.nan], 1), r"mean is nan at \[1\]"),
        (lambda: Prediction.from_gaussians([0, 1], [1, 0]), "sd is 0"),
        (lambda: Prediction.from_gaussians([0, 1], [[1], [1]]), "broadcasts"),
        (lambda: Prediction.from_gaussians([], 1), "empty"),
        (lambda: Prediction.from_gaussians([[0], [1]], 1, weights=[1]), "each of the 2"),
        (lambda: Prediction.from_probs([[2.0, -1.0]]), "logits"),
        (lambda: Prediction.from_probs([[0.2, 0.2]]), "must be 1"),
        (lambda: Prediction.from_probs([0.2], ["a"]), "2 different labels"),
        (lambda: Prediction.from_gaussians([0], 1).interval(90), "level=90"),
        (lambda: Prediction.from_gaussians([0], 1).interval(of="f"), "of='f'"),
    ],
)
def test_bad_input(make, message):
    with pytest.raises(uq.InputError, match=message):
        make()


@pytest.mark.parametrize(
    ("family", "parameters", "oracle"),
    [
        (dist.Normal, (3.0, 0.01), stats.norm(3, 0.01)),
        (dist.StudentT, (2.0, 0.0, 1.0), stats.t(2)),
        (dist.Poisson, (3.0,), stats.poisson(3)),
    ],
)
def test_entropy(family, parameters, oracle):
    pred = of(family, *([[p]] for p in parameters))
    assert pred.entropy().item() == pytest.approx(oracle.entropy(), abs=1e-4)


def test_entropy_is_the_mixture_s_and_joint_over_outputs():
    apart = Prediction.from_gaussians([[-20.0], [20.0]], 1.0)
    expected = stats.norm.entropy() + np.log(2)
    assert uq.score(apart, [0.0], metrics=["entropy"])["entropy"] == pytest.approx(expected, 1e-4)
    pair = Prediction.from_gaussians(np.zeros((1, 1, 2)), 1.0)
    assert pair.entropy().item() == pytest.approx(2 * stats.norm.entropy(), abs=3 / 1000**0.5)


def test_draws_are_by_draw_and_row_and_then_by_the_axes_that_a_component_names():
    class Levels(Component):
        own_axes = {"quantile": {"level": (0.1, 0.9)}}  # noqa: RUF012

        def __init__(self, rows):
            self.values = torch.arange(60.0).reshape(3, 5, 2, 2)[:, rows]

        def parameters(self):
            return {"mean": self.values[..., 0], "quantile": self.values}

    draws = Prediction(Levels, pd.RangeIndex(5), Target(("a", "b")), 3, rows_at_once=2).draws
    assert draws["mean"].dims == ("draw", "row", "output")
    assert draws["quantile"].dims == ("draw", "row", "output", "level")
    assert draws["quantile"].sel(draw=1, row=4, output="b", level=0.1) == 20 + 16 + 2
