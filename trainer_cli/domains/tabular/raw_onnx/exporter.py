"""Export of one ONNX file that maps a table's raw columns to predictions, with pre- and postprocessing inside."""

import datetime
import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.tables.missing_values import MissingValues
from trainer_cli.data.tables.value_formats import DURATION_UNITS
from trainer_cli.domains.tabular.encoders.categories import CategoryEncoder
from trainer_cli.domains.tabular.encoders.dates import DateEncoder
from trainer_cli.domains.tabular.encoders.numbers import Feature, NumberEncoder
from trainer_cli.domains.tabular.raw_onnx.categories import build_category_codes, escape_pattern
from trainer_cli.domains.tabular.raw_onnx.dates import build_date_features
from trainer_cli.domains.tabular.raw_onnx.node_builder import NodeBuilder
from trainer_cli.errors import InputError, RunError
from trainer_cli.inference.export.graph import write_verified_graph
from trainer_cli.inference.export.result import ExportResult, format_output_distance
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.tasks.base import has_custom_decode
from trainer_cli.tasks.metrics.evaluator import SplitEvaluator
from trainer_cli.tasks.supervised import flatten_rows
from trainer_cli.utils.extras import import_optional
from trainer_cli.utils.log import set_terminal_log_level

_OUTPUT_NAMES = ("prediction", "probabilities")
_VERIFICATION_ROWS = 64


def write_raw_graph(model: LoadedModel, path: Path) -> ExportResult:
    """Write the graph to `path`, and verify it against `model` on synthetic rows.

    Raises InputError if the preprocessing or the task cannot be expressed in ONNX, and RunError if verification fails.
    """
    task = model.model_context.forward_pass.task
    spec = model.model_context.data.spec
    _check_preprocessing_is_exportable(model)
    evaluator = _build_evaluator(model)
    write_verified_graph(
        model, path, "onnx", postprocess=lambda outputs: _postprocess_outputs(task, evaluator, outputs)
    )
    onnx = import_optional("onnx", "ONNX export")
    onnx_model = onnx.compose.add_prefix(onnx.load(path), "model/")
    labels = getattr(evaluator, "labels", None)
    source_config = next(iter(model.model_context.config.data.get_sources().values()), None)
    missing_values = MissingValues(source_config.options.get("missing_values") if source_config else None)
    _prepend_preprocessing(onnx_model.graph, spec, missing_values)
    _append_label_lookup(onnx_model.graph, labels if spec.classes else None)
    onnx.save(onnx_model, path)
    max_difference = _verify_graph(model, path, evaluator)
    description = {
        "task": model.model_context.config.task.type,
        "inputs": [_describe_input(name, encoder) for name, encoder in spec.inputs.items()],
        "outputs": [output.name for output in onnx_model.graph.output],
        "labels": labels,
    }
    return ExportResult(format_output_distance(max_difference), description)


def _check_preprocessing_is_exportable(model: LoadedModel) -> None:
    data = model.model_context.data
    if not data.spec.get_used_columns():
        raise _build_unsupported_error("inputs other than a table's columns")
    for name, encoder in data.spec.inputs.items():
        if type(encoder) not in (NumberEncoder, DateEncoder, CategoryEncoder):
            raise _build_unsupported_error(f"the column '{name}', which is not a number, date or category")
    ops = data.pipeline.drop_training_ops().drop_debug_ops().ops
    if ops:
        raise _build_unsupported_error(f"the op {ops[0].name}")
    for name in data.spec.inputs:
        if name in _OUTPUT_NAMES:
            raise _build_unsupported_error(f"a column named '{name}', since an output has that name")


def _build_evaluator(model: LoadedModel) -> SplitEvaluator:
    data = model.model_context.data
    task = model.model_context.forward_pass.task
    if len(data.spec.tensors) == 1:
        example = torch.zeros(2, *data.spec.input_shape, device=data.group.device)
        task.record_output_shape(model.compute_outputs({"input": example}))
    evaluator = task.build_evaluator()
    if not evaluator or has_custom_decode(task):
        raise _build_unsupported_error(f"the decoding of the task {type(task).__name__}")
    return evaluator


def _build_unsupported_error(feature: str) -> InputError:
    return InputError(f"--raw does not support {feature}. Export without --raw, or as a bundle.")


def _postprocess_outputs(task: Any, evaluator: SplitEvaluator, outputs: Tensor) -> tuple[Tensor, ...]:
    """Return the graph's outputs, in the order of `_OUTPUT_NAMES`. Regression has only the first."""
    if task.get_target_transform() is not None:
        prediction = evaluator.postprocess_outputs(flatten_rows(outputs), task.postprocessing).prediction
        return (prediction[:, 0] if prediction.shape[1] == 1 else prediction,)
    prediction, probabilities = evaluator.postprocess_outputs(task.compute_logits(outputs), task.postprocessing)
    assert probabilities is not None
    return prediction, probabilities.float()


def _prepend_preprocessing(graph: Any, spec: DataSpec, missing_values: MissingValues) -> None:
    """Replace the graph's one input with an input for each column, and the nodes that encode them."""
    builder = NodeBuilder("preprocessing/")
    features = [
        builder.Unsqueeze(feature, [1])
        for name in spec.get_column_ranges()
        for feature in _build_column_features(builder, name, spec.inputs[name], missing_values)
    ]
    model_input = graph.input.pop()
    builder.Cast(builder.Concat(*features, axis=1), to=model_input.type.tensor_type.elem_type, output=model_input.name)
    batch_dimension = model_input.type.tensor_type.shape.dim[0].dim_param
    dtypes = builder.onnx.TensorProto
    for name, encoder in spec.inputs.items():
        dtype = dtypes.DOUBLE if isinstance(encoder, NumberEncoder) else dtypes.STRING
        graph.input.append(builder.onnx.helper.make_tensor_value_info(name, dtype, [batch_dimension]))
    nodes = [*builder.nodes, *graph.node]
    del graph.node[:]
    graph.node.extend(nodes)
    graph.initializer.extend(builder.constants)


def _append_label_lookup(graph: Any, labels: list[Any] | None) -> None:
    """Name the graph's outputs and, if there are `labels`, map the predicted class index to its label."""
    builder = NodeBuilder("decoding/")
    for output, name in zip(graph.output, _OUTPUT_NAMES, strict=False):
        if name == "prediction" and labels:
            has_one_type = len(set(map(type, labels))) == 1
            builder.Gather(np.array(labels if has_one_type else list(map(str, labels))), output.name, output=name)
            output.type.tensor_type.elem_type = builder.constants[-1].data_type
        else:
            builder.Identity(output.name, output=name)
        output.name = name
    graph.node.extend(builder.nodes)
    graph.initializer.extend(builder.constants)


def _clear_missing_values(builder: NodeBuilder, name: str, is_numeric: bool, missing_values: MissingValues) -> str:
    """Return the input `name` with NaN or "" in place of the source's `missing_values`."""
    values = name
    if is_numeric:
        for number in missing_values.get_numbers(name):
            values = builder.Where(builder.Equal(values, number), np.nan, values)
    elif missing_values.get_texts(name):
        patterns = [escape_pattern(text) for text in missing_values.get_texts(name)]
        integers = [int(number) for number in missing_values.get_numbers(name) if number.is_integer()]
        patterns += [rf"{'-' if integer < 0 else ''}0*{abs(integer)}(?:\.0*)?" for integer in integers]
        is_missing = builder.RegexFullMatch(name, pattern=f"(?i) *(?:{'|'.join(patterns)}) *")
        values = builder.Where(is_missing, np.array([""]), name)
    return values


def _build_column_features(builder: NodeBuilder, name: str, encoder: Any, missing_values: MissingValues) -> list[str]:
    values = _clear_missing_values(builder, name, isinstance(encoder, NumberEncoder), missing_values)
    if isinstance(encoder, CategoryEncoder):
        return [builder.add_cast(build_category_codes(builder, values, encoder), "DOUBLE")]
    if isinstance(encoder, DateEncoder):
        raw_features = build_date_features(builder, values, name, encoder)
    else:
        minimum, maximum = encoder.bounds or (-np.finfo(float).max, np.finfo(float).max)
        is_present = builder.And(builder.GreaterOrEqual(values, minimum), builder.LessOrEqual(values, maximum))
        raw_features = {
            "value": builder.Where(is_present, values, np.nan),
            "missing": builder.add_cast(builder.Not(is_present), "DOUBLE"),
        }
    return [_build_standardization(builder, raw_features[feature.part], feature) for feature in encoder.features]


def _build_standardization(builder: NodeBuilder, values: str, feature: Feature) -> str:
    imputed_values = builder.Where(builder.IsNaN(values), feature.fill, values)
    return builder.Div(builder.Sub(imputed_values, feature.mean), feature.std)


def _describe_input(name: str, encoder: Encoder) -> dict[str, Any]:
    if isinstance(encoder, NumberEncoder):
        description = "NaN for a missing value" + ("; 12% is 0.12" if encoder.unit == "%" else "")
        if encoder.unit in DURATION_UNITS:
            description += "; a duration in days"
        return {"name": name, "shape": [None], "dtype": "float64", "note": description}
    description = "any text"
    if isinstance(encoder, DateEncoder):
        example = {"day_first": ", 31/01/2024", "month_first": ", 01/31/2024"}.get(encoder.date_order or "", "")
        description = f"2024-01-31{example}, 31.1.2024 or 31 Jan 2024, with or without a time"
    return {"name": name, "shape": [None], "dtype": "string", "note": f"{description}; empty for a missing value"}


def _generate_column(encoder: Any, generator: np.random.Generator) -> np.ndarray:
    """Return values from the training distribution, with one missing value and, for categories, an unknown one."""
    if isinstance(encoder, CategoryEncoder):
        variants = [variant for category in encoder.categories for variant in (category, f" {category.upper()} ")]
        samples = generator.choice(np.array(variants or [""], object), _VERIFICATION_ROWS - 2)
        return np.array(["", "a value that is new", *samples], object)
    feature = encoder.features[0]
    values = generator.choice(feature.quantiles, _VERIFICATION_ROWS - 1) * feature.std + feature.mean
    if isinstance(encoder, NumberEncoder):
        return np.array([np.nan, *(float(f"{value:.5g}") for value in values)])
    timestamps = [datetime.datetime(1970, 1, 1) + datetime.timedelta(minutes=round(days * 1440)) for days in values]
    return np.array(["", *map(str, timestamps)], object)


def _verify_graph(model: LoadedModel, path: Path, evaluator: SplitEvaluator) -> float:
    """Return the largest difference between the outputs of the graph at `path` and those of `model`."""
    forward_pass = model.model_context.forward_pass
    generator = np.random.default_rng(0)
    columns = {
        name: _generate_column(encoder, generator) for name, encoder in model.model_context.data.spec.inputs.items()
    }
    rows = zip(*(values.tolist() for values in columns.values()), strict=True)
    items = [dict(zip(columns, row, strict=True)) for row in rows]
    with set_terminal_log_level(logging.ERROR):
        loader = model.build_rows_loader(model.encode_items(items))
        outputs = torch.cat([batch_outputs for _, batch_outputs in model.iterate_outputs(loader)])
    expected = _postprocess_outputs(forward_pass.task, evaluator, outputs)[-1].cpu().numpy()
    session = import_optional("onnxruntime", "ONNX export").InferenceSession(path, providers=["CPUExecutionProvider"])
    actual = session.run(None, columns)[-1].reshape(expected.shape)
    tolerance = 1e-3 if forward_pass.precision == "fp32" else 5e-2
    max_difference = float(np.abs(actual - expected).max())
    if not np.allclose(actual, expected, rtol=tolerance, atol=tolerance * np.abs(expected).max()):
        raise RunError(
            f"The exported graph's outputs differ from the model's by up to {max_difference:.3g} "
            f"(relative tolerance {tolerance:g}), so it was not written. Export without --raw, or as a bundle."
        )
    return max_difference
