"""The file: ArviZ's groups, and one more that holds the object."""

import io
import json
import zlib
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pyrouq import __version__
from pyrouq.core.atomic import write_file
from pyrouq.errors import InputError

FORMAT = 1
"""Raised whenever an older pyrouq would misread a new file. Every earlier format stays readable."""

_GROUP, _HDF5 = "pyrouq", b"\x89HDF\r\n\x1a\n"


def write(
    path: str | PathLike[str], tree: Any, packed: np.ndarray, groups: dict[str, xr.Dataset]
) -> None:
    text = json.dumps(tree, separators=(",", ":")).encode()
    own = xr.Dataset(
        {"json": ("character", np.frombuffer(text, np.uint8)), "arrays": ("byte", packed)},
        attrs={"format": FORMAT, "version": __version__, "crc": zlib.crc32(text)},
    )
    # In memory, since HDF5 does not survive a write that fails, and takes the process with it.
    image = io.BytesIO()
    xr.DataTree.from_dict({**groups, _GROUP: own}).to_netcdf(image, engine="h5netcdf")
    write_file(path, image.getbuffer())


def read(path: str | PathLike[str]) -> tuple[Any, np.ndarray, dict[str, np.ndarray]]:
    """The JSON value, the packed arrays and the posterior's variables. The file is then closed."""
    file = Path(path).expanduser()
    if not file.is_file():
        raise InputError(
            f"{path} is a folder, not a file." if file.is_dir() else f"There is no file {path}."
        )
    foreign = InputError(f"{path} is not a pyrouq file: uq.load opens only what .save() wrote.")
    with file.open("rb") as opened:
        if not _HDF5.startswith(opened.read(len(_HDF5))):
            raise foreign
        opened.seek(0)
        try:
            groups = xr.open_groups(opened, engine="h5netcdf", decode_cf=False, phony_dims="sort")
            loaded = {k: groups[k].load() for k in (f"/{_GROUP}", "/posterior") if k in groups}
        except Exception as error:  # HDF5 reports damage under many types.
            raise damaged(path, error) from error
        for group in groups.values():
            group.close()
    own = loaded.get(f"/{_GROUP}")
    if own is None or not isinstance(own.attrs.get("format"), int | np.integer):
        raise foreign
    if own.attrs["format"] > FORMAT:
        raise InputError(
            f"{path} has format {own.attrs['format']}, from pyrouq {own.attrs.get('version')}, and "
            f"pyrouq {__version__} reads up to format {FORMAT}. Upgrade pyrouq."
        )
    text = own["json"].values.tobytes() if {"json", "arrays"} <= own.keys() else b"?"
    if zlib.crc32(text) != own.attrs.get("crc"):
        raise damaged(path, "its description does not match its checksum")
    posterior = {str(k): v.values for k, v in loaded.get("/posterior", {}).items()}
    return json.loads(text), own["arrays"].values, posterior


def damaged(path: str | PathLike[str], cause: object) -> InputError:
    return InputError(f"{path} is cut off or damaged ({cause}). Copy it or save it again.")
