"""What several methods ask of a net: its given weights, its outputs, and what sets its noise."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.compiler.shifted import terms_at
from pyrouq.core.handlers import elementwise
from pyrouq.data.batch import Batch
from pyrouq.errors import UnsupportedError
from pyrouq.protocols import BoundModel
from pyrouq.protocols.abilities import HasLayers

_ROWS_AT_ONCE = 256


def given_mode(density: Density) -> Tensor:
    """The net's own weights, with the sites that it lacks, such as a noise level, at their mode.

    Those sites shift every row's outputs alike, so the net runs on the data only once.
    """
    model, given = density.model, density.model.start()
    z = density.unconstrain(given)
    missing = entries(density, model.sites.keys() - given.keys())
    if not len(missing):
        return z
    outputs, one = all_outputs(model, density.draw(z)), model.batch
    one = one.take(slice(1)) if model.independent_rows else one
    free = z[missing].clone().requires_grad_()
    optimizer = torch.optim.LBFGS([free], max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        moved = z.index_put((missing,), free)
        shift = model.outputs(density.draw(moved), one)[0] - outputs[0]
        prior, jacobian, _ = density.terms(moved, one)
        value = -(prior + jacobian + log_likelihood(model, outputs + shift)) / len(outputs)
        (free.grad,) = torch.autograd.grad(value, free)
        return value.detach()

    optimizer.step(loss)
    return z.index_put((missing,), free.detach())


def entries(density: Density, names: Collection[str | None]) -> Tensor:
    """The positions in z of the sites whose names are in `names`."""
    sizes = zip(density.layout.shapes, density.layout.sizes, strict=True)
    chosen = [torch.full((size,), name in names) for name, size in sizes]
    return torch.cat(chosen).nonzero()[:, 0]


def training_chunks(model: BoundModel, size: int = _ROWS_AT_ONCE) -> Iterator[Batch]:
    """The training rows in chunks, or as one where they are coupled."""
    return model.batch.chunks(size if model.independent_rows else None)


def all_outputs(model: BoundModel, draw: dict[str, Tensor]) -> Tensor:
    """``(row, k)`` on the training rows."""
    with torch.no_grad():
        return torch.cat([model.outputs(draw, batch) for batch in training_chunks(model)])


def log_likelihood(model: BoundModel, outputs: Tensor) -> Tensor:
    """Of the training rows, weighted, on the model's scale."""
    batch = model.batch
    terms = terms_at(model, outputs.double(), batch)
    return (terms if batch.weights is None else terms * batch.weights).sum()


def has_default_prior(model: BoundModel) -> bool:
    """Whether the prior is ours, so that a method may rescale or temper it unasked."""
    return isinstance(model, HasLayers) and model.source.prior is None


def noise_direction(model: BoundModel) -> Tensor | None:
    """``(k,)``: ±1 for each output that only adds noise, and 0 for the rest. None without any."""
    if model.target.classes:
        return None
    try:
        like = model.outputs(model.central_draw, model.example)
        outputs = torch.arange(like.numel()).to(like).cos().reshape(like.shape).requires_grad_()
        component = model.component(outputs.double(), model.example)
        means, sds = component.mean(), component.aleatoric_var().sqrt()
    except UnsupportedError:
        return None
    mean, noise = _slope(means, outputs), _slope(sds, outputs)
    # Near a bound, more noise moves the mean too, though by less than it moves the sd.
    moves = mean.abs().median(0).values
    lesser = moves < moves.topk(min(len(model.target.names), len(moves))).values[-1]
    slight = lesser & (moves < 0.7 * noise.abs().median(0).values)
    still = slight | (mean.abs().amax(0) <= 1e-9 * mean.abs().max())
    direction = ((noise >= 0).all(0).to(like) - (noise <= 0).all(0).to(like)) * still
    return direction if direction.any() else None


def noise_sites(model: BoundModel) -> list[str]:
    """The site of a noise level that all rows share, if there is one.

    It is known by what it does: it is positive, and its log is an output that only adds noise.
    """
    nodes, draw, rows = model.example_trace.nodes, model.central_draw, model.example
    supports = {name: elementwise(nodes[name]["fn"].support) for name in model.sites}
    positive = [name for name, support in supports.items() if hasattr(support, "lower_bound")]
    if not positive or (direction := noise_direction(model)) is None:
        return []
    with torch.no_grad():
        before = model.outputs(draw, rows)
        for name in positive:
            change = model.outputs({**draw, name: draw[name] * torch.e}, rows) - before
            moved = change.abs().amax(0) > 1e-4
            is_log = (change[:, moved] - 1).abs() < 1e-3
            if moved.any() and (is_log & (direction[moved] > 0)).all():
                return [name]
    return []


def _slope(values: Tensor, outputs: Tensor) -> Tensor:
    """Of each row's norm, as a plain sum of shares would be constant."""
    total = values.reshape(len(values), -1).norm(dim=1).sum() + 0 * outputs.sum()
    return torch.autograd.grad(total, outputs, retain_graph=True)[0]
