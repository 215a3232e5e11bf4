"""The result of a fit."""

import html
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from torch.utils.data import DataLoader

from pyrouq.core.handlers import private_store
from pyrouq.core.isolation import cached_property, default_dtype, isolated, resolve_seed
from pyrouq.core.settings import check_count
from pyrouq.core.storable import Storable
from pyrouq.data.batch import Batch
from pyrouq.data.rows import require_one_order, row_index
from pyrouq.data.tensors import parts_of
from pyrouq.errors import DiagnosisWarning, InputError, warn
from pyrouq.fitting import design, effects, storage
from pyrouq.fitting.diagnosis import Diagnosis, diagnose
from pyrouq.fitting.draws import Draws
from pyrouq.fitting.export import export
from pyrouq.fitting.extension import extended
from pyrouq.fitting.fidelity import caveat_of
from pyrouq.fitting.idata import idata
from pyrouq.fitting.joint import joint_samples
from pyrouq.fitting.labels import account_table
from pyrouq.fitting.paragraph import paragraph
from pyrouq.fitting.redraw import redrawn
from pyrouq.fitting.reformulation import with_shared_sites
from pyrouq.fitting.state import FitState
from pyrouq.fitting.summary import quantities, summary
from pyrouq.prediction import Prediction
from pyrouq.program.account import OUTCOME
from pyrouq.program.model import BoundProgram
from pyrouq.program.predictive import FOLLOWS, SAME_ROWS
from pyrouq.protocols.abilities import HasProcess


@dataclass(frozen=True, eq=False, repr=False)
class Fit(FitState, stored_as="fitting.Fit"):
    """A posterior, from any method. `uq.fit` and `uq.load` make one.

    Attributes
    ----------
    info
        At least ``method``, ``compiled``, ``gradient_evaluations`` (over all chains), ``seconds``,
        ``seed``, and ``notices``: the choices that were made for you.
    method
        The method's settings, as the fit resolved them.
    """

    @cached_property
    def points(self) -> dict[str, np.ndarray]:
        """The fitted value of each `pyro.param` site, constrained."""
        with self.evaluator.running():
            first = {name: value[0] for name, value in self.evaluator.values.items()}
            trace = self.bound.trace(self.bound.pinned(first), first, self.bound.example)
            return {name: (trace.nodes[name]["value"] + 0).numpy() for name in trace.param_nodes}

    @property
    def losses(self) -> np.ndarray | None:
        """An optimiser's loss as it went, or None for a sampler."""
        return self.draws.losses

    @property
    def model(self) -> Callable[..., Any]:
        """The predictive Pyro program ``model(x, y=None)``, on data in the user's form and units.

        `pyro.infer.Predictive` on it agrees with `predict`.
        """

        def model(x: Any = None, y: Any = None) -> Any:
            return self.bound.call_with(self._outputs, self.draws.points, x, y)

        return model

    @cached_property
    def guide(self) -> Callable[..., Any] | None:
        """The fitted Pyro guide for `model`, or None for a sampler."""
        fitted = self.method.fitted_guide(self.form, self.draws)
        if fitted is None:
            return None

        def guide(x: Any = None, y: Any = None) -> Any:
            batch = self.bound.batch if x is None else self.bound.encode(x, y)
            holding = self.bound.holding(self.draws.points)
            with default_dtype(self.bound.dtype), private_store(), holding:
                return with_shared_sites(self.form, partial(fitted, batch), self.draws.points)

        return guide

    def predict(
        self,
        x: Any = None,
        *,
        draws: int | None = None,
        seed: int | None = None,
        sampling: str | None = None,
        tolerance: float | None = None,
        executor: Any = None,
        same_rows: bool = False,
        target: str | None = None,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        **per_row: Any,
    ) -> Prediction:
        """The posterior predictive of each row of `x`; with none, of the training rows.

        Parameters
        ----------
        draws
            Use at most this many draws, evenly spread. By default all are used.
        seed
            For what is drawn afresh, such as a new group's effect. By default it is the fit's.
        sampling
            For an approximation, new draws in place of the kept ones: "random", "sobol" or "lhs"
            (Latin hypercube).
        tolerance
            Make new draws until every row's Monte Carlo error is under this share of its
            predictive sd (for classes, of 1). `draws` is then the most that are made.
        executor
            A `concurrent.futures` executor or a Dask ``Client``, for the chunks of rows. It must
            stay open while the prediction is used, as nothing is computed until it is asked for.
        same_rows
            The rows of `x` are the training units again, in the same order, so they keep their own
            fitted effects.
        target
            Another outcome of a hand-written model to predict.
        args, kwargs
            In place of `x`, for a fit that was given these. The outcome's argument is not read.
        **per_row
            ``y_sd``, ``offset`` and ``x_sd`` for the new rows.
        """
        if args is not None or kwargs is not None:
            signature = isinstance(self.bound, BoundProgram) and self.bound.arguments.signature
            if x is not None or not signature:
                raise InputError("args= and kwargs= replace x, in a fit that was given them too.")
            x = signature.split(args, kwargs)[0]
        if target is not None:
            options = {"draws": draws, "seed": seed, "sampling": sampling, "tolerance": tolerance}
            other = self._predicting(target)
            return other.predict(x, **options, executor=executor, same_rows=same_rows, **per_row)  # type: ignore[arg-type]
        if x is None:
            self.require_rows("predict() with no x")
        if "y" in per_row:
            raise InputError("predict takes no y: compare it with uq.score(fit.predict(x), y).")
        if isinstance(x, DataLoader) or (x is None and "loaded_rows" in self.info):
            raise InputError(
                "A DataLoader's rows have no fixed order to give predictions in. Pass the rows "
                "themselves, a batch at a time if need be: [fit.predict(x) for x, y in loader]."
            )
        per_row = {name: value for name, value in per_row.items() if value is not None}
        if x is None and per_row:
            raise InputError(
                f"{min(per_row)}= needs x: with no x, the training rows are predicted as they were "
                "fitted. Pass those rows as x."
            )
        require_one_order(parts_of(x, "x") | per_row)
        self.bound.check_prediction()
        fresh = sampling is not None or tolerance is not None
        source = self.evaluator if draws is None or fresh else self.evaluator.thinned(draws)
        source = source if seed is None else replace(source, seed=resolve_seed(seed))
        batch, index = self.bound.batch, self.bound.index
        if x is not None:
            with isolated(source.seed):
                batch = self.bound.encode(x, **per_row)
            index = row_index(x, batch.n_rows or len(index))
        if same_rows and x is not None:
            batch = self._as_same_rows(batch)

        def predict_with(source: Draws) -> Prediction:
            source = source if x is None or same_rows else source.for_new_rows()
            pred = source.prediction(batch, index, executor)
            pred.screen = partial(self.unusual_rows, batch, x)
            pred.caveat = caveat_of(self.draws)
            if isinstance(self.bound, HasProcess):
                pred.joint_sampler = partial(joint_samples, source, batch)
            return pred

        if fresh:
            return redrawn(self, predict_with, source, draws, sampling, tolerance)
        return predict_with(source)

    def forecast(
        self,
        x_next: Any = None,
        *,
        steps: int | None = None,
        draws: int | None = None,
        seed: int | None = None,
        target: str | None = None,
        **per_row: Any,
    ) -> Prediction:
        """The posterior predictive of the rows that follow the training rows.

        A hand-written model runs on both: its states go on from their fitted values, and one that
        reads its own past `y` is rolled forward. ``sample`` gives whole paths. Where rows are
        independent, this is `predict`.

        Parameters
        ----------
        x_next
            The inputs of the new rows alone.
        steps
            In place of `x_next`, how many rows, for a model that reads no input of them.
        draws, seed, target, **per_row
            As for `predict`.

        Examples
        --------
        >>> import pyro, pyro.distributions as dist, pyrouq as uq
        >>> def walk(time, y=None):
        ...     with pyro.plate("time", len(time)):
        ...         step = pyro.sample("step", dist.Normal(0.0, 1.0))
        ...         pyro.sample("y", dist.Normal(step.cumsum(0), 0.01), obs=y)
        >>> fit = uq.fit(walk, [0, 1, 2], [1.0, 2.0, 3.0], method="laplace", seed=0)
        >>> pred = fit.forecast([3, 4, 5, 6])
        >>> pred.mean.values.round(1), pred.sd.values[[0, 3]].round(1)
        (array([3., 3., 3., 3.]), array([1., 2.]))
        """
        if target is not None:
            other = self._predicting(target)
            return other.forecast(x_next, steps=steps, draws=draws, seed=seed, **per_row)
        bound, steps = self.bound, None if steps is None else check_count(steps, "steps")
        if not isinstance(bound, BoundProgram) or per_row:
            if x_next is None:
                raise InputError("x_next is missing: give the inputs of the rows to forecast.")
            return self.predict(x_next, draws=draws, seed=seed, **per_row)
        bound.check_prediction()
        source = self.evaluator if draws is None else self.evaluator.thinned(draws)
        source = source if seed is None else replace(source, seed=resolve_seed(seed))
        with isolated(source.seed):
            batch = bound.following(x_next, steps)
        n, first = batch.extras[FOLLOWS], bound.batch.n_rows
        index = pd.RangeIndex(first, first + n) if x_next is None else row_index(x_next, n)
        return source.for_new_rows().prediction(batch, index)

    def _predicting(self, target: str) -> "Fit":
        bound = self.bound
        if not isinstance(bound, BoundProgram):
            raise InputError("target= names a site of a hand-written model. Leave it out.")
        if target not in (outcomes := bound.account.having(OUTCOME)):
            raise InputError(f"target={target!r} is not among the outcomes, {list(outcomes)}.")
        if self.witness:
            self.witness.require_same()
        return (
            self if target == bound.target_site else replace(self, bound=bound.predicting(target))
        )

    def _as_same_rows(self, batch: Batch) -> Batch:
        if self.has_rows and batch.n_rows != self.bound.batch.n_rows:
            raise InputError(
                f"same_rows=True needs the {self.bound.batch.n_rows:,} training rows, in their "
                f"order, and x has {batch.n_rows:,}."
            )
        return batch.with_extras(**{SAME_ROWS: True})

    def extend(self, draws: int, *, progress: bool = True) -> "Fit":
        """A new fit, in which each chain has gone on for this many more draws.

        A chain tunes itself again from its last draw, and the draws of that warm-up are not kept.

        Examples
        --------
        >>> import pyro, pyro.distributions as dist, pyrouq as uq
        >>> fit = uq.fit(lambda: pyro.sample("a", dist.Normal(0.0, 1.0)), seed=0)
        >>> fit.extend(500).posterior["a"].shape
        (4, 1500)
        """
        posterior, info = extended(self, draws, progress)
        longer = replace(self, draws=posterior, info=info)
        vars(longer).update(form=self.form, witness=self.witness)
        if problems := longer.diagnose().problems:
            warn(" ".join(problems), DiagnosisWarning)
        return longer

    def summary(self, level: float = 0.9) -> pd.DataFrame:
        """What the fit found, in the units and labels of the data.

        A linear model gives its coefficients, with each level against the first. A GP gives its
        hyperparameters, a net its noise and each input's relevance, and a hand-written model its
        sites. ``attrs["note"]`` says how to read them.

        Returns
        -------
        DataFrame
            ``mean``, ``sd``, and the ``lower`` and ``upper`` ends of the credible interval of
            this `level`. Chains add ``r_hat``, ``ess_bulk`` and ``ess_tail``. A point has only a
            ``mean``.

        Examples
        --------
        >>> import pyrouq as uq
        >>> x = pd.DataFrame({"dose": np.linspace(0, 10, 50)})
        >>> y = 20 + 3 * x.dose + np.random.default_rng(0).normal(size=50)
        >>> model = uq.BNN(hidden=[], head=uq.heads.Gaussian())
        >>> fit = uq.fit(model, x, y, method="laplace", seed=0)
        >>> fit.summary()["mean"].round().to_dict()
        {'Intercept': 20.0, 'dose': 3.0, 'noise_sd': 1.0}
        """
        return summary(self, self._quantities, level)

    effect = effects.effect
    contrast = effects.contrast
    suggest = design.suggest
    sample_functions = design.sample_functions

    def describe(self) -> pd.DataFrame:
        """The role of each site, as `uq.describe` gives it."""
        return account_table(self.bound, self.dims)

    def diagnose(self) -> Diagnosis:
        """Whether the fit can be trusted as a posterior, and if not, what to try.

        A net is judged by its predictions, as its weights have many equal modes.
        """
        return self._diagnosis

    def methods_paragraph(self) -> str:
        """For a paper: the model, priors, method, settings, seed and versions, then references."""
        return paragraph(self, self.diagnose())

    @cached_property
    def idata(self) -> Any:
        """The fit for ArviZ's summaries, plots and LOO: small, and in the data's units and labels.

        Its posterior has the quantities of `summary`, and the target has its own name. It is an
        `InferenceData` on ArviZ 0.x, and a `DataTree` on 1.x. `to_arviz` has every site and group.
        """
        return idata(self, self._quantities)

    def to_arviz(self, x_new: Any = None, *, groups: Collection[str] | None = None) -> Any:
        """Everything for ArviZ: an `InferenceData` on ArviZ 0.x, and a `DataTree` on 1.x.

        Parameters
        ----------
        x_new
            Rows for the ``predictions`` group.
        groups
            Only these groups. By default, all that apply.
        """
        return export(self, x_new, groups)

    def save(self, path: str | PathLike[str], *, data: bool = True) -> None:
        """Write one netCDF file, which `uq.load` and `az.from_netcdf` both open.

        With ``data=False``, the training rows are left out where prediction does not need them.
        """
        storage.save(self, path, data=data)

    def __repr__(self) -> str:
        chains, draws = self.draws.shape
        sizes = {"chains": f"{chains} chains × {draws} draws", "point": "a point"}
        size = sizes.get(self.draws.kind, f"{chains * draws} draws")
        method, seconds = self.info["method"], self.info["seconds"]
        return f"<Fit of {self.bound.name} by {method}: {size}, {seconds:.1f} s>"

    def _repr_html_(self) -> str:
        notices = "".join(f"<li>{html.escape(text)}</li>" for text in self.info.get("notices", ()))
        title = html.escape(repr(self)[1:-1])
        return f"<div><b>{title}</b><ul>{notices}</ul>{self.diagnose()._repr_html_()}</div>"

    @cached_property
    def _quantities(self) -> xr.Dataset:
        return quantities(self)

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return diagnose(self)


# Format 1 gave a fit without its rows a class of its own.
Storable.registry["fitting.RowlessFit"] = Fit
