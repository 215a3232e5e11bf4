"""Which sites and which data each site reads, by following every tensor through one run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook

from pyrouq.core import handlers
from pyrouq.core.torch_internals import Observer, op_name, tensors_in
from pyrouq.program.statistics import REDUCTIONS

Names = frozenset[str]

_LOOKUPS = {"index", "index_select", "gather", "embedding", "take"}
_SHAPE_ONLY = {"zeros_like", "ones_like", "empty_like", "full_like"}
_SHAPE_ONLY |= {"new_zeros", "new_ones", "new_empty", "new_full"}
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "convolution"}
_ACTIVATIONS = {"tanh", "hardtanh", "relu", "leaky_relu", "gelu", "silu", "elu", "mish"}
# These are also links, curves and bases of statistical models, which have few of them for a row.
_CURVES, _LEAST_UNITS = {"sigmoid", "softplus", "sin"}, 8
# Marks that travel with the names: rows times weights, and an activation of that.
_WEIGHTED, _HIDDEN = " weighted", " hidden"


@dataclass
class Provenance:
    """What one run showed. Data go by names such as ``x['age']``.

    Attributes
    ----------
    reads
        For each site, what its distribution is worked out from, with no other site in between.
    observes
        For each observed site, what its value is worked out from.
    lookups
        Each table that was indexed by a tensor: what it is made of, its shape, and what the index
        is made of.
    is_net
        Whether rows pass through weights, an activation and further weights; or through a torch
        module with latent weights, other than one linear layer.
    summarises
        Whether data are reduced, as by ``x.mean()``, before they meet a latent.
    """

    reads: dict[str, Names] = field(default_factory=dict)
    observes: dict[str, Names] = field(default_factory=dict)
    lookups: set[tuple[Names, tuple[int, ...], Names]] = field(default_factory=set)
    is_net: bool = False
    summarises: bool = False


def follow(
    run: Callable[[handlers.Choose], Any],
    values: Mapping[str, Tensor],
    data: Mapping[str, Any],
    n_rows: int,
) -> tuple[Any, Provenance]:
    """The trace of ``run`` with the latent sites at `values`, and its provenance."""
    follower = _Follower(values, data, n_rows)
    with register_module_forward_hook(follower.see_module), Observer(follower.see):
        trace = run(follower)
    return trace, follower.found


class _Follower(handlers.Choose):
    """Names belong to storages, so that views and writes in place need no rule of their own."""

    def __init__(self, values: Mapping[str, Tensor], data: Mapping[str, Any], n_rows: int) -> None:
        super().__init__(handlers.pinned(values).choose)
        self.found, self.n_rows, self.data = Provenance(), n_rows, frozenset(data)
        self.names: WeakKeyDictionary[Any, Names] = WeakKeyDictionary()
        self.latents: set[str] = set()
        self.points: set[str] = set()
        # A value that Python has read, by `if` or `float`, may reach any later site.
        self.escaped: Names = frozenset()
        self.layers: set[int] = set()
        for name, value in data.items():
            self._add(value, frozenset([name]))

    def _of(self, tree: Any) -> Names:
        dense = (t for t in tensors_in(tree) if t.layout == torch.strided)
        return frozenset().union(*(self.names.get(t.untyped_storage(), ()) for t in dense))

    def _add(self, tree: Any, names: Names) -> None:
        for tensor in tensors_in(tree):
            if names and tensor.layout == torch.strided:
                self.names[tensor.untyped_storage()] = self._of(tensor) | names

    def _copy(self, value: Tensor, *names: str) -> Tensor:
        copy = value.clone()
        self.names[copy.untyped_storage()] = frozenset(names)
        return copy

    def _pyro_post_param(self, msg: handlers.Message) -> None:
        self.points.add(msg["name"])
        self._add(msg["value"], frozenset([msg["name"]]))

    def _pyro_post_sample(self, msg: handlers.Message) -> None:
        name, value = msg["name"], msg["value"]
        if handlers.is_deterministic(msg):
            self.found.reads[name] = self._of(value) - {_WEIGHTED, _HIDDEN}
        elif isinstance(value, Tensor) and (handlers.is_latent(msg) or handlers.is_observed(msg)):
            density = handlers.unwrapped(msg["fn"]).log_prob(self._copy(value))
            self.found.reads[name] = (self._of(density) | self.escaped) - {_WEIGHTED, _HIDDEN}
            if handlers.is_latent(msg):
                self.latents.add(name)
            elif not handlers.is_factor(msg):
                self.found.observes[name] = self._of(value) - {_WEIGHTED, _HIDDEN}
                if not self._of(value):  # Data in a closure, which later factors may read too.
                    self._add(value, frozenset([name]))
            msg["value"] = self._copy(value, name)

    def see(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        name = op_name(op).removesuffix("_")
        names = frozenset() if name in _SHAPE_ONLY else self._of((args, kwargs))
        if not names:
            return
        if name == "_local_scalar_dense":
            self.escaped |= names & self.latents
        if (name in REDUCTIONS or name == "sort") and not names & self.latents:  # Quantiles sort.
            self.found.summarises = True
        if name in _LOOKUPS and any(t.numel() > 1 for t in tensors_in(args[1:])):
            self.found.lookups.add((self._of(args[0]), tuple(args[0].shape), self._of(args[1:])))
        if name in _PRODUCTS or name == "mul":
            names |= self._product(name in _PRODUCTS, tensors_in(args))
        if _WEIGHTED in names and name in _ACTIVATIONS | _CURVES:
            units = result.numel() // max(self.n_rows, 1)
            if name in _ACTIVATIONS or units >= _LEAST_UNITS:
                names |= {_HIDDEN}
        self._add(result, names)

    def _product(self, of_matrices: bool, operands: list[Tensor]) -> Names:
        def is_weight(tensor: Tensor) -> bool:
            names = self._of(tensor)
            learnt = bool(names & (self.latents | self.points)) and not names & self.data
            return learnt and (of_matrices or tensor.numel() > 1)

        weights = [t for t in operands if is_weight(t) and _HIDDEN not in self._of(t)]
        if weights and of_matrices and _HIDDEN in self._of(operands):
            self.found.is_net = True
        for rows in operands:
            of_rows = self._of(rows) & self.data or self.n_rows in rows.shape
            if of_rows and any(weight is not rows for weight in weights):
                return frozenset([_WEIGHTED])
        return frozenset()

    def see_module(self, module: torch.nn.Module, args: Any, result: Any) -> None:
        is_layer = type(module).forward.__module__.startswith("torch.nn") and not any(
            module.children()
        )
        own = (self._of(result) - self._of(args)) & self.latents
        if is_layer and own and not isinstance(module, torch.nn.Embedding):
            self.layers.add(id(module))
            one_linear = isinstance(module, torch.nn.Linear) and len(self.layers) == 1
            self.found.is_net |= not one_linear
