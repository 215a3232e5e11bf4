"""Pyro's `GaussianHMM` as a distribution for each row, given the rows before it (Kalman 1960)."""

from typing import Any

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core import handlers
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.program.running import Program, run
from pyrouq.protocols import Component, Draw, FromDistribution

Linear = tuple[Tensor, Tensor, Tensor]
"""out ~ Normal(matrix · in + offset, covariance). The first axis is the rows."""


def is_hmm(model: Program, name: str | None) -> bool:
    """Whether this site is one `GaussianHMM` along the rows."""
    if name is None or model.account[name].axis != 0:
        return False
    return isinstance(model.example_trace.nodes[name]["fn"], dist.GaussianHMM)


def filtered(
    model: Program, draws: Draw, batch: Batch, name: str, seen: Tensor, n_rows: int, kept: int
) -> Component:
    """The last `kept` of `n_rows`, whose first have the values `seen`, ``(row, output)``.

    Doubt about the state at the last row that was seen is epistemic, and later steps are noise.
    """

    def one(draw: Draw) -> tuple[Linear, ...]:
        fn = run(model, draw, batch, before=name).sites[name]["fn"]
        inputs = (0, fn.hidden_dim, fn.hidden_dim)
        return tuple(map(_linear, handlers.hmm_factors(fn), inputs))

    initial, transition, observation = map_draws(one, draws)

    def at(parts: Linear, t: int) -> tuple[Tensor, ...]:
        return tuple(part[:, min(t, part.shape[1] - 1)] for part in parts)

    _, mean, covariance = at(initial, 0)
    last, doubt, rows = (mean, covariance), covariance * bool(len(seen)), []
    for t in range(n_rows):
        (a, b, q), (h, c, r) = at(transition, t), at(observation, t)
        mean, covariance, doubt = a @ mean + b, a @ covariance @ a.mT + q, a @ doubt @ a.mT
        expected, spread = h @ mean + c, h @ covariance @ h.mT + r
        rows.append((expected[..., 0], spread, (h @ doubt @ h.mT).diagonal(0, -2, -1)))
        if t < len(seen):
            gain = torch.linalg.solve(spread, h @ covariance).mT
            mean = mean + gain @ (seen[t, :, None] - expected)
            covariance = doubt = covariance - gain @ spread @ gain.mT
            last = mean, covariance
    loc, spread, epistemic = (torch.stack(part, 1) for part in zip(*rows[-kept:], strict=True))
    if loc.shape[-1] == 1:
        fn, epistemic = dist.Normal(loc[..., 0], spread[..., 0, 0].sqrt()), epistemic[..., 0]
    else:
        fn = dist.MultivariateNormal(loc, spread)

    def sample(shape: tuple[int, ...] = ()) -> Tensor:
        def noise(covariance: Tensor) -> Tensor:
            unit = torch.randn(*shape, *covariance.shape[:-1], 1, dtype=torch.float64)
            return torch.linalg.cholesky(covariance) @ unit

        values, state = loc + noise(spread)[..., 0], last[0] + noise(last[1])
        for t in range(len(seen), n_rows):
            (a, b, q), (h, c, r) = at(transition, t), at(observation, t)
            state = a @ state + b + noise(q)
            values[..., t - n_rows, :] = (h @ state + c + noise(r))[..., 0]
        return values.squeeze(-1)

    fn.sample = sample  # Its rows are the margins of a path, and a sample is that path.
    return FromDistribution(fn, epistemic)


def _linear(factor: Any, n_inputs: int) -> Linear:
    """From a Gaussian factor over the inputs and then the outputs."""
    size = factor.dim()
    precision = factor.precision.reshape(-1, size, size).double()
    covariance = torch.linalg.inv(precision[:, n_inputs:, n_inputs:])
    information = factor.info_vec.reshape(-1, size, 1)[:, n_inputs:].double()
    return -covariance @ precision[:, n_inputs:, :n_inputs], covariance @ information, covariance
