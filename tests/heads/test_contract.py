"""One contract for every head under every method."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import integrate

import pyrouq as uq
from pyrouq.core.isolation import isolated
from tests.heads.cases import CASES, EVERY, N, X

METHODS = {
    "nuts": uq.NUTS(chains=1, draws=10, warmup=10, max_tree_depth=2),
    "svi": uq.SVI(steps=10, draws=10, temperature=1.0),
    "laplace": uq.Laplace(steps=20, draws=10, tune=False),
    "map": uq.MAP(steps=20),
}
ROWS = X[:2]
SAMPLES = 20_000


def pairings():
    """Each head meets each method. Its variants meet MAP, and a sampler if that refuses them."""
    for name, case in EVERY.items():
        for method in METHODS:
            refused = method == "nuts" and case.head.not_a_likelihood
            if name in CASES or method == "map" or refused:
                marks = () if method == "map" or refused else pytest.mark.slow
                yield pytest.param(name, method, marks=marks, id=f"{name}-{method}")


@pytest.mark.parametrize(("name", "method"), list(pairings()))
def test_contract(name, method, tmp_path):
    case = EVERY[name]
    # A sampler would train a net with hidden layers first, at far more cost than all the rest.
    model = uq.BNN(head=case.head, hidden=[] if method == "nuts" else [3])
    options = {"method": METHODS[method], "seed": 0, "compile": False}
    if case.head.not_a_likelihood and method == "nuts":
        with pytest.raises(uq.UnsupportedError, match="method="):
            uq.fit(model, X, case.y, **options)
        return
    fit = uq.fit(model, X, case.y, **options)
    pred = fit.predict(ROWS)
    for lack, ask in {
        "density": lambda: fit.predict().log_prob(case.y),
        "mean": lambda: pred.mean,
        "variance": pred.decompose,
    }.items():
        if lack in case.lacks:
            with pytest.raises(uq.UnsupportedError, match=f"no {lack}.*quantile"):
                ask()
    if "density" not in case.lacks:
        assert np.isfinite(fit.predict().log_prob(case.y)).all()
    (check_classes if pred.classes else check_numbers)(fit, pred, case)

    groups = ["posterior", "posterior_predictive", "observed_data", "log_likelihood"]
    exported = fit.to_arviz(groups=groups)
    assert exported.posterior_predictive["y"].shape[2] == N
    if method != "map" and not case.head.not_a_likelihood:
        assert exported.log_likelihood["y"].shape[2:] == (N,)
        each = np.exp(exported.log_likelihood["y"]).mean(("chain", "draw"))
        assert np.allclose(np.log(each), fit.predict().log_prob(case.y), atol=1e-3)

    fit.save(tmp_path / "fit.nc")
    again = uq.load(tmp_path / "fit.nc", model if name == "own" else None)
    pd.testing.assert_frame_equal(again.predict(ROWS).to_dataframe(), pred.to_dataframe())


def check_classes(fit, pred, case):
    probs = np.exp([pred.log_prob([label] * len(ROWS)) for label in pred.classes]).T
    assert np.allclose(probs, pred.probs) and np.allclose(probs.sum(1), 1)
    samples = pred.sample(SAMPLES, seed=0).values
    seen = np.stack([(samples == label).mean(0) for label in pred.classes], 1)
    assert (np.abs(seen - probs) < 5 * np.sqrt(probs * (1 - probs) / SAMPLES) + 1e-4).all()
    each = torch.tensor(pred.draws["probs"].values)
    if "concentration" in pred.draws:
        with isolated(0):
            concentration = torch.tensor(pred.draws["concentration"].values)
            each = torch.distributions.Dirichlet(concentration).sample((4000,)).flatten(0, 1)
    entropies, split = torch.special.entr(each).sum(-1), pred.decompose()
    error = 5 * entropies.std(0).numpy() / 4000**0.5 if "concentration" in pred.draws else 0
    assert (np.abs(split.aleatoric_entropy - entropies.mean(0).numpy()) <= error + 1e-9).all()
    assert np.allclose(split.aleatoric_entropy + split.epistemic_entropy, split.total_entropy)
    assert np.allclose(split.total_entropy, -(probs * np.log(probs)).sum(1))


def check_numbers(fit, pred, case):
    discrete = pred.chunks.first.component.discrete
    samples = pred.sample(SAMPLES, seed=0).values
    for q in (0.05, 0.5, 0.95):
        quantile = pred.quantile(q).values
        at = pred.cdf(quantile).values
        if discrete:
            assert (pred.cdf(quantile - 1) < q).all() and (at >= q).all()
        else:
            assert (pred.cdf(quantile - 1e-12) < q + 1e-6).all() and (at > q - 1e-6).all()
            assert np.allclose(at, q, atol=1e-6) or np.isin(quantile, (0, 1)).any()
        seen = (samples <= quantile).mean(0)
        assert (np.abs(seen - at) < 5 * np.sqrt(at * (1 - at) / SAMPLES) + 1e-4).all()
    if "density" in case.lacks:
        with pytest.raises(uq.UnsupportedError):
            pred.quantile(0.999)
    else:
        assert total_mass(fit, pred, case, discrete) == pytest.approx(1, abs=0.01)
    if "variance" not in case.lacks:
        check_split(pred, case)


def total_mass(fit, pred, case, discrete):
    """The first row's density, summed or integrated over a grid in the target's units."""
    edge = np.geomspace(1e-4, 0.05, 8)
    ends = pred.quantile(np.r_[edge, 0.25, 0.5, 0.75, 1 - edge[::-1]]).values[:, 0]
    ends = ends.reshape(len(ends), -1)[:, :2].T
    # A bound that the values reach has a probability of its own, beside the density.
    atoms = [] if discrete else [v for v in (0, 1) if (np.asarray(case.y) == v).any()]
    if atoms:
        ends = ends.clip(1e-9, 1 - 1e-9 if 1 in atoms else None)
    if discrete:
        axes = [np.arange(column[-1] + 1) for column in ends]
    else:
        steps = np.linspace(0, ends.shape[1] - 1, 400 if len(ends) == 1 else 145)
        axes = [np.interp(steps, range(len(column)), column) for column in ends]
    grid = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
    if len(pred.target.names) == 3:  # Shares: the third follows from the others.
        grid = np.c_[grid, 1 - grid.sum(1)]
    density = np.exp(fit.predict(ROWS[[0] * len(grid)]).log_prob(grid).values)
    density = density.reshape([len(axis) for axis in axes])
    for axis in reversed(axes):
        density = density.sum(-1) if discrete else integrate.trapezoid(density, axis)
    return density + sum(np.exp(pred.log_prob(value).values[0]) for value in atoms)


def check_split(pred, case):
    """Against samples from each draw on its own."""
    split, component = pred.decompose(), pred.chunks.first.component
    with isolated(0):
        samples = component.distribution().sample((SAMPLES // 4,)).numpy()
    means = component.mean().numpy()
    assert (np.abs(samples.mean(0) - means) < 5 * samples.std(0) / len(samples) ** 0.5).all()
    within, own = ((samples - means) ** 2).mean(1), component.epistemic_var().numpy().mean(0)
    if isinstance(case.head, uq.heads.Evidential | uq.heads.StudentT) and not getattr(
        case.head, "df", 0
    ):
        # With under 4 degrees of freedom, a sample's variance has no error bar: use the formula.
        fn = component.inner.distribution()
        within = (component.scale**2 * fn.variance).numpy().mean(0)[None].repeat(2, 0)
    error = 5 * within.std(0) / len(within) ** 0.5 + 1e-9 * within.mean(0)
    assert (np.abs(split.aleatoric_var + own - within.mean(0)) < error).all()
    assert np.allclose(split.epistemic_var, means.var(0) + own, atol=1e-12)
    assert np.allclose(split.aleatoric_var + split.epistemic_var, pred.sd**2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "per_row"),
    [
        ("zeros-and-amounts", {"censored": np.arange(N) % 2}),
        ("ZeroInflated", {}),
        ("Binomial", {"trials": np.arange(N) + 30}),
        ("Ordinal", {}),
        ("Laplace", {}),
        ("bounded", {}),
    ],
)
def test_compiled_natively(name, per_row):
    model, method = uq.BNN(head=EVERY[name].head, hidden=[3]), uq.MAP(steps=5)
    fits = [
        uq.fit(model, X, EVERY[name].y, method=method, seed=0, compile=compile, **per_row)
        for compile in (True, False)
    ]
    assert fits[0].info["backend"] == "native"
    np.testing.assert_allclose(fits[0].losses, fits[1].losses, rtol=1e-4)
