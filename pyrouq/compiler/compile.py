"""Compile a tensor function: trace it, pick a backend, and check the result against Python."""

import logging
import warnings
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, fx

from pyrouq.compiler import native, tracing
from pyrouq.compiler.native import Library
from pyrouq.compiler.tracing import Fingerprint, Function
from pyrouq.core.isolation import borrowed_lock, validation
from pyrouq.core.torch_internals import op_name
from pyrouq.errors import notice, warn

Compile = Literal["auto"] | bool

WORK: Counter[str] = Counter()
"""How many "traces" and "compilations" this process has done."""

# The numbers of calls from which tracing, and Inductor's long build, repay their cost. The choice
# never looks at a clock or at the cache, so that a seed always gives the same draws.
_WORTH_TRACING = 400
_WORTH_INDUCTOR = 200_000
_TOLERANCE = {torch.float32: 2e-3, torch.float64: 1e-5}
_recent: OrderedDict[tuple[str, bool], "Backend"] = OrderedDict()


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
        reads those same tensors, so it sees later in-place changes to them.
    args, also_at
        Example arguments, and more of them to check at.
    native_only
        Where generated C++ cannot be had, give the eager kernel at once.
    """
    args = [arg.detach() for arg in args]
    with validation(False):
        results = [
            r.detach().clone(memory_format=torch.contiguous_format) for r in _seeded(fn, args)
        ]
        eager = Kernel(_TorchBackend(fn, "eager"), args, results)
        if compile is False or (compile == "auto" and calls < _WORTH_TRACING):
            return eager
        if any(arg.device.type != "cpu" for arg in args):
            return eager
        recorded = tracing.fingerprint(fn, args)
        inductor = compile is True or calls >= _WORTH_INDUCTOR
        why = "it has an operation that the code generator lacks"
        try:
            for backend in _candidates(fn, args, recorded, inductor, native_only):
                kernel = Kernel(backend, args, results, recorded.captured)
                if all(_agree(kernel, eager, point) for point in (args, *also_at)):
                    _remember((recorded.key, inductor), backend)
                    no_compiler = native.find_compiler() is None
                    why = "there is no C++ compiler" if no_compiler else why
                    return kernel if kernel.compiled else replace(kernel, why_slow=why)
                why = "its compiled form gave other numbers than Python did"
        except Exception as error:  # Tracing fails in as many ways as Python can read a tensor.
            first_line = str(error).strip().partition("\n")[0][:120]
            why = (
                "it cannot be traced, most often because it reads a tensor's value in Python (if, "
                f".item(), a boolean index; use torch.where) [{type(error).__name__}: {first_line}]"
            )
        return replace(eager, why_slow=why)


def report_fallback(kernel: Kernel, compile: Compile) -> None:
    """Say why a model runs on a slow path: as a warning, if the user asked for the fast one."""
    if kernel.why_slow:
        say = warn if compile is True else notice
        say(f"The model is not compiled, so the same result takes longer: {kernel.why_slow}.")


def _candidates(
    fn: Function, args: Sequence[Tensor], recorded: Fingerprint, inductor: bool, native_only: bool
) -> Iterator[Backend]:
    """Candidates, best first. Each is built only if those before it failed their check."""
    has_compiler = native.find_compiler() is not None
    if has_compiler and (library := Library.cached(recorded.key)):
        yield _NativeBackend(library)
    recent = _recent.get((recorded.key, inductor))
    if recent is not None and not native_only and (has_compiler or recent.name == "torchscript"):
        yield recent
    lowerable = has_compiler and tracing.may_lower(recorded)
    if native_only and not lowerable:
        return
    WORK["traces"] += 1
    with _quiet_tracer(), torch.random.fork_rng(devices=[]):
        module = tracing.trace(fn, args, recorded, lowerable)
    inputs = [t.detach() for t in (*args, *recorded.captured)]
    if lowerable:
        try:
            graph, noise = tracing.noise_as_inputs(module)
            drawn = [torch.empty(shape, dtype=getattr(torch, dtype)) for shape, dtype, *_ in noise]
            source, scratch = native.lower(graph, [*inputs, *drawn])
            WORK["compilations"] += 1
            yield _NativeBackend(Library.build(recorded.key, source, scratch, {"noise": noise}))
        except (native.NotLowered, OSError) as error:
            logging.getLogger("pyrouq").debug("Not lowered: %s", error)
    if native_only:
        return
    if has_compiler and inductor:
        WORK["compilations"] += 1
        yield _inductor(module)
    yield _torchscript(module, inputs)


def _remember(key: tuple[str, bool], backend: Backend) -> None:
    if backend.name != "native":  # Those are on disk.
        _recent[key] = backend
        if len(_recent) > 16:
            _recent.popitem(last=False)


@contextmanager
def _quiet_tracer() -> Iterator[None]:
    """Torch logs a traceback for each failed trace, which here is no fault."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(before)


def _agree(kernel: Kernel, eager: Kernel, args: Sequence[Tensor]) -> bool:
    try:
        found = _seeded(kernel, args)
    except RuntimeError:  # Inductor builds on its first call, and may fail then.
        return False
    return all_close(found, _seeded(eager, args), {arg.dtype for arg in args})


def _seeded(fn: Function, args: Sequence[Tensor]) -> Sequence[Tensor]:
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
        run = self.library.bind([*inputs, *noise, *totals], chains, blocks)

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
        script = torch.jit.trace(
            _with_nan_cholesky(module), tuple(inputs), check_trace=False, strict=False
        )

    def replay(*args: Tensor) -> Sequence[Tensor]:
        with torch.jit.optimized_execution(False):  # Its fuser would compile on the third call.
            return script(*args)

    return _TorchBackend(replay, "torchscript")


def _inductor(module: fx.GraphModule) -> _TorchBackend:
    """The graph compiled by torch, which covers every operation but takes many seconds."""
    options: dict[str, Any] = {"cpp_wrapper": True, "fallback_random": True}
    return _TorchBackend(
        torch.compile(_with_nan_cholesky(module), dynamic=False, options=options), "inductor"
    )


def _with_nan_cholesky(module: fx.GraphModule) -> fx.GraphModule:
    """Make a failed Cholesky factor NaN, as its check was taken out of the graph."""
    for node in module.graph.nodes:
        if node.op == "call_function" and op_name(node.target) == "linalg_cholesky_ex":
            node.target = cholesky_or_nan
    module.recompile()
    return module


def cholesky_or_nan(matrix: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    factor, failed = torch.linalg.cholesky_ex(matrix, **options)
    return factor.where(failed[..., None, None] == 0, torch.nan), failed
