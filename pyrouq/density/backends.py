"""The four ways to run a function, behind one interface."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, fx

from pyrouq.density.native import Library
from pyrouq.density.tracing import Function
from pyrouq.runtime.isolation import borrowed_turn
from pyrouq.runtime.torch_internals import op_name


class Backend(Protocol):
    @property
    def name(self) -> str: ...

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        """A call that reads inputs ``(chain, block, ...)`` and writes outputs ``(chain, ...)``."""


@dataclass(frozen=True)
class Native:
    """Generated C++. Torch draws its random numbers just before each call."""

    library: Library
    name: str = "native"

    def bind(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Callable[[], None]:
        chains, blocks = inputs[0].shape[:2]
        noise, draws = [], []
        for shape, dtype, method, arguments in self.library.notes["noise"]:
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
class Looped:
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

        @borrowed_turn()  # nutpie calls from a thread of its own.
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


def scripted(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Looped:
    """The graph replayed by TorchScript: no compiler is needed, and no Python runs."""
    with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")  # It is deprecated, and warns of every constant.
        script = torch.jit.trace(
            _failing_softly(module), tuple(inputs), check_trace=False, strict=False
        )

    def replay(*args: Tensor) -> Sequence[Tensor]:
        with torch.jit.optimized_execution(False):  # Its fuser would compile on the third call.
            return script(*args)

    return Looped(replay, "torchscript")


def inductor(module: fx.GraphModule) -> Looped:
    """The graph compiled by torch, which covers every operation but takes many seconds."""
    options: dict[str, Any] = {"cpp_wrapper": True, "fallback_random": True}
    return Looped(
        torch.compile(_failing_softly(module), dynamic=False, options=options), "inductor"
    )


def _failing_softly(module: fx.GraphModule) -> fx.GraphModule:
    """Make a failed Cholesky factor NaN, as its check was taken out of the graph."""
    for node in module.graph.nodes:
        if node.op == "call_function" and op_name(node.target) == "linalg_cholesky_ex":
            node.target = cholesky_or_nan
    module.recompile()
    return module


def cholesky_or_nan(matrix: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    factor, failed = torch.linalg.cholesky_ex(matrix, **options)
    return factor.where(failed[..., None, None] == 0, torch.nan), failed
