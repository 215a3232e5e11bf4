"""`groups=` in an exact GP, whose effects are integrated out with the function.

Effects of sd τ add τ² to the covariance of any two rows of one level. So a level that was not in
training has that variance left, and all its rows share it.
"""

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.data.groups import Groups
from pyrouq.gp.kernels.kernel import Covariance


def with_levels(x: Tensor, groups: Groups, batch: Batch) -> Tensor:
    """`x` and one more column for each group: its code for a known level, below 0 for a new one."""
    columns = [x]
    for rows in (batch.groups[name] for name in groups.levels):
        code, key = rows["code"], rows.get("key")
        columns.append((code if key is None else code.where(key < 0, -1 - key))[:, None].to(x))
    return torch.cat(columns, -1)


def with_effects(covariance: Covariance, groups: Groups, n_inputs: int) -> Covariance:
    """The covariance of f plus the effects, on inputs from `with_levels`. τ ~ HalfNormal(1)."""
    prior = dist.HalfNormal(torch.ones(1, dtype=torch.float64)).to_event(1)
    variances = [pyro.sample(f"{name}_scale", prior).square() for name in groups.levels]

    def between(a: Tensor, b: Tensor) -> Tensor:
        shared = (v * (a[:, i, None] == b[:, i]) for i, v in enumerate(variances, n_inputs))
        return sum(shared, covariance.between(a[:, :n_inputs], b[:, :n_inputs]))

    return Covariance(
        between,
        lambda x: sum(variances, covariance.diagonal(x[:, :n_inputs])),
        lambda x: covariance.nugget(x[:, :n_inputs]),
    )
