"""The base class of hooks that monitor one metric."""

import math
from typing import Any

from trainer_cli import registry
from trainer_cli.config.schema import Direction
from trainer_cli.engine.hook import Hook
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import InputError
from trainer_cli.tasks.base import Task, has_surrogate_loss
from trainer_cli.tasks.metrics.base import build_metrics


def _collect_metric_directions(runner: Runner) -> dict[str, Direction | None]:
    """Return every metric that the run will log, with "min" or "max" if its optimization direction is known."""
    task_directions = runner.task.get_metric_directions()
    losses = {name: task_directions.get(name, "min" if "loss" in name else None) for name in runner.plan.loss_names}
    directions = {f"train/{name}": direction for name, direction in losses.items()}
    if runner.val_dataloader:
        validation_directions: dict[str, Direction | None] = {**losses, **task_directions}
        evaluator = runner.task.build_evaluator()
        if evaluator:
            validation_directions |= evaluator.directions
        for metric in build_metrics(runner.task.metrics):
            validation_directions |= metric.directions
        for source_name in runner.get_loaders("val"):
            prefix = f"val/{source_name}".rstrip("/")
            directions |= {f"{prefix}/{name}": direction for name, direction in validation_directions.items()}
    name_lists = [hook.provides for hook in runner.hooks.by_name.values()]
    if not runner.group.is_main:  # This rank has not built the hooks that set `main_process_only`.
        classes = [registry.resolve_component("hook", config.type) for config in runner.config.hooks.values() if config]
        name_lists += [getattr(hook_class, "provides", ()) for hook_class in classes]
    return directions | {name: None for names in name_lists if not isinstance(names, property) for name in names}


def resolve_metric_name(runner: Runner, monitor: str) -> str:
    """Return the logged metric that `monitor` refers to, or raise InputError if there is none.

    With several validation sources, `val/loss` refers to the first source. With more than two classes, `val/f1` refers
    to the macro average.
    """
    if monitor == Task.default_monitor and has_surrogate_loss(runner.task):
        raise InputError(
            f"monitor='{monitor}' does not measure the quality of a model with the task {type(runner.task).__name__}. "
            f"Set `monitor: {runner.task.default_monitor}`."
        )
    directions = _collect_metric_directions(runner)
    first_source = next(iter(runner.get_loaders("val")), "")
    qualified_name = monitor.replace("val/", f"val/{first_source}/", 1)
    for name in (monitor, qualified_name, f"{monitor}_macro", f"{qualified_name}_macro"):
        if name in directions:
            return name
    hint = "" if runner.val_dataloader else " For validation metrics, set data.val or data.val_fraction."
    raise InputError(f"monitor='{monitor}' is not a metric of this run. Available: {', '.join(directions)}.{hint}")


def resolve_metric_direction(runner: Runner, monitor: str, mode: Direction | None) -> Direction:
    """Return `mode`, or else the metric's known direction. Raise InputError if neither is available."""
    default_direction = _collect_metric_directions(runner)[resolve_metric_name(runner, monitor)]
    direction = mode or default_direction
    if direction is None:
        raise InputError(f"monitor='{monitor}' has no known direction of improvement. Set `mode` to min or max.")
    return direction


class MonitoringHook(Hook):
    """Calls `on_metric` after each validation or, if `monitor` is a training metric, after each epoch."""

    priority: str | int = "LOW"  # It runs after the hooks that log metrics.
    state_keys = ("monitor", "mode", "best", "misses")

    def __init__(self, monitor: str, mode: Direction | None, min_delta: float = 0.0) -> None:
        self.monitor = monitor
        self.mode = mode
        self.min_delta = min_delta
        self.best: float | None = None
        self.stale_count = 0  # The number of consecutive evaluations without improvement.

    def on_metric(self, runner: Runner, improved: bool) -> None:
        """Handle a new metric value. `improved` is whether it improves on `best` by more than `min_delta`."""
        raise NotImplementedError

    def check_run(self, runner: Runner) -> None:
        self.mode = resolve_metric_direction(runner, self.monitor, self.mode)
        self.monitor = resolve_metric_name(runner, self.monitor)

    def after_train_epoch(self, runner: Runner) -> None:
        if self.monitor.startswith("train/"):
            self.update_best(runner)

    def after_val(self, runner: Runner) -> None:
        if self.monitor.startswith("val/"):
            self.update_best(runner)

    def update_best(self, runner: Runner) -> None:
        """Compare the latest value with `best`, and call `on_metric`. A provisional validation changes no state."""
        # A hook may have logged a value of its own rank's rows, and all ranks must make the same decision.
        value = runner.group.all_gather_object(runner.metrics.get(self.monitor, math.nan))[0]
        sign = 1 if self.mode == "max" else -1
        improved = math.isfinite(value) and (self.best is None or sign * (value - self.best) > self.min_delta)
        if not runner.is_provisional:
            self.best = value if improved else self.best
            self.stale_count = 0 if improved else self.stale_count + 1
        self.on_metric(runner, improved)

    def state_dict(self) -> dict[str, Any]:
        return {"monitor": self.monitor, "mode": self.mode, "best": self.best, "misses": self.stale_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.monitor in (state["monitor"], f"{state['monitor']}_macro") and state["mode"] == self.mode:
            self.best = state["best"]
            self.stale_count = state["misses"]
