"""What only some bound models can do. A model that can inherits the protocol.

Methods ask through ``isinstance``, or through the function beside the protocol, which also gives
the answer for every other model.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

from torch import Tensor

from pyrouq.core.handlers import MODULE
from pyrouq.data.batch import Batch
from pyrouq.data.groups import Groups
from pyrouq.protocols.component import Component
from pyrouq.protocols.layers import DropoutLayer, Layer
from pyrouq.protocols.model import BoundModel
from pyrouq.protocols.sites import Draw


class HasLayers(ABC):
    """A torch net, for methods that use its structure."""

    @abstractmethod
    def layers(self) -> tuple[Layer, ...]:
        """Its linear and convolutional layers."""

    @abstractmethod
    def dropouts(self) -> tuple[DropoutLayer, ...]:
        """Its own dropout layers."""

    @property
    @abstractmethod
    def pretrained(self) -> bool:
        """Whether `start` is already the mode, and must not be trained further."""

    @property
    @abstractmethod
    def multiplications(self) -> int:
        """Those in one row's outputs, under each draw."""

    @property
    def skipped_weights(self) -> int:
        """About how many weights cost a row nothing, as those of levels that it does not have."""
        return 0

    @property
    def has_curves(self) -> bool:
        """Whether it ends in monotone curves, whose shapes have a very skewed posterior."""
        return False

    @property
    def has_kinks(self) -> bool:
        """Whether its likelihood has corners, which a Hessian does not see."""
        return False


def layers_of(model: BoundModel) -> tuple[Layer, ...]:
    return model.layers() if isinstance(model, HasLayers) else ()


def dropouts_of(model: BoundModel) -> tuple[DropoutLayer, ...]:
    return model.dropouts() if isinstance(model, HasLayers) else ()


def is_pretrained(model: BoundModel) -> bool:
    return isinstance(model, HasLayers) and model.pretrained


def has_curves(model: BoundModel) -> bool:
    return isinstance(model, HasLayers) and model.has_curves


def has_kinks(model: BoundModel) -> bool:
    return isinstance(model, HasLayers) and model.has_kinks


def is_continuous(model: BoundModel) -> bool:
    """Whether no latent site is discrete."""
    return not any(site.discrete for site in model.sites.values())


def row_cost(model: BoundModel, unknowns: int) -> int:
    """The multiplications in one row: one for each unknown, or more where layers reuse weights."""
    if not isinstance(model, HasLayers):
        return unknowns
    return max(unknowns, model.multiplications) - model.skipped_weights


class HasScales(ABC):
    """A model whose own prior may have scales, which only a sampler can learn."""

    @abstractmethod
    def with_free_scales(self) -> Self:
        """With the scales as latent sites. Itself, where it has none or they are so already."""

    @abstractmethod
    def with_held_scales(self, draws: Mapping[str, Tensor] | None) -> Self:
        """With the scales as constants, and each weight a site with a normal prior.

        They are estimated from `draws` ``(chain, draw, ...)`` of the model with free scales.
        With no draws, held scales stay as they are, and free ones take their defaults.
        """


def free_scales(model: BoundModel) -> BoundModel:
    return model.with_free_scales() if isinstance(model, HasScales) else model


def hold_scales(model: BoundModel, draws: Mapping[str, Tensor] | None = None) -> BoundModel:
    return model.with_held_scales(draws) if isinstance(model, HasScales) else model


def beside_modules(model: BoundModel) -> list[str]:
    """In a program that calls `random_module`, the latent sites that are none of those nets'."""
    nodes = model.example_trace.nodes
    own = [name for name in model.sites if MODULE not in nodes[name]["infer"]]
    return own if len(own) < len(model.sites) else []


class HasGuide(ABC):
    """A model with a guide that beats the general ones."""

    @abstractmethod
    def guide(self) -> Callable[[Batch], Any] | None:
        """A new guide for `program`, or None where the general ones serve after all."""


def own_guide(model: BoundModel) -> Callable[[Batch], Any] | None:
    return model.guide() if isinstance(model, HasGuide) else None


class HasGroups:
    """A model with columns whose levels label its plates."""

    groups: Groups


def group_levels(model: BoundModel) -> dict[str, Any]:
    return dict(model.groups.levels) if isinstance(model, HasGroups) else {}


def group_scales(model: BoundModel) -> list[str]:
    """The sites of the sds of a packaged model's group effects."""
    return [] if isinstance(model, UserProgram) else [f"{g}_scale" for g in group_levels(model)]


class HasProcess(ABC):
    """A Gaussian process, in which one draw leaves variance that is correlated between rows."""

    @abstractmethod
    def jointly(self, batch: Batch) -> Batch:
        """The rows, marked so that each draw gives one whole function at them."""

    @abstractmethod
    def own_correlation(self, draw: Draw, batch: Batch) -> Callable[[int], Tensor]:
        """For the variance that one draw leaves: from a row to its correlation with each row."""

    @abstractmethod
    def rows_at_once(self, n_draws: int) -> int:
        """The rows to predict in one chunk, since each chunk has a large cost of its own."""


class Conditioned(ABC):
    """A model whose outputs are conditioned on the training rows, as an exact GP's are."""

    @abstractmethod
    def before_data(self) -> Self:
        """The same model, with outputs that have not seen y."""

    @abstractmethod
    def left_out(self, draws: Draw) -> Component:
        """Each training row's distribution given the others, in the target's units."""


def before_data(model: BoundModel) -> BoundModel:
    return model.before_data() if isinstance(model, Conditioned) else model


class UserProgram(ABC):
    """A Pyro function that the user wrote, with its own arguments and its own observed sites."""

    @abstractmethod
    def guide_model(self) -> Callable[..., Any]:
        """The function that a user's guide is written against."""

    @abstractmethod
    def guide_arguments(self, batch: Batch) -> tuple[Any, ...]:
        """What `guide_model` and its guide are called with."""

    @property
    @abstractmethod
    def beyond_outputs(self) -> str | None:
        """Why `outputs`, `component` and the weights do not give the whole likelihood, if so."""
