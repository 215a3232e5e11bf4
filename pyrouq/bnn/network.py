"""A private copy of a net, run as a pure function of its weights."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pyrouq.bnn.constraints import rules_of
from pyrouq.errors import InputError


class Network:
    """Runs `module` with given weights, and leaves it as it was.

    With `constrained`, the weights keep to the layers' padding rows and norms.
    """

    def __init__(self, module: nn.Module, constrained: bool = True) -> None:
        self.module = module
        first = {id(p): name for name, p in module.named_parameters()}
        # One slot for each module and attribute. With two for a module that is registered twice,
        # `functional_call` would restore the wrong tensor.
        self.slots = {
            f"{prefix}.{attribute}".lstrip("."): first[id(p)]
            for prefix, child in module.named_modules()
            for attribute, p in child.named_parameters(recurse=False, remove_duplicate=False)
        }
        self._rules = rules_of(module, self.slots) if constrained else []
        # Pruning and the old weight_norm leave the weight that they work out on the module.
        self._derived = [
            (child, name)
            for child in module.modules()
            for name, value in vars(child).items()
            if isinstance(value, Tensor)
        ]

    def __call__(self, weights: Mapping[str, Tensor], x: Any) -> Tensor:
        """Outputs ``(row, k)``. Parameters that `weights` does not name keep their values."""
        return _as_matrix(self.call(weights, *_arguments(self.module.forward, x)))

    def call(self, weights: Mapping[str, Tensor], args: Any, kwargs: Any) -> Any:
        """Whatever the module returns for these arguments."""
        values = {slot: weights[name] for slot, name in self.slots.items() if name in weights}
        for rule in self._rules:
            values |= rule(values)
        before = [getattr(child, name) for child, name in self._derived]
        try:
            with _plain_attention():
                outputs = torch.func.functional_call(
                    self.module, values, args, kwargs, tie_weights=False
                )
        finally:
            for (child, name), value in zip(self._derived, before, strict=True):
                vars(child)[name] = value
        return outputs

    def call_layer(self, layer: str, weights: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """The outputs of one linear layer alone."""
        module = self.module.get_submodule(layer)
        weight, bias = (weights.get(f"{layer}.{a}", getattr(module, a)) for a in ("weight", "bias"))
        return nn.functional.linear(x, weight, bias)


def tensors_of(net: nn.Module) -> dict[str, Tensor]:
    """Each distinct parameter and dense buffer, under the first name that it has."""
    named = [*net.named_parameters(), *net.named_buffers()]
    if any(nn.parameter.is_lazy(t) for _, t in named):
        raise InputError("net has lazy layers with no size yet: call it once on some rows first.")
    return {name: t for name, t in named if t.layout == torch.strided}


def copy_with(net: nn.Module, state: Mapping[str, Tensor]) -> nn.Module:
    """A copy of `net` in eval mode that holds the tensors of `state` themselves, not copies."""
    own = tensors_of(net)
    found, wanted = ({name: tuple(t.shape) for name, t in d.items()} for d in (own, state))
    if found != wanted:
        name = next(n for n in (*wanted, *found) if found.get(n) != wanted.get(n))
        raise InputError(
            f"net is not the one that was fitted: its {name!r} is {found.get(name, 'missing')}, "
            f"and was {wanted.get(name, 'missing')}. Pass a net of the same architecture."
        )
    memo: dict[int, Any] = {
        id(t): nn.Parameter(state[name], False) if isinstance(t, nn.Parameter) else state[name]
        for name, t in own.items()
    }
    for module in net.modules():
        # A result kept from the last call, as by the old weight_norm, cannot be deep-copied.
        kept = [t for t in vars(module).values() if isinstance(t, Tensor) and not t.is_leaf]
        memo.update({id(t): t.detach() for t in kept})
    return copy.deepcopy(net, memo).eval()


def reinitialised(net: nn.Module) -> nn.Module:
    """A copy with fresh random weights: by each layer's own rule, or else by a random nudge."""
    fresh = copy.deepcopy(net)
    for module in fresh.modules():
        if reset := getattr(module, "reset_parameters", None):
            reset()
        for name, own in module.named_parameters(recurse=False):
            # A layer's rule sets `weight`, and misses what pruning or a norm makes that from.
            if not reset or name.endswith(("_orig", "_g", "_v")):
                own.add_(0.5 * own.std(correction=0) * torch.randn_like(own))
    return fresh


def _arguments(forward: Callable[..., Any], x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or dict is unpacked where `forward` takes its parts, and otherwise passed whole."""
    if isinstance(x, Tensor):
        return (x,), {}
    args, kwargs = ((), dict(x)) if isinstance(x, Mapping) else (tuple(x), {})
    try:
        inspect.signature(forward).bind(*args, **kwargs)
    except TypeError:
        return (x,), {}
    return args, kwargs


def _as_matrix(outputs: Any) -> Tensor:
    if isinstance(outputs, tuple | list) and all(isinstance(t, Tensor) for t in outputs):
        return torch.cat([_as_matrix(part) for part in outputs], -1)
    if not isinstance(outputs, Tensor) or outputs.ndim not in (1, 2):
        what = f"shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else type(outputs)
        raise InputError(
            f"net returns {what}. It must return a tensor of shape (row, output) or (row,), or a "
            "tuple of such tensors: wrap it in a module that does."
        )
    return outputs if outputs.ndim == 2 else outputs.unsqueeze(-1)


@contextmanager
def _plain_attention() -> Iterator[None]:
    """Fused attention kernels have no batching rule, and skip the layers' own forward."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)
