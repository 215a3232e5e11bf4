"""Carrying a series, or a function, on from the training rows to the rows that follow them."""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.distributions import MultivariateNormal, constraints

from pyrouq.core import handlers
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.data.tensors import map_parts
from pyrouq.errors import UnsupportedError
from pyrouq.program.account import PRIOR_TERM
from pyrouq.program.running import (
    DATA,
    FITTED,
    MEAN,
    ROOT,
    Program,
    count,
    data_of,
    first_of,
    repeated,
    run,
    sample_site,
)
from pyrouq.program.terms import shape_of
from pyrouq.protocols import Draw

Draws = dict[str, Tensor]


def begins_with(batch: Batch, first: Batch) -> bool:
    """Whether the inputs of these rows start with all of those."""
    new, old = data_of(batch), data_of(first)
    pairs = [(new[part], old[part]) for part in new if part.startswith("x")]
    return bool(pairs) and all(
        a[: len(b)].shape == b.shape and a[: len(b)].double().isclose(b.double(), 0, 0, True).all()
        for a, b in pairs
    )


def joined(first: Batch, batch: Batch) -> Batch:
    """The inputs of both, one after the other."""

    old = data_of(first)

    def join(part: Tensor | None, name: str) -> Tensor | None:
        return None if part is None else torch.cat([old[name], part])

    return batch._replace(x=map_parts(join, batch.x, "x"))


def with_placeholders(batch: Batch, training: Batch, n_rows: int) -> Batch:
    """The rows with the training y, and its last value again for each further row."""
    rows = torch.arange(n_rows).clamp_max(training.n_rows - 1)
    filled = training._replace(x=None).take(rows)
    batch = batch._replace(y=filled.y, shared=(batch.shared[0], *training.shared[1:]))
    return batch.with_extras(y=filled.extras["y"]) if "y" in filled.extras else batch


def selection(model: Program, draw: Draw, batch: Batch, name: str) -> tuple[str, Tensor] | None:
    """The part of the data that a site observes, and the flat place in it of each of its values.

    None where the site observes anything but a selection of the data as they are.
    """
    parts, data = model.account[name].observes, data_of(batch)
    if len(parts) != 1 or parts[0] not in data:
        return None
    part = data[parts[0]]
    places = torch.arange(part.numel()).reshape(part.shape)
    value = run(model, draw, batch, before=name).sites[name]["value"]
    if value is None:
        return None
    # The last rows are looked for first, as a model that indexes by its y cannot run on places.
    last = places[len(part) - len(torch.atleast_1d(value)) :]
    if last.shape == value.shape and _same(part.flatten()[last], value):
        return parts[0], last
    places = places.to(part.dtype) if part.is_floating_point() else places
    try:
        sites = run(model, {**draw, DATA + parts[0]: places}, batch, before=name).sites
        found = sites[name]["value"].long()
        chosen = part.flatten()[found]
    except (IndexError, RuntimeError):
        return None
    return (parts[0], found) if _same(chosen, value) else None


def _same(given: Tensor, value: Tensor) -> bool:
    close = given.shape == value.shape and given.double().isclose(value.double()) | given.isnan()
    return bool(torch.as_tensor(close).all())


def in_pairs(draws: Draw, size: int, simulate: Callable[[Draws, int], Draws]) -> Draws:
    """Each draw `size` times, with what ``simulate(draws, sign)`` adds: in mirrored pairs."""
    if size == 1:
        return {**draws, **simulate(dict(draws), 1)}
    halves, state, found = repeated(draws, size // 2), torch.get_rng_state(), []
    for sign in (1, -1):
        torch.set_rng_state(state)
        found.append(simulate(halves, sign))
    new = {k: torch.stack([half[k] for half in found], 1).flatten(0, 1) for k in found[0]}
    return repeated({k: v for k, v in draws.items() if k not in new}, size) | new


def simulated(
    model: Program, draws: Draw, batch: Batch, names: Collection[str], size: int
) -> Draws:
    """`size` members for each draw, with these sites, and any that a loop adds, drawn in turn."""
    account = model.account
    for name in names:
        draws = {**draws, **_conditional(model, draws, batch, name)}
    until = [] if account.has_loop else names

    def simulate(draws: Draws, sign: int) -> Draws:
        def one(draw: Draw) -> Draws:
            stop = {"until": until} if until else {"before": account.target}
            drawn = run(model, draw, batch, redrawn=names, sign=sign, **stop).drawn
            return {k: v for k, v in drawn.items() if k in names or k not in account.names}

        return map_draws(one, draws)

    found = in_pairs(draws, size, simulate)
    used = {prefix + name for name in names for prefix in (FITTED, MEAN, ROOT)}
    return {name: value for name, value in found.items() if name not in used}


def _conditional(model: Program, draws: Draw, batch: Batch, name: str) -> Draws:
    """Where a joint distribution or a prior term ties a site's rows: its new entries' Gaussian.

    The log density is quadratic in them if it is Gaussian, so its derivatives at 0 say all.
    """
    account, first = model.account, first_of(draws)
    role = account[name]
    ties = [k for k in account.having(PRIOR_TERM) if name in account[k].reads]
    if not ties and not (role.joint and FITTED + name in draws):
        return {}
    site = run(model, first, batch, before=name).sites[name]
    fn, shape, axis = handlers.unwrapped(site["fn"]), list(site["fn"].shape()), role.axis or 0
    fitted = draws.get(FITTED + name, torch.zeros(count(draws), *shape).narrow(1 + axis, 0, 0))
    if (not ties and isinstance(fn, MultivariateNormal)) or [*fitted.shape[1:]] == shape:
        return {}
    refusal = UnsupportedError(
        f"The rows of {name!r} are tied together by {ties or type(fn).__name__}, and not as one "
        "Gaussian, so new rows cannot be drawn given the fitted ones. Write it as independent "
        "steps, which the model then adds up."
    )
    others = {k for tie in ties for k in account[tie].reads} - {name}
    real = handlers.elementwise(fn.support) is constraints.real
    if not real or role.axis is None or others & {*account.row_latents} - draws.keys():
        raise refusal
    shape[axis] -= fitted.shape[1 + axis]
    draws = {**draws, FITTED + name: fitted}

    def one(draw: Draw) -> tuple[Tensor, Tensor, Tensor]:
        def log_density(new: Tensor) -> Tensor:
            value = torch.cat([draw[FITTED + name], new.reshape(shape)], axis)
            sites = run(model, {**draw, name: value}, batch, until=[name, *ties]).sites
            return sum(handlers.site_log_prob(sites[k]).sum() for k in (name, *ties))  # type: ignore[return-value]

        slope, zero = torch.func.grad(log_density), torch.zeros(shape).flatten()
        probe = torch.arange(len(zero)).cos() + 2
        return slope(zero), -torch.func.jacrev(slope)(zero), slope(probe)

    slope, precision, further = map_draws(one, draws)
    lower, failed = torch.linalg.cholesky_ex(precision)
    expected = slope - precision @ (torch.arange(slope.shape[1]).cos() + 2)
    if failed.any() or (further - expected).abs().max() > 1e-4 * expected.abs().max():
        raise refusal
    mean = torch.cholesky_solve(slope.unsqueeze(-1), lower).reshape(-1, *shape)
    root = torch.linalg.solve_triangular(lower, torch.eye(len(lower[0])), upper=False).mT
    return {FITTED + name: fitted, MEAN + name: mean, ROOT + name: root}


def rolled(model: Program, draws: Draw, batch: Batch, names: Sequence[str], size: int) -> Draws:
    """`size` members for each draw, with these sites drawn row by row after the training rows.

    Each outcome is written into the data as it is drawn, where later rows read it.
    """
    account, data, first = model.account, data_of(batch), first_of(draws)
    places = {}
    for name in (name for name in names if {*account[name].observes} & {*account.lagged}):
        if (found := selection(model, first, batch, name)) is None:
            raise UnsupportedError(
                f"The model reads its own past {account[name].observes[0]}, and the site {name!r} "
                "observes a transform of that, which cannot be rolled forward. Transform it before "
                "the fit, and observe it as it is."
            )
        places[name] = found
    sites = run(model, first, batch, until=names).sites
    looped = [k for k, s in sites.items() if handlers.is_observed(s) and k not in account.names]
    if unfit := [name for name in names if not account[name].has_row_terms] + looped:
        raise UnsupportedError(
            f"The model reads its own past, so it is rolled forward row by row, and {unfit[0]!r} "
            "has no distribution for each row. Sample it inside the plate of rows."
        )
    starts = {name: sites[name]["value"].expand(shape_of(sites[name])) for name in names}
    starts |= {DATA + part: data[part] for part, _ in places.values()}

    def simulate(draws: Draws, sign: int) -> Draws:
        paths = {k: v.expand(count(draws), *v.shape).clone() for k, v in starts.items()}
        for name in (name for name in names if FITTED + name in draws):
            fitted, axis = draws[FITTED + name], 1 + (account[name].axis or 0)
            paths[name].narrow(axis, 0, fitted.shape[axis]).copy_(fitted)
        for back in range(model.batch.n_rows - batch.n_rows, 0):
            for name in names:
                axis = account[name].axis or 0

                def one(draw: Draw, name: str = name, at: tuple[int, int] = (axis, back)) -> Tensor:
                    site = run(model, draw, batch, before=name).sites[name]
                    return sample_site(site, sign).select(*at)

                step = map_draws(one, draws | paths)
                paths[name].select(1 + axis, back).copy_(step)
                if name in places:
                    whole, flat = paths[DATA + places[name][0]], places[name][1].select(axis, back)
                    whole.view(len(whole), -1)[:, flat] = step.to(whole.dtype)
        return paths

    return in_pairs(draws, size, simulate)
