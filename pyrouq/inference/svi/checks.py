"""What can be wrong with a user's guide, and with a finished run."""

from collections.abc import Callable
from typing import Any

import torch
from pyro import poutine

from pyrouq.errors import InputError
from pyrouq.inference.guides.family import Family
from pyrouq.inference.svi.start import Beginning
from pyrouq.inference.svi.training import Trained
from pyrouq.protocols import BoundModel


def users_guide(factory: Callable[..., Any], model: BoundModel) -> Callable[..., Any]:
    advice = (
        "SVI(guide=...) takes a function from the model to a guide, such as AutoNormal. For a "
        "guide that is already written, pass guide=lambda model: my_guide."
    )
    if isinstance(factory, torch.nn.Module):
        raise InputError(advice)
    try:
        with poutine.trace() as seen:
            guide = factory(model.guide_model())
    except (TypeError, AttributeError) as error:
        raise InputError(f"{advice} Called with the model, it raised: {error}") from error
    if not callable(guide) or seen.trace.stochastic_nodes:
        raise InputError(advice)
    return guide


def doubts(trained: Trained, family: Family | None, beginning: Beginning | None) -> list[str]:
    found = []
    if not trained.converged:
        found.append(
            f"The ELBO was not seen to level off in {trained.steps:,} steps. Raise SVI(steps=...)."
        )
    if trained.skipped > 0.01:
        found.append(
            f"The model gives no density to {trained.skipped:.0%} of the guide's draws. State the "
            "bound as the support of a site's prior, or use method='nuts'."
        )
    if family and beginning and beginning.modes > 1 and not family.multimodal:
        found.append(
            f"The posterior has at least {beginning.modes} modes, and a Gaussian guide covers one. "
            "Use guide='mixture' or 'flow', or order the sites that can swap places."
        )
    return found
