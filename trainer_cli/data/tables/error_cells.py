"""The cells of a workbook that calamine returns as empty: error values, and formulas with no stored result."""

import io
import zipfile
from pathlib import Path

from trainer_cli.data.tables.ods_xml import read_ods_error_cells
from trainer_cli.data.tables.sheet_xml import ErrorCells, read_xlsx_error_cells
from trainer_cli.data.tables.xlsb_records import get_error_text, read_xlsb_error_cells
from trainer_cli.errors import InputError


def read_error_cells(path: Path, sheet_name: str, shape: tuple[int, int]) -> ErrorCells:
    """Return the text of each error cell, such as #DIV/0!, within the first `shape` rows and columns of a sheet.

    Raises InputError for a formula whose result the file does not store.
    """
    row_count, column_count = shape
    if not zipfile.is_zipfile(path):
        errors = _read_xls_error_cells(path, sheet_name)
    else:
        with zipfile.ZipFile(path) as archive:
            if "content.xml" in archive.namelist():
                errors = read_ods_error_cells(archive, sheet_name, shape)
            elif "xl/workbook.bin" in archive.namelist():
                errors = read_xlsb_error_cells(archive, sheet_name)
            else:
                errors = read_xlsx_error_cells(archive, sheet_name)
    return {
        (row_index, column_index): text
        for (row_index, column_index), text in errors.items()
        if 0 <= row_index < row_count and 0 <= column_index < column_count
    }


def _read_xls_error_cells(path: Path, sheet_name: str) -> ErrorCells:
    import xlrd

    options = {"on_demand": True, "ragged_rows": True, "ignore_workbook_corruption": True}
    try:
        with xlrd.open_workbook(str(path), logfile=io.StringIO(), **options) as workbook:
            sheet = workbook.sheet_by_name(sheet_name)
    except Exception as error:  # xlrd raises many types of errors for a malformed file.
        raise InputError(f"Cannot read {path} as a workbook: {error}. Save it as .xlsx or CSV.") from None
    return {
        (row_index, column_index): get_error_text(sheet.cell_value(row_index, column_index))
        for row_index in range(sheet.nrows)
        for column_index, cell_type in enumerate(sheet.row_types(row_index))
        if cell_type == xlrd.XL_CELL_ERROR
    }
