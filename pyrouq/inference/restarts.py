"""A mixture of approximations, each from its own start.

A net has many modes, which agree among the data and part away from them. One Gaussian or one
guide covers one mode, so it is the mixture that shows what the data leave open.
"""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from pyrouq.inference.method import Pushforward

RESTART = "_restart"
"""Among the draws, the number of the restart that each came from."""

Part = TypeVar("Part")

_PREFIX = "restart{}."


def packed(restarts: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Each restart's arrays, as a posterior keeps them. The first keeps its names."""
    later = enumerate(restarts[1:], 1)
    return dict(restarts[0]) | {
        _PREFIX.format(i) + k: v for i, one in later for k, v in one.items()
    }


def unpacked(arrays: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """The inverse of `packed`. Later restarts share whichever arrays only the first has."""
    rest = dict(arrays)
    later: list[dict[str, Tensor]] = []
    while True:
        prefix = _PREFIX.format(len(later) + 1)
        names = [name for name in rest if name.startswith(prefix)]
        if not names:
            return [rest, *(rest | own for own in later)]
        later.append({name.removeprefix(prefix): rest.pop(name) for name in names})


def mixed(parts: Sequence[Pushforward], shares: Sequence[float] | None = None) -> Pushforward:
    """One more normal picks the part. It does so by its size, so a ± pair stays in one part."""
    if len(parts) == 1:
        return parts[0]

    def draw(noise: Tensor) -> dict[str, Tensor]:
        which = _part_at(torch.erf(noise[:, -1].abs() / 2**0.5), len(parts), shares)
        found = [parts[int(i)].draw(noise[which == i, :-1]) for i in which.unique()]
        places = which.argsort(stable=True).argsort()
        draws = {name: torch.cat([one[name] for one in found])[places] for name in found[0]}
        return draws | {RESTART: which}

    return Pushforward(parts[0].size + 1, draw)


def one_of(parts: Sequence[Part], shares: Sequence[float] | None = None) -> Part:
    """For a guide: a part at random.

    With that part's log q in place of the mixture's, the ELBO is still a lower bound.
    """
    return parts[int(_part_at(torch.rand(()), len(parts), shares))] if len(parts) > 1 else parts[0]


def _part_at(level: Tensor, count: int, shares: Sequence[float] | None) -> Tensor:
    """The part that each level from 0 to 1 falls in. With no `shares`, they are equal."""
    ends = level.new_tensor(shares or [1 / count] * count).cumsum(0)
    return torch.bucketize(level, ends[:-1], right=True).to(level)
