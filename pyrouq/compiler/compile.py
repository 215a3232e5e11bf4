"""Compile a tensor function: trace it, pick a backend, and check the result against Python."""

import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, fx

from pyrouq.compiler import native, tracing
from pyrouq.compiler.native import Library
from pyrouq.compiler.tracing import Function, Recording
from pyrouq.core.isolation import borrowed_lock, validation
from pyrouq.core.torch_internals import version_of
from pyrouq.errors import notice, warn

Compile = Literal["auto"] | bool

WORK: Counter[str] = Counter()
"""How many "traces" and "compilations" this process has done."""

# The numbers of calls from which tracing, and Inductor's long build, repay their cost. The choice
# never looks at a clock or at the cache, so that a seed always gives the same draws.
_WORTH_TRACING = 400
_WORTH_INDUCTOR = 200_000
_TOLERANCE = {torch.float32: 2e-3, torch.float64: 1e-5}
_recent: OrderedDict[tuple[Any, ...], tuple["Backend", str]] = OrderedDict()


class Backend(Protocol):
    """A way to run a function: "native", "inductor", "torchscript" or "eager"."""

    @property
    def name(self) -> str: ...

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        """A call that reads inputs ``(chain, block, ...)`` and writes outputs ``(chain, ...)``."""


@dataclass(frozen=True)
class Kernel:
    """A compute kernel: a function of tensors with fixed shapes, to be called many times.

    Attributes
    ----------
    args, results
        Examples, which give shapes, dtypes and layouts.
    why_slow
        The reason, where it was meant to be compiled and is not.
    """

    backend: Backend
    args: Sequence[Tensor]
    results: Sequence[Tensor]
    captured: Sequence[Tensor] = ()
    why_slow: str | None = None
    guard: "_Guard | None" = None

    @property
    def compiled(self) -> bool:
        return self.backend.name in ("native", "inductor")

    def bind(self, args: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        """A call that reads and writes these very tensors, each time that it is made.

        Outputs are ``(chain, ...)``, or have the results' own shapes. An argument has no extra
        axis, or ``(chain, ...)``, or ``(chain, block, ...)``; results are summed over blocks. An
        output may also be an argument. Calls may run in several threads, unless the backend is
        "eager".
        """
        if self.guard is None:
            return self._bind(args, outputs)
        kernel = self.guard.rebuild() if self.guard.broken() else self
        run = kernel._bind(args, outputs)

        @wraps(run, assigned=(), updated=())
        def guarded() -> None:
            nonlocal kernel, run
            if kernel.guard and kernel.guard.broken():
                with borrowed_lock():
                    kernel = kernel.guard.rebuild()
                run = kernel._bind(args, outputs)
            run()

        return guarded

    def _bind(self, args: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        outputs = [
            out[None] if out.ndim == r.ndim else out
            for out, r in zip(outputs, self.results, strict=True)
        ]
        inputs = [t.detach() for t in (*args, *self.captured)]
        for i, like in enumerate([*self.args, *self.captured]):
            extra = inputs[i].ndim - like.ndim
            inputs[i] = inputs[i][(slice(None),) * extra + (None,) * (2 - extra)]
            _require_layout(inputs[i][0, 0], like)
        for out, result in zip(outputs, self.results, strict=True):
            _require_layout(out[0], result)
        lead = len(outputs[0]), max(t.shape[1] for t in inputs)
        return self.backend.bind([t.expand(*lead, *t.shape[2:]) for t in inputs], outputs)

    def __call__(self, *args: Tensor) -> list[Tensor]:
        """One call, with new outputs."""
        outputs = [torch.empty_like(result) for result in self.results]
        self.bind(args, outputs)()
        return outputs


@dataclass(frozen=True)
class _Guard:
    """The data whose values shaped a graph, and how to make another if they are changed."""

    versions: list[tuple[Tensor, int]]
    rebuild: Callable[[], Kernel]

    def broken(self) -> bool:
        return any(version_of(tensor) != version for tensor, version in self.versions)


def compile_kernel(
    fn: Function,
    args: Sequence[Tensor],
    *,
    calls: int,
    compile: Compile = "auto",
    also_at: Sequence[Sequence[Tensor]] = (),
    native_only: bool = False,
) -> Kernel:
    """The fastest form of `fn` that is worth building for this many calls, and agrees with it.

    Parameters
    ----------
    fn
        Takes tensors and returns a sequence of them. It may run Pyro programs, call
        `torch.autograd.grad`, draw random numbers, and read tensors from its closure. The kernel
        reads those same tensors, so it sees later in-place changes to them. Python may read
        their values, but none that depends on `args`.
    args, also_at
        Example arguments, and more of them to check at.
    native_only
        Where generated C++ cannot be had, give the eager kernel at once.
    """
    args = [arg.detach() for arg in args]
    wanted = compile is True or (compile == "auto" and calls >= _WORTH_TRACING)
    with validation(False):
        if not wanted or any(arg.device.type != "cpu" for arg in args):
            return _eager(fn, args, _seeded(fn, args))
        try:
            recorded = _seeded(lambda *inputs: tracing.record(fn, inputs), args)
        except Exception as error:  # If the fault is the function's own, it is raised again.
            return _eager(fn, args, _seeded(fn, args), f"it cannot be traced [{_brief(error)}]")
        if recorded.frozen:
            why = f"it cannot be traced, as it reads a latent in Python ({recorded.frozen})"
            why += "; use torch.where"
            return _eager(fn, args, recorded.results, why)
        eager, guard = _eager(fn, args, recorded.results), None
        if recorded.read:
            options: dict[str, Any] = {"also_at": also_at, "native_only": native_only}
            again = partial(compile_kernel, fn, args, calls=calls, compile=compile, **options)
            guard = _Guard([(tensor, version_of(tensor)) for tensor in recorded.read], again)
        search = _Search(recorded, compile is True or calls >= _WORTH_INDUCTOR, native_only)
        try:
            for backend in search.candidates():
                kernel = Kernel(backend, args, eager.results, recorded.captured, guard=guard)
                if _agree(kernel, eager, also_at):
                    search.remember(backend)
                    return kernel if kernel.compiled else replace(kernel, why_slow=search.why)
                search.why = "its compiled form gave other numbers than Python did"
        except Exception as error:  # Torch's own compilers fail in many ways.
            search.why = f"it could not be compiled [{_brief(error)}]"
        return replace(eager, why_slow=search.why)


def _eager(
    fn: Function, args: Sequence[Tensor], results: Sequence[Tensor], why: str | None = None
) -> Kernel:
    results = [result.detach().clone(memory_format=torch.contiguous_format) for result in results]
    return Kernel(_TorchBackend(fn, "eager"), args, results, why_slow=why)


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0][:120]


def report_fallback(kernel: Kernel, compile: Compile) -> None:
    """Say why a model runs on a slow path: as a warning, if the user asked for the fast one."""
    if kernel.why_slow:
        say = warn if compile is True else notice
        say(f"The model is not compiled, so the same result takes longer: {kernel.why_slow}.")


@dataclass
class _Search:
    """The backends to try for one recording.

    Attributes
    ----------
    why
        What went wrong with the last of them.
    """

    recorded: Recording
    inductor: bool
    native_only: bool
    why: str = ""

    def candidates(self) -> Iterator[Backend]:
        """Best first. Each is built only if those before it failed their check."""
        compiler, graph = native.find_compiler(), self.recorded.graph
        if compiler is None:
            self.why = native.why_no_compiler()
        elif library := Library.cached(self.recorded.key, compiler):
            yield _NativeBackend(library)
        if not self.native_only and self._key in _recent:
            backend, self.why = _recent[self._key]
            yield backend
        if compiler is not None:
            WORK["traces"] += 1
            try:
                core, noise = tracing.in_core_operations(graph)
                drawn = [node.example.contiguous() for node in core.inputs[len(graph.inputs) :]]
                source, scratch = native.lower(core, [*(n.example for n in graph.inputs), *drawn])
                WORK["compilations"] += 1
                metadata = {"noise": noise, "scratch": scratch}
                yield _NativeBackend(Library.build(self.recorded.key, compiler, source, metadata))
            except native.NotLowered as error:
                self.why = f"the code generator lacks {error}"
            except (native.BuildError, OSError) as error:
                self.why, compiler = f"the build failed: {error}", None
        if self.native_only:
            return
        module = tracing.unrolled(graph).as_module()
        if compiler is not None and self.inductor:
            WORK["compilations"] += 1
            yield _inductor(module)
        yield _torchscript(module, [node.example.detach() for node in graph.inputs])

    def remember(self, backend: Backend) -> None:
        if backend.name != "native":  # Those are on disk.
            _recent[self._key] = backend, self.why
            if len(_recent) > 16:
                _recent.popitem(last=False)

    @property
    def _key(self) -> tuple[Any, ...]:
        return self.recorded.key, self.inductor, native.find_compiler()


def _agree(kernel: Kernel, eager: Kernel, also_at: Sequence[Sequence[Tensor]]) -> bool:
    """With the recorded run, and with at least one in which nothing was watching."""
    for args in (eager.args, *also_at):
        try:
            found = _seeded(kernel, args)
        except RuntimeError:  # Inductor builds on its first call, and may fail then.
            return False
        wanted = eager.results if also_at and args is eager.args else _seeded(eager, args)
        if not all_close(found, wanted, {arg.dtype for arg in args}):
            return False
    return True


def _seeded(fn: Callable[..., Any], args: Sequence[Tensor]) -> Any:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return fn(*args)


def all_close(found: Sequence[Tensor], wanted: Sequence[Tensor], dtypes: set[torch.dtype]) -> bool:
    """Equal up to the rounding error of the least precise of `dtypes`, judged by whole tensors."""
    tolerance = max(_TOLERANCE.get(dtype, 1e-5) for dtype in dtypes)
    for a, b in zip(found, wanted, strict=True):
        a, b, finite = a.double(), b.double(), b.isfinite()
        if not torch.equal(a.isfinite(), finite):
            return False
        if (a - b)[finite].norm() > tolerance * (b[finite].norm() + 1e-2):
            return False
    return True


def _require_layout(tensor: Tensor, like: Tensor) -> None:
    """Compiled code has shapes and strides built in, and would read the wrong memory."""
    strides = zip(tensor.shape, tensor.stride(), like.stride(), strict=False)
    same = tensor.shape == like.shape and tensor.dtype == like.dtype
    if not (same and all(size <= 1 or a == b for size, a, b in strides)):
        raise ValueError(
            f"A kernel built for {like.dtype} {tuple(like.shape)} with strides {like.stride()} was "
            f"given {tensor.dtype} {tuple(tensor.shape)} with strides {tensor.stride()}."
        )


@dataclass(frozen=True)
class _NativeBackend:
    """Generated C++. Torch draws its random numbers just before each call."""

    library: Library
    name: str = "native"

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        chains, blocks = inputs[0].shape[:2]
        noise, draws = [], []
        for shape, dtype, method, arguments in self.library.metadata["noise"]:
            noise.append(torch.empty(chains, blocks, *shape, dtype=getattr(torch, dtype)))
            draws.append((getattr(noise[-1], method), arguments))
        totals = [out.as_strided((chains, blocks), (out.stride(0), 0)) for out in outputs]
        run = native.BoundLibrary(self.library, [*inputs, *noise, *totals], chains, blocks)

        def draw_and_run() -> None:
            for draw, arguments in draws:
                draw(*arguments)
            run()

        return draw_and_run if draws else run


@dataclass(frozen=True)
class _TorchBackend:
    """A torch function, called once for each chain and block."""

    fn: Function
    name: str

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        chains, blocks = inputs[0].shape[:2]
        calls = [
            ([t[chain, block] for t in inputs], [out[chain] for out in outputs], block)
            for chain in range(chains)
            for block in range(blocks)
        ]

        @borrowed_lock()  # nutpie calls from a thread of its own.
        def run() -> None:
            for args, targets, block in calls:
                try:
                    # Copies, since a result may be a view of an input that is an output too.
                    results = [result.detach().clone() for result in self.fn(*args)]
                except torch.linalg.LinAlgError:
                    results = [torch.tensor(torch.nan)] * len(targets)
                for target, result in zip(targets, results, strict=True):
                    (target.add_ if block else target.copy_)(result)

        return run


def _torchscript(module: fx.GraphModule, inputs: Sequence[Tensor]) -> _TorchBackend:
    """The graph replayed by TorchScript: no compiler is needed, and no Python runs."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")  # It is deprecated, and warns of every constant.
        script = torch.jit.trace(module, tuple(inputs), check_trace=False, strict=False)

    def replay(*args: Tensor) -> Sequence[Tensor]:
        with torch.jit.optimized_execution(False):  # Its fuser would compile on the third call.
            return script(*args)

    return _TorchBackend(replay, "torchscript")


def _inductor(module: fx.GraphModule) -> _TorchBackend:
    """The graph compiled by torch, which covers every operation but takes many seconds."""
    options: dict[str, Any] = {"cpp_wrapper": True, "fallback_random": True}
    return _TorchBackend(torch.compile(module, dynamic=False, options=options), "inductor")
