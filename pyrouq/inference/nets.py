"""What several methods ask of a net: its given weights, and its outputs on the training rows."""

from collections.abc import Collection, Iterator

import torch
from torch import Tensor

from pyrouq.compiler import Density
from pyrouq.compiler.shifted import terms_at
from pyrouq.data.batch import Batch
from pyrouq.protocols import BoundModel

NOISE = "noise_sd"
"""The site of a noise level that all rows share."""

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
