"""The base class of heads, and the checks that a target suits one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyro
import torch
from torch import Tensor
from torch.distributions import constraints

from pyrouq.core.cached import cached_property
from pyrouq.core.handlers import elementwise
from pyrouq.core.isolation import validation
from pyrouq.core.storable import Storable
from pyrouq.data.batch import Batch
from pyrouq.data.frames import as_frame, row_at
from pyrouq.data.target import Scaling, Target, holds_labels
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.heads.columns import Columns
from pyrouq.heads.trial import outliers
from pyrouq.protocols import Component, FromDistribution

_WHO_TAKES = {
    "y_sd": "Gaussian, Heteroscedastic, MultivariateGaussian or Mixture",
    "offset": "Poisson, NegativeBinomial, Bernoulli, Gaussian or another head with a location",
    "trials": "Binomial",
}


@dataclass(frozen=True, eq=False)
class Head(ABC, Storable):
    """Maps a model's raw outputs to a distribution of y.

    A subclass gives `n_outputs` and `distribution`, and `own_outputs` for a parameter that all rows
    share. Everything is on the model's scale, and must stay finite for any raw values.

    Examples
    --------
    >>> import pyro.distributions as dist, torch
    >>> class Lifetime(Head):
    ...     n_outputs = 2
    ...     def distribution(self, outputs):
    ...         shape, rate = (torch.nn.functional.softplus(outputs) + 1e-6).unbind(-1)
    ...         return dist.Weibull(1 / rate, shape)
    >>> Lifetime().bind([1.0, 7.0]).target.scale
    (5.0,)
    """

    target: Target = field(default=Target(), kw_only=True, repr=False)

    scaling: ClassVar[Scaling | None] = None
    """How y is standardised: "affine", "scale" or "none". By default, as its support allows."""

    takes: ClassVar[tuple[str, ...]] = ()
    """Which of "y_sd", "offset" and "trials" the head honours. The others are refused."""

    in_units: ClassVar[tuple[str, ...]] = ("noise_sd",)
    """Which of the head's own sites are on y's scale, and so are reported in y's units."""

    robust: ClassVar[bool] = False
    """True where the likelihood shrugs off a wild y, which then must not set the scale either."""

    has_symmetries: ClassVar[bool] = False
    """True where different outputs give one distribution, as a mixture's labels do."""

    has_kinks: ClassVar[bool] = False
    """True where the log density has corners, as the absolute loss does."""

    # What a new head writes.

    @property
    @abstractmethod
    def n_outputs(self) -> int:
        """How many raw outputs the net or GP must give."""

    @abstractmethod
    def distribution(self, outputs: Tensor) -> Any:
        """A Pyro distribution with batch shape ``(..., row)``, from outputs ``(..., row, k)``."""

    def own_outputs(self) -> Tensor | None:
        """Samples the head's own sites, such as a noise level, and returns them unconstrained.

        They are appended to each row's raw outputs.
        """
        return None

    # The target.

    def bind(self, y: Any, standardize: bool = True) -> Self:
        """A copy that knows the target's columns, scale or classes. Refuses what it cannot take."""
        if holds_labels(y):
            raise InputError(
                f"y holds labels, and the {type(self).__name__} head needs numbers. Use "
                "head=uq.heads.Categorical(), or convert y."
            )
        unscaled = replace(self, target=Target.of_numbers(y, "none"))
        support = example_distribution(unscaled).support
        _require_in_support(support, unscaled.target.read(y), y, type(self).__name__)
        scaling = (self.scaling or _scaling_for(support)) if standardize else "none"
        return replace(self, target=Target.of_numbers(y, scaling))

    def centred(self, rows: Batch, standardize: bool) -> Self:
        """A bound copy for which outputs of 0 suit the training `rows`, in the user's units.

        Weights are counted. With an offset, it is what that leaves over that is standardised.
        """
        if not standardize or self.target.classes:
            return self
        # As `bind` scaled it, which a head of the user's may have done in its own way.
        stretched: Scaling = "none" if set(self.target.scale) == {1.0} else "scale"
        scaling = self.scaling or ("affine" if any(self.target.loc) else stretched)
        values = self._columns.less_offset(rows) if self.scaling == "affine" else rows.y
        assert values is not None
        columns, wild = values.reshape(len(values), -1).numpy().T, None
        if self.robust:
            wild = np.column_stack([outliers(column, rows) for column in columns])
        left = Target.of_numbers(values, scaling, rows.weights, wild)
        return replace(self, target=replace(self.target, loc=left.loc, scale=left.scale))

    def restrained(self, rows: Batch) -> Self:
        """A centred copy for a net, whose outputs may be far out where the `rows` are few."""
        return self

    @property
    def n_targets(self) -> int:
        return len(self.target.names)

    @property
    def locations(self) -> Tensor:
        """``(location, output)``: the changes in the outputs that move y, and not its noise.

        A head that takes an offset has one for each column of y, in its first outputs.
        """
        return torch.eye(self.n_targets if "offset" in self.takes else 0, self.n_outputs)

    @cached_property
    def _columns(self) -> Columns:
        return Columns(self.target)

    # Training and prediction.

    def extend(self, outputs: Tensor) -> Tensor:
        """Raw outputs followed by the head's own."""
        own = self.own_outputs()
        if own is None:
            return outputs
        return torch.cat([outputs, own.to(outputs.dtype).expand(*outputs.shape[:-1], -1)], -1)

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        """The component for prediction. `batch` has the rows' `y_sd` and `offset`."""
        return FromDistribution(self.distribution(self._columns.add_offset(outputs, batch)))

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

    def stand_in(self, n: int) -> Any:
        """`n` values of a target that this head takes, for a prior predictive with no y."""
        try:
            fn = example_distribution(self)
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

    def is_capped(self, outputs: Tensor) -> bool:
        """Whether any of these outputs is so large that `distribution` cuts it off."""
        return False

    def check_per_row(self, batch: Batch) -> None:
        """Refuse a per-row argument that the head would not honour."""
        if batch.censored is not None and (self.target.classes or self.n_targets > 1):
            raise UnsupportedError("censored= needs y to be one column of numbers. Drop it.")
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


def example_distribution(head: Head) -> Any:
    """The distribution of three rows whose raw outputs are 0."""
    with pyro.poutine.block(), torch.random.fork_rng(devices=[]), validation(False):
        fn = head.distribution(head.extend(torch.zeros(3, head.n_outputs)))
    wanted = (3,), (head.n_targets,) * (head.n_targets > 1)
    found = tuple(fn.batch_shape), tuple(fn.event_shape)
    if found != wanted:
        raise InputError(
            f"For 3 rows of {head.n_targets} target column(s), the {type(head).__name__} head "
            f"needs batch and event shapes {wanted}, but its distribution has {found}. Take "
            "parameters with outputs[..., 0], and join several columns with .to_event(1)."
        )
    return fn


def _scaling_for(support: Any) -> Scaling:
    """The most that maps the support onto itself."""
    base = elementwise(support)
    if base is constraints.real:
        return "affine"
    return "scale" if base is constraints.positive or base is constraints.nonnegative else "none"


def _require_in_support(support: Any, values: Tensor, y: Any, head: str) -> None:
    """Refuse the first row of `values` outside the support, naming it as `y` does."""
    words = {
        constraints.positive: "numbers above 0. For zeros, put it in uq.heads.ZeroInflated(...)",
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
