"""Cooperative cancellation at a time limit or on a signal."""

import contextlib
import math
import re
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from mcstudy.errors import InputError

_SECONDS_PER_UNIT = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_DURATION_TERM = r"(\d+\.?\d*)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


def parse_duration(duration: str | float, option_name: str) -> float:
    """Convert a `duration` such as 90, "90s", "8h", "1h30m", "3:50:00" or "1-12:00:00" to seconds.

    Raises:
        InputError: If `duration` is malformed or not positive. The message names `option_name`.
    """
    # pandas.Timedelta reads "90" as nanoseconds, and rejects "2 hrs" and "5 mins".
    text = str(duration).strip().lower()
    seconds = math.nan
    if re.fullmatch(f"({_DURATION_TERM})+", text):
        seconds = sum(float(amount) * _SECONDS_PER_UNIT[unit[0]] for amount, unit in re.findall(_DURATION_TERM, text))
    elif match := re.fullmatch(r"(\d+):(\d\d):(\d\d)", text):
        seconds = 3600 * int(match[1]) + 60 * int(match[2]) + int(match[3])
    elif match := re.fullmatch(r"(\d+)-(\d\d?)(?::(\d\d))?(?::(\d\d))?", text):  # Slurm's days-hours:minutes:seconds
        seconds = sum(
            int(amount) * unit for amount, unit in zip(match.groups("0"), _SECONDS_PER_UNIT.values(), strict=True)
        )
    elif re.fullmatch(r"\d+\.?\d*", text):
        seconds = float(text)
    if not seconds > 0:
        raise InputError(
            f"{option_name} must be a positive duration such as 90s, 20m, 8h or 3:50:00, got '{duration}'."
        )
    return seconds


class CancellationToken:
    """Reports whether a run should stop, because `time_limit` has elapsed since construction or a signal arrived.

    Attributes:
        signal_number: The signal that was received, if any.
    """

    def __init__(self, time_limit: str | float | None = None) -> None:
        self.signal_number: int | None = None
        self._deadline = math.inf
        if time_limit is not None:
            self._deadline = time.monotonic() + parse_duration(time_limit, "--time-limit")

    @property
    def reason(self) -> str | None:
        """The cause of the cancellation, or None if the run may continue."""
        if self.signal_number:
            return signal.Signals(self.signal_number).name
        return "the time limit" if time.monotonic() > self._deadline else None

    @contextlib.contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Turn SIGINT and SIGTERM into a cancellation. A SIGINT after that raises KeyboardInterrupt at once."""
        previous_handlers = {}
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handlers[signal_number] = signal.signal(signal_number, self._record_signal)
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    def _record_signal(self, signal_number: int, _frame: FrameType | None) -> None:
        if self.signal_number and signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal_number = signal_number
