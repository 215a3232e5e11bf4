"""Saving and loading: one netCDF file, with no pickle and no code in it."""

from os import PathLike
from typing import Any

import numpy as np
import xarray as xr

from pyrouq import __version__
from pyrouq.errors import InputError, warn
from pyrouq.fitting import export
from pyrouq.fitting.labels import escape
from pyrouq.fitting.result import Fit
from pyrouq.fitting.storage import netcdf
from pyrouq.fitting.storage.codec import Reader, UnknownName, Writer
from pyrouq.fitting.storage.identity import difference, fingerprint
from pyrouq.fitting.storage.rowless import RowlessFit, light_groups, without_rows
from pyrouq.fitting.storage.supplied import MissingCode, Supplied
from pyrouq.runtime.isolation import isolated

__all__ = ["load", "save"]

# Groups with a value for every draw and row are written up to this many values each, and, for a
# model that factors a matrix of all rows for each draw, up to this many draws × rows³.
_MOST_VALUES, _MOST_WORK = 2_000_000, 2e10


def save(value: Any, path: str | PathLike[str], data: bool = True) -> None:
    """Write a `Fit`, or any tree of `Storable` objects, tensors and plain values."""
    if not isinstance(value, Fit):
        writer = Writer()
        return netcdf.write(path, {"value": writer.write(value)}, writer.packer.packed(), {})
    light = None if data else without_rows(value)
    if not data and light is None:
        warn(f"This model needs its training rows to predict, so {path} has them all the same.")
    fit = light or value
    groups = _groups(fit)
    writer = Writer(fit.bound.source, _held_by(groups["posterior"], fit))
    tree = {"value": writer.write(fit)}
    if writer.needs_code:
        tree["fingerprint"] = writer.write(fingerprint(fit))
    netcdf.write(path, tree, writer.packer.packed(), groups)


def load(path: str | PathLike[str], model: Any = None) -> Any:
    """Open a saved fit, recalibrator or conformal predictor. No code from the file is run.

    Parameters
    ----------
    model
        Needed only where the fit used code of yours: a Pyro function, or a packaged model with
        your own net, prior function or head. A net need not be trained, as its weights are in the
        file. A model that is not the fitted one is refused.

    Examples
    --------
    >>> import tempfile, pyrouq as uq
    >>> fit = uq.fit(uq.BNN(hidden=()), [0.0, 1.0, 2.0], [0.1, 0.9, 2.1], method=uq.MAP(steps=5))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     fit.save(f"{folder}/fit.nc")
    ...     again = uq.load(f"{folder}/fit.nc")
    >>> again.predict([1.5]).mean.equals(fit.predict([1.5]).mean)
    True
    """
    tree, packed, posterior = netcdf.read(path)
    reader = Reader(packed, posterior, Supplied(model))
    try:
        with isolated(0):
            value, saved = reader.read(tree["value"]), reader.read(tree.get("fingerprint"))
    except MissingCode as error:
        raise InputError(f"Cannot load {path}: {error}.") from None
    except UnknownName as error:
        raise InputError(
            f"{path} uses {error}, which pyrouq {__version__} does not know. Upgrade pyrouq."
        ) from None
    except InputError as error:
        raise InputError(f"Cannot load {path}: {error}") from None
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise netcdf.damaged(path, error) from error
    if saved is None and model is not None and isinstance(value, Fit):
        fitted = type(value.bound.source)
        if not isinstance(getattr(model, "source", model), fitted):
            raise InputError(
                f"{path} holds a {fitted.__name__} that needs no model=: leave it out."
            )
    if saved is not None and (how := difference(value, saved)):
        raise InputError(f"model= is not the model that {path} was fitted with: {how}.")
    return value


def _groups(fit: Fit) -> dict[str, xr.Dataset]:
    draws, rows = len(fit.evaluator), len(fit.bound.index)
    dear = fit.bound.rows_at_once(draws) is not None and draws * rows**3 > _MOST_WORK
    if isinstance(fit, RowlessFit) or dear or draws * rows > _MOST_VALUES:
        return light_groups(fit)
    return export.groups(
        fit, None, ["posterior", "sample_stats", "log_likelihood", "observed_data"]
    )


def _held_by(posterior: xr.Dataset, fit: Fit) -> dict[int, str]:
    """The draws that need not be written twice."""
    names = {escape(name): values for name, values in fit.draws.draws.items()}
    return {
        id(values): name
        for name, values in names.items()
        if name in posterior.data_vars and np.array_equal(posterior[name], values.detach().numpy())
    }
