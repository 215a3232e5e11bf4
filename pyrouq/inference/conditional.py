"""Training a net's mean given its noise, and its noise given its mean.

The joint mode of a flexible net is a poor place: it fits some rows closely, shrinks their noise,
and so fits them closer still. Here the mean is trained under the noise that the pilot found, and
the noise on the residuals that a posterior draw of the mean would leave.

Even so a mode fits noisy rows more closely than the posterior's mean does, as it pays nothing for
being narrow. Under our own prior, the likelihood's weight is lowered until it no longer does: the
discrepancy principle of inverse problems.

The scale of group effects has no useful mode either, and stays by the pilot's.

With `perturb`, the optimum is itself about a posterior draw, and exactly one for a linear model
with known noise: the targets get fresh noise, and the prior is centred on a draw from it
(Bardsley et al. 2014; Pearce et al. 2020). Its noise would still follow chance patterns in the
residuals, and be the same in every member. So a noise that varies by row takes the likelihood's
lowered weight too, and with the rest of the weight is drawn towards that of one pilot draw.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pyrouq.compiler import Density, compile_gradient
from pyrouq.compiler.density import split_log_density
from pyrouq.compiler.shifted import terms_at
from pyrouq.core import handlers
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.errors import notice
from pyrouq.inference.fisher import fisher
from pyrouq.inference.holdout import reweightable
from pyrouq.inference.method import Run
from pyrouq.inference.nets import entries, has_default_prior, log_likelihood, noise_direction
from pyrouq.inference.optimize import Adam, Modes, adam, default_batch_size
from pyrouq.inference.pilot import Pilot
from pyrouq.protocols import BoundModel
from pyrouq.protocols.abilities import group_scales, layers_of

STEPS, RATE = 1500, 0.02
_ROUNDS, _ROUGH_STEPS = 10, 500
# The share of `gap` that a member may gain on noisy targets. With all of it, members overfit.
_GAP_ALLOWED = 0.5
_PLAY = 0.05  # The sd of a log scale about the value that it is held at.
_GAIN = 4.0  # The change in the log weight for each nat a row of excess fit.


def separates(model: BoundModel) -> bool:
    """Whether the net gives classes, or a mean for each target and otherwise only noise."""
    if not (layers_of(model) and model.independent_rows) or model.not_a_likelihood:
        return False
    if model.target.classes:
        return True
    width, direction = (
        model.outputs(model.central_draw, model.example).shape[1],
        noise_direction(model),
    )
    return width - (0 if direction is None else int(direction.count_nonzero())) == len(
        model.target.names
    )


@dataclass(frozen=True, eq=False, kw_only=True)
class Conditional(Density):
    """The objective. Its rows have the extras "pilot", "jitter" and "spread", each ``(row, k)``.

    A member's also have "drawn", its pilot draw's outputs, and "pull": one row's information about
    each output in `varying`.

    Attributes
    ----------
    noise
        ``(k,)``: 1 for each output that sets the noise, and 0 for a mean. None with no such output.
    varying
        As `noise`, for those that differ between rows. Only for members.
    anchor
        ``(dim,)``: how many of its sds each normal prior is moved by.
    weight
        ``()``: of the likelihood that trains the mean.
    centre, gap
        The pilot's mean outputs ``(row, k)``, and how much better they fit a row than its draws do.
    target_sd, weights, sampled
        What `perturb` goes by: any additive noise ``(row, k)``, the rows' own weights, and the
        pilot's outputs ``(draw, row, k)``.
    scales, sampled_scales
        By site, the log scales of group effects: those that are held, and the pilot's draws.
    """

    noise: Tensor | None = field(repr=False)
    varying: Tensor | None = field(default=None, repr=False)
    anchor: Tensor = field(repr=False)
    weight: Tensor = field(default_factory=lambda: torch.ones((), dtype=torch.float64))
    centre: Tensor = field(repr=False)
    gap: float
    target_sd: Tensor | None = field(default=None, repr=False)
    weights: Tensor = field(repr=False)
    sampled: Tensor = field(repr=False)
    scales: dict[str, Tensor] = field(repr=False)
    sampled_scales: dict[str, Tensor] = field(repr=False)

    @classmethod
    def of(
        cls, density: Density, pilot: Pilot, *, members: bool = False, every: int = 1
    ) -> "Conditional":
        """From one in `every` of the pilot's draws. Only `members` may be perturbed.

        The model must be one that `separates`.
        """
        _ = density.model.example, density.model.sites  # Cache these from rows with no extras.
        model, direction = reweightable(density).model, noise_direction(density.model)
        anchor, weights = torch.zeros(density.dim, dtype=model.dtype), model.batch.weights
        assert weights is not None
        outputs = pilot.outputs(every)
        centre = outputs.mean(0)
        typical = map_draws(lambda one: log_likelihood(model, one), outputs).median()
        gap = float((log_likelihood(model, centre) - typical) / weights.sum())
        own: dict[str, Any] = {"noise": None, "anchor": anchor, "weights": weights.clone()}
        if direction is not None:
            noise = own["noise"] = direction.abs()
            spread = outputs.std(0) * (1 - noise)
            rows = model.batch.with_extras(pilot=centre, jitter=0 * centre, spread=spread)
            if members:
                information = fisher(model, centre, model.batch).diagonal(dim1=1, dim2=2)
                own["target_sd"] = _additive_noise(model, centre, information, 1 - noise)
                own["varying"] = noise * (outputs[0] != outputs[0, 0]).any(0)
                each = (information / weights[:, None]).nan_to_num(0.0, 0.0).to(centre)
                rows = rows.with_extras(drawn=centre.clone(), pull=each * own["varying"])
            model = copy.copy(model)
            object.__setattr__(model, "batch", rows)
        own |= {"centre": centre, "gap": gap, "sampled": outputs}
        logs = {name: pilot.draws(every)[name].log() for name in group_scales(model)}
        own |= {"sampled_scales": logs, "scales": {k: v.mean(0) for k, v in logs.items()}}
        return cls(model, density.compile, kernels=density.kernels, **own)

    def modes(
        self, count: int, run: Run, batch_size: int | None = None, steps: int | None = None
    ) -> Modes:
        """The optimum from each of `count` random starts. On the way, `weight` is set."""
        steps = steps or STEPS
        size = batch_size or default_batch_size(self.model.batch.n_rows)
        gradient, tuned = compile_gradient(self, count * steps, size), has_default_prior(self.model)
        with Adam(gradient, self.start(count), run.seeds(count, 8), steps=steps) as optimizer:
            for _ in range(_ROUNDS):
                optimizer.advance(-(-2 * steps // (3 * _ROUNDS)), rate=RATE)
                if tuned:
                    change = (-_GAIN * self._excess(optimizer.state.previous)).clamp(-1, 1)
                    self.weight.mul_(change.nan_to_num(0.0).exp()).clamp_(max=1)
        last = adam(gradient, optimizer.state.previous, run, -(-steps // 3), RATE / 2)
        return replace(last, evaluations=last.evaluations + optimizer.evaluations)

    def rough_modes(self, count: int, run: Run) -> Modes:
        """A third of the way to `modes`, with `weight` as it is: enough for a guide's starts."""
        size = default_batch_size(self.model.batch.n_rows)
        gradient = compile_gradient(self, count * _ROUGH_STEPS, size)
        return adam(gradient, self.start(count), run, _ROUGH_STEPS, RATE)

    def mention_weight(self) -> None:
        if (weight := float(self.weight)) < 0.95:
            notice(
                f"The net's modes fit its rows more closely than the posterior does, so they are "
                f"sought with the likelihood weighted by {weight:.2g}. A prior= of your own is "
                "fitted as it is."
            )

    def _excess(self, z: Tensor) -> Tensor:
        """How much more closely these nets' means fit a row than they should, in nats.

        That is as the pilot's mean does. On perturbed targets a posterior draw gains up to `gap`.
        """
        model, batch = self.model, self.model.batch

        def fit(outputs: Tensor) -> Tensor:
            return log_likelihood(model, self._for_mean(outputs, batch)) / self.weights.sum()

        with torch.no_grad():
            fits = map_draws(lambda at: fit(model.outputs(self.draw(at), batch)), z, len(z))
        allowed = self.gap * (1 if self.target_sd is None else _GAP_ALLOWED)
        return fits.median() - fit(self.centre) - allowed * self.anchor.any()

    def start(self, chains: int, is_finite: Callable[[Tensor], bool] | None = None) -> Tensor:
        """Once perturbed, at the anchors: a prior's pull is too weak to bring weights there."""
        if is_finite is None and (whole := self.gradients.get(self.model.batch.n_rows)):
            is_finite = whole.is_finite
        z, nodes = super().start(chains, is_finite), self.model.example_trace.nodes
        if not self.anchor.any():
            return z
        values = self.layout.split(self.anchor)
        for name in self.model.sites:
            if isinstance(fn := handlers.unwrapped(nodes[name]["fn"]), torch.distributions.Normal):
                z[:, entries(self, [name])] = (fn.loc + fn.scale * values[name]).flatten().to(z)
        return z

    def perturb(self) -> None:
        """Make it one member's objective, for the gradients that are bound from now on.

        Classes, counts and amounts take no added noise, so their rows get the random weights of the
        Bayesian bootstrap. A row that counts w times has the sum of w such weights.
        """
        batch = self.model.batch
        self.anchor.normal_()
        for name, logs in self.sampled_scales.items():
            self.scales[name].copy_(logs[torch.randint(len(logs), ())])
        if self.noise is not None:
            batch.extras["spread"].zero_()
            batch.extras["drawn"].copy_(self.sampled[torch.randint(len(self.sampled), ())])
        if self.target_sd is None:
            assert batch.weights is not None
            drawn = torch.distributions.Gamma(self.weights.clamp_min(1e-6), 1.0).sample()
            batch.weights.copy_(drawn * (self.weights > 0))
        else:
            batch.extras["jitter"].normal_().mul_(self.target_sd)

    def terms(self, z: Tensor, batch: Batch | None = None) -> tuple[Tensor, Tensor, Tensor]:
        batch = self.model.batch if batch is None else batch
        apart = self.noise is not None and "pilot" in batch.extras
        trace, log_jacobian = self._run(z, batch.take(slice(1)) if apart else batch)
        weights = None if apart else batch.weights
        prior, likelihood = split_log_density(trace, self.model.is_row_term, weights)
        sites = {name: trace.nodes[name] for name in self.model.sites}
        anchors = self.layout.split(self.anchor)
        for name, site in sites.items():
            if isinstance(fn := handlers.unwrapped(site["fn"]), torch.distributions.Normal):
                prior = prior + ((site["value"] - fn.loc) / fn.scale * anchors[name]).sum().double()
        for name, held in self.scales.items():
            prior = (
                prior - ((sites[name]["value"].log() - held) / _PLAY).square().sum().double() / 2
            )
        if apart:
            draw = {name: site["value"] for name, site in sites.items()} | self.points(z)
            return prior, log_jacobian, self._in_turn(self.model.outputs(draw, batch), batch)
        return prior, log_jacobian, self.weight * likelihood

    def _for_mean(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Means against perturbed targets, beside the pilot's noise."""
        if self.noise is None:
            return outputs
        given = batch.extras
        return (1 - self.noise) * (outputs + given["jitter"]) + self.noise * given["pilot"]

    def _in_turn(self, outputs: Tensor, batch: Batch) -> Tensor:
        assert self.noise is not None
        weight, moving = self.weight.to(outputs.dtype), self.noise
        if self.varying is not None:
            moving = moving - (1 - weight) * self.varying
        for_noise = (1 - moving) * outputs.detach() + moving * outputs
        sides = (for_noise + sign * batch.extras["spread"] for sign in (-1, 1))
        terms = sum(terms_at(self.model, side, batch) for side in sides) / 2
        for_mean = terms_at(self.model, self._for_mean(outputs, batch), batch)
        terms = terms + weight * for_mean
        if self.varying is not None:
            off = batch.extras["pull"] * (outputs - batch.extras["drawn"]).square()
            terms = terms - (1 - weight) * off.sum(-1) / 2
        return (terms if batch.weights is None else terms * batch.weights).sum().double()


def _additive_noise(
    model: BoundModel, centre: Tensor, information: Tensor, means: Tensor
) -> Tensor | None:
    """``(row, k)``: what one row says of its `means`, as an sd. None unless they are y's own.

    Through a link such as the log, noise in the outputs would bias the mean of y.
    """
    sd = information.rsqrt().nan_to_num(0.0, 0.0).to(centre) * means
    low, middle, high = (model.component(centre + s * sd, model.batch).mean() for s in (-1, 0, 1))
    bend = (low + high - 2 * middle).abs() / (high - low).abs()
    return sd if bend.nanmedian() < 0.02 else None
