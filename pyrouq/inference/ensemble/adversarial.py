"""Adversarial smoothing (Lakshminarayanan, Pritzel and Blundell 2017)."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from pyrouq.data.batch import Batch
from pyrouq.density import Density


@dataclass(frozen=True, eq=False, kw_only=True)
class Adversarial(Density):
    """Each row counts half as it is, and half moved by ±`reach` the way that hurts it most."""

    reach: Tensor = field(repr=False)

    def terms(self, z: Tensor, batch: Batch | None = None) -> tuple[Tensor, Tensor, Tensor]:
        batch = self.model.batch if batch is None else batch
        with torch.enable_grad():
            x = batch.x.detach().requires_grad_()
            prior, log_jacobian, clean = super().terms(z, batch._replace(x=x))
            (slope,) = torch.autograd.grad(clean, x, retain_graph=True)
        moved = batch.x - self.reach * ((slope > 0).to(x.dtype) - (slope < 0).to(x.dtype))
        return prior, log_jacobian, (clean + super().terms(z, batch._replace(x=moved))[2]) / 2
