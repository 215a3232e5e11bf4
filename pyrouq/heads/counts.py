"""Heads for counts: of events at some rate, or of successes in some number of trials."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.core.cached import cached_property
from pyrouq.core.handlers import unwrapped
from pyrouq.core.settings import require_counts
from pyrouq.data.batch import Batch
from pyrouq.data.target import Target
from pyrouq.errors import InputError, warn
from pyrouq.heads import families
from pyrouq.heads.head import Head
from pyrouq.heads.link import LogLink, greatest_log
from pyrouq.protocols import Component, FromDistribution

_SMALL = 2000  # Up to this count, float32 has the digits for a log mass, and is far quicker.


@dataclass(frozen=True, eq=False)
class _Counts(LogLink):
    """`base` is the log of the overall rate, so that an output of 0 is a sound first guess."""

    base: tuple[float, ...] = field(default=(0.0,), kw_only=True, repr=False)

    scaling = "none"

    def centred(self, rows: Batch, standardize: bool) -> Self:
        assert rows.y is not None
        columns, log_exposure = self._columns, torch.zeros_like(rows.y)
        if rows.offset is not None:
            log_exposure = log_exposure + columns.like_y(rows.offset)
        if (most := log_exposure.max()) - log_exposure.min() > 25:
            warn(
                f"offset runs from {log_exposure.min():.3g} to {most:.3g}, and is added to the "
                "log rate. If these are exposures, pass offset=np.log(exposure)."
            )
        exposure = columns.total((log_exposure - most).exp(), rows)
        base = columns.total(rows.y, rows).clamp_min(0.5).log() - exposure.log() - most
        return replace(self, base=tuple(base.reshape(-1).tolist())) if standardize else self

    @property
    def n_outputs(self) -> int:
        return self.n_targets

    @cached_property
    def _link(self) -> tuple[Tensor, Tensor]:
        return Target.column_tensor(self.base), torch.ones((), dtype=torch.float64)

    def log_rate(self, raw: Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
        # In float64, since for large counts the log mass is a small difference of large terms.
        return (raw.to(dtype) + self._link[0].to(dtype)).clamp(-30, greatest_log(raw))


@dataclass(frozen=True, eq=False)
class Poisson(_Counts, stored_as="heads.Poisson"):
    """y ~ Poisson(exp(f(x) + offset)), whose variance is its mean. One output for each target.

    Examples
    --------
    >>> import torch
    >>> Poisson().bind([0, 3, 1]).distribution(torch.zeros(1, 1)).mean.item()
    1.0
    """

    def distribution(self, outputs: Tensor) -> Any:
        (raw,) = self._columns.split(outputs)
        return self._columns.joint(families.Poisson(self.log_rate(raw).exp()))


@dataclass(frozen=True, eq=False)
class NegativeBinomial(_Counts, stored_as="heads.NegativeBinomial"):
    """Counts with mean μ = exp(f(x) + offset) and variance μ + (d μ)². One output for each target.

    The site ``dispersion``, d, is HalfNormal(1), which leans towards the Poisson at d = 0.

    Examples
    --------
    >>> NegativeBinomial().bind([0, 30, 1]).n_outputs
    1
    """

    small: bool = field(default=False, kw_only=True, repr=False)

    def centred(self, rows: Batch, standardize: bool) -> Self:
        assert rows.y is not None
        return replace(super().centred(rows, standardize), small=bool(rows.y.max() <= _SMALL))

    def own_outputs(self) -> Tensor:
        prior = dist.HalfNormal(1.0).expand([self.n_targets]).to_event(1)
        return pyro.sample("dispersion", prior).log()

    def distribution(self, outputs: Tensor) -> Any:
        raw, log_dispersion = self._columns.split(outputs)
        dtype = outputs.dtype if self.small else torch.float64
        log_size = -2 * log_dispersion.to(dtype).clamp(-7, 4)
        fn = families.NegativeBinomial(log_size.exp(), logits=self.log_rate(raw, dtype) - log_size)
        return self._columns.joint(fn)


@dataclass(frozen=True, eq=False)
class Binomial(Head, stored_as="heads.Binomial"):
    """y ~ Binomial(n, sigmoid(f(x) + offset)): successes in n trials. One output for each target.

    Parameters
    ----------
    trials
        n, where all rows have the same. Otherwise give ``trials=`` to `uq.fit` and to ``predict``.
        With ``trials=1`` at prediction, the mean is the probability of a success.

    Examples
    --------
    >>> import torch
    >>> Binomial(trials=10).bind([0, 3, 10]).distribution(torch.zeros(1, 1)).mean.item()
    5.0
    """

    trials: int = 1
    base: tuple[float, ...] = field(default=(0.0,), kw_only=True, repr=False)

    scaling = "none"
    takes = ("offset", "trials")

    def __post_init__(self) -> None:
        if hasattr(self.trials, "__len__"):
            raise InputError("Trials that differ between rows go in uq.fit(..., trials=).")
        require_counts(self, "trials", least=1)

    def bind(self, y: Any, standardize: bool = True) -> Self:
        # The trials may come with the rows, so `check_per_row` checks the upper limit.
        return replace(self, target=Poisson().bind(y).target)

    def centred(self, rows: Batch, standardize: bool) -> Self:
        assert rows.y is not None
        columns = self._columns
        won, lost = (columns.total(n, rows) + 0.5 for n in (rows.y, self._trials(rows) - rows.y))
        base = (won / lost).log()
        if rows.offset is not None:
            base = base - columns.like_y(rows.offset).mean(0)
        return replace(self, base=tuple(base.reshape(-1).tolist())) if standardize else self

    @property
    def n_outputs(self) -> int:
        return self.n_targets

    @cached_property
    def _constants(self) -> tuple[Tensor, Tensor]:
        return Target.column_tensor(self.base), torch.tensor(self.trials, dtype=torch.float64)

    def _trials(self, batch: Batch) -> Tensor:
        given = batch.trials
        return self._constants[1] if given is None else self._columns.like_y(given).double()

    def distribution(self, outputs: Tensor) -> Any:
        logits = self._columns.split(outputs)[0].double() + self._constants[0]
        return self._columns.joint(dist.Binomial(self._constants[1], logits=logits))

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        fn = self.distribution(self._columns.add_offset(outputs, batch))
        if batch.trials is not None:
            fn = self._columns.joint(
                dist.Binomial(self._trials(batch), logits=unwrapped(fn).logits)
            )
        return FromDistribution(fn)

    def check_per_row(self, batch: Batch) -> None:
        super().check_per_row(batch)
        if batch.y is not None and (over := batch.y > self._trials(batch)).any():
            at = tuple(over.nonzero()[0].tolist())
            raise InputError(
                f"y is {batch.y[at]:g} at position {at[0]}, which is more successes than its "
                f"{self._trials(batch).expand_as(over)[at]:g} trial(s). Give each row's trials as "
                "trials=, or one number for all as Binomial(trials=...)."
            )
