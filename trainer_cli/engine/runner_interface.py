"""The runner's interface for hooks: its components, logging, and requests to save or stop."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from trainer_cli.checkpoint.weights import get_model_weights
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.loaders.base import Loader
from trainer_cli.engine.dispatch import HookDispatcher
from trainer_cli.engine.metric_logger import MetricLogger
from trainer_cli.engine.modes import swap_weights
from trainer_cli.engine.run_length import RunLength
from trainer_cli.engine.saver import CheckpointSaver
from trainer_cli.engine.step import Step
from trainer_cli.errors import InputError


@dataclass
class ControlRequests:
    """The requests of hooks and signals during a step. The fields are integers, so one all-reduce merges them."""

    save: int = 0
    persistent: int = 0
    best: int = 0
    finish: int = 0
    pause: int = 0
    signal: int = 0  # The number of a stop signal.


class RunnerInterface:
    config: TrainerConfig
    model: nn.Module
    hooks: HookDispatcher
    loaders: Mapping[str, Loader]
    journal: MetricLogger
    saver: CheckpointSaver | None
    length: RunLength
    epoch: int  # The number of completed epochs.
    iter: int  # The number of completed steps.
    stopped_early: bool
    weights_to_score: dict[str, Tensor] | None
    _step: Step | None
    _split: str
    _requests: ControlRequests | None

    @property
    def step(self) -> Step:
        if self._step is None:
            raise AttributeError("This runner was built for evaluation, so it has no `step` and no optimizer.")
        return self._step

    @property
    def optimizers(self) -> dict[str, Optimizer]:
        return {name: wrapper.optimizer for name, wrapper in self.step.optimizer_wrappers.items()}

    @property
    def optimizer(self) -> Optimizer:
        """The optimizer, or the first of several."""
        return next(iter(self.step.optimizer_wrappers.values())).optimizer

    @optimizer.setter
    def optimizer(self, value: Optimizer) -> None:
        raise InputError(
            "runner.optimizer cannot be assigned, because a resumed run builds its optimizers from the config. Modify "
            "it in place, with `state.clear()`, `param_groups` or `add_param_group`. To switch algorithms, declare "
            "both in `optimizers` and choose one in the task's `training_step`, or start a run with --init-model-path."
        )

    @property
    def train_dataloader(self) -> Loader:
        return self.loaders["train"]

    @property
    def val_dataloader(self) -> Loader | None:
        """The validation loader, or the first of several."""
        return next(iter(self.get_loaders("val").values()), None)

    @property
    def test_dataloader(self) -> Loader | None:
        return self.loaders.get("test")

    def get_loaders(self, split: str) -> dict[str, Loader]:
        """Return the loaders of `split` by source name. A split with a single source uses the name ""."""
        return {key.partition("/")[2]: loader for key, loader in self.loaders.items() if key.partition("/")[0] == split}

    @property
    def work_dir(self) -> Path:
        return self._require_saver().run_directory.path

    @property
    def run_id(self) -> str:
        """The run's id. A resume keeps it, and a change that affects the results replaces it."""
        return self._require_saver().record.id

    @property
    def lr_scale(self) -> float:
        """The factor on every optimizer's scheduled learning rate."""
        return next(iter(self.step.optimizer_wrappers.values())).lr_scale

    @lr_scale.setter
    def lr_scale(self, value: float) -> None:
        for wrapper in self.step.optimizer_wrappers.values():
            wrapper.lr_scale = value

    @property
    def micro_batch_size(self) -> int | str | None:
        """The step's current micro-batch size, which an out-of-memory error may have reduced, or else the config's."""
        return getattr(self._step, "micro_batch_size", self.config.train.micro_batch_size)

    @property
    def has_steps_left(self) -> bool:
        return not self.stopped_early and self.iter < self.length.max_steps and self.epoch < self.length.max_epochs

    def get_evaluation_weights(self) -> dict[str, Tensor]:
        """Return the weights that are evaluated and saved instead of the live ones, by name.

        They are those of the optimizers' evaluation mode, and the entries of `weights_to_score` whose name and shape
        match a current weight of the model.
        """
        wrappers = self._step.optimizer_wrappers.values() if self._step else ()
        if not (self.weights_to_score or any(wrapper.has_modes for wrapper in wrappers)):
            return {}
        model_weights = get_model_weights(self.model)
        weights: dict[str, Tensor] = {}
        for wrapper in wrappers:
            with wrapper.use_evaluation_mode() as parameters:
                parameter_ids = set(map(id, parameters))
                weights |= {
                    name: weight.detach().clone()
                    for name, weight in model_weights.items()
                    if id(weight) in parameter_ids
                }
        return weights | {
            name: tensor
            for name, tensor in (self.weights_to_score or {}).items()
            if name in model_weights and model_weights[name].shape == tensor.shape
        }

    @contextmanager
    def use_evaluation_weights(self) -> Iterator[None]:
        """Load the weights of `get_evaluation_weights` into the model during the block."""
        with ExitStack() as stack:
            for wrapper in self.step.optimizer_wrappers.values():
                stack.enter_context(wrapper.use_evaluation_mode())
            stack.enter_context(swap_weights(self.model, self.get_evaluation_weights()))
            self.step.synchronize_parameters()
            yield

    def log(self, values: Mapping[str, Any] | str, value: Any = None) -> None:
        """Add scalars to this step's row of the log: `log({"name": 1.0})` or `log("name", 1.0)`."""
        self.journal.log({values: value} if isinstance(values, str) else values, self._split)

    def log_image(self, name: str, image: Any) -> None:
        """Log a Pillow image, or a tensor or array of one image or a batch of them."""
        from trainer_cli.engine.media import to_pil_image  # Most runs do not need Pillow.

        self.journal.log_media(name, to_pil_image(image))

    def log_text(self, name: str, text: str) -> None:
        """Log `text` to the run directory, the report and the trackers."""
        self.journal.log_media(name, str(text))

    def log_losses(self) -> None:
        """Log the learning rates, and the mean of each loss since it was last logged."""
        self.journal.log_losses(self._get_learning_rates())

    def request_checkpoint(self, persistent: bool = True, best: bool = False) -> None:
        """Save a checkpoint when this step ends, and mark it as the best one if `best` is set.

        At the end of an epoch, a `persistent` checkpoint is saved as that epoch's `pass-N` directory.
        """
        requests = self._get_requests()
        requests.save = 1
        requests.persistent |= persistent
        requests.best |= best

    def request_stop(self, finished: bool = True) -> None:
        """Save and stop when this step ends. With `finished=False` the run pauses, and the same command resumes it."""
        if finished:
            self._get_requests().finish = 1
        else:
            self._get_requests().pause = 1

    def _call_startup_stage(self, stage: str) -> None:
        """Call a stage in which a hook may build a torch scheduler, which must start from the current rates."""
        with ExitStack() as stack:
            for wrapper in self._step.optimizer_wrappers.values() if self._step else ():
                stack.enter_context(wrapper.reset_initial_rates())
            self.hooks.call_stage(stage, self)

    def _apply_learning_rate_edits(self, schedule_step: int) -> None:
        """Make the changes of a `before_train_iter` take effect in this step, whose rates are already set."""
        for wrapper in self.step.optimizer_wrappers.values():
            wrapper.propagate_first_group_edits()
            if wrapper.lr_scale != wrapper.applied_lr_scale:
                wrapper.set_learning_rate(schedule_step, self.epoch, self.journal.latest)

    def _get_learning_rates(self) -> dict[str, float]:
        learning_rates = {
            name: optimizer.param_groups[0].get("lr") or 0.0 for name, optimizer in self.optimizers.items()
        }
        logged_values = {"lr": next(iter(learning_rates.values()))}
        if len(learning_rates) > 1:
            logged_values |= {f"lr/{name}": learning_rate for name, learning_rate in learning_rates.items()}
        return logged_values

    def _require_saver(self) -> CheckpointSaver:
        if self.saver is None:
            raise InputError(
                "A hook uses `runner.work_dir` or `runner.run_id`, but this runner has no run directory. "
                "Run the hook with `trainer train` or `build_runner`."
            )
        return self.saver

    def _get_requests(self) -> ControlRequests:
        self._requests = self._requests or ControlRequests()
        return self._requests
