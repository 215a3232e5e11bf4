"""What every head is."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import pyro
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import softplus

from pyrouq.core.handlers import elementwise
from pyrouq.core.isolation import validation
from pyrouq.core.storable import Storable
from pyrouq.data.batch import Batch
from pyrouq.data.frames import as_frame, row_at
from pyrouq.data.target import Scaling, Target, holds_labels
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.protocols import Component, FromDistribution

_LEAST_SD = 1e-4


def noise_floor(target: Target) -> Tensor:
    """The sd of the rounding error, resolution / √12, on the model's scale.

    No model can predict a rounded value more closely than that, and without the floor the
    likelihood grows without bound as the noise collapses onto repeated values.
    """
    pairs = zip(target.resolution, target.scale, strict=True)
    floors = [max(step / scale / math.sqrt(12), _LEAST_SD) for step, scale in pairs]
    return Target.column_tensor(floors)


def noise_sd(raw: Tensor, floor: Tensor) -> Tensor:
    """√(softplus(raw)² + floor²)."""
    return torch.sqrt(softplus(raw) ** 2 + floor.to(raw.dtype) ** 2)


def scaling_for(support: Any) -> Scaling:
    """The most that maps the support onto itself."""
    base = elementwise(support)
    if base is constraints.real:
        return "affine"
    return "scale" if base is constraints.positive or base is constraints.nonnegative else "none"


def require_inside(support: Any, values: Tensor, y: Any, head: str) -> None:
    """Refuse the first row of `values` outside the support, naming it as `y` does."""
    words = {
        constraints.positive: "numbers above 0. Shift y, or use Heteroscedastic",
        constraints.nonnegative_integer: "counts: 0, 1, 2, ... For rates, pass the counts and "
        "offset=log(exposure)",
    }
    wanted = words.get(elementwise(support), f"values in {elementwise(support)}")
    require_rows(support.check(values), values, y, f"the {head} head needs {wanted}")


def require_rows(valid: Tensor, values: Tensor, y: Any, needs: str) -> None:
    """Refuse the first row that is not all `valid`."""
    valid = valid.reshape(len(values), -1).all(-1)
    if not valid.all():
        at = int(valid.int().argmin())
        where = row_at(as_frame(y, "y").index, at)
        raise InputError(f"y is {values[at].tolist()} in {where}, and {needs}.")


_WHO_TAKES = {
    "y_sd": "Gaussian, Heteroscedastic, MultivariateGaussian or Mixture",
    "offset": "Poisson, NegativeBinomial, Bernoulli, Gaussian or another head with a location",
}


@dataclass(frozen=True, eq=False)
class Head(ABC, Storable):
    """Maps a model's raw outputs to a distribution of y.

    A subclass gives `n_outputs` and `distribution`. Everything is on the model's scale, and must
    stay finite for any raw values.

    Examples
    --------
    >>> import pyro.distributions as dist, torch
    >>> class Gamma(Head):
    ...     n_outputs = 2
    ...     def distribution(self, outputs):
    ...         shape, rate = (torch.nn.functional.softplus(outputs) + 1e-6).unbind(-1)
    ...         return dist.Gamma(shape, rate)
    >>> Gamma().bind([1.0, 7.0]).target.scale
    (5.0,)
    """

    target: Target = field(default=Target(), kw_only=True, repr=False)

    scaling: ClassVar[Scaling | None] = None
    """How y is standardised: "affine", "scale" or "none". By default, as its support allows."""

    takes: ClassVar[tuple[str, ...]] = ()
    """Which of "y_sd" and "offset" the head honours. The others are refused."""

    has_symmetries: ClassVar[bool] = False
    """True where different outputs give one distribution, as a mixture's labels do."""

    @property
    @abstractmethod
    def n_outputs(self) -> int:
        """How many raw outputs the net or GP must give."""

    @abstractmethod
    def distribution(self, outputs: Tensor) -> Any:
        """A Pyro distribution with batch shape ``(..., row)``, from outputs ``(..., row, k)``."""

    def bind(self, y: Any, standardize: bool = True) -> Self:
        """A copy that knows the target's columns, scale or classes. Refuses what it cannot take."""
        if holds_labels(y):
            raise InputError(
                f"y holds labels, and the {type(self).__name__} head needs numbers. Use "
                "head=uq.heads.Categorical(), or convert y."
            )
        unscaled = replace(self, target=Target.of_numbers(y, "none"))
        support = unscaled.example().support
        require_inside(support, unscaled.target.read(y), y, type(self).__name__)
        scaling = (self.scaling or scaling_for(support)) if standardize else "none"
        return replace(self, target=Target.of_numbers(y, scaling))

    def centred(self, y: Tensor, offset: Tensor | None, standardize: bool) -> Self:
        """A bound copy for which outputs of 0 suit `y`, both it and `offset` in the user's units.

        With an offset, it is what the offset leaves over that is standardised.
        """
        if offset is None or not standardize or self.scaling != "affine":
            return self
        left = Target.of_numbers(y - self.like_y(offset))
        return replace(self, target=replace(self.target, loc=left.loc, scale=left.scale))

    def own_outputs(self) -> Tensor | None:
        """Samples the head's own sites, such as a noise level, and returns them unconstrained.

        They are appended to each row's raw outputs.
        """
        return None

    def extend(self, outputs: Tensor) -> Tensor:
        """Raw outputs followed by the head's own."""
        own = self.own_outputs()
        if own is None:
            return outputs
        return torch.cat([outputs, own.to(outputs.dtype).expand(*outputs.shape[:-1], -1)], -1)

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        """The component for prediction. `batch` has the rows' `y_sd` and `offset`."""
        return FromDistribution(self.distribution(self.shifted(outputs, batch)))

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        """The terms that training adds for each row, inside the plate of rows."""
        pyro.sample("y", self.component(outputs, batch).distribution(), obs=batch.y)

    @property
    def not_a_likelihood(self) -> str | None:
        """Why `observe` is a training loss and no likelihood, where that is so."""
        return None

    @property
    def n_leading(self) -> int | None:
        """Where only the first outputs may train the net's shared layers, how many they are."""
        return None

    # Checks.

    def example(self) -> Any:
        """The distribution of three rows whose raw outputs are 0."""
        with pyro.poutine.block(), torch.random.fork_rng(devices=[]), validation(False):
            fn = self.distribution(self.extend(torch.zeros(3, self.n_outputs)))
        wanted = (3,), (self.n_targets,) * (self.n_targets > 1)
        found = tuple(fn.batch_shape), tuple(fn.event_shape)
        if found != wanted:
            raise InputError(
                f"For 3 rows of {self.n_targets} target column(s), the {type(self).__name__} head "
                f"needs batch and event shapes {wanted}, but its distribution has {found}. Take "
                "parameters with outputs[..., 0], and join several columns with .to_event(1)."
            )
        return fn

    def stand_in(self, n: int) -> Any:
        """`n` values of a target that this head takes, for a look at a prior with no y."""
        try:
            fn = self.example()
        except InputError:
            raise InputError(f"The {type(self).__name__} head needs y= to size itself.") from None
        return fn.sample((n,))[:, 0]

    def check_outputs(self, outputs: Tensor) -> None:
        """Refuse a net's ``(row, k)`` outputs where they are not what the head needs."""
        if outputs.shape[-1] != self.n_outputs:
            only_means = outputs.shape[-1] == self.n_targets and self.target.classes is None
            raise InputError(
                f"net returns {outputs.shape[-1]} output(s) a row, and the {type(self).__name__} "
                f"head needs {self.n_outputs} for this y. Resize the last layer, or choose another "
                "head" + ": uq.heads.Gaussian() needs only the mean" * only_means + "."
            )

    def check_per_row(self, batch: Batch) -> None:
        """Refuse a `y_sd` or an `offset` that the head would not honour."""
        for name, others in _WHO_TAKES.items():
            if (value := getattr(batch, name)) is None:
                continue
            if name not in self.takes:
                raise UnsupportedError(
                    f"The {type(self).__name__} head has no use for {name}=. Drop it, or choose "
                    f"{others}."
                )
            if value.ndim > 1 and value.shape[1:] not in ((1,), (self.n_targets,)):
                raise InputError(
                    f"{name} has shape {tuple(value.shape)}, and y has {self.n_targets} column(s). "
                    "Give one number for each row, or one for each cell of y."
                )

    # For subclasses.

    @property
    def n_targets(self) -> int:
        return len(self.target.names)

    @cached_property
    def floor(self) -> Tensor:
        """The least noise sd, on the model's scale."""
        return noise_floor(self.target)

    @cached_property
    def unit(self) -> Tensor:
        """One of the model's units, in the user's."""
        return Target.column_tensor(self.target.scale)

    def per_target(self, outputs: Tensor) -> tuple[Tensor, ...]:
        """Split outputs into parameters, each shaped like y."""
        return tuple(part.squeeze(-1) for part in outputs.split(self.n_targets, -1))

    def joint(self, fn: Any) -> Any:
        """Make several independent targets one event."""
        return fn.to_event(1) if self.n_targets > 1 else fn

    def like_y(self, values: Tensor) -> Tensor:
        """Per-row values, shaped to broadcast against y."""
        columns = values if values.ndim > 1 else values.unsqueeze(-1)
        return columns if self.n_targets > 1 else columns.squeeze(-1)

    def on_model_scale(self, values: Tensor, like: Tensor) -> Tensor:
        """Per-row differences in y, from the user's units, shaped to broadcast against y."""
        return self.like_y(values).to(like.dtype) / self.unit.to(like.dtype)

    def offset_in_outputs(self, offset: Tensor) -> Tensor:
        """An offset shaped like y, in the units of the outputs that it is added to."""
        return offset / self.unit.to(offset.dtype)

    def shifted(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Outputs with the rows' offset added to the first of each target: its location."""
        if batch.offset is None:
            return outputs
        offset = self.offset_in_outputs(self.like_y(batch.offset).to(outputs.dtype))
        first, rest = outputs[..., : self.n_targets], outputs[..., self.n_targets :]
        return torch.cat([first + offset.reshape(len(offset), -1), rest], -1)
