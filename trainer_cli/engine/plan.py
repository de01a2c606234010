"""The execution plan: every choice that affects a run's numerics.

It depends on the config and the hardware, never on timing.
"""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, ParamSpec, TypeVar

import torch
import torch.utils.deterministic
from torch import nn

from trainer_cli.errors import RunError
from trainer_cli.utils.log import format_count

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

# `best_effort` uses a deterministic kernel wherever torch has one. `strict` also raises an error where it has none.
Determinism = Literal["off", "best_effort", "strict"]

_MISSING_KERNEL_MESSAGE = "does not have a deterministic implementation"
_SUMMARY_LABELS = {"compile": "compiled", "cuda_graph": "CUDA graphs"}  # The speed-ups with a dedicated config key.


@dataclass
class Plan:
    """How a run is executed. It is saved in each checkpoint, so that a resumed run repeats it."""

    device: str
    process_count: int
    precision: str
    thread_count: int
    is_tiny: bool = False  # Whether the overhead of calling torch exceeds the step's arithmetic.
    needs_gradients: bool = False  # Whether validation takes derivatives.
    loss_names: list[str] = field(default_factory=lambda: ["loss"])  # The values that the task reports.
    speedups: dict[str, dict[str, Any]] = field(default_factory=dict)  # The state of each enabled speed-up.
    disabled_reasons: dict[str, str] = field(default_factory=dict)  # Why each other speed-up is disabled.
    determinism: Determinism = "off"
    checkpoints_activations: bool = False

    def format_summary(self) -> str:
        """Return the choices that a user can change in the config, as one line."""
        items = [self.device]
        if self.process_count > 1:
            items.append(format_count(self.process_count, "process"))
        if self.device == "cpu":
            items.append(format_count(self.thread_count, "thread"))
        items.append(self.precision)
        if self.determinism == "strict":
            items.append("deterministic")
        if self.checkpoints_activations:
            items.append("activation checkpointing")
        items += [label for name, label in _SUMMARY_LABELS.items() if name in self.speedups]
        return ", ".join(items)

    @contextmanager
    def apply_settings(self, model: nn.Module) -> Iterator[None]:
        """Set the process's thread count and kernel selection for the duration of a run."""
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(self.thread_count)
            if self.precision == "tf32":
                _override_attribute(stack, torch.backends.cuda.matmul, "allow_tf32", True)
            if self.determinism != "off":
                os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
                # Metrics and hooks may use operations that the dry run did not execute, so only the step is strict.
                stack.enter_context(use_deterministic_kernels(is_strict=False))
                stack.enter_context(warnings.catch_warnings())
                warnings.filterwarnings("ignore", f".*{_MISSING_KERNEL_MESSAGE}")
                _override_attribute(stack, torch.backends.cudnn, "benchmark", False)
                # Filling every new tensor with NaN costs a kernel launch, and only helps to find bugs.
                _override_attribute(stack, torch.utils.deterministic, "fill_uninitialized_memory", False)
                # cuDNN draws the dropout between recurrent layers from a private generator, which cannot be saved.
                if any(isinstance(module, nn.RNNBase) and module.dropout for module in model.modules()):
                    _override_attribute(stack, torch.backends.cudnn, "enabled", False)
            yield

    def wrap_step(self, step_function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        """Return `step_function` with the kernel selection of a training step."""
        if self.determinism != "strict":
            return step_function

        def run_strict_step(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            try:
                with use_deterministic_kernels(is_strict=True):
                    return step_function(*args, **kwargs)
            except RuntimeError as error:
                if operation := find_nondeterministic_operation(error):
                    raise RunError(
                        f"The step uses {operation}, which has no deterministic kernel on {self.device}. "
                        "Set train.deterministic=false; a resumed run may then differ by rounding."
                    ) from error
                raise

        return run_strict_step


@contextmanager
def use_deterministic_kernels(is_strict: bool) -> Iterator[None]:
    """Make torch select deterministic kernels. With `is_strict`, an operation without one raises `RuntimeError`."""
    was_enabled = torch.are_deterministic_algorithms_enabled()
    was_warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    # `torch.use_deterministic_algorithms` would also import the compiler, which takes over a second.
    torch._C._set_deterministic_algorithms(True, warn_only=not is_strict)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(was_enabled, warn_only=was_warn_only)


def find_nondeterministic_operation(error: Exception) -> str | None:
    """Return the operation without a deterministic kernel that `error` names, or None for any other error."""
    operation, separator, _ = str(error).partition(_MISSING_KERNEL_MESSAGE)
    return operation.strip() if separator else None


def resolve_precision(requested_precision: str, device: torch.device) -> str:
    """Return the effective precision on `device` for the `requested_precision` value of `train.precision`."""
    if requested_precision == "tf32" and device.type != "cuda":
        return "fp32"
    if requested_precision != "auto":
        return requested_precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    has_bf16_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
    return "bf16" if has_bf16_instructions else "fp32"


def _override_attribute(stack: ExitStack, target: Any, name: str, value: Any) -> None:
    stack.callback(setattr, target, name, getattr(target, name))
    setattr(target, name, value)
