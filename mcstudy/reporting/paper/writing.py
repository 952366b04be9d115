"""Write a paper's table in the format that a file's suffix names, without replacing the user's own files."""

import contextvars
import zipfile
from pathlib import Path

import pandas as pd
lazy import docx
lazy import openpyxl
lazy from docx.opc.exceptions import OpcError

from mcstudy.errors import InputError
from mcstudy.formatting import format_list
from mcstudy.output_guard import check_not_input
from mcstudy.reporting.paper.content import SIGNATURE
from mcstudy.reporting.paper.table import PaperTable
from mcstudy.table_io.writing import write_table
lazy from mcstudy.reporting.paper.latex import FIRST_LINE, render_latex
lazy from mcstudy.reporting.paper.markdown import CAPTION_PREFIX, render_markdown
lazy from mcstudy.reporting.paper.word import AUTHOR, render_word

_SUFFIXES = (".tex", ".md", ".docx", ".xlsx", ".csv")
_SHEET_NAMES = ["data", "numbers", "notes"]


def _is_paper_table(path: Path) -> bool:
    """Return whether the file `path` is a table that `write_paper_table` wrote."""
    suffix = path.suffix.lower()
    with path.open("rb") as file:
        if suffix == ".docx":
            return docx.Document(file).core_properties.last_modified_by == AUTHOR
        if suffix == ".xlsx":
            return openpyxl.load_workbook(file, read_only=True).sheetnames == _SHEET_NAMES
        lines = file.read().decode("utf-8-sig").splitlines() or [""]
    if suffix == ".csv":
        return lines[0].startswith("measure,")
    if suffix == ".tex":
        return lines[0] == FIRST_LINE
    return lines[0].startswith(CAPTION_PREFIX) and SIGNATURE in lines[-1]


def validate_table_path(path: Path) -> None:
    """Raise InputError if `path` has an unknown suffix, is an input, or is any other file but an earlier table."""
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path} should end in {format_list(_SUFFIXES, conjunction='or')}.")
    if path.is_dir():
        raise InputError(f"{path} is a directory; give the name of a file.")
    check_not_input(path)
    try:
        # In an empty context, so that the output guard does not record this read as an input.
        is_replaceable = (
            not path.is_file() or not path.stat().st_size or contextvars.Context().run(_is_paper_table, path)
        )
    except OSError, ValueError, KeyError, zipfile.BadZipFile, OpcError:
        is_replaceable = False
    if not is_replaceable:
        raise InputError(f"{path} exists and is not an mcstudy table. Choose another --out, or delete it.")


def _build_extra_sheets(table: PaperTable) -> dict[str, pd.DataFrame]:
    return {
        "numbers": pd.concat([section.numbers for section in table.sections], ignore_index=True),
        "notes": pd.DataFrame({"notes": [table.caption, *table.notes]}),
    }


def write_paper_table(path: Path, table: PaperTable) -> None:
    """Write `table` to `path`, which `validate_table_path` has accepted."""
    match path.suffix.lower():
        case ".tex":
            content = render_latex(table).encode()
        case ".md":
            content = render_markdown(table).encode()
        case ".docx":
            content = render_word(table)
        case suffix:
            write_table(path, table.to_frame(), **(_build_extra_sheets(table) if suffix == ".xlsx" else {}))
            return
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None
