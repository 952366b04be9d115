"""User-facing exceptions. Each has its own exit status on the command line."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A study, file or argument is invalid. Exit status 2."""


class RunError(RuntimeError):
    """The study is valid but could not be run. Exit status 1."""


class ConnectionLostError(RunError):
    """The Dask scheduler became unreachable. Repeating the command resumes the run. Exit status 3."""

    def __str__(self) -> str:
        return "The connection to the Dask scheduler was lost. Run the same command again to resume."


class StorageError(OSError):
    """Results could not be written. Repeating the command resumes the run. Exit status 3."""


class CancelledError(Exception):
    """A time limit or a signal interrupted a step that has no partial result. Exit status 3."""

    def __init__(self, message: str = "Stopped early by the time limit or a signal.") -> None:
        super().__init__(message)


def build_unknown_name_error(description: str, name: object, valid_names: Iterable[str]) -> InputError:
    """Build the error "Unknown `description` '`name`'", with the closest of `valid_names` or else all of them."""
    names = list(valid_names)
    closest = difflib.get_close_matches(str(name).lower(), names, n=1)
    advice = f"Did you mean '{closest[0]}'?" if closest else f"Choose from: {', '.join(names) or '(none)'}."
    return InputError(f"Unknown {description} '{name}'. {advice}")


def require(condition: object, message: str) -> None:
    """Raise `ValueError(message)` unless `condition` is true. Distributions and a design's `check` use this."""
    if not condition:
        raise ValueError(message)
