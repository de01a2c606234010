"""The JSON file beside an exported graph: how to prepare its inputs and decode its outputs without this package."""

import math
from typing import Any

from torch import nn

from trainer_cli import registry
from trainer_cli.data.schema import TensorSpec
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.state.settings import get_scalar_settings
from trainer_cli.tasks.base import has_custom_decode
from trainer_cli.tasks.metrics.multi_label import MultiLabelEvaluator
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.tasks.metrics.probabilities import ProbabilityEvaluator
from trainer_cli.tasks.regression import Regression

_INVERSE_LINKS = {"identity": "{}", "log": "exp({})", "logit": "sigmoid({})"}


def build_description(model: LoadedModel) -> dict[str, Any]:
    """Return the model's inputs, outputs, labels, preprocessing and decoding rule, as JSON-serializable values."""
    spec = model.model_context.data.spec
    target_metadata: dict[str, Any] = {}
    for name, encoder in spec.targets.items():
        target_metadata |= encoder.get_export_metadata(name)
    output_specs = model.infer_output_specs(spec.tensors, for_export=True)
    description = {
        "task": model.model_context.config.task.type,
        "inputs": [tensor.model_dump() | {"shape": (None, *tensor.shape[1:])} for tensor in spec.tensors],
        "outputs": [tensor.model_dump() for tensor in output_specs],
        "labels": target_metadata.get("labels"),
        "target": target_metadata.get("target"),
        "preprocessing": _describe_preprocessing(model),
    }
    task = model.model_context.forward_pass.task
    if has_custom_decode(task):  # A base class's rule would not reproduce its predictions.
        return description
    if isinstance(task, Regression):
        return description | _describe_regression_decoding(task)
    evaluator = task.build_evaluator()
    if isinstance(evaluator, ProbabilityEvaluator):
        return description | {"decoding": _describe_probability_decoding(task, evaluator, output_specs[0])}
    return description


def _describe_preprocessing(model: LoadedModel) -> dict[str, Any]:
    data = model.model_context.data
    source_type = ""
    if data.config.data.train:
        source_type = data.config.data.train.type if model.reads_files else "dataset"
    stages = data.pipeline.drop_training_ops().drop_debug_ops().ops
    preprocessing: dict[str, Any] = {
        "source": source_type,
        "ops": [{"type": stage.name.partition("#")[0], **get_scalar_settings(vars(stage.op))} for stage in stages],
    }
    for manifest in registry.MANIFESTS:
        for path in manifest.commands.preprocessing_describers:
            preprocessing |= registry.load_attribute(path)(data.spec)
    for name, encoder in data.spec.inputs.items():
        for key, value in encoder.get_export_metadata(name).items():
            previous_value = preprocessing.get(key)
            if previous_value is None:
                preprocessing[key] = value
            else:
                preprocessing[key] = previous_value + value if isinstance(value, list) else previous_value | value
    return preprocessing


def _describe_regression_decoding(task: Regression) -> dict[str, Any]:
    transform = task.transform
    rule = f"prediction = {_INVERSE_LINKS[transform.link].format('output * std + mean')}"
    if transform.shift:
        rule += " - shift"
    target: dict[str, Any] = {"mean": transform.mean, "std": transform.std}
    if transform.link != "identity":
        target["shift"] = transform.shift
    return {"target": target, "decoding": {"rule": rule}}


def _describe_probability_decoding(
    task: Any, evaluator: ProbabilityEvaluator, output_spec: TensorSpec
) -> dict[str, Any]:
    is_multi_label = isinstance(evaluator, MultiLabelEvaluator)
    threshold = evaluator.get_threshold(task.postprocessing)
    if threshold is not None:
        subject = "each label" if is_multi_label else "`positive`"
        decision_rule = f"Predict {subject} if its probability is at least `threshold`."
    elif is_multi_label:
        decision_rule = "Predict each label whose output is above 0."
    else:
        decision_rule = "Predict the label with the largest output."
    rule = f"probabilities = {'sigmoid' if is_multi_label else 'softmax'}(output * scale + offsets). {decision_rule}"
    outputs_probabilities = isinstance(task.criterion, nn.BCELoss)
    if not is_multi_label and math.prod(size or 1 for size in output_spec.shape[1:]) == 1:
        two_logits = "[log(1 - output), log(output)]" if outputs_probabilities else "[0, output]"
        rule = f"First expand the single output to two logits, ordered as `labels`: output = {two_logits}. Then {rule}"
    elif is_multi_label and outputs_probabilities:
        rule = f"First compute output = log(output / (1 - output)). Then {rule}"
    calibration = task.postprocessing if task.calibrate else PostprocessingParameters()
    decoding = {"rule": rule, "scale": calibration.scale, "offsets": calibration.offsets or 0.0, "threshold": threshold}
    binary_classes = getattr(evaluator, "binary_classes", None)
    if binary_classes:
        decoding["positive"] = evaluator.labels[binary_classes.positive]
    return decoding
