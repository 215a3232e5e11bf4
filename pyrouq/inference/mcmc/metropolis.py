"""Metropolis: a random walk, or the user's own proposal."""

import math
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from pyrouq.compiler import Density, compile_gradient
from pyrouq.core.isolation import isolated
from pyrouq.core.settings import require_counts, require_positive
from pyrouq.data.batch import Batch
from pyrouq.data.limits import require_room_for_draws
from pyrouq.errors import InputError, notice
from pyrouq.inference.chains import Chains, Segment, Snapshot
from pyrouq.inference.mcmc import hastings
from pyrouq.inference.mcmc.sampler import Sampler, Samples, starting_points
from pyrouq.inference.method import Run

_DENSE_UP_TO = 50
_WINDOWS = (0.05, 0.05, 0.1, 0.2, 0.45)  # Of warm-up. The rest tunes the last scale alone.


@dataclass(frozen=True, eq=False)
class _ValueOnly(Density):
    """Its gradient is zero, so compiled code has no backward pass, which would be most of it."""

    def terms(self, z: Tensor, batch: Batch | None = None) -> tuple[Tensor, Tensor, Tensor]:
        prior, log_jacobian, likelihood = super().terms(z.detach(), batch)
        return prior + 0 * z.sum(), log_jacobian, likelihood


class State(NamedTuple):
    proposal: Tensor
    z: Tensor
    log_prob: Tensor
    shape: Tensor  # A Cholesky factor of the proposal's covariance, or for many sites its diagonal.
    log_scale: Tensor
    learning: Tensor  # How fast the scale adapts: 0 while draws are kept.
    accepted: Tensor  # The sum of the acceptance probabilities.


def step(state: State, log_prob: Tensor, _: Tensor, noise: Tensor) -> State:
    """Accept with probability min(1, p(new) / p(old)): a symmetric proposal's own ratio is 1."""
    log_ratio = (log_prob - state.log_prob).where(log_prob.isfinite(), -torch.inf)
    accept_prob = log_ratio.clamp(max=0).exp().to(noise.dtype)
    accept = (1 + torch.erf(noise[-1] / math.sqrt(2))) / 2 < accept_prob
    z = state.proposal.where(accept, state.z)
    # The best rate is 0.44 in one dimension, and falls to 0.234 (Gelman, Roberts and Gilks 1996).
    log_scale = state.log_scale + state.learning * (accept_prob - 0.234 - 0.206 / len(z))
    move = state.shape @ noise[:-1] if state.shape.ndim == 2 else state.shape * noise[:-1]
    return state._replace(
        proposal=z + log_scale.exp() * move,
        z=z,
        log_prob=log_prob.where(accept, state.log_prob),
        log_scale=log_scale,
        accepted=state.accepted + accept_prob,
    )


@dataclass(frozen=True)
class Metropolis(Sampler, stored_as="inference.Metropolis"):
    """Random-walk Metropolis (Metropolis et al. 1953) in unconstrained space.

    Warm-up learns the proposal's covariance (Haario, Saksman and Tamminen 2001). The steps needed
    for a draw grow with the number of sites, so on a net it hardly moves: use `NUTS` or `MCLMC`.

    Parameters
    ----------
    chains, draws, warmup
        Each draw, and each unit of warm-up, is `thin` steps.
    thin
        By default 4 for each latent value, and from 5 to 100; or 1 with a `proposal`.
    step_size
        A fixed sd for every coordinate of the proposal, in place of what warm-up would learn.
    proposal
        In place of the random walk, a function from a dict of the sites' values to a dict of
        distributions for their next values, on the sites' own scales. It need not be symmetric:
        Hastings's (1970) correction is applied. Each step runs the model in Python.

    Examples
    --------
    >>> import pyro, pyro.distributions as dist, pyrouq as uq
    >>> def model():
    ...     pyro.sample("level", dist.Normal(3.0, 1.0))
    >>> round(uq.fit(model, method="metropolis", seed=0).posterior["level"].mean().item())
    3
    """

    chains: int = 4
    draws: int = 1000
    warmup: int = 1000
    thin: int | None = None
    step_size: float | None = None
    proposal: hastings.Proposal | None = None

    name = "metropolis"
    follows_gradient, accepts_or_rejects = False, True

    def __post_init__(self) -> None:
        require_counts(self, "chains", "draws", "warmup", "thin")
        require_positive(self, "step_size")
        if self.proposal is not None and (self.step_size or not callable(self.proposal)):
            raise InputError(
                "proposal= is a function from the sites' values to their next distributions, and "
                "takes no step_size=."
            )

    def sample(self, density: Density, run: Run) -> Samples:
        if self.proposal is not None:
            return self._sample_by(self.proposal, density, run)
        dim, n = density.dim, self.chains
        thin = self.thin or min(max(5, 4 * dim), 100)
        total = (self.warmup + self.draws) * thin
        require_room_for_draws(n * self.draws, dim)
        values = _ValueOnly(density.model, density.compile, density.fixed, density.kernels)
        gradient = compile_gradient(values, n * total)
        z, evaluations = starting_points(density, n, run)
        shape = torch.eye(dim).repeat(n, 1, 1) if dim <= _DENSE_UP_TO else torch.ones(n, dim)
        scalar = z.new_zeros(n)
        log_scale = scalar + math.log(self.step_size or 0.1)
        first = z.clone(), z.clone(), scalar.double() - torch.inf, shape.to(z), log_scale
        state = State(*first, scalar.clone(), scalar.clone())
        chains = Chains(gradient, step, state, run.seeds(n), steps=total, noise_size=dim + 1)
        kept: list[Snapshot] = []
        interrupted = False
        with chains, run.progress.bar("Metropolis", total) as bar:
            try:
                left = self.warmup
                for share in () if self.step_size else _WINDOWS:
                    left -= (count := int(share * self.warmup))
                    plan = [Segment(thin, {"learning": 0.2})] * count
                    _adapt_proposal(state, [s[0] for s in chains.follow(plan, ["z"], run, bar)])
                plan = [Segment(left * thin, {"learning": 0 if self.step_size else 0.03}, False)]
                plan += [Segment(thin, {"learning": 0, "accepted": 0})] * self.draws
                kept.extend(chains.follow(plan, ["z", "log_prob", "accepted"], run, bar))
            except KeyboardInterrupt:
                interrupted = True
        if not kept:
            return Samples.none()
        draws, log_prob, accepted = (torch.stack(part, 1) for part in zip(*kept, strict=True))
        stats = {
            "lp": log_prob.numpy(force=True),
            "acceptance_rate": accepted.numpy(force=True) / thin,
        }
        info = {"acceptance_rate": float(accepted.mean()) / thin, "thin": thin}
        return Samples(draws, evaluations + chains.evaluations, stats, info, (), interrupted)

    def _sample_by(self, proposal: hastings.Proposal, density: Density, run: Run) -> Samples:
        n, thin = self.chains, self.thin or 1
        total = n * (self.warmup + self.draws) * thin
        require_room_for_draws(n * self.draws, density.dim)
        if run.executor is not None or run.checkpoint.path is not None:
            notice("Chains with a proposal of your own use no executor= and no checkpoint=.")
        starts, evaluations = starting_points(density, n, run)
        z, stats = starts.new_empty(n, self.draws, density.dim), torch.empty(2, n, self.draws)
        with torch.no_grad(), run.progress.bar("Metropolis", n * self.draws) as bar:
            for c, seed in enumerate(run.seeds(n)):
                with isolated(seed, density.model.dtype):
                    steps = hastings.chain(density, proposal, starts[c])
                    steps, last = islice(steps, self.warmup * thin, None), None
                    for d in range(self.draws):
                        path, log_probs, accepts = zip(*islice(steps, thin), strict=True)
                        z[c, d] = z[c, d - 1] if path[-1] is last else density.unconstrain(path[-1])
                        stats[0, c, d], stats[1, c, d] = log_probs[-1], sum(accepts) / thin
                        last = path[-1]
                        bar.update(1)
        named = {"lp": stats[0].numpy(), "acceptance_rate": stats[1].numpy()}
        info = {"acceptance_rate": float(stats[1].mean()), "thin": thin}
        return Samples(z, evaluations + total, named, info)


def _adapt_proposal(state: State, draws: list[Tensor]) -> None:
    """Give each chain's proposal the covariance of its path, shrunk a little to the diagonal."""
    if len(draws) < 10:
        return
    path = torch.stack(draws[len(draws) // 4 :], 1).double()
    centred, dim = path - path.mean(1, keepdim=True), path.shape[-1]
    variance = centred.square().mean(1)
    shape = variance.sqrt()
    if state.shape.ndim == 3:
        ridge = torch.diag_embed(variance * dim / path.shape[1] ** 1.5 + 1e-300)
        shape = torch.linalg.cholesky_ex(centred.mT @ centred / path.shape[1] + ridge)[0]
    moved = (variance > 0).all(1)
    state.shape[moved] = shape[moved].to(state.shape)
    state.log_scale[moved] = math.log(2.38 / dim**0.5)
