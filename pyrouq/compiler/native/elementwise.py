"""Rules for operations on single elements. They only build formulas, and so fuse."""

import math
import re
from functools import partial

import torch

from pyrouq.compiler.native.codegen import (
    RULES,
    Call,
    NotLowered,
    Value,
    cast,
    constant,
    lowers,
    positions,
)

_LIBRARY = """abs exp log log1p expm1 sqrt tanh sin cos tan asin acos atan sinh cosh asinh acosh
atanh erf erfc lgamma log2 log10 exp2 floor ceil trunc"""

# Operands are cast to the result's dtype first.
_ARITHMETIC = {name: name + "_({0})" for name in _LIBRARY.split()} | {
    "bitwise_and": "({0} & {1})",
    "bitwise_or": "({0} | {1})",
    "bitwise_xor": "({0} ^ {1})",
    "atan2": "atan2_({0}, {1})",
    "digamma": "decltype(+{0})(digamma({0}))",
    "special_erfcx": "decltype(+{0})(erfcx({0}))",
    "logical_and": "({0} & {1})",
    "logical_not": "int(!{0})",
    "logical_or": "({0} | {1})",
    "logical_xor": "({0} ^ {1})",
    "maximum": "maximum({0}, {1})",
    "minimum": "minimum({0}, {1})",
    "mul": "({0} * {1})",
    "neg": "(-{0})",
    "reciprocal": "(1 / {0})",
    "rsqrt": "(1 / sqrt_({0}))",
    "sgn": "sign({0})",
    "sigmoid": "(1 / (1 + exp_(-{0})))",
    "sign": "sign({0})",
    "tanh_backward": "({0} * (1 - square({1})))",
    "xlogy": "xtimes({0}, log_({1}), {1})",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_POWERS = {
    0: "decltype(+{0})(1)",
    1: "{0}",
    2: "square({0})",
    3: "cube({0})",
    0.5: "sqrt_({0})",
    -0.5: "(1 / sqrt_({0}))",
    -1: "(1 / {0})",
    -2: "(1 / square({0}))",
}
_WIDE = 8  # From this many elements, vectors beat the C library.


def apply(call: Call, formula: str, *operands: Value | float) -> Value:
    """A formula over operands of the result's dtype."""
    if call.dtype == torch.float64 and math.prod(call.shape) >= _WIDE:
        formula = re.sub(r"\b(exp|log|log1p)_\(", r"\1_wide(", formula)
    return call.code.formula(formula, call.dtype, *(cast(o, call.dtype) for o in operands))


def _arithmetic(formula: str, call: Call) -> Value:
    return apply(call, formula, *call.args)


def _compare(sign: str, call: Call) -> Value:
    stand_ins = [  # A tensor with no axes has less say in the common type.
        torch.empty([1] * bool(a.shape), dtype=a.dtype) if isinstance(a, Value) else a
        for a in call.args
    ]
    operands = (cast(a, torch.result_type(*stand_ins)) for a in call.args)
    return call.code.formula(f"int({{0}} {sign} {{1}})", torch.bool, *operands)


RULES.update({name: partial(_arithmetic, formula) for name, formula in _ARITHMETIC.items()})
RULES.update({name: partial(_compare, sign) for name, sign in _COMPARISONS.items()})


def _sum(sign: str, call: Call) -> Value:
    if call.dtype == torch.bool:
        return apply(call, "({0} | {1})", *call.args[:2])
    second = (
        call.args[1]
        if call["alpha"] == 1
        else apply(call, "({0} * {1})", call.args[1], call["alpha"])
    )
    return apply(call, f"({{0}} {sign} {{1}})", call.args[0], second)


RULES.update(add=partial(_sum, "+"), sub=partial(_sum, "-"))


def _quotient(call: Call, formula: str) -> Value:
    top, bottom = call.args[0], call.code.materialize(cast(call.args[1], call.dtype))
    if not call.dtype.is_floating_point:
        call.code.check("check_divisor(scratch, {0});", bottom)
    return apply(call, formula, top, bottom)


@lowers("div")
def _divide(call: Call) -> Value:
    formulas = {None: "({0} / {1})", "floor": "floor_divide({0}, {1})"}
    return _quotient(call, formulas.get(call["rounding_mode"], "trunc_divide({0}, {1})"))


@lowers("floor_divide remainder fmod")
def _divide_whole(call: Call) -> Value:
    name = call.op.overloadpacket.__name__
    return _quotient(call, {"floor_divide": name}.get(name, name + "_") + "({0}, {1})")


@lowers("round")
def _round(call: Call) -> Value:
    if call["decimals"]:
        raise NotLowered("rounding to decimals")
    return apply(call, "rint_({0})", call.first)


@lowers("pow")
def _power(call: Call) -> Value:
    base, exponent = call.args
    if not call.dtype.is_floating_point:
        return apply(call, "whole_power({0}, {1})", base, exponent)
    if not isinstance(exponent, Value) and exponent in _POWERS:
        return apply(call, _POWERS[exponent], base)
    return apply(call, "pow_({0}, {1})", base, exponent)


@lowers("bitwise_not")
def _not(call: Call) -> Value:
    return apply(call, "int(!{0})" if call.dtype == torch.bool else "(~{0})", call.first)


@lowers("isnan")
def _is_nan(call: Call) -> Value:
    return call.code.formula("is_nan({0})", torch.bool, call.first)


@lowers("isinf")
def _is_infinite(call: Call) -> Value:
    return call.code.formula("int(abs_({0}) == INF)", torch.bool, call.first)


@lowers("where")
def _where(call: Call) -> Value:
    condition, *choices = call.args
    operands = (cast(choice, call.dtype) for choice in choices)
    return call.code.formula("select({0}, {1}, {2})", call.dtype, condition, *operands)


@lowers("clamp")
def _clamp(call: Call) -> Value:
    value = call.first
    for bound, function in ((call["min"], "maximum"), (call["max"], "minimum")):
        if isinstance(bound, int | float) and bound == bound:  # Then no NaN need be passed on.
            function = "at_least" if function == "maximum" else "at_most"
        value = value if bound is None else apply(call, function + "({0}, {1})", value, bound)
    return value


@lowers("relu")
def _relu(call: Call) -> Value:
    return apply(call, "at_least({0}, {1})", call.first, 0)


@lowers("leaky_relu")
def _leaky_relu(call: Call) -> Value:
    x = call.code.materialize(call.first)
    return apply(call, "select({0} > 0, {0}, {0} * {1})", x, call["negative_slope"])


@lowers("softplus")
def _softplus(call: Call) -> Value:
    x = call.code.materialize(call.first)
    smooth = "(at_least({0} * {1}, {3}) + log1p_(exp_(-abs_({0} * {1})))) / {1}"
    formula = f"select({{0}} * {{1}} > {{2}}, {{0}}, {smooth})"
    return apply(call, formula, x, call["beta"], call["threshold"], 0)


@lowers("softplus_backward")
def _softplus_backward(call: Call) -> Value:
    formula = "select({1} * {2} > {3}, {0}, {0} / (1 + exp_(-{1} * {2})))"
    return apply(call, formula, *call.args)


@lowers("_to_copy convert_element_type clone alias detach lift_fresh_copy")
def _same(call: Call) -> Value:
    return cast(call.first, call.dtype)


@lowers("copy")
def _copy(call: Call) -> Value:
    return cast(call.args[1], call.dtype).expanded(call.shape)


@lowers("full full_like new_full scalar_tensor fill")
def _filled(call: Call) -> Value:
    number = next(call[name] for name in ("fill_value", "s", "value") if call[name] is not None)
    return cast(number, call.dtype).expanded(call.shape)


@lowers("zeros zeros_like new_zeros empty empty_like new_empty empty_strided empty_permuted")
@lowers("new_empty_strided")
def _zeros(call: Call) -> Value:
    return constant(0, call.dtype, call.shape)


@lowers("ones ones_like new_ones")
def _ones(call: Call) -> Value:
    return constant(1, call.dtype, call.shape)


@lowers("eye")
def _identity(call: Call) -> Value:
    rows, columns = (positions(call.shape, axis) for axis in (0, 1))
    return cast(call.code.formula("int({0} == {1})", torch.bool, rows, columns), call.dtype)


@lowers("arange")
def _arange(call: Call) -> Value:
    wide = torch.float64 if call.dtype.is_floating_point else torch.int64  # As torch works it out.
    terms = (
        cast(t, wide) for t in (call["start"] or 0, call["step"] or 1, positions(call.shape, 0))
    )
    return cast(call.code.formula("({0} + {1} * {2})", wide, *terms), call.dtype)
