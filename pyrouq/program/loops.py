"""The observed sites of a loop over the rows, ``y_0``, ``y_1`` and so on, gathered into one ``y``.

Pyro can sum out a Markov chain only if each step is a site of its own. Predictions, scores and LOO
need one site with a term for each row.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import pyro
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.core.handlers import Message
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.torch_internals import tensors_in
from pyrouq.protocols import ROW

_ALTERNATIVES = {
    "probs": "logits",
    "covariance_matrix": "scale_tril",
    "precision_matrix": "scale_tril",
}


def stem(name: str) -> str | None:
    """A site's name without the number at its end."""
    match = re.fullmatch(r"(.*?\D)[_ .\[]?\d+\]?", name)
    return match[1] if match else None


@contextmanager
def gathering(stems: tuple[str, ...]) -> Iterator[None]:
    """After the block, one site for each stem stands for those of the block."""
    with _Gather(stems) as seen:
        yield
    rows = pyro.plate(ROW, max(map(len, seen.sites.values()), default=1))
    for name, sites in seen.sites.items():
        first = sites[0]["fn"]
        rules = first.arg_constraints
        names = [key for key in rules if _ALTERNATIVES.get(key) not in rules]
        fn = type(first)(**{k: torch.stack([getattr(s["fn"], k) for s in sites]) for k in names})
        values = [site["value"] for site in sites]
        with rows:
            pyro.sample(name, fn, obs=torch.stack(values) if sites[0]["is_observed"] else None)


class _Gather(handlers.Messenger):
    """The model gets NaN back from such a site, which shows if it goes on to read that."""

    def __init__(self, stems: tuple[str, ...]) -> None:
        super().__init__()
        self.stems = stems
        self.sites: dict[str, list[Message]] = defaultdict(list)

    def _pyro_sample(self, msg: Message) -> None:
        if (name := stem(msg["name"])) in self.stems:
            self.sites[name].append(dict(msg))
            msg["value"], msg["stop"] = torch.full(msg["fn"].shape(), torch.nan), True


def with_loops_gathered(model: Any) -> Any:
    """A bound program with discrete latent sites, gathered if that leaves its density as it was."""
    trace, n = model.example_trace, model.batch.n_rows
    latent = {name: s for name, s in trace.nodes.items() if handlers.is_latent(s)}
    if n < 2 or not any(site["fn"].support.is_discrete for site in latent.values()):
        return model
    counts = Counter(stem(name) for name, s in trace.nodes.items() if handlers.is_observed(s))
    taken = {*trace.nodes, *map(stem, latent)}
    stems = tuple(
        name for name, count in counts.items() if name and count == n and name not in taken
    )
    if not stems:
        return model
    gathered = replace(model, arguments=replace(model.arguments, loops=stems))
    draw = {name: site["value"] for name, site in latent.items()}
    with (
        poutine.block(),
        isolated(0, model.dtype),
        validation(False),
        torch.no_grad(),
        suppress(
            AttributeError, IndexError, NotImplementedError, RuntimeError, TypeError, ValueError
        ),
    ):
        other = gathered.trace(handlers.pinned(draw), {}, model.batch)
        derived = [s["value"] for s in other.nodes.values() if handlers.is_deterministic(s)]
        if torch.allclose(_total(trace), _total(other)) and not any(
            t.isnan().any() for t in tensors_in(derived)
        ):
            return gathered
    return model


def step_by_step(model: Any) -> Any:
    """A bound program with the sites that its loop has, for summing a chain out."""
    if not model.arguments.loops:
        return model
    arguments = replace(model.arguments, loops=())
    return replace(model, arguments=arguments, structure=replace(model.account, rows_apart=False))


def _total(trace: Any) -> Tensor:
    sites = filter(handlers.is_observed, trace.nodes.values())
    return torch.stack([handlers.site_log_prob(site).sum().double() for site in sites]).sum()
