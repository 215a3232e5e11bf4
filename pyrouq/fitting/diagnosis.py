"""Whether a fit's draws can be trusted."""

import html
import warnings
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import xarray as xr

from pyrouq.errors import UnsupportedError
from pyrouq.fitting.arviz_compat import arviz
from pyrouq.fitting.export import function_value
from pyrouq.fitting.state import FitState
from pyrouq.protocols.abilities import beside_modules
from pyrouq.protocols.kind import ModelKind

# The limits for sites are those of Vehtari et al. (2021).
_R_HAT, _ESS = 1.01, 400
_MOST_CHECKED = 500
# For a net, the limit is on what matters to a prediction: the Monte Carlo error of its mean, as a
# share of the posterior sd of that mean.
_NET_ERROR, _NET_ROWS = 0.3, 100

_ABOUT = {
    "approximation": "This is an approximation. R-hat says nothing about it: check its "
    "calibration on held-out rows too.",
    "members": "These are separate fits, and no posterior sample: R-hat and LOO do not apply.",
    "point": "This is a single point, so its sites add no epistemic uncertainty.",
}


@dataclass
class Diagnosis:
    """A verdict on a fit. It prints as a short table.

    Attributes
    ----------
    problems
        Plain sentences, each with what to try.
    notes
        What to keep in mind even where all is well.
    table
        The figures behind the verdict.
    """

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    table: dict[str, float | int | str] = field(default_factory=dict)

    @property
    def ok(self) -> bool:
        """Whether no problem was found."""
        return not self.problems

    def _cells(self) -> list[tuple[str, str]]:
        cells = [(k, _figure(v) if isinstance(v, float) else str(v)) for k, v in self.table.items()]
        return [*cells, ("verdict", "no problem found" if self.ok else "do not trust it yet")]

    def _remarks(self) -> list[str]:
        return [f"Problem: {text}" for text in self.problems] + [f"Note: {t}" for t in self.notes]

    def __repr__(self) -> str:
        width = max(len(name) for name, _ in self._cells())
        return "\n".join(
            [f"{name:<{width}}  {value}" for name, value in self._cells()] + self._remarks()
        )

    def _repr_html_(self) -> str:
        rows = "".join(
            f"<tr><th>{html.escape(k)}</th><td>{html.escape(v)}</td></tr>" for k, v in self._cells()
        )
        remarks = "".join(f"<li>{html.escape(text)}</li>" for text in self._remarks())
        return f"<table>{rows}</table><ul>{remarks}</ul>"


def _figure(value: float) -> str:
    """The R-hat of chains that never moved has hundreds of digits."""
    return f"{value:.3f}" if abs(value) < 1000 else f"{value:.2g}"


def diagnose(fit: FitState) -> Diagnosis:
    if fit.verdict is not None:
        return Diagnosis(**fit.verdict)
    posterior, (chains, draws) = fit.draws, fit.draws.shape
    result = Diagnosis(list(posterior.problems), table={"method": fit.info["method"]})
    if posterior.kind == "chains":
        result.table["chains × draws"] = f"{chains} × {draws}"
        _judge_mixing(fit, result)
        _judge_trajectories(posterior.stats, fit.bound.kind, result)
    else:
        result.table["draws"] = chains * draws
        result.notes.append(_ABOUT[posterior.kind])
        fidelity = posterior.info.get("fidelity", {})
        result.table |= fidelity.get("table", {})
        result.notes += filter(None, [fidelity.get("skipped")])
    if fit.info.get("unadjusted"):
        wider = " Intervals of averages over rows may be too wide." * fit.bound.kind.overfits
        result.notes.append(f"This sampler has no accept step, so its draws carry a bias.{wider}")
    if posterior.points and posterior.kind != "point":
        names = list(posterior.points)
        listed = ", ".join(names[:6]) + f" and {len(names) - 6} more" * (len(names) > 6)
        result.notes.append(
            f"Point sites are fitted and held fixed, so they add no uncertainty: {listed}."
        )
    return result


def _judge_mixing(fit: FitState, result: Diagnosis) -> None:
    chains, draws = fit.draws.shape
    if draws < 8:
        result.problems.append(f"{draws} draws a chain are too few to judge. Take hundreds.")
        return
    if chains == 1:
        result.problems.append("One chain cannot show that it has converged. Run four.")
    # Sites that were summed out are drawn exactly, given the others.
    sampled = list(fit.form.sites if "handled" in fit.info else fit.bound.sites)
    if fit.bound.kind.judged_by == "predictions" and fit.bound.observed is not None:
        with suppress(UnsupportedError):
            _judge_function(fit, result)
            sampled = [name for name in beside_modules(fit.bound) if name in sampled]
    sites = {name: fit.draws.samples[name].reshape(chains, draws, -1).numpy() for name in sampled}
    if not sites:
        return
    owners = np.repeat(list(sites), [value.shape[-1] for value in sites.values()])
    values = np.concatenate(list(sites.values()), -1)
    # Every site's first entry, and then an even spread. A Cholesky factor has constant entries.
    picked = np.union1d(
        np.unique(owners, return_index=True)[1],
        np.arange(0, len(owners), -(-len(owners) // _MOST_CHECKED)),
    )
    picked = picked[np.ptp(values[..., picked], axis=(0, 1)) > 0]
    if not len(picked):
        result.problems.append("The chains never moved. Check the model's gradients for NaN.")
        return
    r_hat, bulk, tail = _mixing(values[..., picked], tail=True)
    ess, worst = np.minimum(bulk, tail), owners[picked]
    result.table |= {
        "largest R-hat": float(r_hat.max()),
        "smallest bulk ESS": int(bulk.min()),
        "smallest tail ESS": int(tail.min()),
    }
    if r_hat.max() > _R_HAT:
        result.problems.append(
            f"The chains disagree on {str(worst[r_hat.argmax()])!r} (R-hat {_figure(r_hat.max())}, "
            f"over {_R_HAT}). Take more draws and warm-up; if it stays, look for several modes."
        )
    if ess.min() < _ESS:
        result.problems.append(
            f"{str(worst[ess.argmin()])!r} has an effective sample size of {ess.min():.0f}, under "
            f"{_ESS}. Take more draws."
        )


def _judge_function(fit: FitState, result: Diagnosis) -> None:
    bound, (chains, draws) = fit.bound, fit.draws.shape
    rows = slice(None, None, -(-len(bound.index) // _NET_ROWS))
    if bound.independent_rows:
        values = fit.evaluator.per_row(bound.batch.take(rows), function_value)
    else:
        values = fit.evaluator.per_row(bound.batch, function_value)[:, :, rows]
    # Of several outputs or classes, the one that varies most in each row.
    values = values.reshape(chains, draws, values.shape[2], -1)
    widest = values.std((0, 1)).argmax(-1)
    r_hat, bulk, _ = _mixing(values[:, :, range(len(widest)), widest].numpy())
    typical, error = float(np.median(r_hat)), float(np.median(bulk) ** -0.5)
    result.table |= {
        "median R-hat of predictions": typical,
        "median ESS of predictions": int(np.median(bulk)),
    }
    result.notes.append(
        "A net's weights have many equal modes, so it is judged by its predictions."
    )
    if error > _NET_ERROR:
        result.problems.append(
            f"The predictions rest on about {np.median(bulk):.0f} effective draws (R-hat "
            f"{_figure(typical)}), too few for their epistemic spread. Run more chains, or longer "
            "ones."
        )
    elif typical > _R_HAT:
        result.notes.append(
            f"The chains stay in different modes (R-hat {typical:.2f}): the draws are an "
            "ensemble of local posteriors, equally weighted, and not the converged posterior. "
            "Check their calibration on held-out rows."
        )


def _mixing(values: np.ndarray, tail: bool = False) -> tuple[np.ndarray, ...]:
    """Rank-normalised R-hat, bulk ESS and tail ESS of ``(chain, draw, k)``."""
    az = arviz()
    if len(values) == 1:  # ArviZ wants two chains.
        values = values[0, : values.shape[1] // 2 * 2].reshape(2, -1, values.shape[2])
    data = xr.Dataset({"v": (("chain", "draw", "k"), values.astype(np.float64))})
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")  # A chain that never moved divides by zero.
        r_hat, bulk = az.rhat(data)["v"].values, az.ess(data)["v"].values
        tails = az.ess(data, method="tail", prob=(0.05, 0.95))["v"].values if tail else bulk
    return np.nan_to_num(r_hat, nan=np.inf), np.nan_to_num(bulk, nan=1), np.nan_to_num(tails, nan=1)


def _judge_trajectories(stats: dict[str, np.ndarray], kind: ModelKind, result: Diagnosis) -> None:
    if "diverging" in stats:
        result.table["divergences"] = count = int(stats["diverging"].sum())
        if count:
            result.problems.append(
                f"{count} of {stats['diverging'].size} draws diverged, so part of the posterior "
                "may be missed. Raise target_accept, or write hierarchical sites non-centred."
            )
    if (share := np.mean(stats.get("reached_max_treedepth", 0))) > 0.1:
        result.notes.append(
            f"{share:.0%} of draws reached the greatest tree depth. That is slow, not wrong"
            + kind.tree_depth_advice
        )
    if "energy" in stats and stats["energy"].shape[1] >= 50 and kind.least_bfmi is not None:
        energy = stats["energy"]
        bfmi = float((np.mean(np.diff(energy) ** 2, 1) / energy.var(1)).min())
        result.table["smallest E-BFMI"] = bfmi
        if bfmi < kind.least_bfmi:
            result.problems.append(
                f"The energy moves slowly (E-BFMI {bfmi:.2f}), so the tails are poorly explored. "
                "Write hierarchical sites non-centred, or tighten heavy-tailed priors."
            )
