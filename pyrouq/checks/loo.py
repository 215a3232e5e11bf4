"""Calibration on the training rows, each left out in turn."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrouq.checks.calibration import output_column, uniformity
from pyrouq.checks.result import ALPHA, Check
from pyrouq.errors import UnsupportedError
from pyrouq.fitting import Fit
from pyrouq.fitting.loo import check_fit, leave_one_out
from pyrouq.prediction.pit import jitter_for, jittered_cdf


def loo_pit(fit: Fit, *, output: str | None = None, alpha: float = ALPHA, seed: int = 0) -> Check:
    """`pit` with no held-out rows: each training row against the posterior of the others.

    The values share their data, which makes the band somewhat generous (Gabry et al. 2019). It
    warns where Pareto k is high, as it often is for nets. ``details["pareto_k"]`` has each row's.

    Examples
    --------
    >>> import numpy as np, pyrouq as uq
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 200))
    >>> model = uq.BNN(hidden=[], head=uq.heads.Gaussian())
    >>> fit = uq.fit(model, x[:150], (x + noise)[:150], method="laplace", seed=0)
    >>> loo_pit(fit).ok
    True
    """
    check_fit(fit).require_rows("LOO-PIT")
    bound = fit.bound
    column = output_column(bound.target, output)
    bound.check_prediction()
    y = bound.observed
    if y is None or not bound.predicts_rows_apart or (bound.target.classes and y.ndim > 1):
        raise UnsupportedError("LOO-PIT needs one separate target a row. Use held-out rows.")
    loo, jitter = leave_one_out(fit), jitter_for(y, seed)
    weights = torch.from_numpy(np.exp(loo.log_weights).T.copy())

    def weighted(component: Any, y: Tensor, jitter: Tensor, weights: Tensor) -> Tensor:
        cdf = torch.atleast_3d(jittered_cdf(component, y, jitter))[..., column]
        return (weights * cdf.T).sum(1)

    with loo.draws.running():
        left_out = bound.left_out(loo.draws.values)
        u = None if left_out is None else weighted(left_out, y, jitter, weights)
    if u is None:
        chunks = loo.draws.prediction(bound.batch, bound.index).chunks
        u = chunks.map(lambda m, *rest: weighted(m.component, *rest), y, jitter, weights)
    loo.doubt("this fit")
    return uniformity("loo_pit", u.numpy(), alpha, pareto_k=loo.pareto_k)
