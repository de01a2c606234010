"""Buffering a run's losses and logged values. Losses are read from the device and checked for NaN in batches."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trainer_cli.engine.running_means import RunningMeans, fetch_columns
from trainer_cli.engine.step import StepOutputs
from trainer_cli.errors import RunError
from trainer_cli.utils.log import format_count, log

LogRow = dict[str, Any]
POSITION_KEYS = ("split", "pass", "step", "provisional")  # The entries of a row that are not metrics.
_MAX_PENDING_STEPS = 50


class MetricLogger:
    """Collects values until the step ends, so that each step logs one row for each split.

    Attributes:
        latest: The most recent value of each metric, under keys such as "train/loss".
        listeners: Functions that receive each row.
        media_listeners: Functions that receive a name, a text or image, and the step.
    """

    state_keys = ("latest", "sums", "skipped")
    nested_state_keys = (("sums", ("row", "pass")),)

    def __init__(self, skip_non_finite: bool) -> None:
        self.skip_non_finite = skip_non_finite
        self.latest: dict[str, float] = {}
        self.listeners: list[Callable[[LogRow], None]] = []
        self.media_listeners: list[Callable[[str, Any, int], None]] = []
        self.has_pending_rows = False
        self._pending_rows: dict[str, LogRow] = {}  # By split.
        self._pending_media: dict[str, Any] = {}
        self._pending_steps: list[StepOutputs] = []
        self._latest_step = 0
        self._row_means = RunningMeans()  # Since the losses were last logged.
        self._epoch_means = RunningMeans()
        self._skipped_step_count = 0
        self._state_before_provisional: dict[str, Any] | None = None
        self._is_provisional = False

    def record_step(self, step: int, outputs: StepOutputs) -> None:
        """Queue a step's outputs, which stay on the device until `fetch_losses`."""
        self._pending_steps.append(outputs.copy())  # A hook may add entries to the original.
        self._latest_step = step
        if len(self._pending_steps) == _MAX_PENDING_STEPS:
            self.fetch_losses()

    def fetch_losses(self) -> None:
        """Read the queued losses from the device. Raise `RunError` if one is not finite, unless those are skipped."""
        steps = self._pending_steps
        if not steps:
            return
        self._pending_steps = []
        columns = fetch_columns(steps)
        weights = columns.pop("weight")
        skipped_flags = columns.pop("skipped", [])
        if self.skip_non_finite:
            self._skipped_step_count += sum(map(bool, skipped_flags))
        for index, loss in enumerate(columns["loss"]):
            if math.isfinite(loss):
                continue
            if weights[index] and not self.skip_non_finite:
                step = self._latest_step - len(steps) + 1 + index
                raise RunError(
                    f"The loss is {'NaN' if math.isnan(loss) else 'infinite'} at step {step}. "
                    "No checkpoint was saved from that step on. "
                    "Check the data, lower optimizer.lr, set optimizer.clip_norm, or set train.on_nan=skip."
                )
            weights[index] = 0
        self._row_means.add(columns, weights)
        self._epoch_means.add(columns, weights)

    def log_losses(self, learning_rates: Mapping[str, float]) -> None:
        """Log the mean of each loss since it was last logged, together with `learning_rates`."""
        self.fetch_losses()
        means = self._row_means.compute_means()
        self._row_means = RunningMeans()
        if means:
            self.log({**means, **learning_rates}, "train")

    def end_epoch(self, learning_rates: Mapping[str, float], step_count: int) -> None:
        """Log the remaining losses, and store the epoch's means in `latest`. Raise `RunError` if no loss was finite."""
        self.log_losses(learning_rates)
        means = self._epoch_means.compute_means()
        self._epoch_means = RunningMeans()
        self.latest.update({f"train/{name}": value for name, value in means.items()})
        skipped_count = self._skipped_step_count
        self._skipped_step_count = 0
        if skipped_count >= step_count and not means:
            raise RunError(
                f"Every step of the epoch that ended at step {self._latest_step} had a loss that is NaN or infinite, "
                "so train.on_nan=skip skipped them all. Check the data, or lower optimizer.lr."
            )
        if skipped_count:
            log.warning(
                f"Skipped {format_count(skipped_count, 'step')} of this epoch with a non-finite loss or gradient "
                "(train.on_nan=skip)."
            )

    def log(self, values: Mapping[str, Any], split: str) -> None:
        """Add scalar `values` to the current step's row for `split`."""
        scalars = {name: float(value) for name, value in values.items()}
        self._pending_rows.setdefault(split, {}).update(scalars)
        self.latest.update({f"{split}/{name}": value for name, value in scalars.items()})
        self.has_pending_rows = True

    def log_media(self, name: str, content: Any) -> None:
        """Log a string or a Pillow image for the current step."""
        self._pending_media[name] = content
        self.has_pending_rows = True

    def flush(self, epoch: int, step: int) -> None:
        """Send the pending rows and media to the listeners."""
        rows = self._pending_rows
        media = self._pending_media
        self._pending_rows = {}
        self._pending_media = {}
        self.has_pending_rows = False
        marker = {"provisional": True} if self._is_provisional else {}
        for split, values in rows.items():
            position: LogRow = {"split": split, "pass": epoch, "step": step}
            for listener in self.listeners:
                listener(position | values | position | marker)  # The position comes first, and cannot be overridden.
        for name, content in media.items():
            for media_listener in self.media_listeners:
                media_listener(name, content, step)

    @contextmanager
    def mark_provisional(self) -> Iterator[None]:
        """Mark the rows that the block logs as provisional, and freeze `state_dict`, so that a resume discards them."""
        self._state_before_provisional = copy.deepcopy(self.state_dict())
        self._is_provisional = True
        try:
            yield
        finally:
            self._is_provisional = False

    @contextmanager
    def suspend_listeners(self) -> Iterator[None]:
        """Send none of the rows that the block flushes. They still update `latest`."""
        listeners = self.listeners
        self.listeners = []
        try:
            yield
        finally:
            self.listeners = listeners

    def state_dict(self) -> dict[str, Any]:
        self.fetch_losses()
        if self._state_before_provisional:
            return self._state_before_provisional
        sums = {"row": self._row_means.sums, "pass": self._epoch_means.sums}
        return {"latest": self.latest, "sums": sums, "skipped": self._skipped_step_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.latest.clear()
        self.latest.update(state["latest"])
        self._row_means = RunningMeans(state["sums"]["row"])
        self._epoch_means = RunningMeans(state["sums"]["pass"])
        self._skipped_step_count = state["skipped"]
        self._pending_rows = {}
        self._pending_media = {}


def get_row_metrics(row: LogRow) -> dict[str, float]:
    """Return a row's metrics under keys such as "train/loss"."""
    return {f"{row['split']}/{name}": value for name, value in row.items() if name not in POSITION_KEYS}
