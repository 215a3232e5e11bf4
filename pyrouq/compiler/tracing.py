"""From a Python function to a graph of tensor operations, and a fingerprint to cache it by."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from pyrouq.compiler import native
from pyrouq.core.torch_internals import (
    Observer,
    decompositions,
    has_side_effects,
    make_fx,
    map_tensors,
    named_arguments,
    op_name,
    tensors_in,
)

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
_DROPPED = ("_linalg_check_errors", "_assert_tensor_metadata", "_local_scalar_dense", "lift_fresh")


@dataclass(frozen=True)
class Fingerprint:
    """What one eager run did.

    Attributes
    ----------
    key
        A hash of the operations, their wiring, shapes and Python numbers. Equal keys mean equal
        graphs, so a graph is found again without tracing.
    captured
        The tensors that the function reads from its closure: data, scales, frozen weights. They
        become inputs of the graph, so their values are no part of the key.
    operations
        The distinct operations.
    """

    key: str
    captured: list[Tensor]
    operations: set[Any]


def fingerprint(fn: Function, args: Sequence[Tensor]) -> Fingerprint:
    """Run `fn` once, and hash its operations."""
    digest, operations = hashlib.sha256(), set()
    captured: dict[Any, Tensor] = {}
    made: dict[int, tuple[int, Tensor]] = {}  # Holding each tensor stops its address being reused.

    def describe(tensor: Tensor) -> Any:
        if _address(tensor) in made:
            return made[_address(tensor)][0], *_view_key(tensor)[1:]
        captured.setdefault(_view_key(tensor), tensor)
        return "captured", list(captured).index(_view_key(tensor)), *_view_key(tensor)[2:]

    def remember(tensors: Any) -> None:
        for tensor in tensors_in(tensors):
            made.setdefault(_address(tensor), (len(made), tensor))

    def record(op: Any, op_args: Any, kwargs: Any, result: Any) -> None:
        operations.add(op)
        if op_name(op) == "lift_fresh":  # torch.tensor(...): its values are part of the graph.
            digest.update(result.detach().numpy().tobytes())
            remember(result)
        digest.update(repr((str(op), map_tensors(describe, (op_args, kwargs)))).encode())
        viewed = {_address(tensor) for tensor in tensors_in((op_args, kwargs))}
        remember([t for t in tensors_in(result) if _address(t) not in viewed])

    args = [torch.empty_strided(a.shape, a.stride(), dtype=a.dtype).copy_(a) for a in args]
    remember(args)
    with torch.random.fork_rng(devices=[]), Observer(record):
        results = fn(*args)
    digest.update(repr(map_tensors(describe, (args, list(results)))).encode())
    return Fingerprint(digest.hexdigest()[:32], list(captured.values()), operations)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _view_key(tensor: Tensor) -> tuple[Any, ...]:
    shape = tuple(tensor.shape)
    return _address(tensor), tensor.storage_offset(), shape, tensor.stride(), tensor.dtype


def may_lower(recorded: Fingerprint) -> bool:
    """Whether the native generator is likely to cover these operations."""
    table = decompositions()
    names = [op_name(op).removesuffix("_") for op in recorded.operations if op not in table]
    lacking = {n for n in names if not (native.covers(n) or n in _NOISE or n in _DROPPED)}
    logging.getLogger("pyrouq").debug("Operations that cannot be lowered: %s", lacking or "none")
    return not lacking


def trace(
    fn: Function, args: Sequence[Tensor], recorded: Fingerprint, decompose: bool
) -> fx.GraphModule:
    """A graph of `args` and then the captured tensors; with `decompose`, in core operations.

    Raises where the function reads a tensor's value in Python, since a graph would freeze it.
    """
    table = None
    if decompose:
        kept = {
            op for op in decompositions() if native.covers(op_name(op)) or op_name(op) in _NOISE
        }
        table = {op: rule for op, rule in decompositions().items() if op not in kept}
    module = make_fx(lambda *inputs: list(fn(*inputs)), *args, table=table)
    _capture_as_inputs(module, recorded.captured)
    if any(has_side_effects(node.target) for node in module.graph.nodes):
        pure = torch.func.functionalize(module)
        module = make_fx(pure, *args, *(t.detach() for t in recorded.captured), table=table)
    for node in list(module.graph.nodes):
        # A failed Cholesky factor must fail one chain's step, and not raise for all of them.
        if node.op == "call_function" and op_name(node.target) in _DROPPED and not node.users:
            module.graph.erase_node(node)
    module.graph.eliminate_dead_code()
    module.recompile()
    if any(_depends_on_values(node.meta.get("val")) for node in module.graph.nodes):
        raise RuntimeError("a Python number or a shape depends on a tensor's values")
    return module


def _depends_on_values(example: Any) -> bool:
    """Torch follows such a number with a symbol, which no backend here would keep."""
    numbers = [example, *(size for tensor in tensors_in(example) for size in tensor.shape)]
    return any(isinstance(n, torch.SymInt | torch.SymFloat | torch.SymBool) for n in numbers)


def _new_input(graph: fx.Graph, name: str) -> fx.Node:
    first_operation = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first_operation):
        return graph.placeholder(name)


def _capture_as_inputs(module: fx.GraphModule, captured: Sequence[Tensor]) -> None:
    graph = module.graph
    inputs = {_view_key(t): _new_input(graph, f"captured_{i}") for i, t in enumerate(captured)}
    for node in list(graph.nodes):
        if node.op == "get_attr" and (at := _view_key(getattr(module, str(node.target)))) in inputs:
            node.replace_all_uses_with(inputs[at])
            graph.erase_node(node)
    graph.set_codegen(fx.graph.CodeGen())
    module.recompile()


def noise_as_inputs(module: fx.GraphModule) -> tuple[fx.GraphModule, list[Any]]:
    """A copy whose random numbers are further inputs, and how to draw each.

    Drawn in order, they are the numbers that the function would have drawn itself. Each entry is
    ``[shape, dtype, method, arguments]``.
    """
    graph, noise = fx.Graph(), []
    graph.output(graph.graph_copy(module.graph, {}))
    for node in list(graph.nodes):
        if node.op == "call_function" and op_name(node.target) in _NOISE:
            method, *names = _NOISE[op_name(node.target)]
            arguments = [named_arguments(node.target, node.args, node.kwargs).get(n) for n in names]
            if not all(isinstance(argument, int | float) for argument in arguments):
                raise native.NotLowered("random numbers whose parameters are tensors")
            example = node.meta["val"]
            noise.append([list(example.shape), str(example.dtype).split(".")[1], method, arguments])
            node.replace_all_uses_with(_new_input(graph, f"noise_{len(noise)}"))
            graph.erase_node(node)
    graph.eliminate_dead_code()
    return fx.GraphModule(module, graph), noise
