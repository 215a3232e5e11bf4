"""Random graphs of every supported operation, compiled and compared with eager torch.

    python -m tests.compiler.random_graphs 5000    # CXX="g++ -O0" builds them several times faster

A graph is compiled on tame inputs, and run on others that are full of edge values.
"""

import random
import sys
from functools import partial
from math import inf, nan

import torch
from torch.nn import functional as F

from pyrouq.compiler import Kernel, native, scan, tracing
from pyrouq.compiler.compile import _Search
from pyrouq.core.torch_internals import Interceptor, map_tensors, op_name, tensors_in

SHAPES = [(3, 3), (2, 5), (4, 1), (1, 4), (2, 17), (33, 2)]
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.0, 3.0, 49.0, -98.0, 0.1, 1e-6, 9.5, 21.0, 80.0, 1e6]
NOT_FINITE = [inf, -inf, nan]

UNARY = """abs neg exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sin cos tan asin acos
atan sinh cosh tanh asinh acosh atanh erf erfc lgamma sigmoid floor ceil trunc round sign sgn relu
square tril triu"""
BINARY = "add sub mul div maximum minimum max min atan2 xlogy logaddexp remainder fmod pow"
REDUCTIONS = "sum mean prod amax amin argmax argmin cumsum logsumexp softmax"
CONDITIONS = "eq ne lt le gt ge logical_and logical_or logical_xor"
ACTIVATIONS = "softplus leaky_relu elu gelu silu logsigmoid hardtanh"

EXACT = """add sub rsub mul div neg abs sqrt floor ceil trunc round where remainder fmod
floor_divide sign clone cat stack index repeat"""
CHOICES = "maximum minimum amax amin max min clamp relu"
SUMS = "sum mean var cumsum mm bmm mv addmm"


def each(names, operation, module=torch, label=""):
    return {name + label: partial(operation, getattr(module, name)) for name in names.split()}


def whole(x):
    return x.nan_to_num(0, 0, 0).clamp(-1000, 1000).long()


def not_zero(n):
    return n + (n == 0)


def positive_definite(x):
    tame = x.nan_to_num(0, 0, 0).clamp(-2, 2)[:, :6]
    return tame.T @ tame + torch.eye(tame.shape[1], dtype=x.dtype)


def factor(x):
    return torch.linalg.cholesky(positive_definite(x))


def assigned(x, index, values):
    x = x.clone()
    x[index] = values
    return x


def fitted(x, like):
    """Any result, tiled or cut to the shape of the graph's inputs."""
    if x.shape != like.shape:
        x = x.reshape(-1).repeat(-(-like.numel() // x.numel()))[: like.numel()].view(like.shape)
    return x.to(like.dtype)


def accumulated(x, y):
    def step(total, row):
        total = total * y[0].clamp(-1, 1) + row
        return total, total * 2

    return scan(step, y[-1], torch.cat([x, y, x]))[1]


# Each takes two tensors of one shape, and indices (row, column) that are in range.
OPERATIONS = {
    **each(UNARY, lambda f, x, y, i: f(x)),
    **each(BINARY, lambda f, x, y, i: f(x, y)),
    **each(REDUCTIONS, lambda f, x, y, i: f(x, 0), label=" of columns"),
    **each(REDUCTIONS, lambda f, x, y, i: f(x, 1), label=" of rows"),
    **each(CONDITIONS, lambda f, x, y, i: torch.where(f(x, y), x, -y)),
    **each(ACTIVATIONS, lambda f, x, y, i: f(x), F),
    **{f"to the {p}": lambda x, y, i, p=p: x**p for p in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.5)},
    "weeks": lambda x, y, i: torch.floor(x / 49) + (x / 0.1).ceil(),
    "cancelling": lambda x, y, i: (x * y - y * x).sign() + (x * x - y * y).sqrt(),
    "inside tanh": lambda x, y, i: (1 - x.tanh().abs()).detach() >= 0,
    "scaled sum": lambda x, y, i: torch.sub(x, y, alpha=2) + (3 - x),
    "floor division": lambda x, y, i: x.detach() // y.detach(),
    "rounded division": lambda x, y, i: (
        x.div(y, rounding_mode="trunc") + x.div(3, rounding_mode="floor")
    ),
    "whole division": lambda x, y, i: (
        whole(x) // not_zero(whole(y)) + whole(x) % not_zero(whole(y))
    ),
    "whole arithmetic": lambda x, y, i: whole(x) ** 2 + whole(x).fmod(7) + whole(y).abs() / 7,
    "bits": lambda x, y, i: (whole(x) & whole(y)) + (whole(x) | 5) + (~whole(y) ^ 3),
    "logic": lambda x, y, i: ~(x > 0) | (x.isnan() & y.logical_not()) | y.isinf(),
    "any and all": lambda x, y, i: (x > 0).any(0) + 2 * (y > -1).all(1, keepdim=True),
    "mixed types": lambda x, y, i: (x.float() == y.double()[0, 0]) + x.float().double(),
    "clamp": lambda x, y, i: x.clamp(-1, 2) + x.clamp(min=y) + x.clamp(max=y),
    "low threshold": lambda x, y, i: F.softplus(x, beta=2, threshold=1),
    "digamma": lambda x, y, i: x.detach().digamma(),
    "erfcx": lambda x, y, i: torch.special.erfcx(x.detach().clamp_min(-5)),
    "nan_to_num": lambda x, y, i: x.nan_to_num(1, 2, 3),
    "variance": lambda x, y, i: x.var() + x.var(0, correction=0),
    "largest": lambda x, y, i: x.max(1).values + x.min(1).indices + y.max(),
    "cumprod": lambda x, y, i: x[:4].cumprod(0),
    "logcumsumexp": lambda x, y, i: x.detach().logcumsumexp(1),
    "log_softmax": lambda x, y, i: x.log_softmax(1),
    "sort": lambda x, y, i: x.sort(dim=0, stable=True)[0] + x.sort(stable=True, descending=True)[1],
    "search": lambda x, y, i: torch.bucketize(x.detach().contiguous(), torch.arange(-1.0, 3.0)),
    "transposed": lambda x, y, i: x.t().reshape(-1)[::2] + x.transpose(0, 1).permute(1, 0)[0, 0],
    "broadcast": lambda x, y, i: (x[:, None] * y[:2, :1]).squeeze() + x[-1, -1].expand(1),
    "joined": lambda x, y, i: torch.stack([x, y], 1).flatten(1)[:, 1:],
    "parted": lambda x, y, i: x.unbind()[-1] * x.split(1)[0] + x.split([0, len(x)])[1],
    "diagonal": lambda x, y, i: x.diagonal().diag_embed() + torch.eye(min(x.shape)),
    "padded": lambda x, y, i: F.pad(x, (1, -1, 0, 1), value=0.5).flip(0, 1),
    "rolled": lambda x, y, i: x.roll(1, 1),
    "filled": lambda x, y, i: x.new_full((1,), 2) * torch.ones_like(x) + x.new_zeros(()),
    "counted": lambda x, y, i: x * torch.arange(0.1, 0.1 * x.shape[1] + 0.05, 0.1),
    "indexed": lambda x, y, i: x[i[0]] + y[i[0] - len(x), i[1], None],
    "indexed apart": lambda x, y, i: torch.stack([x, y], 1)[i[0], :, i[1]],
    "selected": lambda x, y, i: x.index_select(1, i[1]).T + F.embedding(i[0], y)[:, :1],
    "gathered": lambda x, y, i: x.gather(0, i[0][:, None]),
    "one hot": lambda x, y, i: F.one_hot(i[0], len(x)),
    "scattered": lambda x, y, i: x.scatter_add(0, i[0][:1, None], y[:1, :1]).scatter(
        1, i[1][None], 2.0
    ),
    "index_add": lambda x, y, i: x.index_add(0, i[0], y[i[0]]),
    "assigned by index": lambda x, y, i: assigned(x, i[0][:1], y[0]),
    "assigned to a view": lambda x, y, i: assigned(assigned(x, 0, y[-1]), (..., slice(1)), 3.0),
    "assigned by mask": lambda x, y, i: assigned(x, y > 0, 2.0),
    "fixed mask": lambda x, y, i: x[torch.arange(len(x)) % 2 == 0],
    "products": lambda x, y, i: (x @ y.T)[:, :1] + x @ y[0, :, None] + (x @ y[0])[:, None],
    "affine": lambda x, y, i: F.linear(x.T, y.T, y[0]) + (x.T[None] @ y[None])[0],
    "cholesky": lambda x, y, i: factor(x),
    "inverse": lambda x, y, i: torch.cholesky_inverse(factor(x)),
    "solve": lambda x, y, i: torch.cholesky_solve(positive_definite(y), factor(x)),
    "solve one": lambda x, y, i: torch.cholesky_solve(positive_definite(y)[:, :1], factor(x)),
    "scan": lambda x, y, i: accumulated(x, y),
}


class RandomGraph:
    """A few operations, each on earlier results. The seed also chooses one that it must have."""

    def __init__(self, seed):
        self.seed, choose, names = seed, random.Random(seed), list(OPERATIONS)
        self.shape = choose.choice(SHAPES)
        self.dtype = choose.choice([torch.float32, torch.float64])
        picked = [names[seed % len(names)], *choose.choices(names, k=choose.randint(1, 3))]
        self.steps = [(name, k + 1, choose.randrange(k + 1)) for k, name in enumerate(picked)]

    def __repr__(self):
        return f"graph {self.seed} on {self.dtype} {self.shape}: {self.steps}"

    def inputs(self, edges):
        choose, (rows, columns) = random.Random(f"{self.seed} {len(edges)}"), self.shape
        numbers = [
            choose.choice(edges) if edges and choose.random() < 0.4 else choose.gauss(0, 1.5)
            for _ in range(2 * rows * columns)
        ]
        indices = [choose.choices(range(size), k=3) for size in self.shape]
        return [torch.tensor(numbers, dtype=self.dtype).view(2, *self.shape), torch.tensor(indices)]

    def __call__(self, pair, indices):
        """The first result and the last, and the gradient of both."""
        pair = pair.detach().requires_grad_()
        values = list(pair)
        for name, x, y in self.steps:
            values.append(fitted(OPERATIONS[name](values[x], values[y], indices), values[0]))
        ends = torch.stack([values[2], values[-1]])
        gradient = torch.autograd.grad(ends.sum() + 0 * pair[0, 0, 0].sign(), pair)[0]
        return torch.cat([ends, gradient]).detach()


class Rounding(Interceptor):
    """Varies what IEEE 754 leaves open: the last digits, and which zero is the larger."""

    def intercept(self, op, args, kwargs):
        name = op_name(op)
        if name in SUMS.split():  # Their error follows the size of their terms.
            args = map_tensors(rounded, args)
        result = op(*args, **kwargs)
        if op.is_view or op._schema.is_mutable or not isinstance(result, torch.Tensor):
            return result
        if name in CHOICES.split() and result.is_floating_point():
            return result.where((result != 0) | (torch.rand_like(result) < 0.5), -result)
        # A gradient's formula may be rearranged, so none of its steps is exact.
        exact = torch.is_grad_enabled() and name in EXACT.split()
        return result if exact or "_like" in name or not tensors_in(args) else rounded(result)


def rounded(x):
    if not x.is_floating_point():
        return x
    return x * (1 + torch.finfo(x.dtype).eps * (4 * torch.rand_like(x) - 2))


def disagreement(graph, inputs, found):
    """Where `found` is further from torch's result than torch's own rounding could take it."""
    wanted, eps = graph(*inputs), torch.finfo(graph.dtype).eps
    close = found.isclose(wanted, rtol=100 * eps, atol=100 * eps, equal_nan=True)
    close[2:] |= inputs[0].isnan()  # At NaN, torch's own kernels differ on the derivative.
    for _ in range(0 if close.all() else 30):
        with Rounding():
            moved = graph(*inputs)
        close |= (found - wanted).abs() <= 10 * (moved - wanted).abs()
        close |= moved.isnan() != wanted.isnan()
        close |= (moved.isinf() | wanted.isinf()) & (moved != wanted)
        if close.all():
            break
    if not close.all():
        at = tuple((~close).nonzero()[0].tolist())
        given = inputs[0][:, at[1], at[2]].tolist()
        return f"{graph}: {found[at].item()} for {wanted[at].item()} at {at}, from {given}"
    return None


def compiled(fn, args):
    """Native code that has not been checked, so that it is for the test to find a fault."""
    recorded = tracing.record(fn, args)
    assert not recorded.frozen, recorded.frozen
    search = _Search(recorded, inductor=False, native_only=True)
    backend = next(search.candidates(), None)
    assert backend, search.why
    return Kernel(backend, args, [r.contiguous() for r in recorded.results], recorded.captured)


def failures(seeds):
    """A line for each graph that disagrees with torch. They all go into one build."""
    graphs = [RandomGraph(seed) for seed in seeds]

    def every(*args):
        return [graph(*args[2 * k : 2 * k + 2]) for k, graph in enumerate(graphs)]

    kernel, lines = compiled(every, [t for graph in graphs for t in graph.inputs([])]), {}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for edges in (EDGES, EDGES + NOT_FINITE):
            inputs = [graph.inputs(edges) for graph in graphs]
            results = kernel(*(t for some in inputs for t in some))
            for graph, given, found in zip(graphs, inputs, results, strict=True):
                if line := disagreement(graph, given, found):
                    lines.setdefault(graph.seed, line)
    return list(lines.values())


if __name__ == "__main__":
    *start, stop = map(int, sys.argv[1:])
    seeds, failed = range(*start, stop), 0
    for first in range(0, len(seeds), 100):
        for line in failures(seeds[first : first + 100]):
            failed += 1
            print(line, flush=True)
    print(f"{failed} of {len(seeds)} graphs disagree with torch, built by {native.find_compiler()}")
    sys.exit(bool(failed))
