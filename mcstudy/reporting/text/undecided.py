"""Explain undecided verdicts: whether the rate is consistent with nominal, and what would decide."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, cast

from mcstudy.estimators.binomial import compute_wilson_bounds
from mcstudy.formatting import format_count
from mcstudy.kernels.compilation.jit import Array
from mcstudy.scoring.measures import MAX_RELATIVE_TRUTH_MCSE, WILSON_Z, select_verdict_misses

VERDICT_COLUMNS = {"coverage": "coverage_verdict", "rejection": "size_verdict"}  # by the column of the rate
CONSISTENCY_MARKS = {True: "≈", False: "≠", None: ""}
_REASON_TEXTS = {
    "failures": "the verdict depends on how failed replicates are counted",
    "truth": "the MCSE of the simulated true value is too large",
    "edge": "the rate is at the edge of the acceptable band",
}
_CONSISTENCY_TEXTS = {True: "consistent with nominal", False: "different from nominal"}


class UndecidedCause(NamedTuple):
    """The reason for an undecided verdict.

    Attributes:
        reason: What prevents a verdict.
        required_replicates: For the reason "replicates", approximately how many would decide it.
        is_consistent: Whether the 99% interval of the rate contains the nominal rate; None if that shows nothing.
        required_tolerance: The smallest `tolerance`, in hundredths, at which the verdict is `holds`; above 1 if none.
    """

    reason: Literal["failures", "truth", "edge", "replicates"]
    required_replicates: float = 0
    is_consistent: bool | None = None
    required_tolerance: float = math.inf


def _compute_bounds(error_count: float, count: float) -> tuple[float, float]:
    lower, upper = compute_wilson_bounds(cast("Array", min(error_count, count)), count, WILSON_Z)
    return float(lower), float(upper)


def find_undecided_cause(row: Mapping[str, Any], rate_column: str, study: Mapping[str, Any]) -> UndecidedCause:
    """Return why the verdict on `rate_column` ("coverage" or "rejection") is undecided in the summary `row`."""
    estimate_sd = row["empirical_se"] or (row["width"] or 0) / 4
    if row["truth_mcse"] and row["truth_mcse"] > MAX_RELATIVE_TRUTH_MCSE * estimate_sd:
        return UndecidedCause("truth")
    if row[rate_column] is None or study["exact"]:
        return UndecidedCause("failures")
    error_rate, nominal = row["rejection"], row["alpha"]
    if rate_column == "coverage":
        error_rate, nominal = select_verdict_misses(
            row["miss_low"], row["miss_high"], row["level"], study["alternative"]
        )
    count, failed_count = row["replicates"], row["failed"]
    error_count = error_rate * (count - failed_count)
    lower, upper = _compute_bounds(error_count, count - failed_count)
    is_consistent = lower <= nominal <= upper
    if failed_count:  # as for the verdict, failures count on either side
        lower, upper = _compute_bounds(error_count, count)[0], _compute_bounds(error_count + failed_count, count)[1]
    tolerance = math.ceil(100 * max(upper / nominal - 1, 1 - lower / nominal)) / 100
    cause = UndecidedCause("failures", is_consistent=is_consistent, required_tolerance=tolerance)

    band_half_width = study["tolerance"] * nominal
    margin = abs(abs(error_rate - nominal) - band_half_width)
    if is_consistent and band_half_width < 2 * WILSON_Z * math.sqrt(nominal * (1 - nominal) / count):
        margin = band_half_width * 0.65  # the observed margin is mostly Monte Carlo error, so assume the nominal rate
    if row["failure_rate"] > margin:
        return cause
    required = nominal * (1 - nominal) * (1.3 * WILSON_Z / max(margin, 1e-12)) ** 2
    if required > 100 * max(count, 100_000):
        return cause._replace(reason="edge")
    return cause._replace(reason="replicates", required_replicates=float(f"{max(required, 2 * count):.1g}"))


def describe_causes(causes: Sequence[UndecidedCause]) -> str:
    """Describe what `causes` have in common, and what would decide all that can be decided."""
    clauses = []
    if consistent := [cause for cause in causes if cause.is_consistent]:
        count = "" if len(consistent) == len(causes) else f"{format_count(len(consistent), 'rate')} "
        clauses.append(f"{count}{_CONSISTENCY_TEXTS[True]}")
        if (tolerance := max(cause.required_tolerance for cause in consistent)) <= 1:
            clauses[0] += f", and would hold with tolerance = {tolerance:g}"
    if different_count := sum(cause.is_consistent is False for cause in causes):
        count = "" if different_count == len(causes) else f"{different_count:,} "
        clauses.append(f"{count}{_CONSISTENCY_TEXTS[False]}")
    if required := max(cause.required_replicates for cause in causes):
        clauses.append(f"about {required:,.0f} replicates would decide")
    clauses += [text for reason, text in _REASON_TEXTS.items() if any(cause.reason == reason for cause in causes)]
    return "; ".join(clauses)


def list_undecided_notes(rows: Iterable[Mapping[str, Any]], study: Mapping[str, Any]) -> list[str]:
    """Return a note on the undecided verdicts in `rows` that have each of CONSISTENCY_MARKS."""
    causes = [
        find_undecided_cause(row, rate_column, study)
        for row in rows
        for rate_column, verdict_column in VERDICT_COLUMNS.items()
        if row[verdict_column] == "undecided"
    ]
    notes = []
    for is_consistent, mark in CONSISTENCY_MARKS.items():
        if matching := [cause for cause in causes if cause.is_consistent is is_consistent]:
            label = f"Undecided {mark}".strip()
            notes.append(f"{label} ({format_count(len(matching), 'verdict')}): {describe_causes(matching)}.")
    return notes
