"""Repeating the comparison of a batch's loss with its halves' during training.

The dry run's comparison misses a term that is warmed up, a mask that starts empty, and a head that starts at zero.
"""

import torch

from trainer_cli.builders.dry_run import detect_model_writes
from trainer_cli.builders.micro_batch_checks import LossMismatchError, check_loss_decomposable
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.batch import Batch
from trainer_cli.data.loaders.base import Loader
from trainer_cli.engine.dispatch import StageMethod
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.runner import Runner
from trainer_cli.engine.step import is_built_in_task
from trainer_cli.execution import allowlist
from trainer_cli.tasks.base import overrides_method, supports_micro_batches
from trainer_cli.utils.capabilities import Capability, has_capability

_COMPARED_ROW_COUNT = 32
_COMPARED_ROW_COUNT_FOR_AUTO = 4  # Memory may be limited.
_RECHECK_COUNT = 8  # At equal intervals over the run.
_MIN_RECHECK_INTERVAL = 4


def splits_custom_forward_pass(config: TrainerConfig, forward_pass: ForwardPass) -> bool:
    """Return whether micro-batches or ranks split a loss that is not known to be a mean over samples."""
    task = forward_pass.task
    if has_capability(type(task), Capability.BUILT_IN) and overrides_method(task, "prepare_batch"):
        return False  # It computes the global batch's terms before the split, so halves are not comparable.
    is_split = bool(config.train.micro_batch_size) or forward_pass.group.size > 1
    return is_split and not task.mixes_samples and not allowlist.is_pure_forward_pass(forward_pass)


def count_compared_rows(config: TrainerConfig, forward_pass: ForwardPass, loader: Loader) -> int:
    """Return the size of the batch to compare, which needs no more memory than a step."""
    size = config.train.micro_batch_size if supports_micro_batches(forward_pass.task) else None
    row_count = _COMPARED_ROW_COUNT_FOR_AUTO if size == "auto" else size or _COMPARED_ROW_COUNT
    return max(2, min(row_count, loader.batch_size // forward_pass.group.size))


def build_step_checks(config: TrainerConfig, forward_pass: ForwardPass) -> list[StageMethod]:
    """Return the checks to call when a step ends."""
    task = forward_pass.task
    # `prepare_batch` may have effects that cannot be undone, such as a step of an environment.
    is_exempt = "local_loss" in config.train.allow or is_built_in_task(task) or overrides_method(task, "prepare_batch")
    return [_recheck_loss] if not is_exempt and splits_custom_forward_pass(config, forward_pass) else []


def _recheck_loss(runner: Runner) -> None:
    """Raise `LossMismatchError` if this step is due for a comparison, on random rows, and it fails on any rank."""
    step = runner.iter
    interval = max(_MIN_RECHECK_INTERVAL, runner.length.scheduled_steps // _RECHECK_COUNT)
    is_power_of_four = step.bit_count() == 1 and step.bit_length() % 2 == 1
    if step < _MIN_RECHECK_INTERVAL or not (is_power_of_four or step % interval == 0):
        return
    if not runner.has_steps_left:
        return
    forward_pass = runner.forward_pass
    loader = runner.train_dataloader
    compared_batch = loader.read_random_batch(count_compared_rows(runner.config, forward_pass, loader), seed=step)
    if compared_batch is None:
        return
    wrappers = forward_pass.wrappers
    forward_pass.wrappers = []  # Other batch sizes would recompile the blocks.
    error_message = None
    try:
        with runner.state.rollback_hook_changes():
            _compare_with_halves(forward_pass, compared_batch, step)
    except LossMismatchError as error:
        error_message = str(error)
    finally:
        forward_pass.wrappers = wrappers
    if error_message := next(filter(None, runner.group.all_gather_object(error_message)), None):
        raise LossMismatchError(error_message)


def _compare_with_halves(forward_pass: ForwardPass, batch: Batch, step: int) -> None:
    def compare_losses() -> None:
        check_loss_decomposable(forward_pass, batch, detect_model_writes(forward_pass, batch), step)

    # A graph may not fit in memory without activation checkpointing, so it is built only for a loss that needs one.
    try:
        with torch.no_grad():
            compare_losses()
    except LossMismatchError:
        raise
    except Exception:
        compare_losses()
