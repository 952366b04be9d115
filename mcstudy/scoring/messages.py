"""The stored message of a failure: its reason, then the traceback if it is an exception."""

from typing import NamedTuple

_SEPARATOR = "\x1e"  # ASCII record separator
_MAX_TRACEBACK_LENGTH = 10_000


class FailureMessage(NamedTuple):
    """The parts of a stored message."""

    reason: str
    traceback: str | None


def join_message(reason: str, traceback: str) -> str:
    """Return the stored message of a failure. `traceback` may be empty, and loses its middle if it is very long."""
    reason = reason.replace(_SEPARATOR, " ")
    if len(traceback) > _MAX_TRACEBACK_LENGTH:
        traceback = f"{traceback[: _MAX_TRACEBACK_LENGTH // 2]}\n...\n{traceback[-_MAX_TRACEBACK_LENGTH // 2 :]}"
    message = f"{reason}{_SEPARATOR}{traceback}" if traceback else reason
    return message.encode(errors="backslashreplace").decode()  # Parquet cannot store the surrogates of a file name


def split_message(message: str) -> FailureMessage:
    """Return the parts of a stored `message`."""
    reason, _, traceback = message.partition(_SEPARATOR)
    return FailureMessage(reason, traceback or None)
