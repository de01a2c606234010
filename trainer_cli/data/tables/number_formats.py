"""The number formats of a workbook's cells, which calamine does not read."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from trainer_cli.data.tables.ods_xml import iterate_ods_number_formats
from trainer_cli.data.tables.sheet_xml import find_sheet_member, iterate_cells

_BUILT_IN_FORMATS = {"0": "General", "1": "0", "2": "0.00", "3": "#,##0", "9": "0%", "10": "0.00%", "49": "@"}

NumberFormats = Iterator[tuple[int, int, str]]  # Each cell's zero-based row and column, and its format code.


def iterate_number_formats(path: Path, sheet_name: str) -> NumberFormats:
    """Yield the number format of each cell in the sheet `sheet_name`. Yield nothing for an .xlsb file."""
    if not zipfile.is_zipfile(path):
        yield from _iterate_xls_formats(path, sheet_name)
        return
    with zipfile.ZipFile(path) as archive:
        if "content.xml" in archive.namelist():
            yield from iterate_ods_number_formats(archive, sheet_name)
        elif "xl/styles.xml" in archive.namelist() and (member := find_sheet_member(archive, sheet_name)):
            yield from _iterate_xlsx_formats(archive, member)


def _iterate_xlsx_formats(archive: zipfile.ZipFile, member: str) -> NumberFormats:
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    codes = _BUILT_IN_FORMATS | {
        element.get("numFmtId", ""): element.get("formatCode", "") for element in styles.iterfind("{*}numFmts/*")
    }
    format_ids = [style.get("numFmtId", "0") for style in styles.iterfind("{*}cellXfs/*")]
    style_codes = {str(index): codes.get(key, f"built-in {key}") for index, key in enumerate(format_ids)}
    for row_index, column_index, cell in iterate_cells(archive, member):
        yield row_index, column_index, style_codes.get(cell.get("s", "0"), "General")


def _iterate_xls_formats(path: Path, sheet_name: str) -> NumberFormats:
    import xlrd

    options = {"on_demand": True, "ragged_rows": True, "ignore_workbook_corruption": True, "formatting_info": True}
    with xlrd.open_workbook(str(path), logfile=io.StringIO(), **options) as workbook:
        sheet = workbook.sheet_by_name(sheet_name)
        for row_index in range(sheet.nrows):
            for column_index, cell in enumerate(sheet.row(row_index)):
                number_format = workbook.format_map[workbook.xf_list[cell.xf_index].format_key]
                yield row_index, column_index, number_format.format_str or "General"
