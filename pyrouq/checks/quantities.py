"""Named scalars of each draw, for the checks that judge a posterior one quantity at a time."""

import numpy as np
import torch

from pyrouq.fitting.evaluation import Draws
from pyrouq.fitting.export import function_value
from pyrouq.prediction.mixture import attempt


def parameters(draws: Draws, most: int) -> dict[str, np.ndarray]:
    """Elements of the latent sites: about `most` in all, evenly spread within each site."""
    sites = {name: draws.values[name] for name in draws.bound.sites if name in draws.values}
    found = {}
    for name, values in sites.items():
        flat = values.reshape(len(values), -1).double().numpy()
        for i in _spread(flat.shape[1], max(1, most // len(sites))):
            place = ", ".join(map(str, np.unravel_index(i, values.shape[1:] or (1,))))
            found[f"{name}[{place}]" if values.ndim > 1 else name] = flat[:, i]
    return found


def predictions(draws: Draws, most: int) -> dict[str, np.ndarray]:
    """The mean, or the last class's probability, at up to `most` of the training rows."""
    bound = draws.bound
    if bound.observed is None:
        return {}
    rows = _spread(len(bound.index), most)
    apart = not draws.keeps_rows_together and bound.batch.n_rows
    batch = bound.batch.take(torch.tensor(rows)) if apart else bound.batch
    values = attempt(lambda: draws.per_row(batch, function_value))
    if values is None:
        return {}
    last = values.reshape(len(draws), values.shape[2], -1)[..., -1].numpy()
    return {f"prediction[{row}]": last[:, i if apart else row] for i, row in enumerate(rows)}


def _spread(size: int, most: int) -> list[int]:
    return np.unique(np.linspace(0, size - 1, min(size, most)).round().astype(int)).tolist()
