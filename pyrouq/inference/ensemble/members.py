"""Training an ensemble's members: together on the same rows, or each on rows of its own."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np
import torch
from pyro import poutine
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.density import Density, compile_gradient
from pyrouq.density.shifted import Shifted, with_offsets
from pyrouq.errors import FitError, UnsupportedError
from pyrouq.inference.heldout import as_draws, reweighed
from pyrouq.inference.method import Run
from pyrouq.inference.optimize import default_batch_size, find_modes
from pyrouq.inference.pretrained import all_outputs, is_net
from pyrouq.protocols import BoundModel, Draw, Outputs
from pyrouq.runtime.isolation import isolated, validation
from pyrouq.runtime.jobs import map_jobs
from pyrouq.runtime.torch_internals import tensors_in

_STAGE = "_stage{}."


@dataclass
class Members:
    """Makes members, and counts the work.

    Attributes
    ----------
    density, objective
        The plain density, and the one that is climbed.
    stages
        How many fits are summed in a member.
    """

    density: Density
    objective: Density
    run: Run
    bootstrap: bool
    stages: int
    rate: float | None
    batch_size: int | None
    evaluations: int = 0
    converged: bool = True
    losses: np.ndarray = field(default_factory=lambda: np.zeros(0))

    def train(self, count: int, steps: int | None) -> dict[str, Tensor]:
        """``(member, ...)`` for each site of each stage."""
        if not self.bootstrap and self.stages == 1:
            return as_draws(self.density, self._modes(self.objective, count, steps, count))
        members = self._apart(count, steps)
        self.evaluations += sum(int(member.pop("_evaluations")) for member in members)
        self.converged &= all([bool(member.pop("_converged")) for member in members])  # noqa: C419
        self.losses = [member.pop("_losses") for member in members][-1].numpy()
        device = tensors_in(self.density.model.batch)[0].device  # A checkpoint's are on the CPU.
        return {name: torch.cat([one[name].to(device) for one in members]) for name in members[0]}

    def prepare(self, calls: int, density: Density | None = None) -> None:
        """Compile for all the work to come, where no one part of it would repay that."""
        compile_gradient(density or self.objective, calls, self._rows_in_a_step)

    @property
    def _rows_in_a_step(self) -> int | None:
        model = self.density.model
        usual = None if model.identifiable else default_batch_size(model.batch.n_rows)
        return self.batch_size or usual

    def _apart(self, count: int, steps: int | None) -> list[dict[str, Tensor]]:
        """Each member is a job with its own seed. The checkpoint keeps those that are finished."""
        run, seeds = self.run, torch.randint(2**31, (count,)).tolist()
        slots = [run.checkpoint.slot(seed, steps) for seed in seeds]
        members = [{k: torch.tensor(v) for k, v in slot.saved.items()} for slot in slots]
        left = [i for i, member in enumerate(members) if not member]
        maker = replace(self, run=Run(run.seed, run.progress))
        if run.executor is not None:
            plain, climbed = (replace(d, kernels={}) for d in (self.density, self.objective))
            maker = replace(maker, density=plain, objective=climbed, run=Run(run.seed))

        def keep(number: int, member: dict[str, Tensor]) -> None:
            members[left[number]] = member
            slots[left[number]].save(member)

        map_jobs(partial(maker._job, steps, count), [seeds[i] for i in left], run.executor, keep)
        return members

    def _job(self, steps: int | None, count: int, seed: int) -> dict[str, Tensor]:
        self.evaluations, self.converged = 0, True
        with isolated(seed, self.density.model.dtype), poutine.block(), validation(False):
            member = self._one(steps, count)
        done = {"_evaluations": self.evaluations, "_converged": self.converged}
        return member | {k: torch.tensor(v) for k, v in (done | {"_losses": self.losses}).items()}

    def _one(self, steps: int | None, count: int) -> dict[str, Tensor]:
        model, n = self.density.model, self.density.model.batch.n_rows
        times = torch.randint(n, (n,)).bincount(minlength=n) if self.bootstrap else None
        with nullcontext() if times is None else reweighed(model, times):
            z = self._modes(self.objective, 1, steps, count)
            member = as_draws(self.density, z)
            for stage in range(1, self.stages):
                later, offsets = self._later_stages
                latest = all_outputs(model, self.density.draw(z[0]))
                offsets.copy_(latest if stage == 1 else offsets + latest)
                z = self._modes(later, 1, steps, count)
                prefix = _STAGE.format(stage)
                member |= {prefix + k: v for k, v in as_draws(self.density, z).items()}
        return member

    @cached_property
    def _later_stages(self) -> tuple[Density, Tensor]:
        density = self.density
        offsets = 0 * all_outputs(density.model, density.draw(density.start(1)[0]))
        model = with_offsets(density.model, offsets)
        return Shifted(model, density.compile, kernels=density.kernels), offsets

    def _modes(self, density: Density, starts: int, steps: int | None, count: int) -> Tensor:
        self.prepare(count * (steps or 150), density)
        modes = find_modes(
            density,
            starts,
            replace(self.run, seed=int(torch.randint(2**31, ()))),
            steps=steps,
            rate=self.rate,
            batch_size=self._rows_in_a_step,
            jacobian=False,
            # Nets that settle shrink their noise around the rows that they pass through, all
            # alike. At a constant rate they keep apart, and keep the noise of their own jitter.
            settle=not is_net(density.model),
        )
        if not (modes.z.isfinite().all() and np.isfinite(modes.losses[-1]).all()):
            raise FitError("A member left the finite numbers. Lower Ensemble(learning_rate=...).")
        self.evaluations += modes.evaluations
        self.losses, self.converged = modes.losses.mean(1), self.converged and modes.converged
        return modes.z


def summed(model: BoundModel, stages: int) -> Outputs | None:
    """The outputs of a boosted member: the sum of its stages'. None for a member of one stage."""
    if stages == 1:
        return None

    def outputs(draw: Draw, batch: Batch) -> Tensor:
        total = model.outputs(draw, batch)
        for prefix in map(_STAGE.format, range(1, stages)):
            own = {k.removeprefix(prefix): v for k, v in draw.items() if k.startswith(prefix)}
            if not own:
                raise UnsupportedError(
                    "A boosted member is a sum of nets, and this draw holds only the first. Use "
                    "fit.predict."
                )
            total = total + model.outputs(own, batch)
        return total

    return outputs
