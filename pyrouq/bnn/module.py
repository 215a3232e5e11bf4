"""A torch net inside a Pyro function of the user's, with a prior on its weights."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from pyrouq.bnn.gp_prior import matched_prior
from pyrouq.bnn.network import Network, tensors_of
from pyrouq.bnn.priors import FromGP, Normal, Prior, assign, check_prior
from pyrouq.bnn.weights import Weight, weights_of
from pyrouq.core import handlers
from pyrouq.core.torch_internals import map_tensors
from pyrouq.errors import InputError


def random_module(name: str, net: nn.Module, prior: Any = None) -> Callable[..., Any]:
    """Sample a net's weights inside a Pyro function, and return the net with those weights.

    It works in stock Pyro too. Under `uq.fit` the model gets a net's defaults: its own parameters
    have an R-hat and an ESS, and the weights are judged by the predictions.

    Parameters
    ----------
    name
        Starts the name of each site, as in ``trend.0.weight``. Call it outside any plate.
    net
        It is never changed, and runs in eval mode. Parameters without ``requires_grad`` keep their
        values. Nothing is standardised for it, so give it inputs and outputs of order 1.
    prior
        Any form that `uq.BNN` takes, and by default ``uq.priors.Normal()``.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist, pyrouq as uq, torch
    >>> net = torch.nn.Sequential(torch.nn.Linear(1, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    >>> def model(x, y=None):
    ...     effect = pyro.sample("effect", dist.Normal(0.0, 5.0))
    ...     trend = uq.random_module("trend", net, uq.priors.Normal())
    ...     mean = effect * x["treated"] + trend(x["t"][:, None])[:, 0]
    ...     with pyro.plate("row", len(mean)):
    ...         return pyro.sample("y", dist.Normal(mean, 0.1), obs=y)
    >>> model({"treated": torch.ones(3), "t": torch.zeros(3)}).shape
    torch.Size([3])
    """
    if not isinstance(name, str) or not isinstance(net, nn.Module):
        raise InputError(
            "random_module takes a name, and then an instance of torch.nn.Module: "
            "uq.random_module('trend', net, prior)."
        )
    check_prior(prior)
    own = tensors_of(net)
    network = Network(copy.deepcopy(net, {id(t): t for t in own.values()}).eval())
    trainable = [key for key, tensor in own.items() if tensor.requires_grad]
    dtype = torch.get_default_dtype()
    weights = {
        key: replace(weight, value=weight.value.to(dtype))
        for key, weight in weights_of(network.module).items()
        if key in trainable or not trainable
    }
    priors = dict.fromkeys(weights, Normal()) | assign(_resolved(prior, network, weights), weights)
    with handlers.SharedSites(), _Within(name):
        values = {key: priors[key].sample(weight) for key, weight in weights.items()}
    # Tensors that are not sampled, such as a normalisation's statistics, keep their precision.
    kept = (t.dtype for key, t in own.items() if key not in weights and t.is_floating_point())
    inner = next(kept, dtype)

    def call(*args: Any, **kwargs: Any) -> Any:
        given = _in_dtype((values, args, kwargs), inner)
        return _in_dtype(network.call(*given), dtype)

    return call


def _in_dtype(tensors: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, tensors)


def _resolved(prior: Any, network: Network, weights: dict[str, Weight]) -> Any:
    """`FromGP` is matched to an architecture once, and remembers the result."""
    if not isinstance(prior, FromGP):
        return prior
    if prior.x is None:
        raise InputError(
            "Inside a Pyro function, FromGP cannot see the net's inputs. Give rows that span "
            "their range, as the net gets them: FromGP(kernel, x=inputs)."
        )
    known: dict[Any, Prior] = vars(prior).setdefault("_matched", {})
    if (key := (repr(network.module), *weights)) not in known:
        x = torch.as_tensor(prior.x, dtype=torch.float64).reshape(len(prior.x), -1)
        names = tuple(map(str, range(x.shape[1])))
        gram = prior.kernel.gram(names, x.new_ones(len(names)), x)
        known[key] = matched_prior(network, x, gram, weights)
    return known[key]


class _Within(handlers.Messenger):
    """Names each site for its module, and marks it as one of a net's."""

    def __init__(self, module: str) -> None:
        super().__init__()
        self.module = module

    def _pyro_sample(self, msg: handlers.Message) -> None:
        msg["name"] = f"{self.module}.{msg['name']}"
        msg["infer"] = {**msg["infer"], handlers.MODULE: self.module}

    def _pyro_post_sample(self, msg: handlers.Message) -> None:
        if plates := [frame.name for frame in msg["cond_indep_stack"] if frame.size > 1]:
            raise InputError(
                f"random_module({self.module!r}, ...) is inside the plate {plates[0]!r}, which "
                "would give each entry a net of its own. Call it before the plate."
            )
