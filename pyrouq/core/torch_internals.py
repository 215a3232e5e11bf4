"""Every private torch name that pyrouq uses, so that an upgrade has one place to look."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributions import Distribution
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

__all__ = [
    "Observer",
    "decompositions",
    "distribution_checks",
    "has_side_effects",
    "make_fx",
    "map_tensors",
    "named_arguments",
    "op_name",
    "tensors_in",
    "tree_map",
]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(fn: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """The same nesting with `fn` applied to each tensor."""
    return tree_map(lambda leaf: fn(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


class Observer(TorchDispatchMode):
    """Calls ``callback(op, args, kwargs, result)`` after each primitive tensor operation."""

    def __init__(self, callback: Callable[[Any, Any, Any, Any], None]) -> None:
        super().__init__()
        self.callback = callback

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports the whole compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.callback(func, args, kwargs, result)
        return result


def make_fx(fn: Callable[..., Any], *args: Any, table: Any = None) -> torch.fx.GraphModule:
    """Trace on tensors that hold no data, so that code which reads a value fails loudly."""
    from torch.fx.experimental import proxy_tensor

    return proxy_tensor.make_fx(fn, table, tracing_mode="fake", _allow_non_fake_inputs=True)(*args)


def decompositions() -> dict[Any, Callable[..., Any]]:
    """Torch's rules for writing its many operations with a few."""
    from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

    names = ["_log_softmax", "_softmax", "elu", "gelu", "hardtanh", "linalg_vector_norm"]
    more = get_decompositions([getattr(torch.ops.aten, name) for name in names])
    return {**_core_aten_decompositions_post_autograd(), **more}


def op_name(op: Any) -> str:
    """ "add" for ``aten.add.Tensor``."""
    return getattr(op, "overloadpacket", op).__name__


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """An operation's arguments by the names in its schema, defaults included."""
    schema = op._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema}
    return defaults | dict(zip(defaults, args, strict=False)) | dict(kwargs)


def has_side_effects(op: Any) -> bool:
    """Whether a graph node's operation writes to one of its arguments."""
    return isinstance(op, torch._ops.OpOverload) and op._schema.is_mutable


_CHECK_SAMPLE = Distribution._validate_sample


@contextmanager
def distribution_checks(enabled: bool) -> Iterator[None]:
    """Switch the checks of every distribution, and restore them afterwards.

    Torch's switch misses one that was expanded earlier, such as the prior in a `PyroSample`, which
    keeps its own copy of the setting.
    """
    kind: Any = Distribution
    before = kind._validate_args, kind._validate_sample
    kind._validate_args = enabled
    kind._validate_sample = _CHECK_SAMPLE if enabled else lambda self, value: None
    try:
        yield
    finally:
        kind._validate_args, kind._validate_sample = before
