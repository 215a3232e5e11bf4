"""Fixtures and options for the whole suite."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real data sets, which is no part of the project."""
    folder = os.environ.get("PYROUQ_DATA")
    if folder and Path(folder).is_dir():
        return Path(folder).resolve()
    reason = "needs real data: set PYROUQ_DATA to the folder with uci/, tables/ and posteriordb/"
    (pytest.fail if os.environ.get("PYROUQ_REQUIRE_DATA") else pytest.skip)(reason)
