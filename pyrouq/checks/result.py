"""What every check returns."""

from dataclasses import dataclass, field
from html import escape
from typing import Any

import pandas as pd

ALPHA = 0.01
"""How often a check may fail a correct model, over all the points that it looks at."""


@dataclass(frozen=True, eq=False)
class Check:
    """The outcome of a check. It is true where the check passed.

    Attributes
    ----------
    name
        The check's function, which is also its plot in `uq.plots`.
    ok
        False where the evidence is against the model.
    message
        What was found, in plain words.
    table
        The numbers behind it. ``lower`` and ``upper`` bound what a correct model would show.
    p_value
        How often a correct model would look this bad, where the check is a test.
    details
        Further values, which each check lists.
    """

    name: str
    ok: bool
    message: str
    table: pd.DataFrame
    p_value: float | None = None
    details: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "ok", bool(self.ok))

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        table = self.table.to_string(float_format="{:.3g}".format, max_rows=24)
        return f"{self._headline()} {self.message}\n{table}"

    def _repr_html_(self) -> str:
        table = self.table.to_html(float_format="{:.3g}".format, max_rows=24, border=0)
        return (
            f"<div><p><strong>{self._headline()}</strong> {escape(self.message)}</p>{table}</div>"
        )

    def _headline(self) -> str:
        return f"{self.name}: {'passed' if self.ok else 'FAILED'}."
