"""Every private torch name that pyrouq uses, so that an upgrade has one place to look."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributions import Distribution
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

__all__ = [
    "Interceptor",
    "Observer",
    "current_interceptor",
    "decompositions",
    "distribution_checks",
    "has_side_effects",
    "map_tensors",
    "named_arguments",
    "op_name",
    "storage_of",
    "tensors_in",
    "tree_flatten",
    "tree_map",
    "under_functorch",
    "version_of",
    "without_interceptors",
]


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors in nested tuples, lists and dicts."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(fn: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    """The same nesting with `fn` applied to each tensor."""
    return tree_map(lambda leaf: fn(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


class Interceptor(_python_dispatch.TorchDispatchMode):
    """While it is entered, each primitive tensor operation is a call of `intercept`."""

    def intercept(self, op: Any, args: Any, kwargs: Any) -> Any:
        return op(*args, **kwargs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True imports the whole compiler, which takes seconds.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self.intercept(func, args, kwargs or {})


class Observer(Interceptor):
    """Calls ``callback(op, args, kwargs, result)`` after each primitive tensor operation."""

    def __init__(self, callback: Callable[[Any, Any, Any, Any], None]) -> None:
        super().__init__()
        self.callback = callback

    def intercept(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        self.callback(op, args, kwargs, result)
        return result


current_interceptor = _python_dispatch._get_current_dispatch_mode
without_interceptors = _python_dispatch._disable_current_modes
under_functorch = torch._C._are_functorch_transforms_active


def storage_of(tensor: torch.Tensor) -> int:
    """A number that a tensor shares with its views, and with no other living tensor."""
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each change in place."""
    return 0 if tensor.is_inference() else tensor._version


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
