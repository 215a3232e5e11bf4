"""The state of a fit's long loops, on disk.

A fit is repeatable, so it resumes by starting again. Each long loop takes the next slot of the
checkpoint, and goes on from what it finds there. The quick work between loops is simply redone.
"""

import json
import threading
import time
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pyrouq.core.atomic import replacing
from pyrouq.errors import InputError, warn

_HEADER = "pyrouq checkpoint"
_WRITING = threading.RLock()  # Chains finish in several threads.
_PERIOD = 5.0
_WORK_PER_WRITE = 20  # So that writing takes at most 5% of the time, however large the file.


class Checkpoint:
    """A NumPy archive of plain arrays, replaced whole at each write. With no path, it is idle.

    Attributes
    ----------
    header
        Plain values that say which fit it belongs to. Empty for a new file.
    writes
        False in all but one of several processes that hold the same state.
    """

    def __init__(self, path: str | PathLike[str] | None = None, writes: bool = True) -> None:
        if not (path is None or isinstance(path, str | PathLike)):
            raise InputError(f"checkpoint={path!r}: give the name of a file.")
        self.path = None if path is None else Path(path).expanduser()
        self.writes = writes and path is not None
        self.header: dict[str, Any] = {}
        self.slots: dict[str, dict[str, np.ndarray]] = {}
        if self.path is not None and self.path.is_file():
            self._read(self.path)
        self.resumed = bool(self.slots)
        self._taken, self._unwritten, self._failing = 0, False, False
        self._written, self._cost = time.monotonic(), 0.0

    def slot(self, *about: Any) -> "Slot":
        """The place of the next loop. `about` holds the plain values that fix what it does."""
        if self.path is None:
            return Slot(self, "")
        self._taken += 1
        return Slot(self, f"{self._taken}-{zlib.crc32(repr(about).encode())}")

    def due(self, period: float | None = None) -> bool:
        wait = max(_PERIOD if period is None else period, _WORK_PER_WRITE * self._cost)
        return self.writes and time.monotonic() - self._written >= wait

    def keep(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        with _WRITING:
            self.slots[name], self._unwritten = arrays, True
            if self.due(period=0):
                self.write()

    def flush(self) -> None:
        """Write what has been kept and not yet written."""
        if self._unwritten:
            self.write()

    def write(self) -> None:
        if not self.writes or self.path is None:
            return
        with _WRITING:
            started = time.monotonic()
            arrays = {f"{s}/{k}": v for s, slot in self.slots.items() for k, v in slot.items()}
            arrays[_HEADER] = np.array(json.dumps(self.header))
            try:
                with replacing(self.path) as scratch, scratch.open("wb") as file:
                    np.savez(file, **arrays)  # type: ignore[arg-type]
            except (OSError, InputError) as error:
                if isinstance(error, InputError) and not self.slots:
                    raise  # A wrong name, found before any work is done.
                if not self._failing:
                    warn(
                        f"The checkpoint could not be written ({error}). The fit goes on and keeps "
                        "trying, but if it is killed it resumes from the last one that was."
                    )
                self._failing = True
            else:
                self._unwritten = self._failing = False
            self._written = time.monotonic()
            self._cost = self._written - started

    def _read(self, path: Path) -> None:
        try:
            with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                self.header = json.loads(archive[_HEADER].item())
                for key in (key for key in archive if key != _HEADER):
                    slot, name = key.split("/", 1)
                    self.slots.setdefault(slot, {})[name] = archive[key]
        except (EOFError, KeyError, ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{path} is not a checkpoint of pyrouq's, or is damaged. It is left as it is: "
                "delete it, or give checkpoint= another name."
            ) from error


@dataclass(frozen=True)
class Slot:
    """One loop's arrays."""

    checkpoint: Checkpoint
    name: str

    @property
    def due(self) -> bool:
        """Whether it is time to save."""
        return self.checkpoint.due()

    @property
    def saved(self) -> Mapping[str, np.ndarray]:
        """What was saved last, if anything."""
        return self.checkpoint.slots.get(self.name, {})

    def save(self, values: Mapping[str, Any]) -> None:
        """Keep copies of these numbers, arrays and tensors."""
        if self.checkpoint.writes:
            plain = {k: v.numpy(force=True) if torch.is_tensor(v) else v for k, v in values.items()}
            self.checkpoint.keep(self.name, {k: np.array(v) for k, v in plain.items()})

    def save_state(self, tensors: Mapping[str, Tensor], **more: Any) -> None:
        """As `save`, for a loop that updates `tensors` in place and uses torch's generator."""
        self.save({**tensors, **more, "_random": torch.get_rng_state()})

    def restore_state(self, tensors: Mapping[str, Tensor]) -> Mapping[str, np.ndarray]:
        """Undo `save_state`, if there was one, and give all that was saved.

        A tensor that the file lacks is left as it is, so a state can gain fields.
        """
        if saved := self.saved:
            for name in tensors.keys() & saved.keys():
                if saved[name].size != tensors[name].numel():
                    raise InputError(
                        f"{self.checkpoint.path} is of a fit with other parameters. Delete it to "
                        "start afresh, or give checkpoint= another name."
                    )
                tensors[name].copy_(torch.from_numpy(saved[name]).view_as(tensors[name]))
            torch.set_rng_state(torch.tensor(saved["_random"]))
        return saved
