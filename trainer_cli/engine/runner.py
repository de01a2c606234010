"""The training loop: the counters, the hook stages, and when to validate, save and stop."""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from torch import Tensor

from trainer_cli.checkpoint.run_directory import RunResult
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.callbacks import DataContext
from trainer_cli.data.loaders.base import Loader
from trainer_cli.distributed.fsdp_errors import explain_sharding_errors
from trainer_cli.engine.dispatch import CallbackDispatcher, HookDispatcher, StageMethod
from trainer_cli.engine.evaluation_result import EvaluationResult
from trainer_cli.engine.evaluation_stages import evaluate_sources, run_evaluation_stages
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.metric_logger import MetricLogger
from trainer_cli.engine.plan import Plan
from trainer_cli.engine.run_ending import end_training, store_final_metrics
from trainer_cli.engine.run_length import RunLength
from trainer_cli.engine.run_state import ResumeState, RunState
from trainer_cli.engine.runner_interface import ControlRequests, RunnerInterface
from trainer_cli.engine.saver import CheckpointSaver
from trainer_cli.engine.signals import StopSignalHandler
from trainer_cli.engine.step import Step, StepFunction
from trainer_cli.errors import InputError, Interrupted
from trainer_cli.state.snapshot import rollback_changes
from trainer_cli.state.state_map import check_all_serializable
from trainer_cli.state.state_methods import preserve_explicit_state
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.utils.log import log
from trainer_cli.utils.randomness import derive_seed, fork_global_rngs

if TYPE_CHECKING:
    from trainer_cli.execution.speedup import Speedup


class Runner(RunnerInterface):
    """Trains or evaluates one model. Use `build_runner` to construct one from a config.

    Without a `step` it can only evaluate, and without a `saver` it writes nothing. Thresholds and calibration are
    fitted on the validation data only if `val_is_held_out`.
    """

    def __init__(
        self,
        config: TrainerConfig,
        forward_pass: ForwardPass,
        loaders: Mapping[str, Loader],
        plan: Plan,
        hooks: HookDispatcher,
        *,
        step: Step | None = None,
        callbacks: CallbackDispatcher | None = None,
        speedups: Sequence[Speedup] = (),
        saver: CheckpointSaver | None = None,
        resume_state: ResumeState | None = None,
        val_is_held_out: bool = True,
    ) -> None:
        self.config = config
        self.forward_pass = forward_pass
        self.loaders = loaders
        self.plan = plan
        self.hooks = hooks
        self.callbacks = callbacks or CallbackDispatcher({})
        self.speedups = speedups
        self.saver = saver
        self.model = forward_pass.model
        self.task = forward_pass.task
        self.group = forward_pass.group
        self.logger = log
        self.journal = MetricLogger(config.train.on_nan == "skip")
        self.metrics = self.journal.latest  # It has keys such as "train/loss" and "val/accuracy".
        self.evaluation_results: dict[str, EvaluationResult] = {}  # The latest result for each split.
        self.final_metrics: dict[str, dict[str, Any]] = {}  # Once finished: the best checkpoint's results by split.
        self.weights_to_score: dict[str, Tensor] | None = None  # A hook's replacements for the live weights.
        self.status: Literal["new", "running", "finished", "paused"] = "new"
        self.epoch = forward_pass.context.epoch
        self.iter = forward_pass.context.step
        self.batch_idx = 0
        self.max_epochs = self.epoch
        self.max_iters = self.iter
        self.stopped_early = bool(resume_state and resume_state.stopped_early)
        self.last_validation_step: int | None = None
        self.is_provisional = False  # Whether the latest validation is one that a resume discards.
        self.has_final_weights = False  # Whether `after_train` has written the weights that are the run's result.
        self.train_next_phase: Callable[[Runner], None] | None = None  # `train` calls it once the run has finished.
        self.step_checks: list[StageMethod] = []  # They are called when a step ends, and again on resume.
        self.final_checks: list[StageMethod] = []  # They are called after the hooks' `after_train`.
        self._step = step
        self._resume_state = resume_state
        self._split = "train"
        self.val_is_held_out = val_is_held_out
        self._requests: ControlRequests | None = None
        self._signal_handler = StopSignalHandler()
        self._stop_signal = 0
        if step:
            self._initialize_position(resume_state)
            self.state = RunState(self)

    def _initialize_position(self, resume_state: ResumeState | None) -> None:
        loader = self.train_dataloader
        self.length = RunLength.from_config(self.config.train, loader)
        if resume_state:
            loader.load_state_dict(resume_state.saved_state.state_dicts["loader"])
            self.epoch = resume_state.position["pass"]
            self.iter = resume_state.position["step"]
        else:
            self.epoch = self.config.train.start_pass
            self.iter = self.epoch * self.length.steps_per_epoch
        self.batch_idx = loader.position
        self.forward_pass.context.epoch = self.epoch
        self.forward_pass.context.step = self.iter
        self.max_epochs = self.length.epoch_count
        self.max_iters = self.length.compute_final_step(self.epoch, self.iter, self.batch_idx)

    def train(self, between_phases: Callable[[], None] = lambda: None) -> dict[str, float]:
        """Train, and return the latest training metrics with the best checkpoint's validation and test metrics.

        After a stop signal, save a checkpoint and raise `SystemExit`. A second call only returns the metrics.
        With `train.refit`, this runner then calls `between_phases`, and becomes that of the refit, which keeps the
        validation metrics.
        """
        if self.status == "new":
            self._train_phase()
        train_next_phase = self.train_next_phase
        if self.status == "finished" and train_next_phase:
            self.train_next_phase = None
            between_phases()
            train_next_phase(self)
        return dict(self.metrics)

    def _train_phase(self) -> None:
        self.status = "running"
        with ExitStack() as stack:
            if self.saver:
                stack.enter_context(self.saver.open_run(self.has_steps_left))
            seed = derive_seed(self.config.train.seed, "model", self.group.rank, self.iter)
            stack.enter_context(fork_global_rngs(seed, self.group.device))
            stack.enter_context(self._open_run())
            with self._signal_handler.handle_signals():
                self._train_epochs()
            end_training(self)
            if self._stop_signal:
                log.info(
                    f"Received {signal.Signals(self._stop_signal).name}. Saved a checkpoint at step {self.iter:,}; "
                    "run the same command to resume."
                )
                raise Interrupted(self._stop_signal)

    def evaluate(self, split: str) -> EvaluationResult:
        """Evaluate the current weights on `split`, which is "val" or "test".

        A call from a hook during training calls no hook, logs nothing, and does not affect the run.
        """
        if not self.get_loaders(split):
            raise InputError(f"runner.evaluate({split!r}) needs that split. Set data.{split}.")
        if self.status == "running":
            seed = derive_seed(self.config.train.seed, split)
            with self.use_evaluation_weights(), fork_global_rngs(seed, self.group.device):
                return evaluate_sources(self, split, HookDispatcher({}), self.postprocessing)
        with self._open_run():
            return self.evaluate_split(split, self.hooks, self.postprocessing)

    @property
    def postprocessing(self) -> PostprocessingParameters | None:
        """The calibration, threshold and intervals that were fitted for the current weights."""
        if self.last_validation_step == self.iter:
            return self.evaluation_results["val"].postprocessing
        return self.forward_pass.context.postprocessing

    @contextmanager
    def apply_execution_plan(self) -> Iterator[StepFunction]:
        """Apply the plan and its speed-ups during the block, and yield the function that runs one step."""
        with ExitStack() as stack:
            stack.enter_context(self.plan.apply_settings(self.model))
            step_function: Any = self._step
            for speedup in self.speedups:
                stack.enter_context(speedup.enter_run_context())
                if step_function:
                    step_function = speedup.wrap_step(step_function)
            yield step_function and self.plan.wrap_step(step_function)

    @contextmanager
    def _open_run(self) -> Iterator[None]:
        with explain_sharding_errors(), self.apply_execution_plan() as self._step_function:
            try:
                self._call_startup_stage("before_run")
                yield
            finally:
                self.hooks.call_stage("after_run", self)

    def _train_epochs(self) -> None:
        if self._resume_state:
            self.state.load_state_dicts(self._resume_state)
            self.hooks.call_stage("after_load_checkpoint", self, self._resume_state.hook_entries)
        self._call_startup_stage("before_train")
        self._call_data_callbacks("ds_begin", 0, 0, 0)
        self.state.state_map.snapshot_after_hooks()
        if self.saver:
            self.state.state_map.check_no_iterators()
        if self._resume_state:
            self.state.restore_state(self._resume_state)
            self._run_step_checks()
        elif self.journal.has_pending_rows:
            self.journal.flush(self.epoch, self.iter)
        while self._should_continue():
            self._begin_epoch()
            self._train_epoch()
        started_epochs = self.epoch + bool(self.batch_idx)
        self._call_data_callbacks("ds_end", started_epochs, self.batch_idx or self.length.steps_per_epoch, self.iter)
        if self.saver:
            self.saver.wait_for_saves()

    def _should_continue(self) -> bool:
        return self.status == "running" and self.has_steps_left

    def _begin_epoch(self) -> None:
        mid_epoch_state = self._resume_state if self.batch_idx > 0 else None
        self._resume_state = None
        self.forward_pass.train()
        if mid_epoch_state:
            self.hooks.replay_stage("before_train_epoch", self)
        else:
            self.hooks.call_stage("before_train_epoch", self)
        self._call_data_callbacks("ds_epoch_begin", self.epoch + 1, self.batch_idx, self.iter)
        if mid_epoch_state:
            self.state.restore_state(mid_epoch_state)

    def _train_epoch(self) -> None:
        loader = self.train_dataloader
        epoch = self.epoch
        before_iter_hooks = self.hooks.by_stage["before_train_iter"]
        after_iter_hooks = self.hooks.by_stage["after_train_iter"]
        has_callbacks = bool(self.callbacks.by_name)
        validation_interval = self.config.train.val_every_steps
        # Counting by epochs keeps a schedule's position when a resume changes the batch size.
        counts_by_epochs = loader.has_fixed_epoch_length and not self.config.train.num_steps
        schedule_offset = epoch * self.length.steps_per_epoch if counts_by_epochs else self.iter - self.batch_idx
        with closing(loader.continue_epoch(epoch)) as batches:
            while True:
                batch_index = self.batch_idx
                if has_callbacks:
                    self._call_data_callbacks("ds_step_begin", epoch + 1, batch_index + 1, self.iter + 1)
                batch, global_size, ends_epoch = next(batches)
                for wrapper in self.step.optimizer_wrappers.values():
                    wrapper.set_learning_rate(schedule_offset + batch_index, epoch, self.metrics)
                for hook in before_iter_hooks:
                    hook(self, batch_index, batch)
                    self._apply_learning_rate_edits(schedule_offset + batch_index)
                outputs = self._step_function(batch, global_size)
                self.journal.record_step(self.iter + 1, outputs)
                for hook in after_iter_hooks:
                    hook(self, batch_index, batch, outputs)
                if has_callbacks:
                    self._call_data_callbacks("ds_step_end", epoch + 1, batch_index + 1, self.iter + 1)
                self.iter += 1
                self.forward_pass.context.step = self.iter
                self.batch_idx = batch_index + 1
                if self.iter == 1 and self.saver:  # Most user code has created all of its state by now.
                    check_all_serializable(self.state.find_unserializable())
                if ends_epoch:
                    self._end_epoch()
                if self.journal.has_pending_rows:
                    self.journal.flush(epoch, self.iter)
                is_validation_due = ends_epoch or (validation_interval and self.iter % validation_interval == 0)
                if is_validation_due and self.val_dataloader:
                    self.run_validation(self.hooks)
                try:
                    self._run_step_checks()
                except InputError as error:
                    self._save_and_raise(error)
                if self._handle_requests() or ends_epoch:
                    return

    def _run_step_checks(self) -> None:
        for check in self.step_checks:
            check(self)

    def _save_and_raise(self, error: InputError) -> NoReturn:
        """Save a checkpoint, so that the run resumes from this step once `error` is resolved."""
        if not self.saver:
            raise error
        self.request_checkpoint(persistent=False)
        self._handle_requests()
        self.saver.wait_for_saves()
        raise InputError(f"{error}\nSaved a checkpoint at step {self.iter:,}, from which the run resumes.") from None

    def _end_epoch(self) -> None:
        self.journal.end_epoch(self._get_learning_rates(), self.batch_idx)
        self.hooks.call_stage("after_train_epoch", self)
        self._call_data_callbacks("ds_epoch_end", self.epoch + 1, self.batch_idx, self.iter)
        self.epoch += 1
        self.forward_pass.context.epoch = self.epoch
        self.batch_idx = 0
        self.max_iters = self.length.compute_final_step(self.epoch, self.iter, 0)

    def run_validation(self, hooks: HookDispatcher) -> None:
        """Evaluate the evaluation weights on the validation split, and fit the postprocessing."""
        self.journal.fetch_losses()
        with self.use_evaluation_weights():
            self.evaluate_split("val", hooks)
        self.last_validation_step = self.iter

    def _run_provisional_validation(self) -> None:
        """Log and validate at a mid-epoch stop, then roll back all side effects to match an uninterrupted run."""
        loader = self.train_dataloader
        roots = {"model": self.model, "task": self.task, **loader.get_user_components()}
        with self.journal.mark_provisional(), rollback_changes(roots, {"dataset": loader.source_dataset}):
            self.log_losses()
            self.journal.flush(self.epoch, self.iter)
            if self.val_dataloader and self.last_validation_step != self.iter:
                self.is_provisional = True
                with preserve_explicit_state(loader.source_dataset):  # It may provide the validation rows too.
                    self.run_validation(self.hooks.select_provisional_hooks())

    def evaluate_split(
        self, split: str, hooks: HookDispatcher, postprocessing: PostprocessingParameters | None = None
    ) -> EvaluationResult:
        """Evaluate the live weights on `split` during a run, and log the metrics."""
        self._split = split
        result = run_evaluation_stages(self, split, hooks, postprocessing)
        self.flush_log()
        self._split = "train"
        return result

    def _handle_requests(self) -> bool:
        """Save and stop as requested, and return whether training ends.

        This is the only point at which a checkpoint is saved: after the update, its hooks, and any validation.
        """
        if self.saver:
            self.saver.writer.raise_if_failed()
        if self._signal_handler.received_signal:
            self._get_requests().signal = self._signal_handler.received_signal
        if self.iter == self.length.max_steps and self.epoch < self.length.max_epochs:
            self.request_checkpoint(persistent=False)
            if self.batch_idx:
                self._run_provisional_validation()
        if self._requests is None and self.group.size == 1:
            return False
        # This collective runs on the host, so the device continues to execute its queue.
        merged_values = self.group.all_reduce_max(list(vars(self._get_requests()).values()))
        requests = ControlRequests(*merged_values)
        self._requests = None
        self.stopped_early = bool(requests.finish)
        if requests.signal or (requests.pause and self._should_continue()):
            self.status = "paused"
            self._stop_signal = requests.signal
        if self.saver and any(merged_values):
            is_epoch_checkpoint = bool(requests.persistent) and self.batch_idx == 0
            self.saver.save_checkpoint(self, is_epoch_checkpoint=is_epoch_checkpoint, is_best=bool(requests.best))
        return not self._should_continue()

    def mark_finished(self, run_result: RunResult) -> None:
        """Set `status` to finished, and store the best checkpoint's results in `final_metrics` and `metrics`."""
        if self.status == "new" and self._resume_state:
            self.journal.load_state_dict(self._resume_state.saved_state.state_dicts["journal"])
        store_final_metrics(self, run_result)
        self.status = "finished"

    def flush_log(self) -> None:
        """Send the pending log rows, with the index of the epoch that the latest step belongs to."""
        self.journal.flush(max(0, self.epoch - (self.batch_idx == 0)), self.iter)

    def _call_data_callbacks(self, event: str, epoch: int, step_in_epoch: int, step: int) -> None:
        if self.callbacks.by_name:
            ops = self.train_dataloader.pipeline.get_ops_by_name()
            self.callbacks.call_event(event, DataContext(epoch, step_in_epoch, step, self.metrics, ops))
