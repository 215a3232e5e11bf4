"""A net's Gauss-Newton approximation, its marginal likelihood, and what that can tune."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pyrouq.inference.laplace import curvature
from pyrouq.inference.laplace.fisher import fisher
from pyrouq.inference.laplace.gaussian import Curvature, Dense, Gaussian
from pyrouq.inference.laplace.linearized import Linearized
from pyrouq.inference.laplace.prior import normal_squares, prior_precision
from pyrouq.inference.pretrained import NOISE, all_outputs, chunks, entries, log_likelihood

_FORMS = {"full": curvature.full, "diagonal": curvature.diagonal, "kronecker": curvature.kronecker}
_FISHER_ROWS = 64


@dataclass(frozen=True)
class Evidence:
    """The curvature at one mode. The data are passed over once, whatever is then tuned.

    Attributes
    ----------
    net
        Its density is `Sharpened`.
    """

    net: Linearized
    form: str

    @cached_property
    def noise(self) -> Tensor:
        return entries(self.net.density, [NOISE])

    @cached_property
    def blocks(self) -> list[Curvature]:
        """Of everything but the noise level, about which a Gaussian's mean says nothing."""
        others = entries(self.net.density, self.net.model.sites.keys() - {NOISE})
        return _FORMS[self.form](self.net, others) if len(others) else []

    @cached_property
    def outputs(self) -> Tensor:
        net = self.net
        return all_outputs(net.model, {**net.density.fixed, **net.constrain(net.mode)})

    def best(self, noise: bool = True) -> tuple[float, float]:
        """The prior's precision factor, and the shift in log noise sd, with the most evidence.

        The weights stay where they are (MacKay 1992).
        """
        from scipy.optimize import minimize_scalar

        net, now = self.net, float(self.net.density.factor)  # type: ignore[attr-defined]
        prior = prior_precision(net)[0]
        spectrum = torch.cat([prior[:0], *(block.spectrum(prior) for block in self.blocks)]) * now
        squares, count = normal_squares(net.trace)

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
            if count:
                log_factor = argmax(lambda v: evidence(v, scale), -12, 16)  # noqa: B023
            if noise:
                shift = argmax(with_noise, -2, 5)
                scale = self._at_noise(shift)[1]
        return math.exp(log_factor), shift

    def gaussian(self, shift: float = 0.0) -> Gaussian:
        """The approximation with the log noise sd moved by `shift`."""
        net = Linearized(self.net.density, self._moved(shift))
        prior, coupling = prior_precision(net)
        scale = self._at_noise(shift)[1] if shift else 1.0
        factored = []
        for block in self.blocks:
            if coupling is not None and isinstance(block, Dense):
                block = replace(block, coupling=coupling[block.index][:, block.index])
            factored.append(block.factor(prior, scale))
        factored += [block.factor(prior, 1.0) for block in curvature.diagonal(net, self.noise)]
        return Gaussian.of(net.mode, factored)

    def log_density(self, z: Tensor) -> float:
        density, model = self.net.density, self.net.model
        with torch.no_grad():
            terms = [density.terms(z, model.batch.take(r)) for r in chunks(model, 1024)]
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
