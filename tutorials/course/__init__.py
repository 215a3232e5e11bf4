"""What the lessons import: `check`, which marks an exercise, and `DATA`, their data's folder."""

from pathlib import Path

from . import exercises
from .marking import check

__all__ = ["DATA", "check", "exercises"]

DATA = Path(__file__).parents[1] / "data"
