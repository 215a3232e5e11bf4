"""Point estimates: a program's `pyro.param` sites, held apart from Pyro's global store."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from pyro import poutine
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrouq.core.handlers import private_store

_IS_TRAINABLE = Tensor.requires_grad.__get__  # type: ignore[attr-defined]


class Points:
    """The trainable tensors behind a program's `pyro.param`, `pyro.module` and `PyroParam` sites.

    They are never written to. `using` puts other values in their place, so two fits of one
    module cannot disturb each other. Values are unconstrained, as Pyro's optimisers hold them.

    `in_use` has those that are in place now.

    Parameters
    ----------
    program
        Called once, with no arguments, to find the sites.
    """

    def __init__(self, program: Callable[[], Any]) -> None:
        with private_store() as self._store, torch.enable_grad():
            trace = poutine.trace(program, param_only=True).get_trace()
        self._leaves: dict[str, Tensor] = {}
        self.in_use: Mapping[str, Tensor] = {}
        for name in trace.param_nodes:
            for i, leaf in enumerate(_autograd_leaves(trace.nodes[name]["value"])):
                if not any(leaf is known for known in self._leaves.values()):
                    self._leaves[f"{name}.{i}" if i else name] = leaf

    def __bool__(self) -> bool:
        return bool(self._leaves)

    def initial(self) -> dict[str, Tensor]:
        """The values that the program starts with."""
        return {name: leaf.detach().clone() for name, leaf in self._leaves.items()}

    @contextmanager
    def using(self, values: Mapping[str, Tensor]) -> Iterator[None]:
        """Run the program with the point sites that `values` names set to those values."""
        swaps = {id(leaf): values[name] for name, leaf in self._leaves.items() if name in values}
        before = self.in_use
        self.in_use = {**before, **{k: values[k] for k in self._leaves if k in values}}
        try:
            with private_store(self._store), _Swap(swaps) if swaps else nullcontext():
                yield
        finally:
            self.in_use = before


class _Swap(TorchFunctionMode):
    """Replaces tensors wherever torch is handed them, even from inside an `nn.Module`."""

    def __init__(self, swaps: dict[int, Tensor]) -> None:
        super().__init__()
        self.swaps = swaps

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _IS_TRAINABLE:  # `pyro.module` skips a parameter that says no.
            return func(*args)
        named = {name: self._swapped(value) for name, value in (kwargs or {}).items()}
        return func(*map(self._swapped, args), **named)

    def _swapped(self, value: Any) -> Any:
        """By hand, as this runs for every operation, and a pytree takes longer than most do."""
        if type(value) in (tuple, list):
            return type(value)(map(self._swapped, value))
        return self.swaps.get(id(value), value)


def _autograd_leaves(value: Tensor) -> list[Tensor]:
    if value.grad_fn is None:
        return [value] if value.requires_grad else []
    leaves, seen = [], set()
    stack: list[Any] = [value.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            leaves += [node.variable] if hasattr(node, "variable") else []
            stack += [parent for parent, _ in node.next_functions]
    return leaves
