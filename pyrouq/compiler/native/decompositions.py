"""Operations that torch has no decomposition for, written in terms of those that have a rule."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
"""Each returns NotImplemented where the operation is to stay as it is."""


def _decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(rule: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(ops, rule))
        return rule

    return register


@_decomposes(aten.index_put.default, aten._index_put_impl.default)
def _put(x: Tensor, indices: list[Any], values: Tensor, add: bool = False, *_: Any) -> Any:
    """``x[mask] = number`` has a fixed shape, whatever the mask holds."""
    *leading, mask = indices
    if mask is None or mask.dtype != torch.bool:
        return NotImplemented
    if values.numel() > 1 or any(index is not None for index in leading):
        return NotImplemented
    mask = mask[(..., *[None] * (x.ndim - len(leading) - mask.ndim))]
    return torch.where(mask, x + values.reshape(()) if add else values.reshape(()), x)


@_decomposes(aten.repeat.default)
def _repeat(x: Tensor, repeats: list[int]) -> Tensor:
    shape = (1,) * (len(repeats) - x.ndim) + x.shape
    pairs = list(zip(repeats, shape, strict=True))
    spread = x.reshape([size for _, n in pairs for size in (1, n)])
    return spread.expand([size for pair in pairs for size in pair]).reshape(
        [*map(math.prod, pairs)]
    )


@_decomposes(aten.argmax.default)
def _argmax(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if dim is None:
        return x.flatten().max(0).indices.reshape([1] * x.ndim * keepdim)
    return x.max(dim, keepdim).indices


@_decomposes(aten.argmin.default)
def _argmin(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return _argmax(-x, dim, keepdim)


@_decomposes(aten.searchsorted.Tensor)
def _searchsorted(
    edges: Tensor, x: Tensor, *, right: bool = False, side: str | None = None, **more: Any
) -> Any:
    if any(option is not None and option is not False for option in more.values()):
        return NotImplemented
    edges, x = edges if edges.ndim == 1 else edges[..., None, :], x[..., None]
    return (~(edges > x if right or side == "right" else edges >= x)).sum(-1)


@_decomposes(aten.bucketize.Tensor)
def _bucketize(x: Tensor, edges: Tensor, **options: Any) -> Any:
    return _searchsorted(edges, x, **options)


@_decomposes(aten.cholesky_solve.default)
def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    half = torch.linalg.solve_triangular(lower, b, upper=False)
    return torch.linalg.solve_triangular(lower.mT, half, upper=True)


@_decomposes(aten.triangular_solve.default)
def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unit: bool = False
) -> tuple[Tensor, Tensor]:
    x = torch.linalg.solve_triangular(
        a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unit
    )
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])
