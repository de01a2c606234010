"""Building a model with its task and preprocessing: new, from `train.init_model_path`, or as it was saved."""

from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer_cli import registry
from trainer_cli.builders import components, cross_validation, lora, previous_stage
from trainer_cli.builders.auxiliary_models import attach_auxiliary_models, check_auxiliary_digests
from trainer_cli.builders.base_changes import BaseChanges, is_transformers_factory
from trainer_cli.builders.data.module import DataModule
from trainer_cli.builders.data.preparation import prepare_preprocessing
from trainer_cli.builders.initial_values import inherit_initial_values, restore_initial_values
from trainer_cli.builders.initial_weights import load_initial_weights
from trainer_cli.builders.lazy_layers import find_lazy_tensors, initialize_lazy_layers
from trainer_cli.builders.preprocessing import Preprocessing
from trainer_cli.builders.resume.start_point import StartPoint
from trainer_cli.checkpoint.attributes import load_attributes
from trainer_cli.checkpoint.base_weights import BaseWeights, record_base_weights
from trainer_cli.checkpoint.reader import SavedModel
from trainer_cli.checkpoint.weights import get_model_weights, load_weights, read_weights
from trainer_cli.config.diff import diff_configs
from trainer_cli.config.schema import TrainConfig, TrainerConfig
from trainer_cli.config.trust import check_no_stored_code
from trainer_cli.distributed import fsdp
from trainer_cli.distributed.mmap_init import memory_map_parameters
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.modes import ModeController
from trainer_cli.engine.plan import resolve_precision
from trainer_cli.engine.run_state import get_inference_entries
from trainer_cli.errors import InputError
from trainer_cli.models import pretrained
from trainer_cli.models.backbone import collect_backbone_architectures
from trainer_cli.models.ensemble import get_ensemble_members
from trainer_cli.models.lora import create_adapter_error, has_adapters
from trainer_cli.state import code_names
from trainer_cli.state.state_map import StateMap
from trainer_cli.tasks.base import Task, has_manual_step
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters


@dataclass
class ModelContext:
    """The objects that training, evaluation and prediction share."""

    data: DataModule
    forward_pass: ForwardPass
    architecture: dict[str, Any] | None = None  # The config of a pretrained model, so that loading needs no download.
    mesh: Any = None  # The device mesh, if the model is sharded.
    base: BaseWeights | None = None  # Under LoRA, the frozen weights that checkpoints omit.
    auxiliary_digests: dict[str, str] = field(default_factory=dict)

    @property
    def config(self) -> TrainerConfig:
        return self.data.config

    def get_preprocessing(self) -> Preprocessing:
        data = self.data
        preprocessing = Preprocessing(
            spec=data.spec,
            ops=data.pipeline.state_dict(),
            architecture=self.architecture,
            base=self.base,
            auxiliary_digests=self.auxiliary_digests,
        )
        return data.validation_split.add_to_preprocessing(preprocessing)

    def track_inference_state(self) -> StateMap:
        """Return a map of later changes to the model and task. Call it before either is modified."""
        model = self.forward_pass.model
        return StateMap(
            get_inference_entries(self.forward_pass), lambda: get_model_weights(model), self.data.group.device
        )


def build_model_context(
    data: DataModule, model: nn.Module, task: Task | None = None, may_shard: bool = False, stays_on_host: bool = False
) -> ModelContext:
    """Pair `model` with `task`, or with the config's task, and move both to the device.

    With `may_shard`, a model that FSDP will shard is not moved, because it may not fit on one device. The same
    applies with `stays_on_host`, to a model that is yet to be quantized.
    """
    config = data.config
    group = data.group
    if config.train.sync_batch_norm and group.is_distributed:
        if group.device.type != "cuda":
            raise InputError(f"train.sync_batch_norm=true requires GPUs, but train.device={group.device.type}.")
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    task = task or components.build_task(config, data.spec, model)
    components.move_task_to_device(task, group.device)
    if not (stays_on_host or (may_shard and is_sharded_run(config.train, group))):
        model.to(group.device)
    float_dtypes = {parameter.dtype for parameter in model.parameters() if parameter.is_floating_point()}
    data.float_dtype = torch.float64 if float_dtypes == {torch.float64} else torch.float32
    modes = ModeController(model, step_toggles_requires_grad=has_manual_step(task))
    forward_pass = ForwardPass(modes, task, group, resolve_precision(config.train.precision, group.device))
    forward_pass.context.is_resampled = _has_resampling_sampler(config)
    return ModelContext(data, forward_pass)


def _has_resampling_sampler(config: TrainerConfig) -> bool:
    sampler_config = config.data.sampler
    if sampler_config is None:
        return False
    if not registry.is_built_in("sampler", sampler_config.type):  # Inference must not import an untrusted sampler.
        return True
    return getattr(registry.resolve_component("sampler", sampler_config.type), "resamples", True)


def is_sharded_run(train: TrainConfig, group: ProcessGroup) -> bool:
    return group.is_distributed and train.strategy == "fsdp"


def build_initial_model(data: DataModule, start: StartPoint, may_shard: bool = False) -> ModelContext:
    """Fit or load the preprocessing, and return the model in its initial state.

    When `start` has a checkpoint, the runner loads its weights and state later.
    """
    saved_model = start.checkpoint or start.initial_model
    previous_preprocessing = Preprocessing.from_saved_model(saved_model) if saved_model else None
    prepare_preprocessing(data, start, previous_preprocessing)
    is_sharded = may_shard and is_sharded_run(data.config.train, data.group)
    with memory_map_parameters() if is_sharded else nullcontext():
        context = _build_initialized_model(data, start, previous_preprocessing, is_sharded)
        context.auxiliary_digests = attach_auxiliary_models(context.forward_pass, is_sharded)
    data.validation_split.check_no_leak()  # Errors about weights that do not fit the data take precedence.
    if start.checkpoint and previous_preprocessing:
        check_auxiliary_digests(previous_preprocessing.auxiliary_digests, context.auxiliary_digests, start)
    if context.base:
        # Weights that a previous run trained are not part of the base, even if they are frozen now.
        starts_from_adapters = (
            not start.checkpoint
            and previous_preprocessing
            and previous_preprocessing.base
            and not previous_preprocessing.base.is_included
        )
        record_base_weights(
            context.forward_pass.model, read_weights(saved_model, True) if saved_model and starts_from_adapters else ()
        )
    context.forward_pass.train()
    return context


def _build_initialized_model(
    data: DataModule, start: StartPoint, previous_preprocessing: Preprocessing | None, is_sharded: bool
) -> ModelContext:
    config = data.config
    saved_model = start.checkpoint or start.initial_model
    merged_weights = None
    has_new_head = False
    if start.initial_model and previous_preprocessing and not start.checkpoint:
        previous_stage.check_stage_settings(config, start.initial_model, previous_preprocessing.spec)
        has_new_head = previous_stage.replaces_language_head(config, start.initial_model, previous_preprocessing.spec)
        if previous_preprocessing.base and not config.train.lora:
            merged_weights, previous_preprocessing = previous_stage.merge_previous_adapters(
                config, start.initial_model, previous_preprocessing
            )
    changes = BaseChanges.from_config(config, data.spec, data.group.device)
    context = _construct_model(
        data,
        saved_model,
        previous_preprocessing,
        changes,
        may_shard=is_sharded,
        loads_all_weights=bool(start.checkpoint),
        has_new_head=has_new_head,
    )
    forward_pass = context.forward_pass
    model = forward_pass.model
    if find_lazy_tensors(forward_pass):
        initialize_lazy_layers(forward_pass, data.build_loader("train"), config.train.seed)
    if saved_model and previous_preprocessing and previous_preprocessing.base:
        base = (
            previous_stage.derive_base_for_new_head(model, config, saved_model, previous_preprocessing)
            if has_new_head
            else previous_preprocessing.base
        )
        context.base = lora.adapt_saved_base(model, config, base, saved_model, changes)
    elif start.checkpoint and config.train.lora:
        raise InputError(
            f"train.lora cannot be added when resuming. Start a new run with --init-model-path {start.checkpoint.name}."
        )
    if not start.checkpoint:
        previous_spec = previous_preprocessing.spec if previous_preprocessing else None
        inherit_initial_values(model, start.initial_model, config)
        missing_names = load_initial_weights(
            model,
            config.train,
            start.initial_model,
            previous_spec,
            data.spec,
            merged_weights,
            bool(changes.token_ids),
            has_new_head,
        )
        if config.train.lora and not context.base:
            context.base = lora.adapt_new_base(model, config, start.initial_model, missing_names, changes)
    if config.data.folds:
        cross_validation.check_fold_support(data, forward_pass.task)
        if not saved_model:
            cross_validation.fit_output_scaling(data, forward_pass)
    forward_pass.modes.freeze(config.train.freeze)
    cross_validation.check_members_are_independent(model)
    if is_sharded:
        if has_manual_step(forward_pass.task):
            raise InputError(
                f"train.strategy=fsdp does not support task.type={config.task.type}, which defines `training_step`. "
                "Use train.strategy=ddp."
            )
        context.mesh = fsdp.shard_model(model, data.group, forward_pass.autocast_dtype)
    return context


def load_saved_model(
    saved_model: SavedModel, config: TrainerConfig, group: ProcessGroup, trust_code: bool
) -> tuple[ModelContext, StateMap]:
    """Return a saved model with its weights and attributes restored, and the map of its state."""
    data = DataModule(config, group, is_refit=bool(saved_model.manifest.refit_source))
    preprocessing = Preprocessing.from_saved_model(saved_model)
    data.load_preprocessing(preprocessing)
    _check_fixed_task_options(saved_model, config)
    changes = BaseChanges.from_config(config, data.spec, group.device)
    context = _construct_model(data, saved_model, preprocessing, changes, may_shard=False, loads_all_weights=True)
    context.auxiliary_digests = preprocessing.auxiliary_digests
    if reference := context.forward_pass.context.reference:
        reference.attach_saved_model(saved_model)
    model = context.forward_pass.model
    if find_lazy_tensors(context.forward_pass):
        model.load_state_dict(read_weights(saved_model), strict=False)
    if preprocessing.base:
        context.base = lora.adapt_saved_base(model, config, preprocessing.base, saved_model, changes)
        record_base_weights(model)
    context.forward_pass.modes.freeze(config.train.freeze)
    context.forward_pass.train()
    state = context.track_inference_state()
    restore_saved_state(context, state, saved_model, trust_code)
    return context, state


def _check_fixed_task_options(saved_model: SavedModel, config: TrainerConfig) -> None:
    saved_options = saved_model.read_config_dict()["task"]
    options = config.to_dict()["task"]
    for name in components.resolve_task_class(config).fixed_options:
        if saved_options.get(name) != options.get(name):
            raise InputError(
                f"{saved_model.name} was trained with task.{name}={saved_options.get(name) or 'null'}, "
                f"which cannot be changed to {options.get(name) or 'null'}."
            )


def restore_saved_state(context: ModelContext, state: StateMap, saved_model: SavedModel, trust_code: bool) -> None:
    """Load the attributes, weights and postprocessing of `saved_model`. User code requires `trust_code`."""
    forward_pass = context.forward_pass
    if attributes := load_attributes(saved_model, forward_pass.group.device):
        if trust_code:
            code_names.import_required_modules(attributes.get_code_names())
        else:
            check_no_stored_code(code_names.filter_user_code_names(attributes.get_code_names()), saved_model.name)
        changes = diff_configs(saved_model.read_config_dict(), context.config.to_dict())
        replaced_entries = [
            entry for entry in ("model", "task") if any(change.startswith(f"{entry}.type") for change in changes)
        ]
        attributes = attributes.exclude_entries(replaced_entries)
        restore_initial_values(state, attributes, changes, saved_model.name)
        state.restore_state(attributes, config_has_changed=bool(changes), only_inference=True)
    load_weights(forward_pass.model, read_weights(saved_model), saved_model.name)
    forward_pass.context.step = saved_model.manifest.step
    forward_pass.context.epoch = saved_model.manifest.passes
    forward_pass.context.postprocessing = PostprocessingParameters.from_saved(saved_model)


def _construct_model(
    data: DataModule,
    saved_model: SavedModel | None,
    previous_preprocessing: Preprocessing | None,
    changes: BaseChanges,
    *,
    may_shard: bool,
    loads_all_weights: bool,
    has_new_head: bool = False,
) -> ModelContext:
    """Build the model and task. No weights are loaded, except by the model's own constructor.

    `loads_all_weights` means that the caller will overwrite every weight, so random initialization may be skipped.
    `has_new_head` means that the architecture is expected to differ from that of `saved_model`.
    """
    config = data.config
    saved_model_config = saved_model.read_config_dict()["model"] if saved_model else {}
    has_same_type = saved_model_config.get("type") == config.model.type
    is_same_model = has_same_type and saved_model_config.get("name") == config.model.options.get("name")
    base = previous_preprocessing.base if previous_preprocessing else None
    lora.validate_lora_config(config, base)
    is_base_from_constructor = base and base.is_from_constructor
    is_transformer = is_transformers_factory(config)
    base_architecture = previous_preprocessing.architecture if previous_preprocessing and base else None
    model_config = lora.resolve_base_dtype(config, base_architecture, data.group.device)
    if saved_model and is_base_from_constructor:
        model = lora.build_base_model(model_config, data.spec, base if is_same_model else None, saved_model)
    else:
        architecture = previous_preprocessing.architecture if previous_preprocessing and is_same_model else None
        can_skip_initialization = is_transformer and loads_all_weights and architecture is not None and base is None
        with pretrained.skip_random_initialization() if can_skip_initialization else nullcontext():
            model = components.build_model(model_config, data.spec, architecture)
    if is_transformer and has_adapters(model):
        raise create_adapter_error(config.model.options["name"])
    cross_validation.add_output_scaling(model, data.spec)
    if not config.train.lora:  # A LoRA base's vocabulary is extended only after its digest is verified.
        changes.grow_vocabulary(model)
    context = build_model_context(data, model, may_shard=may_shard, stays_on_host=bool(changes.quantization))
    context.architecture = collect_backbone_architectures(model)
    if is_transformer:
        if not changes.quantization:
            pretrained.copy_memory_mapped_tensors(model)
        ensemble_members = get_ensemble_members(model)
        for stage in data.pipeline.ops:
            for ensemble_member in ensemble_members:
                pretrained.set_pad_token_id(ensemble_member, getattr(stage.op, "pad_token_id", None))
        context.architecture = pretrained.serialize_architecture(ensemble_members[0])
        context.forward_pass.context.build_pretrained_model = partial(
            components.build_model, model_config, data.spec, None
        )
        if saved_model and previous_preprocessing and is_base_from_constructor and not has_new_head:
            lora.validate_base_architecture(previous_preprocessing.architecture, context.architecture, saved_model)
    return context
