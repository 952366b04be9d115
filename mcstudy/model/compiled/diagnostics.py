"""Explain why a user's function cannot be compiled."""

import re

from mcstudy.model.compiled.generator import GENERATOR_METHODS

_MAX_REASON_LENGTH = 240
_DEFAULT_ADVICE = "Use numbers, tuples, NumPy arrays, loops and functions of your own."
# The first pattern that matches Numba's message gives the advice.
_ADVICE_BY_PATTERN = {
    r"Unknown attribute .* of type rng|GeneratorType": (
        f"Compiled code has rng.{', '.join(GENERATOR_METHODS)}, without their dtype, out, axis and method arguments."
    ),
    r"Unknown attribute": "Use a NumPy function, or a loop, in its place.",
    r"Cannot unify|Can't unify return type": (
        "Give each variable, and each helper function's result, one type: start a float total at 0.0, and use "
        "another name for an array of a different dtype or number of dimensions."
    ),
    r"setitem\(readonly|Cannot modify readonly": "The design's arrays are read-only, so change a copy: y = y.copy().",
    r"DictType|LiteralStrKey|Dict\[": (
        "Give all values of a dict one type, or write the dict in the return statement: return {name: value}."
    ),
    r"list\(|undefined": "Give all elements of a list one type, or fill an array from np.empty(n).",
    r"reduce_array|compute_|keyword argument|too many (positional )?arguments": (
        "Pass only the common arguments (an integer axis of a matrix, ddof), or write the operation as a loop."
    ),
}


class UncompilableError(Exception):
    """The line `line_number` of the file `filename` cannot be compiled.

    Attributes:
        reason: What is unsupported.
        advice: What to write instead.
    """

    def __init__(self, filename: str, line_number: int, reason: str, advice: str) -> None:
        super().__init__(filename, line_number, reason, advice)
        self.filename = filename
        self.line_number = line_number
        self.reason = reason
        self.advice = advice


def get_error_line(error: Exception) -> int | None:
    """Return the line number in Numba's `error`, if it has one."""
    if line_number := getattr(getattr(error, "loc", None), "line", None):
        return int(line_number)
    match = re.search(r'(?:File ".*", line |Raised from .* \()(\d+)', str(error))
    return int(match[1]) if match else None


def summarize_error(error: Exception) -> tuple[str, str]:
    """Return the reason in Numba's `error`, which may be pages long, and advice for it."""
    text = re.sub(r"\x1b\[[0-9;]*m", "", str(error))
    lines = [line.strip(" >") for line in text.partition("\nDuring:")[0].splitlines()]
    lines = [line for line in lines if line and not line.startswith(("Failed in ", "- Resolution failure", "---"))]
    reason = lines[0] if lines else type(error).__name__
    if reason.startswith("No implementation of function") and len(lines) > 1:
        reason = f"there is no compiled form of {lines[1]}"
    reason = re.sub(r" at 0x[0-9a-f]+| Raised from .*", "", reason)[:_MAX_REASON_LENGTH].rstrip(".")
    searched = (reason, text)
    matches = (
        advice for text in searched for pattern, advice in _ADVICE_BY_PATTERN.items() if re.search(pattern, text)
    )
    return f"Numba reports: {reason}", next(matches, _DEFAULT_ADVICE)
