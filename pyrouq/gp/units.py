"""A GP's hyperparameters in one set of units: those of the user's inputs and target."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrouq.gp import kernels, means
from pyrouq.gp.bound import BoundGP
from pyrouq.gp.exact import ExactGP
from pyrouq.gp.hyperparameters import Space
from pyrouq.gp.stacked import SparseGP
from pyrouq.protocols import Draw

Labelled = tuple[str, Tensor, str, Sequence[Any]]
"""A name, its ``(draw, entry)`` values, and the name and labels of the second axis."""


def in_users_units(
    bound: BoundGP, draws: Draw, origin: Tensor, units: Tensor
) -> Iterator[Labelled]:
    """The sites of each kernel and of the mean. What was fixed has no site, and is left out.

    The function f stands for `origin` + `units` × f, for each target.
    """
    # Several targets share a kernel, whose variance then stays a share of each one's own.
    loc, scale = (float(origin[0]), float(units[0])) if len(units) == 1 else (0.0, 1.0)
    if isinstance(bound, ExactGP):
        yield from _of_kernel(bound.source.kernel, "kernel", bound.space, draws, scale**2)
    elif isinstance(bound, SparseGP):
        for layer, kernel in bound.kernels:
            unit = scale**2 if layer is bound.stack[-1] else 1.0
            yield from _of_kernel(kernel, f"{layer.prefix}kernel", layer.space, draws, unit)
    yield from _of_mean(bound, draws, loc, scale)


def _of_kernel(
    kernel: Any, name: str, space: Space, draws: Draw, unit: float
) -> Iterator[Labelled]:
    if isinstance(kernel, kernels.Combination):
        # A product has the target's units once, in its first factor whose variance is unknown.
        for i, part in enumerate(kernel.parts):
            own = list(_of_kernel(part, f"{name}.{i}", space, draws, unit))
            yield from own
            if isinstance(kernel, kernels.Product) and any(
                k.endswith(".variance") for k, *_ in own
            ):
                unit = 1.0
        return
    if kernel.columns is not None:
        space = space.take(space.positions(kernel.columns, name))
    for key in ("variance", *kernel.priors(space)):
        if (site := f"{name}.{key}") in draws:
            values = draws[site].reshape(len(draws[site]), -1) * (unit if key == "variance" else 1)
            per_input = values.shape[1] == len(space.names)
            axis = "input" if kernel.columns is None and name[0] == "k" else f"{name}_input"
            labels = space.names if per_input else range(values.shape[1])
            yield site, values, axis if per_input else f"{site}_dim", labels


def _of_mean(bound: BoundGP, draws: Draw, loc: float, scale: float) -> Iterator[Labelled]:
    sites = {k: draws[k].reshape(len(draws[k]), -1) for k in bound.sites if k.startswith("mean.")}
    encoder, mean = bound.encoder, bound.source.mean
    plain = bound.head.n_outputs == 1 and "net" not in bound.modules
    if (
        plain
        and isinstance(mean, means.Linear)
        and sites.keys() == {"mean.weight", "mean.intercept"}
    ):
        slopes = scale * sites["mean.weight"] / torch.tensor(encoder.scale)
        level = loc + scale * sites["mean.intercept"] - slopes @ torch.tensor(encoder.loc)[:, None]
        yield "mean.intercept", level, "", ()
        yield "mean.weight", slopes, "input", encoder.names
    elif plain and sites.keys() == {"mean.value"}:
        yield "mean.value", loc + scale * sites["mean.value"], "", ()
    else:
        for name, values in sites.items():
            yield f"{name} (standardised)", values, f"{name}_dim", range(values.shape[1])
