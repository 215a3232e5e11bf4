"""Bind a model to data, and run a method on it."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from typing import Any

import torch
from pyro import poutine

from pyrouq.compiler import Compile, Density
from pyrouq.core.executors import Ranks, check_executor
from pyrouq.core.isolation import isolated, resolve_seed, validation
from pyrouq.core.progress import Progress
from pyrouq.data.schema import Schema
from pyrouq.errors import DiagnosisWarning, InputError, UnsupportedError, listening, notice, warn
from pyrouq.fitting import resuming, streaming
from pyrouq.fitting.conflict import conflicts
from pyrouq.fitting.divergences import less_divergent
from pyrouq.fitting.fidelity import judged
from pyrouq.fitting.gradients import check_gradients
from pyrouq.fitting.inputs import Inputs
from pyrouq.fitting.labels import check_labels
from pyrouq.fitting.paragraph import settled, versions
from pyrouq.fitting.reformulation import (
    Exact,
    form_for,
    has_own_guide,
    restored,
    starts_for,
)
from pyrouq.fitting.result import Fit
from pyrouq.fitting.starting import given_starts
from pyrouq.fitting.unusual import leaks
from pyrouq.inference.checkpoint import Checkpoint
from pyrouq.inference.laplace import Laplace
from pyrouq.inference.map import MAP
from pyrouq.inference.mcmc.sampler import Sampler
from pyrouq.inference.method import Method, Run
from pyrouq.inference.registry import resolve
from pyrouq.inference.vi import SVI
from pyrouq.program import bind_function
from pyrouq.protocols import BoundModel, Model, Posterior
from pyrouq.protocols.abilities import UserProgram, is_continuous
from pyrouq.supervised import Supervised, noisy_inputs_of


def fit(
    model: Model | Callable[..., Any],
    x: Any = None,
    y: Any = None,
    *,
    method: Method | str = "auto",
    seed: int | None = None,
    progress: bool = True,
    compile: Compile = "auto",
    executor: Any = None,
    checkpoint: str | PathLike[str] | None = None,
    distributed: bool = False,
    target: str | None = None,
    kind: str | None = None,
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    weights: Any = None,
    y_sd: Any = None,
    x_sd: Any = None,
    offset: Any = None,
    groups: Any = None,
    censored: Any = None,
    trials: Any = None,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    init: Mapping[str, Any] | Fit | None = None,
) -> Fit:
    """Fit a model to data, by any method.

    Parameters
    ----------
    model
        A packaged model such as ``uq.BNN()``, or a Pyro function ``model(x, y=None)``. It is not
        changed.
    x, y
        Predictors and targets. A Pyro function gets them as tensors, in their own units; with
        neither, it is called as ``model()``. `x` may be a torch ``DataLoader`` of ``(x, y)``, which
        a minibatch method streams.
    method
        A name such as "nuts", "mclmc", "svi", "flow", "laplace" or "map", or an object with
        settings such as ``uq.NUTS(draws=500)``. "auto" chooses by the model's kind and size.
    seed
        With a seed the fit is repeatable, and leaves every global random stream as it was.
    progress
        Show progress in a terminal or a notebook. A pipe never gets any.
    compile
        "auto" compiles the model where that saves time. True always tries, and warns if it cannot.
    executor
        A `concurrent.futures` executor or a Dask ``Client``, for chains and ensemble members.
    checkpoint
        A file that keeps the fit's progress. The same call goes on from it after a kill.
    distributed
        Under ``torchrun``: each process passes its own shard of the rows, and all get the same fit.
    target
        The site to predict, where a Pyro function observes several.
    kind
        "statistical" or "net": which defaults and which diagnosis a Pyro function gets. It is
        statistical unless its latents are the weights of a net.
    dims, coords
        Names for each site's axes, and labels for each name, as in ArviZ. Plates, columns and the
        index fill them by default.
    weights, y_sd, offset
        For each row: how many times it counts, its known measurement error, and its exposure.
    x_sd
        Known noise on the inputs of a BNN or a GP, in their units: one sd, one for each column or
        cell, or a dict by column. The model is then of the true inputs, which are latent.
    censored
        For each row: 0 where y is exact, 1 (or True) where the truth is above it, and −1 where it
        is below. A Pyro function declares this as ``infer={"censored": c}`` on its site.
    trials
        For the `Binomial` head: how many trials each row's successes are out of.
    groups
        A column of `x` whose levels are integer-coded, and label the plate of that name.
    args, kwargs
        In place of `x` and `y`, the arguments of a Pyro function with a list of its own.
    init
        Where to start: values of some latent sites, or a fit that has such sites.

    Returns
    -------
    Fit
        A warning is given if its ``diagnose()`` finds problems.

    Examples
    --------
    >>> import numpy as np, pyro, pyro.distributions as dist, pyrouq as uq
    >>> def line(x, y=None):
    ...     slope = pyro.sample("slope", dist.Normal(0.0, 10.0))
    ...     with pyro.plate("row", len(x)):
    ...         pyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)
    >>> x = np.linspace(0, 1, 50)
    >>> fit = uq.fit(line, x, 2 * x, seed=0)
    >>> fit.predict([3.0]).mean.values.round(1)
    array([6.])
    """
    started, ranks = time.perf_counter(), Ranks.join() if distributed else Ranks()
    saved, progress = Checkpoint(checkpoint, writes=ranks.own == 0), progress and ranks.own == 0
    seed = ranks.gather(resolve_seed(saved.header.get("seed") if seed is None else seed))[0]
    per_row = {"weights": weights, "y_sd": y_sd, "offset": offset, "groups": groups}
    per_row |= {"censored": censored, "trials": trials, "x_sd": x_sd}
    source = streaming.Source.of(x, y, ranks, **per_row)

    def to_rows(x: Any, y: Any) -> BoundModel:
        return bind(model, x, y, target=target, kind=kind, args=args, kwargs=kwargs, **per_row)

    with _notices(Progress(progress)) as notices, isolated(seed):
        bound = source.bind(to_rows, seed) if source else to_rows(x, y)
        if bound.stream:
            method = streaming.for_stream(method, bound, bound.stream)
        for message in leaks(Inputs.of(bound)):
            notice(message)
    options: dict[str, Any] = {"dims": dims, "coords": coords, "executor": executor, "judge": True}
    options["init"] = init
    result = fit_bound(
        bound, method, seed=seed, progress=progress, compile=compile, checkpoint=saved, **options
    )
    if isinstance(bound, Supervised) and bound.beliefs is not None:
        without = fit_bound(replace(bound, beliefs=None), method, seed=seed, compile=compile)
        problems = result.draws.problems + conflicts(bound.beliefs, without.evaluator)
        result = replace(result, draws=replace(result.draws, problems=problems))
    if bound.stream:
        result = streaming.finished(result, bound.stream)
    elif source:
        result.info["loaded_rows"] = bound.batch.n_rows
    result.info["notices"][:0] = notices
    result.info["seconds"] = time.perf_counter() - started
    if doubts := result.diagnose().problems:
        warn(" ".join(doubts), DiagnosisWarning)
    return result


def bind(model: Model | Callable[..., Any], x: Any, y: Any, **options: Any) -> BoundModel:
    """A new bound model. Options that are None are left out."""
    options = {name: value for name, value in options.items() if value is not None}
    if isinstance(model, BoundModel):
        model = model.source
    if isinstance(model, type) or not callable(model):
        hint = f"Did you mean {model.__name__}()? " if isinstance(model, type) else ""
        raise InputError(
            f"{hint}model must be a packaged model such as uq.BNN(), or a Pyro function."
        )
    if not isinstance(model, Model):
        if own := options.keys() & {"censored", "trials"}:
            raise InputError(
                f"{min(own)}= is for a packaged model. A Pyro function reads it from x, and "
                "declares censoring as infer={'censored': c} on the observed site."
            )
        if "x_sd" in options:
            raise InputError(
                "x_sd= is for a BNN or a GP. In a Pyro function, sample the true input, and "
                "observe its measurement from x."
            )
        bound = bind_function(model, x, y, **options)
        return replace(bound, schema=Schema.learn(x, y, options.get("groups")))
    if options.keys() & {"args", "kwargs"}:
        raise InputError("args= and kwargs= are for a Pyro function. Give this model x and y.")
    if "kind" in options:
        raise InputError("kind= is for a hand-written model. A packaged model knows its own.")
    if "target" in options:
        raise InputError(
            "target= names a site of a hand-written model. Pass the target's values as y."
        )
    return model.bind(x, y, **options)


def fit_bound(
    bound: BoundModel,
    method: Method | str = "auto",
    *,
    seed: int | None = None,
    progress: bool = False,
    compile: Compile = "auto",
    dims: Mapping[str, Sequence[str]] | None = None,
    coords: Mapping[str, Any] | None = None,
    executor: Any = None,
    checkpoint: Checkpoint | None = None,
    judge: bool = False,
    init: Any = None,
) -> Fit:
    """As `fit`, for a bound model. It gives no warning, and checks an approximation on `judge`."""
    started, seed = time.perf_counter(), resolve_seed(seed)
    if not (compile == "auto" or isinstance(compile, bool)):
        raise InputError(f"compile={compile!r}: give 'auto', True or False.")
    run = Run(
        seed, Progress(progress), check_executor(executor), checkpoint or Checkpoint(), compile
    )
    with _notices(run.progress) as notices, isolated(seed, bound.dtype), poutine.block():
        if not (bound.sites or bound.points or bound.kind.preferred_method):
            raise InputError(
                "The model has nothing to fit: no pyro.sample without obs=, and no pyro.param. "
                "A plain torch net goes in uq.BNN(net)."
            )
        form, handled = form_for(bound, method)
        method = resolve(method, form)
        if noisy := noisy_inputs_of(bound):
            method = _for_noisy_inputs(method, bound, noisy.integrated)
        if form is bound:
            bound = form = method.prepare(bound, run)
        labels, starts = check_labels(bound, dims, coords), given_starts(bound, init)
        if starts and has_own_guide(method):
            raise InputError(
                "A guide of your own has its own start, such as init_loc_fn: drop init=."
            )
        density = Density(form, compile, init=starts_for(form, starts))
        if form.sites or form.points:
            posterior = _infer(method, density, run)
            density, posterior = less_divergent(method, density, posterior, run, starts)
        elif form is not bound:
            notice("No site is left to fit, so the draws are exact and independent.")
            method, posterior = Exact(), Exact().run(density, run)
        else:  # Such as a GP with fixed hyperparameters, which conditions on its data by itself.
            method, posterior = MAP(), Posterior("point", {})
        if judge:
            slow = any(kernel.why_slow for kernel in density.kernels.values())
            posterior = judged(form, method, posterior, run, slow)
        posterior = restored(density.model, posterior)
    backends = _backends(density)
    info = {
        "method": method.name,
        "compiled": bool(backends & {"native", "inductor"}),
        "backend": "+".join(sorted(backends)) or "eager",
        "gradient_evaluations": 0,
        **posterior.info,
        "seconds": time.perf_counter() - started,
        "seed": seed,
        "notices": notices,
        "versions": dict(versions()),
    }
    method = settled(method, posterior)
    result = Fit(
        bound, method, posterior, info | ({"handled": handled} if handled else {}), *labels
    )
    vars(result)["form"] = density.model  # As it would be made again, at the cost of its checks.
    if result.witness:
        result.witness.require_same()  # The first look is what later ones are held to.
    return result


def _for_noisy_inputs(method: Method, bound: BoundModel, integrated: bool) -> Method:
    """Only a method that goes by the log density alone sees the model of the true inputs."""
    if integrated:
        if isinstance(method, Laplace) and method.curvature in (None, "exact"):
            method, plain = replace(method, curvature="exact"), not method.linearize
        elif isinstance(method, SVI):
            plain = method.estimator in (None, "plain")
        else:
            plain = isinstance(method, Sampler | MAP)
        if not plain:
            raise UnsupportedError(
                f"This {type(method).__name__} reads a net at its measured inputs, and would undo "
                "x_sd=. Use method='nuts', 'laplace', 'svi' or 'map'."
            )
    elif not isinstance(method, Sampler) or method.least_streamed_steps:
        raise UnsupportedError(
            f"With x_sd=, each row's true inputs are latent, and {type(method).__name__} would fit "
            "them to the noise of y, not average over them. Use method='nuts' or 'mclmc'."
        )
    elif bound.batch.weights is not None:
        raise UnsupportedError(
            "With x_sd=, each row has true inputs of its own, so it cannot stand for several. Give "
            "each measured row once, with no weights=."
        )
    return method


def _infer(method: Method, density: Density, run: Run) -> Posterior:
    method.check(density.model)
    written = isinstance(density.model, UserProgram)
    if run.executor is not None and (density.model.stream or not method.parallel):
        why = "streamed rows" if density.model.stream else "no chains or members to hand out"
        notice(f"executor= is not used: this {type(method).__name__} fit has {why}.")
        run = replace(run, executor=None)
    with torch.enable_grad():
        if is_continuous(density.model):
            density.validate(density.start(1)[0])
        doubts = check_gradients(density.model, method) if written else ()
        resuming.claim(run.checkpoint, density, method, run.seed)
        try:
            with validation(False):
                posterior = method.run(density, run)
        finally:
            run.checkpoint.flush()
    return replace(posterior, problems=(*doubts, *posterior.problems))


def _backends(density: Density) -> set[str]:
    return {kernel.backend.name for kernel in density.kernels.values()}


@contextmanager
def _notices(progress: Progress) -> Iterator[list[str]]:
    """Collect each notice, and show it, once."""
    notices: list[str] = []

    def hear(message: str) -> None:
        if message not in notices:
            notices.append(message)
            progress.say(message)

    with listening(hear):
        yield notices
