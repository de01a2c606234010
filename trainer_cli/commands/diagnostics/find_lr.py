"""`trainer find-lr`: a learning-rate range test (Smith, 2017), which increases it until the loss diverges."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from trainer_cli import registry
from trainer_cli.builders.components import resolve_task_class
from trainer_cli.builders.runner import build_unsaved_runner
from trainer_cli.checkpoint import atomic_files
from trainer_cli.config.schema import Component, TrainerConfig
from trainer_cli.config.validation import replace_data_settings, replace_train_settings
from trainer_cli.engine.hook import Hook
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import InputError, RunError
from trainer_cli.tasks.base import has_surrogate_loss
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.extras import import_optional
from trainer_cli.utils.terminal_format import format_table

_SMOOTHING_STEPS = 5
_SUGGESTION_DIVISOR = 10  # At the minimum of the loss, the learning rate is already too high for training.
_PRINTED_ROW_COUNT = 16


@declare_capabilities(Capability.BUILT_IN)
class _LossRecorder(Hook):
    """Records the finite losses, and stops the run when the loss diverges."""

    observes_only = True

    def __init__(self) -> None:
        self.losses: list[float] = []

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        loss = outputs["loss"].item()
        if not math.isfinite(loss):
            runner.request_stop()
            return
        self.losses.append(loss)
        initial_loss = max(self.losses[:_SMOOTHING_STEPS])
        if loss >= initial_loss + 3 * abs(initial_loss) + 1e-9:
            runner.request_stop()


def find_learning_rate(
    config: TrainerConfig, key: bytes | None, step_count: int, min_lr: float, max_lr: float, output_path: Path | None
) -> None:
    """Print the loss at each learning rate and a suggested value. With `output_path`, also plot them.

    Raise `RunError` if the loss does not decrease at any learning rate.
    """
    if not 0 < min_lr < max_lr:
        raise InputError(f"--min-lr={min_lr:g} must be above 0 and below --max-lr={max_lr:g}.")
    if output_path and output_path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"--output must be a .png, .svg or .pdf file; got '{output_path.name}'.")
    if output_path:
        import_optional("matplotlib.figure", "A plot")  # A missing package is reported before the run.
    if config.optimizers:
        raise InputError(f"find-lr needs a single optimizer, and `optimizers` has {', '.join(config.optimizers)}.")
    if has_surrogate_loss(resolve_task_class(config)):
        raise InputError(
            f"find-lr compares losses, which do not measure quality with task.type={config.task.type}. "
            "Use `trainer sweep`."
        )
    learning_rates = np.geomspace(min_lr, max_lr, step_count)
    raw_losses = _record_losses(config, key, learning_rates)
    losses = np.array([np.mean(raw_losses[max(0, index - 2) : index + 3]) for index in range(len(raw_losses))])
    best_index = int(losses.argmin())
    if best_index < _SMOOTHING_STEPS:
        raise RunError(
            f"The loss did not decrease at any learning rate from --min-lr={min_lr:.2g} upwards. "
            "Try a lower --min-lr, or `trainer train --overfit 1`."
        )
    suggested_lr = float(f"{learning_rates[best_index] / _SUGGESTION_DIVISOR:.1e}")
    printed_indices = range(0, len(losses), max(1, step_count // _PRINTED_ROW_COUNT))
    rows = [[f"{learning_rates[index]:.1e}", float(losses[index])] for index in printed_indices]
    print(format_table([["lr", "loss"], *rows]))
    print(f"\nThe loss was lowest at {learning_rates[best_index]:.2g}. Suggested: optimizer.lr={suggested_lr:g}")
    if output_path:
        _write_plot(output_path, learning_rates[: len(losses)], losses, suggested_lr)
        print(f"Wrote {output_path}.")


def _record_losses(config: TrainerConfig, key: bytes | None, learning_rates: np.ndarray) -> list[float]:
    recorder = _LossRecorder()
    runner = build_unsaved_runner(_build_range_test_config(config, len(learning_rates)), key, {"find_lr": recorder})
    (optimizer_wrapper,) = runner.step.optimizer_wrappers.values()
    base_lr = runner.optimizer.param_groups[0].get("lr")
    if optimizer_wrapper.needs_closure or not base_lr:
        raise InputError(
            "find-lr needs an optimizer without a closure, and with a learning rate above 0; "
            f"got optimizer.type={config.optimizer.type} with lr={base_lr}."
        )
    optimizer_wrapper.set_schedule(lambda step: float(learning_rates[step]) / base_lr)
    try:
        runner.train()
    except RunError:  # A non-finite loss is the expected end of the test.
        if len(recorder.losses) <= _SMOOTHING_STEPS:
            raise
    return recorder.losses


def _build_range_test_config(config: TrainerConfig, step_count: int) -> TrainerConfig:
    """Return `config` with `step_count` steps, a constant schedule, and no test split or built-in hooks.

    Built-in hooks would write checkpoints or change the learning rate. The model may depend on custom hooks.
    """
    hooks = {name: hook for name, hook in config.hooks.items() if hook and not registry.is_built_in("hook", hook.type)}
    optimizer = config.optimizer.model_copy(update={"schedule": Component(type="constant")})
    config = config.model_copy(update={"hooks": hooks, "optimizer": optimizer})
    config = replace_data_settings(config, test=None)
    return replace_train_settings(
        config, num_steps=step_count, max_steps=None, start_pass=0, on_nan="stop", compile=False, val_every_steps=None
    )


def _write_plot(output_path: Path, learning_rates: np.ndarray, losses: np.ndarray, suggested_lr: float) -> None:
    figure = import_optional("matplotlib.figure", "A plot").Figure((6, 3.6), layout="constrained")
    axes = figure.subplots()
    axes.semilogx(learning_rates, losses)
    axes.axvline(suggested_lr, color="C1", linestyle="--", label=f"suggested: {suggested_lr:g}")
    loss_decrease = losses[0] - losses.min()
    y_limits = (losses.min() - 0.1 * loss_decrease, losses[0] + 0.5 * loss_decrease + 1e-9)
    axes.set(xlabel="learning rate", ylabel="loss", ylim=y_limits)
    axes.legend(frameon=False)
    with atomic_files.replace_atomically(output_path) as temporary_path:
        figure.savefig(temporary_path, format=output_path.suffix.lower()[1:])
