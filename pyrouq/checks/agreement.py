"""Does an approximation give the sampler's answer?"""

from typing import Any

import numpy as np
import pandas as pd
import torch

from pyrouq.checks.experiments import parameters
from pyrouq.checks.result import Check
from pyrouq.core.isolation import isolated, resolve_seed
from pyrouq.errors import InputError
from pyrouq.fitting import Fit, fit_bound
from pyrouq.fitting.fidelity import Agreement, agreements, disagreements, regions
from pyrouq.fitting.loo import check_fit

_DRAWS, _MOST_PARAMETERS = 1000, 200
_GIVEN = "at the given rows"
_SD_RATIO, _LEAST_HELD = 1.5, 0.7  # For each parameter.


def sampler_agreement(
    fit: Fit,
    x: Any = None,
    *,
    sampler: Any = None,
    seed: int | None = 0,
    progress: bool = True,
) -> Check:
    """Compare a fit with a full run of the sampler on the same model and rows. It costs that run.

    A statistical model is compared parameter by parameter. A net or a GP is compared by its
    predictions: on training rows, in the gaps between them, and beyond them.

    Parameters
    ----------
    x
        More rows to compare predictions on, such as those that a decision rests on.
    sampler
        A method, or a `Fit` that it has already made. By default "nuts" for a statistical model,
        and "mclmc" for others.

    Returns
    -------
    Check
        Its table has a line for each place or parameter. ``noise`` and ``spread`` are the fit's
        aleatoric and epistemic sds over the sampler's, and ``held`` is the share of the sampler's
        draws inside the fit's 90% intervals. ``details["sds"]`` has both epistemic sds for every
        row or parameter, and ``details["sampler"]`` is the sampler's fit.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist, pyrouq as uq
    >>> def model():
    ...     pyro.sample("b", dist.Normal(pyro.sample("a", dist.Normal(0.0, 1.0)), 0.2))
    >>> sampler_agreement(uq.fit(model, method="laplace", seed=0)).ok
    True
    """
    check_fit(fit).require_rows("sampler_agreement")
    statistical, seed = fit.bound.kind.judged_by == "parameters", resolve_seed(seed)
    if not isinstance(sampler, Fit):
        method = sampler or ("nuts" if statistical else "mclmc")
        sampler = fit_bound(fit.bound, method, seed=seed, progress=progress)
    if sampler.draws.kind != "chains":
        raise InputError(f"sampler is {sampler.info['method']!r}: give one such as 'nuts'.")
    if not sampler.bound.index.equals(fit.bound.index):
        raise InputError("sampler was fitted to other rows. Leave it out, to fit it to the same.")
    own, sampled = (one.evaluator.thinned(_DRAWS).resampled(_DRAWS) for one in (fit, sampler))
    with isolated(seed, fit.bound.dtype):
        found = {} if statistical else agreements(own, sampled, regions(own))
        if x is not None:
            rows = {_GIVEN: fit.bound.encode(x)}
            found |= agreements(own.for_new_rows(), sampled.for_new_rows(), rows)
    faults = disagreements(found, fit.bound)
    figures = {place: one.figures for place, one in found.items()}
    if statistical:
        names, found["parameters"] = _by_parameter(own, sampled)
        sd, wanted, held, _ = (values.numpy() for values in found["parameters"])
        ratios = sd / wanted
        lines = zip(names, ratios, held, strict=True)
        figures |= {name: {"spread": ratio, "held": share} for name, ratio, share in lines}
        wrong = (ratios < 1 / _SD_RATIO) | (ratios > _SD_RATIO) | (held < _LEAST_HELD)
        if wrong.any():
            listed = ", ".join(np.array(names)[wrong][:6]) + ", ..." * int(wrong.sum() > 6)
            faults.append(f"Its intervals are not the sampler's for {listed}. Use method='nuts'.")
    sds = pd.concat(
        pd.DataFrame({"place": place, "fit": one.sd.numpy(), "sampler": one.sampler_sd.numpy()})
        for place, one in found.items()
    )
    message = " ".join(faults) or "The fit agrees with the sampler."
    if doubts := sampler.diagnose().problems:
        message += f" The sampler's own fit is doubtful: {doubts[0]}"
    table = pd.DataFrame.from_dict(figures, "index").dropna(axis=1, how="all")
    details = {"sds": sds.reset_index(drop=True), "sampler": sampler}
    return Check("sampler_agreement", not faults, message, table, details=details)


def _by_parameter(own: Any, sampled: Any) -> tuple[list[str], Agreement]:
    """Of the entries that both have, and that vary."""
    ours, theirs = (parameters(draws, _MOST_PARAMETERS) for draws in (own, sampled))
    names = [name for name in ours if name in theirs and np.ptp(theirs[name]) > 0]
    if not names:
        raise InputError("The fit and the sampler have no latent site in common.")
    values = (torch.from_numpy(np.stack([one[n] for n in names], 1)) for one in (ours, theirs))
    return names, Agreement.of(*values)
