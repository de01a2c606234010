"""Loading a table's unparsed cells into DuckDB. User-provided text is only ever passed as a query parameter."""

import glob
import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import duckdb

from trainer_cli.data.sources.paths import get_format_suffix
from trainer_cli.data.tables import delimited
from trainer_cli.data.tables.cell_table import CellTable
from trainer_cli.data.tables.column_names import complete_column_names
from trainer_cli.data.tables.durations import build_duration_text_sql, read_parquet_duration_types
from trainer_cli.data.tables.embedded_files import build_embedded_file_sql
from trainer_cli.data.tables.file_readers import (
    CSV_READER,
    JSON_READER,
    READERS_BY_SUFFIX,
    FileReader,
    get_sheet_options,
    select_file_reader,
)
from trainer_cli.data.tables.footnotes import exclude_footnotes
from trainer_cli.data.tables.frame_json import write_frame_as_records
from trainer_cli.data.tables.frames import normalize_column_types
from trainer_cli.data.tables.layout import CsvLayout, ReadOptions, detect_csv_layout, normalize_name
from trainer_cli.data.tables.records import serialize_records
from trainer_cli.data.tables.workbooks import WORKBOOK_SUFFIXES, write_sheet_as_csv
from trainer_cli.errors import InputError

_NUMERIC_SQL_TYPE = re.compile(r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|FLOAT|DOUBLE|DECIMAL.*")

TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES, *READERS_BY_SUFFIX)
IN_MEMORY_TABLE_NAME = "The input"
TYPED_ROW = "(typed row)"  # With `keeps_types`, an unlisted column: a JSON array of the row's original values.


class RawTable(CellTable):
    """A `CellTable` that is filled from files, a data frame or records.

    Call `read_files`, `read_frame` or `read_records` once to fill it. They raise InputError for an unreadable or empty
    table. `name` identifies the table in messages. With `nested`, lists and mappings are stored as JSON strings.
    """

    def __init__(
        self,
        name: str,
        memory_limit: str | None = None,
        nested: bool = False,
        max_rows: int | None = None,
        thread_count: int | None = None,
        keeps_types: bool = False,
    ) -> None:
        super().__init__(name, memory_limit, thread_count)
        self.separator: str | None = None
        self.skip_lines: tuple[str, ...] = ()
        self.boolean_columns: set[str] = set()  # By SQL name: the columns whose type in the file is boolean.
        self.struct_columns: set[str] = set()  # By SQL name: the nested columns whose mappings share their keys.
        self.nested_types: dict[str, str] = {}  # By SQL name: the SQL type of each column of lists or mappings.
        self.workbooks: list[tuple[Path, ReadOptions, CsvLayout]] = []  # Each with the layout of its sheet.
        self._nested = nested
        self._keeps_types = keeps_types
        self._sheets: dict[Path, tuple[CsvLayout, ReadOptions]] = {}  # By the path of each sheet's CSV copy.
        self._first_sheet_rows: dict[Path, int] = {}
        self._max_rows = max_rows

    def read_files(self, files: list[Path], options: ReadOptions, partitions: Sequence[str] = ()) -> Self:
        """Read and concatenate `files`. If there are `partitions`, directories such as `year=2024` become columns."""
        self.skip_lines = options.skip_lines
        readers = dict(self._select_reader(file, options, index) for index, file in enumerate(files))
        self._load_or_normalize_files(readers, options, bool(partitions))
        layouts = {file: reader for file, reader in readers.items() if isinstance(reader, CsvLayout)}
        if all(map(self._is_temporary, readers)):
            self._sheets = {file: (layout, get_sheet_options(options)) for file, layout in layouts.items()}
        elif options.quote is None:
            text_files = [file for file in layouts if not self._is_temporary(file)]
            # Scanning a file is cheaper than querying its cells, unless only its first rows were read.
            has_quotes = (delimited.contains_quote(file, options.encoding) for file in text_files)
            if text_files and (self._max_rows or any(has_quotes)) and self._has_multi_line_cells():
                for file in text_files:
                    delimited.check_quotes_are_unambiguous(file, options, layouts[file])
        return self

    def _load_or_normalize_files(
        self, readers: dict[Path, FileReader], options: ReadOptions, is_partitioned: bool
    ) -> Self:
        needs_normalization = any(
            isinstance(reader, CsvLayout) and reader.needs_normalization for reader in readers.values()
        )
        if options.encoding == "utf-8" and not options.skip_lines and not needs_normalization:
            with suppress(duckdb.InvalidInputException):
                return self._load_files(readers, is_partitioned)
        normalized_readers: dict[Path, FileReader] = {}
        for index, (file, reader) in enumerate(readers.items()):
            if isinstance(reader, CsvLayout):
                partition_directories = [directory for directory in file.parent.parts if "=" in directory]
                copy_path = Path(self._temporary_directory.name, *partition_directories, f"{index}.csv")
                copy_path.parent.mkdir(parents=True, exist_ok=True)
                file_options = get_sheet_options(options) if self._is_temporary(file) else options
                normalized_readers[copy_path] = delimited.write_normalized_csv(file, file_options, reader, copy_path)
            else:
                normalized_readers[file] = reader
        try:
            return self._load_files(normalized_readers, is_partitioned)
        except duckdb.InvalidInputException as error:
            raise self._build_read_error(error) from None

    def _has_multi_line_cells(self) -> bool:
        text = "concat(*COLUMNS(*))" if self.is_wide else "COLUMNS(*)::VARCHAR"
        return any(self.query_row(f"SELECT bool_or(contains({text}, chr(10))) FROM cells"))

    def read_frame(self, frame: Any) -> Self:
        """Read a pandas, Polars or Arrow table."""
        try:
            self.connection.register("frame", normalize_column_types(frame))
            select = self._build_select("frame", self._describe_columns("frame", []), self.name)
            return self._create_table(select, [], keep_empty_rows=True)
        except duckdb.Error as error:
            raise self._build_read_error(error) from None

    def read_records(self, records: Sequence[Mapping[str, Any]]) -> Self:
        """Read one mapping from column names to values for each row. A missing key is an empty cell."""
        is_float_by_column, payload = serialize_records(records)
        self.column_names = list(is_float_by_column)
        expressions = [
            f"record[{index + 1}]::{'DOUBLE' if is_float_by_column[name] else 'VARCHAR'} AS c{index}"
            for index, name in enumerate(self.column_names)
        ]
        if self._keeps_types:
            expressions.append("to_json(record)::VARCHAR AS typed_row")
        unnest_sql = "SELECT unnest(from_json(?, '[[\"VARCHAR\"]]')) AS record"
        select = f"SELECT {', '.join(expressions) or 'NULL AS c0'} FROM ({unnest_sql})"
        return self._create_table(select, [payload], keep_empty_rows=True)

    def _is_temporary(self, path: Path) -> bool:
        return path.is_relative_to(self._temporary_directory.name)

    def _select_reader(self, file: Path, options: ReadOptions, index: int) -> tuple[Path, FileReader]:
        suffix = get_format_suffix(file)
        if suffix in WORKBOOK_SUFFIXES:
            csv_path = Path(self._temporary_directory.name, f"sheet-{index}.csv")
            self._first_sheet_rows[csv_path] = write_sheet_as_csv(file, options, csv_path)
            sheet_options = get_sheet_options(options)
            layout = exclude_footnotes(csv_path, sheet_options, detect_csv_layout(csv_path, sheet_options, file), file)
            self.workbooks.append((file, options, layout))
            return csv_path, layout
        reader = select_file_reader(file, options)
        if isinstance(reader, CsvLayout):
            reader = exclude_footnotes(file, options, reader, file)
        records_path = Path(self._temporary_directory.name, f"records-{index}.jsonl")
        return (records_path if write_frame_as_records(file, records_path, options.expected) else file), reader

    def _load_files(self, readers: dict[Path, FileReader], is_partitioned: bool) -> Self:
        select_statements: list[str] = []
        parameters: list[Any] = []
        try:
            for reader, files in itertools.groupby(readers, readers.__getitem__):
                select, select_parameters = self._build_file_query(reader, list(files), is_partitioned)
                select_statements.append(select)
                parameters += select_parameters
            return self._create_table(" UNION ALL ".join(select_statements), parameters, keep_empty_rows=False)
        except (duckdb.InvalidInputException, duckdb.OutOfMemoryException):
            raise
        except (duckdb.Error, UnicodeDecodeError) as error:  # A corrupt file can raise many types of error.
            raise self._build_read_error(error) from None

    def _build_file_query(self, reader: FileReader, files: list[Path], is_partitioned: bool) -> tuple[str, list[Any]]:
        """Return a SELECT statement over `files`, which share `reader`, and its parameters."""
        parameters: list[Any] = [[glob.escape(str(file)) for file in files]]
        options = "hive_partitioning = false"
        if is_partitioned:
            options = "hive_partitioning = true, hive_types_autocast = false"
        if isinstance(reader, str):
            if self._nested and reader == JSON_READER:  # Otherwise nested strings may be parsed as times or UUIDs.
                options += ", maximum_depth = 1"
            reader_call = reader.format(options=options)
            columns = self._describe_columns(reader_call, parameters)
            if reader != JSON_READER:
                duration_types = read_parquet_duration_types(self.connection, parameters[0][0])
                columns = [
                    (name, duration_types.get(name, sql_type) if sql_type == "BIGINT" else sql_type)
                    for name, sql_type in columns
                ]
            return self._build_select(reader_call, columns, files[0]), parameters

        if len(reader.names) == 1:  # With one column, "" distinguishes an empty cell from a blank line.
            options += ", allow_quoted_nulls = false"
        self.separator = reader.separator
        reader_call = CSV_READER.format(options=options)
        sql_types = {f"in{index}": "VARCHAR" for index in range(len(reader.names))}
        quote = '"' if reader.is_quoted else ""
        parameters += [reader.separator, reader.header_row, sql_types, reader.has_header, quote, quote]
        columns = [(name, "VARCHAR") for name in reader.names]
        if is_partitioned:
            columns += self._describe_columns(reader_call, parameters)[len(columns) :]
        select = self._build_select(reader_call, columns, self.name if self._is_temporary(files[0]) else files[0])
        header_cells = reader.get_header_cells()
        is_header = " AND ".join(f"#{index + 1} IS NOT DISTINCT FROM ?" for index, _ in header_cells) or "false"
        return f"{select} WHERE NOT ({is_header})", [*parameters, *(name for _, name in header_cells)]

    def _describe_columns(self, relation: str, parameters: list[Any]) -> list[tuple[str, str]]:
        description = self.connection.execute(f"DESCRIBE SELECT * FROM {relation}", parameters).fetchall()
        return [(name, sql_type) for name, sql_type, *_ in description]

    def _build_select(self, relation: str, columns: list[tuple[str, str]], display_name: Path | str) -> str:
        """Return a SELECT of the `(name, SQL type)` columns of `relation`, in the order of the first file's columns."""
        names = complete_column_names([name for name, _ in columns])
        indices = {normalize_name(name): index for index, name in enumerate(names)}
        duplicate_names = [name for index, name in enumerate(names) if indices[normalize_name(name)] != index]
        if duplicate_names:
            raise InputError(
                f"{display_name} has two columns named '{duplicate_names[0]}'. Give each column a unique name."
            )
        self.column_names = self.column_names or names
        mismatched_names = indices.keys() ^ set(map(normalize_name, self.column_names))
        if mismatched_names:
            raise InputError(
                f"{display_name} and the preceding files differ in the column '{min(mismatched_names)}'. "
                "All files must have the same columns."
            )
        expressions = []
        for output_index, name in enumerate(self.column_names):
            input_index = indices[normalize_name(name)]
            expressions.append(self._convert_column(f"#{input_index + 1}", columns[input_index][1], f"c{output_index}"))
        if self._keeps_types:
            cells = ", ".join(f"#{indices[normalize_name(name)] + 1}" for name in self.column_names)
            expressions.append(f"json_array({cells})::VARCHAR AS typed_row")
        return f"SELECT {', '.join(expressions)} FROM {relation}"

    def _convert_column(self, cell: str, sql_type: str, sql_name: str) -> str:
        """Return the expression that stores a column as a number or a string, and record its original type."""
        if _NUMERIC_SQL_TYPE.fullmatch(sql_type):
            return f"{cell} AS {sql_name}"
        if sql_type == "JSON":
            return f"({cell} ->> '$') AS {sql_name}"
        if self._nested and sql_type.endswith(("]", ")")):
            if "STRUCT" in sql_type:
                self.struct_columns.add(sql_name)
            return f"to_json({cell})::VARCHAR AS {sql_name}"
        text = build_duration_text_sql(cell, sql_type) or build_embedded_file_sql(cell, sql_type)
        if text:
            return f"{text} AS {sql_name}"
        if sql_type.endswith(("]", ")")) and not sql_type.startswith("ENUM"):
            self.nested_types[sql_name] = sql_type
        if sql_type == "BOOLEAN":
            self.boolean_columns.add(sql_name)
        return f"{cell}::VARCHAR AS {sql_name}"

    def _create_table(self, select: str, parameters: list[Any], keep_empty_rows: bool) -> Self:
        if keep_empty_rows:
            condition = "true"
        elif len(self.column_names) == 1:
            condition = "c0 IS NOT NULL"
        else:
            # CASE short-circuits, so nearly every row is accepted on the first character of its first cell.
            cells = ", ".join(f"c{index}" for index in range(len(self.column_names)))
            condition = f"CASE WHEN c0::VARCHAR >= '!' THEN true ELSE ltrim(concat({cells})) <> '' END"
        limit = f"LIMIT {self._max_rows}" if self._max_rows else ""
        self.connection.execute(f"CREATE TABLE cells AS SELECT * FROM ({select}) WHERE {condition} {limit}", parameters)
        self.row_count = self.query_row("SELECT count(*) FROM cells")[0]
        if not self.row_count:
            raise InputError(f"{self.name} has no rows{' below its header' if self.separator else ''}.")
        self.numeric_columns = {
            sql_name
            for sql_name, sql_type in self._describe_columns("cells", [])
            if _NUMERIC_SQL_TYPE.fullmatch(sql_type)
        }
        self._sql_names = {normalize_name(name): f"c{index}" for index, name in enumerate(self.column_names)}
        if self._keeps_types:
            self._sql_names[normalize_name(TYPED_ROW)] = "typed_row"
        return self

    def _build_read_error(self, error: Exception) -> InputError:
        cause = re.split(r"Possible|LINE \d|Try ", str(error).partition("Error: ")[2] or str(error))[0]
        return InputError(f"Cannot read {self.name}: {' '.join(cause.split())[:400]}")

    def format_row_location(self, row: int) -> str:
        """Return the location of the row id `row` for an error message, with the sheet's row number for a workbook."""
        sheet_rows = (
            self._first_sheet_rows[path] + index + 1
            for path, (layout, options) in self._sheets.items()
            for index in delimited.iterate_data_row_indices(path, options, layout)
        )
        sheet_row = next(itertools.islice(sheet_rows, row, None), None)
        description = f"sheet row {sheet_row}" if sheet_row else f"data row {row + 1}"
        return f"{self.name}, {description} (id {row})"

    def format_cell_location(self, row: int, column_name: str) -> str:
        """Return the location of a cell for an error message."""
        return f"{self.format_row_location(row)}, column '{column_name}'"

    @property
    def is_truncated(self) -> bool:
        """Whether `max_rows` may have excluded later rows."""
        return self.row_count == self._max_rows

    def has_mappings(self, name: str) -> bool:
        """Return whether the column `name` has nested objects."""
        return self.nested_types.get(self.get_sql_name(name), "").startswith(("STRUCT", "MAP"))
