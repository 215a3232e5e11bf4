"""Classification with Gaussian noise on the logits."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyro.distributions as dist
import torch
import xarray as xr
from torch import Tensor
from torch.nn.functional import softplus

from pyrouq.data.batch import Batch
from pyrouq.errors import InputError
from pyrouq.heads.classes import LabelHead
from pyrouq.heads.nodes import normal_nodes
from pyrouq.protocols import ROW, Component, FromDistribution
from pyrouq.runtime.settings import require_counts


@dataclass(frozen=True, eq=False)
class GaussianLogits(LabelHead):
    """p(y) = E softmax(z), z ~ Normal(μ(x), σ(x)): the sampling softmax of Kendall and Gal (2017).

    It needs two outputs for each class: all the means, then all the raw sds. The log is taken
    after the average, and the logits' noise counts as aleatoric.

    Parameters
    ----------
    classes
        The labels, in the order of the net's outputs.
    samples
        How many fixed quasi-random values of z to average over.

    Examples
    --------
    >>> GaussianLogits().bind(["a", "b", "c"]).n_outputs
    6
    """

    samples: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        require_counts(self, "samples", least=2)

    @property
    def n_outputs(self) -> int:
        return 2 * self.n_classes

    @cached_property
    def _nodes(self) -> Tensor:
        return normal_nodes(self.samples, self.n_classes)

    def distribution(self, outputs: Tensor) -> Any:
        return self.component(outputs, Batch()).distribution()

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        mean, raw_sd = outputs.chunk(2, -1)
        sd = softplus(raw_sd)
        logits = _sampling_softmax(mean, sd, self._nodes.to(mean.dtype))
        return _NoisyLogits(dist.Categorical(logits=logits), mean, sd)

    @staticmethod
    def logit_entropies(pred: Any) -> xr.Dataset:
        """The two entropies of Del Corso et al. (2025, equation 14), from a `Prediction`.

        Both are of a sampling softmax around the mean logits: ``logit_noise_entropy`` with the
        mean of the draws' variances, and ``logit_spread_entropy`` with the variance of their
        means. They do not add up to the total, and the second stays positive where all draws
        agree. For a split that does add up, use ``pred.decompose()``.
        """
        draws = pred.draws
        if "logit_mean" not in draws:
            raise InputError("logit_entropies needs a prediction from the GaussianLogits head.")
        weight, means, sds = (
            torch.tensor(draws[name].values) for name in ("weight", "logit_mean", "logit_sd")
        )
        mean = torch.tensordot(weight, means, 1)
        nodes, entropies = normal_nodes(512, mean.shape[-1]), {}
        for name, squares in {"noise": sds**2, "spread": (means - mean) ** 2}.items():
            probs = _sampling_softmax(mean, torch.tensordot(weight, squares, 1).sqrt(), nodes).exp()
            entropies[f"logit_{name}_entropy"] = (ROW, torch.special.entr(probs).sum(-1).numpy())
        return xr.Dataset(entropies, draws[ROW].coords)


def _sampling_softmax(mean: Tensor, sd: Tensor, nodes: Tensor) -> Tensor:
    """log E softmax(mean + sd ε), over `nodes` ``(sample, class)``."""
    logits = mean.unsqueeze(-2) + sd.unsqueeze(-2) * nodes
    return logits.log_softmax(-1).logsumexp(-2) - math.log(len(nodes))


class _NoisyLogits(FromDistribution):
    def __init__(self, fn: Any, mean: Tensor, sd: Tensor) -> None:
        super().__init__(fn)
        self.logits = {"logit_mean": mean, "logit_sd": sd}

    def parameters(self) -> dict[str, Tensor]:
        return {**super().parameters(), **self.logits}
