"""A recursion that is a Python loop in stock Pyro, and a real loop in compiled code."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrouq.compiler import tracing
from pyrouq.compiler.graph import LOOPS, Loop, found_in, is_random
from pyrouq.core.handlers import Message, Messenger
from pyrouq.core.torch_internals import (
    current_interceptor,
    has_side_effects,
    op_name,
    storage_of,
    tree_flatten,
    tree_map,
    under_functorch,
)
from pyrouq.errors import InputError

Step = Callable[[Any, Any], tuple[Any, Any]]


def scan(step: Step, init: Any, xs: Any) -> tuple[Any, Any]:
    """Run a recursion along the first axis of `xs`, as ``jax.lax.scan`` does.

    It gives what this gives, and compiles in a time that does not grow with the length::

        carry, ys = init, []
        for x in xs:
            carry, y = step(carry, x)
            ys.append(y)
        return carry, torch.stack(ys)

    Parameters
    ----------
    step
        Takes the carry and one slice of `xs`, and returns the next carry and an output, which may
        be None. It may use any latent or data from around it. Sample a noise for all the steps
        beforehand, and pass it in `xs`: a step that calls `pyro.sample`, or whose carry keeps
        changing shape, is unrolled like any Python loop.
    init
        The first carry: a number or a tensor, or a tuple, list or dict of them.
    xs
        A tensor, or a tuple, list or dict of tensors of one length.

    Returns
    -------
    tuple
        The last carry, and the outputs stacked along a new first axis.

    Examples
    --------
    >>> import pyrouq as uq, torch
    >>> def smooth(level, x):
    ...     level = 0.5 * level + 0.5 * x
    ...     return level, level
    >>> uq.scan(smooth, 0.0, torch.tensor([4.0, 4.0, 8.0]))
    (tensor(5.5000), tensor([2.0000, 3.0000, 5.5000]))
    """
    columns, _ = tree_flatten(xs)
    lengths = {len(x) if isinstance(x, Tensor) and x.ndim else 0 for x in columns}
    if len(lengths) != 1 or 0 in lengths:
        found = [tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__ for x in columns[:6]]
        raise InputError(
            f"uq.scan steps along the first axis of xs, which holds {found}. Give tensors of one "
            "length, at least 1; for n steps with no input, torch.arange(n)."
        )
    init = tree_map(lambda c: c if c is None else torch.as_tensor(c), init)
    recorder, length = current_interceptor(), lengths.pop()
    if isinstance(recorder, tracing.Recorder) and length > 2 and not under_functorch():
        try:
            return _rolled(step, init, xs)
        except _Unroll:
            pass
    return _unrolled(step, init, xs)


def _checked(result: Any) -> tuple[Any, Any]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise InputError("The step of uq.scan must return a pair: the next carry, and an output.")
    return result[0], result[1]


def _unrolled(step: Step, carry: Any, xs: Any) -> tuple[Any, Any]:
    columns, nesting = tree_flatten(xs)
    outputs = []
    for x in zip(*(column.unbind() for column in columns), strict=True):
        carry, y = _checked(step(carry, nesting.unflatten(x)))
        outputs.append(y)
    return carry, tree_map(lambda *ys: None if ys[0] is None else torch.stack(ys), *outputs)


class _Unroll(Exception):
    """One recording of the step cannot stand for all the steps."""


class _CarryChanges(_Unroll):
    pass


class _NoSites(Messenger):
    def _process_message(self, msg: Message) -> None:
        raise _Unroll


def _rolled(step: Step, init: Any, xs: Any) -> tuple[Any, Any]:
    try:
        return _as_one_operation(step, init, xs)
    except _CarryChanges:  # As where it starts at 0.0, and the first step makes it a vector.
        carry, first = _unrolled(step, init, tree_map(lambda x: x[:1], xs))
        carry, rest = _as_one_operation(step, carry, tree_map(lambda x: x[1:], xs))
        return carry, tree_map(lambda a, b: a if a is None else torch.cat([a, b]), first, rest)


def _as_one_operation(step: Step, init: Any, xs: Any) -> tuple[Any, Any]:
    (carry, carry_nesting), (columns, nesting) = tree_flatten(init), tree_flatten(xs)
    n, output = len(carry), []

    def flat_step(*inputs: Tensor) -> list[Tensor]:
        with _NoSites():
            given = carry_nesting.unflatten(inputs[:n]), nesting.unflatten(inputs[n:])
            after, y = _checked(step(*given))
        new, new_nesting = tree_flatten(after)
        if new_nesting != carry_nesting or [*map(_kind, new)] != [*map(_kind, carry)]:
            raise _CarryChanges
        output.append(y)
        # The gradient goes back through the steps, and needs the carry that each was given.
        return [*new, *(leaf for leaf in tree_flatten(y)[0] if leaf is not None), *inputs[:n]]

    if not all(isinstance(c, Tensor) for c in carry):
        raise _CarryChanges
    results = _loop(flat_step, carry, columns, reverse=False)
    stacked = iter(results[n:])
    ys = tree_map(lambda leaf: leaf if leaf is None else next(stacked), output[0])
    return carry_nesting.unflatten(results[:n]), ys


def _kind(carried: Any) -> Any:
    return isinstance(carried, Tensor) and (carried.shape, carried.dtype)


class _StepRecorder(tracing.Recorder):
    """The gradient of a step is taken from its graph, which must therefore be all there is."""

    def __init__(self, forward: bool) -> None:
        super().__init__()
        self.forward = forward

    def identity(self, tensor: Tensor) -> Any:
        return id(tensor)  # A tensor and its detached view have different gradients.

    def intercept(self, op: Any, args: Any, kwargs: Any) -> Any:
        inputs = {storage_of(node.example) for node in self.inputs}
        if is_random(op) or (has_side_effects(op) and storage_of(args[0]) in inputs):
            raise _Unroll
        # Code that runs without autograd may have a gradient of its own, which only a loop keeps.
        if self.forward and not torch.is_grad_enabled() and op_name(op) != "loop":
            tensors = found_in(Tensor, args, kwargs)
            if any(self.varies(tensor) or tensor.requires_grad for tensor in tensors):
                raise _Unroll
        return super().intercept(op, args, kwargs)


def _loop(
    step: tracing.Function, carry: Sequence[Tensor], columns: Sequence[Tensor], reverse: bool
) -> list[Tensor]:
    outer = current_interceptor()
    assert isinstance(outer, tracing.Recorder)
    first = [tensor.contiguous() for tensor in (*carry, *(column[0] for column in columns))]
    recorder = _StepRecorder(forward=torch.is_grad_enabled() and not reverse)
    body = tracing.record(step, first, recorder)
    if body.frozen or any(map(outer.varies, body.read)):
        raise _Unroll
    for tensor in body.read:
        outer.note_read(tensor, "uq.scan")
    key = f"{body.key} {len(carry)} {len(columns)} {reverse}"
    if key not in LOOPS:
        LOOPS[key] = Loop(tracing.without_mutation(body.graph), len(carry), len(columns), reverse)
    return torch.ops.pyrouq.loop(key, [*carry, *columns, *body.captured])


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.loop, ctx.wanted = LOOPS[inputs[0]], [tensor.requires_grad for tensor in inputs[1]]
    ctx.save_for_backward(*output[len(output) - ctx.loop.carried :], *inputs[1][ctx.loop.carried :])


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[None, list[Tensor | None]]:
    """Another loop, from the last step to the first, which does each step again as it goes."""
    loop, n = ctx.loop, ctx.loop.carried
    if loop.reverse:
        raise NotImplementedError("A compiled uq.scan has no second derivative.")
    history, columns, shared = loop.split([tensor.detach() for tensor in ctx.saved_tensors])
    inputs = [*history, *columns, *shared]
    carried = [i for i in range(n) if history[i].is_floating_point()]
    _, sliced, summed = (
        [i for i in places if ctx.wanted[i]] for places in loop.split(range(len(inputs)))
    )
    outputs = [i for i in range(n, len(grads) - n) if grads[i].is_floating_point()]
    sizes = [len(carried), len(summed), n + len(columns), len(outputs)]

    def step_back(*tensors: Tensor) -> list[Tensor]:
        pending = iter(tensors)
        later, totals, own, seeds = ([next(pending) for _ in range(size)] for size in sizes)
        given, wanted = [tensor.detach() for tensor in (*own, *shared)], carried + summed + sliced
        with torch.enable_grad():
            leaves = [given[i].requires_grad_() for i in wanted]
            results = loop.body(*given)
            pairs = zip((results[i] for i in carried + outputs), later + seeds, strict=True)
            used = [(result, seed) for result, seed in pairs if result.requires_grad]
            found = [torch.zeros_like(leaf) for leaf in leaves]
            if used:
                ends, weights = zip(*used, strict=True)
                found = [*torch.autograd.grad(ends, leaves, weights, materialize_grads=True)]
        for i, total in enumerate(totals, len(carried)):
            found[i] = found[i] + total
        return found

    start = [grads[i] for i in carried] + [torch.zeros_like(inputs[i]) for i in summed]
    along = [*history, *columns, *(grads[i] for i in outputs)]
    found = dict(zip(carried + summed + sliced, _loop(step_back, start, along, True), strict=True))
    return None, [found.get(i) for i in range(len(inputs))]


_LIBRARY = torch.library.Library("pyrouq", "FRAGMENT")
_LIBRARY.define("loop(str key, Tensor[] inputs) -> Tensor[]")
_LIBRARY.impl("loop", lambda key, inputs: LOOPS[key](inputs), "CompositeExplicitAutograd")
torch.library.register_autograd("pyrouq::loop", _backward, setup_context=_save, lib=_LIBRARY)
