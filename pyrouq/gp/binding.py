"""How the settings of every kind of GP meet their data."""

from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from pyro import poutine
from torch import Tensor, nn

from pyrouq import heads
from pyrouq.data.target import holds_labels
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.gp import kernels, means
from pyrouq.gp.bound import BoundGP
from pyrouq.gp.exact import ExactGP
from pyrouq.gp.hyperparameters import Space
from pyrouq.gp.kernels.kernel import AnyKernel
from pyrouq.gp.layer import Layer
from pyrouq.gp.likelihood import is_conjugate
from pyrouq.gp.modules import UserModule, state_of
from pyrouq.gp.sparse import SparseGP
from pyrouq.gp.support import InducingPoints
from pyrouq.heads.choice import check_head
from pyrouq.packaged import Packaged
from pyrouq.runtime.isolation import isolated
from pyrouq.runtime.settings import require_one_of

MOST_EXACT_ROWS = 8_000
"""A gradient holds about 16 matrices of rows × rows in float64, which is 8 GB at this size."""

MOST_VALUES = 4_096
"""Inducing points, or grid points, in one layer."""


def check_common(model: Any) -> None:
    """Check `mean`, `head` and `standardize`."""
    check_head(model.head)
    require_one_of(model, "standardize", (True, False))
    if model.mean is not None and not isinstance(model.mean, means.Mean | nn.Module):
        raise InputError(
            f"mean={model.mean!r}: give one of uq.means, such as uq.means.Linear(), or an instance "
            "of torch.nn.Module."
        )


def checked_kernel(kernel: Any) -> AnyKernel:
    """The kernel, or the default one for None."""
    if kernel is not None and not isinstance(kernel, AnyKernel):
        raise InputError(
            f"kernel={kernel!r}: give one of uq.kernels, such as uq.kernels.Matern52()."
        )
    return kernel or kernels.SquaredExponential()


def check_inducing(inducing: Any, rows_allowed: bool = True) -> None:
    """`inducing` is None, a count, or (where allowed) rows."""
    if inducing is None or (rows_allowed and np.ndim(inducing) > 0):
        size = 1 if inducing is None else len(inducing)
    elif isinstance(inducing, Integral) and not isinstance(inducing, bool):
        size = int(inducing)
    else:
        size = 0
    if not 0 < size <= MOST_VALUES:
        shown = f"{size:,} rows" if np.ndim(inducing) else repr(inducing)
        raise InputError(
            f"inducing is {shown}: give a number of points from 1 to {MOST_VALUES:,}, such as 100"
            + ", or that many rows like those of x" * rows_allowed
            + "."
        )


def common_fields(
    model: Any, x: Any, y: Any, per_row: dict[str, Any], **how: Any
) -> dict[str, Any]:
    """The fields of a `BoundGP` that has no net."""
    if y is None:
        raise InputError("y is missing: a GP needs a target to scale itself.")
    head = model.head or (heads.Categorical() if holds_labels(y) else heads.Gaussian())
    fields = Packaged.fields_for(
        model, head, x, y, per_row, dtype=torch.float64, standardize=model.standardize, **how
    )
    modules = {"mean": state_of(model.mean)} if isinstance(model.mean, nn.Module) else {}
    return fields | {"modules": modules, "n_features": len(fields["encoder"].names)}


def input_space(fields: dict[str, Any]) -> Space:
    """The encoded columns, with the units that the user gave them in."""
    encoder, x = fields["encoder"], fields["batch"].x
    unit = torch.tensor(encoder.scale, dtype=torch.float64).expand(x.shape[1]).clone()
    return Space(encoder.names, unit, unit * spread_of(x))


def spread_of(x: Tensor) -> Tensor:
    """Each column's sd, or 1 where it is constant."""
    sd = x.std(0, correction=0)
    return sd.where(sd > 1e-12 * x.abs().amax(0), 1.0)


def inducing_points(fields: dict[str, Any], inducing: Any) -> InducingPoints:
    """From a count, or from rows in the user's form, which stay where they are."""
    if np.ndim(inducing) == 0:
        return InducingPoints.among(fields["batch"].x, int(inducing))
    return InducingPoints(fields["encoder"](inducing, torch.float64, "inducing"), learnt=False)


def exact(fields: dict[str, Any], space: Space, objective: str = "posterior") -> ExactGP:
    head, rows = fields["head"], fields["batch"].n_rows
    if not is_conjugate(head):
        raise UnsupportedError(
            f"An exact GP needs additive Gaussian noise, and the head is {type(head).__name__}. "
            "Pass inducing=100 for a sparse GP, which takes any head."
        )
    if rows**2 * head.n_outputs > MOST_EXACT_ROWS**2:
        gigabytes = 16 * 8 * rows**2 * head.n_outputs / 1e9
        raise UnsupportedError(
            f"An exact GP on {rows:,} rows needs about {gigabytes:,.0f} GB, and time that grows as "
            "rows³. Pass inducing=100, or more, for a sparse GP that trains on minibatches."
        )
    return _checked(ExactGP(**fields, space=space, objective=objective))


def sparse(fields: dict[str, Any], stack: list[Layer]) -> SparseGP:
    bound = SparseGP(**fields, stack=tuple(stack))
    return _checked(replace(bound, batch=bound.for_training(bound.batch)))


def _checked(bound: Any) -> Any:
    """Run it once, so that a setting that does not suit the data is refused before any fit."""
    if "mean" in bound.modules:
        _check_mean_module(bound)
    # These two first, as Pyro would add a table of shapes to an error raised inside its trace.
    _ = bound.sample_kernels, bound.sample_mean, bound.sites
    return bound


def _check_mean_module(bound: BoundGP) -> None:
    x = torch.zeros(2, bound.n_features, dtype=torch.float64)
    width = probe(UserModule("mean", bound.source.mean, bound.modules["mean"]), x).shape[1]
    if width != bound.head.n_outputs:
        raise InputError(
            f"mean returns {width} values for each row, and the {type(bound.head).__name__} head "
            f"needs {bound.head.n_outputs}."
        )


def probe(module: UserModule, x: Any) -> Tensor:
    """A user's module at its starting weights."""
    try:
        with isolated(0, torch.float64), torch.no_grad(), poutine.block():
            return module.sample()(x)
    except (RuntimeError, TypeError, IndexError) as error:
        shape = f" of shape (row, {', '.join(map(str, x.shape[1:]))})" if torch.is_tensor(x) else ""
        raise InputError(f"{module.name} cannot take the inputs{shape}: {error}") from error
