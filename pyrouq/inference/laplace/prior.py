"""The prior's part in a net's Laplace approximation."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.density import Density
from pyrouq.density.terms import split_log_density
from pyrouq.inference.laplace.exact import hessian_of
from pyrouq.inference.laplace.linearized import Linearized
from pyrouq.runtime import handlers

_MOST_COUPLED = 4_000


@dataclass(frozen=True, eq=False)
class Sharpened(Density):
    """A density whose normal priors have their precisions multiplied by `factor`."""

    factor: Tensor = field(default_factory=lambda: torch.ones((), dtype=torch.float64))

    def terms(self, z: Tensor, batch: Batch | None = None) -> tuple[Tensor, Tensor, Tensor]:
        batch = self.model.batch if batch is None else batch
        trace, log_jacobian = self._run(z, batch)
        prior, likelihood = split_log_density(trace, self.model.is_row_term, batch.weights)
        squares, count = normal_squares(trace)
        change = count * self.factor.log() - (self.factor - 1) * squares
        return prior + change / 2, log_jacobian, likelihood


def normal_squares(trace: Any) -> tuple[Tensor, int]:
    """Σ ((value − mean) / sd)² over the latent values with normal priors, and their number."""
    total, count = torch.zeros((), dtype=torch.float64), 0
    for site in filter(handlers.is_latent, trace.nodes.values()):
        if isinstance(fn := handlers.unwrapped(site["fn"]), torch.distributions.Normal):
            total = total + (((site["value"] - fn.loc) / fn.scale) ** 2).sum().double()
            count += site["value"].numel()
    return total, count


def prior_precision(net: Linearized) -> tuple[Tensor, Tensor | None]:
    """The prior's curvature at the mode: its diagonal, and the rest where there is any.

    A prior with heavy tails or a kink curves the wrong way or not at all, so there it counts as at
    least a normal of the same spread.
    """
    with torch.enable_grad():
        z = net.mode.clone().requires_grad_()
        prior, jacobian, _ = net.density.terms(z, net.few_rows)
        value = -(prior + jacobian) + 0 * (z**2).sum()
        (slope,) = torch.autograd.grad(value, z, create_graph=True)
        probes = torch.ones_like(z), torch.cos(torch.arange(len(z)).to(z))
        sums, other = (torch.autograd.grad(slope, z, v, retain_graph=True)[0] for v in probes)
        apart = torch.allclose(other, sums * probes[1], rtol=1e-3, atol=1e-6)
        if apart or len(z) > _MOST_COUPLED:
            return torch.maximum(sums.double().nan_to_num(0.0, 0.0, 0.0), _floor(net)), None
        values, vectors = torch.linalg.eigh(hessian_of(slope, z).nan_to_num(0.0, 0.0, 0.0))
    matrix = vectors * values.clamp_min(0) @ vectors.T
    diagonal = torch.maximum(matrix.diagonal() * (1 + 1e-9), _floor(net))
    return diagonal, matrix.fill_diagonal_(0)


def _floor(net: Linearized) -> Tensor:
    floors = {}
    for name, shape in net.density.layout.shapes.items():
        fn, floor = net.trace.nodes[name]["fn"], net.mode.new_tensor(1e-8)
        if not isinstance(handlers.unwrapped(fn), _GAUSSIAN):
            try:
                draws = net.transforms[name].inv(fn.sample((101,))).sort(0).values
                floor = (2 / (draws[84] - draws[16])).square().nan_to_num(1e-8).clamp_min(1e-8)
            except NotImplementedError:  # An improper prior.
                pass
        floors[name] = floor.expand(shape)
    return net.density.layout.join(floors, torch.float64)


_GAUSSIAN = (torch.distributions.Normal, torch.distributions.MultivariateNormal)
