"""`functools.cached_property` as it is from Python 3.12 on, with no lock of its own.

Python 3.11's holds one lock for all instances while it computes. To wait for the lock of
`isolation` under that one is a deadlock.
"""

import functools
from contextlib import nullcontext
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        def __init__(self, func):
            super().__init__(func)
            self.lock = nullcontext()
