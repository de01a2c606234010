"""Load a checkpoint's state for a resume, without the entries that a changed config has invalidated."""

from dataclasses import fields

from trainer_cli.builders.dry_run import DryRunResult
from trainer_cli.builders.optimizers import get_optimizer_config_path
from trainer_cli.builders.resume import behavior_changes
from trainer_cli.builders.resume.start_point import StartPoint
from trainer_cli.checkpoint.attributes import load_attributes
from trainer_cli.checkpoint.reader import STATE_FILE
from trainer_cli.checkpoint.training_state import read_plan, read_training_state
from trainer_cli.checkpoint.weights import load_matching_weights, load_weights, read_weights
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.engine.dispatch import HookDispatcher
from trainer_cli.engine.plan import Plan
from trainer_cli.engine.run_state import ResumeState, apply_rank_overrides
from trainer_cli.engine.runner import Runner
from trainer_cli.engine.step import Step
from trainer_cli.errors import InputError, format_indented_list
from trainer_cli.hooks.monitoring import MonitoringHook
from trainer_cli.optim.optimizer_wrapper import TorchSchedule
from trainer_cli.state.saved_state import SavedState
from trainer_cli.state.stored_keys import check_known_keys
from trainer_cli.utils.log import log

_VALIDATION_SPLIT_KEYS = ("data.train", "data.split", "train.seed", "data.folds")


def load_reusable_plan(start: StartPoint, group: ProcessGroup, config: TrainerConfig) -> Plan | None:
    """Return the checkpoint's plan, or None if the config, device or process count requires a new one.

    Raises `UnknownStoredKeyError` if the stored plan has a field that `Plan` does not define.
    """
    checkpoint = start.checkpoint
    if checkpoint is None or start.changes:
        return None
    stored_plan = read_plan(checkpoint)
    if stored_plan is None:
        return None
    check_known_keys(stored_plan, (field.name for field in fields(Plan)), f"{checkpoint.name}/{STATE_FILE}: plan")
    plan = Plan(**stored_plan)
    stored_settings = checkpoint.read_config_dict()["train"]
    current_settings = config.to_dict()["train"]
    if any(stored_settings[key] != current_settings[key] for key in ("strategy", "activation_checkpointing")):
        return None
    return plan if plan.device == group.device.type and plan.process_count == group.size else None


def load_resume_state(
    start: StartPoint, config: TrainerConfig, step: Step, hooks: HookDispatcher, dry_run: DryRunResult
) -> ResumeState | None:
    """Read the state of `start.checkpoint`, or return None if there is none.

    Behavior changes since the checkpoint's format version are appended to `start.inexact_reasons`.
    """
    checkpoint = start.checkpoint
    if checkpoint is None:
        return None
    group = step.group
    state = read_training_state(checkpoint, group.device, start.mesh)
    saved_state = SavedState.from_dict(state["saved"], f"{checkpoint.name}/{STATE_FILE}")
    saved_state = saved_state.merge(load_attributes(checkpoint, group.device) or SavedState())
    apply_rank_overrides(saved_state, state["by_process"], group)

    changed_keys = {change.partition(":")[0] for change in start.changes}
    stale_names = _list_stale_components(changed_keys)
    stale_names += _invalidate_optimizers(config, step, saved_state, changed_keys)
    saved_state = saved_state.exclude_entries(stale_names)
    if _changes_validation_metrics(config, changed_keys):
        saved_state = _reset_monitors(hooks, saved_state)

    start.inexact_reasons += behavior_changes.list_domain_changes(checkpoint, config, group.size)
    task_changes, invalidates_monitors = behavior_changes.list_task_changes(checkpoint, step, hooks)
    start.inexact_reasons += task_changes
    if invalidates_monitors:
        saved_state = _reset_monitors(hooks, saved_state)
    format_1 = state.get("format_1", {})
    if format_1:
        start.inexact_reasons += behavior_changes.list_training_changes(state, step, hooks, dry_run)
        start.inexact_reasons += behavior_changes.list_metric_changes(step.task, hooks)
        if behavior_changes.find_redefined_metrics(step.task, hooks):
            saved_state = _reset_monitors(hooks, saved_state)
        if len(format_1["models"]) == group.size:
            format_1["model"] = format_1["models"][group.rank]
        if "optimizer.type" in changed_keys:
            format_1["moments"] = {}
    return ResumeState(
        name=checkpoint.name,
        weights=read_weights(checkpoint, lazy=start.mesh is not None) | state["live_weights"],
        saved_state=saved_state,
        position=state["position"],
        stopped_early=state["stopped_early"] and not start.changes,
        hook_entries=state["hook_entries"],
        generators=state["generators"],
        config_has_changed=bool(start.changes or start.inexact_reasons),
        format_1=format_1,
    )


def validate_resume_state(runner: Runner, resume_state: ResumeState, start: StartPoint) -> None:
    """Load the weights, and check before anything is written that the resume will work and be exact.

    Raises `InputError` for unknown stored keys, for weights of another shape, or, without `start.allows_changes`,
    for any reason why the results would differ from an uninterrupted run's.
    """
    state_map = runner.state.state_map
    saved_state = resume_state.saved_state
    state_map.check_compatible(saved_state, resume_state.config_has_changed)
    # The model's constructor depends only on its options. Other constructors may depend on any config key.
    is_model_reconfigured = any(change.startswith("model") for change in start.changes)
    reconfigured_entries = [
        name for name in state_map.entries if (is_model_reconfigured if name == "model" else start.changes)
    ]
    differing_names = state_map.restore_initial_values(saved_state, reconfigured_entries)
    if not load_matching_weights(runner.model, resume_state.weights):
        # The run itself may have changed the model's shape, as pruning does. Restoring its state then repeats that.
        with state_map.rollback_changes(only_inference=True):
            if not resume_state.format_1:
                state_map.restore_state(saved_state, resume_state.config_has_changed, only_inference=True)
            hint = "The model's shape cannot change on resume. Use a different --save-dir."
            load_weights(runner.model, resume_state.weights, resume_state.name, hint=hint)

    reasons = start.inexact_reasons
    reasons += [
        f"{name} ({description}) could not be saved" for name, description in saved_state.unserializable.items()
    ]
    if runner.has_steps_left and start.checkpoint:
        reasons += behavior_changes.list_collation_changes(start.checkpoint, runner.train_dataloader)
        reasons += runner.train_dataloader.seek(runner.epoch)
    if not start.changes:
        differing_names += state_map.find_changed_constants(saved_state)
    reasons += [f"{name} has different initial values" for name in dict.fromkeys(differing_names)]
    if reasons and runner.has_steps_left and not start.allows_changes:
        heading = f"Resuming from {resume_state.name} would not reproduce an uninterrupted run:"
        raise InputError(f"{format_indented_list(heading, reasons)}\nTo resume anyway, add --allow-changes.")


def _list_stale_components(changed_keys: set[str]) -> list[str]:
    """Return the entries whose component type has changed. Optimizers are handled by `_invalidate_optimizers`."""
    type_keys = [key for key in changed_keys if key.endswith(".type") and not key.startswith("optimizer")]
    stale_names = [key.removesuffix(".type") for key in type_keys]
    for name in ("data.sampler", "data.collate"):
        if any(key.startswith(name) for key in changed_keys):
            stale_names.append(name)
    return stale_names


def _invalidate_optimizers(
    config: TrainerConfig, step: Step, saved_state: SavedState, changed_keys: set[str]
) -> list[str]:
    """Return the stale optimizer and schedule entries, and reset the step count of schedulers that must be replayed."""
    stale_names = []
    for name, wrapper in step.optimizer_wrappers.items():
        config_path = get_optimizer_config_path(config, name)
        prefix = f"{config_path}."
        changed_options = {key.removeprefix(prefix).partition(".")[0] for key in changed_keys if key.startswith(prefix)}
        if changed_options & {"type", "match"}:
            log.info(f"Resetting the state of {config_path}, because its `type` or `match` has changed.")
            stale_names.append(f"optimizers.{name}")
        if changed_options & {"type", "match", "schedule"}:
            stale_names.append(f"schedules.{name}")
        # Most torch schedulers compute each learning rate from the previous one, so a change requires a replay.
        is_replayable = isinstance(wrapper.schedule, TorchSchedule) and not wrapper.schedule.monitor
        if changed_options and is_replayable and f"rates.{name}" in saved_state.state_dicts:
            stale_names += [f"schedules.{name}", f"optimizers.{name}.param_groups"]
            saved_state.state_dicts[f"rates.{name}"]["scheduler_steps"] = 0
    return stale_names


def _changes_validation_metrics(config: TrainerConfig, changed_keys: set[str]) -> bool:
    prefixes = ("data.val", "task.", *(_VALIDATION_SPLIT_KEYS if config.data.holds_out else ()))
    return any(key.startswith(prefixes) for key in changed_keys)


def _reset_monitors(hooks: HookDispatcher, saved_state: SavedState) -> SavedState:
    names = [f"hooks.{name}" for name, hook in hooks.by_name.items() if isinstance(hook, MonitoringHook)]
    for name in names:
        if name in saved_state.state_dicts:
            log.info(f"{name}: resetting the best metric, because previous values are not comparable with new ones.")
    return saved_state.exclude_entries(names)
