"""Walks a graph, and writes its C++ source."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pyrouq.compiler.graph import GETITEM, LITERAL, Graph, Loop, Node, replaced
from pyrouq.compiler.native import algebra, elementwise, indexing  # noqa: F401 - they fill RULES
from pyrouq.compiler.native.codegen import (
    RULES,
    Call,
    Code,
    NotLowered,
    Value,
    c_type,
    cast,
    dense_meta,
    lowers,
)


def covers(name: str) -> bool:
    """Whether there is a rule for the ATen operation of this name."""
    return name in RULES


def lower(graph: Graph, inputs: Sequence[Tensor]) -> tuple[str, int]:
    """C++ for a graph that mutates nothing, and the bytes of scratch memory that it needs.

    The function's tensors are `inputs`, laid out as they are, and then its outputs, contiguous.
    """
    code, declarations = Code(), list[str]()

    def argument(meta: Tensor, dtype: torch.dtype) -> Value:
        name, kind = f"a{len(declarations)}", "bool" if dtype == torch.bool else c_type(dtype)
        declarations.append(f"{name} (({kind}*)p[{len(declarations)}])")
        return Value(meta, dtype, name)

    given = [_bools_as_ints(argument(_meta_of(tensor), tensor.dtype)) for tensor in inputs]
    # Every result is computed before any is written: an output may be an input too.
    results = [code.copy(result, range(len(result.shape))) for result in _walk(code, graph, given)]
    for result in results:
        target = argument(dense_meta(result.shape), result.dtype)
        for when, sign in (("if (add) ", "+="), ("if (!add) ", "=")):
            code.for_each(f"{{0}} {sign} {{1}};", target, result, independent=True, when=when)
    return code.render(declarations)


def _walk(code: Code, graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    values: dict[Node, Any] = dict(zip(graph.inputs, inputs, strict=True))
    users = Counter([*graph.outputs, *(n for node in graph.nodes for n in set(node.operands))])
    for node in graph.nodes:
        args, kwargs = replaced(Node, values.__getitem__, node.args, node.kwargs)
        if node.op is LITERAL:
            value = code.literal(node.example)
        elif node.op is GETITEM:
            value = args[0][args[1]]
        elif (rule := RULES.get(node.name)) is not None:
            first = getattr(node.args[0], "example", None) if node.args else None
            value = rule(Call(code, node.op, args, kwargs, node.example, first))
        else:
            raise NotLowered(f"the operation {node.name}")
        shared = users[node] > 1 and isinstance(value, Value)
        values[node] = code.materialize(value) if shared else value
    return [values[node] for node in graph.outputs]


@lowers("loop")
def _loop(call: Call) -> list[Value]:
    code, loop = call.code, call.args[0]
    assert isinstance(loop, Loop)
    start, sliced, shared = loop.split(call.args[1])
    carry = [code.copy(value) for value in start]
    sliced, shared = [*map(code.in_memory, sliced)], [*map(code.materialize, shared)]
    stacks = [code.allocate(e.shape, e.dtype, range(e.ndim)) for e in call.example[len(carry) :]]
    with code.loop(sliced[0].shape[0], loop.reverse) as step:

        def now(whole: Value) -> Value:
            buffer = f"({whole.buffer} + {step} * {whole.meta.stride(0)}LL)"
            return replace(whole.viewed(lambda t: t[0]), buffer=buffer)

        results = _walk(code, loop.body, [*carry, *map(now, sliced), *shared])
        following = [code.copy(value) for value in results[: len(carry)]]
        for stack, value in zip(stacks, results[len(carry) :], strict=True):
            code.assign(now(stack), value)
        for target, value in zip(carry, following, strict=True):
            code.assign(target, value)
    return carry + stacks


def _meta_of(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), device="meta")


def _bools_as_ints(value: Value) -> Value:
    """Torch's one-byte booleans as the wide ones that are used inside."""
    if value.dtype != torch.bool:
        return value
    return cast(Value(value.meta, torch.int32, value.buffer), torch.bool)
