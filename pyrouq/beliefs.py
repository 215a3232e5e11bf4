"""Beliefs: priors on what a model's mean is at some rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from pyrouq.core.handlers import unwrapped
from pyrouq.core.storable import Storable
from pyrouq.data.batch import Batch
from pyrouq.data.frames import numeric_array
from pyrouq.data.target import Target
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.protocols.model import BELIEFS


@dataclass(frozen=True, eq=False)
class Belief(Storable, stored_as="priors.Belief"):
    """What the mean of y is at some rows: the prior is multiplied by Normal(that mean | mean, sd).

    A belief is prior and no data. It is no row of LOO, and says nothing of the noise.

    Parameters
    ----------
    x
        Rows like those of the training inputs. A number, or a dict of single values, is one row.
    mean, sd
        In the target's units: one number, or one for each row. For two classes, they are of the
        probability of the second. With ``offset=``, they are for an offset of 0.

    Examples
    --------
    >>> import pyrouq as uq
    >>> no_response_at_dose_0 = uq.priors.Belief({"dose": 0.0}, mean=0.0, sd=0.05)
    >>> model = uq.BNN(beliefs=[no_response_at_dose_0])
    """

    x: Any
    mean: Any
    sd: Any

    def __post_init__(self) -> None:
        x = self.x
        if isinstance(x, Mapping):
            if all(np.ndim(value) == 0 for value in x.values()):
                object.__setattr__(self, "x", {name: [value] for name, value in x.items()})
        elif np.ndim(x) == 0:
            object.__setattr__(self, "x", [x])
        for name in ("mean", "sd"):
            values = numeric_array(np.atleast_1d(getattr(self, name)), f"A belief's {name}")
            object.__setattr__(self, name, values.astype(np.float64))
        if (self.sd <= 0).any():
            raise InputError(
                f"A belief's sd is {self.sd.min():g}: give a number above 0, however small."
            )

    def for_rows(self, n_rows: int) -> tuple[Tensor, Tensor]:
        """The mean and the sd, ``(row,)``."""
        for name, values in (("mean", self.mean), ("sd", self.sd)):
            if values.shape not in ((1,), (n_rows,)):
                raise InputError(
                    f"A belief has {n_rows} row(s), and its {name} has shape {values.shape}. Give "
                    "one number, or one for each row."
                )
        return torch.tensor(self.mean).expand(n_rows), torch.tensor(self.sd).expand(n_rows)


def checked_beliefs(beliefs: Any) -> tuple[Belief, ...]:
    """A model's ``beliefs=`` as a tuple."""
    listed = () if beliefs is None else beliefs if isinstance(beliefs, Sequence) else [beliefs]
    if not all(isinstance(belief, Belief) for belief in listed):
        raise InputError(f"beliefs={beliefs!r}: give a list of uq.priors.Belief(x, mean, sd).")
    return tuple(listed)


@dataclass(frozen=True, eq=False)
class BoundBeliefs(Storable, stored_as="priors.BoundBeliefs"):
    """All of a model's beliefs: encoded `rows`, and a `mean` and `sd` in the target's units."""

    rows: Batch
    mean: Tensor
    sd: Tensor
    met: bool = False
    """Whether to take the model's own mean for the believed one."""

    def standardised(self, target: Target) -> tuple[Tensor, Tensor]:
        """The mean and the sd on the model's scale."""
        return (self.mean - target.loc[0]) / target.scale[0], self.sd / target.scale[0]

    def weigh(self, target: Target, mean: Tensor, var: Tensor | float = 0.0) -> None:
        """Add E log Normal(f | mean, sd) to the prior, for an f of this mean and variance."""
        believed, sd = self.standardised(target)
        believed = mean.detach() if self.met else believed
        squares = ((mean - believed).square() + var) / sd**2
        terms = -0.5 * (squares + math.log(2 * math.pi)) - sd.log()
        pyro.factor(BELIEFS, terms.sum(), has_rsample=True)


def mean_of(fn: Any) -> Tensor:
    """The mean of y, or the probability of the second of two classes."""
    base = unwrapped(fn)
    return base.probs[..., 1] if isinstance(base, torch.distributions.Categorical) else fn.mean


def require_one_mean(target: Target, what: str) -> None:
    """Refuse a target that has no single mean for a prior to speak of."""
    if len(target.names) > 1 or len(target.classes or ()) > 2:
        has = f"{len(target.classes)} classes" if target.classes else f"{len(target.names)} columns"
        raise UnsupportedError(
            f"{what} is about one mean, or the probability of one of two classes, and y has "
            f"{has}. Fit a model to each on its own."
        )
