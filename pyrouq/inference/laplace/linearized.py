"""A model's outputs as a function of the unconstrained vector, and their tangent at the mode."""

from collections.abc import Callable, Sequence

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import biject_to

from pyrouq.compiler import Density
from pyrouq.core.cached import cached_property
from pyrouq.core.isolation import validation
from pyrouq.core.torch_internals import map_tensors, tensors_in
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.inference.laplace.gaussian import Gaussian
from pyrouq.inference.restarts import RESTART
from pyrouq.protocols import Draw
from pyrouq.protocols.abilities import layers_of

_KEPT_JACOBIAN = 2**26  # Floats.
_JACOBIAN_AT_ONCE = 2**22


class Linearized:
    """f(mode) + J (z − mode), as a function of one draw (Immer, Korzepa and Bauer 2021).

    Parameters
    ----------
    density
        With every point site held.
    """

    def __init__(self, density: Density, mode: Tensor) -> None:
        self.density, self.model, self.mode = density, density.model, mode
        with poutine.block(), validation(False), torch.no_grad():
            self.trace = density._run(mode, self.few_rows)[0]
        nodes = self.trace.nodes
        self.transforms = {name: biject_to(nodes[name]["fn"].support) for name in self.model.sites}
        self._last: tuple[Batch, Tensor, Tensor] | None = None

    @cached_property
    def few_rows(self) -> Batch:
        batch = self.model.batch
        return batch.take(slice(2)) if self.model.independent_rows else batch

    def constrain(self, z: Tensor) -> dict[str, Tensor]:
        """``(..., dim)`` as latent sites, without running the model."""
        return {name: self.transforms[name](v) for name, v in self.density.layout.split(z).items()}

    def outputs(self, z: Tensor, batch: Batch) -> Tensor:
        """``(row, k)`` of the model itself."""
        return self.model.outputs({**self.density.fixed, **self.constrain(z)}, batch)

    def jacobian(self, batch: Batch, index: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The outputs ``(row, k)``, and their slopes ``(row, k, entry)`` in z or in z[index]."""

        def of(rows: Batch) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
            def both(part: Tensor) -> tuple[Tensor, Tensor]:
                z = part if index is None else self.mode.index_put((index,), part)
                outputs = self.outputs(z, rows)
                return outputs, outputs

            return both

        at = self.mode if index is None else self.mode[index]
        if not self.model.independent_rows:
            return _slopes(of(batch), at)[::-1]

        def one(row: Batch) -> tuple[Tensor, Tensor]:
            row = map_tensors(lambda t: t[None], row)._replace(shared=batch.shared)
            slopes, outputs = torch.func.jacrev(of(row), has_aux=True)(at)
            return outputs[0], slopes[0]

        tensors, rebuild = _tensors_only(batch._replace(shared=None))
        try:
            with validation(False):
                return torch.vmap(lambda *row: one(rebuild(row)), randomness="same")(*tensors)
        except (RuntimeError, ValueError):  # Recurrent layers have no batching rule.
            pairs = [_slopes(of(batch.take(slice(i, i + 1))), at) for i in range(batch.n_rows)]
            return torch.cat([p[1] for p in pairs]), torch.cat([p[0] for p in pairs])

    def rows_at_once(self, entries: int) -> int:
        """So that a Jacobian in this many entries stays small."""
        return max(1, min(512, _JACOBIAN_AT_ONCE // (self.width * max(entries, 1))))

    @cached_property
    def width(self) -> int:
        with torch.no_grad():
            return self.outputs(self.mode, self.few_rows).shape[-1]

    def unconstrain(self, draw: Draw) -> Tensor:
        parts = [to.inv(draw[name]).reshape(-1) for name, to in self.transforms.items()]
        return torch.cat(parts).to(self.mode)

    def __call__(self, draw: Draw, batch: Batch) -> Tensor:
        shift = self.unconstrain(draw) - self.mode
        if self._worth_keeping(batch):
            centre, slopes = self._tangent(batch)
            return centre + (slopes @ shift).view(centre.shape)
        return self.along(self.mode, shift, batch)

    def along(self, mode: Tensor, shift: Tensor, batch: Batch) -> Tensor:
        """f(mode) + J shift, with no Jacobian formed."""
        try:
            centre, change = torch.func.jvp(lambda z: self.outputs(z, batch), (mode,), (shift,))[:2]
        except NotImplementedError:  # No forward-mode rule: go backward twice.
            centre, change = torch.autograd.functional.jvp(
                lambda z: self.outputs(z, batch), mode, shift
            )
        return centre + change

    def _worth_keeping(self, batch: Batch) -> bool:
        """With the Jacobian at hand, a draw costs one product, and the net does not run again."""
        small = batch.n_rows * self.width * len(self.mode) <= _KEPT_JACOBIAN
        return self.plain and small and batch.n_rows > 0

    @cached_property
    def plain(self) -> bool:
        """Whether the model is a net that draws no random numbers of its own."""
        return self.model.independent_rows and bool(layers_of(self.model))

    def _tangent(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if self._last is None or self._last[0] is not batch:
            self._last, size = None, self.rows_at_once(len(self.mode))
            parts = map(self.jacobian, batch.chunks(size))
            centre, slopes = (torch.cat(part) for part in zip(*parts, strict=True))
            self._last = batch, centre, slopes.flatten(0, 1)
        return self._last[1:]


class LinearizedMixture:
    """Each draw goes through the tangent at the centre of the Gaussian that it came from."""

    def __init__(self, density: Density, gaussians: Sequence[Gaussian]) -> None:
        self.net, self.gaussians = Linearized(density, gaussians[0].mode), gaussians
        self.modes = torch.stack([gaussian.mode for gaussian in gaussians])

    def __call__(self, draw: Draw, batch: Batch) -> Tensor:
        z, which = self.net.unconstrain(draw), draw.get(RESTART)
        if which is None:  # A draw that came through Pyro has its sites alone.
            which = torch.stack([g.log_prob(g.whiten(z)) for g in self.gaussians]).argmax()
        mode = (torch.arange(len(self.modes)) == which).to(z) @ self.modes
        return self.net.along(mode, z - mode, batch)


def _slopes(fn: Callable[[Tensor], tuple[Tensor, Tensor]], at: Tensor) -> tuple[Tensor, Tensor]:
    """The Jacobian and the value, by plain autograd."""
    with torch.enable_grad():
        at = at.detach().requires_grad_()
        outputs = fn(at)[0]
        flat, every = outputs.flatten(), torch.arange(outputs.numel(), device=at.device)

        def slope(which: Tensor) -> Tensor:
            return torch.autograd.grad(flat, at, (every == which).to(flat), retain_graph=True)[0]

        return map_draws(slope, every).view(*outputs.shape, -1), outputs.detach()


def _tensors_only(batch: Batch) -> tuple[list[Tensor], Callable[..., Batch]]:
    """`vmap` takes no None, so it gets the tensors and a way to put them back."""

    def rebuild(tensors: tuple[Tensor, ...]) -> Batch:
        pending = iter(tensors)
        return map_tensors(lambda _: next(pending), batch)

    return tensors_in(batch), rebuild
