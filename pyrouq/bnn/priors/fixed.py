"""Priors with no hyperparameters to infer. Each weight is its own site."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.bnn.priors.prior import FanIn, Prior, sample_whole
from pyrouq.bnn.weights import Weight
from pyrouq.core.settings import require_positive


@dataclass(frozen=True)
class Normal(FanIn, stored_as="bnn.Normal"):
    """w ~ Normal(0, scale / √fan-in): the default for a net of your own (Neal 1996).

    Parameters
    ----------
    scale
        The sd of a unit's summed input, where its inputs have sd 1.
    bias_sd
        Biases are Normal(0, bias_sd).

    Examples
    --------
    >>> import pyrouq as uq
    >>> model = uq.BNN(prior=uq.priors.Normal(scale=2.0))
    """


@dataclass(frozen=True)
class Laplace(FanIn, stored_as="bnn.Laplace"):
    """w ~ Laplace with sd `scale` / √fan-in, whose mode is the lasso (Williams 1995).

    Examples
    --------
    >>> Laplace(scale=1.0)
    Laplace(scale=1.0, bias_sd=1.0)
    """

    def family(self, width: float) -> Any:
        return dist.Laplace(0.0, width / math.sqrt(2))


@dataclass(frozen=True)
class StudentT(FanIn, stored_as="bnn.StudentT"):
    """w ~ StudentT(df, 0, scale / √fan-in): heavy tails, as trained weights have.

    See Fortuin et al. (2022), "Bayesian neural network priors revisited".

    Examples
    --------
    >>> StudentT(df=3.0).df
    3.0
    """

    _: KW_ONLY
    df: float = 4.0

    def __post_init__(self) -> None:
        require_positive(self, "scale", "bias_sd", "df")

    def family(self, width: float) -> Any:
        return dist.StudentT(self.df, 0.0, width)


@dataclass(frozen=True)
class ScaleMixture(FanIn, stored_as="bnn.ScaleMixture"):
    """w ~ π Normal(0, s) + (1 − π) Normal(0, ratio × s), with s = scale / √fan-in.

    From Blundell et al. (2015), "Weight uncertainty in neural networks".

    Parameters
    ----------
    share
        π, the share of weights that come from the wide part.
    ratio
        The sd of the narrow part over that of the wide one.

    Examples
    --------
    >>> ScaleMixture(share=0.25, ratio=0.05).share
    0.25
    """

    _: KW_ONLY
    share: float = 0.5
    ratio: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "share", "ratio", below=1)

    def family(self, width: float) -> Any:
        return _TwoNormals(self.share, width, self.ratio * width)


class _TwoNormals(dist.TorchDistribution):
    """As `MixtureSameFamily` of two zero-mean Normals, in a few elementwise operations."""

    arg_constraints: ClassVar[dict[str, Any]] = {}
    support = dist.constraints.real

    def __init__(self, share: float, wide: float, narrow: float, batch_shape: Any = ()) -> None:
        self.share, self.wide, self.narrow = share, wide, narrow
        super().__init__(torch.Size(batch_shape), validate_args=False)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "_TwoNormals":
        return _TwoNormals(self.share, self.wide, self.narrow, batch_shape)

    @property
    def mean(self) -> Tensor:
        return torch.zeros(self.batch_shape)

    @property
    def variance(self) -> Tensor:
        return self.mean + self.share * self.wide**2 + (1 - self.share) * self.narrow**2

    def sample(self, sample_shape: Any = ()) -> Tensor:
        shape = (*sample_shape, *self.batch_shape)
        return torch.randn(shape) * torch.where(
            torch.rand(shape) < self.share, self.wide, self.narrow
        )

    def log_prob(self, value: Tensor) -> Tensor:
        wide, narrow = (
            math.log(share / sd / math.sqrt(2 * math.pi)) - 0.5 * (value / sd) ** 2
            for share, sd in ((self.share, self.wide), (1 - self.share, self.narrow))
        )
        return torch.logaddexp(wide, narrow)


@dataclass(frozen=True)
class Pretrained(Prior, stored_as="bnn.Pretrained"):
    """w ~ Normal(w₀, sd), centred on the values w₀ that the net has now.

    Use it to adapt a net to *new* data: on the data that gave w₀, it counts them twice. See
    Krishnan et al. (2020), "Specifying weight priors in Bayesian deep neural networks with
    empirical Bayes".

    Parameters
    ----------
    sd
        How far the weights may move.
    relative
        If True, `sd` is a fraction of each parameter tensor's root mean square.

    Examples
    --------
    >>> Pretrained(sd=0.05, relative=False)
    Pretrained(sd=0.05, relative=False)
    """

    sd: float = 0.2
    relative: bool = True

    def __post_init__(self) -> None:
        require_positive(self, "sd")

    def sample(self, weight: Weight) -> Tensor:
        sd = self.sd * weight.size if self.relative else self.sd
        return sample_whole(weight.name, dist.Normal(weight.value, sd), weight.shape)

    def start(self, weight: Weight, value: Tensor) -> dict[str, Tensor]:
        return {weight.name: weight.value.clone()}
