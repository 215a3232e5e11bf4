"""Rules for sums, matrix products and triangular algebra."""

import math

import torch

from pyrouq.compiler.native.codegen import (
    Call,
    Code,
    NotLowered,
    Value,
    cast,
    constant,
    lowers,
    positions,
)
from pyrouq.compiler.native.elementwise import apply

# Past this size a matrix leaves the cache, and torch's blocked routines are faster than ours.
_LARGEST_MATRIX = 2**20
_LONGEST_SORT = 256

_REDUCTIONS = {
    "sum": (0, "{0} += {1};"),
    "prod": (1, "{0} *= {1};"),
    "any": (0, "{0} |= {1};"),
    "all": (1, "{0} &= {1};"),
    "amax": (None, "{0} = maximum({0}, {1});"),
    "amin": (None, "{0} = minimum({0}, {1});"),
}


def _reduced(call: Call, kind: str, value: Value) -> Value:
    """`value` reduced over the call's axes, which are kept, with size 1."""
    code, ndim, dims = call.code, len(value.shape), call["dim"]
    dims = [dims] if isinstance(dims, int) else dims or range(ndim)
    axes = [d % ndim for d in dims if ndim and value.shape[d] != 1]
    kept = [1 if d in axes else size for d, size in enumerate(value.shape)]
    if not axes:
        return value
    if 0 in value.shape:
        return constant(_REDUCTIONS[kind][0] or 0, value.dtype, kept)
    if kind == "sum" and not any(value.leaves()):
        count = constant(math.prod(value.shape[d] for d in axes), value.dtype)
        first = value.viewed(lambda t: t.as_strided(kept, [0] * ndim))
        return code.formula("({0} * {1})", value.dtype, first, count)
    value = code.in_memory(value)
    order = sorted(range(ndim), key=lambda d: -value.meta.stride()[d])
    result = code.allocate(kept, value.dtype, order)
    start, statement = _REDUCTIONS[kind]
    first = value.viewed(lambda t: t[tuple(slice(size) for size in kept)])
    code.assign(result, first if start is None else constant(start, value.dtype))
    run = 1
    for d in reversed(order):  # Reduced axes that are one stretch of memory are summed as vectors.
        if kind == "sum" and d in axes and value.meta.stride(d) == run:
            run, value = run * value.shape[d], value.viewed(lambda t, d=d: t.narrow(d, 0, 1))  # type: ignore[misc]
    if run > 1:
        statement = f"{{0}} += sum_run<{value.c_type}, {run}>(&{{1}});"
    code.for_each(statement, result.expanded(value.shape), value)
    return result


def _shaped(value: Value, example: torch.Tensor) -> Value:
    return value.viewed(lambda t: t.view(example.shape))


@lowers("sum prod any all amax amin")
def _reduce(call: Call) -> Value:
    reduced = _reduced(call, call.op.overloadpacket.__name__, cast(call.first, call.dtype))
    return _shaped(reduced, call.example)


@lowers("max min")
def _max_or_min(call: Call) -> Value | list[Value]:
    """Along an axis, it comes with the place of its first occurrence."""
    if call["other"] is not None:
        return apply(call, call.op.overloadpacket.__name__ + "imum({0}, {1})", *call.args)
    value = call.code.materialize(call.first)
    best = _reduced(call, "a" + call.op.overloadpacket.__name__, value)
    if call["dim"] is None:
        return _shaped(best, call.example)
    if not value.shape:
        return [value, constant(0, torch.int64)]
    places, last = positions(value.shape, call["dim"]), value.shape[call["dim"]] - 1
    formula = f"select(({{0}} == {{1}}) | is_nan({{0}}), {{2}}, {last}LL)"
    found = call.code.formula(formula, torch.int64, value, best, places)
    return [_shaped(v, call.example[0]) for v in (best, _reduced(call, "amin", found))]


def _average(call: Call, value: Value, correction: float = 0) -> Value:
    count = max(math.prod(value.shape) / max(math.prod(call.shape), 1) - correction, 0.0)
    return apply(call, "({0} / {1})", _reduced(call, "sum", cast(value, call.dtype)), count)


@lowers("mean")
def _mean(call: Call) -> Value:
    return _shaped(_average(call, call.first), call.example)


@lowers("var")
def _variance(call: Call) -> Value:
    value = call.code.materialize(call.first)
    squares = apply(call, "square({0} - {1})", value, _average(call, value))
    correction = 1 if call["correction"] is None else call["correction"]
    return _shaped(_average(call, squares, correction), call.example)


_ACCUMULATIONS = {
    "cumsum": "{0} += {1};",
    "cumprod": "{0} *= {1};",
    "logcumsumexp": "{0} = log_add_exp({0}, {1});",
}


@lowers("cumsum cumprod logcumsumexp")
def _cumulative(call: Call) -> Value:
    first = cast(call.first, call.dtype)
    if call.op.overloadpacket.__name__ == "cumsum":
        first = apply(call, "({0} + 0)", first)  # A sum starts at 0, and so is never −0.
    result, axis = call.code.copy(first), call["dim"]
    if call.shape and 0 not in call.shape:
        rest = call.shape[axis] - 1
        later, earlier = (result.viewed(lambda t, i=i: t.narrow(axis, i, rest)) for i in (1, 0))  # type: ignore[misc]
        statement = _ACCUMULATIONS[call.op.overloadpacket.__name__]
        call.code.for_each(statement, later, earlier, ordered=True)
    return result


@lowers("sort")
def _sort(call: Call) -> list[Value]:
    if not call.first.shape or call.first.shape[call["dim"]] > _LONGEST_SORT:
        raise NotLowered("this sort")
    both = [call.first, positions(call.first.shape, call["dim"])]
    last = [value.viewed(lambda t: t.transpose(call["dim"], -1)) for value in both]
    keys, places = (call.code.copy(value, range(len(value.shape))) for value in last)
    template = f"{keys.c_type}, {keys.shape[-1]}, {int(call['descending'])}"
    rows = (value.viewed(lambda t: t[..., 0]) for value in (keys, places))
    call.code.for_each(f"insertion_sort<{template}>(&{{0}}, &{{1}});", *rows)
    return [value.viewed(lambda t: t.transpose(call["dim"], -1)) for value in (keys, places)]


def _transposed(matrix: Value) -> Value:
    return matrix.viewed(lambda t: t.transpose(-1, -2))


def _is_row_major(matrix: Value) -> bool:
    return matrix.shape[-1] == 1 or matrix.meta.stride(-1) == 1


def _row_major(code: Code, matrix: Value) -> Value:
    return matrix if _is_row_major(matrix) else code.copy(matrix, range(len(matrix.shape)))


def _per_matrix(code: Code, function: str, settings: list[int], *matrices: Value) -> None:
    """Call a routine of runtime.hpp on each matrix of a batch."""
    if not matrices[0].dtype.is_floating_point or any(0 in m.shape for m in matrices):
        raise NotLowered("integer or empty matrices")
    corners = [matrix.viewed(lambda t: t[..., 0, 0]) for matrix in matrices]
    template = ", ".join([matrices[0].c_type, *(str(int(setting)) for setting in settings)])
    addresses = ", ".join(f"&{{{i}}}" for i in range(len(matrices)))
    code.for_each(f"{function}<{template}>({addresses});", *corners)


def _product(code: Code, a: Value, b: Value) -> Value:
    """a @ b, with vectors along whichever of its three axes makes that cheapest."""
    (m, k), n, batch = a.shape[-2:], b.shape[-1], a.shape[:-2]
    if sorted([m * k, k * n, m * n])[0] > _LARGEST_MATRIX // 4 or k * min(m, n) > _LARGEST_MATRIX:
        raise NotLowered("matrices this large")
    if k == 1:
        return code.formula("({0} * {1})", a.dtype, a, b)
    a, b = code.in_memory(a), code.in_memory(b)

    def cost(length: int, *needed_row_major: Value) -> float:
        copies = sum(math.prod(x.shape[-2:]) for x in needed_row_major if not _is_row_major(x))
        return m * n * k / min(length, 16) + copies + 1 / length

    along_n, along_m = cost(n, b), cost(m, _transposed(a))
    along_k = cost(k, a, _transposed(b)) + 2 * m * n
    if along_m < min(along_n, along_k):
        return _transposed(_product(code, _transposed(b), _transposed(a)))
    result = code.allocate((*batch, m, n), a.dtype, range(len(a.shape)))
    if along_n <= along_k:
        b = _row_major(code, b)
        strides = [*a.meta.stride()[-2:], b.meta.stride(-2)]
        _per_matrix(code, "outer_product", [m, n, k, *strides], a, b, result)
    else:
        a, b = _row_major(code, a), _row_major(code, _transposed(b))
        strides = [a.meta.stride(-2), b.meta.stride(-2)]
        _per_matrix(code, "inner_product", [m, n, k, *strides], a, b, result)
    return result


@lowers("mm bmm")
def _matmul(call: Call) -> Value:
    return _product(call.code, *call.args)


@lowers("mv")
def _matrix_vector(call: Call) -> Value:
    column = call.args[1].viewed(lambda t: t[:, None])
    return _product(call.code, call.first, column).viewed(lambda t: t[:, 0])


@lowers("addmm baddbmm")
def _affine(call: Call) -> Value:
    product = _product(call.code, *call.args[1:3])
    added = call.first if call["beta"] else 0
    return apply(call, "({0} * {1} + {2} * {3})", product, call["alpha"], added, call["beta"])


@lowers("linalg_cholesky_ex")
def _cholesky(call: Call) -> tuple[Value, Value]:
    size = call.first.shape[-1]
    if call["upper"] or size**2 > _LARGEST_MATRIX // 4:
        raise NotLowered("this Cholesky factor")
    factor = call.code.copy(call.first, range(len(call.first.shape)))
    _per_matrix(call.code, "cholesky", [size], factor)
    last = factor.viewed(lambda t: t[..., -1, -1])
    return factor, call.code.formula("is_nan({0})", torch.int32, last)


@lowers("cholesky_inverse")
def _cholesky_inverse(call: Call) -> Value:
    factor, size = _transposed(call.first) if call["upper"] else call.first, call.shape[-1]
    if size**2 > _LARGEST_MATRIX // 4:
        raise NotLowered("an inverse this large")
    factor, order = call.code.in_memory(factor), range(len(call.shape))
    work, result = (call.code.allocate(call.shape, call.dtype, order) for _ in range(2))
    settings = [size, *factor.meta.stride()[-2:]]
    _per_matrix(call.code, "cholesky_inverse", settings, factor, work, result)
    return result


@lowers("linalg_solve_triangular")
def _solve_triangular(call: Call) -> Value:
    a, b, upper = call.code.in_memory(call.first), call["B"].expanded(call.shape), call["upper"]
    if not call["left"]:
        a, b, upper = _transposed(a), _transposed(b), not upper
    x = call.code.copy(b, range(len(b.shape)))
    a = a.expanded(x.shape[:-2] + a.shape[-2:])
    settings = [*x.shape[-2:], *a.meta.stride()[-2:], upper, call["unitriangular"]]
    routine = "solve_vector" if x.shape[-1] == 1 else "solve_triangular"
    _per_matrix(call.code, routine, settings, a, x)
    return x if call["left"] else _transposed(x)
