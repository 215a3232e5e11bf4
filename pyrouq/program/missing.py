"""Missing values: the latent cells that ``obs_mask=`` makes, and NaN in a model's data."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import biject_to
from torch.overrides import TorchFunctionMode

from pyrouq.core import handlers
from pyrouq.core.handlers import Message
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.torch_internals import Observer, map_tensors, tensors_in
from pyrouq.data.batch import Batch
from pyrouq.data.frames import show
from pyrouq.data.rows import row_index
from pyrouq.data.tensors import parts_of
from pyrouq.errors import InputError
from pyrouq.program.drawing import drawn
from pyrouq.program.reformulated import Reformulated
from pyrouq.program.statements import GIVEN
from pyrouq.protocols import BoundModel, Draw
from pyrouq.protocols.sites import central_value

# Operations whose gradient for one argument holds the value of another.
_MIXING = {"add", "sub", "rsub", "mul", "div", "rdiv", "truediv", "rtruediv", "pow", "rpow"}
_MIXING |= {"matmul", "rmatmul", "mm", "mv", "addmm", "addcmul", "linear", "einsum", "lerp"}
_MIXING |= {"xlogy", "xlog1py", "logaddexp", "hypot", "binary_cross_entropy_with_logits"}


def imputed_sites(model: BoundModel) -> list[str]:
    """The latent sites that ``obs_mask=`` made."""
    return [name for name in model.sites if GIVEN in model.example_trace.nodes[name]["infer"]]


def with_missing(model: BoundModel, imputed: Sequence[str]) -> BoundModel:
    """The model in a form that gradients can fit. These sites of its are not left to a guide."""
    with poutine.block(), isolated(0, model.dtype), validation(False):
        unread = _unread(model, imputed) if imputed else ()
        guarded = _nan_reaches_gradient(model)
    if not (imputed or guarded):
        return model
    return Incomplete.around(model, unread, imputed=tuple(imputed), guarded=guarded)


@dataclass(frozen=True, eq=False)
class Incomplete(Reformulated):
    """A program with missing cells.

    Those that no other site reads are `hidden`: they integrate to 1, and are drawn after the fit.
    Any other such site has a latent value for its observed cells too, which Pyro leaves with no
    density. They get a standard normal one, apart from everything else.

    Attributes
    ----------
    guarded
        Whether a NaN goes through arithmetic before the model masks it.
    """

    imputed: tuple[str, ...]
    guarded: bool

    def run(self, program: Callable[[], Any], weights: Tensor | None) -> None:
        with _Impute(self) as seen, _NanApart() if self.guarded else nullcontext():
            program()
        for site in seen.latent:
            if not site["fn"].support.is_discrete:
                pyro.factor(f"_spare cells of {site['name']}", _spare_density(site))

    def recover(self, draw: Draw, most_probable: bool) -> dict[str, Tensor]:
        def choose(site: Message) -> Tensor:
            return draw[site["name"]] if site["name"] in draw else drawn(site["fn"])

        nodes = self.inner.trace(handlers.Choose(choose), draw, self.batch).nodes
        return {name: nodes[name]["infer"][GIVEN].completed for name in self.imputed}


class _Impute(handlers.Messenger):
    def __init__(self, form: Incomplete) -> None:
        super().__init__()
        self.form = form
        self.latent: list[Message] = []

    def _pyro_sample(self, msg: Message) -> None:
        if msg["name"] in self.form.hidden:
            msg["value"], msg["stop"] = msg["infer"][GIVEN].values, True
        elif self.form.guarded and handlers.is_observed(msg) and not handlers.is_factor(msg):
            msg["fn"] = _guarded(msg["fn"])

    def _pyro_post_sample(self, msg: Message) -> None:
        if msg["name"] in self.form.imputed and msg["name"] not in self.form.hidden:
            self.latent.append(dict(msg))


def _spare_density(site: Message) -> Tensor:
    transform = biject_to(site["fn"].support)
    free = transform.inv(site["value"])
    squares = free.square().reshape(*site["fn"].batch_shape, -1).sum(-1)
    jacobian = transform.log_abs_det_jacobian(free, site["value"])
    spare = ~site["mask"]
    return (-0.5 * squares - jacobian).where(spare, 0.0).sum()


def _unread(model: BoundModel, names: Collection[str]) -> tuple[str, ...]:
    """Those with no cell missing, or whose completed values no operation takes."""
    taken: dict[int, Tensor] = {}

    def see(op: Any, args: Any, kwargs: Any, result: Any) -> None:
        taken.update((id(tensor), tensor) for tensor in tensors_in((args, kwargs)))

    with torch.no_grad(), Observer(see):
        trace = model.trace(model.pinned(model.central_draw), {}, model.batch)
        trace.compute_log_prob()
    given = {name: trace.nodes[name]["infer"][GIVEN] for name in names}
    return tuple(n for n, g in given.items() if id(g.completed) not in taken or g.mask.all())


def _has_nan(tensors: Any) -> bool:
    return any(t.layout == torch.strided and t.isnan().any() for t in tensors_in(tensors))


def _nan_reaches_gradient(model: BoundModel) -> bool:
    nodes = model.example_trace.nodes.values()
    terms = [s for s in nodes if handlers.is_observed(s)]
    held = [vars(handlers.unwrapped(site["fn"])) for site in terms]
    if not _has_nan((model.batch, held)):
        return False
    draw = {**model.central_draw, **model.points.initial()}
    draw = {k: v.clone().requires_grad_(v.is_floating_point()) for k, v in draw.items()}
    with torch.enable_grad():
        total = model.trace(model.pinned(draw), draw, model.batch).log_prob_sum()
        leaves = [value for value in draw.values() if value.requires_grad]
        return bool(leaves) and _has_nan(torch.autograd.grad(total, leaves, allow_unused=True))


class _NanApart(TorchFunctionMode):
    """Keeps a NaN in the values that it reaches, and out of the gradient of all others."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").removeprefix("__").removesuffix("__")
        tensors = tensors_in(args) if name in _MIXING else []
        if len(tensors) < 2 or not any(tensor.requires_grad for tensor in tensors):
            return func(*args, **kwargs)
        gaps = func(*map_tensors(Tensor.detach, args), **kwargs).isnan()
        filled = map_tensors(lambda t: t.where(~t.isnan(), 1) if t.is_floating_point() else t, args)
        return func(*filled, **kwargs).where(~gaps, torch.nan)


class _Guarded(dist.MaskedDistribution):
    def log_prob(self, value: Tensor) -> Tensor:
        with _NanApart():
            return super().log_prob(value)


def _guarded(fn: Any) -> Any:
    if isinstance(fn, torch.distributions.Independent):
        return dist.Independent(_guarded(fn.base_dist), fn.reinterpreted_batch_ndims)
    return _Guarded(fn, True)


def require_no_nan_in_density(model: Any, batch: Batch, x: Any, y: Any) -> None:
    """Refuse a NaN that a bound program neither masks nor imputes, by its row in `x` and `y`.

    With no y, the target is about to be predicted, and needs a distribution in masked rows too.
    """
    named = zip(model.arguments.unpack(batch), "xy", strict=False)
    parts = {name: part for given in named for name, part in parts_of(*given).items()}
    gaps = {name: part.isnan() for name, part in parts.items() if _has_nan(part)}
    if not gaps:
        return
    index, target = row_index((x, y), batch.n_rows), model.target_site if y is None else None
    with poutine.block(), isolated(0, model.dtype), validation(False), torch.no_grad():
        with poutine.trace() as seen, model.points.using({}), handlers.Choose(_some_value):
            try:
                model.program(batch)
            except IndexError as error:
                raise _reaches(gaps, None, index, f"the model fails ({error})") from error
        for name, site in seen.trace.nodes.items():
            if handlers.is_observed(site) or handlers.is_latent(site):
                bad = _nan_cells(site, name == target)
                if bad.any():
                    raise _reaches(gaps, bad, index, f"it reaches the density of {name!r}")


def _some_value(site: Message) -> Tensor:
    """Nothing can be drawn from a distribution with a NaN in it."""
    if not _has_nan(vars(handlers.unwrapped(site["fn"]))):
        return central_value(site)
    discrete = site["fn"].support.is_discrete
    return torch.full(site["fn"].shape(), 0 if discrete else torch.nan).to(
        torch.long if discrete else torch.get_default_dtype()
    )


def _nan_cells(site: Message, whatever_the_mask: bool) -> Tensor:
    fn, value = handlers.unwrapped(site["fn"]), site["value"]
    mask = torch.as_tensor(True) if whatever_the_mask else handlers.site_mask(site)
    if handlers.is_factor(site):
        return fn.log_factor.isnan() & (True if site["mask"] is None else site["mask"])
    if not whatever_the_mask and (own := value.isnan() & mask).any():
        return own
    cells = fn.log_prob(value.nan_to_num().to(torch.get_default_dtype())).isnan()
    return cells.reshape(cells.shape + (1,) * fn.event_dim) & mask


def _reaches(gaps: dict[str, Tensor], bad: Tensor | None, index: Any, what: str) -> InputError:
    """Names a NaN in the first bad row, if there is one, and otherwise the first of all."""
    places = [(name, at) for name, gap in gaps.items() for at in torch.atleast_1d(gap).nonzero()]
    row = int(bad.nonzero()[0, 0]) if bad is not None and bad.ndim else 0
    name, at = next((place for place in places if place[1][0] == row), places[0])
    first = int(at[0])
    label = show(index[first]) if gaps[name].shape[:1] == (len(index),) else first
    column = f", column {int(at[1])}" if len(at) == 2 else ""
    return InputError(
        f"{name} is nan in row {label}{column}, and {what}. Drop or fill that row, or let the "
        "model mask or impute it, as with obs_mask=."
    )
