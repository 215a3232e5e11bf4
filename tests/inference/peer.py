"""laplace-torch, as an oracle."""

import importlib
import sys
from unittest.mock import MagicMock


def laplace_torch():
    """It imports torchvision, which it does not need here, and whose build may not suit torch."""
    names = ["torchvision", *(f"torchvision.{part}" for part in ("models", "ops", "transforms"))]
    missing = [name for name in names if name not in sys.modules]
    sys.modules.update({name: MagicMock() for name in missing})
    try:
        return importlib.import_module("laplace")
    finally:
        for name in missing:
            del sys.modules[name]
