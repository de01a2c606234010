"""The interface through which commands and `Model` get predictions. `Task.build_predictor` selects the subclass."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

from torch import Tensor

from trainer_cli.config.options import get_signature
from trainer_cli.config.schema import Component
from trainer_cli.data.batch import Batch, count_rows
from trainer_cli.data.item_formats import ItemFormat
from trainer_cli.data.rows import Rows
from trainer_cli.data.sources.base import Source
from trainer_cli.errors import InputError
from trainer_cli.inference.contributions import ContributionExplainer
from trainer_cli.inference.held_out import ensure_postprocessing
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.inference.prediction.decoded_columns import align_columns, convert_columns
from trainer_cli.inference.prediction.embedder import Embedder
from trainer_cli.inference.prediction.overwrite_check import check_output_is_not_data
from trainer_cli.inference.prediction.writers import Columns, validate_output_path, write_columns
from trainer_cli.manifest import format_flag
from trainer_cli.registry import resolve_component
from trainer_cli.tasks.base import has_custom_decode
from trainer_cli.utils.log import format_count, log


@dataclass(frozen=True)
class PredictionRequest:
    """The arguments of `trainer predict`."""

    input_path: Path | None = None
    split: str | None = None
    """A source of the config to read instead of `input_path`."""
    output_path: Path | None = None
    """None for standard output."""
    keep_columns: Sequence[str] = ()
    """The input columns to copy to the output."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """The options that the user specified, by name."""


class Predictor:
    """Converts raw inputs to the columns that `Task.decode` returns.

    `predict_items` and `write_predictions` may be called repeatedly and from several threads. Calls on one model run
    one at a time, and no call affects the result of another. A subclass overrides the other public methods.
    """

    option_names: ClassVar[tuple[str, ...]] = ("probabilities", "interval", "explain")
    """The options that this predictor accepts. Any other is an error."""
    main_column: ClassVar[str] = "prediction"
    """The column that `Model.predict_raw` returns."""
    embedder_type: ClassVar[type[Embedder]] = Embedder
    """The class that computes the model's embeddings."""

    def __init__(self, model: LoadedModel) -> None:
        self.model = model
        self.forward_pass = model.model_context.forward_pass
        self.task = self.forward_pass.task

    @contextmanager
    def open_session(self, sample_items: Sequence[Any] = ()) -> Iterator[Self]:
        """Initialize once for all calls in the block, during which the model must not be trained or modified.

        This fits a missing threshold, sets evaluation mode, and applies the speed-ups selected for `sample_items`.
        Outside such a block, each call performs the setup and the teardown.
        """
        with self.model.lock:
            ensure_postprocessing(self.model)
            loader = self.model.build_rows_loader(self.model.encode_items(sample_items)) if len(sample_items) else None
        with self.model.open_shared_session(loader):
            yield self

    def predict_items(self, items: Sequence[Any], **options: Any) -> Columns:
        """Return columns with one row for each raw item. They include `main_column`."""
        self._check_options(options)
        if not len(items):
            return {self.main_column: []}
        columns: Columns = {}
        with self.model.lock:
            for chunk in self.iterate_item_predictions(items, options):
                for name, values in chunk.items():
                    columns.setdefault(name, []).extend(values)
        return columns

    def write_predictions(self, request: PredictionRequest) -> None:
        """Predict on the input of `request`, and write the result to its output."""
        self._check_options(request.options)
        with self.model.lock:
            self.write_output(request)

    def get_item_format(self) -> ItemFormat:
        """Return how a request to `trainer serve` encodes an item. Raise `InputError` if the model takes no items."""
        source = self.model.get_item_source()
        if type(source).from_items is Source.from_items:
            raise InputError(f"{type(source).__name__} has no `from_items` method, so the model cannot be served.")
        return source.get_item_format(self.model.model_context.data.spec)

    def predict_for_response(self, items: Sequence[Any], options: Mapping[str, Any]) -> Columns:
        """Return the columns that `trainer serve` sends for `items`. They contain JSON values or arrays."""
        return self.predict_items(items, **options)

    def iterate_item_predictions(self, items: Sequence[Any], options: Mapping[str, Any]) -> Iterator[Columns]:
        """Yield the columns for `items` in order, in chunks."""
        ensure_postprocessing(self.model, for_intervals="interval" in options)
        for _, _, columns in self._iterate_decoded_batches([self.model.encode_items(items)], options):
            yield columns

    def iterate_file_predictions(self, request: PredictionRequest) -> Iterator[Columns]:
        """Yield the columns for the input of `request` in order, in chunks. The first column is `id`."""
        source = self.build_input_source(request)
        ensure_postprocessing(self.model, for_intervals="interval" in request.options)
        should_check_probabilities = bool(request.options.get("probabilities"))
        chunks = source.load_unlabelled_rows(self.model.model_context.data.spec)
        for batch, outputs, columns in self._iterate_decoded_batches(chunks, request.options):
            if should_check_probabilities:
                self._check_probabilities_have_effect(batch, outputs, columns, request.options)
                should_check_probabilities = False
            ids = batch["id"].tolist() if isinstance(batch["id"], Tensor) else batch["id"]
            input_columns = {name: batch["columns"][name] for name in request.keep_columns}
            yield append_input_columns({"id": ids} | columns, input_columns)

    def write_output(self, request: PredictionRequest) -> None:
        """Write `iterate_file_predictions` as a table. Override this for a non-tabular output."""
        output_path = request.output_path
        context = self.model.model_context
        if output_path:
            validate_output_path(output_path)
            check_output_is_not_data(output_path, request.input_path, context.config)
        row_count = write_columns(self.iterate_file_predictions(request), output_path, context.data.spec)
        if output_path:
            log.info(f"Wrote {format_count(row_count, 'prediction')} to {output_path}, from {self.model.name}.")

    def decode_batch(self, batch: Batch, outputs: Any, options: Mapping[str, Any]) -> Columns:
        """Return the columns for one batch's raw outputs."""
        task: Any = self.task
        columns = task.decode(outputs, options.get("probabilities", False))
        if has_custom_decode(task):
            columns = convert_columns(columns)
        if "interval" in options:
            columns = columns | task.predict_interval(outputs, options["interval"])
        if "explain" in options:
            columns = columns | self._explainer.explain_batch(batch, outputs, options["explain"])
        return columns

    @cached_property
    def _explainer(self) -> ContributionExplainer:
        return ContributionExplainer(self.model)

    def build_input_source(self, request: PredictionRequest) -> Source:
        """Return the source that reads the split or the input file of `request`."""
        source_config = self._get_source_config(request)
        if request.keep_columns:
            if "keep" not in get_signature("source", resolve_component("source", source_config.type)).options:
                raise InputError(
                    f"--keep copies table columns, and the source '{source_config.type}' has none; "
                    f"got {list(request.keep_columns)}."
                )
            keep_columns = [*(source_config.options.get("keep") or []), *request.keep_columns]
            source_config = source_config.model_copy(update={"keep": keep_columns})
        return self.model.model_context.data.build_source(source_config, request.split or "input")

    def _get_source_config(self, request: PredictionRequest) -> Component:
        if request.split:
            return self.model.get_source_config_for_split(request.split)
        path = request.input_path
        if path is None:
            raise InputError("Specify the data to predict on with --input or --split.")
        is_array_file = path.suffix.lower() in (".npy", ".npz") or "idx" in path.name
        if not (self.model.reads_files or is_array_file):
            raise InputError(
                f"--input {path} is not an array file, and this model was trained on a custom dataset. "
                "Configure that dataset for the new files in data.test, and use --split test."
            )
        return self.model.get_source_config_for_path(path)

    def _iterate_decoded_batches(
        self, chunks: Iterable[Rows], options: Mapping[str, Any]
    ) -> Iterator[tuple[Batch, Any, Columns]]:
        column_names: list[str] = []
        for rows in chunks:
            for batch, outputs in self.model.iterate_validated_outputs(rows):
                columns = self.decode_batch(batch, outputs, options)
                column_names = column_names or list(columns)
                yield batch, outputs, align_columns(columns, column_names, count_rows(batch))

    def _check_probabilities_have_effect(
        self, batch: Batch, outputs: Any, columns: Columns, options: Mapping[str, Any]
    ) -> None:
        if any(name.startswith("probability_") for name in columns):
            return
        default_columns = self.decode_batch(batch, outputs, {**options, "probabilities": False})
        if repr(default_columns) == repr(columns):
            raise InputError(
                f"--probabilities does not apply to the task {type(self.task).__name__}, which returns none. Remove "
                "the flag, or define `decode(self, outputs, probabilities)` on the task to return them as columns."
            )

    def _check_options(self, names: Iterable[str]) -> None:
        for name in names:
            if name not in self.option_names:
                raise InputError(
                    f"{format_flag(name)} does not apply to a model with the task {type(self.task).__name__}, "
                    f"whose options are {', '.join(map(format_flag, self.option_names)) or 'none'}."
                )


def append_input_columns(columns: Columns, input_columns: Columns) -> Columns:
    """Return `columns` followed by `input_columns`. A name is prefixed with `input_` until it is unique."""
    merged_columns = dict(columns)
    for name, values in input_columns.items():
        output_name = name
        while output_name in merged_columns or (output_name != name and output_name in input_columns):
            output_name = f"input_{output_name}"
        merged_columns[output_name] = values
    return merged_columns
