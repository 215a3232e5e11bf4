"""Heads for class labels, and for votes on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
import xarray as xr
from torch import Tensor
from torch.nn.functional import softplus

from pyrouq.core.cached import cached_property
from pyrouq.core.settings import require_counts, require_one_of
from pyrouq.data.batch import Batch
from pyrouq.data.columns import levels_of
from pyrouq.data.frames import as_frame, has_names, listing
from pyrouq.data.target import Target, holds_labels
from pyrouq.errors import InputError
from pyrouq.heads.head import Head, require_rows
from pyrouq.heads.quadrature import normal_nodes
from pyrouq.protocols import ROW, Component, FromDistribution

_RESIZE = "Resize the last layer or, if y lacks some classes, list them all with classes=."
_NOT_PROBS = "The head has outputs='probs', but net does not return probabilities: drop it."


@dataclass(frozen=True, eq=False)
class LabelHead(Head):
    """A head whose target is one column of labels."""

    classes: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        if self.classes is None:
            return
        if isinstance(self.classes, str | set) or not hasattr(self.classes, "__len__"):
            raise InputError(f"classes={self.classes!r}: list the labels, in the outputs' order.")
        labels = self.classes.tolist() if hasattr(self.classes, "tolist") else self.classes
        object.__setattr__(self, "classes", tuple(labels))

    def bind(self, y: Any, standardize: bool = True) -> Self:
        return replace(self, target=Target.of_classes(y, self.classes))

    @property
    def n_classes(self) -> int:
        return len(self.target.classes or ())

    @property
    def locations(self) -> Tensor:
        """The logits, which come first."""
        return torch.eye(min(self.n_classes, self.n_outputs), self.n_outputs)

    def stand_in(self, n: int) -> Any:
        if self.classes is None:
            raise InputError(
                f"The {type(self).__name__} head needs y=, or classes=, for its labels."
            )
        return [self.classes[0]] * n

    def check_outputs(self, outputs: Tensor) -> None:
        if outputs.shape[-1] != self.n_outputs:
            one = outputs.shape[-1] == 1 and self.n_classes == 2
            raise InputError(
                f"net returns {outputs.shape[-1]} output(s) a row, and the {type(self).__name__} "
                f"head needs {self.n_outputs} for {self.n_classes} classes. "
                + ("Use head=uq.heads.Bernoulli()." if one else _RESIZE)
            )


@dataclass(frozen=True, eq=False)
class Categorical(LabelHead, stored_as="heads.Categorical"):
    """y ~ Categorical(softmax f(x)). It needs one output for each class.

    Parameters
    ----------
    classes
        The labels, in the order of the net's outputs. By default, those in y, sorted.
    outputs
        "probs" for a net that ends in its own softmax.

    Examples
    --------
    >>> Categorical(classes=["low", "mid", "high"]).bind(["low", "high"]).n_outputs
    3
    """

    outputs: Literal["logits", "probs"] = "logits"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_one_of(self, "outputs", ("logits", "probs"))

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    def extend(self, outputs: Tensor) -> Tensor:
        # Logits from here on, since a linearised probability could leave [0, 1].
        return outputs if self.outputs == "logits" else _log(outputs)

    def distribution(self, outputs: Tensor) -> Any:
        return dist.Categorical(logits=outputs)

    def check_outputs(self, outputs: Tensor) -> None:
        super().check_outputs(outputs)
        probs = bool((outputs >= 0).all() and ((outputs.sum(-1) - 1).abs() < 1e-4).all())
        if self.outputs == "probs" and not probs:
            raise InputError(_NOT_PROBS)
        if self.outputs == "logits" and probs:
            raise InputError(
                "net returns probabilities, and a second softmax would flatten them. Use "
                "head=uq.heads.Categorical(outputs='probs'), or drop the net's softmax."
            )


@dataclass(frozen=True, eq=False)
class Bernoulli(Categorical, stored_as="heads.Bernoulli"):
    """Two classes from one output: the logit, or the probability, of the second.

    An `offset` is added to the logit. The settings are those of `Categorical`.

    Examples
    --------
    >>> Bernoulli().bind(["no", "yes", "no"]).target.classes
    ('no', 'yes')
    """

    takes = ("offset",)

    def bind(self, y: Any, standardize: bool = True) -> Self:
        bound = super().bind(y, standardize)
        if bound.n_classes != 2:
            raise InputError(
                f"y has {bound.n_classes} classes, and the Bernoulli head takes two. Use "
                "head=uq.heads.Categorical()."
            )
        return bound

    def stand_in(self, n: int) -> Any:
        return [(self.classes or (False, True))[i % 2] for i in range(n)]

    @property
    def n_outputs(self) -> int:
        return 1

    def extend(self, outputs: Tensor) -> Tensor:
        return outputs if self.outputs == "logits" else _log(outputs) - _log(1 - outputs)

    def distribution(self, outputs: Tensor) -> Any:
        return dist.Bernoulli(logits=outputs.squeeze(-1))

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        y = None if batch.y is None else batch.y.to(outputs.dtype)
        pyro.sample("y", self.component(outputs, batch).distribution(), obs=y)

    def check_outputs(self, outputs: Tensor) -> None:
        LabelHead.check_outputs(self, outputs)
        if self.outputs == "probs" and not ((outputs >= 0) & (outputs <= 1)).all():
            raise InputError(_NOT_PROBS)
        if self.outputs == "logits" and _ends_in_sigmoid(outputs):
            raise InputError(
                "net ends in a sigmoid, and a second one would flatten its probabilities. Use "
                "head=uq.heads.Bernoulli(outputs='probs'), or drop the net's sigmoid."
            )


@dataclass(frozen=True, eq=False)
class Ordinal(LabelHead, stored_as="heads.Ordinal"):
    """P(y ≤ k) = sigmoid(cₖ − f(x)), for ordered classes: proportional odds (McCullagh 1980).

    It needs one output, to which an `offset` is added. The site ``cutpoint_gaps`` holds the
    differences of the cₖ, each log-normal about what the classes' shares suggest. The mean of the
    cₖ is fixed, as f has an intercept. The site ``cutpoints`` holds the cₖ themselves.

    Parameters
    ----------
    classes
        The labels, lowest first. By default, an ordered categorical's, or the numbers in y.

    Examples
    --------
    >>> Ordinal(["low", "mid", "high"]).bind(["high", "low", "mid"]).target.classes
    ('low', 'mid', 'high')
    """

    base: tuple[float, ...] = field(default=(), kw_only=True, repr=False)

    takes = ("offset",)

    def bind(self, y: Any, standardize: bool = True) -> Self:
        classes = self.classes or ordered_levels(y)
        target = Target.of_classes(y, classes)
        if classes is None and any(isinstance(label, str) for label in target.classes or ()):
            raise InputError(
                f"y holds labels with no order: {listing(target.classes or ())}. List them, lowest "
                "first, as Ordinal(classes=[...]), or make y an ordered categorical."
            )
        return replace(self, target=target)

    def centred(self, rows: Batch, standardize: bool) -> Self:
        assert rows.y is not None
        counts = rows.y.bincount(rows.weights, self.n_classes).double() + 0.5
        base = (counts.cumsum(0)[:-1] / counts.sum()).logit()
        return replace(self, base=tuple(base.tolist())) if standardize else self

    @property
    def n_outputs(self) -> int:
        return 1

    @cached_property
    def _constants(self) -> tuple[Tensor, Tensor, Tensor]:
        """The cutpoints' mean, their likely log gaps, and a matrix from gaps to cutpoints."""
        k = self.n_classes
        even = (torch.arange(1, k, dtype=torch.float64) / k).logit()
        base = torch.tensor(self.base, dtype=torch.float64) if self.base else even
        steps = torch.ones(k - 2, k - 1, dtype=torch.float64).triu(1)
        return base.mean(), base.diff().log(), steps - steps.mean(-1, keepdim=True)

    def own_outputs(self) -> Tensor | None:
        if self.n_classes == 2:
            return None
        middle, log_gaps, steps = (t.to(torch.get_default_dtype()) for t in self._constants)
        # A predictor spreads the classes further apart than their shares alone would.
        gaps = pyro.sample("cutpoint_gaps", dist.LogNormal(log_gaps + 0.5, 1.0).to_event(1))
        pyro.deterministic("cutpoints", middle + gaps @ steps.to(gaps.dtype), event_dim=1)
        return gaps.log()

    def distribution(self, outputs: Tensor) -> Any:
        middle, _, steps = (t.to(outputs.dtype) for t in self._constants)
        below = middle - outputs[..., :1]
        if self.n_classes == 2:
            return dist.Categorical(logits=torch.cat([below, torch.zeros_like(below)], -1))
        gaps = outputs[..., 1:].clamp(-15, 10).exp()
        below = below + gaps @ steps
        # σ(b) − σ(a) = σ(b) σ(−a) (1 − exp(a − b)), which keeps its digits in both tails.
        under, over = -softplus(-below), -softplus(below)
        between = under[..., 1:] + over[..., :-1] + (-(-gaps).expm1()).log()
        return dist.Categorical(logits=torch.cat([under[..., :1], between, over[..., -1:]], -1))


def ordered_levels(y: Any) -> tuple[Any, ...] | None:
    """The levels of an ordered categorical, used or not. None for any other y."""
    table = as_frame(y, "y")
    kind = table.dtypes.iloc[0] if table.shape[1] == 1 else None
    if isinstance(kind, pd.CategoricalDtype) and kind.ordered:
        return levels_of(pd.Series(pd.Categorical(kind.categories, dtype=kind)))
    return None


def _log(probs: Tensor) -> Tensor:
    return probs.clamp_min(torch.finfo(probs.dtype).tiny).log()


def _ends_in_sigmoid(outputs: Tensor) -> bool:
    step = outputs.grad_fn
    while step is not None and any(word in step.name() for word in ("queeze", "View", "Select")):
        step = step.next_functions[0][0]
    return step is not None and step.name().startswith("SigmoidBackward")


@dataclass(frozen=True, eq=False)
class GaussianLogits(LabelHead, stored_as="heads.GaussianLogits"):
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


@dataclass(frozen=True)
class Votes(Target, stored_as="heads.Votes"):
    """Classes whose values are ``(row, class)`` counts or frequencies, or else plain labels."""

    def read(self, y: Any) -> Tensor:
        table, classes = as_frame(y, "y"), self.classes or ()
        if table.shape[1] > 1:
            columns = Target(tuple(map(str, classes)))
            votes = columns.read(table)
        elif holds_labels(table) or table.iloc[:, 0].isin(classes).all() or len(classes) > 2:
            return super().read(y)
        else:
            share = Target().read(table)
            votes = torch.stack([1 - share, share], -1)
        needs = "SoftLabels needs counts or frequencies of at least 0, and a lone column at most 1"
        require_rows(votes >= 0, votes, y, needs)
        return votes

    def encode(self, y: Any, dtype: torch.dtype) -> Tensor:
        values = self.read(y)
        return values.to(dtype) if values.is_floating_point() else values


@dataclass(frozen=True, eq=False)
class SoftLabels(LabelHead, stored_as="heads.SoftLabels"):
    """log p(y) = Σₖ yₖ log softmax(f(x))ₖ, where y counts the votes for each class.

    `y` has a column for each class, or is one column: the frequency of the second of two. A row
    of counts weighs as many labels as it holds, and a row of frequencies as one (Peterson et al.
    2019). It needs one output for each class. Predictions are of the next vote: probabilities, a
    label and an entropy split.

    Parameters
    ----------
    classes
        A label for each column. By default, the columns' names, or 0, 1, 2, ...

    Examples
    --------
    >>> import pandas as pd
    >>> SoftLabels().bind(pd.DataFrame({"ill": [3, 0], "well": [2, 5]})).target.classes
    ('ill', 'well')
    """

    def bind(self, y: Any, standardize: bool = True) -> Self:
        if holds_labels(y):
            raise InputError(
                "y holds labels, not votes for each class: use uq.heads.Categorical()."
            )
        table = as_frame(y, "y")
        named = table.shape[1] > 1 and has_names(table)
        classes = self.classes or (table.columns if named else range(max(table.shape[1], 2)))
        return replace(self, target=Votes(classes=tuple(pd.Index(classes).tolist())))

    @property
    def n_outputs(self) -> int:
        return self.n_classes

    def distribution(self, outputs: Tensor) -> Any:
        return _Voted(logits=outputs, validate_args=False)


class _LabelsOrVotes(dist.constraints.Constraint):
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) if value.is_floating_point() else value >= 0


class _Voted(dist.Categorical):
    """One vote, whose `log_prob` also takes a row of votes."""

    support = _LabelsOrVotes()

    def log_prob(self, value: Tensor) -> Tensor:
        if value.is_floating_point():
            return (value * self.logits).sum(-1)
        return super().log_prob(value)
