"""The dry run of every split, before the first step."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from torch import Tensor, nn

from trainer_cli.builders import dry_run, loss_recheck, micro_batch_checks
from trainer_cli.builders.batch_dependence import detect_batch_dependence
from trainer_cli.builders.dry_run import DryRunResult
from trainer_cli.builders.parameter_accounting import has_user_forward
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.batch import Batch, flatten_fields
from trainer_cli.data.loaders.base import Loader
from trainer_cli.engine.evaluation import Evaluator
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.step import Step, is_built_in_task
from trainer_cli.errors import InputError, TrainerError, format_truncated_list
from trainer_cli.execution.trial_step import discard_side_effects, limit_rows
from trainer_cli.tasks.base import has_manual_step, iterate_task_modules, overrides_method, supports_micro_batches
from trainer_cli.tasks.model_call import find_unpassed_arguments
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.log import log


def dry_run_all_splits(
    config: TrainerConfig,
    forward_pass: ForwardPass,
    loaders: Mapping[str, Loader],
    step: Step | None,
    has_mutating_hooks: bool,
) -> DryRunResult:
    """Dry-run each split and propagate any error. Return the training split's result if `step` is set."""
    micro_batch_size = config.train.micro_batch_size if supports_micro_batches(forward_pass.task) else None
    if overrides_method(forward_pass.task, "check_loader"):
        with discard_side_effects(forward_pass):
            for split, loader in loaders.items():
                forward_pass.task.check_loader(loader, is_training=step is not None and split == "train")
    result = DryRunResult()
    evaluation_batch: Batch = {}
    if step:
        result = _dry_run_training_split(config, step, loaders["train"], has_mutating_hooks)
    evaluator = Evaluator(forward_pass, list(config.get_optimizer_configs()))
    for split, loader in loaders.items():
        if step and split == "train":
            continue
        with suppress_errors_before_hooks(has_mutating_hooks):
            batch = dry_run.shorten_batch(forward_pass, loader.get_first_batch())
            batch = limit_rows(batch, 2 if micro_batch_size == "auto" else micro_batch_size)
            split_result = dry_run.dry_run_evaluation(evaluator, batch)
            if not step:
                result = split_result
            result.loss_names |= split_result.loss_names
            result.applies_dropout |= split_result.applies_dropout
            evaluation_batch = batch
    if result.batch and len(loaders) == 1 and has_user_forward(forward_pass.model):
        result.applies_dropout = dry_run.detect_evaluation_dropout(forward_pass, result.batch)
    if result.applies_dropout:
        _check_evaluation_dropout(config, is_training=step is not None)
    if compared_batch := result.batch or evaluation_batch:
        _check_batch_independence(config, forward_pass, compared_batch, is_training=step is not None)
    return result


def _dry_run_training_split(
    config: TrainerConfig, step: Step, loader: Loader, has_mutating_hooks: bool
) -> DryRunResult:
    forward_pass = step.forward_pass
    micro_batch_size = config.train.micro_batch_size if supports_micro_batches(forward_pass.task) else None
    max_rows = micro_batch_size if isinstance(micro_batch_size, int) else None
    full_batch = loader.get_first_batch()
    if micro_batch_size:
        micro_batch_checks.check_batch_divisible(full_batch)
    is_built_in = has_capability(type(forward_pass.task), Capability.BUILT_IN)
    uses_default_call = is_built_in or not (
        has_manual_step(forward_pass.task) or overrides_method(forward_pass.task, "forward")
    )
    if uses_default_call and (names := find_unpassed_arguments(forward_pass.model, full_batch)):
        log.warning(
            f"The model receives only `input`, so its argument {format_truncated_list(names)} will keep its default. "
            "To pass the batch's field of that name, remove the default."
        )
    row_limit = max_rows and max(max_rows, 2 * forward_pass.modes.has_active_batch_norm())
    batch = limit_rows(dry_run.shorten_batch(forward_pass, full_batch), row_limit)
    may_halve = "auto" in (micro_batch_size, config.train.activation_checkpointing)
    result = DryRunResult()
    with suppress_errors_before_hooks(has_mutating_hooks):
        result = dry_run.dry_run_training(forward_pass, batch, step.optimizer_wrappers, may_halve)
        result.batch_scale = _count_largest_tensor_elements(
            limit_rows(full_batch, row_limit)
        ) / _count_largest_tensor_elements(result.batch)
        _check_batch_splitting(config, forward_pass, loader, max_rows, result)
        if "mix" in result.batch:
            _warn_if_mixup_is_ignored(step, result.batch)
    _check_parameters(config, forward_pass, result)
    return result


def _warn_if_mixup_is_ignored(step: Step, batch: Batch) -> None:
    """Warn if the task computes its loss without reading an entry of the batch's `mix`."""
    with suppress(KeyError):
        with discard_side_effects(step.forward_pass):
            dry_run.compute_training_losses(step.forward_pass, batch | {"mix": {}}, step.optimizer_wrappers)
        log.warning(
            f"The op mixup blends the inputs, but {type(step.task).__name__} does not blend the targets. Weight each "
            'sample\'s loss for `batch["mix"]["target"]` by `batch["mix"]["share"]`, and its own by the remainder.'
        )


def _check_parameters(config: TrainerConfig, forward_pass: ForwardPass, result: DryRunResult) -> None:
    """Raise `InputError` if the loss depends on weights that are not trained, and list those that it ignores."""
    if result.unregistered_tensors and "unregistered_weights" not in config.train.allow:
        raise InputError(
            f"The loss depends on {format_truncated_list(result.unregistered_tensors)}, whose weights require "
            "gradients but would never be trained, because the model does not register them. In the constructor, "
            "assign them as a layer, nn.Parameter, nn.ModuleList or nn.ModuleDict. To keep them fixed, call "
            "`requires_grad_(False)`, or set train.allow: [unregistered_weights]."
        )
    if result.unreached_parameters and has_user_forward(forward_pass.model):
        log.info(
            f"The first batch produces no gradient for {format_truncated_list(result.unreached_parameters)}. A "
            "parameter is not trained while it is unused, or its output is detached."
        )


def _check_evaluation_dropout(config: TrainerConfig, is_training: bool) -> None:
    """Report dropout in evaluation mode: an `InputError` before training, and a warning for a trained model."""
    if "evaluation_dropout" in config.train.allow:
        return
    message = (
        "The model applies dropout in evaluation mode, so its metrics and predictions are random. Pass "
        "`training=self.training` to `functional.dropout`, and `dropout_p=0` to attention outside training. "
        "For Monte Carlo dropout, set train.allow: [evaluation_dropout]."
    )
    if is_training:
        raise InputError(message)
    log.warning(message)


def _check_batch_independence(
    config: TrainerConfig, forward_pass: ForwardPass, batch: Batch, is_training: bool
) -> None:
    """Report outputs that depend on other rows: an `InputError` before training, and a warning for a trained model."""
    if "batch_dependence" in config.train.allow or not detect_batch_dependence(forward_pass, batch):
        return
    message = (
        "In evaluation mode, the model's output for a sample depends on the other samples of the batch, so its "
        "predictions change with the batch size and the row order. Replace statistics of the batch, such as "
        "`inputs.mean(0)`, with the `normalize` op or a batch norm layer that tracks running statistics. If the "
        "dependence is intended, set train.allow: [batch_dependence]."
    )
    if is_training:
        raise InputError(message)
    log.warning(message)


def _count_largest_tensor_elements(batch: Batch) -> int:
    """Return the number of elements in the batch's largest tensor."""
    return max([1, *(value.numel() for value in flatten_fields(batch).values() if isinstance(value, Tensor))])


def _check_batch_splitting(
    config: TrainerConfig, forward_pass: ForwardPass, loader: Loader, max_rows: int | None, result: DryRunResult
) -> None:
    """Raise `InputError` if the gradients of micro-batches or ranks would not sum to the global batch's."""
    task = forward_pass.task
    task_name = type(task).__name__
    micro_batch_size = config.train.micro_batch_size
    has_several_processes = forward_pass.group.size > 1
    if task.mixes_samples:
        if micro_batch_size and task.caches_gradients and forward_pass.modes.has_active_batch_norm():
            raise InputError(
                f"train.micro_batch_size={micro_batch_size} would run each micro-batch of {task_name} twice, which "
                "changes the statistics of the model's batch norm. Set it to null."
            )
        if micro_batch_size and not task.caches_gradients:
            log.info(f"train.micro_batch_size={micro_batch_size} has no effect, since {task_name} sets mixes_samples.")
        if has_several_processes and not forward_pass.context.has_gathered:
            raise InputError(
                f"{task_name} sets mixes_samples, but each of the {forward_pass.group.size} processes has only its "
                "shard of the batch. Gather all processes' rows in its loss, with `self.gather(tensor)`."
            )
        return
    if micro_batch_size and has_manual_step(task):
        raise InputError(
            f"train.micro_batch_size={micro_batch_size} cannot split the `training_step` that {task_name} defines."
        )
    if not loss_recheck.splits_custom_forward_pass(config, forward_pass):
        return
    row_count = loss_recheck.count_compared_rows(config, forward_pass, loader)
    tracks_batch_statistics = any(
        name.startswith("model.") for name in (*result.mutated_attributes, *result.written_tensors)
    )
    if "local_loss" not in config.train.allow:
        # The first rows of a sorted dataset have one class, which hides a normalizer that depends on the classes.
        random_batch = None if is_built_in_task(task) else loader.read_random_batch(row_count, seed=0)
        for batch in filter(None, (loader.get_first_batch(row_count), random_batch)):
            micro_batch_checks.check_loss_decomposable(
                forward_pass, dry_run.shorten_batch(forward_pass, batch), tracks_batch_statistics
            )
    written_names = [*result.written_tensors, *_filter_persistent_buffers(forward_pass, result.mutated_attributes)]
    if written_names and (has_several_processes or max_rows):
        log.warning(
            f"The forward pass writes to {format_truncated_list(written_names)}. As in PyTorch, each "
            "micro-batch or process writes from its local rows, so the result may depend on how batches are split."
        )


def _filter_persistent_buffers(forward_pass: ForwardPass, names: list[str]) -> list[str]:
    """Return the `names` that are saved buffers of the model or the task. Other attributes are usually caches."""
    buffer_names = {
        f"{module_name}.{name}"
        for prefix, root in [("model", forward_pass.model), *iterate_task_modules(forward_pass.task)]
        if isinstance(root, nn.Module)
        for module_name, module in root.named_modules(prefix=prefix)
        for name in module._buffers.keys() - module._non_persistent_buffers_set
    }
    return [name for name in names if name in buffer_names]


@contextmanager
def suppress_errors_before_hooks(has_mutating_hooks: bool) -> Iterator[None]:
    """With `has_mutating_hooks`, suppress the model's errors, since it may rely on hooks that have not run yet."""
    try:
        yield
    except Exception as error:
        is_config_error = isinstance(error, TrainerError) and f"in {dry_run.ERROR_LOCATION}" not in str(error)
        if not has_mutating_hooks or is_config_error:
            raise
