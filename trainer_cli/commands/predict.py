"""`trainer predict`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from trainer_cli.commands.model_flags import ModelFlags
from trainer_cli.errors import InputError
from trainer_cli.execution.cpu.cpu_contention import monitor_cpu_contention
from trainer_cli.execution.selection import is_disabled_by_config
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.inference.prediction.predictor import PredictionRequest
from trainer_cli.inference.prediction.writers import validate_output_path
from trainer_cli.reports.metric_format import format_metric_remarks
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.tasks.metrics.probabilities import ProbabilityEvaluator
from trainer_cli.utils.log import log

# No predictor writes these, so they are rejected before the model is loaded.
_UNSUPPORTED_SUFFIXES = (".txt", ".json", ".tsv", ".xls", ".parquet", ".npz")


def write_predictions(flags: ModelFlags, request: PredictionRequest) -> None:
    """Load the model that `flags` select, and pass `request` to its task's predictor."""
    _validate_request(request)
    with open_prediction_model(flags) as model:
        model.predictor.write_predictions(request)
        _log_decision_rule(model)


def _log_decision_rule(model: LoadedModel) -> None:
    """Log how a class is selected from the probabilities, unless it is simply the most probable one."""
    forward_pass = model.model_context.forward_pass
    evaluator = forward_pass.task.build_evaluator()
    if isinstance(evaluator, ProbabilityEvaluator):
        postprocessing = forward_pass.context.postprocessing or PostprocessingParameters()
        for remark in format_metric_remarks(evaluator.describe_decision_rule(postprocessing)):
            log.info(remark)


@contextmanager
def open_prediction_model(flags: ModelFlags) -> Iterator[LoadedModel]:
    """Yield the model that `flags` select, with its `train.threads` and `share_cores` applied to this process."""
    model = flags.load_model()
    train_config = model.model_context.config.train
    if train_config.threads:
        torch.set_num_threads(train_config.threads)
    with nullcontext() if is_disabled_by_config(train_config, "share_cores") else monitor_cpu_contention():
        yield model


def _validate_request(request: PredictionRequest) -> None:
    if request.input_path and request.split:
        raise InputError(f"--split {request.split} cannot be combined with --input {request.input_path}.")
    if request.output_path is None:
        return
    suffix = request.output_path.suffix.lower()
    if suffix in _UNSUPPORTED_SUFFIXES:
        validate_output_path(request.output_path)
    if suffix == ".npy" and (request.keep_columns or request.options.keys() & {"interval", "explain"}):
        raise InputError(f"--keep, --interval and --explain need a .csv or .jsonl output; got {request.output_path}.")
