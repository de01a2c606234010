"""Exporting a model as a pt2 or ONNX graph, which is compared with the live model before it is published."""

import contextlib
import io
import logging
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from trainer_cli.builders.components import move_task_to_device
from trainer_cli.errors import InputError, RunError
from trainer_cli.inference.export.description import build_description
from trainer_cli.inference.export.result import ExportResult, format_output_distance
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.inference.signature import build_batch_from_tensors, build_example_tensors
from trainer_cli.manifest import ONNX_PACKAGES
from trainer_cli.state.snapshot import rollback_changes
from trainer_cli.tasks.base import Task, iterate_task_modules
from trainer_cli.utils.extras import import_optional

_OPSET_VERSION = 20  # The first opset with regular expressions, which --raw requires.
_VERIFICATION_BATCH_SIZES = (1, 3, 8)


class _ExportWrapper(nn.Module):
    """Wraps a model and its task as a module that takes positional tensors, in the order of the model's inputs."""

    def __init__(
        self, module: nn.Module, task: Task, build_batch: Callable[..., Any], postprocess: Callable[..., Any]
    ) -> None:
        super().__init__()
        self.module = module
        self.run_task = task.forward
        self.build_batch = build_batch
        self.postprocess = postprocess
        task_modules = (value for _, value in iterate_task_modules(task) if isinstance(value, nn.Module))
        self.task_modules = nn.ModuleList(task_modules)

    def forward(self, *inputs: Tensor) -> Any:
        return self.postprocess(self.run_task(self.module, self.build_batch(inputs)))


def export_pt2(model: LoadedModel, path: Path) -> ExportResult:
    """Write a verified `torch.export` program."""
    return ExportResult(format_output_distance(write_verified_graph(model, path, "pt2")), build_description(model))


def export_onnx(model: LoadedModel, path: Path) -> ExportResult:
    """Write a verified ONNX graph."""
    return ExportResult(format_output_distance(write_verified_graph(model, path, "onnx")), build_description(model))


def write_verified_graph(
    model: LoadedModel, path: Path, format: str, postprocess: Callable[..., Any] | None = None
) -> float:
    """Write the model as a `pt2` or `onnx` graph, and return the largest difference between their outputs.

    `postprocess` maps the model's outputs to the graph's. Raise `RunError` if torch cannot export the model, or if
    the outputs differ by more than rounding.
    """
    forward_pass = model.model_context.forward_pass
    spec = model.model_context.data.spec
    if format == "onnx":
        for package in ONNX_PACKAGES:
            import_optional(package, "ONNX export", " ".join(ONNX_PACKAGES))
    if not spec.tensors:
        raise InputError(f"Cannot export format='{format}' without input shapes. Call `resize` or `predict` first.")
    input_specs = [tensor.model_copy(update={"shape": (None, *tensor.shape[1:])}) for tensor in spec.tensors]
    input_names = [tensor.name for tensor in input_specs]
    output_names = None
    if not postprocess:
        output_names = [tensor.name for tensor in model.infer_output_specs(input_specs, for_export=True)]
    dynamic_axes = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis, size in enumerate(tensor.shape) if not size} for tensor in input_specs
    )
    build_inputs = partial(build_example_tensors, spec, input_specs)
    build_batch = partial(build_batch_from_tensors, spec, input_specs)
    # Not every module can be copied, so the live one is moved to the CPU and traced, and then rolled back.
    with rollback_changes({"model": forward_pass.model, "task": forward_pass.task}), forward_pass.use_evaluation_mode():
        move_task_to_device(forward_pass.task, torch.device("cpu"))
        convert_outputs = postprocess or forward_pass.task.get_exported_outputs
        wrapper = _ExportWrapper(forward_pass.model.cpu(), forward_pass.task, build_batch, convert_outputs)
        wrapper.training = False
        wrapper.task_modules.training = False
        try:
            with _suppress_exporter_output():
                program = torch.export.export(wrapper, build_inputs(2), dynamic_shapes=(dynamic_axes,))
                if format == "onnx":
                    run_graph = _save_onnx(program, path, input_names, output_names)
                else:
                    run_graph = _save_pt2(program, path)
        except Exception as error:  # The exporters' errors share no base class.
            raise RunError(f"torch cannot export this model: {_describe_export_error(error)}") from None
        return max(
            _compare_outputs(wrapper, run_graph, build_inputs, batch_size, floats_only=postprocess is not None)
            for batch_size in _VERIFICATION_BATCH_SIZES
        )


def _describe_export_error(error: Exception) -> str:
    first_line = (str(error).strip() or type(error).__name__).splitlines()[0]
    if first_line.startswith("Constraints violated"):
        return "its code fixes the batch size, as `len(x)` and `int(...)` do. Use `x.shape[0]` instead."
    return first_line


@torch.no_grad()
def _compare_outputs(
    wrapper: nn.Module,
    run_graph: Callable[..., Any],
    build_inputs: Callable[[int], tuple[Tensor, ...]],
    batch_size: int,
    floats_only: bool,
) -> float:
    max_difference = 0.0
    expected_outputs = _flatten_outputs(wrapper(*build_inputs(batch_size)))
    try:
        actual_outputs = _flatten_outputs(run_graph(*build_inputs(batch_size)))
    except Exception as error:
        raise RunError(f"The exported model fails at batch size {batch_size}, so it was not written: {error}") from None
    for expected, actual in zip(expected_outputs, actual_outputs, strict=True):
        if floats_only and not expected.is_floating_point():  # Rounding can change the argmax of nearly equal logits.
            continue
        tolerance = 1e-4 * max(1, expected.abs().max().item())
        if expected.shape != actual.shape or not torch.allclose(expected, actual, rtol=1e-3, atol=tolerance):
            raise RunError(
                f"The exported model's outputs differ from the live model's at batch size {batch_size}, "
                "so it was not written."
            )
        max_difference = max(max_difference, (expected.double() - actual.double()).nan_to_num().abs().max().item())
    return max_difference


def _flatten_outputs(outputs: Any) -> list[Tensor]:
    return [torch.as_tensor(output) for output in tree_leaves(outputs)]


def _save_pt2(program: torch.export.ExportedProgram, path: Path) -> Callable[..., Any]:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It contains local paths and source lines.
    with path.open("w+b") as file:
        torch.export.save(program, file)
        file.seek(0)
        return torch.export.load(file).module()


def _save_onnx(
    program: torch.export.ExportedProgram, path: Path, input_names: list[str], output_names: list[str] | None
) -> Callable[..., Any]:
    onnx_program: Any = torch.onnx.export(
        program,
        input_names=input_names,
        output_names=output_names,
        opset_version=_OPSET_VERSION,
        dynamo=True,
        verbose=False,
    )
    onnx_program.rename_axes({onnx_program.model.graph.inputs[0].shape[0]: "batch"})
    for node in onnx_program.model.graph.all_nodes():
        node.metadata_props.clear()
    onnx_program.save(path)
    session = import_optional("onnxruntime", "ONNX export").InferenceSession(path, providers=["CPUExecutionProvider"])

    def run_graph(*inputs: Tensor) -> Any:
        return session.run(None, {name: tensor.numpy() for name, tensor in zip(input_names, inputs, strict=True)})

    return run_graph


@contextlib.contextmanager
def _suppress_exporter_output() -> Iterator[None]:
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(logging.NOTSET)
