"""Trial runs that show where a program cannot give new rows what the user expects."""

from collections.abc import Collection

import torch

from pyrouq.data.batch import Batch
from pyrouq.data.tensors import parts_of
from pyrouq.errors import InputError, UnsupportedError, warn
from pyrouq.program.account import GROUP_EFFECT, INPUT, OUTCOME, PRIOR_TERM
from pyrouq.program.running import DATA, NEW_LEVELS, Program, data_of, run
from pyrouq.program.terms import Cells
from pyrouq.protocols import Draw


def reads_rows(
    model: Program, draw: Draw, training: Batch, names: Collection[str], part: str
) -> bool:
    """Whether these sites read the rows of a part of the data, and not just its held summaries."""
    draw = {**model.central_draw, **draw}
    with model.trial():
        before = run(model, draw, training).sites
        draw |= {name: before[name]["value"] for name in model.account.having(OUTCOME, INPUT)}
        draw[DATA + part] = data_of(training)[part].roll(1, 0)
        after = run(model, draw, training).sites
        terms = ([Cells.of(s[k], masked=False).log_prob for s in (before, after)] for k in names)
        return not all(torch.allclose(old, new, equal_nan=True) for old, new in terms)


def require_rows(model: Program, draw: Draw, batch: Batch, n_rows: int) -> None:
    """Refuse a model whose target keeps a size of its own, whatever the rows."""
    name = model.account.target
    assert name is not None
    role, cause = model.account[name], None
    try:
        with model.trial():
            shape = run(model, draw, batch, before=name).sites[name]["fn"].shape()
    except InputError:
        raise
    except (IndexError, RuntimeError, ValueError) as error:
        cause = f"it fails ({error})"
    else:
        axis = (role.axis or 0) - model.example_trace.nodes[name]["value"].ndim
        if -axis <= len(shape) and shape[axis] not in (1, n_rows - role.lag):
            cause = f"{name!r} has {shape[axis]}"
    if cause:
        raise UnsupportedError(
            f"The model must run on {n_rows} rows here, and {cause}. It must take its sizes from "
            "its arguments, as len(x) does."
        )


def check_new_levels(model: Program, draw: Draw, batch: Batch, absent: Collection[str]) -> None:
    """Warn where a new level's draw leaves out a term that bears on it."""
    account = model.account
    assert account.target is not None
    groups = account.having(GROUP_EFFECT)
    needed = account.upstream([account.target], {*absent, *groups}) & {*groups}
    terms = [k for k in account.having(PRIOR_TERM, INPUT) if k not in absent]
    read = {name: k for k in terms for name in account.upstream([k], absent) & needed}
    if not read:
        return
    with model.trial():
        sites = run(model, draw, batch, before=account.target).sites
    new = parts_of(batch.shared[0], "x")
    for name in (name for name in read if name in sites):
        plates = {frame.name for frame in sites[name]["cond_indep_stack"]} & {*account.groups}
        keys = (new.get(f"x[{NEW_LEVELS!r}][{plate!r}]", ()) for plate in plates)
        if any(map(len, keys)) if plates else sites[name]["value"].numel() > draw[name].numel():
            warn(
                f"New levels of {name!r} are drawn from that site's own distribution, without what "
                f"{read[name]!r} says of them. To heed it, fit again with these rows and their y "
                "masked."
            )
