"""Samples of y that are joint over rows, where a draw leaves a Gaussian process unknown."""

import torch
from torch import Tensor

from pyrouq.core.isolation import isolated, resolve_seed
from pyrouq.core.vectorize import draws_at_once, map_draws
from pyrouq.data.batch import Batch, row_chunks
from pyrouq.errors import warn
from pyrouq.fitting.draws import Draws
from pyrouq.gp.bound import BoundGP
from pyrouq.protocols import Draw
from pyrouq.protocols.abilities import HasProcess

_MOST_ROWS = 2_000


def joint_samples(draws: Draws, batch: Batch, chosen: Tensor) -> Tensor:
    """``(sample, row)``: for each chosen draw, a whole function, and y given that."""
    if batch.n_rows > _MOST_ROWS:
        warn(
            f"A GP's joint sample takes time that grows as rows³, so these are joint only within "
            f"each block of {_MOST_ROWS:,} rows. A sum over more rows will vary too little."
        )
    blocks = row_chunks(batch.n_rows, _MOST_ROWS)
    return torch.cat([_block(draws, batch.take(rows), chosen) for rows in blocks], 1)


def _block(draws: Draws, batch: Batch, chosen: Tensor) -> Tensor:
    bound, seed = draws.bound, resolve_seed(None)
    functions = _at_true_inputs if "x_sd" in batch.extras else _at_given_inputs
    exact = batch._replace(extras={k: v for k, v in batch.extras.items() if k != "x_sd"})
    with draws.running(), isolated(seed):
        parts = functions(draws, batch, chosen).split(draws_at_once(64 * batch.n_rows))
        return torch.cat(
            [bound.predictive(lambda d, _: d["f"], {"f": f}, exact).sample() for f in parts]
        )


def _at_given_inputs(draws: Draws, batch: Batch, chosen: Tensor) -> Tensor:
    bound = draws.bound
    assert isinstance(bound, HasProcess)
    joint = bound.jointly(batch)
    distinct, which, counts = chosen.unique(return_inverse=True, return_counts=True)
    order = which.argsort(stable=True)
    repeat = torch.empty_like(which)
    repeat[order] = torch.arange(len(which)) - (counts.cumsum(0) - counts)[which[order]]
    copies = torch.zeros(int(counts.max()))

    def functions(draw: Draw) -> Tensor:
        # The covariance is the same for all the copies, and so is factorised once.
        return map_draws(lambda _: draws.outputs(draw, joint), copies, len(copies))

    side = max(batch.n_rows, len(copies), bound.rows_at_once(2**30))
    values = {name: value[distinct] for name, value in draws.values.items()}
    return map_draws(functions, values, draws_at_once(side**2))[which, repeat]


def _at_true_inputs(draws: Draws, batch: Batch, chosen: Tensor) -> Tensor:
    """Each sample has inputs of its own, and so a covariance of its own."""
    bound = draws.bound
    assert isinstance(bound, BoundGP)

    def function(draw: Draw) -> Tensor:
        return draws.outputs(draw, bound.jointly(bound.with_true_inputs(draw, batch)))

    side = max(batch.n_rows, bound.rows_at_once(2**30))
    values = {name: value[chosen] for name, value in draws.values.items()}
    return map_draws(function, values, draws_at_once(side**2))
