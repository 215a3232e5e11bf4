"""The adapter that makes a plain Pyro function a bound model."""

from pyrouq.program.binding import bind_function

__all__ = ["bind_function"]
