"""The target site's distribution as a row of unconstrained numbers, and back."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor
from torch import distributions as td
from torch.distributions import constraints

from pyrouq.core.handlers import unwrapped
from pyrouq.core.vectorize import map_draws
from pyrouq.protocols import Component, Draw, FromDistribution
from pyrouq.protocols.component import Composite

# Other ways to give a parameter that the distribution also has.
_ALIASES = {"probs": "logits", "covariance_matrix": "scale_tril", "precision_matrix": "scale_tril"}
_TRANSFORMED = (
    constraints.greater_than,
    constraints.greater_than_eq,
    constraints.interval,
    type(constraints.lower_cholesky),
)


@dataclass(frozen=True)
class Family:
    """A class of distribution, and the shape and transform of each of its parameters in one row."""

    kind: type
    shapes: dict[str, tuple[int, ...]]
    transforms: dict[str, Any]
    event_dims: int  # The axes of a row that are independent outputs.

    @classmethod
    def of(cls, fn: Any, row_shape: tuple[int, ...]) -> "Family":
        """`row_shape` is that of one row of the observed value."""
        fn = unwrapped(fn)
        outputs = row_shape[: len(row_shape) - len(fn.event_shape)]
        outputs = () if math.prod(outputs) == 1 else outputs
        rules = fn.arg_constraints
        shapes, transforms = {}, {}
        for name, rule in rules.items():
            if _ALIASES.get(name) not in rules:
                value = getattr(fn, name)
                own = 0 if constraints.is_dependent(rule) else rule.event_dim
                shapes[name] = outputs + tuple(value.shape[value.ndim - own :])
                transforms[name] = _transform(rule)
        return cls(type(fn), shapes, transforms, len(outputs))

    def pack(self, fn: Any, n_rows: int) -> Tensor:
        """``(row, k)``."""
        columns = []
        for name, shape in self.shapes.items():
            value = self.transforms[name].inv(getattr(unwrapped(fn), name))
            if value.numel() != n_rows * math.prod(shape):
                value = value.expand(n_rows, *shape)
            columns.append(value.reshape(n_rows, -1))
        return torch.cat(columns, -1)

    def unpack(self, outputs: Tensor) -> Any:
        """The distribution, with batch shape ``(..., row)``."""
        parts = outputs.split([math.prod(shape) for shape in self.shapes.values()], -1)
        parameters = {
            name: self.transforms[name](part.reshape(part.shape[:-1] + shape))
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }
        fn = self.kind(**parameters)
        return dist.Independent(fn, self.event_dims) if self.event_dims else fn


def _transform(rule: Any) -> Any:
    bare = rule.base_constraint if isinstance(rule, constraints.independent) else rule
    bounds = [getattr(bare, name, 0) for name in ("lower_bound", "upper_bound")]
    if isinstance(bare, _TRANSFORMED) and not any(isinstance(b, Tensor) for b in bounds):
        return td.transform_to(bare)
    return td.transforms.identity_transform


def stacked(build: Callable[[Draw], Any], draws: Draw) -> Any:
    """``build(draw)`` for all draws as one distribution, by stacking the tensors inside it.

    None where that does not give the last draw's own density back.
    """
    n, last = len(next(iter(draws.values()))), {k: v[-1] for k, v in draws.items()}

    def tensors(draw: Draw) -> list[Tensor]:
        found: list[Tensor] = []
        _with_tensors(build(draw), lambda tensor: found.append(tensor))
        return found

    own = build(last)
    rank = len(own.shape())

    def widened(value: Tensor) -> Tensor:
        """A transform's parameters have not been expanded to the rows."""
        value = value.double() if value.is_floating_point() else value
        return value.reshape(n, *(1,) * (rank + 1 - value.ndim), *value.shape[1:])

    try:
        values = iter(map_draws(tensors, draws))
        fn = _with_tensors(own.expand((n, *own.batch_shape)), lambda _: widened(next(values)))
        with torch.random.fork_rng(devices=[]):
            y = own.sample()
        found, wanted = fn.log_prob(y), own.log_prob(y)
        same = found.shape == (n, *wanted.shape) and found[-1].to(wanted).allclose(
            wanted, 1e-4, 1e-4
        )
    except (AttributeError, RuntimeError, StopIteration, TypeError, ValueError, IndexError):
        return None
    return fn if same and next(values, None) is None else None


def _with_tensors(value: Any, swap: Callable[[Tensor], Any]) -> Any:
    """A copy of a distribution, with `swap` of each tensor in it and in its transforms."""
    if isinstance(value, Tensor):
        return swap(value)
    if type(value) in (list, tuple):
        return type(value)(_with_tensors(part, swap) for part in value)
    if isinstance(value, weakref.ref):  # A transform's own inverse, which it makes again.
        return None
    if not isinstance(value, td.Distribution | td.Transform):
        return value
    copy = object.__new__(type(value))
    vars(copy).update({k: _with_tensors(v, swap) for k, v in sorted(vars(value).items())})
    return copy


class OneByOne(Composite):
    """One distribution for each draw: slow, but it needs to know nothing about them."""

    def __init__(self, distributions: list[Any]) -> None:
        self.parts = [FromDistribution(fn) for fn in distributions]
        self.discrete = self.parts[0].discrete

    def forward(self, method: str, *values: Tensor) -> Tensor:
        if not values:
            return torch.stack([getattr(part, method)() for part in self.parts]).double()
        fn = self.parts[0].fn
        own = fn.batch_shape + fn.event_shape
        # Leading axes of y, if it has any, end with the draws.
        y = values[0].expand(torch.broadcast_shapes(values[0].shape, (len(self.parts), *own)))
        each = y.unbind(axis := -1 - len(own))
        results = [getattr(part, method)(v) for part, v in zip(self.parts, each, strict=True)]
        return torch.stack(results, y.ndim + axis).double()

    # From the stacked float64 results, with no further loop over draws.
    epistemic_var, aleatoric_entropy = Component.epistemic_var, Component.aleatoric_entropy
