"""Writing an MLflow model: a bundle, the code that loads it, and its requirements. It contains no pickle."""

import json
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any

import trainer_cli
from trainer_cli.builders.config_helper import TrainerConfigHelper
from trainer_cli.checkpoint.reader import SavedModel
from trainer_cli.inference.export.bundle import export_bundle
from trainer_cli.inference.export.mlflow import pyfunc
from trainer_cli.inference.export.mlflow.requirements import list_requirements
from trainer_cli.inference.export.mlflow.user_files import copy_option_files, copy_user_code, list_user_modules
from trainer_cli.inference.export.result import ExportResult
from trainer_cli.inference.held_out import ensure_postprocessing
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.inference.prediction.request_options import list_available_options, list_request_options
from trainer_cli.utils.extras import import_optional, record_optional_imports

_DATA_TYPES = {bool: "boolean", int: "long", float: "double", str: "string"}
_INPUT_OPTION_NAMES = ("prompt",)  # On the command line, these replace the input.


def export_mlflow(model: LoadedModel, directory: Path) -> ExportResult:
    """Fill the empty `directory`. Raises `InputError` if the model could not be rebuilt in another process."""
    mlflow = import_optional("mlflow", "MLflow export", "mlflow pandas")
    import_optional("pandas", "MLflow export")
    ensure_postprocessing(model)
    option_names = list_available_options(model.predictor)
    data_directory = directory / "data"
    data_directory.mkdir()
    result = export_bundle(model, data_directory / pyfunc.BUNDLE_FILE)
    module_names = list_user_modules(model)
    source_files = copy_user_code(module_names, directory / "code")
    package_directory = Path(trainer_cli.__file__).parent
    ignore = shutil.ignore_patterns("__pycache__", "demo")
    shutil.copytree(package_directory, directory / "code" / package_directory.name, ignore=ignore)
    settings = pyfunc.LoaderSettings(
        imports=module_names,
        source_files=source_files,
        option_files=copy_option_files(model.model_context.config, data_directory),
    )
    (data_directory / pyfunc.SETTINGS_FILE).write_text(json.dumps(settings._asdict(), indent=1), encoding="utf-8")

    with record_optional_imports() as optional_modules:
        exported_model = pyfunc.load_exported_model(data_directory, "cpu")
        signature = _build_signature(mlflow, pyfunc.PyfuncModel(exported_model), option_names)
    requirements = list_requirements(exported_model, {*optional_modules, *module_names})
    with tempfile.TemporaryDirectory() as scratch_directory, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*input example")  # An example would be a row of the training data.
        # MLflow writes only to an empty directory, and would copy the bundle.
        mlflow.pyfunc.save_model(
            scratch_directory,
            loader_module=pyfunc.__name__,
            pip_requirements=requirements,
            signature=signature,
            model_config=pyfunc.DEFAULT_MODEL_CONFIG,
            metadata={"trainer_version": trainer_cli.__version__},
        )
        mlflow_model = mlflow.models.Model.load(scratch_directory)
        for name in ("requirements.txt", "conda.yaml", "python_env.yaml"):
            shutil.copy(Path(scratch_directory, name), directory)
    mlflow_model.flavors[mlflow.pyfunc.FLAVOR_NAME] |= {mlflow.pyfunc.CODE: "code", mlflow.pyfunc.DATA: "data"}
    mlflow_model.model_size_bytes = sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())
    mlflow_model.save(str(directory / "MLmodel"))
    return result


def export_checkpoint(saved_model: SavedModel, directory: Path) -> None:
    """Load a checkpoint of the current process's run on the CPU, and export it to the empty `directory`."""
    config = TrainerConfigHelper.from_saved(saved_model, {"train.device": "cpu"}, trust_code=True).config
    export_mlflow(
        LoadedModel.from_saved(saved_model, config, pyfunc.build_process_group("cpu"), trust_code=True), directory
    )


def _build_signature(mlflow: Any, model: pyfunc.PyfuncModel, option_names: list[str]) -> Any:
    """Return a signature that enforces no input type, since the model's own rules parse each value."""
    types = mlflow.types
    any_type = types.schema.AnyType()
    column_names = model.column_names if len(model.column_names) > 1 else []  # One column may also be a bare list.
    inputs = [types.ColSpec(any_type, name) for name in column_names]
    outputs = [
        types.ColSpec(_DATA_TYPES.get(type(values[0]), any_type), name)
        for name, values in model.predict_example().items()
    ]
    parameters = [
        types.ParamSpec(option.name, _DATA_TYPES[option.value_type], None)
        if option.value_type in _DATA_TYPES
        else types.ParamSpec(option.name, "string", [], (-1,))
        for option in list_request_options(option_names)
        if option.name not in _INPUT_OPTION_NAMES
    ]
    return mlflow.models.ModelSignature(
        inputs=types.Schema(inputs) if inputs else None,
        outputs=types.Schema(outputs),
        params=types.ParamSchema(parameters) if parameters else None,
    )
