"""Summarise a study in sentences: which methods hold, in which cells the others fail, and by how much."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mcstudy.formatting import format_key_value, format_list
from mcstudy.reporting.result_frame import (
    ANALYSIS_KEYS,
    ResultFrame,
    ResultsProtocol,
    describe_row,
    read_result_frame,
)
from mcstudy.reporting.text.cell_sets import describe_shared_conditions, format_cell_count, format_cell_location
from mcstudy.reporting.text.error_rates import (
    FAILING_VERDICTS,
    VERDICTS_BY_SEVERITY,
    ErrorRateCheck,
    format_rate_range,
    iterate_error_rate_checks,
)
from mcstudy.reporting.text.undecided import describe_causes
from mcstudy.reporting.text.verdicts import MAX_DISPLAYED_RELATIVE_BIAS

_MIN_STANDARDIZED_BIAS = 0.1  # bias / empirical SE
_DEFAULT_ANALYSIS = {"scale": "raw", "against": "own"}
_TRIAL_EXTRAS = {"events": "number of events", "duration": "duration"}
_EXTRA_KEYS = ["estimand", "method", "scale"]


class Finding(NamedTuple):
    """The performance of one method for one estimand, in one analysis."""

    estimand: str
    method: str
    analysis: str  # such as "log scale, stated truth"; empty if the study has only raw, own rows
    scope: str  # the parameter values that its cells share, if it applies to only some of the study's cells
    verdict: str | None  # the most severe of its verdicts
    gist: str  # a predicate to follow `name`: in how many cells it has that verdict, in which, and with what rates
    sentences: list[str]  # one entry for each of coverage, size, power, bias and failures

    @property
    def name(self) -> str:
        """The method's label, with the analysis if there is one."""
        return f"{self.method} ({self.analysis})" if self.analysis else self.method

    def __str__(self) -> str:
        scope_clause = f" with {self.scope}" if self.scope else ""
        return f"{self.name} for {self.estimand}{scope_clause}: {' '.join(self.sentences)}"


def detect_bias(rows: ResultFrame) -> pd.Series:
    """Return a mask of the rows whose bias exceeds 4 MCSE and a tenth of the empirical SE, and is reliable."""
    absolute_bias = rows["bias"].abs()
    is_significant = absolute_bias > 4 * rows["bias_mcse"]
    is_substantial = absolute_bias > _MIN_STANDARDIZED_BIAS * rows["empirical_se"]
    return is_significant & is_substantial & ~rows.match_flag("heavy_tails")


def choose_bias_measure(rows: ResultFrame) -> str:
    """Return "relative_bias" if every row has one that is small and has the sign of its bias, otherwise "bias"."""
    is_displayable = (rows["relative_bias"].abs() < MAX_DISPLAYED_RELATIVE_BIAS) & (rows["truth"] > 0)
    return "relative_bias" if is_displayable.all() else "bias"


def _describe_power(rows: ResultFrame) -> Iterator[str]:
    tests = rows.drop_missing("rejection")
    alpha = rows.study["alpha"]
    if (is_inside_null := tests.match_flag("null_true") & tests["size_verdict"].isna()).any():
        rates = format_rate_range(tests["rejection"][is_inside_null], alpha)
        yield f"Its Type I error rate is {rates} where the true value is inside the one-sided null hypothesis."
    if (is_null_false := tests.match_flag("null_true", False)).any():
        yield f"Its power is {format_rate_range(tests['rejection'][is_null_false], alpha)}."
    if (is_null_unknown := tests["null_true"].isna()).any():
        rates = format_rate_range(tests["rejection"][is_null_unknown], alpha)
        yield f"It rejects in {rates} of samples where the null's truth is unknown."


def _describe_extras(extras: pd.DataFrame | None) -> Iterator[str]:
    """Yield sentences on the equivalence decisions, events and duration in one method's `extras`."""
    if extras is None:
        return
    values_by_name = dict(iter(extras.groupby("extra")["value"]))
    if (rates := values_by_name.get("equivalence")) is not None:
        yield f"It concludes equivalence in {format_rate_range(rates, 0.05)} of samples."
    for name, noun in _TRIAL_EXTRAS.items():
        if (means := values_by_name.get(name)) is not None:
            limits = dict.fromkeys(f"{float(f'{mean:.4g}'):,g}" for mean in (means.min(), means.max()))
            yield f"The mean {noun} is {' to '.join(limits)}."


def _group_extras(results: ResultsProtocol) -> dict[Any, pd.DataFrame]:
    """Return the extras that findings describe, by their values of `_EXTRA_KEYS`."""
    if not len(table := results.arrow("extras")):
        return {}
    extras = table.select([*_EXTRA_KEYS, "extra", "value"]).to_pandas().dropna()
    return dict(iter(extras[extras["extra"].isin(["equivalence", *_TRIAL_EXTRAS])].groupby(_EXTRA_KEYS)))


def _describe_bias(rows: ResultFrame) -> Iterator[str]:
    if len(biased_rows := rows.filter_rows(detect_bias(rows))):
        column = choose_bias_measure(biased_rows)
        worst_row = biased_rows[column].abs().idxmax()
        worst_bias = biased_rows[column][worst_row]
        bias_text = (f"{100 * worst_bias:+.1f}%" if column == "relative_bias" else f"{worst_bias:+.3g}").replace(
            "-", "−"
        )
        if (mcse := biased_rows[f"{column}_mcse"][worst_row]) > 0:
            bias_text += f" (MCSE {100 * mcse:.2g})" if column == "relative_bias" else f" (MCSE {mcse:.2g})"
        qualifier = "as much as " if len(biased_rows) > 1 else ""
        cells = format_cell_count(len(biased_rows), len(rows))
        yield f"It is biased{cells}, by {qualifier}{bias_text}{format_cell_location(rows, worst_row)}."
    if (has_heavy_tails := rows.match_flag("heavy_tails") & rows["bias"].notna()).any():
        cells = format_cell_count(has_heavy_tails.sum(), len(rows))
        yield f"A few replicates dominate its estimates{cells}, so its bias is unreliable."


def _describe_failures(rows: ResultFrame) -> Iterator[str]:
    if (has_failures := rows["failure_rate"] > 0).any():
        worst_row = rows["failure_rate"].idxmax()
        qualifier = "up to " if has_failures.sum() > 1 else ""
        percentage = np.format_float_positional(100 * rows["failure_rate"][worst_row], 3, fractional=False, trim="-")
        yield f"It returns no result in {qualifier}{percentage}% of samples{format_cell_location(rows, worst_row)}."


def _find_cell_verdicts(checks: list[ErrorRateCheck]) -> pd.Series:
    """Return the most severe verdict of each cell, indexed by cell number."""
    ranks = pd.concat([check.verdicts.map(VERDICTS_BY_SEVERITY.index).set_axis(check.rows["cell"]) for check in checks])
    return ranks.groupby(level=0).min().map(VERDICTS_BY_SEVERITY.__getitem__)


def _describe_other_verdicts(cell_verdicts: pd.Series, excluded_verdict: str) -> str:
    """Return a sentence such as " It is undecided in 2 and holds in 4.", or an empty string."""
    clauses = [
        f"{'holds' if verdict == 'holds' else f'is {verdict}'} in {cell_count:,}"
        for verdict in VERDICTS_BY_SEVERITY
        if verdict != excluded_verdict and (cell_count := (cell_verdicts == verdict).sum())
    ]
    return f" It {format_list(clauses)}." if clauses else ""


def _summarise_verdict(rows: ResultFrame, checks: list[ErrorRateCheck], verdict: str) -> str:
    """Write `Finding.gist` for the most severe `verdict` among `checks`."""
    cell_verdicts = _find_cell_verdicts(checks)
    cells = rows.with_frame(rows.frame[rows["cell"].isin(cell_verdicts.index)].drop_duplicates("cell"))
    cell_count = (cell_verdicts == verdict).sum()
    matching_checks = [check for check in checks if check.has_verdict(verdict)]
    first_check_by_rate: dict[str, ErrorRateCheck] = {}
    for check in matching_checks:
        first_check_by_rate.setdefault(check.rate_column, check)
    rate_clauses = [check.describe_rates(verdict) for check in first_check_by_rate.values()]
    conditions = ""
    if verdict in FAILING_VERDICTS:
        conditions = describe_shared_conditions(cells, cells["cell"].map(cell_verdicts) == verdict)
        is_rare = cell_count <= len(cells) / 100
        if is_rare and all(check.is_explained_by_multiplicity(verdict) for check in matching_checks):
            conditions = ", which Monte Carlo error alone could explain"
        elif not conditions and cell_count < len(cells):
            rate_clauses[0] += f" ({format_cell_location(rows, matching_checks[0].find_worst_row(verdict)).strip()})"
    rates = " and ".join(filter(None, rate_clauses))
    if rates and verdict == "undecided":
        rates += f" ({describe_causes([*check.list_undecided_causes() for check in matching_checks])})"
    summary = f"is {verdict}{format_cell_count(cell_count, len(cells))}{conditions}: "
    summary += f"{rates or 'it never returns a result'}.{_describe_other_verdicts(cell_verdicts, verdict)}"
    if rates and (max_failure_rate := rows["failure_rate"].max()) >= 0.01:
        summary += f" It returns no result in up to {100 * max_failure_rate:.0f}% of samples."
    return summary


def _build_finding(
    rows: ResultFrame, analysis_keys: list[str], varied_parameters: list[str], extras: dict[Any, pd.DataFrame]
) -> Finding:
    """Build the finding for the summary `rows` of one estimand, method and analysis."""
    rows = dataclasses.replace(rows, parameters=rows.find_varying(rows.parameters))
    checks = list(iterate_error_rate_checks(rows))
    verdicts = (verdict for verdict in VERDICTS_BY_SEVERITY if any(check.has_verdict(verdict) for check in checks))
    worst_verdict = next(verdicts, None)
    cell_rows = rows.drop_key("level")
    sentences = [check.describe_verdicts() for check in checks]
    sentences += [*_describe_power(cell_rows), *_describe_bias(cell_rows), *_describe_failures(cell_rows)]
    if not sentences:
        has_bias = rows["bias"].notna().any()
        sentences = ["It has no interval or test, and no substantial bias." if has_bias else "It has no true value."]
    first_row = rows.first_row
    sentences += _describe_extras(extras.get(tuple(first_row[key] for key in _EXTRA_KEYS)))
    return Finding(
        estimand=format_key_value(first_row["estimand"]),
        method=format_key_value(first_row["method"]),
        analysis=describe_row(first_row, analysis_keys),
        scope=describe_row(first_row, [name for name in varied_parameters if name not in rows.parameters]),
        verdict=worst_verdict,
        gist=_summarise_verdict(rows, checks, worst_verdict) if worst_verdict else "",
        sentences=sentences,
    )


def findings(results: ResultsProtocol) -> list[Finding]:
    """Return a finding for each estimand, method and analysis in `results`. Cells with no replicates are excluded."""
    summary = read_result_frame(results, "summary")
    varied_parameters = summary.find_varying(summary.parameters)
    rows = summary.filter_rows(summary["replicates"] > 0).select_displayed()
    analysis_keys = [key for key in ANALYSIS_KEYS if (rows[key] != _DEFAULT_ANALYSIS[key]).any()]
    groups = rows.split_by(["estimand", "method", *ANALYSIS_KEYS])
    extras = _group_extras(results)
    return [_build_finding(group, analysis_keys, varied_parameters, extras) for group in groups]


def headlines(study_findings: list[Finding]) -> dict[str, list[str]]:
    """Return sentences for each estimand that has verdicts: the methods that hold, then the others by severity."""
    sentences_by_estimand = {}
    for estimand in dict.fromkeys(finding.estimand for finding in study_findings):
        estimand_findings = [finding for finding in study_findings if finding.estimand == estimand]
        sentences = []
        if valid_methods := [finding.name for finding in estimand_findings if finding.verdict == "holds"]:
            sentences.append(
                f"{format_list(valid_methods)} {'hold' if len(valid_methods) > 1 else 'holds'} throughout."
            )
        for verdict in (*FAILING_VERDICTS, "undecided"):
            sentences += [
                f"{finding.name} {finding.gist}" for finding in estimand_findings if finding.verdict == verdict
            ]
        if sentences:
            sentences_by_estimand[estimand] = sentences
    return sentences_by_estimand
