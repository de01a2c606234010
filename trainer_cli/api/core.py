"""The state of a `Model`, and its constructors."""

import copy
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from trainer_cli.api.virtual_batch import VirtualBatchStep
from trainer_cli.builders.config_helper import ConfigSource, TrainerConfigHelper
from trainer_cli.builders.data.module import DataModule
from trainer_cli.builders.model import build_initial_model, build_model_context
from trainer_cli.builders.optimizers import build_optimizer_wrappers
from trainer_cli.builders.resume.start_point import StartPoint, open_initial_model
from trainer_cli.builders.runner import build_step
from trainer_cli.checkpoint.lookup import open_saved_model
from trainer_cli.checkpoint.reader import SavedModel
from trainer_cli.config.merging import Overrides
from trainer_cli.config.schema import DEFAULT_OPTIMIZER_NAME, TrainerConfig
from trainer_cli.config.validation import validate_config
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.distributed.rendezvous import select_device
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.step import Step
from trainer_cli.errors import InputError
from trainer_cli.execution.selection import is_disabled_by_config
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.optim.fused import FusedOptimizer
from trainer_cli.optim.optimizer_wrapper import OptimizerWrapper
from trainer_cli.tasks.base import Task


class ModelCore:
    """The base class with the state that the mixins of `Model` use.

    Attributes:
        metrics: The result of the latest `evaluate` or `train`.
    """

    def __init__(
        self,
        module: nn.Module,
        optimizer: torch.optim.Optimizer | Mapping[str, Any] | str = "adamw",
        task: Task | Mapping[str, Any] | str = "classification",
        device: str | None = None,
        allow: Sequence[str] = (),
    ) -> None:
        """Wrap `module`. `optimizer` and `task` are objects, or config entries. `device=None` keeps its device.

        `allow` is the config's `train.allow`.
        """
        if not isinstance(module, nn.Module):
            raise InputError(f"`module` must be an nn.Module, but is {module!r}. For a saved model, use Model.load.")
        arguments = {"optimizer": optimizer, "task": task, "train": {"allow": list(allow)}}
        config = validate_config({key: value for key, value in arguments.items() if isinstance(value, str | Mapping)})
        module_device = next((parameter.device for parameter in module.parameters()), torch.device("cpu"))
        data = DataModule(config, ProcessGroup(select_device(device) if device else module_device))
        custom_task = task if isinstance(task, Task) else None
        self._set_loaded_model(LoadedModel(build_model_context(data, module, custom_task)))
        self._has_custom_task = custom_task is not None
        if not isinstance(optimizer, str | Mapping):
            self._optimizer_wrappers = {DEFAULT_OPTIMIZER_NAME: OptimizerWrapper(optimizer)}

    def _set_loaded_model(self, loaded_model: LoadedModel) -> Self:
        self._loaded_model = loaded_model
        self._has_custom_task = False
        self._start_point: StartPoint | None = None  # With `train.refit`, it is set until the weights change.
        self._completed_epoch_count = 0
        self._virtual_batch_multiplier = 1
        self.metrics: dict[str, float] = {}
        self.training = True
        return self

    @classmethod
    def load(
        cls, path_or_bytes: str | Path | bytes, key: bytes | None = None, device: str = "auto", trust_code: bool = False
    ) -> Self:
        """Load a checkpoint, a run's final model, or a bundle, which `key` decrypts.

        Raises `InputError` if the saved config names user code and `trust_code` is false.
        """
        saved_model = open_saved_model(path_or_bytes, key)
        config = TrainerConfigHelper.from_saved(saved_model, {"train.device": device}, trust_code).config
        loaded_model = LoadedModel.from_saved(saved_model, config, ProcessGroup(select_device(device)), trust_code)
        return cls.__new__(cls)._set_loaded_model(loaded_model)

    @classmethod
    def from_config(
        cls,
        config: TrainerConfig | ConfigSource | Sequence[ConfigSource],
        overrides: Overrides = (),
        key: bytes | None = None,
    ) -> Self:
        """Build the model that `trainer train` would start from, and fit its preprocessing on the training data."""
        sources = config.to_dict() if isinstance(config, TrainerConfig) else config
        resolved_config = TrainerConfigHelper.from_flags(sources, overrides=overrides).config
        data = DataModule(resolved_config, ProcessGroup(select_device(resolved_config.train.device)))
        start_point = StartPoint(initial_model=open_initial_model(resolved_config, key))
        context = build_initial_model(data, start_point)
        model = cls.__new__(cls)._set_loaded_model(LoadedModel(context, context.track_inference_state()))
        model._start_point = start_point if resolved_config.train.refit else None
        return model

    @classmethod
    def transfer(cls, backbone: "ModelCore | nn.Module", head: "ModelCore | nn.Module", **options: Any) -> Self:
        """Return a model that applies `head` to a frozen `backbone`. `options` are passed to the constructor.

        A backbone that is a `Model` is copied, and its input preprocessing is inherited.
        """
        backbone_module = copy.deepcopy(backbone.module) if isinstance(backbone, ModelCore) else backbone
        head_module = head.module if isinstance(head, ModelCore) else head
        module = nn.Sequential(OrderedDict(backbone=backbone_module, head=head_module))
        backbone_module.requires_grad_(False)
        model = cls(module, **options)
        model._forward_pass.modes.freeze(["backbone"] if backbone_module.state_dict() else [])
        model.training = True
        if isinstance(backbone, ModelCore):
            data = model._data
            data.config = data.config.model_copy(update={"data": backbone.config.data})
            data.pipeline = backbone._data.pipeline
            data.collator = backbone._data.collator
            data.spec = backbone._data.spec.replace(targets={})  # The new head has its own targets.
        return model

    @property
    def module(self) -> nn.Module:
        return self._forward_pass.model

    @property
    def task(self) -> Task:
        return self._forward_pass.task

    @property
    def config(self) -> TrainerConfig:
        return self._data.config

    @property
    def device(self) -> torch.device:
        return self._forward_pass.group.device

    @property
    def saved(self) -> SavedModel | None:
        """The checkpoint or bundle that the model was loaded from, if any."""
        return self._loaded_model.saved_model

    @property
    def training(self) -> bool:
        """Whether the module is in training mode, and `run_step` updates the weights."""
        return self._training

    @training.setter
    def training(self, value: bool) -> None:
        self._training = value
        self._forward_pass.modes.train(value)

    @property
    def _forward_pass(self) -> ForwardPass:
        return self._loaded_model.model_context.forward_pass

    @property
    def _data(self) -> DataModule:
        return self._loaded_model.model_context.data

    @cached_property
    def _optimizer_wrappers(self) -> dict[str, OptimizerWrapper]:
        """The optimizer wrappers, built on first use so that a model used only for inference has none."""
        wrappers = build_optimizer_wrappers(self.config, self.module, self.task)
        is_fused = self.device.type == "cpu" and not is_disabled_by_config(self.config.train, "fused_optimizer")
        for wrapper in wrappers.values():
            if isinstance(wrapper.optimizer, FusedOptimizer):
                wrapper.optimizer.set_fused(is_fused)
        return wrappers

    @property
    def _first_optimizer_wrapper(self) -> OptimizerWrapper:
        return next(iter(self._optimizer_wrappers.values()))

    @cached_property
    def _step(self) -> Step:
        multiplier = self._virtual_batch_multiplier
        if multiplier > 1:
            return VirtualBatchStep(self._forward_pass, self._optimizer_wrappers, self.config.train, multiplier)
        return build_step(self.config, self._forward_pass, self._optimizer_wrappers)

    @contextmanager
    def _use_training_weights(self) -> Iterator[None]:
        """Prepare the optimizers for updates in the block. Outside it, the module has a schedule-free one's average."""
        for wrapper in self._optimizer_wrappers.values():
            wrapper.set_training_mode(True)
            wrapper.propagate_first_group_edits()
        try:
            yield
        finally:
            for wrapper in self._optimizer_wrappers.values():
                wrapper.set_training_mode(False)

    def _reset_step(self) -> None:
        """Apply any gradients that a virtual batch has accumulated. The next use builds a new step."""
        self._flush_virtual_batch()
        vars(self).pop("_step", None)

    def _flush_virtual_batch(self) -> None:
        step = vars(self).get("_step")
        if isinstance(step, VirtualBatchStep):
            with self._use_training_weights():
                step.flush()

    def _discard_postprocessing(self) -> None:
        """Clear the fitted thresholds, temperatures and intervals, which a weight update invalidates."""
        self._forward_pass.context.postprocessing = None
        self._loaded_model.validated_model = None
        self._start_point = None
