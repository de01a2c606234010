"""The `Task` interface, and functions that inspect a task."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from trainer_cli.data.batch import TARGET_KEYS, Batch, count_rows
from trainer_cli.data.head_spec import HeadSpec, infer_head_spec
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.errors import InputError
from trainer_cli.tasks.metrics.base import Metric
from trainer_cli.tasks.model_call import call_model, extract_logits, extract_model_loss, record_to_dict
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.randomness import derive_seed, fork_global_rngs

if TYPE_CHECKING:
    from trainer_cli.config.schema import Component, Direction
    from trainer_cli.data.loaders.base import Loader
    from trainer_cli.data.sources.base import Source
    from trainer_cli.distributed.process_group import ProcessGroup
    from trainer_cli.engine.forward import ForwardPass
    from trainer_cli.engine.hook import Hook
    from trainer_cli.engine.reference_model import ReferenceModel
    from trainer_cli.engine.step import Step
    from trainer_cli.inference.loaded_model import LoadedModel  # type: ignore[import-not-found, unused-ignore]
    from trainer_cli.inference.prediction.predictor import Predictor
    from trainer_cli.tasks.metrics.evaluator import SplitEvaluator
    from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
    from trainer_cli.tasks.metrics.predictions import Predictions
    from trainer_cli.tasks.target_transform import TargetTransform

DRY_RUN_ROW_COUNT = 2  # The rows that the built-in tasks keep in `shorten_dry_run_batch`.

Losses = Tensor | Mapping[str, Any]  # A mapping contains `loss`, and other scalars to log.


@dataclass
class LossOnlyOutput:
    """Replaces outputs that were never materialized in full. A built-in task can derive its metrics from the loss."""

    loss: Tensor


@dataclass
class TaskContext:
    """The run state that the engine exposes to a task. Checkpoints do not include it."""

    step: int = 0
    epoch: int = 0
    group: ProcessGroup | None = None
    forward_pass: ForwardPass | None = None
    reference: ReferenceModel | None = None  # Set if the task has `uses_reference`.
    build_pretrained_model: Callable[[], nn.Module] | None = None  # Loads `model.name` again, for a baseline.
    is_evaluating: bool = False
    is_dry_run: bool = False  # Whether the results of the current pass will be discarded.
    is_dummy_batch: bool = False  # Whether this rank has no rows, and runs a dummy batch to join the collectives.
    has_gathered: bool = False
    is_resampled: bool = False  # Whether a sampler draws some samples more often than others.
    sample_count: int | None = None  # The size of the split that is being evaluated.
    postprocessing: PostprocessingParameters | None = None  # Fitted on held-out rows, for the current weights.
    auxiliary_models: dict[str, nn.Module] | None = None  # None until they are built.


class _ContextAttribute:
    """Reads a field of the context. Unlike a property, it lets a subclass set an attribute of the same name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, task: Task | None, owner: type | None = None) -> Any:
        return self if task is None else getattr(task._context, self.name)


class _AuxiliaryModelsAttribute:
    """Builds the auxiliary models on first access, so that prediction does not need their files."""

    def __get__(self, task: Task | None, owner: type | None = None) -> Any:
        if task is None:
            return self
        context = task._context
        if context.auxiliary_models is None:
            if context.group is None:
                raise InputError(
                    f"{type(task).__name__}.auxiliary_models is not available before the task is attached to a model. "
                    "Read it in `prepare_batch`, `forward` or `loss`, not in the constructor."
                )
            device = context.group.device
            context.auxiliary_models = {name: model.to(device) for name, model in build_frozen_models(task).items()}
        return context.auxiliary_models


class Task:
    """Defines the training objective. A subclass implements `loss`, or `training_step` for manual optimization."""

    target_kind: TargetKind = "raw"  # Selects how the source encodes the target.
    mixes_samples = False  # Set this if the loss is not a mean over samples, as in contrastive learning.
    caches_gradients = False  # Set this too if only `loss` mixes samples, so that `forward` can run in micro-batches.
    needs_gradients = False  # Set this if validation computes derivatives, and the first batch does not show that.
    takes_logits = False  # Whether a model output that has `logits` is reduced to them.
    uses_reference = False  # Whether the run keeps the weights that it started from, as `TaskContext.reference`.
    disables_dropout = False  # Set this to keep the model in evaluation mode during training.
    metrics_need_full_outputs = True  # If False, evaluation may use a speed-up that does not compute all logits.
    default_monitor = "val/loss"  # Override it for a surrogate loss, which cannot be monitored.
    step_type: type[Step] | None = None  # Replaces the default training step.
    fixed_options: ClassVar[tuple[str, ...]] = ()  # Options that cannot be overridden when a saved model is loaded.
    step = _ContextAttribute()  # The number of completed steps.
    epoch = _ContextAttribute()  # The number of completed epochs.
    auxiliary_models = _AuxiliaryModelsAttribute()  # The result of `build_auxiliary_models`, frozen and on the device.
    _context = TaskContext()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.forward is nn.Module.forward:  # The class derives from nn.Module first, whose `forward` only raises.
            cls.forward = Task.forward  # type: ignore[method-assign]

    @classmethod
    def select_target_kind(cls, config: Component, source: Source, is_model_sized_by_data: bool) -> TargetKind:
        """Return how `source` must encode its targets for the task that `config` describes."""
        return cls.target_kind

    @classmethod
    def resolve_config(cls, config: Component, data_spec: DataSpec, inferred_type: str | None) -> Component:
        """Return the config of the task to build in place of `config`, once the data is known.

        `inferred_type` names the task that a domain infers from the data and the model, if there is one.
        """
        return config

    @classmethod
    def get_head_spec(cls, data_spec: DataSpec) -> HeadSpec:
        """Return the output layer that this task requires. The built-in models size their heads from it."""
        return infer_head_spec(data_spec)

    def build_auxiliary_models(self) -> Mapping[str, nn.Module]:
        """Return models by name that the task runs but does not train, such as a teacher.

        They become `self.auxiliary_models`: frozen, in evaluation mode, on the device, and sharded under FSDP. They
        are never saved, so this method must return the same weights whenever the run is resumed.
        """
        return {}

    def build_default_hooks(self) -> Mapping[str, Hook]:
        """Return hooks by name to add to a training run. A config entry with the same name takes precedence."""
        return {}

    def build_predictor(self, model: LoadedModel) -> Predictor | None:
        """Return the predictor for `model`. None selects the default one, which writes the columns of `decode`."""
        return None

    def prepare_batch(self, model: nn.Module, batch: Batch) -> Batch:
        """Return `batch` with any fields that the loss needs and that require no gradient, such as a teacher's logits.

        It runs without gradients on this rank's rows, before they are split into micro-batches, in training and in
        evaluation. Each added field must have one row for each sample.
        """
        return batch

    def shorten_dry_run_batch(self, model: nn.Module, batch: Batch) -> Batch:
        """Return a smaller batch for the dry run, if the full one would be much slower there than in a step."""
        return batch

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        """Call `model` on `batch`, and return the outputs that `loss` and `decode` receive."""
        outputs = call_model(model, batch)
        if isinstance(outputs, Tensor):
            return outputs
        # A transformers model that receives no labels returns no loss, so only its logits are used.
        has_only_logits = "input" in batch and type(outputs).__module__.startswith("transformers.")
        return extract_logits(outputs) if self.takes_logits or has_only_logits else outputs

    def loss(self, outputs: Any, batch: Batch) -> Losses:
        """Return the mean over the batch's samples or tokens. The default is the loss that the model returns."""
        loss = extract_model_loss(outputs)
        if loss is None:
            raise InputError(f"{type(self).__name__} must define a `loss` method, because the model returns no loss.")
        return loss

    def training_step(self, model: nn.Module, batch: Batch, optimizers: Mapping[str, Any]) -> Losses:
        """Run a manual step with `optimizers[name].update(loss)`, and return the loss. Subclasses may override it."""
        raise NotImplementedError

    def compute_reported_loss(self, loss: Tensor, outputs: Any, batch: Batch) -> Tensor:
        """Return the loss to log, in the target's original units."""
        return loss

    def get_target_transform(self) -> TargetTransform | None:
        """Return the mapping between the model's outputs and numeric targets, or None if the task has none."""
        return None

    def weight(self, batch: Batch) -> float | Tensor:
        """Return the number of items that `loss` averages over. It weights the loss of each micro-batch and rank."""
        return count_rows(batch)

    def is_weight_row_count(self, batch: Batch) -> bool:
        """Return whether `weight` is the row count, so that ranks know the global weight without an all-reduce."""
        return type(self).weight is Task.weight

    def gather(self, tensor: Tensor) -> Tensor:
        """Return the rows of `tensor` from all ranks, in batch order and with gradients."""
        context = self._context
        if context.group is None or context.group.size == 1:
            return tensor
        if not self.mixes_samples:
            raise InputError(f"{type(self).__name__} calls `gather`, so it must set `mixes_samples = True`.")
        context.has_gathered = True
        return context.group.all_gather_rows(tensor[:0] if context.is_dummy_batch else tensor)

    def check_loader(self, loader: Loader, is_training: bool) -> None:
        """Raise `InputError` if this task cannot use the samples of `loader`. It runs before the dry run."""

    def check_outputs(self, outputs: Any) -> None:
        """Raise `InputError` if the model's outputs are invalid for this task. It runs before training."""

    def record_output_shape(self, outputs: Any) -> None:
        """Inspect the outputs of an evaluation's first batch, before `metrics` is called."""

    def metrics(self) -> list[Metric] | Mapping[str, Any]:
        """Return the metrics for one evaluation: a list of `Metric` objects, or torchmetrics objects by name."""
        return []

    def evaluate_loader(self, loader: Loader) -> dict[str, float]:
        """Return metrics that need additional model calls on `loader`. All ranks call it, after the last batch."""
        return {}

    def get_metric_directions(self) -> Mapping[str, Direction]:
        """Return `min` or `max` for values that `loss` reports, and for all that `evaluate_loader` returns."""
        return {}

    def for_metrics(self, outputs: Any, batch: Batch) -> tuple[Any, ...]:
        """Return the predictions and targets to pass to each metric's `update`."""
        return outputs, next((batch[key] for key in TARGET_KEYS if key in batch), None)

    def build_evaluator(self) -> SplitEvaluator | None:
        """Return an evaluator for results that need all rows at once: rankings, calibration, thresholds, intervals."""
        return None

    def build_subset_scorer(self, results: Iterable[tuple[Batch, Any]]) -> Callable[[Tensor], dict[str, float]] | None:
        """Return a function from a mask over a split's samples to their metrics, given each batch with its outputs.

        Override it if a sample's metrics depend on the entire split, so that a subset cannot be evaluated by itself.
        """
        return None

    def collect_predictions(self, outputs: Any, batch: Batch, first_id: int) -> Predictions:
        """Return one batch's rows for the evaluator. Samples that have no id are numbered from `first_id`."""
        raise NotImplementedError

    def render_images(self, outputs: Any, batch: Batch) -> dict[str, Any]:
        """Return images by title for the report, from an evaluation's first batch."""
        return {}

    def get_exported_outputs(self, outputs: Any) -> Any:
        """Return the outputs of a pt2 or ONNX graph, given the result of `forward`. It must be traceable."""
        return record_to_dict(outputs)

    def decode(self, outputs: Any, probabilities: bool = False) -> dict[str, list[Any]]:
        """Return prediction columns by name, each with one value for each sample."""
        if isinstance(outputs, Tensor):
            return {"prediction": outputs.tolist()}
        fields = record_to_dict(outputs)
        if not isinstance(fields, Mapping):
            fields = {f"output_{index}": value for index, value in enumerate(fields)}
        columns = {name: value.tolist() for name, value in fields.items() if isinstance(value, Tensor) and value.ndim}
        if not columns:
            raise InputError(
                f"The model returns a {type(outputs).__name__} that contains no tensor with a batch dimension. "
                f"Define a `decode` method on {type(self).__name__}."
            )
        first_column = next(iter(columns.values()))
        return {"prediction": first_column} | (columns if len(columns) > 1 else {})


def overrides_method(task: Task, method: str) -> bool:
    """Return whether the class of `task` overrides the `Task` method named `method`."""
    return getattr(type(task), method) is not getattr(Task, method)


def has_custom_decode(task: Task) -> bool:
    """Return whether the class that defines the `decode` of `task` is not built in."""
    defining_class = next(base for base in type(task).__mro__ if "decode" in vars(base))
    return defining_class is not Task and not has_capability(defining_class, Capability.BUILT_IN)


def has_manual_step(task: Task) -> bool:
    return overrides_method(task, "training_step")


def supports_micro_batches(task: Task) -> bool:
    """Return whether `train.micro_batch_size` applies to `task`."""
    return task.caches_gradients or not task.mixes_samples


def has_surrogate_loss(task: Task | type[Task]) -> bool:
    """Return whether only the gradient of the loss is meaningful, as for a policy gradient, and not its value."""
    return task.default_monitor != Task.default_monitor


def build_frozen_models(task: Task) -> dict[str, nn.Module]:
    """Call `task.build_auxiliary_models` under a fixed seed, and return the models frozen and in evaluation mode."""
    with fork_global_rngs(derive_seed(0, "auxiliary_models")), torch.inference_mode(False):
        models = task.build_auxiliary_models()
    if not isinstance(models, Mapping) or not all(isinstance(model, nn.Module) for model in models.values()):
        raise InputError(
            f"{type(task).__name__}.build_auxiliary_models must return a mapping of names to nn.Module objects, "
            f"but it returned {models!r:.80}."
        )
    return {name: model.requires_grad_(False).eval() for name, model in models.items()}


def iterate_task_modules(
    container: Any, name: str = "task", max_depth: int = 3
) -> Iterator[tuple[str, nn.Module | Tensor]]:
    """Yield the modules and tensors in a task's attributes, with their dotted names. Lists and dicts are searched."""
    if isinstance(container, nn.Module | Tensor):
        yield name, container
    elif max_depth and isinstance(container, Task | dict | list | tuple):
        children = vars(container) if isinstance(container, Task) else container
        items = children.items() if isinstance(children, dict) else enumerate(children)
        for key, child in items:
            yield from iterate_task_modules(child, f"{name}.{key}", max_depth - 1)


def get_all_parameters(model: nn.Module, task: Task) -> dict[str, nn.Parameter]:
    """Return the model's parameters, and then the task's under names that start with `task.`, without duplicates."""
    named_by_id = {id(parameter): (name, parameter) for name, parameter in model.named_parameters()}
    for prefix, attribute in iterate_task_modules(task):
        tensors = attribute.named_parameters(prefix) if isinstance(attribute, nn.Module) else [(prefix, attribute)]
        for name, tensor in tensors:
            if isinstance(tensor, nn.Parameter):
                named_by_id.setdefault(id(tensor), (name, tensor))
    return dict(named_by_id.values())


def get_task_buffers(task: Task) -> dict[str, Tensor]:
    """Return the buffers of the task's modules, under names that start with `task.`."""
    return {
        name: buffer
        for prefix, module in iterate_task_modules(task)
        if isinstance(module, nn.Module)
        for name, buffer in module.named_buffers(prefix)
    }
