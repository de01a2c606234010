"""The base class of hooks. Its stages and helpers have mmengine's names and arguments."""

from __future__ import annotations

from collections.abc import Sized
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainer_cli.engine.runner import Runner


class Hook:
    """The base class of hooks. A checkpoint stores a hook's `state_dict` if defined, and its attributes otherwise."""

    priority: str | int = "NORMAL"
    observes_only = False  # Set if the hook cannot affect results. It may then be added or removed on resume.
    main_process_only = False
    provides: tuple[str, ...] = ()  # The metrics that it logs for other hooks to monitor, such as "val/bleu".

    @property
    def runs_in_provisional_validation(self) -> bool:
        """Whether the hook is called for the extra validation at a mid-epoch stop, which a resume discards."""
        return self.observes_only and not hasattr(self, "state_dict")

    stages = (
        "before_run",
        "after_load_checkpoint",
        "before_train",
        "before_train_epoch",
        "before_train_iter",
        "after_train_iter",
        "after_train_epoch",
        "before_val",
        "before_val_epoch",
        "before_val_iter",
        "after_val_iter",
        "after_val_epoch",
        "after_val",
        "before_save_checkpoint",
        "after_train",
        "before_test",
        "before_test_epoch",
        "before_test_iter",
        "after_test_iter",
        "after_test_epoch",
        "after_test",
        "after_run",
    )

    def check_run(self, runner: Runner) -> None:
        """Raise `InputError` if the hook cannot work in this training run. It is called before anything is written."""

    def before_run(self, runner: Runner) -> None: ...
    def after_run(self, runner: Runner) -> None: ...
    def before_train(self, runner: Runner) -> None: ...
    def after_train(self, runner: Runner) -> None: ...
    def before_val(self, runner: Runner) -> None: ...
    def after_val(self, runner: Runner) -> None: ...
    def before_test(self, runner: Runner) -> None: ...
    def after_test(self, runner: Runner) -> None: ...
    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None: ...
    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None: ...

    def before_train_epoch(self, runner: Runner) -> None:
        self._before_epoch(runner, mode="train")

    def after_train_epoch(self, runner: Runner) -> None:
        self._after_epoch(runner, mode="train")

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._before_iter(runner, batch_idx=batch_idx, data_batch=data_batch, mode="train")

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self._after_iter(runner, batch_idx=batch_idx, data_batch=data_batch, outputs=outputs, mode="train")

    def before_val_epoch(self, runner: Runner) -> None:
        self._before_epoch(runner, mode="val")

    def after_val_epoch(self, runner: Runner, metrics: Any = None) -> None:
        self._after_epoch(runner, mode="val")

    def before_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._before_iter(runner, batch_idx=batch_idx, data_batch=data_batch, mode="val")

    def after_val_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self._after_iter(runner, batch_idx=batch_idx, data_batch=data_batch, outputs=outputs, mode="val")

    def before_test_epoch(self, runner: Runner) -> None:
        self._before_epoch(runner, mode="test")

    def after_test_epoch(self, runner: Runner, metrics: Any = None) -> None:
        self._after_epoch(runner, mode="test")

    def before_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        self._before_iter(runner, batch_idx=batch_idx, data_batch=data_batch, mode="test")

    def after_test_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self._after_iter(runner, batch_idx=batch_idx, data_batch=data_batch, outputs=outputs, mode="test")

    def _before_epoch(self, runner: Runner, mode: str = "train") -> None: ...
    def _after_epoch(self, runner: Runner, mode: str = "train") -> None: ...
    def _before_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, mode: str = "train") -> None: ...
    def _after_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None, mode: str = "train"
    ) -> None: ...

    def every_n_epochs(self, runner: Runner, n: int, start: int = 0) -> bool:
        return _is_multiple(runner.epoch + 1 - start, n)

    def every_n_train_iters(self, runner: Runner, n: int, start: int = 0) -> bool:
        return _is_multiple(runner.iter + 1 - start, n)

    def every_n_inner_iters(self, batch_idx: int, n: int) -> bool:
        return _is_multiple(batch_idx + 1, n)

    def end_of_epoch(self, dataloader: Sized, batch_idx: int) -> bool:
        return batch_idx + 1 == len(dataloader)

    def is_last_train_epoch(self, runner: Runner) -> bool:
        return runner.epoch + 1 == runner.max_epochs

    def is_last_train_iter(self, runner: Runner) -> bool:
        return runner.iter + 1 == runner.max_iters

    def get_triggered_stages(self) -> list[str]:
        """Return the stages that this hook overrides, directly or through a fallback such as `_before_iter`."""
        return [
            stage
            for stage in self.stages
            if overrides_method(self, Hook, stage) or overrides_method(self, Hook, _get_fallback_name(stage))
        ]


def overrides_method(instance: object, base_class: type, method_name: str) -> bool:
    """Return whether `instance`, or its class, replaces the method that `base_class` defines."""
    return getattr(getattr(instance, method_name), "__func__", None) is not getattr(base_class, method_name)


def _get_fallback_name(stage: str) -> str:
    prefix, *_, unit = stage.split("_")
    return f"_{prefix}_{unit}" if unit in ("epoch", "iter") else stage


def _is_multiple(step_count: int, interval: int) -> bool:
    return interval > 0 and step_count >= 0 and step_count % interval == 0
