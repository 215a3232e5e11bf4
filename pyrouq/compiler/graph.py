"""A graph of tensor operations: how it is run, and how it is made smaller."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pyrouq.core.torch_internals import op_name

INPUT, LITERAL = "input", "literal"
"""What stands for the operation in a node that is given, and in one that is its example."""

LARGEST_LITERAL = 64

_COPIES = ("alias", "clone", "detach")
_SHAPE_ONLY = {"full_like", "ones_like", "zeros_like", "new_full", "new_ones", "new_zeros"}


class Node:
    """One operation. Its arguments hold nodes where it was given tensors.

    Attributes
    ----------
    example
        What it gave when it was recorded.
    """

    __slots__ = ("args", "example", "kwargs", "number", "op")

    def __init__(self, number: int, op: Any, args: Any, kwargs: Any, example: Any) -> None:
        self.number, self.op, self.example = number, op, example
        self.args, self.kwargs = args, kwargs

    def __repr__(self) -> str:
        return f"%{self.number}"

    @property
    def name(self) -> str:
        return self.op if isinstance(self.op, str) else op_name(self.op)

    @property
    def operands(self) -> list["Node"]:
        return list(found_in(Node, self.args, self.kwargs))


def found_in(kind: type, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[Any]:
    """The arguments of this type. An operation's arguments nest one list deep, and no deeper."""
    for arg in (*args, *kwargs.values()):
        if isinstance(arg, kind):
            yield arg
        elif isinstance(arg, list | tuple):
            yield from (item for item in arg if isinstance(item, kind))


def replaced(
    kind: type, fn: Callable[[Any], Any], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments with `fn` applied to those of this type."""

    def one(arg: Any) -> Any:
        if isinstance(arg, kind):
            return fn(arg)
        return [*map(one, arg)] if isinstance(arg, (list, tuple)) else arg

    return (*map(one, args),), {name: one(arg) for name, arg in kwargs.items()}


def _layout(tensor: Tensor) -> Any:
    return tensor.stride(), tensor.storage_offset()


def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())


def reads_only_shapes(node: Node) -> bool:
    """As ``zeros_like``, whose result is free of its first argument's values."""
    return node.name in _SHAPE_ONLY


@dataclass(frozen=True, eq=False)
class Graph:
    """Operations in the order that they ran. Calling it runs them again, on other inputs."""

    inputs: list[Node]
    nodes: list[Node]
    outputs: list[Node]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        values: dict[Node, Any] = dict(zip(self.inputs, tensors, strict=True))
        for node in self.nodes:
            if node.op is LITERAL:
                values[node] = torch.ops.aten.lift_fresh_copy(node.example)
            else:
                args, kwargs = replaced(Node, values.__getitem__, node.args, node.kwargs)
                values[node] = node.op(*args, **kwargs)
        return [values[node] for node in self.outputs]

    def pruned(self) -> "Graph":
        """Without what no output needs. Random numbers are still drawn, to keep their order."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if node in needed or is_random(node.op):
                needed.update(node.operands)
                kept.append(node)
        return Graph(self.inputs, kept[::-1], self.outputs)

    def simplified(self) -> "Graph":
        """With small constants worked out, and nothing computed twice. It must mutate nothing."""
        new, seen, constants = {node: node for node in self.inputs}, dict[str, Node](), set[Node]()
        for old in self.nodes:
            args, kwargs = replaced(Node, new.__getitem__, old.args, old.kwargs)
            node, example = Node(old.number, old.op, args, kwargs, old.example), old.example
            if node.name in _COPIES and _layout(example) == _layout(args[0].example):
                new[old] = args[0]
                continue
            repeatable = not (is_random(node.op) or "empty" in node.name)
            constant = repeatable and (
                reads_only_shapes(node) or constants.issuperset(node.operands)
            )
            if constant and isinstance(example, Tensor) and example.numel() <= LARGEST_LITERAL:
                node = Node(old.number, LITERAL, (), {}, example)
                key = repr((example.tolist(), example.shape, _layout(example), example.dtype))
            else:
                same = repeatable and node.op is not LITERAL
                key = repr((id(node.op), args, kwargs) if same else node)
            new[old] = seen.setdefault(key, node)
            if constant:
                constants.add(new[old])
        return Graph(self.inputs, [*seen.values()], [new[n] for n in self.outputs]).pruned()

    def as_module(self) -> torch.fx.GraphModule:
        """For torch's own compilers."""
        root, graph = torch.nn.Module(), torch.fx.Graph()
        values = {node: graph.placeholder(f"x{node.number}") for node in self.inputs}
        for node in self.nodes:
            if node.op is LITERAL:
                root.register_buffer(f"c{node.number}", node.example.detach())
                values[node] = graph.get_attr(f"c{node.number}")
            else:
                op = cholesky_or_nan if node.name == "linalg_cholesky_ex" else node.op
                args, kwargs = replaced(Node, values.__getitem__, node.args, node.kwargs)
                values[node] = graph.call_function(op, args, kwargs)
        graph.output([values[node] for node in self.outputs])
        return torch.fx.GraphModule(root, graph)


def cholesky_or_nan(matrix: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """A failed factor must fail one chain's step, and not raise for all of them."""
    factor, failed = torch.linalg.cholesky_ex(matrix, **options)
    return factor.where(failed[..., None, None] == 0, torch.nan), failed


@dataclass(frozen=True, eq=False)
class Loop:
    """A recursion along the first axis of some tensors.

    Attributes
    ----------
    body
        From the carried tensors, one slice of each sliced tensor, and the tensors that all steps
        share, to the next carried tensors and then the step's outputs.
    carried, sliced
        How many there are of each.
    """

    body: Graph
    carried: int
    sliced: int
    reverse: bool

    def split(self, inputs: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Into carried, sliced and shared."""
        first, second = self.carried, self.carried + self.sliced
        return [*inputs[:first]], [*inputs[first:second]], [*inputs[second:]]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The last carried tensors, and then the outputs of all the steps, stacked."""
        carry, sliced, shared = self.split(inputs)
        order, steps = slice(None, None, -1 if self.reverse else 1), []
        for t in range(len(sliced[0]))[order]:
            own = [tensor.contiguous() for tensor in (*carry, *(x[t] for x in sliced))]
            results = self.body(*own, *shared)
            carry = results[: self.carried]
            steps.append(results[self.carried :])
        return [c.clone() for c in carry] + [*map(torch.stack, zip(*steps[order], strict=True))]


LOOPS: dict[str, Loop] = {}
"""By the key that the operation ``pyrouq::loop`` takes, since torch's operations take no graph."""

GETITEM = operator.getitem
