"""Is the split real? Change the data or the model, and see whether the right part moves."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pyrouq.bnn.model import BoundBNN
from pyrouq.checks.detection import auroc
from pyrouq.checks.experiments import Refit, refit, run_jobs, seeds_from
from pyrouq.checks.result import Check
from pyrouq.data.frames import as_frame, is_table
from pyrouq.data.rows import take_rows, training_rows
from pyrouq.data.tensors import has_parts
from pyrouq.errors import InputError
from pyrouq.fitting import Fit
from pyrouq.posthoc.reliability import uncertainty
from pyrouq.prediction import Prediction
from pyrouq.prediction.integrals import is_unbounded

_SHUFFLED, _SHIFT, _MOST_HELD = 0.4, 4.0, 500


class _Parts(NamedTuple):
    """``(row, output)`` for the held-out rows."""

    aleatoric: np.ndarray
    epistemic: np.ndarray

    @classmethod
    def of(cls, pred: Prediction) -> "_Parts":
        return cls(
            *(uncertainty(pred, part).to_numpy().reshape(len(pred), -1) for part in cls._fields)
        )


def disentanglement(
    model: Any,
    x: Any,
    y: Any,
    *,
    method: Any = "auto",
    larger: Any = None,
    shifted: Any = None,
    seed: int | None = 0,
    progress: bool = True,
    executor: Any = None,
) -> Check:
    """Test the split by experiment, on a held-out quarter of the rows.

    It costs up to three whole fits, and four to a quarter of the rows.

    After Remarks 4, 5 and 7 of Del Corso et al. (2025):

    - With a quarter of the data, the epistemic part should rise by over 25%, and by that much
      more than the aleatoric part, which should stay within a factor of 2. One quarter can be easy
      to fit by chance, so the parts are averaged over all four.
    - With noise added to the labels, the aleatoric part should take at least a third of the rise
      that the noise implies, and more of it than the epistemic part.
    - On shifted inputs, the epistemic part should rise, and pick them out with an AUROC over 0.7.
    - With more capacity, the epistemic part should not fall by over 25%.

    Parameters
    ----------
    larger
        The model with more capacity. By default, the default net at twice the width; other models
        skip that experiment.
    shifted
        Unfamiliar rows. By default, the held-out ones with each numeric input moved by 4 sds.
    executor
        A `concurrent.futures` executor or a Dask client for the fits. The result is the same.

    Examples
    --------
    >>> import pyrouq as uq
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 200))
    >>> model = uq.BNN(hidden=[], head=uq.heads.Gaussian())
    >>> disentanglement(model, x, x + noise, method="laplace").message
    'Each part moves as it should with less data, label noise, shifted inputs.'
    """
    x, y, _ = training_rows(x, y)
    splitting, fitting = seeds_from(seed, 2)
    rng = np.random.default_rng(splitting)
    order = rng.permutation(len(y))
    if len(order) < 40 or has_parts(x):
        raise InputError(f"x must be one table or array, of at least 40 rows. y has {len(y)}.")
    held, train = np.split(order, [min(len(order) // 4, _MOST_HELD)])
    x_train, y_train, x_held = take_rows(x, train), take_rows(y, train), take_rows(x, held)
    first = [Refit(model, x_train, y_train, fitting)]
    (plain,) = run_jobs(partial(refit, method), first, "plain fit", progress, executor)
    pred = plain.predict(x_held)
    base = _Parts.of(pred)
    y_noisy, implied = _noisy(pred, base, y_train, rng)
    same = _at_width(model, plain, 1) or model  # Left to itself, it shrinks with the data.
    quarters = _quarters(plain, len(train))
    jobs = {
        "less data": [(same, take_rows(x_train, at), take_rows(y_train, at)) for at in quarters],
        "label noise": [(model, x_train, y_noisy)],
    }
    if (larger := larger or _at_width(model, plain, 2)) is not None:
        jobs["more capacity"] = [(larger, x_train, y_train)]
    others = [Refit(*job, fitting) for some in jobs.values() for job in some]
    fits = run_jobs(partial(refit, plain.method), others, "refits", progress, executor)
    parts = (_Parts.of(fit.predict(x_held)) for fit in fits)
    found = {name: _Parts(*np.mean([next(parts) for _ in some], 0)) for name, some in jobs.items()}
    if (shifted := _shifted(x_held, rng) if shifted is None else shifted) is not None:
        found["shifted inputs"] = _Parts.of(plain.predict(shifted))
    return _verdict(base, found, implied)


def _verdict(base: _Parts, found: dict[str, _Parts], implied: float) -> Check:
    # Several targets have their own units, so each is measured against its own total.
    unit = (base.aleatoric + base.epistemic).mean(0) if base.aleatoric.shape[1] > 1 else 1.0
    noise, ignorance = ((part / unit).mean() for part in base)
    records, faults = {"plain fit": (noise, ignorance, 1.0, 1.0, "")}, []
    for name, parts in found.items():
        aleatoric, epistemic = ((part / unit).mean() for part in parts)
        a, e = aleatoric / noise, epistemic / ignorance if ignorance else 1.0
        area = auroc((base.epistemic / unit).mean(1), (parts.epistemic / unit).mean(1))[0]
        rise = aleatoric - noise
        wanted = {
            "less data": {
                "the epistemic part should rise most": e > 1.25 * max(1, a),
                "the aleatoric part should stay": 0.5 < a < 2,
            },
            "label noise": {
                f"the aleatoric part should rise towards ×{1 + implied:.2g}": a - 1 > implied / 3,
                "the noise should not count as epistemic": rise > epistemic - ignorance,
            },
            "shifted inputs": {
                f"the epistemic part should pick them out (AUROC {area:.2f})": e > 1 and area > 0.7
            },
            "more capacity": {"the epistemic part should not fall": e > 0.75},
        }[name]
        missed = [rule for rule, met in wanted.items() if not met]
        # Shuffling labels that the inputs hardly predict adds no noise to speak of.
        moot = name == "label noise" and implied < 0.15
        outcome = "not judged" if moot else "failed" if missed else "passed"
        if outcome == "failed":
            faults.append(f"With {name}, {missed[0]}: aleatoric ×{a:.2g}, epistemic ×{e:.2g}.")
        records[name] = (aleatoric, epistemic, a, e, outcome)
    columns = ["aleatoric", "epistemic", "aleatoric_ratio", "epistemic_ratio", "outcome"]
    table = pd.DataFrame.from_dict(records, "index", columns=columns)
    judged = ", ".join(table.index[table.outcome == "passed"])
    message = " ".join(faults) or f"Each part moves as it should with {judged}."
    message = message if ignorance else "The fit has no epistemic uncertainty at all. " + message
    return Check("disentanglement", not faults, message, table)


def _quarters(fit: Fit, n: int) -> list[np.ndarray]:
    """Of rows that are already shuffled. Each has some of every class, however rare."""
    codes = fit.bound.observed
    labelled = fit.bound.target.classes and codes is not None and codes.ndim == 1
    groups = pd.Series(range(n)).groupby(np.asarray(codes) if labelled else np.zeros(n))
    turns = groups.transform("size").clip(upper=4)
    return [np.flatnonzero(groups.cumcount() % turns == k % turns) for k in range(4)]


def _noisy(pred: Prediction, base: _Parts, y: Any, rng: np.random.Generator) -> tuple[Any, float]:
    """Noisier labels, and the share by which that should raise the aleatoric part."""
    noise, values = base.aleatoric.mean(0), pred.target.read(y).numpy()
    if not pred.classes and is_unbounded(pred.chunks.first.component):
        added = rng.normal(size=(len(y), len(noise))) * np.sqrt(2 * noise)
        return y + added.reshape(np.shape(y)), 2.0
    # Labels, counts and positive values stay in range if they only change places.
    order, chosen = np.arange(len(y)), rng.permutation(len(y))[: int(_SHUFFLED * len(y))]
    order[chosen] = np.roll(chosen, 1)
    moved = take_rows(y, order)
    moved = moved.set_axis(y.index) if is_table(y) else moved
    if pred.classes:
        p = pred.probs.to_numpy()
        blurred = Prediction.from_probs((1 - _SHUFFLED) * p + _SHUFFLED * p.mean(0))
        return moved, float((blurred.entropy().mean() - pred.entropy().mean()) / noise[0])
    explained = (values.reshape(len(y), -1).var(0) / noise - 1).clip(0).mean()
    return moved, float(_SHUFFLED * (2 - _SHUFFLED) * explained)


def _shifted(x: Any, rng: np.random.Generator) -> Any:
    """None where no input is a number that can be moved."""
    if not is_table(x):
        sign = rng.choice([-1, 1], x.shape)
        return x + _SHIFT * x.std(0) * sign if x.dtype.kind == "f" else None
    table = as_frame(x, "x").copy()
    movable = [
        name for name, column in table.select_dtypes("number").items() if column.nunique() > 2
    ]
    for name in movable:
        table[name] = table[name] + _SHIFT * table[name].std() * rng.choice([-1, 1], len(table))
    return (table.iloc[:, 0] if isinstance(x, pd.Series) else table) if movable else None


def _at_width(model: Any, fit: Fit, factor: int) -> Any:
    """The default net with the layers that it had in `fit`, widened. None for any other model."""
    hidden = fit.bound.widths[1:-1] if isinstance(fit.bound, BoundBNN) else ()
    return replace(model, hidden=[factor * width for width in hidden]) if hidden else None
