"""A Gaussian whose covariance is block-diagonal, and the three forms that curvature takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pyrouq.core.cached import cached_property


class Block(NamedTuple):
    """The `entries` ``(a, b)`` of z are left @ (sd × ε) @ right; None stands for I."""

    entries: Tensor
    sd: Tensor
    left: Tensor | None = None
    right: Tensor | None = None


@dataclass(frozen=True)
class Gaussian:
    """`log_det` is that of the precision."""

    mode: Tensor
    blocks: list[Block]
    log_det: Tensor

    def push(self, noise: Tensor) -> Tensor:
        """``(draw, dim)`` standard normals to draws."""
        noise = noise.to(self.mode)
        shifts = torch.zeros_like(noise)
        for index, sd, left, right in self.blocks:
            shift = sd * noise[:, index]
            shift = shift if right is None else shift @ right
            shifts[:, index] = shift if left is None else left @ shift
        return self.mode + shifts

    def whiten(self, z: Tensor) -> Tensor:
        """The noise, in no fixed order, from which `push` makes one draw ``(dim,)``."""
        parts = []
        for index, sd, left, right in self._inverses:
            shift = (z - self.mode)[index]
            shift = shift if left is None else left @ shift
            parts.append(((shift if right is None else shift @ right) / sd).flatten())
        return torch.cat(parts)

    @cached_property
    def _inverses(self) -> list[Block]:
        return [
            Block(index, sd, *(m if m is None else m.double().inverse().to(m) for m in matrices))
            for index, sd, *matrices in self.blocks
        ]

    def log_prob(self, noise: Tensor) -> Tensor:
        """Of the draws that `push` makes from `noise`."""
        return (self.log_det - (noise**2).sum(-1) - len(self.mode) * math.log(2 * math.pi)) / 2

    def arrays(self) -> dict[str, Tensor]:
        arrays = {"mode": self.mode, "log_det": self.log_det}
        for i, block in enumerate(self.blocks):
            arrays |= {f"block{i}.{k}": v for k, v in block._asdict().items() if v is not None}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Tensor]) -> "Gaussian":
        count = sum(name.endswith(".entries") for name in arrays)
        parts = [[arrays.get(f"block{i}.{k}") for k in Block._fields] for i in range(count)]
        return cls(arrays["mode"], [Block(*part) for part in parts], arrays["log_det"])  # type: ignore[arg-type]

    @classmethod
    def of(cls, mode: Tensor, factored: list[tuple[Block, Tensor]]) -> "Gaussian":
        """Factors are made in float64, and kept in the model's precision."""
        blocks = [
            Block(block.entries, *(None if t is None else t.to(mode.dtype) for t in block[1:]))  # type: ignore[arg-type]
            for block, _ in factored
        ]
        return cls(mode, blocks, torch.stack([log_det for _, log_det in factored]).sum())


class Curvature(Protocol):
    """The likelihood's curvature H in some of z's entries. `prior` is the prior's, for all of z."""

    def spectrum(self, prior: Tensor) -> Tensor:
        """The eigenvalues of H in units of the prior's precision. Zeros may be left out."""

    def factor(self, prior: Tensor, scale: float) -> tuple[Block, Tensor]:
        """The Gaussian with precision scale × H + prior, and the log determinant of that."""


@dataclass(frozen=True)
class Diagonal:
    index: Tensor
    values: Tensor

    def spectrum(self, prior: Tensor) -> Tensor:
        return self.values / prior[self.index]

    def factor(self, prior: Tensor, scale: float) -> tuple[Block, Tensor]:
        precision = scale * self.values + prior[self.index]
        return Block(self.index[None], precision.rsqrt()[None]), precision.log().sum()


@dataclass(frozen=True)
class Dense:
    """Only the lower triangle of `matrix` is read.

    Attributes
    ----------
    root
        B with H = BᵀB, where it has fewer rows than H.
    coupling
        The prior's precision off the diagonal.
    """

    index: Tensor
    matrix: Tensor
    root: Tensor | None = None
    coupling: Tensor | None = None

    def spectrum(self, prior: Tensor) -> Tensor:
        sd = prior[self.index].rsqrt()
        if self.root is None:
            return torch.linalg.eigvalsh(sd[:, None] * self.matrix * sd).clamp_min(0)
        return torch.linalg.eigvalsh((self.root * sd**2) @ self.root.T).clamp_min(0)

    def factor(self, prior: Tensor, scale: float) -> tuple[Block, Tensor]:
        precision = scale * self.matrix
        precision.diagonal().add_(prior[self.index])
        if self.coupling is not None:
            precision += self.coupling
        return factor_precision(self.index, precision)


@dataclass(frozen=True)
class Kronecker:
    """H = outputs ⊗ inputs, for a layer whose `index` is ``(out, in)``, a bias its last column.

    The prior is added exactly, if it is the same for every output unit.
    """

    index: Tensor
    outputs: Tensor
    inputs: Tensor

    def _bases(self, prior: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        sd = prior[self.index].mean(0).rsqrt()
        g, left = torch.linalg.eigh(self.outputs)
        a, right = torch.linalg.eigh(sd[:, None] * self.inputs * sd)
        return torch.outer(g.clamp_min(0), a.clamp_min(0)), left, right.T * sd, sd

    def spectrum(self, prior: Tensor) -> Tensor:
        return self._bases(prior)[0].flatten()

    def factor(self, prior: Tensor, scale: float) -> tuple[Block, Tensor]:
        spectrum, left, right, sd = self._bases(prior)
        precision = 1 + scale * spectrum
        log_det = precision.log().sum() - 2 * len(left) * sd.log().sum()
        return Block(self.index, precision.rsqrt(), left, right), log_det


def factor_precision(index: Tensor, precision: Tensor) -> tuple[Block, Tensor]:
    """With precision L Lᵀ, the row ε L⁻¹ has its inverse for covariance."""
    root = torch.linalg.cholesky(precision)
    inverse = invert_lower(root)
    return Block(index[None], root.new_ones(1, 1), None, inverse), 2 * root.diagonal().log().sum()


def invert_lower(root: Tensor) -> Tensor:
    """By halves, which skips the zeros that a solve against the identity would work through."""
    if (half := len(root) // 2) < 128:
        return torch.linalg.solve_triangular(root, torch.eye(len(root)).to(root), upper=False)
    inverse = torch.zeros_like(root)
    inverse[:half, :half] = first = invert_lower(root[:half, :half])
    inverse[half:, half:] = second = invert_lower(root[half:, half:])
    inverse[half:, :half] = -second @ (root[half:, :half] @ first)
    return inverse
