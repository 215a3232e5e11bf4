"""Integrating out what only its own row reads, for every draw and row at once.

Finite sites are summed over. For the rest, Newton's method finds each row's mode and curvature in
unconstrained space, and a rule is laid over that Gaussian (Liu and Pierce 1994). The rule is the
trapezoid's, shifted at random for each draw: as exact as Gauss-Hermite for what is smooth, and
unbiased for what is not, such as a cdf with little noise.
"""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import biject_to, constraints

from pyrouq.core import handlers
from pyrouq.core.cached import cached_property
from pyrouq.core.isolation import derived_seed
from pyrouq.core.vectorize import map_draws
from pyrouq.data.batch import Batch
from pyrouq.errors import warn
from pyrouq.program.running import UNCONSTRAINED, Program, count, first_of, repeated, run
from pyrouq.program.terms import by_row, cell_shape, shape_of
from pyrouq.protocols import Draw

Sites = dict[str, handlers.Message]

_MOST_COMBINATIONS, _MOST_STEPS, _MOST_HALVINGS = 256, 25, 12
_MEMBERS, _MOST_CELLS = 2048, 2**21  # Where draws are few, nodes make up for them.
# By dimension: the least nodes on each axis, their reach, and where sinh starts to stretch them.
_GRIDS = {1: (20, 7.5, 3.0), 2: (8, 4.8, 6.0), 3: (6, 4.3, 6.0)}
_WIDE_GRID, _LEAST_POINTS = (48, 12.0, 1.5), 128
_NEGLIGIBLE = -60.0


class Nodes(NamedTuple):
    """`draws` has each draw once for each node. The rest are ``(draw, [node,] row)``."""

    draws: dict[str, Tensor]
    log_weights: Tensor
    log_integral: Tensor


def can_integrate(model: Program, names: Collection[str]) -> bool:
    sites, account = model.example_trace.nodes, model.account
    if not all(account[name].has_row_terms and account[name].lag >= 0 for name in names):
        return False
    try:
        sizes = [len(_support(sites[k])) ** _cells(model, k) for k in names if _is_finite(sites[k])]
        for name in (name for name in names if not _is_finite(sites[name])):
            biject_to(handlers.unwrapped(sites[name]["fn"]).support)
    except NotImplementedError:
        return False
    return math.prod(sizes) <= _MOST_COMBINATIONS


def _is_finite(site: handlers.Message) -> bool:
    return bool(handlers.unwrapped(site["fn"]).has_enumerate_support)


def _support(site: handlers.Message) -> Tensor:
    fn = handlers.unwrapped(site["fn"])
    return fn.enumerate_support(expand=False).reshape(-1, *fn.event_shape)


def _cells(model: Program, name: str) -> int:
    shape = cell_shape(model.example_trace.nodes[name])
    return math.prod(shape) // shape[model.account[name].axis or 0]


@dataclass(frozen=True)
class Integral:
    """Over the sites `names`, of exp(``log_density(sites)``), which has a term for each row.

    `log_density` reads the sites in `reads`, and includes the density of `names` themselves.
    """

    model: Program
    draws: Draw
    batch: Batch
    names: Sequence[str]
    reads: Collection[str]
    log_density: Callable[[Sites], Tensor]
    n_rows: int
    members: int = _MEMBERS

    def nodes(self) -> Nodes:
        n_draws = count(self.draws)
        if self._shapes:
            centre, root = self._adapted()
            points, log_terms = self._on_rule(centre, root)
        else:
            points = torch.zeros(count(self._combined), 1, self.n_rows, 0)
            log_terms = self._at(points)
        log_terms = log_terms.reshape(n_draws, -1, self.n_rows)
        log_integral = log_terms.logsumexp(1)
        log_weights = (log_terms - log_integral.unsqueeze(1)).nan_to_num(
            -torch.inf, None, -torch.inf
        )
        if self._shapes:  # Far nodes with no weight could overflow what is worked out from them.
            far = (log_weights < _NEGLIGIBLE).reshape(*points.shape[:3], 1)
            points = centre.unsqueeze(1).where(far, points)
        return Nodes(self._placed(points), log_weights, log_integral)

    @cached_property
    def _sites(self) -> Sites:
        return self._run(first_of(self.draws), self.names)

    def _run(self, draw: Draw, until: Collection[str]) -> Sites:
        return run(self.model, draw, self.batch, until=until, redrawn=self.names).sites

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the continuous sites, unconstrained."""
        sites = {
            name: self._sites[name] for name in self.names if not _is_finite(self._sites[name])
        }
        return {k: tuple(_transform(s).inverse_shape(shape_of(s))) for k, s in sites.items()}

    @cached_property
    def _combined(self) -> dict[str, Tensor]:
        """Each draw once for each combination of the finite sites' values."""
        finite = {name: self._sites[name] for name in self.names if name not in self._shapes}
        choices = []
        for name, site in finite.items():
            support, shape, axis = _support(site), list(cell_shape(site)), self._axis(name)
            shape[axis] = 1
            codes = itertools.product(range(len(support)), repeat=math.prod(shape))
            choices.append([support[torch.tensor(code).reshape(shape)] for code in codes])
        combinations = list(itertools.product(*choices))
        draws = repeated(self.draws, len(combinations))
        for i, (name, site) in enumerate(finite.items()):
            values = torch.stack([combination[i] for combination in combinations])
            values = values[torch.arange(count(draws)) % len(values)]
            draws[name] = values.expand(-1, *shape_of(site))
        return draws

    def _axis(self, name: str) -> int:
        return self.model.account[name].axis or 0

    def _placed(self, points: Tensor) -> dict[str, Tensor]:
        """The draws for points ``(draw, node, row, dimension)``."""
        draws, start = repeated(self._combined, points.shape[1]), 0
        for name, shape in self._shapes.items():
            rest = list(shape)
            size = rest.pop(self._axis(name))
            own = points[:, :, -size:, start : start + math.prod(rest)].reshape(-1, size, *rest)
            draws[UNCONSTRAINED + name] = own.movedim(1, 1 + self._axis(name)).to(
                torch.get_default_dtype()
            )
            start += math.prod(rest)
        return draws

    def _at(self, points: Tensor) -> Tensor:
        """``(draw, node, row)``: the log density in unconstrained space."""

        def one(draw: Draw) -> Tensor:
            sites = self._run(draw, self.reads)
            total = self.log_density(sites)
            for name in self._shapes:
                free, site = draw[UNCONSTRAINED + name], sites[name]
                jacobian = _transform(site).log_abs_det_jacobian(free, site["value"])
                total = total + by_row(jacobian, self._axis(name), self.n_rows)
            return total

        values = map_draws(one, self._placed(points)).double().reshape(points.shape[:3])
        return values.nan_to_num(-torch.inf, -torch.inf, -torch.inf)

    def _start(self) -> tuple[Tensor, Tensor]:
        """Each site's own mean and sd, where it has them."""

        def one(draw: Draw) -> Tensor:
            draw, columns = dict(draw), []
            for name, shape in self._shapes.items():
                site = run(self.model, draw, self.batch, before=name).sites[name]
                draw[UNCONSTRAINED + name], spread = _rough_moments(site, shape)
                both = torch.stack([draw[UNCONSTRAINED + name], spread], -1).movedim(
                    self._axis(name), 0
                )
                both = both.reshape(len(both), -1, 2)
                columns.append(torch.cat([both[:1].expand(self.n_rows - len(both), -1, -1), both]))
            return torch.cat(columns, 1)

        centre, spread = map_draws(one, self._combined).double().unbind(-1)
        return centre, spread.diag_embed()

    def _adapted(self) -> tuple[Tensor, Tensor]:
        """The mode ``(draw, row, d)``, and a root of the covariance, by differences one sd wide."""
        centre, root = self._start()
        eye = torch.eye(d := centre.shape[-1], dtype=torch.float64)
        i, j = torch.triu_indices(d, d, 1)
        probes = torch.cat([eye, -eye, eye[i] + eye[j]])[None]
        here = self._at(centre.unsqueeze(1))
        for _ in range(_MOST_STEPS):
            rise = (self._at(_spread(centre, root, probes)) - here).movedim(1, -1)
            up, down, across = rise.split([d, d, len(i)], -1)
            precision = (-up - down).diag_embed()
            precision[..., i, j] = precision[..., j, i] = up[..., i] + up[..., j] - across
            live = here[:, 0].isfinite()
            change, step = _newton(precision, (up - down) / 2, live)
            root = _product(root, change)
            move = (root * step.unsqueeze(-2)).sum(-1)
            if step.abs().max() < 0.3 and (change - eye).abs().max() < 0.2:
                return centre + move, root
            for _ in range(_MOST_HALVINGS):
                there = self._at((centre + move).unsqueeze(1))
                if not (worse := (there < here - 0.5)[:, 0]).any():
                    break
                move = move.where(~worse.unsqueeze(-1), move / 3)
            centre, here = centre + move, there
        return centre, root

    def _on_rule(self, centre: Tensor, root: Tensor) -> tuple[Tensor, Tensor]:
        """The nodes, and the log of each one's share of the integral."""
        n, _, d = centre.shape
        log_det = root.diagonal(0, -2, -1).abs().log().sum(-1).unsqueeze(1)
        wanted = min(self.members, _MOST_CELLS // self.n_rows) // n
        for grid in (_GRIDS.get(d), _WIDE_GRID)[: 1 + (d == 1)]:
            unit, log_sizes = _grid(n, d, wanted, *grid) if grid else _whitened(n, d, wanted)
            points = _spread(centre, root, unit)
            log_terms = self._at(points) + log_sizes.unsqueeze(-1) + log_det
            # Heavy tails, or a second mode, leave weight at the edge. So does a flat direction.
            reach = unit.abs().amax(-1)
            edge = (reach >= reach.amax(1, keepdim=True)).unsqueeze(-1)
            share = (log_terms.softmax(1) * edge).sum(1).nan_to_num()
            if share.max() < 1e-6:
                break
        if d > 1 and share.mean() > (0.01 if grid else 0.05):
            warn(
                f"The integral over {list(self.names)} is rough, as they are far from Gaussian "
                "within a row, so the tails of this result are too light. Integrate one of them "
                "out in the model, by a distribution such as StudentT or NegativeBinomial."
            )
        return points, log_terms


def _transform(site: handlers.Message) -> torch.distributions.Transform:
    return biject_to(handlers.unwrapped(site["fn"]).support)


def _rough_moments(site: handlers.Message, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    fn, centre, spread = handlers.unwrapped(site["fn"]), torch.zeros(()), torch.ones(())
    try:
        if handlers.elementwise(fn.support) is not constraints.real:
            centre = _transform(site).inv(fn.mean)
        elif hasattr(fn, "loc") and hasattr(fn, "scale"):
            centre, spread = fn.loc, fn.scale
        else:
            centre, spread = fn.mean, fn.stddev
    except NotImplementedError:
        pass
    return centre.nan_to_num(0, 0, 0).expand(shape), spread.nan_to_num(1, 1, 1).expand(shape)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Of very many tiny matrices, for which this is quicker than matmul."""
    return (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2)


def _spread(centre: Tensor, root: Tensor, unit: Tensor) -> Tensor:
    """centre + root · unit, ``(draw, node, row, d)``, for `unit` ``(draw, node, d)``."""
    points = centre.unsqueeze(1)
    for k in range(unit.shape[-1]):
        points = points + root[..., k].unsqueeze(1) * unit[:, :, None, k : k + 1]
    return points


def _newton(precision: Tensor, slope: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """An upper triangular root of the precision's inverse, and the step in units of that root.

    Where the density is not concave, the step is uphill and the scale stays. Where a probe had no
    density, the scale shrinks.
    """
    eye = torch.eye(d := slope.shape[-1], dtype=slope.dtype)
    finite = precision.isfinite().flatten(-2).all(-1)
    flat = precision.diagonal(0, -2, -1).abs() < 1e-7
    precision = precision + (flat * 1.0).diag_embed()
    if d == 1:
        concave, change = precision[..., 0, 0] > 0.01, precision.rsqrt()
    else:
        lower, failed = torch.linalg.cholesky_ex(precision)
        concave = (failed == 0) & (lower.diagonal(0, -2, -1) > 1e-3).all(-1)
        lower = lower.where((concave & finite)[..., None, None], eye)
        change = torch.linalg.solve_triangular(lower, eye, upper=False).mT
    change = change.where((concave & finite)[..., None, None], eye)
    change = change.where((finite | ~live)[..., None, None], eye / 4)
    slope = slope.where(finite.unsqueeze(-1), 0.0)
    step = (change * slope.unsqueeze(-1)).sum(-2)
    return change, step.where(concave.unsqueeze(-1), step.clamp(-2, 2))


def _grid(
    n: int, d: int, wanted: int, least: int, reach: float, knee: float
) -> tuple[Tensor, Tensor]:
    """Nodes ``(draw, node, d)``, and the log of each one's volume."""
    size = max(least, int(wanted ** (1 / d)))
    steps = torch.cartesian_prod(*[torch.arange(size)] * d).reshape(-1, d)
    width = 2 * reach / size
    even = (steps + _noise(torch.rand, n, 1, d)) * width - reach
    return knee * (even / knee).sinh(), (width * (even / knee).cosh()).log().sum(-1)


def _whitened(n: int, d: int, wanted: int) -> tuple[Tensor, Tensor]:
    """Mirrored normal points with exactly unit covariance, so a Gaussian's moments are exact."""
    half = max(_LEAST_POINTS, wanted, 8 * d) // 2
    unit = torch.linalg.qr(_noise(torch.randn, n, half, d)).Q * half**0.5
    unit = torch.cat([unit, -unit], 1)
    return unit, (unit.square().sum(-1) + d * math.log(2 * math.pi)) / 2 - math.log(2 * half)


def _noise(draw: Callable[..., Tensor], *shape: int) -> Tensor:
    """From a stream of its own, so that a row gets the same rule among any other rows."""
    generator = torch.Generator().manual_seed(derived_seed(torch.initial_seed(), 5))
    return draw(*shape, generator=generator, dtype=torch.float64)
