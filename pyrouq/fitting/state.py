"""What a fit holds. Diagnosis, export and storage work on this, and `Fit` puts them in reach."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import xarray as xr
from torch import Tensor

from pyrouq.core.isolation import cached_property, isolated
from pyrouq.core.storable import Storable
from pyrouq.data.batch import Batch
from pyrouq.data.familiar import Familiar
from pyrouq.errors import UnsupportedError
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.inputs import Inputs
from pyrouq.fitting.labels import Coords, Dims, Labeller
from pyrouq.fitting.reformulation import form_of
from pyrouq.fitting.unusual import familiar_rows, reasons_for
from pyrouq.fitting.witness import Witness
from pyrouq.inference.method import Method
from pyrouq.program.noncentred import non_centred
from pyrouq.protocols import BoundModel, Posterior
from pyrouq.protocols.abilities import UserProgram


@dataclass(frozen=True, eq=False, repr=False)
class FitState(Storable):
    """A bound model, a method, and the posterior that the method gave.

    Attributes
    ----------
    verdict
        In a fit that has not kept its training rows, the diagnosis that was made while it had
        them. Its model is then bound to a few stand-ins, which show the program's structure.
    remembered
        In such a fit, what the training inputs were like, for telling unusual rows.
    """

    bound: BoundModel
    method: Method
    draws: Posterior
    info: dict[str, Any]
    dims: Dims = field(default_factory=dict)
    coords: Coords = field(default_factory=dict)
    verdict: dict[str, Any] | None = field(default=None, kw_only=True)
    remembered: Familiar | None = field(default=None, kw_only=True)

    @cached_property
    def posterior(self) -> xr.Dataset:
        """Latent and deterministic sites, constrained, with dims ``(chain, draw, ...)``.

        A packaged model's sites are on its standardised scale. Where draws are not equally
        weighted, the coordinate ``log_weight`` has their weights.
        """
        posterior = self.labelled(self.evaluator)
        if (log_weights := self.draws.log_weights) is None:
            return posterior
        return posterior.assign_coords(log_weight=(("chain", "draw"), log_weights.numpy()))

    @property
    def has_rows(self) -> bool:
        return self.verdict is None

    def require_rows(self, purpose: str) -> None:
        """Refuse, if the fit has not kept its training rows."""
        if not self.has_rows:
            streamed = "streamed_rows" in self.info
            why = "streamed them, and kept none" if streamed else "was saved with data=False"
            raise UnsupportedError(f"{purpose} needs the training rows, and this fit {why}.")

    @cached_property
    def evaluator(self) -> Draws:
        """The draws, ready to run the model on."""
        draws = Draws.of(self.bound, self._outputs, self.draws, self.info["seed"])
        return replace(draws, compiled=self.info.get("compiled", False), witness=self.witness)

    @cached_property
    def witness(self) -> Witness | None:
        """For a user's program, which may read what lies outside it."""
        if not isinstance(self.bound, UserProgram):
            return None
        first = {name: values[0, 0] for name, values in self.draws.samples.items()}
        return Witness(self.bound, {**self.draws.points, **first})

    @cached_property
    def form(self) -> BoundModel:
        """The model as the method saw it: with sites summed out, or non-centred."""
        with isolated(0, self.bound.dtype):
            form = form_of(self.bound, self.info.get("handled", ()))
            return (non_centred(form) if "non_centred" in self.info else None) or form

    @cached_property
    def inputs(self) -> Inputs:
        """The training inputs, in the user's units and labels."""
        return Inputs.of(self.bound)

    @cached_property
    def familiar(self) -> Familiar | None:
        """What the training inputs were like, where that is known."""
        return familiar_rows(self.inputs) if self.has_rows else self.remembered

    def unusual_rows(self, batch: Batch, x: Any) -> np.ndarray | None:
        """Why each row of `x`, whose encoding is `batch`, is unlike those; or an empty string."""
        return reasons_for(self.familiar, self.inputs, batch, x)

    @property
    def labeller(self) -> Labeller:
        return Labeller(self.bound, self.dims, self.coords)

    def latents(self, draws: Draws) -> xr.Dataset:
        """The latent sites of some draws."""
        return self.labeller.sites(self._by_chain(draws))

    def labelled(self, draws: Draws) -> xr.Dataset:
        """With the deterministic sites too, unless the rows that they may read are gone."""
        derived = draws.deterministic() if self.has_rows else {}
        return self.labeller.sites(self._by_chain(draws) | derived)

    def _by_chain(self, draws: Draws) -> dict[str, Tensor]:
        return {k: draws.by_chain(v) for k, v in draws.values.items() if k in self.bound.sites}

    @cached_property
    def _outputs(self) -> Any:
        with isolated(0, self.bound.dtype):
            return self.method.outputs(self.bound, self.draws)
