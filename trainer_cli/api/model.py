"""The `Model` class."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer_cli.api.named_tensors import replace_gradients, replace_weights
from trainer_cli.api.prediction import PredictionMixin
from trainer_cli.api.training import TrainingMixin
from trainer_cli.checkpoint.weights import get_model_weights
from trainer_cli.data.schema import TensorSpec
from trainer_cli.errors import InputError
from trainer_cli.inference.export.formats import export_model, select_exporter
from trainer_cli.inference.signature import TensorSpecList
from trainer_cli.storage.paths import to_path
from trainer_cli.utils.log import log


class Model(PredictionMixin, TrainingMixin):
    """A module with its task, optimizer and preprocessing."""

    @staticmethod
    def supports(device: str = "cpu", format: str = "checkpoint") -> bool:
        """Return whether `device` is available, and `format` is supported and has its packages installed."""
        try:
            packages = () if format == "checkpoint" else select_exporter(format, {}).required_packages
        except InputError:
            return False
        device_type, _, index = str(device).partition(":")
        has_gpu = device_type == "cuda" and int(index or 0) < torch.cuda.device_count()
        return (has_gpu or device_type in ("cpu", "auto")) and all(map(importlib.util.find_spec, packages))

    def export(
        self,
        path: str | Path,
        format: str | None = None,
        key: bytes | None = None,
        raw: bool = False,
        dtype: str | None = None,
    ) -> None:
        """Write the model to `path`, whose suffix is the default `format`.

        `key` encrypts a bundle. With `raw`, an ONNX file takes a table's unprocessed columns. `dtype` is that of the
        weights in the formats `gguf` and `huggingface`.
        """
        format = format or Path(path).suffix.removeprefix(".")
        result = export_model(self._loaded_model, to_path(path), format, key, raw=raw, dtype=dtype)
        if result.distance:
            log.info(f"Distance of {path} from the live model: {result.distance}.")

    @property
    def inputs(self) -> TensorSpecList:
        """Each input's name, shape and dtype. Without a config, they are known after the first batch or `resize`."""
        return TensorSpecList(self._data.spec.tensors)

    @property
    def outputs(self) -> TensorSpecList:
        """Each output's name, shape and dtype, from a forward pass on inputs of the declared shapes."""
        return TensorSpecList(self._loaded_model.infer_output_specs(self.inputs) if self.inputs else [])

    def resize(self, shapes: Mapping[str, Sequence[int | None]] | Sequence[Any]) -> None:
        """Declare new input shapes, including the batch dimension: by name, in order, or as a single shape.

        Raises `InputError`, and changes nothing, if the model fails on inputs of these shapes.
        """
        input_specs = self.inputs or TensorSpecList([TensorSpec(name="input", shape=(), dtype="float32")])
        if not isinstance(shapes, Mapping):
            shape_list = shapes if isinstance(shapes[0], Sequence) else [shapes]
            shapes = dict(zip((spec.name for spec in input_specs), shape_list, strict=True))
        new_shapes = {input_specs[name].name: tuple(shape) for name, shape in shapes.items()}
        new_specs = [spec.model_copy(update={"shape": new_shapes.get(spec.name, spec.shape)}) for spec in input_specs]
        self._loaded_model.infer_output_specs(new_specs)
        self._data.spec = self._data.spec.replace(tensors=new_specs)

    def weights(self) -> dict[str, Tensor]:
        """Return copies of the parameters and buffers."""
        return {
            name: weight.detach().clone(memory_format=torch.contiguous_format)
            for name, weight in get_model_weights(self.module).items()
        }

    def update_weights(self, named: Mapping[str, Any], allow_reshape: bool = False) -> None:
        """Replace the `named` parameters and buffers. On an `InputError`, nothing is changed."""
        optimizer_wrappers = vars(self).get("_optimizer_wrappers", {}).values()
        validate_reshape = (lambda: self.outputs) if allow_reshape else None
        if replace_weights(self.module, named, optimizer_wrappers, validate_reshape):
            self._loaded_model.state = None  # The config no longer describes the module.
        self._discard_postprocessing()

    def gradients(self) -> dict[str, Tensor]:
        """Return copies of the latest step's gradients. Before the first step they are zeros."""
        return {
            name: torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
            for name, parameter in self.module.named_parameters()
            if parameter.requires_grad
        }

    def apply_gradients(self, named: Mapping[str, Any]) -> None:
        """Run one optimizer step with the `named` gradients. Other parameters are not updated."""
        replace_gradients(self.module, named)
        self._discard_postprocessing()
        with self._use_training_weights():
            for wrapper in self._optimizer_wrappers.values():
                wrapper.clip_gradients()
                wrapper.step()

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        """The optimizer, or the first of several."""
        return self._first_optimizer_wrapper.optimizer

    @property
    def optimizer_params(self) -> dict[str, Any]:
        """The hyperparameters of `optimizer`. Assigning a mapping changes only the keys that it has."""
        return self._first_optimizer_wrapper.get_options()

    @optimizer_params.setter
    def optimizer_params(self, values: Mapping[str, Any]) -> None:
        self._first_optimizer_wrapper.set_options(values)

    @property
    def learning_rate(self) -> float:
        return self.optimizer_params["lr"]

    @learning_rate.setter
    def learning_rate(self, value: float) -> None:
        self.optimizer_params = {"lr": value}
