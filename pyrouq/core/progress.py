"""Progress bars for terminals and notebooks. A pipe or a log file gets nothing."""

import sys
import warnings
from dataclasses import dataclass
from typing import Any

import tqdm


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


@dataclass(frozen=True)
class Progress:
    """Where a fit shows how far it is."""

    wanted: bool = False

    @property
    def visible(self) -> bool:
        return self.wanted and (_in_notebook() or (sys.stderr is not None and sys.stderr.isatty()))

    def bar(self, label: str, total: int | None) -> Any:
        """A tqdm bar, to use in a ``with`` block."""
        with warnings.catch_warnings():
            # Without ipywidgets, tqdm warns and draws a text bar, which is fine.
            warnings.simplefilter("ignore", tqdm.TqdmWarning)
            from tqdm.auto import tqdm as bar
        return bar(desc=label, total=total, disable=not self.visible, leave=False)

    def say(self, message: str) -> None:
        if self.visible:
            tqdm.tqdm.write(message, file=sys.stderr)
