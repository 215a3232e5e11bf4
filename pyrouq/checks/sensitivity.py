"""Which inputs does the prediction depend on, and how sure is the posterior of that?"""

from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import Tensor

from pyrouq.checks.calibration import output_column
from pyrouq.checks.result import Check
from pyrouq.core.isolation import resolve_seed
from pyrouq.core.settings import check_count, check_probability
from pyrouq.data.frames import as_array, as_frame, column_names, has_names, is_table
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.posthoc.augmentation import predictor
from pyrouq.prediction import Prediction
from pyrouq.prediction.decomposition import shared_size
from pyrouq.prediction.mixture import weighted_quantile

_MOST_INPUTS = 200


def sobol(
    fit: Any,
    x: Any,
    *,
    n: int = 1024,
    draws: int = 100,
    level: float = 0.9,
    output: Any = None,
    seed: int | None = 0,
) -> Check:
    """Sobol indices of the predicted mean, with posterior intervals (Saltelli et al. 2010).

    ``first`` is the share of the prediction's variance that an input explains alone, and ``total``
    includes its interactions. Both are of the posterior mean, and have a ``_lower`` and an
    ``_upper``. A draw's index counts only the part of its variation that follows the posterior
    mean's: the rest is doubt, and no effect. Inputs are drawn independently from the columns of
    `x`, so the check fails where two are strongly correlated: the indices then describe rows unlike
    the data. `importance` is for those.

    Parameters
    ----------
    fit
        A `Fit`, or any function from inputs to a `Prediction`.
    n
        Base rows, rounded up to a power of 2. It predicts n × (inputs + 2) rows.
    output
        The target where there are several, or the class where there are more than two.

    Examples
    --------
    >>> model = lambda x: Prediction.from_gaussians(x @ [1.0, 2.0], sd=1.0)
    >>> x = np.random.default_rng(0).normal(size=(4000, 2))
    >>> sobol(model, x).table.total.round(1).to_dict()
    {'x1': 0.8, 'x0': 0.2}
    """
    table, seed = _table(x), resolve_seed(seed)
    n, inputs = 2 ** (check_count(n, "n", 8) - 1).bit_length(), table.shape[1]
    tail = (1 - check_probability(level)) / 2
    design = _design(table, n, seed)
    predict = predictor(fit, draws=check_count(draws, "draws"), seed=seed)
    array = None if is_table(x) else design.to_numpy().reshape(-1, *np.shape(x)[1:])
    pred = predict(design if array is None else array)
    f = _functions(pred, output).reshape(inputs + 2, n, -1).transpose(0, 2, 1)
    columns, weights = {}, pred.chunks.weights
    for name, (centre, each) in _indices(torch.from_numpy(f), weights).items():
        columns[name] = centre
        columns[f"{name}_lower"] = weighted_quantile(each, weights, tail).minimum(centre)
        columns[f"{name}_upper"] = weighted_quantile(each, weights, 1 - tail).maximum(centre)
    names = pd.Index(column_names(table, "x"), name="input")
    result = pd.DataFrame({k: v.numpy() for k, v in columns.items()}, names)
    result = result.sort_values("total", ascending=False)
    top = result.iloc[0]
    message = (
        f"The prediction depends most on {top.name}, whose total index is {top.total:.2f} "
        f"({top.total_lower:.2f} to {top.total_upper:.2f})."
    )
    if not pred.classes and pred.chunks.first.component.epistemic_var().any():
        message += " The spread leaves out what is unsure within a draw, such as a GP's function."
    correlated = _most_correlated(table.set_axis(names, axis=1))
    if correlated:
        message += f" But {correlated}, so these indices rest on rows unlike the data."
    return Check("sobol", not correlated, message, result, details={"level": level})


def _indices(f: Tensor, weights: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """Each index of the posterior mean, ``(input,)``, and of each draw, ``(draw, input)``.

    `f` is ``(block, draw, row)``, with the blocks of `_design`.
    """
    f = f - f[:2].mean((0, 2), keepdim=True)
    changes, both = (f[2:] - f[0]).transpose(0, 1), torch.cat([f[0], f[1]], -1)
    sd, size = shared_size(both, weights)[:, None], shared_size(changes, weights) / 2**0.5
    variance, own_variance = (weights @ sd).square(), both.square().mean(-1, keepdim=True)
    total = (weights @ size).square() / variance.clamp_min(1e-300)
    totals = size.clamp_min(0).square() / own_variance.clamp_min(1e-300)
    # The first-order variance is E f(B) × change. Each factor in turn is a draw's own.
    products = (f[1] @ torch.tensordot(weights, changes, 1).T + changes @ (weights @ f[1])) / 2
    products = products / f.shape[-1]
    alone = (weights @ products).clamp_min(0)
    firsts = products.clamp_min(0).square() / (alone * own_variance).clamp_min(1e-300)
    first = (alone / variance.clamp_min(1e-300)).minimum(total)
    firsts = firsts.minimum(totals) * (alone > 0)
    return {"first": (first, firsts.clamp_max(1)), "total": (total, totals.clamp_max(1))}


def _table(x: Any) -> pd.DataFrame:
    table = as_frame(x if is_table(x) else as_array(x, "x"), "x")
    if len(table) < 2 or not 0 < table.shape[1] <= _MOST_INPUTS:
        raise InputError(
            f"x has shape {table.shape}: give the training rows, with 1 to {_MOST_INPUTS} inputs."
        )
    return table if has_names(table) else pd.DataFrame(table.to_numpy())


def _design(table: pd.DataFrame, n: int, seed: int) -> pd.DataFrame:
    """Blocks A and B, and then A with each column in turn from B."""
    inputs = table.shape[1]
    picks = (stats.qmc.Sobol(2 * inputs, seed=seed).random(n) * len(table)).astype(int)
    columns = []
    for i, (_, column) in enumerate(table.items()):
        # Sorted, or the evenness of the Sobol points would be lost.
        ordered = column.sort_values(
            key=None if column.dtype != object else lambda v: v.astype(str)
        )
        a, b = picks[:, i], picks[:, inputs + i]
        rows = np.concatenate([a, b, *(b if j == i else a for j in range(inputs))])
        columns.append(ordered.iloc[rows].reset_index(drop=True))
    return pd.concat(columns, axis=1)


def _functions(pred: Prediction, output: Any) -> np.ndarray:
    """``(row, draw)``: the mean, or one class's probability."""
    if pred.coupled:
        raise UnsupportedError("This model's rows are coupled, so its inputs cannot be resampled.")
    if not pred.classes:
        column = output_column(pred.target, output)
        return pred.chunks.map(lambda m: torch.atleast_3d(m.means)[..., column].T).numpy()
    classes = list(pred.classes)
    label = classes[1] if output is None and len(classes) == 2 else output
    if label not in classes:
        raise InputError(f"output={output!r}: name the class to explain, from {classes}.")
    return pred.chunks.map(lambda m: m.component.probs()[..., classes.index(label)].T).numpy()


def _most_correlated(table: pd.DataFrame) -> str | None:
    numbers = table.select_dtypes("number")
    strength = np.triu(numbers.corr("spearman").abs().fillna(0), 1)
    if not strength.size or strength.max() < 0.7:
        return None
    a, b = numbers.columns[list(np.unravel_index(strength.argmax(), strength.shape))]
    return f"{a} and {b} have a rank correlation of size {strength.max():.2f}"
