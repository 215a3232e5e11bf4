"""Priors as users give them: a distribution, a function, or a dict from name pattern to prior."""

from collections.abc import Mapping
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from pyrouq.bnn.priors.prior import Prior, sample_whole
from pyrouq.bnn.weights import Weight, matching
from pyrouq.core.handlers import Message
from pyrouq.errors import InputError


class Given(Prior, stored_as="bnn.Given"):
    """A distribution, or a function from a parameter's name and shape to one."""

    def __init__(self, prior: Any) -> None:
        self.prior = prior

    def distribution(self, weight: Weight) -> Any:
        if isinstance(self.prior, dist.Distribution):
            return self.prior
        fn = self.prior(weight.name, torch.Size(weight.shape))
        if not isinstance(fn, dist.Distribution):
            raise InputError(
                f"The prior function returned {fn!r} for {weight.name!r}. It must return one of "
                "pyro.distributions, such as Normal(0.0, 1.0)."
            )
        return fn

    def sample(self, weight: Weight) -> Tensor:
        fn = self.distribution(weight)
        return sample_whole(weight.name, fn, weight.shape).to(weight.value.dtype)


def check_prior(prior: Any, nested: bool = False) -> None:
    """Refuse what is none of the forms that a prior may take."""
    if isinstance(prior, Mapping) and not nested:
        for part in prior.values():
            check_prior(part, nested=True)
    elif isinstance(prior, type):
        raise InputError(f"prior is the class {prior.__name__}: write {prior.__name__}(...).")
    elif not (callable(prior) or isinstance(prior, Prior) or (prior is None and not nested)):
        raise InputError(
            f"prior={prior!r}: give a distribution from pyro.distributions (not torch's), one of "
            "uq.priors, a function (name, shape) -> distribution, or a dict from name pattern to "
            "one of those."
        )


def assign(prior: Any, weights: Mapping[str, Weight]) -> dict[str, Prior]:
    """The prior of each weight that has one. In a dict, the first pattern that matches decides."""
    patterns = prior if isinstance(prior, Mapping) else {} if prior is None else {"*": prior}
    chosen: dict[str, Prior] = {}
    for pattern, part in patterns.items():
        for name in matching(weights, [pattern], "prior"):
            chosen.setdefault(name, part if isinstance(part, Prior) else Given(part))
    return chosen


class SharedSites(Messenger):
    """A site that is sampled again keeps its first value, so parameters can share a hyperprior."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, Tensor] = {}

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.values:
            msg.update(value=self.values[msg["name"]], done=True, stop=True)

    def _pyro_post_sample(self, msg: Message) -> None:
        self.values[msg["name"]] = msg["value"]
