"""Telling whether a model that is given at loading is the one that was fitted."""

import torch
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.fitting.state import FitState

_MOST = 256


def fingerprint(fit: FitState) -> dict[str, Tensor]:
    """Log densities of every site on some training rows, under the first and the last draw."""
    bound, draws, found = fit.bound, fit.evaluator, []
    for at in (0, -1):
        draw = {name: value[at] for name, value in draws.values.items()}
        with draws.running():
            nodes = bound.trace(bound.pinned(draw), draw, bound.example).nodes
            sites = {name: site for name, site in nodes.items() if site["type"] == "sample"}
            found.append({name: _summary(site) for name, site in sites.items()})
    return {name: torch.cat([one[name] for one in found if name in one]) for name in found[0]}


def difference(fit: FitState, saved: dict[str, Tensor]) -> str | None:
    """How the loaded fit's model differs from the saved one, if it does."""
    try:
        found = fingerprint(fit)
    except Exception as error:  # The user's code, on draws of another shape: it may raise anything.
        return f"it fails on the saved draws ({type(error).__name__}: {error})"
    if missing := saved.keys() - found.keys():
        return f"it has no site {min(missing)!r}"
    if extra := found.keys() - saved.keys():
        return f"it has a site {min(extra)!r}, which the fit has not"
    for name, values in saved.items():
        # Another processor rounds float32 differently.
        tolerance = 1e-6 if fit.bound.dtype == torch.float64 else 2e-3
        if values.shape != found[name].shape or not torch.allclose(
            found[name], values, tolerance, tolerance, equal_nan=True
        ):
            return f"it gives the site {name!r} another distribution"
    return None


def _summary(site: handlers.Message) -> Tensor:
    values = site["value"] if handlers.is_deterministic(site) else handlers.site_log_prob(site)
    flat = torch.as_tensor(values).detach().cpu().double().flatten()
    return flat[:: len(flat) // _MOST + 1]
