"""Hands over to the lessons' `course`, for the notebooks and scripts that run in this folder."""

import importlib
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
del sys.modules["course"]
importlib.import_module("course")
