"""A net's Gauss-Newton approximation, its marginal likelihood, and what that can tune."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.compiler.density import split_log_density
from pyrouq.core import handlers
from pyrouq.core.cached import cached_property
from pyrouq.data.batch import Batch
from pyrouq.inference.fisher import fisher
from pyrouq.inference.laplace import curvature
from pyrouq.inference.laplace.curvature import hessian_of
from pyrouq.inference.laplace.gaussian import Curvature, Dense, Gaussian
from pyrouq.inference.laplace.linearized import Linearized
from pyrouq.inference.nets import all_outputs, entries, log_likelihood, noise_sites, training_chunks
from pyrouq.protocols import BoundModel

_MOST_COUPLED = 4_000
_GAUSSIAN = (torch.distributions.Normal, torch.distributions.MultivariateNormal)
_FORMS = {"full": curvature.full, "diagonal": curvature.diagonal, "kronecker": curvature.kronecker}
_FISHER_ROWS = 64


@dataclass(frozen=True)
class Evidence:
    """The curvature at one mode. The data are passed over once, whatever is then tuned.

    Attributes
    ----------
    net
        Its density is a `ScaledPrior`.
    """

    net: Linearized
    form: str

    @cached_property
    def _noise_sites(self) -> list[str]:
        return noise_sites(self.net.model)

    @cached_property
    def noise(self) -> Tensor:
        return entries(self.net.density, self._noise_sites)

    @cached_property
    def blocks(self) -> list[Curvature]:
        """Of everything but the noise level, about which a Gaussian's mean says nothing."""
        others = entries(self.net.density, self.net.model.sites.keys() - set(self._noise_sites))
        return _FORMS[self.form](self.net, others) if len(others) else []

    @cached_property
    def outputs(self) -> Tensor:
        net = self.net
        return all_outputs(net.model, {**net.density.fixed, **net.constrain(net.mode)})

    def best(self, noise: bool = True, rescale: bool = True) -> tuple[float, float]:
        """The prior's precision factor, and the shift in log noise sd, with the most evidence.

        The weights stay where they are (MacKay 1992). Without `rescale`, so does the factor.
        """
        from scipy.optimize import minimize_scalar

        net, now = self.net, float(self.net.density.factor)  # type: ignore[attr-defined]
        prior = _prior_precision(net)[0]
        spectrum = torch.cat([prior[:0], *(block.spectrum(prior) for block in self.blocks)]) * now
        squares, count = _normal_squares(net.trace, net.model)

        def evidence(log_factor: float, scale: float) -> float:
            occam = (spectrum * scale / math.exp(log_factor)).log1p().sum()
            return -float(math.exp(log_factor) * squares + occam) / 2

        def argmax(fn: object, low: float, high: float) -> float:
            options = {"method": "bounded", "options": {"xatol": 1e-3}}
            return minimize_scalar(lambda v: -fn(v), bounds=(low, high), **options).x  # type: ignore[operator]

        def with_noise(shift: float) -> float:
            fit, scale = self._at_noise(shift)
            return fit + evidence(log_factor, scale)

        log_factor, shift, scale = math.log(now), 0.0, 1.0
        noise = noise and len(self.noise) > 0
        for _ in range(3 if noise else 1):
            if count and rescale:
                log_factor = argmax(lambda v: evidence(v, scale), -12, 16)  # noqa: B023
            if noise:
                shift = argmax(with_noise, -2, 5)
                scale = self._at_noise(shift)[1]
        return math.exp(log_factor), shift

    def gaussian(self, shift: float = 0.0) -> Gaussian:
        """The approximation with the log noise sd moved by `shift`."""
        net = Linearized(self.net.density, self._moved(shift))
        prior, coupling = _prior_precision(net)
        scale = self._at_noise(shift)[1] if shift else 1.0
        factored, blocks, apart = [], self.blocks, self.noise
        if self.form == "full" and len(apart) and net.model.batch.censored is not None:
            # Censoring ties the mean to the noise level.
            blocks, apart = curvature.full(net, entries(net.density, net.model.sites)), apart[:0]
            scale = 1.0
        for block in blocks:
            if coupling is not None and isinstance(block, Dense):
                block = replace(block, coupling=coupling[block.index][:, block.index])
            factored.append(block.factor(prior, scale))
        factored += [block.factor(prior, 1.0) for block in curvature.diagonal(net, apart)]
        return Gaussian.of(net.mode, factored)

    def log_density(self, z: Tensor) -> float:
        density, model = self.net.density, self.net.model
        with torch.no_grad():
            terms = [density.terms(z, batch) for batch in training_chunks(model, 1024)]
        value = terms[0][0] + terms[0][1] + np.sum([float(part[2]) for part in terms])
        return float(value)

    def _moved(self, shift: float) -> Tensor:
        return self.net.mode.index_put((self.noise,), self.net.mode[self.noise] + shift)

    def _at_noise(self, shift: float) -> tuple[float, float]:
        """The log-likelihood, and the factor by which the weights' curvature changes."""
        model = self.net.model
        outputs = self.outputs + shift * self._noise_direction
        return float(log_likelihood(model, outputs)), self._information(outputs) / self._at_first

    @cached_property
    def _noise_direction(self) -> Tensor:
        net = self.net
        with torch.no_grad():
            return net.outputs(self._moved(1.0), net.few_rows)[0] - self.outputs[0]

    @cached_property
    def _at_first(self) -> float:
        return self._information(self.outputs)

    def _information(self, outputs: Tensor) -> float:
        model = self.net.model
        rows = slice(_FISHER_ROWS if model.independent_rows else None)
        with torch.random.fork_rng(devices=[]):  # The same samples each time, where it takes any.
            return float(fisher(model, outputs[rows], model.batch.take(rows))[:, 0, 0].sum())


@dataclass(frozen=True, eq=False)
class ScaledPrior(Density):
    """A density whose normal priors have their precisions multiplied by `factor`."""

    factor: Tensor = field(default_factory=lambda: torch.ones((), dtype=torch.float64))

    def terms(self, z: Tensor, batch: Batch | None = None) -> tuple[Tensor, Tensor, Tensor]:
        batch = self.model.batch if batch is None else batch
        trace, log_jacobian = self._run(z, batch)
        prior, likelihood = split_log_density(trace, self.model.is_row_term, batch.weights)
        squares, count = _normal_squares(trace, self.model)
        change = count * self.factor.log() - (self.factor - 1) * squares
        return prior + change / 2, log_jacobian, likelihood


def _normal_squares(trace: Any, model: BoundModel) -> tuple[Tensor, int]:
    """Σ ((value − mean) / sd)² over the latent values with normal priors, and their number.

    The data can ask for no other prior on a site that they do not inform, so it is left out.
    """
    total, count = torch.zeros((), dtype=torch.float64), 0
    for site in filter(handlers.is_latent, trace.nodes.values()):
        fn = handlers.unwrapped(site["fn"])
        if isinstance(fn, torch.distributions.Normal) and site["name"] not in model.uninformed:
            total = total + (((site["value"] - fn.loc) / fn.scale) ** 2).sum().double()
            count += site["value"].numel()
    return total, count


def _prior_precision(net: Linearized) -> tuple[Tensor, Tensor | None]:
    """The prior's curvature at the mode: its diagonal, and the rest where there is any.

    A prior with heavy tails or a kink curves the wrong way or not at all, so there it counts as at
    least a normal of the same spread.
    """
    density = replace(net.density, model=net.model.without_prior_residuals())
    with torch.enable_grad():
        z = net.mode.clone().requires_grad_()
        prior, jacobian, _ = density.terms(z, net.few_rows)
        value = -(prior + jacobian) + 0 * (z**2).sum()
        (slope,) = torch.autograd.grad(value, z, create_graph=True)
        probes = torch.ones_like(z), torch.cos(torch.arange(len(z)).to(z))
        sums, other = (torch.autograd.grad(slope, z, v, retain_graph=True)[0] for v in probes)
        uncoupled = torch.allclose(other, sums * probes[1], rtol=1e-3, atol=1e-6)
        if uncoupled or len(z) > _MOST_COUPLED:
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
