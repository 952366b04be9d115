"""Render a paper's table as a Word document, with horizontal rules only."""

import copy
import io
import re
from collections.abc import Sequence
from typing import Any

import docx
from docx.enum.section import WD_ORIENT
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Cm, Emu, Pt, RGBColor

from mcstudy.reporting.paper.table import MISSING_TEXT, PaperTable

AUTHOR = "mcstudy"
_MAX_HEADER_LENGTH = 16
_PORTRAIT_WIDTH = 96  # characters
_LANDSCAPE_WIDTH = 135
_CELL_STYLE = "Table Text"


def _append_element(parent: Any, tag: str, **attributes: str) -> Any:
    element = OxmlElement(f"w:{tag}", {qn(f"w:{name}"): value for name, value in attributes.items()})
    parent.append(element)
    return element


def _draw_rules(row: Any, *edges: str) -> None:
    for cell in row.tc_lst:
        borders = _append_element(cell.get_or_add_tcPr(), "tcBorders")
        for edge in edges:
            _append_element(borders, edge, val="single", sz="6", color="000000")


def _copy_row(template: Any, texts: Sequence[str]) -> Any:
    """Return a copy of the row `template` that has `texts`, which is far faster than `add_row`."""
    row = copy.deepcopy(template)
    for element, text in zip(row.iter(qn("w:t")), texts, strict=True):
        element.text = text
    return row


def _add_table(document: Any, table: PaperTable, width: int) -> None:
    document.add_paragraph(table.caption, "Caption")
    word_table = document.add_table(3, len(table.headers))
    word_table.autofit = False
    lengths = table.measure_columns(_MAX_HEADER_LENGTH)
    for index, (column, length) in enumerate(zip(word_table.columns, lengths, strict=True)):
        column.width = Emu(width * length // sum(lengths))
        for cell in column.cells:
            cell.width = column.width
            cell.paragraphs[0].style = _CELL_STYLE
            if index >= len(table.parameters):
                cell.paragraphs[0].alignment = WD_ALIGN_PARAGRAPH.RIGHT
    header_row, heading_row, body_row = word_table.rows
    for header_cell, body_cell, header in zip(header_row.cells, body_row.cells, table.headers, strict=True):
        header_cell.paragraphs[0].add_run(header).bold = True
        body_cell.paragraphs[0].add_run(MISSING_TEXT)
    _draw_rules(header_row._tr, "top", "bottom")
    _append_element(header_row._tr.get_or_add_trPr(), "tblHeader")  # repeats it on each page
    heading = heading_row.cells[0].merge(heading_row.cells[-1]).paragraphs[0]
    heading.add_run(MISSING_TEXT).italic = True
    heading.alignment = WD_ALIGN_PARAGRAPH.LEFT
    heading.paragraph_format.keep_with_next = True
    heading.paragraph_format.space_before = Pt(5)

    element = word_table._tbl
    element.remove(heading_row._tr)
    element.remove(body_row._tr)
    for section in table.sections:
        element.append(_copy_row(heading_row._tr, [section.heading]))
        for row in section.rows:
            element.append(_copy_row(body_row._tr, [re.sub(r"^-(?=\d)", "−", text) or MISSING_TEXT for text in row]))
    _draw_rules(element[-1], "bottom")
    document.add_paragraph(" ".join(table.notes), _CELL_STYLE).paragraph_format.space_before = Pt(4)


def _define_styles(styles: Any) -> None:
    styles["Normal"].font.name = "Times New Roman"
    caption = styles["Caption"]
    caption.font.color.rgb = RGBColor(0, 0, 0)
    caption.font.size = Pt(10)
    caption.paragraph_format.keep_with_next = True
    caption.paragraph_format.space_before = Pt(12)
    cell_style = styles.add_style(_CELL_STYLE, styles["Normal"].type)
    cell_style.base_style = styles["Normal"]
    cell_style.font.size = Pt(9)
    cell_style.paragraph_format.space_before = cell_style.paragraph_format.space_after = Pt(1)
    cell_style.paragraph_format.line_spacing = 1.0


def render_word(table: PaperTable) -> bytes:
    """Render `table`, in landscape if it is wide, and in further tables if it is wider still."""
    document = docx.Document()
    document.core_properties.author = document.core_properties.last_modified_by = AUTHOR
    document.core_properties.comments = ""
    _define_styles(document.styles)
    page: Any = document.sections[0]
    page.left_margin = page.right_margin = Cm(2.5)
    if sum(table.measure_columns(_MAX_HEADER_LENGTH)) > _PORTRAIT_WIDTH:
        page.orientation = WD_ORIENT.LANDSCAPE
        page.page_width, page.page_height = page.page_height, page.page_width
    for part in table.split_methods(_LANDSCAPE_WIDTH, _MAX_HEADER_LENGTH):
        _add_table(document, part, page.page_width - page.left_margin - page.right_margin)
    buffer = io.BytesIO()
    document.save(buffer)
    return buffer.getvalue()
