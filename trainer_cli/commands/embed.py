"""`trainer embed`."""

import itertools
import json
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import duckdb
import numpy as np
from torch import Tensor

from trainer_cli.checkpoint import atomic_files
from trainer_cli.checkpoint.run_directory import check_output_not_in_run
from trainer_cli.commands.model_flags import ModelFlags
from trainer_cli.commands.predict import open_prediction_model
from trainer_cli.data.database import Database
from trainer_cli.errors import InputError
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.inference.prediction.embedder import convert_to_array
from trainer_cli.inference.prediction.overwrite_check import check_output_is_not_data
from trainer_cli.inference.prediction.predictor import PredictionRequest, append_input_columns
from trainer_cli.inference.prediction.writers import Columns, write_columns
from trainer_cli.utils.log import format_count, log

_BATCHES_PER_INSERT = 256
_ROWS_PER_ROW_GROUP = 4096
_MEMORY_LIMIT = "1GB"


def write_embeddings(flags: ModelFlags, request: PredictionRequest) -> None:
    """Write one vector for each sample of the request's input, as an .npy matrix or as a Parquet table with ids."""
    output_path = request.output_path
    assert output_path
    suffix = output_path.suffix.lower()
    if suffix not in (".npy", ".parquet"):
        raise InputError(f"--output must end in .npy or .parquet; got '{output_path.name}'.")
    if suffix == ".npy" and request.keep_columns:
        raise InputError(f"--keep needs a .parquet output; got {output_path}.")
    check_output_not_in_run(output_path)
    with open_prediction_model(flags) as model:
        check_output_is_not_data(output_path, request.input_path, model.model_context.config)
        chunks = _iterate_columns(model, request)
        if suffix == ".npy":
            row_count = write_columns(({"prediction": chunk["embedding"]} for chunk in chunks), output_path)
        else:
            row_count = _write_parquet(chunks, output_path)
    log.info(f"Wrote {format_count(row_count, 'embedding')} to {output_path}, from {model.name}.")


def _iterate_columns(model: LoadedModel, request: PredictionRequest) -> Iterator[Columns]:
    embedder = model.predictor.embedder_type(model)
    embedder.check_options(request.options)
    for rows in embedder.iterate_source_rows(model.predictor.build_input_source(request), request.options):
        for batch, embeddings in embedder.iterate_embeddings(rows):
            ids = batch["id"].tolist() if isinstance(batch["id"], Tensor) else batch["id"]
            input_columns = {name: batch["columns"][name] for name in request.keep_columns}
            yield append_input_columns({"id": ids, "embedding": list(convert_to_array(embeddings))}, input_columns)


def _write_parquet(chunks: Iterator[Columns], output_path: Path) -> int:
    """Write the rows in order, and return their number. DuckDB spills to temporary files beyond `_MEMORY_LIMIT`."""
    row_count = 0
    with (
        tempfile.TemporaryDirectory(prefix="trainer-") as directory,
        closing(Database(Path(directory), _MEMORY_LIMIT, thread_count=1)) as database,
    ):
        connection = database.connection
        while chunk_group := list(itertools.islice(chunks, _BATCHES_PER_INSERT)):
            columns = {name: [value for chunk in chunk_group for value in chunk[name]] for name in chunk_group[0]}
            _insert_rows(connection, columns, creates_table=not row_count)
            row_count += len(columns["id"])
        with atomic_files.replace_atomically(output_path) as temporary_path:
            options = f"FORMAT parquet, ROW_GROUP_SIZE {_ROWS_PER_ROW_GROUP}, USE_TMP_FILE false"
            connection.execute(f"COPY embeddings TO ? ({options})", [str(temporary_path.resolve())])
    return row_count


def _insert_rows(connection: duckdb.DuckDBPyConnection, columns: Columns, creates_table: bool) -> None:
    """Append `columns` to the table `embeddings`. DuckDB reads numpy's vectors, but no matrices."""
    dimensions = np.stack(columns["embedding"], axis=1)
    connection.register("dimensions", {f"d{index}": values for index, values in enumerate(dimensions)})
    other_columns = {name: values for name, values in columns.items() if name != "embedding"}
    expressions = ", ".join(
        f"""unnest(from_json(?, '["{_get_sql_type(values[0])}"]')) AS {_quote_identifier(name)}"""
        for name, values in other_columns.items()
    )
    select_sql = (
        f"SELECT others.id, vectors.embedding, others.* EXCLUDE (id) FROM (SELECT {expressions}) AS others "
        "POSITIONAL JOIN (SELECT list_value(*COLUMNS(*)) AS embedding FROM dimensions) AS vectors"
    )
    statement = "CREATE TABLE embeddings AS" if creates_table else "INSERT INTO embeddings"
    connection.execute(f"{statement} {select_sql}", list(map(json.dumps, other_columns.values())))


def _get_sql_type(value: object) -> str:
    return "BIGINT" if isinstance(value, int) else "VARCHAR"


def _quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
