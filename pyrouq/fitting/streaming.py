"""Binding a model to a `DataLoader`, or to the shards of several processes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from pyrouq.core.executors import Ranks
from pyrouq.core.torch_internals import tensors_in
from pyrouq.data.batch import Batch
from pyrouq.data.stream import Loader, Rows, Stream, Survey
from pyrouq.errors import FitError, InputError, UnsupportedError, notice, warn
from pyrouq.fitting.result import Fit
from pyrouq.fitting.rowless import without_rows
from pyrouq.inference.method import Method
from pyrouq.inference.registry import NAMED, choose, resolve
from pyrouq.protocols import BoundModel

_PASSES, _SHARD_BATCH = 10, 512


@dataclass(frozen=True)
class Source:
    """Where this rank's rows come from: a `loader`, or else `rows` in memory."""

    loader: Loader | None
    rows: Rows | None
    ranks: Ranks

    @classmethod
    def of(cls, x: Any, y: Any, ranks: Ranks, **per_row: Any) -> "Source | None":
        """None for ordinary data."""
        loaded = isinstance(x, DataLoader)
        if not loaded and ranks.count == 1:
            return None
        if loaded and y is not None:
            raise InputError("With a DataLoader as x, leave out y: the loader gives (x, y).")
        if given := [name for name, value in per_row.items() if value is not None]:
            raise UnsupportedError(
                f"{given[0]}= needs all the rows in one process. Pass x and y as arrays or tables, "
                "or make it a part of x and use it in a hand-written model."
            )
        return cls(Loader(x), None, ranks) if loaded else cls(None, Rows.of(x, y), ranks)

    def bind(self, bind: Callable[[Any, Any], BoundModel], seed: int) -> BoundModel:
        """Bind to one sample of all ranks' rows, so that each has the same scales and classes."""
        source, survey = self._counted_once(self._survey(seed), seed)
        return source._bound(bind, self.ranks.gather(survey), seed)

    def _counted_once(self, survey: Survey | None, seed: int) -> tuple["Source", Survey | None]:
        """An `IterableDataset` that does not shard itself gives all its rows to every worker."""
        if survey is None or self.loader is None or (workers := self.loader.copies) < 2:
            return self, survey
        single, share = replace(self, loader=self.loader.with_one_worker()), survey.n_rows / workers
        alone = single._survey(seed, most=share)
        if alone is None or alone.n_rows != share:
            return self, survey
        if (workers * alone.checksum - survey.checksum) % 2**64:
            warn(
                f"Each of the DataLoader's {workers} workers gives as many rows as one does alone. "
                f"If they are augmented copies of the same rows, each counts {workers} times: "
                "shard the dataset by torch.utils.data.get_worker_info()."
            )
            return self, survey
        notice(
            f"Each of the DataLoader's {workers} workers gives all the rows, so one is used. To "
            "use them all, shard the dataset by torch.utils.data.get_worker_info()."
        )
        return single, alone

    def _bound(
        self, bind: Callable[[Any, Any], BoundModel], surveys: list[Any], seed: int
    ) -> BoundModel:
        if empty := [rank for rank, survey in enumerate(surveys) if survey is None]:
            raise InputError("x has no rows" + f" on rank {empty[0]}" * (len(surveys) > 1) + ".")
        if len({survey.checksum for survey in surveys}) < len(surveys):
            raise InputError(
                "Two ranks have the same rows, which would then count twice. Give each its own "
                "shard, such as x[rank::world_size], or give the loader a DistributedSampler."
            )
        survey = Survey.merged(surveys)
        bound, n, held = bind(*survey.sample), survey.n_rows, len(survey.keys)
        if len(surveys) == 1 and held == n and self._repeats(survey, seed):
            notice(f"The DataLoader's {n:,} rows are few, so they are kept in memory.")
            return bound
        if not bound.independent_rows or bound.batch.n_rows != held or held < 2:
            raise UnsupportedError(
                "Rows can be streamed or sharded only where each has a target and a term of its "
                "own in the likelihood. An exact GP, a graph, a time series or a latent site for "
                "each row needs them all at once: pass arrays, or use GP(inducing=...)."
            )
        if self.loader and held >= 100 and survey.is_ordered(_some_columns(bound.batch)):
            warn(
                "The DataLoader's rows come in an order, so the fit will lean towards those that "
                "it saw last. Pass shuffle=True, or shuffle the rows where they are stored."
            )
        shards = tuple(one.n_rows for one in surveys)
        size = self.ranks.gather(self.loader.batch_size if self.loader else _SHARD_BATCH)[0]
        rows = self._encoded(bound, shards[self.ranks.own])
        # Where a method takes a first look at "all" the rows, the sample stands for them.
        sample = bound.batch._replace(weights=torch.full((held,), n / held, dtype=bound.dtype))
        stream = Stream(rows, shards, size, survey.cell_checksum, self.ranks)
        return replace(bound, batch=sample, stream=stream)

    def _survey(self, seed: int, most: float = np.inf) -> Survey | None:
        """It stops once it has seen more than `most` rows."""

        def chunks() -> Iterator[Rows]:
            seen = 0
            for chunk in self.loader.chunks(seed) if self.loader else [self.rows]:
                if chunk and chunk.n_rows:
                    yield chunk
                    if (seen := seen + chunk.n_rows) > most:
                        return

        return Survey.of(chunks(), [seed, self.ranks.own])

    def _repeats(self, survey: Survey, seed: int) -> bool:
        """False where the loader augments its rows."""
        again = self._survey(seed + 1)
        return again is None or again.checksum == survey.checksum

    def _encoded(self, bound: BoundModel, n_rows: int) -> Any:
        if (loader := self.loader) is None:
            assert self.rows is not None
            return bound.for_training(bound.encode(*self.rows))

        def read(seed: int) -> Iterator[Batch]:
            done = 0
            for chunk in loader.chunks(seed):
                try:
                    yield bound.for_training(bound.encode(*chunk))
                except InputError as error:
                    where = f"Counting from the DataLoader's row {done:,} as row 0"
                    raise InputError(f"{where}: {error}") from None
                done += chunk.n_rows
            if abs(done - n_rows) > n_rows / 100:
                raise InputError(
                    f"The DataLoader gave {n_rows:,} rows on its first pass and {done:,} on a "
                    "later one. Its dataset must start afresh each time that __iter__ is called."
                )

        return read


def for_stream(method: Method | str, model: BoundModel, stream: Stream) -> Method:
    """The method, with the batch size and the number of steps that suit these rows."""
    able = [name for name, known in NAMED.items() if known.least_streamed_steps]
    if method == "auto":
        method = name if (name := choose(model)[0]) in able else "svi"
        notice(f"method='auto' chose {method!r}: {stream.n_rows:,} rows come in minibatches.")
    chosen: Any = resolve(method, model)
    if not chosen.least_streamed_steps:
        raise UnsupportedError(
            f"{type(chosen).__name__} needs all the rows at once, and these {stream.n_rows:,} are "
            f"streamed or sharded. Pass arrays in one process, or use one of {able}."
        )
    # A minibatch has fewer rows than the sample: that is how the two are told apart.
    size = min(chosen.batch_size or stream.batch_size, model.batch.n_rows - 1, *stream.shards)
    one_pass = -(-max(stream.shards) // size)
    steps = chosen.steps or max(chosen.least_streamed_steps, _PASSES * one_pass)
    if steps < one_pass:
        warn(
            f"{steps:,} steps of {size:,} rows see {steps / one_pass:.0%} of the data, and the "
            f"posterior is as narrow as if they had seen all. Take at least {one_pass:,} steps."
        )
    return replace(chosen, batch_size=size, steps=steps)


def finished(fit: Fit, stream: Stream) -> Fit:
    """The fit without its sample, which must not pass for the training rows."""
    ends = [*fit.draws.samples.values(), *fit.draws.points.values()]
    sizes = stream.ranks.gather([float(values.double().abs().mean()) for values in ends])
    if not np.allclose(sizes, sizes[0], rtol=1e-3):
        raise FitError(
            "The ranks ended with different fits. Give each the same model and method, on the "
            "same kind of processor."
        )
    bound = replace(fit.bound, batch=fit.bound.batch._replace(weights=None), stream=None)
    fit = replace(fit, bound=bound, info=fit.info | {"streamed_rows": stream.n_rows})
    return without_rows(fit) or replace(fit, verdict=vars(fit.diagnose()))


def _some_columns(batch: Batch) -> np.ndarray:
    tensors = tensors_in((batch.y, batch.x, batch.extras))
    parts = [t.reshape(len(t), -1)[:, :20].double() for t in tensors]
    return torch.cat(parts, 1).numpy(force=True)
