"""Telling whether a checkpoint belongs to the fit at hand."""

import hashlib
import re

import numpy as np
import torch

from pyrouq import __version__
from pyrouq.compiler import Density
from pyrouq.core import handlers
from pyrouq.core.executors import Ranks
from pyrouq.core.isolation import isolated, validation
from pyrouq.core.torch_internals import tensors_in
from pyrouq.errors import InputError, UnsupportedError, notice
from pyrouq.inference.checkpoint import Checkpoint
from pyrouq.inference.method import Method
from pyrouq.protocols import BoundModel
from pyrouq.protocols.sites import central_value


def claim(checkpoint: Checkpoint, density: Density, method: Method, seed: int) -> None:
    """Start a new file, or check that the one that is there is of this very fit."""
    if checkpoint.path is None:
        return
    if not method.resumes:
        raise UnsupportedError(
            f"{type(method).__name__} cannot resume from a checkpoint. Leave out checkpoint=, and "
            "keep the result with fit.save."
        )
    model, saved = density.model, checkpoint.header
    ranks = model.stream.ranks if model.stream else Ranks()
    progress = {name: int(slot.get("done", 0)) for name, slot in checkpoint.slots.items()}
    if any(other != progress for other in ranks.gather(progress)):
        raise InputError(f"The ranks do not all see the same {checkpoint.path}. Share its folder.")
    settings = re.sub(r" at 0x\w+", "", f"{method!r}, compile={density.compile!r}")
    exact = {"version": __version__, "seed": seed, "data": _digest(model), "settings": settings}
    if density.init:
        given = b"".join(values.numpy().tobytes() for values in tensors_in(density.init))
        exact["init"] = hashlib.sha256(given).hexdigest()
    probe = _probe(model)
    if not saved:
        checkpoint.header = exact | {"model": probe}
        return checkpoint.write()
    differs = [name for name in (*exact, "init") if saved.get(name) != exact.get(name)]
    if differs or not _same(probe, saved["model"], model.dtype):
        name = [*differs, "model"][0]
        was = "" if name in ("data", "model", "init") else f" (it has {saved.get(name)})"
        raise InputError(
            f"{checkpoint.path} is of another fit: this one differs in its {name}{was}. Delete it "
            "to start afresh, or give checkpoint= another name."
        )
    if checkpoint.resumed:
        notice(f"Resuming from {checkpoint.path}.")


def _digest(model: BoundModel) -> str:
    stream = model.stream and (model.stream.shards, model.stream.checksum)
    digest = hashlib.sha256(repr((model.target, stream)).encode())
    x, *others, extras = model.batch
    for values in tensors_in((x, extras, others)):  # Saved checkpoints fix this order.
        values = values if values.layout == torch.strided else values.to_sparse_coo().coalesce()
        for part in (values.indices(), values.values()) if values.is_sparse else (values,):
            digest.update(repr(part.shape).encode() + part.numpy(force=True).tobytes())
    return digest.hexdigest()


def _probe(model: BoundModel) -> dict[str, list[float]]:
    """Each site's size, value and log density on one fixed run. Code has no better identity."""
    with isolated(0, model.dtype), validation(False), torch.no_grad():
        points = {k: 0.1 * torch.randn_like(v) for k, v in model.points.initial().items()}
        latents = handlers.Choose(lambda site: central_value(site, jitter=1.0))
        sites = model.trace(latents, points, model.example).nodes.items()
        return {
            name: [
                site["value"].numel(),
                float(site["value"].double().abs().sum()),
                float(handlers.site_log_prob(site).double().abs().sum()),
            ]
            for name, site in sites
            if handlers.is_latent(site) or handlers.is_observed(site)
        }


def _same(found: dict[str, list[float]], saved: dict[str, list[float]], dtype: torch.dtype) -> bool:
    tolerance = 1e-10 if dtype == torch.float64 else 1e-5
    return list(found) == list(saved) and np.allclose(
        list(found.values()), list(saved.values()), tolerance, tolerance, equal_nan=True
    )
