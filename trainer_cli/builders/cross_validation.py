"""The checks and the output scaling that `data.folds` requires."""

import torch
from torch import nn

from trainer_cli.builders import components
from trainer_cli.builders.data.components import build_sampler
from trainer_cli.builders.data.module import DataModule
from trainer_cli.data.encoders.targets import MAX_SEPARATE_TARGETS, NumberTarget
from trainer_cli.data.rows import ArrayRows
from trainer_cli.data.schema import DataSpec
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.errors import InputError
from trainer_cli.models.ensemble import Ensemble, get_ensemble_members
from trainer_cli.tasks.base import Task, has_manual_step, iterate_task_modules


def check_fold_support(data: DataModule, task: Task) -> None:
    """Raise `InputError` if cross-validation is unsupported, or would leak held-out rows to a fold model."""
    if feature := _find_unsupported_feature(data, task):
        raise InputError(f"data.folds={data.config.data.folds} cannot be used with {feature}. Use data.val_fraction.")


def _find_unsupported_feature(data: DataModule, task: Task) -> str | None:
    if has_manual_step(task) or task.step_type:
        return f"the task {type(task).__name__}, which defines a custom training step"
    if not data.sources["train"].supports_folds:
        return f"the source {data.config.data.get_sources()['train'].type}"
    if task.mixes_samples:
        return f"the task {type(task).__name__}, which sets `mixes_samples`"
    for _, attribute in iterate_task_modules(task):
        tensors = attribute.parameters() if isinstance(attribute, nn.Module) else [attribute]
        if any(tensor.requires_grad for tensor in tensors):
            return f"the task {type(task).__name__}, which has parameters that all fold models would share"
    for stage in data.pipeline.ops:
        if getattr(stage.op, "mixes_samples", False):
            return f"the op {stage.name}, which blends samples"
    if data.collator.needs_raw_items:
        return "a custom collate function in data.collate"
    if build_sampler(data.config, data.build_indexed_loader("train").source).has_state:
        return "a custom sampler in data.sampler"
    if data.config.train.strategy == "fsdp":
        return "train.strategy: fsdp"
    return None


def check_members_are_independent(model: nn.Module) -> None:
    """Raise `InputError` if fold models share a trainable parameter, which would leak held-out rows."""
    fold_models = get_ensemble_members(model)
    owner_indices: dict[int, int] = {}
    for fold_index, fold_model in enumerate(fold_models if len(fold_models) > 1 else []):
        for name, parameter in fold_model.named_parameters():
            address = parameter.data_ptr()  # Two parameters may wrap one tensor. An empty one has the address 0.
            if parameter.requires_grad and address and owner_indices.setdefault(address, fold_index) != fold_index:
                raise InputError(
                    f"data.folds={len(fold_models)} requires independent fold models, but they share the "
                    f"parameter '{name}', so each would train on the rows that it is validated on. "
                    "Create that module in the model's constructor, or copy it there with copy.deepcopy. "
                    f"To freeze it, set train.freeze: ['{name.partition('.')[0]}']."
                )


def add_output_scaling(model: nn.Module, spec: DataSpec) -> None:
    """Add an output scale and shift, initialized to the identity, to each fold model of a regression task."""
    encoder = spec.get_target_encoder(NumberTarget)
    if spec.fold_count and isinstance(model, Ensemble) and encoder and encoder.size <= MAX_SEPARATE_TARGETS:
        model.set_output_scaling(torch.ones(spec.fold_count, encoder.size), torch.zeros(spec.fold_count, encoder.size))


def fit_output_scaling(data: DataModule, forward_pass: ForwardPass) -> None:
    """Set each fold model's output scaling from its training rows.

    The task scales targets with statistics of all rows, which would leak a fold model's held-out targets to it.
    """
    model = forward_pass.model
    shared_transform = forward_pass.task.get_target_transform()
    encoder = data.spec.get_target_encoder(NumberTarget)
    rows = data.build_indexed_loader("train").source
    has_output_scaling = isinstance(model, Ensemble) and hasattr(model, "output_scale")
    if not (has_output_scaling and encoder and shared_transform and isinstance(rows, ArrayRows)):
        return
    assert isinstance(model, Ensemble)
    targets = torch.as_tensor(rows.arrays["target"]).cpu().numpy()
    target_name = next(iter(data.spec.targets))
    shared_mean = torch.tensor(shared_transform.mean, dtype=torch.float64)
    shared_std = torch.tensor(shared_transform.std, dtype=torch.float64)
    for fold_index, row_indices in enumerate(data.validation_split.folds.training_indices):
        fold_spec = data.spec.replace(targets={target_name: NumberTarget.fit(targets[row_indices], encoder.is_scaled)})
        transform = components.build_task(data.config, fold_spec).get_target_transform()
        if transform and transform.shift == shared_transform.shift:
            mean = torch.tensor(transform.mean, dtype=torch.float64)
            std = torch.tensor(transform.std, dtype=torch.float64)
            model.output_scale[fold_index] = std / shared_std
            model.output_shift[fold_index] = (mean - shared_mean) / shared_std
