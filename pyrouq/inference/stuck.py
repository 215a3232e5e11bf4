"""Finding the chains that have gone wrong, among many that were started apart."""

import torch
from torch import Tensor

from pyrouq.errors import notice


def stuck_chains(log_prob: Tensor, step_size: Tensor, undone: Tensor) -> Tensor:
    """``(chain,)`` of bool, from statistics ``(chain, time)``.

    A chain is stuck if most of its steps are undone, if its step size has collapsed, or if its
    density lies far below the others', measured by how much they vary in time and among themselves.
    """
    level, step = log_prob.mean(1), step_size.mean(1)
    stuck = (undone.mean(1) > 0.5) | ~level.isfinite()
    if (~stuck).sum() >= 3 and log_prob.shape[1] > 1:
        typical = level[~stuck].median()
        between = 1.48 * (level[~stuck] - typical).abs().median()
        spread = torch.hypot(between, log_prob[~stuck].std(1).median())
        stuck |= (level < typical - 8 * spread) | (step < step[~stuck].median() / 30)
    return stuck


def report_stuck(
    restarted: list[int], dropped: list[int], chains: int, net: bool
) -> tuple[str, ...]:
    """Say what was done. It is a problem where it may hide a mode, or where it was done often."""
    done = [
        f"{verb} {len(which)} of {chains} chains ({', '.join(map(str, which))})"
        for verb, which in (("restarted", restarted), ("dropped", dropped))
        if which
    ]
    if not done:
        return ()
    message = f"The sampler {' and '.join(done)}: stuck, or far below the others in density."
    if net and len(dropped) <= chains // 4:
        notice(message)
        return ()
    return (f"{message} The posterior may have other modes. Compare with method='nuts'.",)
