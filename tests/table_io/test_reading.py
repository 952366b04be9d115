import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mcstudy import InputError
from mcstudy.table_io.reading import read_table
from mcstudy.table_io.writing import write_table

FRAME = pd.DataFrame({"group": ["a", "b", "a"], "y": [1.5, -2.25, 1200.0]})
SPELLINGS = {
    "plain": "group,y\na,1.5\nb,-2.25\na,1200\n",
    "semicolons and decimal commas": "group;y\na;1,5\nb;-2,25\na;1200\n",
    "thousands among decimal commas": "group;y\na;1,5\nb;−2,25\na;1.200,0\n",
    "thousands among points": 'group,y\na,1.5\nb,-2.25\na,"1,200"\n',
    "quoted decimal commas": 'group,y\na,"1,5"\nb,"-2,25"\na,1200\n',
    "tabs": "group\ty\na\t1,5\nb\t-2,25\na\t1,2E3\n",
    "byte-order mark and Windows line ends": "\ufeffgroup,y\r\na,1.5\r\nb,-2.25\r\na,1200",
    "write.csv": '"","group","y"\n"1","a",1.5\n"2","b",-2.25\n"3","a",1200\n',
    "write.table": '"group" "y"\n"1" "a" 1.5\n"2" "b" -2.25\n"3" "a" 1200\n',
    "write.table with commas": '"group","y"\n"1","a",1.5\n"2","b",-2.25\n"3","a",1200\n',
    "empty rows": "\ngroup,y\na,1.5\n\n  \nb,-2.25\n,\na,1200\n,,,\n\n",
    "a title": "My trial, of 2020, by me\ngroup: all\n\ngroup,y\na,1.5\nb,-2.25\na,1200\n",
    "case and padding": " GROUP , Y \n a , 1.5\nb, -2.25\na, +1200\n",
    "trailing separators": "group,y\na,1.5,\nb,-2.25,\na,1200,\n",
    "a Markdown code fence": "```csv\ngroup,y\na,1.5\nb,-2.25\na,1200\n```\n",
    "Excel's separator line": "sep=;\ngroup;y\na;1.5\nb;-2.25\na;1200\n",
}


def read_text(tmp_path, text, expected=("group", "y")):
    (tmp_path / "table.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_table(tmp_path / "table.csv", expected)


def assert_equals_frame(table):
    names, codes = table.parse_categories("group")
    assert [names[code] for code in codes] == list(FRAME.group)
    assert list(table.parse_numbers("y")) == list(FRAME.y)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_table(tmp_path, spelling):
    assert_equals_frame(read_text(tmp_path, SPELLINGS[spelling]))


@pytest.mark.parametrize("kind", ["csv", "tsv", "XLSX", "parquet", "dta"])
def test_every_format_gives_the_same_table(tmp_path, kind):
    path = tmp_path / f"table.{kind}"
    FRAME.astype({"group": "category"}).to_stata(path) if kind == "dta" else write_table(path, FRAME)
    assert_equals_frame(read_table(path, ["y"]))


def test_one_column_with_decimal_commas(tmp_path):
    assert list(read_text(tmp_path, "y\n1,5\n2,25\n3\n4,5\n").parse_numbers("y")) == [1.5, 2.25, 3, 4.5]


def test_yes_no_values_are_not_taken_for_the_header(tmp_path):
    assert len(read_text(tmp_path, ",y,smoker\n1,n,n\n2,y,n\n3,y,y\n", ["y", "n"])) == 3


def test_missing_values_keep_their_rows(tmp_path):
    table = read_text(tmp_path, "Title\n\ngroup,y\na,NA\n \nb,\n\nc,.\nd,4\n")
    np.testing.assert_array_equal(table.parse_numbers("y"), [np.nan, np.nan, np.nan, 4])
    assert list(table.row_numbers) == [4, 6, 8, 9]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\ngroup,Y\na,1\n\nb,12 kg\n", "row 6, column Y: '12 kg' is not a number"),
        ("group,y\na,1\nb,None\n", "row 3, column y: 'None' may be 0 or a missing value"),
        ("group\ty\na\t1,234\nb\t5\n", "row 2, column y: '1,234' may have a decimal mark or a thousands"),
        ("group;y;x\na;1.234;0,5\nb;5;1\n", "'1.234' may have a decimal mark or a thousands"),
        ("group;y\na;1,5\nb;2.5\nc;3,5\n", "row 3, column y: '2.5' has another decimal mark"),
        ("group,y\na,1,5\nb,2,5\n", "row 2: 'a,1,5' has 3 cells, but the header has 2. A decimal comma"),
        ('"group","y"\n"a",1,5\n"b",2,5\n', "has 3 cells, but the header has 2"),
        ("group,y,x\na,1,2\nb,2\nc,1,2\n", "row 3: 'b,2' has 2 cells"),
        ("group,y,y\na,1,2\n", "2 columns called 'y'"),
        ("group,yy\na,1\n", "Unknown column 'y'. Did you mean 'yy'"),
        ("group,y\n", "no rows of data"),
        ("", "is empty"),
        ("group,y\né,1\n".encode("utf-16-le"), "not a text table"),
    ],
)
def test_ambiguous_input_is_rejected_with_its_cause(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_text(tmp_path, text).parse_numbers("y")


@pytest.mark.parametrize("kind", ["xlsx", "parquet", "dta"])
def test_corrupt_file_raises_input_error(tmp_path, kind):
    (tmp_path / f"table.{kind}").write_text("group,y\na,1\n")
    with pytest.raises(InputError, match="Cannot read"):
        read_table(tmp_path / f"table.{kind}")


def test_near_duplicate_labels_merge_only_with_ignore_case(tmp_path):
    table = read_text(tmp_path, "group,y\nControl,1\ncontrol,2\nNone,3\n")
    assert table.parse_categories("group", ignore_case=True).names == ["Control", "None"]
    with pytest.raises(InputError, match="row 3, column group: 'control' is nearly 'Control'"):
        table.parse_categories("group")


def test_a_workbook_is_searched_for_the_table(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the trial"])
    for name in ("May", "June"):
        sheet = workbook.create_sheet(name)
        for row in (["Title"], [], [None, "Group", "Y"], [None, "a", 1.5], [], [None, "b", "12 kg"]):
            sheet.append(row)
    workbook.save(tmp_path / "workbook.xlsx")
    with pytest.raises(InputError, match="sheets May, June"):
        read_table(tmp_path / "workbook.xlsx", ["y"])
    with pytest.raises(InputError, match="row 6, column Y: '12 kg'"):
        read_table(tmp_path / "workbook.xlsx", ["y"], "june").parse_numbers("y")


def test_a_formula_is_written_as_text(tmp_path):
    frame = pd.DataFrame({"=name": ["=1+1", "-t(5)", "-1"]})
    write_table(tmp_path / "a.xlsx", frame)
    cells = openpyxl.load_workbook(tmp_path / "a.xlsx").active["A"]
    assert [(cell.value, cell.data_type) for cell in cells[:2]] == [("=name", "s"), ("=1+1", "s")]
    write_table(tmp_path / "a.csv", frame)
    assert (tmp_path / "a.csv").read_text().split() == ["'=name", "'=1+1", "'-t(5)", "-1"]
    assert read_table(tmp_path / "a.csv").parse_categories("'=name").names == list(frame["=name"])


@given(values=st.lists(st.floats(allow_nan=False), min_size=1, max_size=8), commas=st.booleans())
def test_numbers_round_trip_exactly(tmp_path_factory, values, commas):
    text = "y;x\n" + "".join(f"{value!r};0.5\n" for value in values)
    table = read_text(tmp_path_factory.getbasetemp(), text.replace(".", ",") if commas else text)
    assert list(table.parse_numbers("y")) == values
