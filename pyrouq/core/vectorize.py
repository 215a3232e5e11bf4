"""Apply a function of one draw to many draws."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from pyrouq.core.isolation import validation
from pyrouq.core.torch_internals import Observer, map_tensors, tensors_in, tree_map

_FLOATS_AT_ONCE = 2**22


def map_draws(fn: Callable[[Any], Any], draws: Any, at_once: int | None = None) -> Any:
    """Stack ``fn(draw)`` over the first axis of the tensors in `draws`.

    It uses `vmap` on `at_once` draws at a time (by default as many as fit in cache-sized memory),
    and a loop where `fn` cannot be vectorised: recurrent layers, Python branches on a value.
    """
    n = len(tensors_in(draws)[0])
    if at_once is None and n > 1:
        first = map_tensors(lambda t: t[0], draws)
        at_once = draws_at_once(largest_tensor(lambda: fn(first), first))
    with validation(False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")  # Torch loops for us.
        try:
            return torch.vmap(fn, randomness="different", chunk_size=at_once)(draws)
        except (RuntimeError, ValueError, TypeError, IndexError):
            pass  # A fault that has nothing to do with vmap is raised again by the loop.
        results = [fn(map_tensors(lambda t, i=i: t[i], draws)) for i in range(n)]  # type: ignore[misc]
    return tree_map(lambda *leaves: torch.stack(leaves), *results)


def draws_at_once(floats_per_draw: float) -> int:
    return max(1, int(_FLOATS_AT_ONCE // max(floats_per_draw, 1)))


def largest_tensor(fn: Callable[[], Any], draw: Any = None) -> int:
    """The most elements in any tensor that `fn` makes. Uses up no random numbers.

    Given the `draw` that `fn` reads, only what differs between draws counts. The rest, such as
    the activations of a frozen body, is worked out once for all of them.
    """
    sizes, varying = [1], {id(tensor): tensor for tensor in tensors_in(draw)}

    def record(op: Any, args: Any, kwargs: Any, result: Any) -> None:
        random = torch.Tag.nondeterministic_seeded in op.tags
        if draw is None or random or any(id(t) in varying for t in tensors_in((args, kwargs))):
            sizes.extend(tensor.numel() for tensor in tensors_in(result))
            varying.update((id(t), t) for t in tensors_in(result) if draw is not None)

    with torch.random.fork_rng(devices=[]), validation(False), Observer(record):
        fn()
    return max(sizes)
