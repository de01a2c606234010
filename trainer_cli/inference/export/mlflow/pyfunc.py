"""The loader module of an exported MLflow model. Exports name this module, so its path must not change."""

import io
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps
from pydantic import TypeAdapter, ValidationError
from torch import Tensor

from trainer_cli.builders.config_helper import TrainerConfigHelper
from trainer_cli.checkpoint.lookup import open_saved_model
from trainer_cli.data.images import BaseImageEncoder
from trainer_cli.data.item_formats import ItemFormat
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.distributed.rendezvous import select_device
from trainer_cli.errors import InputError
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.inference.prediction.writers import Columns
from trainer_cli.utils.extras import import_optional
from trainer_cli.utils.user_code import normalize_source

BUNDLE_FILE = "model.bundle"
SETTINGS_FILE = "loader.json"
DEFAULT_MODEL_CONFIG = {"device": "auto", "allow_paths": False}


class LoaderSettings(NamedTuple):
    """The module names and relative paths that replace the training machine's paths in the config."""

    imports: list[str]
    """The names of the modules that define custom components."""
    source_files: list[str]
    """The user's files in the model's `code` directory."""
    option_files: dict[str, str]
    """Paths in the model's `data` directory, by the config key that names each."""


def _load_pyfunc(data_path: str, model_config: Mapping[str, Any] | None = None) -> "PyfuncModel":
    """The entry point that `mlflow.pyfunc.load_model` calls."""
    settings: dict[str, Any] = DEFAULT_MODEL_CONFIG | dict(model_config or {})
    return PyfuncModel(load_exported_model(Path(data_path), settings["device"]), settings["allow_paths"])


def build_process_group(device: str) -> ProcessGroup:
    return ProcessGroup(select_device(device))


def load_exported_model(data_directory: Path, device: str) -> LoadedModel:
    """Load the bundle. Its code is trusted, since MLflow has already run code from the same directory."""
    data_directory = data_directory.resolve()
    settings = LoaderSettings(**json.loads((data_directory / SETTINGS_FILE).read_text(encoding="utf-8")))
    _check_no_conflicting_modules(data_directory.with_name("code"), settings.source_files)
    overrides = {key: str(data_directory / path) for key, path in settings.option_files.items()}
    saved_model = open_saved_model(data_directory / BUNDLE_FILE)
    helper = TrainerConfigHelper.from_saved(
        saved_model, {**overrides, "imports": settings.imports, "train.device": device}, True
    )
    return LoadedModel.from_saved(saved_model, helper.config, build_process_group(device), trust_code=True)


def _check_no_conflicting_modules(code_directory: Path, source_files: list[str]) -> None:
    """Raise `InputError` if Python would reuse a loaded module whose code differs from the model's."""
    for source_file in source_files:
        module_name = source_file.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        loaded_file = getattr(sys.modules.get(module_name), "__file__", None)
        if not (loaded_file and Path(loaded_file).is_file()):
            continue
        paths = (Path(loaded_file), code_directory / source_file)
        if len({normalize_source(path.read_bytes()) for path in paths}) > 1:
            raise InputError(
                f"The module '{module_name}' is already loaded from {loaded_file}, and its code differs from the "
                f"model's {source_file}. Load the model in another process."
            )


class PyfuncModel:
    """Converts MLflow's input types to raw items, and returns the columns of `trainer predict` as a DataFrame.

    Attributes:
        column_names: The columns that a table model reads. It is empty for other models.
    """

    def __init__(self, model: LoadedModel, allow_paths: bool = False) -> None:
        self._pandas = import_optional("pandas", "An MLflow model")
        self._predictor = model.predictor
        self._spec = spec = model.model_context.data.spec
        self.column_names = list(dict.fromkeys([*spec.get_used_columns(), *spec.text_context_columns]))
        # A scoring server passes its clients' strings, so by default none is opened as a path.
        self._decodes_images = bool(spec.get_input_encoders(BaseImageEncoder)) and not allow_paths  # type: ignore[type-abstract]
        self._item_format: ItemFormat | None
        try:
            self._item_format = self._predictor.get_item_format()
        except InputError:
            self._item_format = None

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> Any:
        """Return one row for each item of `model_input`. `params` are options of `trainer predict`."""
        # MLflow passes every parameter. One that the caller has omitted is None or an empty list.
        options = {
            name: value for name, value in (params or {}).items() if value is not False and value not in (None, [])
        }
        columns = self._predictor.predict_for_response(self._convert_input(model_input), options)
        predictions = self._pandas.DataFrame({name: list(values) for name, values in columns.items()})
        has_index = isinstance(model_input, self._pandas.DataFrame | self._pandas.Series)
        return (
            predictions.set_axis(model_input.index)
            if has_index and len(model_input) == len(predictions)
            else predictions
        )

    def predict_example(self) -> Columns:
        """Return the columns for an example item, or only `prediction` if the model's format has no example."""
        items = self._item_format.parse_example() if self._item_format else []
        return self._predictor.predict_for_response(items, {}) if items else {"prediction": [None]}

    def _convert_input(self, model_input: Any) -> Any:
        if isinstance(model_input, str | bytes | Path | Image.Image):
            model_input = [model_input]
        elif isinstance(model_input, Mapping):
            model_input = self._pandas.DataFrame({name: _to_list(values) for name, values in model_input.items()})
        if isinstance(model_input, self._pandas.DataFrame):
            if len(self.column_names) == 1 and list(model_input.columns) == [0]:  # pandas' default name
                model_input = model_input.set_axis(self.column_names, axis=1)
            if self.column_names and not self._decodes_images:
                return model_input
            model_input = self._convert_frame(model_input)
        elif isinstance(model_input, np.ndarray) and model_input.dtype.kind in "biuf" and not self.column_names:
            return model_input
        items = _to_list(model_input)
        if len(self.column_names) == 1 and not self._spec.is_single_image_input:
            items = [item if isinstance(item, Mapping) else {self.column_names[0]: item} for item in items]
        return self._parse_items(items)

    def _convert_frame(self, frame: Any) -> list[Any]:
        if frame.shape[1] == 1:
            return _to_list(frame.iloc[:, 0])
        if (
            not self.column_names
            and len(self._spec.tensors) == 1
            and frame.select_dtypes(exclude=["number", "bool"]).empty
        ):
            return list(frame.to_numpy(float))
        return frame.astype(object).where(frame.notna(), None).to_dict("records")

    def _parse_items(self, items: list[Any]) -> list[Any]:
        """Convert JSON values as `trainer serve` does: base64 to images, and nested lists to arrays."""
        item_format = self._item_format
        if not (item_format and items and (self._decodes_images or item_format.is_generic)):
            return items
        if all(isinstance(item, Path | Image.Image | np.ndarray | Tensor) for item in items):
            return items
        adapter = TypeAdapter(item_format.item_type)
        parsed_items = []
        for index, item in enumerate(items):
            if self._decodes_images and isinstance(item, Mapping):
                item = {name: _read_image_object(value) for name, value in item.items()}
            try:
                parsed_items.append(adapter.validate_python(item, context={}))
            except ValidationError as error:
                hint = " To read paths, load the model with model_config={'allow_paths': True}." * self._decodes_images
                raise InputError(
                    f"Item {index}: {error.errors()[0]['msg'].removeprefix('Value error, ')}{hint}"
                ) from None
        return item_format.parse_items(parsed_items)


def _read_image_object(value: Any) -> Any:
    """Return a `Path` or a Pillow image as a file's content, and any other value unchanged."""
    if isinstance(value, Image.Image):
        file = io.BytesIO()
        ImageOps.exif_transpose(value).save(file, "TIFF")  # It stores every mode without loss.
        return file.getvalue()
    return value.read_bytes() if isinstance(value, Path) else value


def _to_list(values: Any) -> list[Any]:
    """Return the items of a column. A scalar is one item, and an array of strings or objects becomes nested lists."""
    if values is None or np.isscalar(values):
        return [values]
    is_numeric = isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
    return values.tolist() if hasattr(values, "tolist") and not is_numeric else list(values)
