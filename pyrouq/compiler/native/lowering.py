"""Walks a graph, and writes its C++ source."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from pyrouq.compiler.native import algebra, elementwise, indexing  # noqa: F401 - they fill RULES
from pyrouq.compiler.native.codegen import (
    RULES,
    Call,
    Code,
    NotLowered,
    Value,
    c_type,
    cast,
    constant,
    dense_meta,
)
from pyrouq.core.torch_internals import op_name, tree_map

_LARGEST_LITERAL = 10_000


def covers(name: str) -> bool:
    """Whether there is a rule for the ATen operation of this name."""
    return name in RULES


def lower(module: fx.GraphModule, inputs: Sequence[Tensor]) -> tuple[str, int]:
    """C++ for a graph that mutates nothing, and the bytes of scratch memory that it needs.

    The function's tensors are `inputs`, laid out as they are, and then its outputs, contiguous.
    """
    code, declarations = Code(), list[str]()

    def argument(meta: Tensor, dtype: torch.dtype) -> Value:
        name, kind = f"a{len(declarations)}", "bool" if dtype == torch.bool else c_type(dtype)
        declarations.append(f"{name} (({kind}*)p[{len(declarations)}])")
        return Value(meta, dtype, name)

    pending = iter([argument(_meta_of(tensor), tensor.dtype) for tensor in inputs])
    values: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            value = _bools_as_ints(next(pending))
        elif node.op == "get_attr":
            value = _literal(code, getattr(module, str(node.target)))
        elif node.op == "output":
            # Every result is computed before any is written: an output may be an input too.
            results = [code.copy(result, range(len(result.shape))) for result in args[0]]
            for result in results:
                target = argument(dense_meta(result.shape), result.dtype)
                for when, sign in (("if (add) ", "+="), ("if (!add) ", "=")):
                    code.for_each(
                        f"{{0}} {sign} {{1}};", target, result, independent=True, when=when
                    )
            break
        elif node.target is operator.getitem:
            value = args[0][args[1]]
        elif (rule := RULES.get(op_name(node.target))) is not None:
            first = getattr(node.args[0], "meta", {}).get("val") if node.args else None
            value = rule(Call(code, node.target, (*args,), {**kwargs}, node.meta["val"], first))
        else:
            raise NotLowered(f"the operation {op_name(node.target)}")
        values[node] = tree_map(code.materialize, value) if len(node.users) > 1 else value
    return code.render(declarations)


def _meta_of(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), device="meta")


def _bools_as_ints(value: Value) -> Value:
    """Torch's one-byte booleans as the wide ones that are used inside."""
    if value.dtype != torch.bool:
        return value
    return cast(Value(value.meta, torch.int32, value.buffer), torch.bool)


def _literal(code: Code, tensor: Tensor) -> Value:
    if tensor.numel() == 1:
        return constant(tensor.item(), tensor.dtype, tensor.shape)
    if tensor.numel() > _LARGEST_LITERAL:
        raise NotLowered("a large tensor that the model makes anew on each run")
    result = code.allocate(tensor.shape, tensor.dtype, range(tensor.ndim))
    numbers = ", ".join(constant(n, tensor.dtype).formula for n in tensor.flatten().tolist())
    code.statements.append(
        f"{{ static const {result.c_type} numbers[] = {{{numbers}}}; "
        f"__builtin_memcpy({result.buffer}, numbers, sizeof numbers); }}"
    )
    return result
