"""What `BNN` and the GPs share: an encoder of the inputs, group effects, and a head."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from pyrouq.beliefs import BoundBeliefs, mean_of, require_one_mean
from pyrouq.core.handlers import SharedSites
from pyrouq.core.torch_internals import map_tensors, tensors_in
from pyrouq.data.batch import Batch
from pyrouq.data.encoder import Encoder, encoded_sd
from pyrouq.data.frames import as_frame
from pyrouq.data.groups import Groups, keyed_uniforms, split_groups
from pyrouq.data.pairing import require_one_order
from pyrouq.data.rows import row_index, take_rows, training_rows, with_per_row
from pyrouq.data.schema import Schema
from pyrouq.data.target import has_gaps, without_idle_values
from pyrouq.data.tensors import parts_of
from pyrouq.errors import InputError, UnsupportedError, warn
from pyrouq.heads import Head, Heteroscedastic
from pyrouq.heads.censoring import Censored
from pyrouq.heads.default import choose_head, measured, mention_wild_targets
from pyrouq.heads.quadrature import normal_nodes
from pyrouq.heads.trial import EXPAND
from pyrouq.noisy_inputs import UNIT, NoisyInputs
from pyrouq.prediction.composite import AverageOverInputs
from pyrouq.protocols import BoundModel, Component, Draw, Outputs
from pyrouq.protocols.abilities import HasGroups

_COPIES = 32  # Of each row, perturbed by `x_sd`.


@dataclass(frozen=True, eq=False)
class Supervised(BoundModel, HasGroups):
    """A bound model that reads tables, standardises them, and ends in a head.

    Attributes
    ----------
    groups
        The columns whose levels add an effect to the function, and are no inputs of it.
    beliefs
        The model's priors on its mean at some rows, if it has any.
    chose_head
        Whether the head was chosen from the data. New rows may then have a `y_sd` and an `offset`
        whatever it is, since the user could not know.
    noisy_inputs
        In a fit with `x_sd`, the model of the true inputs.
    """

    encoder: Encoder
    head: Head
    groups: Groups = field(default_factory=Groups, kw_only=True)
    beliefs: BoundBeliefs | None = field(default=None, kw_only=True)
    chose_head: bool = field(default=False, kw_only=True)
    noisy_inputs: NoisyInputs | None = field(default=None, kw_only=True)

    @staticmethod
    def fields_for(
        source: Any,
        head: Head | None,
        x: Any,
        y: Any,
        per_row: dict[str, Any],
        *,
        dtype: torch.dtype,
        standardize: bool = True,
        tabular: bool = True,
        any_length: bool = False,
        coded: bool = False,
        flexible: bool = False,
    ) -> dict[str, Any]:
        """This class's fields, learnt from training data, for a subclass to add its own to.

        With no `head`, one is chosen. `flexible` is for a net, as against a linear model or a GP.
        """
        names = per_row.pop("groups", None)
        gaps, x_sd = has_gaps(y), per_row.pop("x_sd", None)
        if x_sd is not None:  # It has many forms, so it is read for all the rows, and then cut.
            require_one_order(parts_of(x, "x") | {"x_sd": x_sd})
            per_row[UNIT] = units = np.arange(len(as_frame(y, "y")))
        x, y, per_row = training_rows(x, y, any_length=any_length, **per_row)
        kept, schema = per_row.pop(UNIT, None), Schema.learn(x, y, names, tabular)
        x, per_row = schema.conform(x), schema.per_row(per_row)
        groups = Groups() if names is None else Groups.learn(x, names)
        x, levels = split_groups(groups, x)
        n_rows = len(as_frame(y, "y"))
        given = with_per_row(Batch(torch.empty(n_rows)), torch.float64, **per_row)._replace(x=None)
        weights = None if given.weights is None else given.weights.numpy()
        encoder = Encoder.learn(x, standardize=standardize, tabular=tabular, weights=weights)
        encoder = encoder.with_codes() if coded else encoder
        inputs, chosen = encoder(x, dtype), head is None
        y = without_idle_values(y, weights)
        if isinstance(inputs, Tensor) and (tabular or inputs.shape[:-1] == (n_rows,)):
            given = given._replace(x=inputs).with_extras(**{EXPAND: encoder.expand})
        head = head or choose_head(y, given, flexible, gaps)
        head = _bound_head(head, y, given, standardize, flexible)
        batch = Batch(inputs, head.target.encode(y, dtype), groups=levels)
        noisy_inputs = None
        if x_sd is not None:
            like = (
                inputs[:1].expand(len(units), *inputs.shape[1:]) if torch.is_tensor(inputs) else x
            )
            if (sd := encoded_sd(encoder, like, x_sd)[np.ravel(kept).astype(int)]).any():
                noisy_inputs = NoisyInputs.learn(encoder, batch, sd)
                batch = batch.with_extras(x_sd=sd, **{UNIT: torch.arange(len(sd))})
        return {
            "source": source,
            "batch": with_per_row(batch, dtype, **per_row),
            "index": row_index(x, batch.n_rows),
            "target": head.target,
            "dtype": dtype,
            "schema": schema,
            "encoder": encoder,
            "head": head,
            "groups": groups,
            "chose_head": chosen,
            "noisy_inputs": noisy_inputs,
        }

    def encode(self, x: Any, y: Any = None, **per_row: Any) -> Batch:
        if y is not None:
            require_one_order(parts_of(x, "x") | {"y": y}, refuse=False)
        x, per_row = self.schema.conform(x), self.schema.per_row(per_row)
        x, levels = split_groups(self.groups, x)
        inputs, x_sd = self.encoder(x, self.dtype), per_row.pop("x_sd", None)
        if x_sd is None:
            batch = self.prepared(Batch(inputs))
        elif self.predicts_rows_apart:
            batch = Batch(inputs).with_extras(x_sd=encoded_sd(self.encoder, inputs, x_sd))
            if self.noisy_inputs:
                self.noisy_inputs.check_new(batch.extras["x_sd"])
                batch = self.prepared(batch)
        else:
            raise UnsupportedError("x_sd= needs a model whose rows do not depend on one another.")
        if y is not None:
            values = self.target.encode(y, self.dtype)
            if len(values) != batch.n_rows:
                raise InputError(f"x has {batch.n_rows:,} rows and y has {len(values):,}.")
            batch = batch._replace(y=values)
        batch = with_per_row(batch, self.dtype, **per_row)
        if self.batch.trials is not None and batch.trials is None:
            raise InputError(
                "The model was fitted with trials=, so these rows need them too. Pass trials=1 to "
                "predict the probability of a success."
            )
        self.head.check_per_row(self._for_head(batch))
        if self.batch.offset is not None and batch.offset is None:
            raise InputError(
                "The model was fitted with offset=, so these rows need one too. Pass "
                "offset=0 to predict without it, which for counts is one unit of exposure."
            )
        return batch._replace(groups=levels)

    def with_beliefs(self) -> Self:
        """With the beliefs of its settings encoded as its rows are."""
        if not self.source.beliefs:
            return self
        require_one_mean(self.target, "beliefs=")
        if not self.predicts_rows_apart:
            raise UnsupportedError(
                "beliefs= needs a model whose rows do not depend on one another."
            )
        neutral = {"offset": 0.0, "trials": 1}
        per_row = {k: v for k, v in neutral.items() if getattr(self.batch, k, None) is not None}
        try:
            rows = [self.encode(belief.x, **per_row) for belief in self.source.beliefs]
        except InputError as error:
            raise InputError(f"A belief's rows do not suit the model: {error}") from None
        if any("key" in level for part in rows for level in (part.groups or {}).values()):
            raise InputError("A belief names a group that is not in the data: give a known level.")
        pairs = [b.for_rows(part.n_rows) for b, part in zip(self.source.beliefs, rows, strict=True)]
        mean, sd = (torch.cat(parts) for parts in zip(*pairs, strict=True))
        if self.target.classes and not ((mean >= 0) & (mean <= 1)).all():
            raise InputError(
                f"A belief's mean is the probability of {self.target.classes[1]!r}: give 0 to 1."
            )
        columns = iter(zip(*map(tensors_in, rows), strict=True))
        joined = map_tensors(lambda _: torch.cat(next(columns)), rows[0])
        return replace(self, beliefs=BoundBeliefs(joined, mean, sd))

    def without_prior_residuals(self) -> Self:
        return replace(self, beliefs=replace(self.beliefs, met=True)) if self.beliefs else self

    @contextmanager
    def believing(self) -> Iterator[None]:
        """After the program in the block, weigh its sites by the beliefs, if there are any."""
        with nullcontext() if self.beliefs is None else SharedSites():
            yield
            if self.beliefs is not None:
                self.beliefs.weigh(self.target, *self.mean_at(self.beliefs.rows))

    def mean_at(self, rows: Batch) -> tuple[Tensor, Tensor | float]:
        """The Pyro program up to the mean of y, with the variance that a draw leaves in it."""
        return mean_of(self.component(self.forward(rows), rows).distribution()), 0.0

    def prepared(self, batch: Batch) -> Batch:
        """Encoded rows, with whatever `forward` wants worked out once for all draws."""
        return batch

    def predictive(self, outputs: Outputs, draws: Draw, batch: Batch, rows: int = 0) -> Component:
        if "x_sd" not in batch.extras:
            component = super().predictive(outputs, draws, batch, rows)
            component.y_sd = batch.y_sd
            return component
        if self.noisy_inputs:
            return self.noisy_inputs.predictive(self, outputs, draws, batch, rows)
        extras = dict(batch.extras)
        x, sd = batch.x, extras.pop("x_sd")
        # Every row gets the same perturbations, so a subset predicts as the whole does.
        nodes = normal_nodes(_COPIES, x[0].numel()).to(x.dtype).reshape(-1, *x.shape[1:])
        copies = batch._replace(x=None, extras=extras).take(
            torch.arange(len(x)).repeat_interleave(_COPIES)
        )
        moved = (x.unsqueeze(1) + sd.unsqueeze(1) * nodes).flatten(0, 1)
        copies = self.prepared(copies._replace(x=moved))
        return AverageOverInputs(self.predictive(outputs, draws, copies, rows * _COPIES), _COPIES)

    def with_true_inputs(self, draw: Draw, batch: Batch) -> Batch:
        """Rows that have an `x_sd`, each at one random value of its true inputs."""
        if self.noisy_inputs:
            return self.noisy_inputs.at_random(draw, batch)
        extras = dict(batch.extras)
        moved = batch.x + extras.pop("x_sd") * torch.randn_like(batch.x)
        return self.prepared(batch._replace(x=moved, extras=extras))

    def component(self, outputs: Tensor, batch: Batch) -> Component:
        if not torch.is_grad_enabled() and self.head.is_capped(outputs):
            warn(
                "Some predictions are too large for floating point, and were cut off, so their "
                "spread means nothing. Those rows are far outside the training data: check them."
            )
        own = self._for_head(batch)
        component = self.head.component(outputs, own)
        component.chosen = self.chose_head
        if own is batch:
            return component
        y_sd = batch.y_sd if own.y_sd is None else None
        return measured(component, self.target, y_sd, batch.offset if own.offset is None else None)

    def _for_head(self, batch: Batch) -> Batch:
        """Without the `y_sd` and `offset` that a chosen head was not fitted with."""
        if not self.chose_head or self.target.classes or type(self.head) is Heteroscedastic:
            return batch
        new = [n for n in ("y_sd", "offset") if getattr(self.batch, n) is None]
        left_out: dict[str, Any] = {n: None for n in new if getattr(batch, n) is not None}
        return batch._replace(**left_out) if left_out else batch

    def observe(self, outputs: Tensor, batch: Batch) -> None:
        self.head.observe(outputs, batch)

    @property
    def not_a_likelihood(self) -> str | None:
        return self.head.not_a_likelihood


def noisy_inputs_of(model: BoundModel) -> NoisyInputs | None:
    return model.noisy_inputs if isinstance(model, Supervised) else None


def _bound_head(head: Head, y: Any, given: Batch, standardize: bool, flexible: bool) -> Head:
    """The head, sized and scaled by the rows that count. `given` has all of them but y."""
    if given.censored is not None:
        head = Censored(head)
    rows = np.arange(len(as_frame(y, "y")))
    counted = rows if given.weights is None else np.flatnonzero(given.weights.numpy())
    whole = len(counted) == len(rows)
    head = head.bind(y, standardize)
    if not (whole or head.target.classes):  # A label is a class, whatever its weight.
        head = head.bind(take_rows(y, counted), standardize)
    given = given._replace(y=head.target.read(y))
    head.check_per_row(given)
    given = given if whole else given.take(torch.from_numpy(counted))
    if not head.target.classes:
        mention_wild_targets(as_frame(y, "y").index[counted], head, given)
    head = head.centred(given, standardize)
    return head.restrained(given) if flexible and standardize else head


def group_effects(groups: Groups, rows: dict[str, dict[str, Tensor]], outputs: int) -> Any:
    """``(row, output)``: Σ over the groups of τ z[level], with z ~ Normal(0, 1), τ ~ HalfNormal(1).

    A new level has no posterior, so its z is drawn from that prior, once for each draw.
    """
    total = 0
    for name, levels in groups.levels.items():
        scale = pyro.sample(f"{name}_scale", dist.HalfNormal(1.0).expand([outputs]).to_event(1))
        with pyro.plate(name, len(levels)):
            raw = pyro.sample(f"{name}_raw", dist.Normal(0.0, 1.0).expand([outputs]).to_event(1))
            effects = pyro.deterministic(f"{name}_effect", scale * raw, event_dim=1)
        effect = effects[rows[name]["code"]]
        if (keys := rows[name].get("key")) is not None:
            fresh = torch.special.ndtri(keyed_uniforms(keys, (outputs,))).to(effect.dtype)
            effect = effect.where(keys.unsqueeze(-1) < 0, scale * fresh)
        total = total + effect
    return total
