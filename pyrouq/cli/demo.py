"""``pyrouq demo``: two small problems by three methods, with nothing to download."""

import time
import warnings
from argparse import Namespace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from sklearn.datasets import load_diabetes

import pyrouq as uq
from pyrouq.cli.tables import hold_out
from pyrouq.core.atomic import replacing, require_writable
from pyrouq.core.isolation import resolve_seed
from pyrouq.errors import DiagnosisWarning, notice

_METRICS = ["nll", "rmse", "coverage_90"]
_METHODS = {
    "NUTS": uq.NUTS(chains=2, warmup=200, draws=300, target_accept=0.9, max_tree_depth=8),
    "SVI": uq.SVI("flow"),  # A mean-field guide is too sure beyond the data.
    "Laplace": uq.Laplace(),
}


def run(arguments: Namespace) -> None:
    seed = resolve_seed(arguments.seed)
    arguments.out.mkdir(parents=True, exist_ok=True)
    require_writable(arguments.out / "demo.png")
    figure = Figure(figsize=(13, 8), layout="constrained")
    top, bottom = figure.subplots(2, 3)
    for ax in top[1:]:
        ax.sharey(top[0])
    _toy(top, bottom[0], bottom[1], seed)
    _diabetes(bottom[2], seed)
    with replacing(arguments.out / "demo.png") as scratch:
        figure.savefig(scratch, format="png", dpi=110)
    print("Lower nll and rmse are better. A 90% interval should cover 0.90 of held-out rows.")
    print(f"Wrote {arguments.out / 'demo.png'}")


def _toy(band_axes: Any, noise_ax: Any, calibration_ax: Any, seed: int) -> None:
    toy, held = uq.datasets.changing_noise(200, seed), uq.datasets.changing_noise(1000, seed + 1)
    low, high = float(toy.x.min()), float(toy.x.max())
    grid = np.linspace(low - (high - low) / 4, high + (high - low) / 4, 200)
    inside = (grid >= low) & (grid <= high)
    truth: Any = toy.truth(grid[:, None])
    fits = _fits("toy problem", uq.BNN(hidden=(12,)), toy.x, toy.y, seed)
    known: Any = toy.truth(held.x)
    best = uq.Prediction.from_gaussians(known.mean[None], known.sd[None])
    title = "A toy problem with known noise: 200 rows to fit, 1,000 held out"
    _score(title, fits, held.x, held.y, {"the truth": best}, calibration_ax)
    calibration_ax.set_title("Toy problem: calibration")
    noise_ax.plot(grid[inside], truth.sd[inside], "k--", label="the truth")
    for ax, (name, (fit, _)) in zip(band_axes, fits.items(), strict=True):
        pred = fit.predict(grid[:, None])
        uq.plots.bands(
            pred, grid, data=(toy.x, toy.y), truth=np.where(inside, truth.mean, np.nan), ax=ax
        )
        ax.set_title(f"Toy problem: {name}")
        noise = np.sqrt(pred.decompose()["aleatoric_var"].values)
        noise_ax.plot(grid[inside], noise[inside], label=name)
    span = np.ptp(toy.y)
    band_axes[0].set_ylim(toy.y.min() - span / 2, toy.y.max() + span / 2)
    noise_ax.set(title="Toy problem: the noise", xlabel="x", ylabel="aleatoric sd")
    noise_ax.legend(frameon=False)


def _diabetes(ax: Any, seed: int) -> None:
    train, held = hold_out(load_diabetes(as_frame=True, scaled=False).frame, 0.25, seed)
    (x, y), (x_held, y_held) = ((t.drop(columns="target"), t["target"]) for t in (train, held))
    fits = _fits("diabetes table", uq.BNN(hidden=(4,), head=uq.heads.Gaussian()), x, y, seed)
    flat = uq.Prediction.from_gaussians(*(np.full((1, len(held)), v) for v in (y.mean(), y.std())))
    title = f"scikit-learn's diabetes table: {len(train)} rows to fit, {len(held)} held out"
    _score(title, fits, x_held, y_held.to_numpy(), {"no predictors": flat}, ax)
    ax.set_title("Diabetes: calibration")


def _fits(problem: str, model: Any, x: Any, y: Any, seed: int) -> dict[str, tuple[Any, float]]:
    fits = {}
    for name, method in _METHODS.items():
        notice(f"Fitting the {problem} by {name}.")
        started = time.perf_counter()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DiagnosisWarning)  # They are printed under the scores.
            fit = uq.fit(model, x, y, method=method, seed=seed)
        fits[name] = fit, time.perf_counter() - started
    return fits


def _score(
    title: str, fits: dict[str, Any], x: Any, y: Any, others: dict[str, Any], ax: Any
) -> None:
    rows = {}
    for name, (fit, seconds) in fits.items():
        pred = fit.predict(x)
        rows[name] = {**uq.score(pred, y, metrics=_METRICS), "seconds": seconds}
        uq.plots.calibration(pred, y, label=name, ax=ax)
    rows |= {name: dict(uq.score(pred, y, metrics=_METRICS)) for name, pred in others.items()}
    table = pd.DataFrame(rows).T.to_string(float_format="{:.2f}".format, na_rep="")
    doubts = [f"{n}: {p}" for n, (fit, _) in fits.items() for p in fit.diagnose().problems]
    print(title, table, *doubts, "", sep="\n", flush=True)
