"""Summaries that a model takes of its own rows, such as ``x.mean()``, held at their fitted values.

A slope on ``x - x.mean()`` was learnt about the training mean, so new rows must be centred by that.
"""

import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrouq.core.torch_internals import tensors_in

HELD = "statistics"
"""Among a batch's extras: what gives the `Statistics` to run the model in."""

_REDUCTIONS = {"mean", "std", "var", "std_mean", "var_mean", "median", "quantile", "sum", "norm"}
_REDUCTIONS |= {"min", "max", "amin", "amax", "aminmax", "nanmean", "nanmedian", "nanquantile"}


class Statistics(TorchFunctionMode):
    """Inside it, a held reduction returns its value. A call is known by its place in the code."""

    def __init__(self, held: dict[Any, Any] | None = None) -> None:
        super().__init__()
        self.held = held or {}
        self.seen: dict[Any, tuple[Tensor, Any]] = {}
        self._calls: Counter[Any] = Counter()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _REDUCTIONS or not tensors_in(args):
            return func(*args, **(kwargs or {}))
        caller: Any = inspect.currentframe().f_back  # type: ignore[union-attr]
        place = caller.f_code.co_filename, caller.f_lineno, caller.f_lasti
        self._calls[place] += 1
        key = place, self._calls[place]
        if key in self.held:
            return self.held[key]
        self.seen[key] = tensors_in(args)[0], func(*args, **(kwargs or {}))
        return self.seen[key][1]


def statistics_of(on_all: Callable[[Statistics], Any], on_some: Callable[[Statistics], Any]) -> Any:
    """The reductions of data over the rows. In both runs, the latents must track gradients."""
    whole, part = Statistics(), Statistics()
    on_all(whole)
    on_some(part)

    def shapes(value: Any) -> list[Any]:
        return [tensor.shape for tensor in tensors_in(value)]

    return {
        key: result
        for key, (rows, result) in whole.seen.items()
        if key in part.seen
        and rows.is_floating_point()
        and not rows.requires_grad
        and rows.shape != part.seen[key][0].shape
        and shapes(result) == shapes(part.seen[key][1])
    }
