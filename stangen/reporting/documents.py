"""Report tables as Word, LaTeX and CSV files."""

import io
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import docx
from docx.enum.section import WD_ORIENT
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from docx.shared import Inches, Pt, RGBColor

from stangen.dataset.csv_format import format_csv
from stangen.fits.output_files import GENERATOR_TAG
from stangen.reporting.tables import ReportTable

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f\ufffe\uffff]+")  # XML has no place for most
# pandas escapes neither these nor the [ and * that a preceding \\ would take as its argument.
_LATEX_SYMBOLS = {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "≤": r"$\leq$"}
_LATEX_SYMBOLS |= {"[": "{[}", "*": "{*}", "\N{GREEK SMALL LETTER MU}": r"$\mu$"}
_CHARACTER_INCHES, _CELL_MARGIN_INCHES, _MAX_CELL_CHARACTERS = 0.08, 0.28, 38
_PORTRAIT_TEXT_INCHES, _LANDSCAPE_TEXT_INCHES = 6.9, 9.4


def render_table_files(tables: Mapping[str, ReportTable]) -> dict[str, bytes]:
    files = {"tables.docx": render_word(list(tables.values()))}
    for name, table in tables.items():
        files[f"{name}.csv"] = format_csv(table.values, "").encode()
        files[f"{name}.tex"] = render_latex(table).encode()
    return files


def render_latex(table: ReportTable) -> str:
    """Return a table environment, which needs the booktabs package."""

    def format_text(escaped: Any) -> str:
        return _CONTROL_CHARACTERS.sub(" ", escaped).translate(str.maketrans(_LATEX_SYMBOLS))

    def create_styler(frame: Any) -> Any:
        styler = frame.style.hide().format(format_text, escape="latex")
        return styler.format_index(format_text, axis=1, escape="latex")

    left_count = table.text_column_count
    alignment = "l" * left_count + "r" * (table.cells.shape[1] - left_count)
    tabular = create_styler(table.cells).to_latex(column_format=alignment, hrules=True)
    notes = create_styler(type(table.cells)([table.notes])).hide(axis=1).to_string().strip()
    return (
        f"% {GENERATOR_TAG}\n\\begin{{table}}[htbp]\n\\centering\\footnotesize\n"
        f"\\caption{{{table.title}}}\n{tabular}\\par\\smallskip\n{notes}\n\\end{{table}}\n"
    )


def render_word(tables: list[ReportTable]) -> bytes:
    document = docx.Document()
    document.core_properties.author, document.core_properties.comments = "stangen", ""
    document.styles["Normal"].font.size = Pt(9)
    caption_font = document.styles["Caption"].font
    caption_font.size, caption_font.color.rgb = Pt(10), RGBColor(0, 0, 0)
    section = document.sections[0]
    section.left_margin = section.right_margin = Inches(0.8)
    if max(sum(_estimate_widths(table)) for table in tables) > _PORTRAIT_TEXT_INCHES:
        section.orientation = WD_ORIENT.LANDSCAPE
        section.page_width, section.page_height = section.page_height, section.page_width
    for number, table in enumerate(tables, 1):
        caption = document.add_paragraph(f"Table {number}. {table.title}", "Caption")
        caption.paragraph_format.keep_with_next = True
        _add_word_table(document, table)
        notes = document.add_paragraph(table.notes).paragraph_format
        notes.space_before, notes.space_after = Pt(4), Pt(18)
    document.save(buffer := io.BytesIO())
    # Word drops the archive's comment when it saves, so an edited file is never replaced.
    with zipfile.ZipFile(buffer, "a") as archive:
        archive.comment = GENERATOR_TAG.encode()
    return buffer.getvalue()


def _estimate_widths(table: ReportTable) -> list[float]:
    lengths = [max(map(len, [str(name), *cells])) for name, cells in table.cells.items()]
    widths = [
        _CHARACTER_INCHES * min(x, _MAX_CELL_CHARACTERS) + _CELL_MARGIN_INCHES for x in lengths
    ]
    return [width * min(1, _LANDSCAPE_TEXT_INCHES / sum(widths)) for width in widths]


def _add_word_table(document: Any, table: ReportTable) -> None:
    rows, widths = [list(table.cells.columns), *table.cells.to_numpy()], _estimate_widths(table)
    grid = document.add_table(len(rows), len(widths), "Table Grid")
    grid.autofit = False
    for column, width in zip(grid.columns, widths, strict=True):
        column.width = Inches(width)
    # python-docx has no API for a header row that repeats on each page.
    grid.rows[0]._tr.get_or_add_trPr().append(parse_xml(f"<w:tblHeader {nsdecls('w')}/>"))
    for row_index, (row, texts) in enumerate(zip(grid.rows, rows, strict=True)):
        for index, (cell, text) in enumerate(zip(row.cells, texts, strict=True)):
            cell.width, paragraph = Inches(widths[index]), cell.paragraphs[0]
            paragraph.add_run(_CONTROL_CHARACTERS.sub(" ", text)).bold = row_index == 0
            paragraph.paragraph_format.keep_with_next = True
            if index >= table.text_column_count:
                paragraph.alignment = WD_ALIGN_PARAGRAPH.RIGHT
