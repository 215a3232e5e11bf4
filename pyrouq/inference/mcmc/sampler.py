"""What all samplers share: initial values, point sites, stuck chains and the result."""

from abc import abstractmethod
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrouq.compiler import Density, compile_gradient
from pyrouq.core.vectorize import map_draws
from pyrouq.errors import FitError, UnsupportedError, notice, warn
from pyrouq.inference.method import Method, Run
from pyrouq.inference.optimize import minimise, net_starts
from pyrouq.protocols import BoundModel, Posterior
from pyrouq.protocols.abilities import free_scales
from pyrouq.protocols.kind import ModelKind

_EM_PARTICLES = 32
_JUDGED_DRAWS, _JUDGED_ROWS = 12, 500


@dataclass(frozen=True)
class Samples:
    """Unconstrained draws ``(chain, draw, dim)``, and what goes into the `Posterior` with them."""

    z: Tensor
    evaluations: int
    stats: dict[str, np.ndarray] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)
    problems: tuple[str, ...] = ()
    interrupted: bool = False

    @classmethod
    def none(cls) -> "Samples":
        """Of a run that was interrupted before its first draw."""
        return cls(torch.zeros(0, 0, 0), 0, interrupted=True)


@dataclass(frozen=True)
class Sampler(Method):
    """A method that gives chains. Point sites are fitted first, and held for all chains."""

    parallel = resumes = True

    @abstractmethod
    def sample(self, density: Density, run: Run) -> Samples:
        """Draw from a density that has no free point sites."""

    def prepare(self, model: BoundModel, run: Run) -> BoundModel:
        return free_scales(model)

    def check(self, model: BoundModel) -> None:
        super().check(model)
        name = type(self).__name__
        if reason := model.not_a_likelihood:
            raise UnsupportedError(
                f"{name} samples a posterior, and this model defines none: {reason}. Use "
                "method='map', 'ensemble' or 'svi'."
            )
        if not model.sites:
            raise UnsupportedError(
                f"The model has no latent site for {name} to sample. Give its parameters priors "
                "with pyro.sample, or use method='map'."
            )

    def run(self, density: Density, run: Run) -> Posterior:
        conditional, evaluations = density, 0
        if density.model.points and not density.fixed:
            points, evaluations = fit_points(density, run)
            conditional = density.holding(points)
            if density.model.stream:
                notice(f"Point sites may rest on a sample of {density.model.batch.n_rows:,} rows.")
        samples = self.sample(conditional, run)
        density.kernels.update(conditional.kernels)
        problems = samples.problems
        if samples.interrupted:
            if 0 in samples.z.shape[:2]:
                raise KeyboardInterrupt("Stopped during warm-up, so there are no draws to keep.")
            chains, draws = samples.z.shape[:2]
            problems += (
                f"Sampling was interrupted: {chains} × {draws} draws are kept. Fit again for all.",
            )
            warn(problems[-1])
        if not samples.z.isfinite().all():
            raise FitError(
                f"{type(self).__name__} gave draws that are not finite. Is the posterior proper?"
            )
        samples, dropped = _without_collapsed(conditional, samples)
        problems += dropped
        info = {"gradient_evaluations": evaluations + samples.evaluations, **samples.info}
        return Posterior(
            "chains",
            conditional.constrain(samples.z),
            points=dict(conditional.fixed),
            stats=samples.stats,
            info=info | {"interrupted": samples.interrupted},
            problems=problems,
        )


def starting_points(density: Density, chains: int, run: Run) -> tuple[Tensor, int]:
    """Random initial values, which for a net are then optimised: warm-up alone is too slow."""
    if density.model.kind.warm_start and not density.init:
        return net_starts(density, chains, run)
    whole = density.gradients.get(density.model.batch.n_rows)
    return density.start(chains, whole.is_finite if whole else None), 0


def fit_points(density: Density, run: Run) -> tuple[dict[str, Tensor], int]:
    """Values for the point sites, and the gradients that it took to find them.

    A net's are those of its start. Other models maximise a mean-field bound on the marginal
    likelihood, as the joint mode would shrink a point-valued prior scale to nothing.
    """
    if density.model.kind.warm_start:
        z, evaluations = net_starts(density, 1, run)
        return density.points(z[0]), evaluations
    # With the same standardised noise at every step, the bound is a smooth function to maximise.
    half = torch.randn(_EM_PARTICLES // 2, density.dim, dtype=torch.float64)
    noise = torch.cat([half, -half]) / half.square().mean(0).sqrt()
    latent = torch.arange(density.dim) < density.n_latent
    at = compile_gradient(density, 100 * _EM_PARTICLES).bind(density.start(1).repeat(len(noise), 1))

    def negative_bound(packed: np.ndarray) -> tuple[float, np.ndarray]:
        loc, log_sd = torch.from_numpy(packed).chunk(2)
        shift = noise * log_sd.exp() * latent
        at.z.copy_(loc + shift)
        at.evaluate()
        grad = torch.cat([at.grad.mean(0), ((at.grad * shift).mean(0) + 1) * latent])
        return -(at.value.mean() + log_sd[latent].sum()).item(), -grad.numpy()

    start = np.concatenate([at.z[0].double().numpy(), np.full(density.dim, -1.0)])
    best = minimise(negative_bound, start, 1000)
    loc = torch.from_numpy(best.x[: density.dim]).to(at.z.dtype)
    return density.points(loc), best.nfev * _EM_PARTICLES


def stuck_chains(log_prob: Tensor, step_size: Tensor, rejected: Tensor) -> Tensor:
    """``(chain,)`` of bool, from statistics ``(chain, time)``.

    A chain is stuck if most of its steps are rejected, if its step size has collapsed, or if its
    density lies far below the others', measured by how much they vary in time and among themselves.
    """
    level, step = log_prob.mean(1), step_size.mean(1)
    stuck = (rejected.mean(1) > 0.5) | ~level.isfinite()
    if (~stuck).sum() >= 3 and log_prob.shape[1] > 1:
        typical = level[~stuck].median()
        between = 1.48 * (level[~stuck] - typical).abs().median()
        spread = torch.hypot(between, log_prob[~stuck].std(1).median())
        stuck |= (level < typical - 8 * spread) | (step < step[~stuck].median() / 30)
    return stuck


def collapsed_chains(log_prior: Tensor, log_likelihood: Tensor) -> Tensor:
    """``(chain,)`` of bool, from ``(chain, time)``.

    A chain in the neck of a funnel has shrunk a learnt scale, and the weights with it. Against the
    chain that fits best, its prior density is far higher and its likelihood far lower, for a fifth
    of the time or more.
    """
    best = log_likelihood.mean(1).argmax()
    sinks = log_prior - log_prior[best].mean() > 4 * log_prior[best].std()
    misses = log_likelihood[best].mean() - log_likelihood > 6 * log_likelihood[best].std()
    return (sinks & misses).double().mean(1) > 0.2


def _without_collapsed(density: Density, samples: Samples) -> tuple[Samples, tuple[str, ...]]:
    """For a net whose prior has a centred scale: that is, a width that moves with other sites."""
    model, (chains, draws) = density.model, samples.z.shape[:2]
    if model.kind.droppable_chains is None or chains < 2 or draws < _JUDGED_DRAWS:
        return samples, ()
    with torch.no_grad():
        if not _is_centred(density, samples.z[0, 0], samples.z[1, 0]):
            return samples, ()
        every = -(-model.batch.n_rows // _JUDGED_ROWS)
        rows = model.batch.take(slice(None, None, every)) if model.independent_rows else None
        z = samples.z[:, torch.linspace(0, draws - 1, _JUDGED_DRAWS).long()].flatten(0, 1)
        prior, _, likelihood = map_draws(lambda one: density.terms(one, rows), z)
    collapsed = collapsed_chains(prior.view(chains, -1), likelihood.view(chains, -1))
    if not (count := int(collapsed.sum())):
        return samples, ()
    message = (
        f"The sampler dropped {count} of {chains} chains, in which a learnt prior scale collapsed "
        "and the net lost the data. A non-centred prior, such as uq.priors.Hierarchical(), "
        "avoids that."
    )
    kept = replace(
        samples,
        z=samples.z[~collapsed],
        stats={name: values[(~collapsed).numpy()] for name, values in samples.stats.items()},
        info=samples.info | {"dropped_chains": samples.info.get("dropped_chains", 0) + count},
    )
    if count > model.kind.droppable_chains * chains:
        return kept, (message,)
    notice(message)
    return kept, ()


def _is_centred(density: Density, first: Tensor, second: Tensor) -> bool:
    model = density.model
    draws = density.draw(first), density.draw(second)
    one, other = (model.trace(model.pinned(d), d, model.example).nodes for d in draws)
    return any(
        not torch.equal(*(at[name]["fn"].log_prob(one[name]["value"]) for at in (one, other)))
        for name in model.sites
    )


def report_stuck(
    restarted: list[int], dropped: list[int], chains: int, kind: ModelKind
) -> tuple[str, ...]:
    """Report restarted and dropped chains: as a problem if that may hide a mode, or is common."""
    done = [
        f"{verb} {len(which)} of {chains} chains ({', '.join(map(str, which))})"
        for verb, which in (("restarted", restarted), ("dropped", dropped))
        if which
    ]
    if not done:
        return ()
    message = f"The sampler {' and '.join(done)}: stuck, or far below the others in density."
    if kind.droppable_chains is not None and len(dropped) <= kind.droppable_chains * chains:
        notice(message)
        return ()
    return (f"{message} The posterior may have other modes. Compare with method='nuts'.",)
