"""How near an approximation is to the posterior that it stands for.

A statistical model is judged by importance sampling (Yao et al. 2018). A net has too many weights
for that, so its functions are compared with a sampler's: among the rows, between them and beyond.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.torch_internals import map_tensors
from pyrouq.data.batch import Batch
from pyrouq.errors import UnsupportedError
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.export import function_value
from pyrouq.inference.method import Method, Run
from pyrouq.inference.pilot import reference_for
from pyrouq.protocols import BoundModel, Component, Posterior
from pyrouq.protocols.abilities import HasProcess, is_continuous
from pyrouq.protocols.component import attempt
from pyrouq.supervised import Supervised

AMONG, BETWEEN, BEYOND = "among the data", "between the data", "beyond the data"
EDGES = "at the data's edges"

# Limits on a fit's noise and spread over the sampler's, and on the share of the sampler's draws
# that its 90% intervals hold. They leave room for the error of short chains.
_NOISE, _LEAST_SPREAD, _MOST_SPREAD, _LEAST_HELD = (0.72, 1.35), 0.4, 3.0, 0.6
_LEAST_HELD_AWAY = 0.45  # These few rows are picked for being the hardest.
_ROWS, _DRAWS, _CANDIDATES = 120, 160, 400

_PARETO_K, _EVEN_WEIGHTS, _UNEVEN_WEIGHTS = 0.7, 0.4, 0.1
_SHIFT, _STRETCH = 0.5, 1.25  # Of a site's mean, in sds, and of its sd.
_MOST_WEIGHED, _LEAST_WEIGHED, _WEIGHED_VALUES = 2000, 200, 20_000_000
_LEAST_SLOPES, _MOST_SLOPES = 10, 50
_TREND_ROWS, _FALSE_ALARMS = 2000, 0.01

_COMPARE = "Compare it with the sampler by uq.checks.sampler_agreement(fit)."


class Finding(NamedTuple):
    """The figures for the diagnosis's table, any problems, and why there was no check."""

    table: dict[str, Any]
    problems: list[str]
    skipped: str | None = None


def judged(
    model: BoundModel, method: Method, posterior: Posterior, run: Run, slow: bool
) -> Posterior:
    """With what was found among its problems, and in its info as "fidelity".

    A `slow` model cannot be traced, and so is unlikely to run on many draws at once.
    """
    if posterior.kind not in ("approximation", "members") or not model.sites:
        return posterior
    with isolated(run.seed, model.dtype), validation(False):
        found = None
        if model.kind.judged_by == "parameters" and model.stream is None:
            found = _by_importance(model, method, posterior, slow)
            found = found or _by_slopes(model, posterior)
        found = found or _by_functions(model, method, posterior, run)
    info = posterior.info | {"fidelity": found._asdict()}
    return replace(posterior, info=info, problems=(*posterior.problems, *found.problems))


def caveat_of(posterior: Posterior) -> str | None:
    """Why the split of this posterior's predictions is not to be trusted, if that was found."""
    return " ".join(posterior.info.get("fidelity", {}).get("problems", ())) or None


def _unchecked(why: str) -> Finding:
    note = f"The approximation is not checked: {why}. {_COMPARE}"
    return Finding({"approximation": "not checked"}, [], note)


# By importance sampling.


def _by_importance(
    model: BoundModel, method: Method, posterior: Posterior, slow: bool
) -> Finding | None:
    size = model.batch.n_rows + sum(math.prod(site.shape) for site in model.sites.values())
    quarter = posterior.info.get("gradient_evaluations", 0) // 4
    count = min(max(quarter, _LEAST_WEIGHED if slow else _WEIGHED_VALUES // size), _MOST_WEIGHED)
    if count < _LEAST_WEIGHED:
        return _unchecked("it would take too long on so many rows")
    if (sample := method.importance_sample(model, posterior, count)) is None:
        return None
    draws, log_ratios = sample
    use = "Use method='nuts'" + ", or guide='fullrank' or 'flow'" * (method.oracle == "meanfield")
    if still := [n for n, v in draws.items() if v.is_floating_point() and (v == v[0]).all()]:
        return Finding({}, [f"The guide gives {still[0]!r} one value, and so no spread. {use}."])
    weights, k = pareto_smoothed(log_ratios)
    effective = 1 / float(weights.square().sum())
    table = {"Pareto k": k, "effective importance draws": f"{effective:.0f} of {count}"}
    wrong = [name for name, v in draws.items() if _moved(v.reshape(count, -1).double(), weights)]
    # Weights that are nearly even can still have a heavy tail, which then changes nothing.
    # And so few draws can miss the tail altogether, where the weights are far from even.
    heavy = effective < (_UNEVEN_WEIGHTS if k <= _PARETO_K else _EVEN_WEIGHTS) * count
    if not (heavy or wrong):
        return Finding(table, [])
    what = f"above all those of {', '.join(map(repr, wrong[:4]))}" if wrong else "or correlations"
    return Finding(
        table,
        [
            f"The approximation is far from the posterior (Pareto k {k:.2f}, and {effective:.0f} "
            f"effective draws of {count}). Do not trust its sds and intervals, {what}. {use}."
        ],
    )


def pareto_smoothed(log_ratios: Tensor) -> tuple[Tensor, float]:
    """Importance weights that sum to 1, and the shape k of their tail (Vehtari et al. 2024)."""
    log_ratios = log_ratios.double().nan_to_num(-1e30, neginf=-1e30)
    ratios, order = (log_ratios - log_ratios.max()).exp().sort()
    size = math.ceil(min(len(ratios) / 5, 3 * len(ratios) ** 0.5))
    cut = ratios[-size - 1].clone()
    if cut > 1 - 1e-3:  # The approximation is exact, and what varies is rounding.
        return log_ratios.softmax(0), 0.0
    k, sigma = fit_generalized_pareto(ratios[-size:] - cut)
    if not math.isfinite(k * sigma):
        return log_ratios.softmax(0), math.inf
    levels = (torch.arange(size, dtype=torch.float64) + 0.5) / size
    ratios[-size:] = (cut + sigma * torch.expm1(-k * torch.log1p(-levels)) / k).clamp_max(1)
    return ratios[order.argsort()] / ratios.sum(), k


def _moved(values: Tensor, weights: Tensor) -> bool:
    """Whether the weights change a mean or an sd of ``(draw, entry)`` much, and beyond chance."""
    values = values[:, values.std(0) > 0]
    scores = (values - values.mean(0)) / values.std(0)
    mean, error = weights @ scores, 3.5 * float(weights.norm())
    log_sd = (weights @ (scores - mean).square()).log() / 2
    stretched = log_sd.abs() > max(math.log(_STRETCH), error / 2**0.5)
    return bool(((mean.abs() > max(_SHIFT, error)) | stretched).any())


# By slopes.


def _by_slopes(model: BoundModel, posterior: Posterior) -> Finding | None:
    """Draws with no density, such as an ensemble's, by Stein's identity. None if they pass.

    Under the posterior, an entry's covariance with the slope of −log p along it is 1. Draws from
    a Gaussian's narrower copy have the square of the ratio of their sds.
    """
    draws = {name: value.flatten(0, 1) for name, value in posterior.samples.items()}
    count = min(math.prod(posterior.shape), _MOST_SLOPES)
    if count < _LEAST_SLOPES or model.not_a_likelihood or not is_continuous(model):
        return None
    density, places, slopes = Density(model, False, posterior.points), [], []
    for i in range(count):
        places.append(density.unconstrain({name: value[i] for name, value in draws.items()}))
        with torch.enable_grad():
            z = places[-1].clone().requires_grad_()
            slopes.append(torch.autograd.grad(-density.log_prob(z), z)[0])
    z, slope = (one - one.mean(0) for one in map(torch.stack, (places, slopes)))
    products, wrong = density.layout.split(z * slope * count / (count - 1)), []
    for name in model.sites:
        each = products[name].reshape(count, -1).mean(1)
        error = 3.5 * each.std() / count**0.5
        if each.mean() + error < _STRETCH**-2 or each.mean() - error > _STRETCH**2:
            wrong.append(name)
    if not wrong:
        return None
    problem = (
        "The spread of the draws is far from the posterior's. Do not trust their sds and "
        f"intervals, above all those of {', '.join(map(repr, wrong[:4]))}. Use method='nuts'."
    )
    return Finding({}, [problem])


# By functions.


class Agreement(NamedTuple):
    """Of a fit with a sampler, for each row and output.

    Attributes
    ----------
    sd, sampler_sd
        The epistemic sd of the mean, or of a class's probability.
    held
        The share of the sampler's draws inside the fit's 90% interval.
    noise
        The fit's aleatoric sd over the sampler's, or its entropy for classes. NaN with neither.
    """

    sd: Tensor
    sampler_sd: Tensor
    held: Tensor
    noise: Tensor

    @classmethod
    def of(cls, values: Tensor, sampled: Tensor, noise: Tensor | None = None) -> "Agreement":
        """From the fit's and the sampler's ``(draw, quantity)``."""
        lower, upper = values.quantile(values.new_tensor([0.05, 0.95]), 0)
        held = ((lower <= sampled) & (sampled <= upper)).double().mean(0)
        noise = torch.full_like(held, torch.nan) if noise is None else noise
        return cls(values.std(0, correction=0), sampled.std(0), held, noise)

    @property
    def figures(self) -> dict[str, float]:
        return {
            "noise": float(self.noise.log().nanmean().exp()),
            "spread": float((self.sd / self.sampler_sd).nanmedian()),
            "held": float(self.held.mean()),
        }


def _by_functions(model: BoundModel, method: Method, posterior: Posterior, run: Run) -> Finding:
    pilot = reference_for(model, run, posterior.info.get("gradient_evaluations", 0))
    if pilot is None:
        unchecked = _unchecked("short chains on this model would add over half to the fit's time")
        return _gone_flat(model, method, posterior, run) or unchecked
    own = Draws.of(model, method.outputs(model, posterior), posterior, run.seed)
    sampled = Draws.of(pilot.model, None, pilot.posterior, run.seed)
    try:
        found = agreements(own.thinned(_DRAWS), sampled, regions(own))
    except UnsupportedError:
        return _unchecked("the model's predictions have no mean to compare")
    among = found[AMONG].figures
    table = {"noise over a short sampler's": among["noise"]} if among["noise"] > 0 else {}
    table["its draws inside our 90% band"] = among["held"]
    table["the same, where it is least"] = min(one.figures["held"] for one in found.values())
    table |= {f"spread over its, {place}": one.figures["spread"] for place, one in found.items()}
    return Finding(table, disagreements(found, model))


def _gone_flat(model: BoundModel, method: Method, posterior: Posterior, run: Run) -> Finding | None:
    """On a faint signal, a sparse GP's ELBO can prefer a kernel variance of nearly 0.

    That needs no sampler to see: a line in one input explains more than the whole fit does.
    """
    batch, y = model.batch, model.observed
    sparse = isinstance(model, HasProcess) and model.independent_rows and not model.stream
    if not sparse or y is None or model.target.classes or batch.censored is not None:
        return None
    counted = torch.ones(len(y)) if batch.weights is None else batch.weights
    some = counted.nonzero()[:: -(-len(y) // _TREND_ROWS), 0]
    rows, n = batch.take(some), len(some)
    if not (isinstance(rows.x, Tensor) and rows.x.ndim == 2 and rows.x.is_floating_point()):
        return None
    own = Draws.of(model, method.outputs(model, posterior), posterior, run.seed).thinned(16)
    means = attempt(lambda: own.per_row(rows, function_value).mean((0, 1)).reshape(n, -1))
    if means is None:
        return None
    errors, x = y[some].reshape(n, -1) - means, rows.x.double()
    scores = ((x - x.mean(0)) / x.std(0)).nan_to_num(0.0, 0.0, 0.0)
    slopes = (scores.T @ errors / n).abs().amax(0)
    limit = -torch.special.ndtri(torch.tensor(_FALSE_ALARMS / 2 / x.shape[1] / len(slopes)))
    if not ((slopes > limit * errors.std(0) / n**0.5) & (slopes > means.std(0))).any():
        return None
    problem = (
        "The fit is nearly flat, and misses a trend that a straight line finds, so it takes signal "
        "for noise. Do not trust its mean or its split. Use an exact uq.GP(), a Linear kernel "
        "beside the others, or uq.BNN()."
    )
    return Finding({}, [problem])


def disagreements(found: dict[str, Agreement], model: BoundModel) -> list[str]:
    """A sentence on what not to trust, and what to use, or none."""
    figures, faults = {place: one.figures for place, one in found.items()}, []
    for place, own in figures.items():
        away = place in (BETWEEN, EDGES, BEYOND)
        if not away and (own["noise"] < _NOISE[0] or own["noise"] > _NOISE[1]):
            faults.append(f"the aleatoric part, which is {own['noise']:.2g} times as large")
        if own["spread"] < _LEAST_SPREAD or (place == AMONG and own["spread"] > _MOST_SPREAD):
            faults.append(f"the epistemic sd {place}, which is {own['spread']:.2g} times as large")
        elif own["held"] < (_LEAST_HELD_AWAY if away else _LEAST_HELD):
            held = f"{own['held']:.0%}"
            faults.append(f"the mean's 90% intervals {place}, which hold {held} of its draws")
    if not faults:
        return []
    sampler = "nuts" if model.kind.judged_by == "parameters" else "mclmc"
    return [
        f"The fit disagrees with the sampler. Do not trust {'; nor '.join(faults)}. Use "
        f"method={sampler!r}."
    ]


def agreements(own: Draws, sampled: Draws, places: dict[str, Batch]) -> dict[str, Agreement]:
    """How two sets of equally weighted draws agree on the rows of each place."""
    found = {}
    for place, rows in places.items():
        (values, noise), (others, wanted) = (
            draws.per_row(rows, _function_and_noise).flatten(0, 1).unbind(-1)
            for draws in (own, sampled)
        )
        ratio = noise.mean(0) / wanted.mean(0)
        if own.bound.target.classes:  # Of a row's classes, the one that varies most.
            pick = others.std(0).argmax(-1)
            values, others = (v[:, range(len(pick)), pick] for v in (values, others))
            ratio = (noise.mean() / wanted.mean()).expand(len(pick))
        else:
            values, others, ratio = values.flatten(1), others.flatten(1), ratio.sqrt().flatten()
        found[place] = Agreement.of(values, others, ratio)
    return found


def _function_and_noise(component: Component) -> Tensor:
    """``(draw, row, output, 2)``: a draw of the function, and the aleatoric variance or entropy."""
    value = function_value(component)
    if attempt(component.probs) is not None:
        noise = attempt(lambda: component.aleatoric_entropy()[..., None])
    else:
        noise = attempt(component.aleatoric_var)
        if (within := attempt(component.epistemic_var)) is not None:  # As a GP's draw has.
            value = value + within.sqrt() * torch.randn_like(value)
    noise = value * torch.nan if noise is None else noise.expand_as(value)
    return torch.stack([value, noise], -1).reshape(*value.shape[:2], -1, 2).double()


def regions(draws: Draws) -> dict[str, Batch]:
    """Some training rows, and where the inputs are a table of numbers, rows away from them."""
    bound, batch = draws.bound, draws.bound.batch
    if draws.keeps_rows_together or not bound.independent_rows:
        return {AMONG: batch}
    counted = torch.ones(batch.n_rows) if batch.weights is None else batch.weights
    order = counted.nonzero()[:, 0]
    batch = batch.take(order[torch.randperm(len(order))[: 10 * _ROWS]])
    rows = batch.take(slice(_ROWS))
    if not (isinstance(batch.x, Tensor) and batch.x.is_floating_point()):
        return {AMONG: rows}
    x = batch.x.reshape(batch.n_rows, -1)
    # Flags and codes have no values between or beyond theirs.
    coded = (x == x.round()).all(0) | ((x == x.amin(0)) | (x == x.amax(0))).all(0)
    if coded.all():
        return {AMONG: rows}
    centre, sd = x[:, ~coded].mean(0), x[:, ~coded].std(0)
    scores = (x[:, ~coded] - centre) / sd

    def at(moved: Tensor) -> Batch:
        some = map_tensors(torch.clone, rows.take(torch.arange(len(moved)) % rows.n_rows))
        flat = some.x.reshape(len(moved), -1)
        flat[:, ~coded] = centre + sd * moved
        some = some._replace(x=flat.reshape(some.x.shape))
        return bound.prepared(some) if isinstance(bound, Supervised) else some

    outside = _outside(scores)
    edges = outside.clamp(scores.amin(0), scores.amax(0))
    return {AMONG: rows, BETWEEN: at(_in_gaps(scores)), EDGES: at(edges), BEYOND: at(outside)}


def _in_gaps(x: Tensor) -> Tensor:
    """Of points on lines between rows, the tenth that are farthest from any row."""
    first, second = x[torch.randint(len(x), (2, _CANDIDATES))]
    points = first.lerp(second, torch.rand(_CANDIDATES, 1, dtype=x.dtype))
    return points[torch.cdist(points, x).amin(1).topk(_CANDIDATES // 10).indices]


def _outside(x: Tensor) -> Tensor:
    """In the directions of some rows, from 1.5 to 3 times as far out as nearly all of them."""
    radii = x.norm(dim=1, keepdim=True)
    directions = (x / radii.clamp_min(1e-6))[: _ROWS // 2]
    return directions * radii.quantile(0.95) * torch.linspace(1.5, 3, len(directions))[:, None]
