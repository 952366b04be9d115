import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import get_row, run

import mcstudy
from mcstudy.table_io.reading import read_table
from mcstudy.table_io.summary_rows import drop_summary_rows

FOOTERS = [["mean"], ["sum"], ["mean", "std"], ["count", "min", "max", "mean", "std"], ["std", "median", "mean", "sem"]]


def draw_subjects(seed, count, decimals=1):
    values = np.random.default_rng(seed).normal(50, 9, (count, 2)).round(decimals)
    return pd.DataFrame(values, columns=["pre", "post"]).assign(name=[f"人{index}" for index in range(count)])


def build_footer(subjects, statistics, decimals=2):
    footer = subjects[["pre", "post"]].agg(statistics).round(decimals)
    return footer.assign(name=[f"統計{subjects.index[0]}{index}" for index in range(len(footer))])


@given(
    seed=st.integers(0, 1000),
    count=st.integers(6, 40),
    statistics=st.sampled_from(FOOTERS),
    decimals=st.integers(2, 15),
)
def test_footer_is_found_from_its_numbers(seed, count, statistics, decimals):
    subjects = draw_subjects(seed, count)
    table = read_table(pd.concat([subjects, build_footer(subjects, statistics, decimals)]))
    try:
        assert list(drop_summary_rows(table)) == list(range(count + 1, count + len(statistics) + 1))
    except mcstudy.InputError as error:
        assert statistics == ["mean"] and f"row {count + 1} may be data, or a summary" in str(error)


@pytest.mark.parametrize("is_footer", [False, True])
def test_summaries_of_each_group_are_found(is_footer):
    subjects = draw_subjects(1, 40).assign(group=["a", "b"] * 20)
    groups = [group for _, group in subjects.groupby("group")]
    footers = [build_footer(group, ["mean", "std"]) for group in groups]
    parts = [subjects, *footers] if is_footer else [groups[0], footers[0], groups[1], footers[1]]
    assert list(drop_summary_rows(read_table(pd.concat(parts)))) == (
        [41, 42, 43, 44] if is_footer else [21, 22, 43, 44]
    )


def test_total_of_two_rows_of_counts_is_not_added_to_them():
    table = {"group": ["A", "B", "Gesamt"], "events": [13, 25, 38], "n": [110, 121, 231]}
    with pytest.raises(mcstudy.InputError, match="row 3 may be data, or a summary: the numbers equal the total"):
        mcstudy.analyse({"design": "proportion"}, table)


@pytest.mark.parametrize("values", [[1, 2, 3, 2], [100, 200, 300, 200], [1, 2, 3, 6], [0, 1, 0, 1, 0], [5, 5, 5, 5]])
def test_subject_who_equals_a_statistic_of_coarse_data_is_kept(values):
    assert not len(drop_summary_rows(read_table({"name": list("ABCDE")[: len(values)], "y": values})))


def test_ambiguous_row_is_settled_by_summary_rows():
    table = {"name": list("ABCDM"), "y": [31.2, 48.5, 45.2, 43.5, 42.1]}
    study = {"design": "one_sample", "methods": ["t"]}
    with pytest.raises(mcstudy.InputError, match=r"row 5 may be data, or a summary.*data\.summary_rows"):
        mcstudy.analyse(study, table)
    for summary_rows, df in (([], 4), ([5], 3)):
        assert get_row(mcstudy.analyse(study | {"data": {"summary_rows": summary_rows}}, table)).df == df


def test_footer_is_left_out_of_pilot_data_and_of_replicates(tmp_path):
    subjects = draw_subjects(2, 30)
    pd.concat([subjects, build_footer(subjects, ["mean", "std"])]).to_excel(
        tmp_path / "a.xlsx", sheet_name="May", index=False
    )
    results = run("one_sample", ["t"], {"distribution": f"{tmp_path}/a.xlsx:May!pre"}, replicates=10)
    assert get_row(results).truth == pytest.approx(subjects.pre.mean())
    assert get_row(mcstudy.summarise(tmp_path / "a.xlsx", "pre", "post", 50)).replicates == 30


@given(seed=st.integers(0, 1000), count=st.sampled_from([8, 20, 60]), has_names=st.booleans())
def test_ratings_are_not_taken_for_summaries(seed, count, has_names):
    rng = np.random.default_rng(seed)
    ratings = (3 + rng.normal(size=(count, 1)) + rng.normal(0, 0.3, (count, 3))).round().clip(1, 5)
    labels = [f"s{index if has_names else index // 4}" for index in range(count)]
    assert not len(drop_summary_rows(read_table(pd.DataFrame(ratings).assign(label=labels))))
