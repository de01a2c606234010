"""The cells of an .xlsx sheet that calamine returns as empty: error values, and formulas with no cached result."""

import functools
import posixpath
import re
import zipfile
from collections.abc import Iterator
from xml.etree import ElementTree

from trainer_cli.errors import InputError

_BLOCK_BYTES = 2**22
_OVERLAP_BYTES = 2**10
_ERROR_TYPE = re.compile(rb"t=[\"']e[\"']")
_FORMULA_WITHOUT_VALUE = re.compile(rb"f(?:>|(?<=[<:]f) [^<]*/>)\s*<(?:(?:\w+:)?v ?/>|(?:\w+:)?v></|/(?:\w+:)?c>)")

ErrorCells = dict[tuple[int, int], str]  # Texts such as #DIV/0!, by zero-based row and column.


def read_xlsx_error_cells(archive: zipfile.ZipFile, sheet_name: str) -> ErrorCells:
    """Return a sheet's error cells. Raises InputError for a formula whose result the file does not store."""
    errors = {}
    member = find_sheet_member(archive, sheet_name)
    if member is None or not _may_have_unreadable_cells(archive, member):
        return {}
    for row_index, column_index, cell in iterate_cells(archive, member):
        value = cell.findtext("{*}v")
        if value and cell.get("t") == "e":
            errors[row_index, column_index] = value
        elif not value and cell.get("t") not in ("str", "inlineStr") and cell.find("{*}f") is not None:
            raise build_missing_result_error(archive, sheet_name, (row_index, column_index), cell.findtext("{*}f", ""))
    return errors


def build_missing_result_error(
    archive: zipfile.ZipFile, sheet_name: str, location: tuple[int, int], formula: str
) -> InputError:
    """Return the error for a `formula` with no stored result, at the zero-based row and column `location`."""
    return InputError(
        f"{archive.filename}, sheet '{sheet_name}', row {location[0] + 1}, column {location[1] + 1}: the formula "
        f"'={formula}' has no stored result. Open the workbook in a spreadsheet program and save it, which computes "
        "its formulas."
    )


def resolve_sheet_member(archive: zipfile.ZipFile, workbook_filename: str, relationship_id: str) -> str | None:
    """Return the name of the member that a relationship of the workbook part `workbook_filename` refers to."""
    relationships = ElementTree.fromstring(archive.read(f"xl/_rels/{workbook_filename}.rels"))
    targets = {relationship.get("Id"): relationship.get("Target", "") for relationship in relationships}
    member = posixpath.normpath(posixpath.join("/xl", targets.get(relationship_id, ""))).lstrip("/").lower()
    return next((name for name in archive.namelist() if name.lower() == member), None)


def find_sheet_member(archive: zipfile.ZipFile, sheet_name: str) -> str | None:
    """Return the name of the member that contains a sheet, or None if there is none."""
    if "xl/workbook.xml" not in archive.namelist():
        return None
    for sheet in ElementTree.fromstring(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet"):
        if sheet.get("name") == sheet_name:
            relationship_id = next((value for key, value in sheet.items() if key.endswith("}id")), "")
            return resolve_sheet_member(archive, "workbook.xml", relationship_id)
    return None


def _may_have_unreadable_cells(archive: zipfile.ZipFile, member: str) -> bool:
    """Return whether a byte search of `member`, which is faster than parsing, finds errors or uncached formulas."""
    block = b""
    with archive.open(member) as stream:
        for next_block in iter(functools.partial(stream.read, _BLOCK_BYTES), b""):
            block = block[-_OVERLAP_BYTES:] + next_block
            if _ERROR_TYPE.search(block) or _FORMULA_WITHOUT_VALUE.search(block):
                return True
    return False


def iterate_cells(archive: zipfile.ZipFile, member: str) -> Iterator[tuple[int, int, ElementTree.Element]]:
    """Yield `(row_index, column_index, cell)` for `member`. Without the attribute `r`, an index is incremented."""
    row_number = 0
    with archive.open(member) as stream:
        for _, element in ElementTree.iterparse(stream):
            if element.tag.rpartition("}")[2] != "row":
                continue
            row_reference = element.get("r", "")
            row_number = int(row_reference) if row_reference.isdecimal() else row_number + 1
            column_number = 0
            for cell in element.iterfind("{*}c"):
                letters = cell.get("r", "").rstrip("0123456789")
                column_number = functools.reduce(_append_column_letter, letters, 0) or column_number + 1
                yield row_number - 1, column_number - 1, cell
            element.clear()


def _append_column_letter(column_number: int, letter: str) -> int:
    return 26 * column_number + ord(letter.upper()) - ord("A") + 1
