import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcstudy import InputError
from mcstudy.study.settings import read_source
from mcstudy.table_io import workbook
from mcstudy.table_io.reading import read_table

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "cp1252"]


def read_text(tmp_path, text, expected_names, encoding="utf-8"):
    (tmp_path / "table.txt").write_bytes(text.encode(encoding))
    return read_table(tmp_path / "table.txt", expected_names)


@given(
    label=st.lists(st.sampled_from(["Müller", "±", "µg", "€", "Año", "½"]), min_size=1, max_size=3).map("x".join),
    encoding=st.sampled_from(ENCODINGS),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_text_survives_every_encoding(tmp_path_factory, label, encoding, line_end):
    table = read_text(tmp_path_factory.getbasetemp(), f"Größe;g{line_end}1,5;{label}{line_end}", ["g"], encoding)
    assert (table.parse_categories("g").names, list(table.parse_numbers("Größe"))) == ([label], [1.5])


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_study_file_is_read_in_every_encoding(tmp_path, encoding):
    (tmp_path / "study.toml").write_bytes('design = "paired"\r\ndata.pre = "Größe"\r\n'.encode(encoding))
    assert read_source(tmp_path / "study.toml")[0]["data"] == {"pre": "Größe"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('design =\xa0"paired"', "no-break space"),
        ("seed = −1", "minus sign"),
        ("design = “paired”", "straight quotes"),
        ("```toml\nseed = 1\n```", "lines of ```"),
    ],
)
def test_toml_error_names_the_character(tmp_path, text, message):
    (tmp_path / "study.toml").write_text(text, "utf-8")
    with pytest.raises(InputError, match=message):
        read_source(tmp_path / "study.toml")


@pytest.mark.parametrize(
    "text",
    [
        "id pre post\n1 10.5 13\n2 12 14\n",
        "  id    pre  post\n   1   10.5    13\n   2     12    14  \n",
        "id pre post\n1 10,5 13\n2 12 14\n",
        'name pre post\n"Ann Lee" 10.5 13\nBo 12 14\n',
        "full name\tpre\tpost\nAnn Lee\t10.5\t13\nBo Li\t12\t14\n",
        "id, pre, post\n1, 10.5, 13\n2, 12, 14\n",
    ],
)
def test_spaces_separate_cells_only_where_nothing_else_does(tmp_path, text):
    table = read_text(tmp_path, text, ["pre", "post"])
    assert [*table.parse_numbers("pre"), *table.parse_numbers("post")] == [10.5, 12, 13, 14]


@pytest.mark.parametrize(
    "text",
    [
        "id,injured\n1,y\n2,n\n3,n\n",
        "name,injured\nAnn,y\nBo,n\nCy,n\n",
        "injured\nn\ny\nn\n",
        "Title\n\nid,time,score\n1,pre,10\n2,pre,NA\n1,post,13\n",
    ],
)
def test_data_row_is_not_the_header(tmp_path, text):
    assert len(read_text(tmp_path, text, ["y", "n", "pre", "post"])) == 3


def test_table_without_header_is_rejected(tmp_path):
    with pytest.raises(InputError, match="has no header"):
        read_text(tmp_path, "1,y\n2,n\n3,n\n4,y\n", ["y"])


@pytest.mark.parametrize("error", ["#NULL!", "#DIV/0!", "#N/A"])
def test_error_value_is_missing_in_text_and_in_a_workbook(tmp_path, error):
    excel_file = openpyxl.Workbook()
    for value in ("y", 1.5, error, 3):
        excel_file.active.append([value])
    excel_file.save(tmp_path / "book.xlsx")
    for table in (read_table(tmp_path / "book.xlsx", ["y"]), read_text(tmp_path, f"y\n1.5\n{error}\n3\n", ["y"])):
        np.testing.assert_array_equal(table.parse_numbers("y"), [1.5, np.nan, 3])


@pytest.mark.parametrize("suffix", ["dta", "parquet", None])
def test_float32_values_are_read_as_typed(tmp_path, suffix):
    values = [0.1, 41.3, -1234.56, np.nan, 1e-8]
    source = frame = pd.DataFrame({"y": np.array(values, np.float32)})
    if suffix:
        source = tmp_path / f"table.{suffix}"
        frame.to_stata(source) if suffix == "dta" else frame.to_parquet(source)
    np.testing.assert_array_equal(read_table(source).parse_numbers("y"), values)


@pytest.mark.parametrize(("suffix", "write"), [("dta", pyreadstat.write_dta), ("sav", pyreadstat.write_sav)])
def test_labelled_column_has_both_its_codes_and_its_labels(tmp_path, suffix, write):
    labels = {"y": {0: "None", 7: "Daily"}, "site": {1: "Other", 2: "Other"}}
    frame = pd.DataFrame({"y": [0.0, 3, 7], "site": [1.0, 2, 1]})
    write(frame, tmp_path / f"table.{suffix}", variable_value_labels=labels)
    table = read_table(tmp_path / f"table.{suffix}")
    assert list(table.parse_numbers("y")) == [0, 3, 7]
    assert table.parse_categories("y").names == ["None", "3", "Daily"]
    assert table.parse_categories("site").names == ["Other (1)", "Other (2)"]


def test_spss_user_missing_values_are_missing(tmp_path):
    pyreadstat.write_sav(pd.DataFrame({"y": [1.5, 999]}), tmp_path / "table.sav", missing_ranges={"y": [999]})
    np.testing.assert_array_equal(read_table(tmp_path / "table.sav").parse_numbers("y"), [1.5, np.nan])


@pytest.mark.parametrize("address", ["AZ1048576", "XFD1048576", "XFD3"])
def test_distant_cell_does_not_allocate_its_rectangle(tmp_path, monkeypatch, address):
    excel_file = openpyxl.Workbook()
    for cells in ([], [None, "y"], [None, 1.5], [None, 4]):
        excel_file.active.append(cells)
    excel_file.active[address] = "note"
    excel_file.save(tmp_path / "book.xlsx")
    monkeypatch.setattr(workbook, "CalamineWorkbook", None)  # it would allocate every cell
    table = read_table(tmp_path / "book.xlsx", ["y"])
    assert (list(table.parse_numbers("y")[:2]), list(table.row_numbers[:2])) == ([1.5, 4], [3, 4])


def test_by_values_with_ambiguous_separators_are_rejected(tmp_path):
    table = read_text(tmp_path, 'n,dose\n500,None\n"2,000",5\n', ["n"])
    assert table.factorize_column("dose")[0] == ["None", "5"]
    with pytest.raises(InputError, match="'2,000' may have a decimal mark"):
        table.factorize_column("n")
