"""The one place where ArviZ 0.x and 1.x are told apart."""

import warnings
from typing import Any

import xarray as xr


def arviz() -> Any:
    """The module, imported on first use, as that takes a second."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.0 once a day.
        import arviz as az
    return az


def container(groups: dict[str, xr.Dataset]) -> Any:
    """An `InferenceData` or a `DataTree`. 1.x has an alias of the former, so ask the version."""
    az = arviz()
    if az.__version__.startswith("0."):
        return az.InferenceData(**groups)
    return xr.DataTree.from_dict(groups)
