"""`GP` and `StackedGP`: their settings, and how these are sized for the data.

The Pyro programs that they give are `ExactGP.program` in ``exact``, and `SparseGP.program` in
``stacked``.
"""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from pyro import poutine
from torch import Tensor, nn

from pyrouq import heads
from pyrouq.beliefs import Belief, checked_beliefs
from pyrouq.core.isolation import isolated
from pyrouq.core.settings import require_counts, require_one_of
from pyrouq.data.copies import with_copies_counted_once
from pyrouq.data.target import holds_labels
from pyrouq.errors import InputError, UnsupportedError
from pyrouq.gp import defaults, kernels, means
from pyrouq.gp.bound import BoundGP
from pyrouq.gp.exact import ExactGP
from pyrouq.gp.hyperparameters import Space, column_sds
from pyrouq.gp.inducing import InducingPoints
from pyrouq.gp.kernels import AnyKernel
from pyrouq.gp.layer import Layer
from pyrouq.gp.likelihood import is_conjugate
from pyrouq.gp.modules import UserModule, state_of
from pyrouq.gp.stacked import SparseGP
from pyrouq.heads import Head
from pyrouq.heads.default import check_head
from pyrouq.protocols import Model
from pyrouq.supervised import Supervised

MOST_EXACT_ROWS = 8_000
"""A gradient holds about 16 matrices of rows × rows in float64, which is 8 GB at this size."""

MOST_VALUES = 4_096
"""Inducing points, or grid points, in one layer."""

_WIDEST_DEFAULT = 30
_POINTS_PER_INPUT, _MOST_HIDDEN_POINTS, _MOST_LAST_POINTS = 32, 100, 200
_HIDDEN_VARIANCE = 0.3


@dataclass(frozen=True, eq=False)
class GP(Model, stored_as="gp.GP"):
    """A Gaussian process.

    Without `inducing` it is exact: the function is integrated out, and a method infers only the
    hyperparameters (Rasmussen and Williams 2006, Gaussian Processes for Machine Learning). With
    it, the function is carried by its whitened values at a few points, so that it trains on
    minibatches and takes any head (Hensman et al. 2015, MCMC for Variationally Sparse Gaussian
    Processes).

    Parameters
    ----------
    kernel
        One of `uq.kernels`, or sums and products of them. The default is a squared exponential
        with a lengthscale for each input. All of a head's outputs share it.
    mean
        One of `uq.means`, or a module. The default is zero under the Gaussian head, whose target
        is centred, and an unknown constant under the others.
    head
        One of `uq.heads`. With none: `Gaussian` for numbers, `Categorical` for labels.
    inducing
        A number of points, which start at k-means centres and are then optimised; or rows like
        those of x, which stay where they are.
    objective
        For an exact GP. "marginal_likelihood" and "loo" (the leave-one-out log predictive density)
        leave out the priors, and are maximised with ``method="map"``.
    standardize
        Whether inputs and targets are standardised. Lengths are in the units of x either way.
    beliefs
        A list of `uq.priors.Belief`: what the mean is at some rows.

    Examples
    --------
    >>> import pyrouq as uq, torch
    >>> x = torch.linspace(0, 5, 20)
    >>> list(uq.GP(uq.kernels.Matern52(variance=1.0)).bind(x, x.sin()).sites)
    ['noise_sd', 'kernel.lengthscale']
    """

    kernel: Any = None
    _: KW_ONLY
    mean: Any = None
    head: Head | None = None
    inducing: Any = None
    objective: str = "posterior"
    standardize: bool = True
    beliefs: Sequence[Belief] | None = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "kernel", checked_kernel(self.kernel))
        check_common(self)
        check_inducing(self.inducing)
        require_one_of(self, "objective", ("posterior", "marginal_likelihood", "loo"))
        if self.objective != "posterior" and self.inducing is not None:
            raise InputError(f"objective={self.objective!r} is for an exact GP: drop inducing=.")

    def bind(self, x: Any, y: Any, **per_row: Any) -> BoundGP:
        """A new bound model for these data."""
        fields = common_fields(self, x, y, per_row)
        space = _input_space(fields)
        if self.inducing is None:
            return bind_exact(fields, space, self.objective)
        support = _inducing_points(fields, self.inducing)
        return bind_sparse(fields, [Layer("", space, support, fields["head"].n_outputs)])


@dataclass(frozen=True, eq=False)
class StackedGP(Model, stored_as="gp.StackedGP"):
    """A deep Gaussian process: hidden layers bend the inputs, and the last maps them to y.

    Each hidden layer is a fixed linear map of its inputs plus a sparse GP, so the stack starts out
    as a single GP and bends only as far as the data ask. See Salimbeni and Deisenroth (2017),
    Doubly Stochastic Variational Inference for Deep Gaussian Processes.

    Parameters
    ----------
    layers
        How many GPs, the last included. One is a sparse `GP`, with that model's defaults.
    width
        The outputs of each hidden layer: one number, or one for each. The default is the number of
        inputs, up to 30. A narrower layer starts from the principal components of its inputs.
    inducing
        The number of inducing points in each layer, or rows like those of x. The default is 32 for
        each input, up to 100 in a hidden layer and 200 in the last.
    kernel
        One kernel for all layers, or one for each. Each layer has its own hyperparameters, which
        its outputs share but for an ``amplitude`` each. Inputs keep the names and units of x
        until a layer changes their number: from there on they are of order 1. The default is a
        squared exponential, but a Matérn 5/2 in a last layer that has one input. Its last layer has
        a prior that keeps the variance away from zero, so that a faint signal is not lost.
    mean
        A function of the inputs that is added to the last layer. See `GP`.
    head
        One of `uq.heads`. With none: `Categorical` for labels, and for numbers `Gaussian`, whose sd
        a small GP then varies with x as far as the data ask. A head that is named is left as it is.
    standardize, beliefs
        As for `GP`.

    Examples
    --------
    >>> import pyrouq as uq, torch
    >>> x = torch.linspace(-1, 1, 50)
    >>> uq.StackedGP(layers=3, width=2, inducing=8).bind(x, x.sign()).sites["1.inducing"].shape
    (2, 8)
    """

    layers: int = 2
    _: KW_ONLY
    width: int | Sequence[int] | None = None
    inducing: Any = None
    kernel: Any = None
    mean: Any = None
    head: Head | None = None
    standardize: bool = True
    beliefs: Sequence[Belief] | None = ()

    def __post_init__(self) -> None:
        require_counts(self, "layers")
        if self.layers is None:
            raise InputError("StackedGP(layers=None): give a whole number of at least 1.")
        check_common(self)
        check_inducing(self.inducing)
        kernels = self._one_each("kernel", self.layers)
        object.__setattr__(
            self, "kernel", tuple(k if k is None else checked_kernel(k) for k in kernels)
        )
        if self.width is not None:
            widths = self._one_each("width", self.layers - 1)
            if not all(isinstance(w, Integral) and int(w) > 0 and w is not True for w in widths):
                raise InputError(f"width={self.width!r}: give whole numbers above 0.")
            object.__setattr__(self, "width", tuple(map(int, widths)))

    def _one_each(self, name: str, n: int) -> list[Any]:
        value = getattr(self, name)
        if not isinstance(value, list | tuple):
            return [value] * n
        if len(value) != n:
            raise InputError(
                f"{name} has {len(value)} entries, and layers={self.layers} needs {n}. Give that "
                "many, or one value for all."
            )
        return list(value)

    def bind(self, x: Any, y: Any, **per_row: Any) -> SparseGP:
        """A new bound model for these data."""
        fields = common_fields(self, x, y, per_row)
        space, h = _input_space(fields), fields["batch"].x
        support, last = (
            self._points(fields, _MOST_HIDDEN_POINTS),
            self._points(fields, _MOST_LAST_POINTS),
        )
        widths: Any = self.width or [min(h.shape[1], _WIDEST_DEFAULT)] * (self.layers - 1)
        stack = []
        for i, width in enumerate(widths):
            skip = _skip(h, width)
            # Several outputs have an amplitude each. Those that stay linear would drag a shared
            # variance to zero, before the others had learnt to bend.
            hidden = replace(space, variance=_HIDDEN_VARIANCE, fixed_variance=width > 1)
            stack.append(Layer(f"{i}.", hidden, support, width, skip))
            # Hidden values move as they are learnt, so the points among them must be free to.
            support, last = (
                InducingPoints(s.locations @ skip, learnt=True) for s in (support, last)
            )
            h = h @ skip
            if width != len(space.names):
                space = replace(Space.plain(width), spread=column_sds(h))
        head = fields["head"]
        top = Layer(f"{len(stack)}.", space, last, head.n_outputs)
        if not stack:
            return bind_sparse(fields, [top])
        kernel = defaults.last_kernel(space, head, self.standardize and self.mean is None)
        noise = None
        if self.head is None and is_conjugate(head):
            x = fields["batch"].x
            noise = defaults.noise_layer(_input_space(fields), x, head.n_outputs, last.size)
        return bind_sparse(fields, [*stack, replace(top, default_kernel=kernel)], noise)

    def _points(self, fields: dict[str, Any], most: int) -> InducingPoints:
        default = min(most, _POINTS_PER_INPUT * fields["n_features"])
        return _inducing_points(fields, default if self.inducing is None else self.inducing)


def _skip(h: Tensor, width: int) -> Tensor:
    """The identity, padded with zeros to widen; the leading principal directions to narrow."""
    if width >= h.shape[1]:
        return torch.eye(h.shape[1], width, dtype=h.dtype)
    centred = h - h.mean(0)
    return torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(-1)[:, :width].contiguous()


# Checks of the settings, which `DeepKernel` shares.


def check_common(model: Any) -> None:
    """Check `mean`, `head`, `standardize` and `beliefs`."""
    check_head(model.head)
    object.__setattr__(model, "beliefs", checked_beliefs(model.beliefs))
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


# From the settings and the data to a bound model.


def common_fields(
    model: Any, x: Any, y: Any, per_row: dict[str, Any], **how: Any
) -> dict[str, Any]:
    """The fields of a `BoundGP` that has no net."""
    if y is None:
        raise InputError("y is missing: a GP needs a target to scale itself.")
    head = model.head or (heads.Categorical() if holds_labels(y) else heads.Gaussian())
    fields = Supervised.fields_for(
        model, head, x, y, per_row, dtype=torch.float64, standardize=model.standardize, **how
    )
    fields["batch"] = with_copies_counted_once(fields["batch"], fields["target"])
    modules = {"mean": state_of(model.mean)} if isinstance(model.mean, nn.Module) else {}
    return fields | {"modules": modules, "n_features": len(fields["encoder"].names)}


def _input_space(fields: dict[str, Any]) -> Space:
    """The encoded columns, with the units that the user gave them in."""
    encoder, x = fields["encoder"], fields["batch"].x
    unit = torch.tensor(encoder.scale, dtype=torch.float64).expand(x.shape[1]).clone()
    return Space(encoder.names, unit, unit * column_sds(x))


def _inducing_points(fields: dict[str, Any], inducing: Any) -> InducingPoints:
    """From a count, or from rows in the user's form, which stay where they are.

    A belief gets a point of its own, or the function could not be pinned down there.
    """
    encoder = fields["encoder"]
    if np.ndim(inducing) == 0:
        points = InducingPoints.among(fields["batch"].x, int(inducing))
    else:
        points = InducingPoints(encoder(inducing, torch.float64, "inducing"), learnt=False)
    locations = points.locations
    for belief in fields["source"].beliefs:
        for row in encoder(belief.x, torch.float64, "A belief's x").split(1):
            if not (locations == row).all(1).any():
                locations = torch.cat([locations, row])
    return replace(points, locations=locations)


def bind_exact(fields: dict[str, Any], space: Space, objective: str = "posterior") -> ExactGP:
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


def bind_sparse(fields: dict[str, Any], stack: list[Layer], noise: Layer | None = None) -> SparseGP:
    if fields["noisy_inputs"]:
        raise UnsupportedError(
            "x_sd= in a fit needs a sampler to average over the true inputs, and a sparse GP is "
            "fitted by a bound that takes them as fixed. Use an exact uq.GP(), or uq.BNN()."
        )
    bound = SparseGP(**fields, stack=tuple(stack), noise=noise)
    return _checked(replace(bound, batch=bound.for_training(bound.batch)))


def _checked(bound: Any) -> Any:
    """Run it once, so that a setting that does not suit the data is refused before any fit."""
    if "mean" in bound.modules:
        _check_mean_module(bound)
    # These two first, as Pyro would add a table of shapes to an error raised inside its trace.
    _ = bound.sample_kernels, bound.sample_mean
    bound = bound.with_beliefs()
    _ = bound.sites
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
