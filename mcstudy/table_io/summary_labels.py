"""Detect summary rows by labels such as "Mean" and "SD", for those whose numbers are text or are out of date."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MAX_FOOTER_ROWS = 12
_UNAMBIGUOUS = r"means?|averages?|avg|medians?|totals?|st[d. ]*dev|standard (deviation|error)"
_AMBIGUOUS = r"sd|se|sem|cv|n|min|max|minimum|maximum|sum|count|range|variance|iqr"  # some are also personal names
_ONLY_STATISTICS = rf"^\W*(({_UNAMBIGUOUS}|{_AMBIGUOUS})\b\W*)+$"
_STATISTIC_IN_PHRASE = rf"^(\S+ ){{0,2}}({_UNAMBIGUOUS}|{_AMBIGUOUS})\b\S*( \S+){{0,2}}$"

type Mask = NDArray[np.bool_]


def _match_labels(labels: pa.Array, pattern: str) -> Mask:
    return pc.match_substring_regex(labels, pattern, ignore_case=True).to_numpy(zero_copy_only=False)


def _select_statistics(indices: NDArray[np.intp], labels: pa.Array, is_unambiguous: Mask) -> NDArray[np.intp]:
    """Return those of the consecutive row `indices` whose labels name statistics and not subjects.

    "Max" may be a subject unless "Min" is adjacent, and "SD" is a statistic only after an unambiguous one.
    """
    selected_labels = labels.take(indices)
    is_min = _match_labels(selected_labels, r"^min\b")
    is_max = _match_labels(selected_labels, r"^max\b")
    starts_pair = (is_min[:-1] & is_max[1:]) | (is_max[:-1] & is_min[1:])
    is_in_pair = np.r_[starts_pair, False] | np.r_[False, starts_pair]
    is_statistic = np.logical_or.accumulate(is_unambiguous[indices])
    is_statistic |= _match_labels(selected_labels, r"^(n|count|minimum|maximum)\b")
    return indices[np.where(is_min | is_max, is_in_pair, is_statistic)]


def _find_candidates(labels: pa.Array, is_leading_column: bool) -> Mask:
    is_statistic = _match_labels(labels, _ONLY_STATISTICS)
    contains_statistic = is_statistic | _match_labels(labels, _STATISTIC_IN_PHRASE)
    other_labels = labels.filter(~contains_statistic & _match_labels(labels, "."))
    has_subject_names = pc.count_distinct(other_labels).as_py() > max(2, 0.75 * len(other_labels))
    has_subject_numbers = (
        is_leading_column and (~contains_statistic).sum() > 2 and _match_labels(other_labels, r"^\d+$").all()
    )
    if has_subject_names or has_subject_numbers:
        # Outside the leading columns, a phrase such as "total rest" is more likely a note.
        return contains_statistic if is_leading_column else is_statistic
    # "total" may be a category, so it must occur once, and in the footer.
    codes = labels.dictionary_encode().indices.to_numpy()
    is_in_footer = np.arange(len(labels)) >= max(len(labels) - MAX_FOOTER_ROWS, 2)
    return is_statistic & (np.bincount(codes)[codes] == 1) & is_in_footer


def find_labelled_summaries(labels: pa.Array, is_leading_column: bool) -> Mask:
    """Return a mask of the summary rows, from the text column `labels`.

    Consecutive labels that name statistics are a summary if at least one of them is unambiguous.
    """
    is_summary = np.zeros(len(labels), bool)
    is_unambiguous = _match_labels(labels, rf"\b({_UNAMBIGUOUS})\b|^sum\W*$")
    if not is_unambiguous.any():
        return is_summary
    candidates = np.flatnonzero(_find_candidates(labels, is_leading_column))
    for indices in np.split(candidates, 1 + np.flatnonzero(np.diff(candidates) > 1)):
        if is_unambiguous[indices].any():
            is_summary[_select_statistics(indices, labels, is_unambiguous)] = True
    return is_summary
