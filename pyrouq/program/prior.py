"""The part of a model's prior that cannot be drawn site by site, as a model with no data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.program.model import BoundProgram
from pyrouq.program.reformulated import Reformulated
from pyrouq.protocols import BoundModel, Draw
from pyrouq.protocols.kind import STATISTICAL, ModelKind


def tilting(model: BoundModel) -> list[str]:
    """The sites that make the prior differ from its sites' own distributions, one after another."""
    nodes = model.example_trace.nodes
    scaled = [name for name in model.sites if (torch.as_tensor(nodes[name]["scale"]) != 1).any()]
    return [*model.prior_terms, *scaled]


@dataclass(frozen=True, eq=False)
class TiltedPrior(Reformulated):
    """The prior of the latent sites that those sites read. The `hidden` rest can follow from it."""

    @classmethod
    def of(cls, model: BoundModel) -> "TiltedPrior":
        read = set(model.sites)
        if isinstance(model, BoundProgram):
            read = {*tilting(model), *model.account.upstream(tilting(model), through=model.sites)}
        hidden = tuple(name for name in model.sites if name not in read)
        return replace(cls.around(model, hidden), batch=model.example._replace(weights=None))

    @property
    def kind(self) -> ModelKind:
        return STATISTICAL

    @property
    def predicts_rows_apart(self) -> bool:
        return False

    def is_row_term(self, site: handlers.Message) -> bool:
        return False

    def run(self, program: Callable[[], Any], weights: Tensor | None) -> None:
        with _WithoutData(self):
            program()

    def recover(self, draw: Draw, most_probable: bool) -> dict[str, Tensor]:
        return {}


class _WithoutData(handlers.Messenger):
    def __init__(self, prior: TiltedPrior) -> None:
        super().__init__()
        self.terms, central = prior.inner.prior_terms, prior.inner.central_draw
        self.held = {name: central[name] for name in prior.hidden}

    def _pyro_sample(self, msg: handlers.Message) -> None:
        if msg["name"] in self.held:
            msg["value"], msg["stop"] = self.held[msg["name"]], True
        elif msg["is_observed"] and msg["name"] not in self.terms:
            msg["stop"] = True
