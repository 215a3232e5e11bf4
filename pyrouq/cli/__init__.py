"""The command line. Results go to stdout, and all else to stderr."""

import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from pyrouq.cli.arguments import parser
from pyrouq.errors import FitError, InputError, UQWarning, listening, on_command_line

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0, or 2 for bad input, or 1 for a fit that failed."""
    arguments = parser().parse_args(argv)
    try:
        with warnings.catch_warnings(), listening(_say), on_command_line():
            warnings.simplefilter("default", UQWarning)
            warnings.showwarning = _show_warning
            # A command imports torch only once its input has been found to be good.
            import_module(f"pyrouq.cli.{arguments.command}").run(arguments)
            sys.stdout.flush()
    except BrokenPipeError:  # As under `| head`. Python would flush again, and fail, as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (InputError, OSError, FitError) as error:
        _say(f"pyrouq: error: {error}")
        return 1 if isinstance(error, FitError) else 2
    except KeyboardInterrupt:
        _say("pyrouq: interrupted")
        return 130
    return 0


def _say(message: str) -> None:
    print(" ".join(message.splitlines()), file=sys.stderr)


def _show_warning(message: Any, *_: Any, **__: Any) -> None:
    _say(f"warning: {message}")
