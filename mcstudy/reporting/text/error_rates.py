"""Describe how one method's coverage and test size compare with their nominal values across cells."""

import dataclasses
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from mcstudy.formatting import format_level, format_rate
from mcstudy.reporting.result_frame import ResultFrame
from mcstudy.reporting.text.cell_sets import describe_shared_conditions, format_cell_count, format_cell_location
from mcstudy.reporting.text.undecided import VERDICT_COLUMNS, UndecidedCause, describe_causes, find_undecided_cause
from mcstudy.scoring.measures import select_verdict_misses

VERDICTS_BY_SEVERITY = ("liberal", "conservative", "undecided", "holds")
FAILING_VERDICTS = VERDICTS_BY_SEVERITY[:2]


class _Wording(NamedTuple):
    """The words that agree with the subject "limits" or "test"."""

    pronoun: str
    verb: str
    rate_template: str
    verdict_verbs: dict[str, str]


_WORDINGS = {
    "coverage": _Wording(
        pronoun="They",
        verb="cover",
        rate_template="cover {}",
        verdict_verbs={"holds": "hold", "undecided": "are undecided"},
    ),
    "rejection": _Wording(
        pronoun="It",
        verb="rejects",
        rate_template="rejects {} of true nulls",
        verdict_verbs={"holds": "holds", "undecided": "is undecided"},
    ),
}


def format_rate_range(rates: pd.Series, nominal_rate: float) -> str:
    """Format the range of `rates` as "4.8% to 5.3%", or as one percentage if both bounds round to it."""
    return " to ".join(dict.fromkeys(format_rate(rate, nominal_rate) for rate in (rates.min(), rates.max())))


@dataclasses.dataclass(frozen=True)
class ErrorRateCheck:
    """One method's coverage at one level, or its test size, with one row for each cell."""

    rows: ResultFrame
    rate_column: str  # "coverage" or "rejection"
    observed_rates: pd.Series
    nominal_error_rate: float
    subject: str  # such as "90% limits" or "5% test"

    @property
    def verdicts(self) -> pd.Series:
        """The verdict of each row."""
        return self.rows[VERDICT_COLUMNS[self.rate_column]]

    def has_verdict(self, verdict: str) -> bool:
        """Return whether any row has `verdict`."""
        return bool((self.verdicts == verdict).any())

    def _is_below_nominal(self, failing_verdict: str) -> bool:
        return (failing_verdict == "liberal") == (self.rate_column == "coverage")

    def find_worst_row(self, failing_verdict: str) -> Hashable:
        """Return the index label of the row with `failing_verdict` whose rate is furthest from nominal."""
        rates = self.observed_rates[self.verdicts == failing_verdict]
        return rates.idxmin() if self._is_below_nominal(failing_verdict) else rates.idxmax()

    def is_explained_by_multiplicity(self, failing_verdict: str) -> bool:
        """Return whether every row with `failing_verdict` is consistent with a true rate at the edge of the band.

        This is a binomial test at the 1% level, with a Bonferroni correction for the number of rows.
        """
        if self.rows.study["exact"]:
            return False
        tolerance = self.rows.study["tolerance"]
        rows = self.rows.filter_rows(self.verdicts == failing_verdict)
        valid_counts = (rows["replicates"] - rows["failed"]).to_numpy()
        rates = self.observed_rates[rows.frame.index].to_numpy()
        error_counts = np.rint(valid_counts * (1 - rates if self.rate_column == "coverage" else rates))
        if failing_verdict == "liberal":
            p_values = special.bdtrc(error_counts - 1, valid_counts, min(self.nominal_error_rate * (1 + tolerance), 1))
        else:
            p_values = special.bdtr(error_counts, valid_counts, self.nominal_error_rate * (1 - tolerance))
        return p_values.min() * len(self.rows) > 0.01

    def describe_rates(self, verdict: str) -> str:
        """Describe the rates of the rows with `verdict`: the worst if the verdict is failing, otherwise their range."""
        rates = self.observed_rates[self.verdicts == verdict].dropna()
        if not len(rates):
            return ""
        if verdict in FAILING_VERDICTS and len(rates) > 1:
            qualifier = "as little as" if self._is_below_nominal(verdict) else "up to"
            rate_text = f"{qualifier} {format_rate(rates[self.find_worst_row(verdict)], self.nominal_error_rate)}"
        else:
            rate_text = format_rate_range(rates, self.nominal_error_rate)
        return f"its {self.subject} {_WORDINGS[self.rate_column].rate_template.format(rate_text)}"

    def list_undecided_causes(self) -> list[UndecidedCause]:
        """Return the cause of each undecided verdict."""
        rows = self.rows.filter_rows(self.verdicts == "undecided").to_records()
        return [find_undecided_cause(row, self.rate_column, self.rows.study) for row in rows]

    def _describe_failing_cells(self, failing_verdict: str) -> str:
        """Return a predicate such as "cover too seldom in 2 of 6 cells (those with n ≤ 15): down to 81.5% at n = 5"."""
        mask = self.verdicts == failing_verdict
        is_below_nominal = self._is_below_nominal(failing_verdict)
        worst_row = self.find_worst_row(failing_verdict)
        worst_rate = format_rate(self.observed_rates[worst_row], self.nominal_error_rate)
        worst_rate += format_cell_location(self.rows, worst_row)
        if mask.sum() > 1:
            worst_rate = f"{'down to' if is_below_nominal else 'up to'} {worst_rate}"
        cells = format_cell_count(mask.sum(), len(self.rows)) + describe_shared_conditions(self.rows, mask)
        return (
            f"{_WORDINGS[self.rate_column].verb} too {'seldom' if is_below_nominal else 'often'}{cells}: {worst_rate}"
        )

    def describe_verdicts(self) -> str:
        """Write one sentence for each failing verdict that occurs, and one for the remaining cells."""
        wording = _WORDINGS[self.rate_column]
        predicates = [
            self._describe_failing_cells(verdict) for verdict in FAILING_VERDICTS if self.has_verdict(verdict)
        ]
        clauses: list[str] = []
        for verdict, verb in wording.verdict_verbs.items():
            mask = self.verdicts == verdict
            if not mask.any():
                continue
            cells = f" in {mask.sum():,}" if predicates or clauses else format_cell_count(mask.sum(), len(self.rows))
            rates = self.observed_rates[mask]
            details = [format_rate_range(rates, self.nominal_error_rate)] if rates.notna().any() else []
            if verdict == "undecided":
                details.append(describe_causes(self.list_undecided_causes()))
            clauses.append(f"{verb}{cells} ({'; '.join(details)})")
        if clauses:
            predicates.append(" and ".join(clauses))
        return " ".join(
            f"{wording.pronoun if index else f'Its {self.subject}'} {predicate}."
            for index, predicate in enumerate(predicates)
        )


def iterate_error_rate_checks(rows: ResultFrame) -> Iterator[ErrorRateCheck]:
    """Yield a coverage check for each level in one method's summary `rows`, then a size check if one applies."""
    alternative = rows.study["alternative"]
    limits = {"greater": "lower limits", "less": "upper limits"}.get(alternative, "limits")
    for level_rows in rows.drop_missing("coverage_verdict").split_by(["level"]):
        miss_rates, nominal_miss_rate = select_verdict_misses(
            level_rows["miss_low"], level_rows["miss_high"], level_rows.first_row["level"], alternative
        )
        yield ErrorRateCheck(
            rows=level_rows,
            rate_column="coverage",
            observed_rates=1 - miss_rates,
            nominal_error_rate=nominal_miss_rate,
            subject=f"{format_level(1 - nominal_miss_rate)} {limits}",
        )
    if len(tests := rows.drop_missing("size_verdict").drop_key("level")):
        yield ErrorRateCheck(
            rows=tests,
            rate_column="rejection",
            observed_rates=tests["rejection"],
            nominal_error_rate=rows.study["alpha"],
            subject=f"{format_level(rows.study['alpha'])} test",
        )
