"""The table of operations that can be lowered."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from pyrouq.density.native.code import Code
from pyrouq.density.native.values import Value
from pyrouq.runtime.torch_internals import named_arguments


@dataclass(frozen=True)
class Call:
    """One node of the graph, with values in place of its tensor arguments."""

    code: Code
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    example: Any  # The result's shape and dtype.
    first_example: Any  # Those of the first argument, with the strides that torch gave it.

    def __getitem__(self, name: str) -> Any:
        """An argument by its name in torch's schema; None where this overload has no such one."""
        return named_arguments(self.op, self.args, self.kwargs).get(name)

    @property
    def first(self) -> Value:
        return self.args[0]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.example.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.example.dtype


Rule = Callable[[Call], Any]
RULES: dict[str, Rule] = {}


def lowers(names: str) -> Callable[[Rule], Rule]:
    """Register a rule for these ATen operations."""

    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register
