"""From a Python function to a graph of tensor operations, and a key to cache it by.

The function runs once, on real tensors, and each operation is written down with what its result
depends on. Python may read a value that depends on the data alone: what it does with that value
shows in the graph, and so in the key. A graph would freeze a value that depends on the arguments.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pyrouq.compiler import native
from pyrouq.compiler.graph import (
    GETITEM,
    INPUT,
    LARGEST_LITERAL,
    LITERAL,
    LOOPS,
    Graph,
    Node,
    found_in,
    is_random,
    reads_only_shapes,
    replaced,
)
from pyrouq.core.torch_internals import (
    Interceptor,
    current_interceptor,
    decompositions,
    has_side_effects,
    named_arguments,
    op_name,
    storage_of,
    tensors_in,
    under_functorch,
    without_interceptors,
)

aten = torch.ops.aten
Function = Callable[..., Sequence[Tensor]]

# Random operations that depend on no tensor's values: the `Tensor` method that draws the same
# numbers in place, and the arguments that it takes.
_NOISE = {
    "bernoulli": ("bernoulli_", "p"),
    "cauchy": ("cauchy_", "median", "sigma"),
    "exponential": ("exponential_", "lambd"),
    "normal": ("normal_", "mean", "std"),
    "normal_functional": ("normal_", "mean", "std"),
    "rand": ("uniform_",),
    "rand_like": ("uniform_",),
    "randn": ("normal_",),
    "randn_like": ("normal_",),
    "uniform": ("uniform_", "from", "to"),
}
_CHECKS = ("_linalg_check_errors", "_assert_tensor_metadata")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# What a value depends on is a set of the captured tensors' nodes, or else this.
_VARIES = None


@dataclass(frozen=True)
class Recording:
    """What one run did.

    Attributes
    ----------
    graph
        Its inputs are the arguments, and then `captured`.
    key
        A hash of the operations, their wiring, shapes and Python numbers.
    captured
        The tensors that the function reads from its closure: data, scales, frozen weights. Their
        values are no part of the key.
    read
        Those of them whose values shaped the graph, which holds only while they stay as they are.
    frozen
        What took a value that depends on the arguments out of torch, if anything did.
    """

    graph: Graph
    key: str
    captured: list[Tensor]
    read: list[Tensor]
    frozen: str | None
    results: list[Tensor]


def record(fn: Function, args: Sequence[Tensor], recorder: "Recorder | None" = None) -> Recording:
    """Run `fn` once, on copies of `args`."""
    watched = isinstance(current_interceptor(), Recorder)
    recorder = recorder or Recorder()
    with without_interceptors():
        args = [torch.empty_strided(a.shape, a.stride(), dtype=a.dtype).copy_(a.data) for a in args]
        for arg in args:
            recorder.take(arg, varies=True)
        with recorder, nullcontext() if watched else _HiddenReads():
            results = list(fn(*args))
        return recorder.finish(results)


class Recorder(Interceptor):
    """Writes down each operation that runs."""

    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Node] = []
        self.nodes: list[Node] = []
        self.captured: dict[Any, Node] = {}
        self.read: dict[Node, None] = {}
        self.frozen: str | None = None
        self._known: dict[int, tuple[Node, Tensor]] = {}  # Holding a tensor keeps its id its own.
        self._sources: dict[int, frozenset[Node] | None] = {}  # By storage, which views share.
        self._text: list[str] = []

    def take(self, tensor: Tensor, varies: bool = False) -> Node:
        """Make it an input of the graph."""
        node = self._add(INPUT, (), {}, tensor, f"{tensor.shape} {tensor.stride()}")
        self._sources.setdefault(storage_of(tensor), _VARIES if varies else frozenset([node]))
        if not varies:
            self.captured[self.identity(tensor)] = node
        return node

    def identity(self, tensor: Tensor) -> Any:
        """Captured tensors with the same identity are one input."""
        view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        return storage_of(tensor), *view

    def node_of(self, tensor: Tensor) -> Node:
        if known := self._known.get(id(tensor)):
            return known[0]
        if self.varies(tensor):
            self.frozen = "a view that was made outside torch's operations"
        return self.captured.get(self.identity(tensor)) or self.take(tensor)

    def varies(self, tensor: Tensor) -> bool:
        return self._sources.get(storage_of(tensor), ()) is _VARIES

    def note_read(self, tensor: Tensor, how: str) -> None:
        """The graph from here on depends on this tensor's values."""
        self.node_of(tensor)
        if (sources := self._sources[storage_of(tensor)]) is _VARIES:
            self.frozen = self.frozen or how
        else:
            self.read.update(dict.fromkeys(sources))

    def intercept(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op_name(op)
        if name in _CHECKS:
            return op(*args, **kwargs)
        if name in ("lift_fresh", "lift_fresh_copy"):  # As in torch.tensor(...).
            return self._constant(op(*args), literal=args[0].numel() <= LARGEST_LITERAL)
        if name in ("masked_select", "masked_scatter", *_INDEXING):
            op, args = self._without_masks(op, args)
        tensors = list(found_in(Tensor, args, kwargs))
        wiring = replaced(Tensor, self.node_of, args, kwargs)
        sources = [self._sources[storage_of(tensor)] for tensor in tensors]
        varies = _VARIES in sources or is_random(op)
        result = op(*args, **kwargs)
        many = isinstance(result, list | tuple)
        if _shape_follows_values(op, args) or isinstance(result, int | float | complex):
            how = "if, .item() or int()" if name == "_local_scalar_dense" else name
            for tensor in tensors:
                self.note_read(tensor, "a boolean index" if name == "index" else how)
            ahead = not varies
        elif ahead := not (varies or has_side_effects(op) or self.covers(op)):
            for tensor in tensors:  # Such as a sort of the data, which is then done just once.
                self.note_read(tensor, name)
        if ahead:
            for tensor in tensors_in(result):
                self._constant(tensor, literal=False)
            return result
        node = self._add(op, *wiring, result)
        if reads_only_shapes(node):
            varies, sources = False, []
        if many:
            for i, part in enumerate(result):
                self._add(GETITEM, (node, i), {}, part)
        written = has_side_effects(op)
        for tensor in result if many else [result]:
            if isinstance(tensor, Tensor) and (written or storage_of(tensor) not in self._sources):
                depends = _VARIES if varies else frozenset().union(*sources)  # type: ignore[arg-type]
                self._sources[storage_of(tensor)] = depends
        return result

    def covers(self, op: Any) -> bool:
        return native.covers(op_name(op)) or op in _decompositions()

    def finish(self, results: list[Tensor]) -> Recording:
        outputs = [self.node_of(result) for result in results]
        graph = Graph(self.inputs, self.nodes, outputs)
        key = hashlib.sha256(repr((self._text, outputs)).encode()).hexdigest()[:32]
        captured, read = ([n.example for n in some] for some in (self.captured.values(), self.read))
        return Recording(graph, key, captured, read, self.frozen, results)

    def _add(self, op: Any, args: Any, kwargs: Any, result: Any, detail: Any = "") -> Node:
        node = Node(len(self._text), op, args, kwargs, result)
        (self.inputs if op is INPUT else self.nodes).append(node)
        self._known[id(result)] = node, result
        name, dtype = getattr(op, "__name__", op), getattr(result, "dtype", "")
        self._text.append(f"{name} {args} {kwargs} {dtype} {detail}")
        return node

    def _constant(self, tensor: Tensor, literal: bool) -> Tensor:
        """Its values go into the graph, or else a copy is captured: it may yet be written to."""
        kept = tensor.detach().clone()
        if literal:
            self._add(LITERAL, (), {}, tensor, (kept.tolist(), kept.shape)).example = kept
        else:
            self._add(aten.clone.default, (self.take(kept),), {}, tensor)
        self._sources.setdefault(storage_of(tensor), frozenset())
        return tensor

    def _without_masks(self, op: Any, args: Any) -> tuple[Any, Any]:
        """The same operation with integer indices in place of masks that do not vary."""
        name, whole = op_name(op), args[0]
        indices = args[1] if name in _INDEXING else [args[1]]
        masks = [index for index in indices if _is_mask(index)]
        if not masks or any(self.varies(mask) or not mask.ndim for mask in masks):
            return op, args
        if name not in _INDEXING and masks[0].shape != whole.shape:
            return op, args
        op(whole.detach().clone(), *args[1:])  # It raises if a mask has the wrong shape.
        places: list[Any] = []
        for index in indices:
            if not _is_mask(index):
                places.append(index)
                continue
            self.note_read(index, name)
            literal = not self._sources[storage_of(index)] and index.sum() <= LARGEST_LITERAL
            places += [self._constant(i.clone(), literal) for i in index.nonzero().unbind(1)]
        if name == "masked_scatter":
            with self:
                values = args[2].reshape(-1)[: len(places[0])]
            return aten.index_put.default, (whole, places, values)
        return op if name in _INDEXING else aten.index.Tensor, (whole, places, *args[2:])


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _shape_follows_values(op: Any, args: Any) -> bool:
    if op is aten.index.Tensor:
        return any(map(_is_mask, args[1]))
    return torch.Tag.dynamic_output_shape in op.tags


class _HiddenReads(TorchFunctionMode):
    """Tells the recorder of the ways to read a tensor that run no operation."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, read = getattr(func, "__name__", ""), kwargs or {}, []
        if name in ("tolist", "numpy", "__array__", "__dlpack__"):
            read = [args[0]]
        elif name in ("tensor", "as_tensor", "asarray", "new_tensor", "new"):
            read = tensors_in([a for a in (*args, *kwargs.values()) if not isinstance(a, Tensor)])
        elif name in ("__getitem__", "__setitem__"):
            parts = args[1] if isinstance(args[1], tuple) else [args[1]]
            read = [t for p in parts if isinstance(p, list) for t in tensors_in(p) if not t.ndim]
            if name == "__getitem__" and not read:
                args = _without_scalar_indices(args[0], parts) or args
        elif name == "one_hot":
            return _one_hot(*args, **kwargs)
        if read and isinstance(recorder := current_interceptor(), Recorder):
            for tensor in read:
                recorder.note_read(tensor, f"{name}()")
        return func(*args, **kwargs)


def _without_scalar_indices(x: Tensor, parts: Sequence[Any]) -> tuple[Tensor, Any] | None:
    """``x[i]`` as ``x[i[None]][0]``, since torch reads an index that has no axes in Python."""
    recorder, rest = current_interceptor(), list(parts)
    if not isinstance(recorder, Recorder) or under_functorch():
        return None
    for k, part in enumerate(parts):
        if isinstance(part, Tensor) and not (part.ndim or _is_mask(part)):
            if recorder.varies(part):
                x, rest[k] = x[(slice(None),) * k + (part[None],)], 0
        elif type(part) not in (int, slice):
            break
    return (x, tuple(rest)) if any(a is not b for a, b in zip(rest, parts, strict=True)) else None


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Torch's own reads the labels, only to check their range."""
    classes = int(input.max()) + 1 if num_classes == -1 else num_classes
    return input.new_zeros(*input.shape, classes).scatter(-1, input[..., None], 1)


class _Rewriter(Recorder):
    """Records a graph that is run again, with some operations written in terms of others."""

    def __init__(self, rules: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.rules = rules

    def intercept(self, op: Any, args: Any, kwargs: Any) -> Any:
        # A rule may call operations that torch itself would have broken up, such as `to`.
        if op in self.rules or (self.rules and not native.covers(op_name(op))):
            with self:
                rule = self.rules.get(op, op.decompose)
                if (result := rule(*args, **kwargs)) is not NotImplemented:
                    return result
        if op_name(op) in ("lift_fresh", "lift_fresh_copy"):
            return self._constant(op(*args), literal=True)
        return super().intercept(op, args, kwargs)

    def covers(self, op: Any) -> bool:
        return True


def _rewritten(graph: Graph, rules: Mapping[Any, Callable[..., Any]]) -> Graph:
    """With `rules` applied, and with nothing changed in place."""
    for _ in range(3):  # A rule may work in place.
        mutates = any(has_side_effects(node.op) for node in graph.nodes)
        graph = graph if mutates else graph.pruned()
        fn = torch.func.functionalize(graph) if mutates else graph
        recorder = _Rewriter({} if mutates else rules)
        with without_interceptors(), torch.random.fork_rng(devices=[]):
            args = [node.example.detach() for node in graph.inputs]
            if mutates:
                args = [arg.clone() for arg in args]
            for arg in args:
                recorder.take(arg, varies=True)
            with recorder:
                results = fn(*args)
            again = recorder.finish(results)
        if again.frozen or again.captured:
            raise native.NotLowered(again.frozen or "an operation that holds a tensor of its own")
        graph = again.graph
        if not (mutates and rules) and not any(has_side_effects(n.op) for n in graph.nodes):
            return graph.pruned()
    raise native.NotLowered("a change in place to its data")


def without_mutation(graph: Graph) -> Graph:
    return _rewritten(graph, {})


def unrolled(graph: Graph) -> Graph:
    """In torch's own operations, for its own compilers."""
    loops = {node.op for node in graph.nodes if node.name == "loop"}
    return _rewritten(graph, dict.fromkeys(loops, lambda key, inputs: LOOPS[key](inputs)))


def in_core_operations(graph: Graph) -> tuple[Graph, list[Any]]:
    """For the code generator; and how to draw its random numbers, which become further inputs.

    Drawn in order, they are the numbers that the function would have drawn itself. Each entry is
    ``[shape, dtype, method, arguments]``.
    """
    graph = _rewritten(graph, _decompositions())
    drawn, noise = dict[Node, None](), []
    for node in graph.nodes:
        if node.name == "loop":
            loop = LOOPS[node.args[0]]
            node.args = replace(loop, body=in_core_operations(loop.body)[0]), node.args[1]
        elif node.name in _NOISE:
            method, *names = _NOISE[node.name]
            arguments = [named_arguments(node.op, node.args, node.kwargs).get(n) for n in names]
            if not all(isinstance(argument, int | float) for argument in arguments):
                raise native.NotLowered("random numbers whose parameters are tensors")
            example, drawn[node] = node.example, None
            noise.append([list(example.shape), str(example.dtype).split(".")[1], method, arguments])
    nodes = [node for node in graph.nodes if node not in drawn]
    return Graph([*graph.inputs, *drawn], nodes, graph.outputs).simplified(), noise


@cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    rules = decompositions().items()
    kept = lambda name: native.covers(name) or name in _NOISE  # noqa: E731
    return {op: rule for op, rule in rules if not kept(op_name(op))} | native.DECOMPOSITIONS
