"""Finding sites that a user's density depends on where its gradient does not say so.

``torch.tensor([a, b])``, ``.item()`` and a comparison all pass on a value and drop its gradient.
"""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

import torch
from torch import Tensor
from torch.distributions import biject_to

from pyrouq.core import handlers
from pyrouq.core.isolation import isolated, validation
from pyrouq.errors import UnsupportedError, warn
from pyrouq.fitting.reformulation import has_own_guide
from pyrouq.inference.method import Method
from pyrouq.protocols import BoundModel
from pyrouq.protocols.sites import central_value

_TRIES = 3
# A kink or rounding spoils some steps, and not all. The last is for a float32 on the way.
_STEPS, _TOLERANCE = (1e-6, 3e-5, 3e-3), 1e-3


def check_gradients(model: BoundModel, method: Method) -> tuple[str, ...]:
    """Refuse or warn, as suits the method. What is returned fails the fit's diagnosis."""
    if not method.follows_gradient and not model.points:
        return ()
    with isolated(0, model.dtype), validation(False), suppress(torch.linalg.LinAlgError):
        probe = _Probe(model)
        cut = probe.cut()
        if not (names := cut or probe.partly_cut()):
            return ()
        message = (
            f"The density depends on {', '.join(map(repr, names[:6]))}, but its gradient does not "
            f"{'reach' if cut else 'wholly follow'} {'it' if len(names) == 1 else 'them'}. Write "
            "torch.stack for torch.tensor([...]) and leave out .item(), .numpy() and .detach(); "
            "make a threshold a sigmoid, or a change point a discrete site."
        )
        if method.accepts_or_rejects and set(names) <= model.sites.keys():
            if method.follows_gradient:
                warn(f"{message} The accept step keeps the draws valid, but they may mix slowly.")
            return ()
        # A guide of the user's may not need the gradient.
        if cut and not has_own_guide(method):
            raise UnsupportedError(
                f"{message} As it is, {type(method).__name__} would ignore the data there; "
                "method='metropolis' needs no gradient of a latent site."
            )
        return (message,)
    return ()


class _Probe:
    """The density as a function of the values that the model is handed.

    Each latent site's own term is taken at a value that is held, so a gradient or a change is that
    of what reads the site.
    """

    def __init__(self, model: BoundModel) -> None:
        self.model, self.nodes = model, model.example_trace.nodes
        self.first = self._random()
        self.slopes = self._gradient(self.first)

    def cut(self) -> list[str]:
        """The sites with entries that change the density, and whose gradient is always 0."""
        flat = {name: self._flat(slope) for name, slope in self.slopes.items()}
        others: list[dict[str, Tensor]] = []
        while len(others) < _TRIES and any(entries.any() for entries in flat.values()):
            others.append(self._random(jitter=2.0))
            slopes = self._gradient(others[-1])
            flat = {name: entries & self._flat(slopes[name]) for name, entries in flat.items()}

        def changes(names: list[str], other: Mapping[str, Tensor]) -> bool:
            moved = self.first | {n: other[n].where(flat[n], self.first[n]) for n in names}
            with torch.no_grad():
                before, after = self._total(self.first), self._total(moved)
            if not (after - before).abs() > 1e-5 * (1 + before.abs()):
                return False
            return not any(self._gradient(moved)[name][flat[name]].any() for name in names)

        suspects = [name for name, entries in flat.items() if entries.any()]
        telling = [other for other in others if suspects and changes(suspects, other)]
        return [name for name in suspects if any(changes([name], other) for other in telling)]

    def partly_cut(self) -> list[str]:
        """The sites whose gradient a finite difference contradicts. Float32 is too coarse."""
        if self.model.dtype != torch.float64:
            return []
        towards = self._random()

        def differs(names: list[str], step: float) -> bool:
            moves = {name: step * (towards[name] - self.first[name]) for name in names}
            with torch.no_grad():
                up, down = (
                    self._total(self.first | {n: self.first[n] + s * m for n, m in moves.items()})
                    for s in (1, -1)
                )
            parts = torch.stack([(self.slopes[name] * move).sum() for name, move in moves.items()])
            slack = _TOLERANCE * parts.abs().sum() + 1e-11 * up.abs()
            return bool(((up - down) / 2 - parts.sum()).abs() > slack)

        def always(names: list[str]) -> bool:
            return all(differs(names, step) for step in _STEPS)

        names = list(self.first)
        return [name for name in names if always([name])] if names and always(names) else []

    def _flat(self, slope: Tensor) -> Tensor:
        """Single weights of a net lie idle by chance, so there it is all of a site or none."""
        flat = slope == 0
        return flat & flat.all() if self.model.kind.judged_by == "predictions" else flat

    def _random(self, jitter: float = 1.0) -> dict[str, Tensor]:
        """The continuous sites."""
        sites = {n: self.nodes[n] for n, site in self.model.sites.items() if not site.discrete}
        values = {name: _spread(site, jitter).detach() for name, site in sites.items()}
        points = self.model.points.initial().items()
        return values | {name: v + 0.1 * jitter * torch.randn_like(v) for name, v in points}

    def _gradient(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        leaves = {name: value.clone().requires_grad_() for name, value in values.items()}
        with torch.enable_grad():
            total = self._total(leaves)
            if total.requires_grad:
                torch.autograd.backward(total, inputs=list(leaves.values()))
        return {n: torch.zeros_like(v) if v.grad is None else v.grad for n, v in leaves.items()}

    def _total(self, values: Mapping[str, Tensor]) -> Tensor:
        draw = {**self.model.central_draw, **values}
        with _quiet():
            nodes = self.model.trace(handlers.pinned(draw), draw, self.model.example).nodes
        terms = [
            handlers.site_log_prob(s | {"value": self.first.get(name, s["value"])}).sum().double()
            for name, s in nodes.items()
            if handlers.is_latent(s) or handlers.is_observed(s)
        ]
        return torch.stack(terms).sum() if terms else torch.zeros(())


def _spread(site: handlers.Message, jitter: float) -> Tensor:
    """With more than the usual jitter, a prior draw too: a threshold may lie far from 0."""
    if jitter > 1 and torch.rand(()) < 0.7:
        with suppress(NotImplementedError):
            value = site["fn"].sample()
            if biject_to(site["fn"].support).inv(value).isfinite().all():
                return value
    return central_value(site, jitter)


@contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Converting a tensor with requires_grad")
        yield
