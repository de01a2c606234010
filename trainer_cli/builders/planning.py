"""Building a run's execution plan from its config and a dry run.

The plan's stages are decided in a fixed order, and each may depend on the earlier ones: precision, activation
checkpointing, determinism, the domains' speed-ups, compilation, and CUDA graphs.
"""

import logging
from collections.abc import Mapping
from functools import partial

import torch

from trainer_cli.builders.dry_run import DryRunResult, copy_and_prepare_batch
from trainer_cli.builders.split_checks import dry_run_all_splits, suppress_errors_before_hooks
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.batch import count_rows
from trainer_cli.data.loaders.base import Loader
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.out_of_memory import is_out_of_memory
from trainer_cli.engine.plan import Determinism, Plan, find_nondeterministic_operation, use_deterministic_kernels
from trainer_cli.engine.runner import Runner
from trainer_cli.engine.standard_step import StandardStep
from trainer_cli.engine.step import Step
from trainer_cli.errors import InputError
from trainer_cli.execution import activation_checkpointing, allowlist
from trainer_cli.execution.memory_estimate import MemoryEstimate, estimate_peak_memory
from trainer_cli.execution.selection import restore_speedups, select_speedups
from trainer_cli.execution.speedup import Speedup, StepProfile, Workload
from trainer_cli.execution.trial_step import discard_side_effects, limit_rows, run_trial_step
from trainer_cli.utils.log import log, set_terminal_log_level

# A step is overhead-bound if it is below both limits.
_OVERHEAD_BOUND_MULTIPLY_COUNT = 4_000_000
_OVERHEAD_BOUND_VALUE_COUNT = 300_000
_MIN_VALUES_FOR_PRECISION_HINT = (
    500_000_000  # Smaller steps are bound by kernel launches, and bf16 hardly speeds them up.
)
_USABLE_MEMORY_FRACTION = 0.8


def build_plan(config: TrainerConfig, forward_pass: ForwardPass, result: DryRunResult, batch_size: int) -> Plan:
    """Return a plan without speed-ups. Evaluation and prediction start from it."""
    group = forward_pass.group
    row_count = batch_size / group.size
    multiply_count = sum(parameter.numel() for parameter in forward_pass.model.parameters()) * row_count
    value_count = result.values_per_sample * row_count
    determinism: Determinism = "off"
    if config.train.deterministic is True:
        determinism = "strict"
    elif config.train.deterministic and group.device.type == "cuda":
        determinism = "best_effort"
    return Plan(
        device=group.device.type,
        process_count=group.size,
        precision=forward_pass.precision,
        thread_count=config.train.threads or torch.get_num_threads(),
        is_tiny=multiply_count < _OVERHEAD_BOUND_MULTIPLY_COUNT and value_count < _OVERHEAD_BOUND_VALUE_COUNT,
        needs_gradients=forward_pass.needs_gradients,
        loss_names=sorted(result.loss_names),
        determinism=determinism,
    )


def plan_training(
    config: TrainerConfig,
    step: Step,
    loaders: Mapping[str, Loader],
    mutating_hooks: list[str],
    stored_plan: Plan | None,
) -> tuple[Plan, list[Speedup], DryRunResult]:
    """Return the plan, its speed-ups and the dry run's result. A `stored_plan` is repeated, with no dry run."""
    forward_pass = step.forward_pass
    if stored_plan:
        plan = stored_plan
        result = DryRunResult()
        forward_pass.needs_gradients = plan.needs_gradients
        _configure_checkpointing(config, step, plan, result)
        speedups = restore_speedups(Workload(config.train, forward_pass, plan, loaders, step, mutating_hooks))
    else:
        result = dry_run_all_splits(config, forward_pass, loaders, step, bool(mutating_hooks))
        plan = build_plan(config, forward_pass, result, loaders["train"].batch_size)
        _configure_checkpointing(config, step, plan, result)
        with suppress_errors_before_hooks(bool(mutating_hooks)):
            _resolve_determinism(config, step, plan, result)
        profile = _build_step_profile(result)
        _log_precision_hint(plan, profile)
        speedups = select_speedups(
            Workload(
                config.train,
                forward_pass,
                plan,
                loaders,
                step,
                mutating_hooks,
                result.mutated_attributes,
                False,
                profile,
            )
        )
    if isinstance(step, StandardStep) and not mutating_hooks and allowlist.is_pure_forward_pass(forward_pass):
        step.has_stateless_forward = True
    return plan, speedups, result


def estimate_runner_memory(runner: Runner) -> MemoryEstimate | None:
    """Return the peak memory of a training step, or None if a dry run cannot measure it."""
    with set_terminal_log_level(logging.ERROR):  # Building the runner has logged the dry run's warnings already.
        result = dry_run_all_splits(
            runner.config, runner.forward_pass, {"train": runner.train_dataloader}, runner.step, True
        )
    return _estimate_step_memory(runner.step, runner.plan, result)


def _estimate_step_memory(step: Step, plan: Plan, result: DryRunResult) -> MemoryEstimate | None:
    if not result.batch:
        return None
    with discard_side_effects(step.forward_pass):
        batch = copy_and_prepare_batch(step.forward_pass, result.batch)
    try:
        return estimate_peak_memory(step, batch, result.batch_scale, plan.checkpoints_activations)
    except RuntimeError as error:
        if "saved tensor hooks" in str(error):  # torch.func does not support the measurement.
            return None
        raise


def _build_step_profile(result: DryRunResult) -> StepProfile:
    if not result.batch:
        return StepProfile()
    value_count = result.values_per_sample * count_rows(result.batch) * result.batch_scale
    return StepProfile(max(1, result.operation_count), value_count, result.draws_random_numbers)


def _configure_checkpointing(config: TrainerConfig, step: Step, plan: Plan, result: DryRunResult) -> None:
    setting = config.train.activation_checkpointing
    if not setting:
        return
    forward_pass = step.forward_pass
    mutated_names = [*result.mutated_attributes, *result.written_tensors]
    reason = plan.disabled_reasons.get("activation_checkpointing")
    reason = reason or activation_checkpointing.check_checkpointing_support(forward_pass, mutated_names)
    if reason and setting is True:
        raise InputError(f"train.activation_checkpointing=true cannot be used: {reason}.")
    if reason:
        plan.disabled_reasons["activation_checkpointing"] = reason
        return
    if setting is True or _exceeds_memory_of_any_process(step, plan, result):
        plan.checkpoints_activations = True
    if plan.checkpoints_activations:
        activation_checkpointing.enable_checkpointing(forward_pass)
    elif isinstance(step, StandardStep):
        step.memory_savers = [
            partial(activation_checkpointing.enable_checkpointing_on_out_of_memory, forward_pass, plan)
        ]


def _exceeds_memory_of_any_process(step: Step, plan: Plan, result: DryRunResult) -> bool:
    """Return whether the estimated step memory exceeds the usable GPU memory on any rank.

    A single process returns False, since it can retry the step after an out-of-memory error.
    """
    if plan.device != "cuda" or plan.process_count == 1:
        return False
    estimate = _estimate_step_memory(step, plan, result)
    usable_bytes = _USABLE_MEMORY_FRACTION * torch.cuda.mem_get_info()[1]
    return bool(step.group.all_reduce_max([int(estimate is not None and estimate.total > usable_bytes)])[0])


def _resolve_determinism(config: TrainerConfig, step: Step, plan: Plan, result: DryRunResult) -> None:
    if config.train.deterministic != "auto":
        return
    if plan.device == "cpu":
        # With several threads, a few CPU kernels accumulate in any order, such as that of indexing's gradient.
        if plan.thread_count > 1 and not plan.is_tiny and not allowlist.is_pure_forward_pass(step.forward_pass):
            plan.determinism = "best_effort"
        return
    if not result.batch:
        return
    # Which kernels a step needs does not depend on its size, unless it mixes or routes samples.
    is_divisible = not step.task.mixes_samples and allowlist.is_pure_forward_pass(step.forward_pass)
    batch = limit_rows(result.batch, 2 * getattr(step.model, "size", 1)) if is_divisible else result.batch
    try:
        with discard_side_effects(step.forward_pass):
            batch = copy_and_prepare_batch(step.forward_pass, batch)
        with use_deterministic_kernels(is_strict=True):
            run_trial_step(step, batch)
    except RuntimeError as error:
        if operation := find_nondeterministic_operation(error):
            plan.determinism = "off"
            plan.disabled_reasons["deterministic"] = f"{operation} has no deterministic kernel"
            log.warning(
                f"train.deterministic=auto is off, because {operation} has no deterministic kernel on a GPU. "
                "A resumed run may differ from an uninterrupted one by rounding."
            )
            return
        if not is_out_of_memory(error):
            raise
    plan.determinism = "strict"


def _log_precision_hint(plan: Plan, profile: StepProfile) -> None:
    if plan.device == "cuda" and plan.precision == "fp32" and profile.value_count > _MIN_VALUES_FOR_PRECISION_HINT:
        log.info(
            "train.precision=fp32 leaves most of this GPU's throughput unused. "
            "train.precision=auto is typically 2 to 5 times as fast for a step of this size, in less memory."
        )
