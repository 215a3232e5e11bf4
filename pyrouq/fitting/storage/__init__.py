"""Saving and loading: one netCDF file, with no pickle and no code in it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import Any

import numpy as np
import xarray as xr

from pyrouq import __version__
from pyrouq.core.isolation import isolated
from pyrouq.errors import InputError, warn
from pyrouq.fitting import export
from pyrouq.fitting.labels import escape
from pyrouq.fitting.rowless import without_rows
from pyrouq.fitting.state import FitState
from pyrouq.fitting.storage import netcdf
from pyrouq.fitting.storage.codec import Packer, Reader, UnknownName, Writer
from pyrouq.fitting.storage.identity import difference, fingerprint
from pyrouq.fitting.storage.supplied import MissingCode, Supplied, walk
from pyrouq.protocols.abilities import HasProcess

__all__ = ["load", "save"]

# Groups with a value for every draw and row are written up to this many values each, and, for a
# model that factors a matrix of all rows for each draw, up to this many draws × rows³.
_MOST_VALUES, _MOST_WORK = 2_000_000, 2e10


def save(value: Any, path: str | PathLike[str], data: bool = True) -> None:
    """Write a `Fit`, or any tree of `Storable` objects, fits, tensors and plain values."""
    packer = Packer()
    if isinstance(value, FitState):
        fit = _kept(value, data, path)
        groups = _groups(fit)
        tree = _described(fit, packer, _held_by(groups["posterior"], fit))
        return netcdf.write(path, tree, packer.packed(), groups)
    fits = {id(part): part for _, part in walk(value) if isinstance(part, FitState)}
    writer = Writer(packer=packer, apart={key: number for number, key in enumerate(fits)})
    described = [_described(_kept(fit, data, path), packer, {}) for fit in fits.values()]
    tree = {"value": writer.write(value), "fits": described}
    netcdf.write(path, tree, packer.packed(), {})


def load(path: str | PathLike[str], model: Any = None) -> Any:
    """Open a saved fit, stack, recalibrator or conformal predictor. No code from the file is run.

    Parameters
    ----------
    model
        Needed only where the fit used code of yours: a Pyro function, or a packaged model with
        your own net, prior function or head. A net need not be trained, as its weights are in the
        file. A model that is not the fitted one is refused. For a stack, a list with an entry for
        each fit, None where it needs none; or one model for all the fits that need one.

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
    if not (parts := tree.get("fits")):
        return _read(tree, Reader(packed, posterior, Supplied(model)), str(path))
    fits = [
        _read(part, Reader(packed, supplied=Supplied(own)), f"fit {i + 1} of {path}")
        for i, (part, own) in enumerate(zip(parts, _one_each(model, parts, path), strict=True))
    ]
    return _read(tree, Reader(packed, apart=fits), str(path))


def _kept(fit: FitState, data: bool, path: str | PathLike[str]) -> FitState:
    light = None if data else without_rows(fit)
    if not data and light is None:
        warn(f"This model needs its training rows to predict, so {path} has them all the same.")
    return light or fit


def _described(fit: FitState, packer: Packer, variables: Mapping[int, str]) -> dict[str, Any]:
    writer = Writer(fit.bound.source, variables, packer)
    tree = {"value": writer.write(fit)}
    if writer.needs_code:
        tree["fingerprint"] = writer.write(fingerprint(fit))
    return tree


def _one_each(model: Any, parts: list[dict[str, Any]], path: str | PathLike[str]) -> list[Any]:
    """What ``model=`` gives to each of several fits."""
    needs_code = ["fingerprint" in part for part in parts]
    if not isinstance(model, list | tuple):
        if model is not None and not any(needs_code):
            raise InputError(f"No fit in {path} needs model=: leave it out.")
        return [model if needed else None for needed in needs_code]
    if len(model) != len(parts):
        wanted = ", ".join("model" if needed else "None" for needed in needs_code)
        raise InputError(f"{path} holds {len(parts)} fits: give model=[{wanted}].")
    return list(model)


def _read(tree: dict[str, Any], reader: Reader, name: str) -> Any:
    """One value, checked against any model that was supplied for it."""
    with _explaining(name), isolated(0):
        value, saved = reader.read(tree["value"]), reader.read(tree.get("fingerprint"))
    model = reader.supplied.model
    if saved is None and model is not None and isinstance(value, FitState):
        fitted = type(value.bound.source)
        if not isinstance(getattr(model, "source", model), fitted):
            raise InputError(
                f"{name} holds a {fitted.__name__} that needs no model=: leave it out."
            )
    if saved is not None and (how := difference(value, saved)):
        raise InputError(f"model= is not the model that {name} was fitted with: {how}.")
    return value


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except MissingCode as error:
        raise InputError(f"Cannot load {name}: {error}.") from None
    except UnknownName as error:
        raise InputError(
            f"{name} uses {error}, which pyrouq {__version__} does not know. Upgrade pyrouq."
        ) from None
    except InputError as error:
        raise InputError(f"Cannot load {name}: {error}") from None
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise netcdf.damaged(name, error) from error


def _groups(fit: FitState) -> dict[str, xr.Dataset]:
    draws, rows = len(fit.evaluator), len(fit.bound.index)
    dear = isinstance(fit.bound, HasProcess) and draws * rows**3 > _MOST_WORK
    if not fit.has_rows or dear or draws * rows > _MOST_VALUES:
        return export.light_groups(fit)
    return export.groups(
        fit, None, ["posterior", "sample_stats", "log_likelihood", "observed_data"]
    )


def _held_by(posterior: xr.Dataset, fit: FitState) -> dict[int, str]:
    """The draws that need not be written twice."""
    names = {escape(name): values for name, values in fit.draws.samples.items()}
    return {
        id(values): name
        for name, values in names.items()
        if name in posterior.data_vars and np.array_equal(posterior[name], values.numpy(force=True))
    }
