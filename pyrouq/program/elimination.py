"""Variable elimination in log space, as a ring for Pyro's contraction of plated factors.

A factor is a tensor whose axes are named by the characters of its ``_pyro_dims``: one for each
discrete variable and each plate. Pyro's own ring exponentiates each factor apart from the others,
and gives −inf where two of them peak at different values.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from pyro.ops.contract import contract_tensor_tree
from pyro.ops.rings import LogRing
from torch import Tensor

_MOST_CELLS = 10**8
_LEAST_CHAIN, _MOST_STATES = 16, 8


def named(tensor: Any, axes: Iterable[str]) -> Tensor:
    tensor._pyro_dims = "".join(axes)
    return tensor


def axes_of(factor: Any) -> str:
    return factor._pyro_dims


def aligned(factor: Tensor, axes: Sequence[str]) -> Tensor:
    """With these axes, in this order, and size 1 along those that it lacks."""
    own = axes_of(factor)
    order = [own.index(axis) for axis in axes if axis in own]
    moved = factor if order == sorted(order) else factor.permute(order)
    shape = tuple(factor.shape[own.index(axis)] if axis in own else 1 for axis in axes)
    return moved if moved.shape == shape else moved.reshape(shape)


def added(factors: Sequence[Tensor]) -> Tensor:
    if len(factors) == 1:
        return factors[0]
    axes = sorted(set().union(*map(axes_of, factors)))
    first, *others = (aligned(factor, axes) for factor in factors)
    return named(sum(others, first), axes)


def at(factor: Tensor, chosen: Mapping[str, Tensor]) -> Tensor:
    """The factor at a value of some variables. Each is given by position, along its plates."""
    for variable in [axis for axis in axes_of(factor) if axis in chosen]:
        axes = axes_of(factor)
        place, index = axes.index(variable), aligned(chosen[variable], axes)
        index = index.expand(*factor.shape[:place], 1, *factor.shape[place + 1 :])
        factor = named(factor.gather(place, index).squeeze(place), axes.replace(variable, ""))
    return factor


class _Step(NamedTuple):
    inputs: Sequence[Tensor]
    joint: Tensor | None  # None for a product along plates.
    variable: str | None
    result: Tensor


class Elimination(LogRing):
    """Sums `variables` out of factors, and can then go back through its steps.

    Parameters
    ----------
    keep_steps
        Needed for `sample` and `marginals`. Without, a long chain is summed in log₂ T steps.
    maximise
        Take the greatest term in place of each sum, so that `sample` gives the mode (Viterbi).
    """

    def __init__(
        self, variables: Collection[str], keep_steps: bool = False, maximise: bool = False
    ) -> None:
        super().__init__()
        self.variables, self.keep_steps, self.maximise = set(variables), keep_steps, maximise
        self.steps: list[_Step] = []

    def total(self, factors: Iterable[Tensor]) -> list[Tensor]:
        """One result for each connected set of factors, along the plates that all of them have."""
        tree: OrderedDict[frozenset[str], list[Tensor]] = OrderedDict()
        for factor in factors:
            tree.setdefault(frozenset(axes_of(factor)) - self.variables, []).append(factor)
        results = contract_tensor_tree(tree, self.variables, ring=self)
        return [result for same_plates in results.values() for result in same_plates]

    def sumproduct(self, terms: Sequence[Tensor], dims: Collection[str]) -> Tensor:
        if not self.keep_steps and (total := _chain_total(terms, sorted(dims))) is not None:
            return total
        left, holding = {id(term): term for term in terms}, defaultdict(list)
        for term in terms:
            for axis in axes_of(term):
                holding[axis].append(term)

        def neighbours(variable: str) -> tuple[int, str]:
            return len(set().union(*map(axes_of, holding[variable]))), variable

        for variable in sorted(dims, key=neighbours):
            inputs = [left.pop(id(term)) for term in holding[variable] if id(term) in left]
            result = self._step(inputs, variable)
            left[id(result)] = result
            for axis in axes_of(result):
                holding[axis].append(result)
        return self._step([*left.values()], None) if len(left) > 1 else left.popitem()[1]

    def product(self, term: Tensor, ordinal: Collection[str]) -> Tensor:
        result = super().product(term, ordinal)
        self.steps += [_Step([term], None, None, result)] * self.keep_steps
        return result

    def _step(self, inputs: Sequence[Tensor], variable: str | None) -> Tensor:
        sizes = {a: n for term in inputs for a, n in zip(axes_of(term), term.shape, strict=True)}
        if (cells := math.prod(sizes.values())) > _MOST_CELLS:
            raise MemoryError(f"the sum needs a table of {cells:.0e} values")
        result = joint = added(inputs)
        if variable is not None:
            axes, reduce = axes_of(joint), torch.amax if self.maximise else torch.logsumexp
            result = named(reduce(joint, axes.index(variable)), axes.replace(variable, ""))
        self.steps += [_Step(inputs, joint, variable, result)] * self.keep_steps
        return result

    def sample(self) -> dict[str, Tensor]:
        """One joint draw of the variables, by position: each given those summed out after it."""
        chosen: dict[str, Tensor] = {}
        for _, joint, variable, _ in reversed(self.steps):
            if joint is not None and variable is not None:
                logits = at(joint, chosen)
                axes = axes_of(logits)
                if not self.maximise:  # Gumbel noise, as `vmap` can draw that.
                    logits = logits - (-torch.rand(logits.shape, dtype=torch.float64).log()).log()
                best = logits.argmax(axes.index(variable))
                chosen[variable] = named(best, axes.replace(variable, ""))
        return chosen

    def marginals(self) -> dict[int, Tensor]:
        """By each factor's `id`, the log posterior of its own variables."""
        found: dict[int, Tensor] = {}
        for inputs, joint, _, result in reversed(self.steps):
            later = [found[id(result)]] if id(result) in found else []
            if joint is None:
                found |= {id(inputs[0]): marginal for marginal in later}
                continue
            belief = added([joint, named(-result, axes_of(result)), *later])
            for term in inputs:
                found[id(term)] = summed(belief, self.variables - set(axes_of(term)))
        return found


def summed(factor: Tensor, variables: Collection[str]) -> Tensor:
    """With these variables summed out, and nothing else."""
    axes = axes_of(factor)
    places = [i for i, axis in enumerate(axes) if axis in variables]
    kept = [axis for axis in axes if axis not in variables]
    return named(factor.logsumexp(places), kept) if places else factor


def _chain_total(terms: Sequence[Tensor], states: Sequence[str]) -> Tensor | None:
    """The sum over a long Markov chain, as a product of matrices taken in pairs. None if no chain.

    It takes a few operations in all where the forward algorithm takes a few for each step, and a
    compiled graph is as long as its operations are many.
    """
    if len(states) < _LEAST_CHAIN:
        return None
    time = {state: t for t, state in enumerate(states)}
    sizes: dict[str, int] = {}
    layers: list[list[list[Tensor]]] = [[[] for _ in states] for _ in range(2)]
    for term in terms:
        times = sorted(time[axis] for axis in axes_of(term) if axis in time)
        if not times or times[-1] - times[0] > 1:
            return None
        layers[len(times) - 1][times[-1]].append(term)
        sizes |= dict(zip(axes_of(term), term.shape, strict=True))
    k, rest = sizes[states[0]], sorted(sizes.keys() - time.keys())
    if k > _MOST_STATES or any(sizes[state] != k for state in states):
        return None
    shape, parts = tuple(sizes[axis] for axis in rest), []
    for reach, by_time in enumerate(layers):
        full = (k,) * (reach + 1) + shape
        zero = terms[0].new_zeros(full)
        for layer in zip_longest(*by_time):
            each = [
                zero if term is None else aligned(term, [*states[t - reach : t + 1], *rest])
                for t, term in enumerate(layer)
            ]
            stacked = torch.stack([one if one.shape == full else one.expand(full) for one in each])
            parts.append(stacked if reach else stacked.unsqueeze(1))
    # (time, from, to, ...). The first step has no "from", so all its rows are alike.
    steps = sum(parts[1:], parts[0]).expand(len(states), k, k, *shape)
    while (n := len(steps)) > 1:
        earlier, later = steps[: n // 2 * 2].unflatten(0, (-1, 2)).unbind(1)
        pairs = (earlier.unsqueeze(3) + later.unsqueeze(1)).logsumexp(2)
        steps = torch.cat([pairs, steps[-1:]]) if n % 2 else pairs
    return named(steps[0, 0].logsumexp(0), rest)
