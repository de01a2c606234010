"""The DuckDB table function that reads each file format."""

from dataclasses import replace
from pathlib import Path

from trainer_cli.data import limits
from trainer_cli.data.sources.paths import get_format_suffix
from trainer_cli.data.tables.layout import MAX_LINE_BYTES, CsvLayout, ReadOptions, detect_csv_layout

_PARQUET_READER = "read_parquet(?, union_by_name = true, {options})"
JSON_READER = (
    "read_json(?, sample_size = -1, union_by_name = true, map_inference_threshold = -1, field_appearance_threshold = 0,"
    " {options}, dateformat = 'none', timestampformat = 'none')"
)
CSV_READER = (
    "read_csv(?, delim = ?, skip = ?, columns = ?, header = ?, quote = ?, escape = ?, auto_detect = false,"
    f" {{options}}, max_line_size = {MAX_LINE_BYTES})"
)
READERS_BY_SUFFIX = {
    **dict.fromkeys((".parquet", ".pq"), _PARQUET_READER),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), JSON_READER),
}

FileReader = str | CsvLayout  # The SQL template of a self-describing format, or the layout of a delimited file.


def select_file_reader(file: Path, options: ReadOptions) -> FileReader:
    """Return the reader of a file other than a workbook. Raise InputError if the file exceeds a limit on expansion."""
    limits.check_gzip_file(file)
    reader = READERS_BY_SUFFIX.get(get_format_suffix(file))
    if reader == JSON_READER:
        limits.check_json_file(file)
    elif reader == _PARQUET_READER:
        limits.check_parquet_file(file)
    return reader or detect_csv_layout(file, options, file)


def get_sheet_options(options: ReadOptions) -> ReadOptions:
    """Return the options for reading the CSV copy of a workbook's sheet."""
    return replace(options, encoding="utf-8", separator=",", quote=True)
