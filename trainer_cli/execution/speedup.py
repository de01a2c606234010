"""The interface of a speed-up.

A speed-up must be correct by construction. It applies only to allowlisted or guarded code, checks its assumptions
during the run, and leaves the user's objects unchanged.
"""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from trainer_cli.config.schema import TrainConfig
from trainer_cli.data.loaders.base import Loader
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.plan import Plan
from trainer_cli.engine.step import Step, StepFunction
from trainer_cli.execution import allowlist
from trainer_cli.utils.log import log


@dataclass
class StepProfile:
    """The dry run's measurements of one process's forward pass, scaled to a full batch."""

    operation_count: int = 1
    value_count: float = 0  # The number of tensor elements that the operations return.
    draws_random_numbers: bool = False


@dataclass
class Workload:
    """The parts of a run that a speed-up may inspect."""

    train: TrainConfig
    forward_pass: ForwardPass
    plan: Plan
    loaders: Mapping[str, Loader]
    step: Step | None = None  # None in evaluation and prediction.
    mutating_hooks: list[str] = field(default_factory=list)  # Hooks and callbacks that may change state between steps.
    mutated_attributes: list[str] = field(default_factory=list)  # Python state that changed in the dry run.
    is_generating: bool = False  # Whether the model is used only for autoregressive generation.
    step_profile: StepProfile = field(default_factory=StepProfile)

    @property
    def step_count(self) -> int:
        """The total number of steps in the run. It ignores `max_steps`, which only pauses a run."""
        return self.train.num_steps or self.train.num_passes * (self.loaders["train"].steps_per_epoch or 0)

    @property
    def has_user_data_code(self) -> bool:
        """Whether loading a batch runs a user-defined op, dataset, sampler or collate function."""
        for loader in self.loaders.values():
            if not loader.is_repeatable or any(op.is_user_defined for op in loader.pipeline.drop_debug_ops().ops):
                return True
        return False

    @property
    def has_no_user_code_between_steps(self) -> bool:
        """Whether only a step can change the model's state."""
        return not (self.mutating_hooks or self.has_user_data_code or allowlist.has_global_hooks())


class Speedup:
    """A faster way to compute the same result. Override `why_not`, and any of the `around_` methods."""

    changes_process = False  # Whether it changes a process-wide setting, which prediction never does.

    def __init__(self, name: str, workload: Workload) -> None:
        self.name = name
        self.workload = workload
        self.model = workload.forward_pass.model
        self.plan = workload.plan
        self.state: dict[str, Any] = self.plan.speedups.get(name, {})  # JSON values, which are saved with the plan.

    def why_not(self) -> str | None:
        """Return why the speed-up does not apply to this run, or None. A resumed run reuses the stored result."""
        return None

    def prepare(self) -> None:
        """Update `state` or the plan. It is called once, when the speed-up is selected."""

    def around_run(self) -> AbstractContextManager[Any]:
        """Return a context for the full run."""
        return nullcontext()

    def wrap_step(self, run_step: StepFunction) -> StepFunction:
        """Return the function to call for each training step instead of `run_step`."""
        return run_step

    def create_forward_context(self) -> AbstractContextManager[Any]:
        """Return a context for one call of the task's `forward`."""
        return nullcontext()

    @property
    def is_enabled(self) -> bool:
        return self.name in self.plan.speedups

    def step_aside(self, reason: str) -> None:
        """Disable the speed-up for the rest of the run, also after a resume, and log `reason`."""
        if self.plan.speedups.pop(self.name, None) is not None:
            self.plan.disabled_reasons[self.name] = reason
            log.info(f"Disabled {self.name}: {reason}. Continuing without it.")

    @contextmanager
    def enter_run_context(self) -> Iterator[None]:
        """Enter `around_run`, and register `create_forward_context` with the forward pass."""
        wrappers = self.workload.forward_pass.wrappers
        has_forward_context = type(self).create_forward_context is not Speedup.create_forward_context
        with self.around_run():
            if has_forward_context:
                wrappers.append(self._enter_if_enabled)
            try:
                yield
            finally:
                if has_forward_context:
                    wrappers.remove(self._enter_if_enabled)

    def _enter_if_enabled(self) -> AbstractContextManager[Any]:
        return self.create_forward_context() if self.is_enabled else nullcontext()
