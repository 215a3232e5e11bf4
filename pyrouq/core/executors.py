"""Where work runs: here, on the user's executor, or in the processes of a ``torchrun``."""

import atexit
import functools
import io
import os
import pickle
import uuid
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar

import cloudpickle
import torch
from torch import Tensor, distributed

from pyrouq.core.isolation import isolated, validation
from pyrouq.errors import InputError, listening, notice

Job = TypeVar("Job")
Result = TypeVar("Result")

_IMPORTED_IN = os.getpid()
_MAX_BYTES_PER_JOB = 8_000_000  # A larger function goes to Dask once, for all jobs.


def check_executor(executor: Any) -> Any:
    """The executor, or None where jobs are best run by the caller.

    Pyro has one handler stack for each process, so a pool's threads could only run one at a time.
    """
    usable = isinstance(executor, Executor) or hasattr(executor, "get_executor")
    if executor is not None and (not usable or isinstance(executor, type)):
        raise InputError(
            f"executor={executor!r}: give a running concurrent.futures executor, such as "
            "ProcessPoolExecutor(4), or a dask.distributed.Client."
        )
    return None if isinstance(executor, ThreadPoolExecutor) else executor


def map_jobs(
    fn: Callable[[Job], Result],
    jobs: Sequence[Job],
    executor: Any = None,
    on_done: Callable[[int, Result], Any] = lambda number, result: None,
) -> list[Result]:
    """``fn(job)`` for each job, in order. A job carries its own seed, and may be run twice.

    `fn` holds what the jobs share, and may be a closure. A worker's notices and warnings are raised
    again here. `on_done` is called with each result as it comes.
    """
    results: dict[int, Result] = {}
    if (executor := check_executor(executor)) is None:
        for number, job in enumerate(jobs):
            results[number] = fn(job)
            on_done(number, results[number])
        return list(results.values())

    shared: Any = _packed(fn)
    if not isinstance(executor, Executor):
        # Dask sends jobs to the worker that holds their input, so only a large one is shared. It
        # is a task and not scattered data, so that it can be made again if that worker dies.
        if len(shared) > _MAX_BYTES_PER_JOB:
            shared = executor.submit(bytes, shared, pure=False)
        executor = executor.get_executor(pure=False)
    sender = _Sender(_process_name(os.getpid()), torch.get_default_dtype(), torch.is_grad_enabled())
    pending = {}
    try:
        with isolated():  # A pool may fork here, and a lock held by another thread would stay held.
            for number, job in enumerate(jobs):
                pending[executor.submit(_run_on_worker, shared, _packed(job), sender)] = number
        for future in as_completed(pending):
            number, reply = pending.pop(future), future.result()
            results[number] = fn(jobs[number]) if reply is None else _unpack_reply(reply)
            on_done(number, results[number])
    finally:
        for future in pending:
            future.cancel()
    return [results[number] for number in range(len(jobs))]


class _Sender(NamedTuple):
    process: str
    dtype: torch.dtype
    grad: bool


@cache
def _process_name(pid: int) -> str:
    """Unique among machines, which a process id is not. A forked child gets its own."""
    return f"{uuid.uuid4()}-{pid}"


def _run_on_worker(shared: bytes, job: bytes, sender: _Sender) -> bytes | None:
    """Run one job. A worker in the sender's process hands it back: the sender holds the lock."""
    if sender.process == _process_name(os.getpid()):
        return None
    if os.getpid() != _IMPORTED_IN:
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and it waits for them.
    notices: list[str] = []
    with isolated(0, sender.dtype), torch.set_grad_enabled(sender.grad), validation(True):
        with listening(notices.append), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            result = _unpacked(shared)(pickle.loads(job))
        return _packed((result, notices, [(str(w.message), w.category) for w in caught]))


def _unpack_reply(reply: bytes) -> Any:
    result, notices, caught = pickle.loads(reply)
    for message in notices:
        notice(message)
    for message, category in dict.fromkeys(caught):
        warnings.warn(message, category, stacklevel=2)
    return result


# A worker keeps the last function, and so what has been compiled for it, for the next job.
_unpacked = lru_cache(maxsize=1)(pickle.loads)


def _packed(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Pickler(file).dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise InputError(
            f"The model cannot be sent to a worker: {error}. Keep open files, locks and "
            "connections out of what it refers to, or leave out executor=."
        ) from error
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    """Leaves behind what our objects have cached: traces, compiled code and weak references."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Executor) or hasattr(type(value), "get_executor"):
            return type(None), ()  # A job hands out no jobs of its own.
        if cached := _cached_names(type(value)):  # type: ignore[arg-type]
            state = {name: field for name, field in vars(value).items() if name not in cached}
            return object.__new__, (type(value),), state
        return super().reducer_override(value)


@lru_cache(maxsize=1024)
def _cached_names(kind: type) -> frozenset[str]:
    ours = [base for base in kind.__mro__ if str(base.__module__).startswith("pyrouq.")]
    members = [member for base in ours for member in vars(base).items()]
    return frozenset(
        name for name, member in members if isinstance(member, functools.cached_property)
    )


@dataclass(frozen=True)
class Ranks:
    """This process's number, and how many there are. By default it is alone."""

    own: int = 0
    count: int = 1

    @classmethod
    def join(cls) -> "Ranks":
        """Torch's default process group, which is started on gloo if there is none."""
        if not distributed.is_initialized():
            if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
                raise InputError(
                    "distributed=True needs several processes: start the script with "
                    "`torchrun --standalone --nproc-per-node 2 script.py`."
                )
            distributed.init_process_group("gloo")
            atexit.register(_destroy_process_group)
        return cls(distributed.get_rank(), distributed.get_world_size())

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, in order. All must call it."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value)
        return values

    def average(self, *tensors: Tensor) -> None:
        """Replace each tensor with its mean over the ranks, in one exchange. All must call it."""
        if self.count > 1:
            flat = torch.cat([tensor.flatten().double() for tensor in tensors]) / self.count
            distributed.all_reduce(flat)
            for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
                tensor.copy_(mean.view_as(tensor))


def _destroy_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
