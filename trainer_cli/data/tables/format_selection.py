"""Selecting a column's decimal mark or date order, for both a table in DuckDB and in-memory rows."""

from collections.abc import Iterable

from trainer_cli.data.tables.value_formats import DURATION_UNITS, VALUE_FORMATS
from trainer_cli.errors import InputError
from trainer_cli.utils.log import format_count, log

_FORMAT_OPTION_HINTS = {"number": "`decimal` to '.' or ','", "date": "`day_first` to true or false"}


def check_units(units: set[str], location: str) -> None:
    """Raise `InputError` if a column's numbers have incompatible `units`, in which "" means none."""
    if len(units - {""}) > 1 or ("" in units and not units.isdisjoint(("%", *DURATION_UNITS))):
        unit_list = " and ".join(unit or "unitless numbers" for unit in sorted(units, reverse=True))
        raise InputError(f"{location} mixes {unit_list}. Use one unit in all its cells.")


def select_majority_format(value_type: str, first_count: int, second_count: int) -> str | None:
    """Return the one of `VALUE_FORMATS[value_type]` in which more cells parse, or None for a tie."""
    if first_count == second_count:
        return None
    return VALUE_FORMATS[value_type][0 if first_count > second_count else 1]


def resolve_ambiguous_format(
    value_type: str,
    cell: str,
    location: str | None,
    other_column_counts: Iterable[tuple[int, int]],
    training_format: str | None,
    separator: str | None,
) -> str:
    """Return the format of a column whose `cell` has a different value in each format, or raise `InputError`.

    `other_column_counts` has the parse counts of the table's text columns that mostly contain a `value_type`.
    """
    other_formats = {select_majority_format(value_type, *counts) for counts in other_column_counts}
    other_formats.discard(None)
    if len(other_formats) == 1:
        return str(other_formats.pop())
    # A comma-separated file nearly always has decimal points, regardless of the training data's format.
    suggests_point = value_type == "number" and "." in cell and separator in (",", None)
    if training_format and not (training_format == "," and suggests_point and separator):
        return training_format
    if suggests_point and not training_format:
        return "."
    message = f"'{cell}' is ambiguous. Set the source's {_FORMAT_OPTION_HINTS[value_type]}."
    raise InputError(f"{location}: {message}" if location else message)


def warn_about_error_markers(location: str, cell_count: int, example: str) -> None:
    """Log that infinite values or a spreadsheet's error markers are treated as missing."""
    log.warning(f"{location}: {format_count(cell_count, 'cell')} such as {example.strip()} treated as missing.")
