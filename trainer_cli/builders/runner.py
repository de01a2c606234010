"""Building a Runner from a config. Every detectable error is raised here, before anything is written."""

import gc
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from torch.optim import LBFGS, Adafactor, Rprop

from trainer_cli.builders import components, optimizers, planning
from trainer_cli.builders.data.components import check_paired_ops
from trainer_cli.builders.data.hub_revisions import pin_dataset_revisions
from trainer_cli.builders.data.module import DataModule
from trainer_cli.builders.data.read_order import check_read_order_independence
from trainer_cli.builders.loss_recheck import build_step_checks
from trainer_cli.builders.model import ModelContext, build_initial_model
from trainer_cli.builders.refit import Refit, check_refit_support, disable_model_selection
from trainer_cli.builders.resume import resume_state
from trainer_cli.builders.resume.start_point import StartPoint, find_start_point, open_initial_model
from trainer_cli.builders.run_summary import log_run_start
from trainer_cli.builders.split_checks import dry_run_all_splits
from trainer_cli.builders.unsaved_hooks import UnsavedHookCheck, list_forward_hooks
from trainer_cli.builders.unsaved_op_state import UnsavedOpStateCheck
from trainer_cli.checkpoint.names import REFIT_DIRECTORY
from trainer_cli.checkpoint.remote.remote_run_directory import open_run_directory
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.config.validation import replace_train_settings
from trainer_cli.data.loaders.base import Loader
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.data.loaders.stream import StreamLoader
from trainer_cli.distributed.rendezvous import join_process_group
from trainer_cli.engine.dispatch import CallbackDispatcher, HookDispatcher, is_built_in_hook
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.hook import Hook
from trainer_cli.engine.manual_step import ManualStep
from trainer_cli.engine.run_length import RunLength
from trainer_cli.engine.runner import Runner
from trainer_cli.engine.saver import CheckpointSaver
from trainer_cli.engine.standard_step import StandardStep
from trainer_cli.engine.step import Step
from trainer_cli.errors import InputError
from trainer_cli.execution.selection import select_speedups
from trainer_cli.execution.speedup import Workload
from trainer_cli.hooks.monitoring import resolve_metric_name
from trainer_cli.hooks.tracker import send_tracker_backlogs
from trainer_cli.models.ensemble import Ensemble
from trainer_cli.optim.optimizer_wrapper import OptimizerWrapper, TorchSchedule
from trainer_cli.tasks.base import has_manual_step
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.utils.log import format_count, log, recent_records
from trainer_cli.utils.tensors import is_sharded
from trainer_cli.utils.urls import is_url

Loaders = dict[str, IndexedLoader | StreamLoader]


def build_runner(
    config: TrainerConfig,
    allow_changes: bool = False,
    key: bytes | None = None,
    hooks: Mapping[str, Hook] | None = None,
    restart: bool = False,
    change_loaders: Callable[[Loaders], Loaders] = dict,
) -> Runner:
    """Return a runner that trains in `train.save_dir`, or resumes its existing run.

    `key` decrypts the initial model, and `hooks` are added to the config's. `restart` archives the existing run.
    Raises `InputError` for an invalid config or data, and for a resume that would be inexact without `allow_changes`.
    """
    if not isinstance(config, TrainerConfig):
        raise InputError(
            f"build_runner: config must be a TrainerConfig; got {type(config).__name__}. "
            'Pass TrainerConfigHelper.from_flags(config=["trainer.yaml"]).config.'
        )
    runner = _build_saved_runner(config, allow_changes, key, hooks, restart, change_loaders)
    if config.train.refit:
        runner.train_next_phase = partial(_train_refit, allow_changes=allow_changes, key=key, hooks=hooks)
    return runner


def _build_saved_runner(
    config: TrainerConfig,
    allow_changes: bool,
    key: bytes | None,
    hooks: Mapping[str, Hook] | None,
    restart: bool = False,
    change_loaders: Callable[[Loaders], Loaders] = dict,
    refit: Refit | None = None,
) -> Runner:
    if config.train.save_dir is None:
        raise InputError("train.save_dir is not set. Set it to the run directory.")
    recent_records.clear()
    group = join_process_group(config.train.device)
    run_directory = open_run_directory(config.train.save_dir, group.is_main)
    config = pin_dataset_revisions(config, run_directory, restart)
    data = refit.build_data(config, group) if refit else DataModule(config, group)
    configured_hooks, callbacks = _build_hooks_and_callbacks(data)
    start, run_setup = find_start_point(
        config,
        run_directory,
        data.get_fingerprints(),
        allow_changes,
        key,
        restart,
        refit.source_digest if refit else None,
    )
    if not start.checkpoint:
        check_read_order_independence(data)
    context = build_initial_model(data, start, may_shard=True)
    saver = CheckpointSaver(run_directory, run_setup, context.get_preprocessing().to_dict(), group)
    dispatcher = _build_hook_dispatcher(context, configured_hooks, hooks)
    runner = _build_runner_from_context(context, dispatcher, callbacks, start, saver, change_loaders, refit)
    if config.train.refit and not refit:
        check_refit_support(runner, context, hooks or {})
    runner.state.state_map.check_no_iterators()
    log_run_start(runner, start, run_setup.record)
    return runner


def _train_refit(runner: Runner, allow_changes: bool, key: bytes | None, hooks: Mapping[str, Hook] | None) -> None:
    """Start or resume the refit of the finished `runner`, and replace that runner's attributes with the refit's.

    Its model and optimizer are released first, so that the two phases need no more memory than one.
    """
    validated_checkpoint = runner.saver and runner.saver.open_best_checkpoint()
    save_dir = runner.config.train.save_dir
    assert runner.saver and validated_checkpoint and save_dir
    refit = Refit.from_checkpoint(runner, validated_checkpoint)
    # A config that was loaded from the run omits its initial model. A URL there is not trusted.
    recorded_path = runner.saver.record.config["train"]["init_model_path"]
    initial_path = runner.config.train.init_model_path or (None if is_url(recorded_path) else recorded_path)
    if recorded_path and not initial_path:
        raise InputError(f"The refit starts from {recorded_path}. Specify --init-model-path {recorded_path} again.")
    config = replace_train_settings(
        runner.config, save_dir=save_dir / REFIT_DIRECTORY, start_pass=0, init_model_path=initial_path
    )
    validation_results = runner.final_metrics["val"]
    validation_metrics = {name: value for name, value in runner.metrics.items() if name.startswith("val/")}
    vars(runner).clear()
    gc.collect()
    refit_runner = _build_saved_runner(config, allow_changes, key, hooks, refit=refit)
    try:
        send_tracker_backlogs(refit_runner)
        with ExitStack() as stack:
            if refit_runner.status == "new" and refit_runner.group.is_main:  # No other command may restart the run.
                stack.enter_context(open_run_directory(save_dir, is_main=True).open_for_writing(is_main=True))
            refit_runner.train()
    finally:
        vars(runner).update(vars(refit_runner))
    runner.final_metrics["val"] = validation_results
    runner.metrics.update(validation_metrics)


def build_unsaved_runner(
    config: TrainerConfig, key: bytes | None = None, hooks: Mapping[str, Hook] | None = None
) -> Runner:
    """Return a runner at the start of a new run, which has no run directory and writes nothing."""
    data = DataModule(config, join_process_group(config.train.device))
    start = StartPoint(initial_model=open_initial_model(config, key))
    configured_hooks, callbacks = _build_hooks_and_callbacks(data)
    check_read_order_independence(data)
    context = build_initial_model(data, start, may_shard=True)
    dispatcher = _build_hook_dispatcher(context, configured_hooks, hooks)
    runner = _build_runner_from_context(context, dispatcher, callbacks, start, None, dict)
    if config.train.refit:
        check_refit_support(runner, context, {})
    return runner


def _build_hooks_and_callbacks(data: DataModule) -> tuple[dict[str, Hook], CallbackDispatcher]:
    if data.config.data.train is None:
        raise InputError("data.train is not set. Set it to the source of the training data.")
    hooks = components.build_hooks(data.config, data.group.is_main)
    return hooks, CallbackDispatcher(components.build_callbacks(data.config, data.pipeline.get_ops_by_name()))


def _build_hook_dispatcher(
    context: ModelContext, configured_hooks: dict[str, Hook], extra_hooks: Mapping[str, Hook] | None
) -> HookDispatcher:
    default_hooks = components.build_default_hooks(
        context.config, context.forward_pass.task, context.data.group.is_main
    )
    return HookDispatcher({**configured_hooks, **default_hooks, **(extra_hooks or {})})


def _build_runner_from_context(
    context: ModelContext,
    hooks: HookDispatcher,
    callbacks: CallbackDispatcher,
    start: StartPoint,
    saver: CheckpointSaver | None,
    change_loaders: Callable[[Loaders], Loaders],
    refit: Refit | None = None,
) -> Runner:
    config = context.config
    data = context.data
    forward_pass = context.forward_pass
    loaders = change_loaders({split: data.build_loader(split) for split in data.split_names})
    if not start.checkpoint:
        data.check_stream_determinism(loaders["train"])
    optimizer_wrappers = optimizers.build_optimizer_wrappers(config, forward_pass.model, forward_pass.task)
    step = build_step(config, forward_pass, optimizer_wrappers)
    start.mesh = context.mesh
    return build_training_runner(config, step, loaders, hooks, callbacks, start=start, saver=saver, refit=refit)


def build_step(
    config: TrainerConfig, forward_pass: ForwardPass, optimizer_wrappers: Mapping[str, OptimizerWrapper]
) -> Step:
    """Return the task's step. Raises `InputError` if an optimizer does not support the precision or the strategy."""
    for wrapper in optimizer_wrappers.values():
        name = type(wrapper.optimizer).__name__
        needs_full_tensors = isinstance(wrapper.optimizer, LBFGS | Adafactor | Rprop)
        if needs_full_tensors and any(map(is_sharded, forward_pass.model.parameters())):
            raise InputError(
                f"The optimizer {name} does not support the shards of train.strategy=fsdp. Set train.strategy=ddp."
            )
        if forward_pass.precision == "fp16" and wrapper.needs_closure:
            raise InputError(
                f"The optimizer {name} computes the loss several times, so it cannot skip a step as "
                "train.precision=fp16 requires. Use bf16."
            )
    default_type = ManualStep if has_manual_step(forward_pass.task) else StandardStep
    step_type: Callable[..., Step] = forward_pass.task.step_type or default_type
    return step_type(forward_pass, optimizer_wrappers, config.train)


def build_training_runner(
    config: TrainerConfig,
    step: Step,
    loaders: Mapping[str, Loader],
    hooks: HookDispatcher,
    callbacks: CallbackDispatcher,
    *,
    start: StartPoint | None = None,
    saver: CheckpointSaver | None = None,
    refit: Refit | None = None,
) -> Runner:
    """Plan the execution and return a runner for `step`. The commands and `Model` both use it.

    With `refit`, the runner trains for the length that validation has selected, and inherits its postprocessing.
    """
    forward_pass = step.forward_pass
    start = start or StartPoint()
    if not any(parameter.requires_grad for parameter in step.parameters):
        hint = f" Check train.freeze={config.train.freeze}." if config.train.freeze else ""
        raise InputError(
            f"The model has no parameter to train: all {len(step.parameters)} have requires_grad=False.{hint}"
        )
    loaders = {**loaders, "train": _apply_min_batch_size(loaders["train"], forward_pass)}
    if refit:
        config = refit.limit_length(config, loaders["train"])
        hooks = HookDispatcher(disable_model_selection(hooks.by_name))
        forward_pass.context.postprocessing = refit.postprocessing
    optimizers.set_schedules(config, step.optimizer_wrappers, RunLength.from_config(config.train, loaders["train"]))
    stored_plan = resume_state.load_reusable_plan(start, forward_pass.group, config)
    if stored_plan is None:
        check_paired_ops(loaders["train"])
    mutating_hooks = _list_mutating_hooks(hooks, callbacks)
    plan, speedups, dry_run_result = planning.plan_training(config, step, loaders, mutating_hooks, stored_plan)
    state = resume_state.load_resume_state(start, config, step, hooks, dry_run_result)
    runner = Runner(
        config,
        forward_pass,
        loaders,
        plan,
        hooks,
        step=step,
        callbacks=callbacks,
        speedups=speedups,
        saver=saver,
        resume_state=state,
    )
    runner.step_checks = build_step_checks(config, forward_pass)
    if saver and "unsaved_forward_hooks" not in config.train.allow:
        hook_check = UnsavedHookCheck(list_forward_hooks(runner.model))
        runner.step_checks.append(hook_check.check_if_due)
        runner.final_checks.append(hook_check.check_outputs)
    checks_ops = saver and "unsaved_data_state" not in config.train.allow
    if checks_ops and (op_check := UnsavedOpStateCheck(runner)).components:
        runner.step_checks.append(op_check.check_after_first_epoch)
        runner.final_checks.append(op_check.check_batches)
    if step.data_parallel:
        step.data_parallel.expects_parameter_edits = bool(mutating_hooks)
    if step.replica_check:
        has_custom_optimizer = any(wrapper.has_custom_step for wrapper in step.optimizer_wrappers.values())
        step.replica_check.expects_writes = bool(mutating_hooks) or has_custom_optimizer
    if state:
        resume_state.validate_resume_state(runner, state, start)
    _check_monitors(runner, is_refit=bool(refit))
    return runner


def build_evaluation_runner(
    config: TrainerConfig,
    forward_pass: ForwardPass,
    loaders: Mapping[str, Loader],
    hooks: HookDispatcher,
    is_held_out: bool,
) -> Runner:
    """Return a runner that can only evaluate. `is_held_out` allows fitting thresholds on its validation split."""
    mutating_hooks = _list_mutating_hooks(hooks, CallbackDispatcher({}))
    dry_run_result = dry_run_all_splits(config, forward_pass, loaders, None, bool(mutating_hooks))
    plan = planning.build_plan(config, forward_pass, dry_run_result, next(iter(loaders.values())).batch_size)
    speedups = select_speedups(Workload(config.train, forward_pass, plan, loaders, mutating_hooks=mutating_hooks))
    return Runner(config, forward_pass, loaders, plan, hooks, speedups=speedups, val_is_held_out=is_held_out)


def _list_mutating_hooks(hooks: HookDispatcher, callbacks: CallbackDispatcher) -> list[str]:
    """Return the config paths of the user's hooks and the callbacks that may change state between steps."""
    names = [name for name, hook in hooks.by_name.items() if not (is_built_in_hook(hook) or hook.observes_only)]
    return [*(f"hooks.{name}" for name in names), *(f"data.callbacks.{name}" for name in callbacks.by_name)]


def _check_monitors(runner: Runner, is_refit: bool) -> None:
    evaluator = None if runner.val_dataloader or is_refit else runner.task.build_evaluator()
    if evaluator and evaluator.is_threshold_missing(PostprocessingParameters()):
        raise InputError(
            "task.threshold is fitted on validation rows, and there are none, since data.val=null. "
            "Set data.val_fraction, data.folds or data.val."
        )
    for name, hook in runner.hooks.by_name.items():
        if is_refit and hook.observes_only:  # `check_run` passed in the first phase, and may need a validation split.
            continue
        with components.prefix_errors(f"hooks.{name}"):
            hook.check_run(runner)
    for name, wrapper in runner.step.optimizer_wrappers.items():
        schedule = wrapper.schedule
        if isinstance(schedule, TorchSchedule) and schedule.monitor:
            with components.prefix_errors(f"{optimizers.get_optimizer_config_path(runner.config, name)}.schedule"):
                schedule.monitor = resolve_metric_name(runner, schedule.monitor)


def _apply_min_batch_size(loader: Loader, forward_pass: ForwardPass) -> Loader:
    """Return a loader that drops a last batch with fewer than two samples for each process, if batch norm trains."""
    has_batch_norm = forward_pass.modes.has_active_batch_norm()
    min_batch_size = 2 * forward_pass.group.size
    if isinstance(loader, StreamLoader) and has_batch_norm:
        return replace(loader, min_batch_size=max(loader.min_batch_size, min(min_batch_size, loader.batch_size)))
    if not isinstance(loader, IndexedLoader):
        return loader
    if isinstance(forward_pass.model, Ensemble):
        min_batch_size *= forward_pass.model.size
    if has_batch_norm and loader.min_batch_size < min_batch_size <= loader.batch_size:
        remainder = loader.samples_per_epoch % loader.batch_size
        if loader.min_batch_size <= remainder < min_batch_size:
            log.info(
                f"Dropping each epoch's last batch of {format_count(remainder, 'sample')}: "
                f"batch norm needs at least {min_batch_size}."
            )
        loader = replace(loader, min_batch_size=min_batch_size)
    if not len(loader):
        raise InputError(
            f"There are {format_count(loader.samples_per_epoch, 'training sample')}, too few for one batch of "
            f"data.batch_size={loader.batch_size}."
        )
    return loader
