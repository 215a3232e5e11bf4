import numpy as np
import pyro.distributions as dist
import pytest
from scipy import integrate, special, stats
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

import pyrouq as uq
from pyrouq.data.target import Target
from pyrouq.posthoc.recalibration import CountScale
from tests.prediction.test_prediction import of

gaussians, probs = uq.Prediction.from_gaussians, uq.Prediction.from_probs
CLASS_METHODS = ["temperature", "platt", "isotonic"]


def overconfident(n_classes, rows=3000, seed=0):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(rows, n_classes))
    return special.softmax(3 * logits, 1), rng.multinomial(1, special.softmax(logits, 1)).argmax(1)


def test_temperature_finds_the_planted_one():
    p, y = overconfident(4)
    assert uq.recalibrate(probs(p), y).temperature == pytest.approx(3, abs=0.25)


@pytest.mark.parametrize(("ours", "theirs"), [("temperature",) * 2, ("platt", "sigmoid")])
def test_maps_match_scikit_learn(ours, theirs):
    p, y = overconfident(2, 400)
    x = np.log(p)
    model = LogisticRegression(C=1e-2).fit(x[:50], y[:50])
    peer = CalibratedClassifierCV(FrozenEstimator(model), method=theirs).fit(x, y)
    pred = probs(model.predict_proba(x))
    mended = uq.recalibrate(pred, y, ours)(pred)
    np.testing.assert_allclose(mended.probs, peer.predict_proba(x), atol=1e-3)


def test_isotonic_matches_scikit_learn_but_never_says_never():
    p, y = overconfident(2, 400)
    mended = uq.recalibrate(probs(p), y, "isotonic")(probs(p)).probs[:, 1]
    np.testing.assert_allclose(mended, IsotonicRegression().fit_transform(p[:, 1], y), atol=1 / 400)
    assert 0 < mended.min() < mended.max() < 1


@pytest.mark.parametrize("method", CLASS_METHODS)
def test_class_maps_help_on_new_rows_and_have_no_split(method):
    (p, y), (p_new, y_new) = overconfident(3), overconfident(3, seed=1)
    mended = uq.recalibrate(probs(p), y, method)(probs(p_new))
    before, after = uq.score(probs(p_new), y_new), uq.score(mended, y_new)
    assert after["ece"] < before["ece"] / 3 and after["nll"] < before["nll"]
    assert list(mended.to_dataframe()) == ["label", "prob_0", "prob_1", "prob_2"]
    with pytest.raises(uq.UnsupportedError, match="no aleatoric and epistemic split"):
        mended.decompose()


@pytest.mark.parametrize("method", CLASS_METHODS)
def test_one_logit_and_two_logit_forms_agree(method):
    p, y = overconfident(2, 300)
    one = of(lambda logit: dist.Bernoulli(logits=logit), special.logit(p[None, :, 1]))
    one = uq.Prediction(one.chunks.source, one.index, probs(p).target, 1)
    a, b = (uq.recalibrate(pred, y, method)(pred).probs for pred in (one, probs(p)))
    np.testing.assert_allclose(a, b, atol=1e-6)


@pytest.mark.parametrize("method", CLASS_METHODS)
def test_a_missing_class_and_exact_zeros_are_no_error(method):
    p, y = overconfident(3, 300)
    mend = uq.recalibrate(probs(p[y < 2]), y[y < 2], method)
    mended = mend(probs([[0.0, 0.0, 1.0]]))
    assert mended.label.item() == 2 and mended.probs.sum() == pytest.approx(1)


@pytest.mark.parametrize("seed", range(10))
def test_temperature_is_positive_and_never_hurts_its_own_rows(seed):
    p, y = overconfident(3, 12, seed)
    pred, y = probs(p), (y + seed) % 3
    mend = uq.recalibrate(pred, y)
    assert mend.temperature > 0
    assert uq.score(mend(pred), y)["nll"] <= uq.score(pred, y)["nll"] + 1e-12


def test_no_errors_leave_the_temperature_alone():
    with pytest.warns(uq.UQWarning, match="claims certainty"):
        assert uq.recalibrate(probs([0.2, 0.7]), [0, 1]).temperature == 1


def test_scale_is_the_closed_form_and_keeps_the_split():
    rng = np.random.default_rng(0)
    sd, y = rng.uniform(1, 2, (1, 200, 2)), rng.normal(size=(200, 2)) * [1, 20]
    mend = uq.recalibrate(gaussians(0 * sd, sd), y)
    np.testing.assert_allclose(mend.factor, np.sqrt(((y / sd[0]) ** 2).mean(0)), rtol=1e-3)
    new = gaussians(rng.normal(size=(5, 3, 2)), 1.0)
    np.testing.assert_allclose(mend(new).mean, new.mean)
    np.testing.assert_allclose(
        mend(new).decompose().epistemic_var, new.decompose().epistemic_var * np.square(mend.factor)
    )


def test_quantile_mapping_learns_a_skewed_shape_and_is_a_distribution():
    truth = stats.gamma(3, loc=-3)
    y = truth.rvs(4000, random_state=0)
    mend = uq.recalibrate(gaussians(0 * y, 0.05), y, "isotonic")
    one, q = mend(gaussians([0.0], 0.05)), np.array([0.05, 0.5, 0.95])
    np.testing.assert_allclose(truth.cdf(one.quantile(q)[:, 0]), q, atol=0.025)
    assert (one.mean.item(), one.sd.item()) == pytest.approx((0, truth.std()), abs=0.1)
    assert one.cdf(one.quantile(0.3)).item() == pytest.approx(0.3)
    assert stats.kstest(one.sample(500, seed=0)[:, 0], truth.cdf).pvalue > 0.001
    grid = np.linspace(-6, 20, 20001)
    density = np.exp(mend(gaussians(0 * grid, 0.05)).log_prob(grid))
    assert integrate.trapezoid(density, grid) == pytest.approx(1, abs=5e-3)
    assert list(one.to_dataframe()) == ["mean", "sd", "lower", "upper", "median"]
    assert {"nll", "crps", "coverage_90"} <= set(uq.score(one, [0.0]))
    with pytest.raises(uq.UnsupportedError, match="no aleatoric and epistemic split"):
        one.decompose()


def test_a_positive_target_stays_positive_or_is_warned_of():
    y = stats.lognorm(1.0).rvs(300, random_state=0)
    pred = of(dist.LogNormal, [[0.0] * 300], [[0.6]])
    assert uq.recalibrate(pred, y, "isotonic")(pred).quantile(1e-3).min() > 0
    with pytest.warns(uq.UQWarning, match="bounded range"):
        uq.recalibrate(pred, y, "scale")


def test_counts_recover_a_planted_stretch_of_their_normal_scores(tmp_path):
    rng = np.random.default_rng(0)
    rate = rng.uniform(0.5, 20, 2000)
    y = stats.poisson.ppf(special.ndtr(0.4 + 1.7 * rng.normal(size=2000)), rate)
    pred = of(dist.Poisson, [rate.tolist()])
    uq.recalibrate(pred, y).save(tmp_path / "map.nc")
    mend = uq.load(tmp_path / "map.nc")
    assert (mend.shift, mend.factor) == pytest.approx((0.4, 1.7), abs=3 * 1.7 / 2000**0.5)
    assert not uq.checks.pit(pred, y).ok and uq.checks.pit(mend(pred), y).ok


@pytest.mark.parametrize("rate", [0.2, 6.0, 1e5])
def test_recalibrated_counts_are_a_distribution_far_beyond_the_first_one(rate):
    k = np.arange(max(0, rate - 25 * rate**0.5) // 1, rate + 25 * rate**0.5 + 150)
    mend = CountScale(Target(), 0.5, 3.0)
    mass = np.exp(mend(of(dist.Poisson, [[rate] * len(k)])).log_prob(k).values)
    below, above = stats.poisson.logcdf(k, rate), stats.poisson.logsf(k, rate)
    z = np.where(below < above, special.ndtri_exp(below), -special.ndtri_exp(above))
    np.testing.assert_allclose(mass.cumsum(), special.ndtr((z - 0.5) / 3), atol=3e-4)
    one, mean = mend(of(dist.Poisson, [[rate]])), mass @ k
    sd = (mass @ (k - mean) ** 2) ** 0.5
    assert (one.mean.item(), one.sd.item()) == pytest.approx((mean, sd), abs=0.005 * sd)
    assert one.quantile(0.9).item() == pytest.approx(k[mass.cumsum() >= 0.9][0], abs=sd // 500)
    samples = mend(of(dist.Poisson, [[rate] * 900])).sample(1, seed=0)
    assert (samples % 1 == 0).all() and samples.mean() == pytest.approx(mean, abs=4 * sd / 30)
    with pytest.raises(uq.UnsupportedError, match="original"):
        one.decompose()


def test_refusals():
    counts = of(dist.Poisson, [[1.0, 2.0]])
    with pytest.raises(uq.InputError, match="for counts, choose from 'scale'"):
        uq.recalibrate(counts, [1, 2], "isotonic")
    with pytest.raises(uq.InputError, match="at position 1"):
        uq.recalibrate(counts, [1, 1.5])
    with pytest.raises(uq.InputError, match="learnt for counts"):
        uq.recalibrate(counts, [1, 2])(gaussians([0.0, 1.0], 1.0))
    with pytest.raises(uq.InputError, match="for numbers, choose from 'scale'"):
        uq.recalibrate(gaussians([0.0, 1.0], 1.0), [1, 2], "temperature")
