"""Describe the tests and decisions in the rows of `analyse`."""

import math
from collections.abc import Iterator

from mcstudy.formatting import NULL_RELATIONS, format_level
from mcstudy.reporting.text.hypotheses import describe_sidedness
from mcstudy.reporting.text.verdicts import Row


def describe_p_values(rows: list[Row]) -> Iterator[str]:
    """Yield a sentence with the sidedness of the p values in `rows` and their null hypothesis, if there are any."""
    tests = [row for row in rows if isinstance(row["alternative"], str) and not math.isnan(row["p_value"])]
    if not tests:
        return
    alternative = tests[0]["alternative"]
    limits = "" if alternative == "two-sided" else " The limits are two-sided."
    hypothesis = f"estimand {NULL_RELATIONS[alternative]} tested"
    yield f"Each p is {describe_sidedness(alternative)}, for the null hypothesis {hypothesis}.{limits}"


def _describe_scaling(row: Row) -> str:
    """Return a sentence, after a space, on the limits of a reference-scaled rule; "" for any other `row`."""
    if math.isnan(row.get("reference_cv", math.nan)):
        return ""
    limits = "scaled" if row["scaled"] else "not scaled"
    return f" The reference's within-subject CV is {row['reference_cv']:.2f}%, so the limits are {limits}."


def _describe_equivalence(row: Row, interval: str) -> str:
    verdict, relation = ("equivalent", "lies") if row["equivalent"] else ("equivalence not shown", "does not lie")
    if math.isnan(row.get("lower_margin", math.nan)):
        return f"{verdict} by the method's own rule, with {interval}.{_describe_scaling(row)}"
    suffix = "%" if row.get("margin_units") == "%" else ""
    margins = f"{row['lower_margin']:g}{suffix} and {row['upper_margin']:g}{suffix}"
    return (
        f"{verdict}: {interval} {relation} between {margins} (two one-sided tests at alpha {(1 - row['level']) / 2:g})."
    )


def iterate_decisions(row: Row) -> Iterator[str]:
    """Yield any decision without a p value, equivalence verdict, width check and magnitude inference of `row`."""
    interval = f"its {format_level(row['level'])} interval"
    if row.get("look", 0) > 0:
        yield f"stops at look {row['look']:.0f}, with a sample size of {row['sample_size']:,.0f}."
    if row.get("significant") in (True, False) and math.isnan(row["p_value"]):
        verb = "rejects" if row["significant"] else "does not reject"
        yield f"{verb} the null hypothesis ({describe_sidedness(row['alternative'])}), with no p value."
    if row.get("equivalent") in (True, False):
        yield _describe_equivalence(row, interval)
    if row.get("within_target_width") in (True, False):
        relation = "no wider" if row["within_target_width"] else "wider"
        yield f"{interval} is {relation} than the target width of {row['target_width']:g}."
    if isinstance(row.get("non_clinical"), str):
        percentages = " / ".join(f"{100 * row[column]:.1f}" for column in ("beneficial", "trivial", "harmful"))
        threshold = row["smallest_effect"]
        if threshold.endswith("sd"):
            threshold += f", where the SD is {row['baseline_sd']:.4g} on this scale"
        yield (
            f"{row['non_clinical']}; clinically {row['clinical']}.\n"
            f"  Beneficial / trivial / harmful: {percentages} %. The smallest effect is {threshold}."
        )
