"""Guarantees that a class declares about itself, and that other code may rely on.

A declaration applies to the exact class. A subclass can override any method, so it inherits no capability.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeVar

T = TypeVar("T")


class Capability(Enum):
    BUILT_IN = auto()
    """It is one of this package's components, and not user code: its state and side effects are covered by tests."""

    PURE_FORWARD = auto()
    """A module whose `forward`, or a task whose `forward` and `loss`, depend only on tensors and fixed settings.

    They set no Python attribute, write to no parameter, and treat each sample independently, apart from batch norm
    and the loss of a task that sets `mixes_samples`.
    """

    DETERMINISTIC_FORWARD = auto()
    """A module whose `forward` draws no random numbers and ignores `training`. Submodules are checked separately."""

    SEQUENTIAL_STAGES = auto()
    """A module whose `forward` applies the callables of its `get_stages()` in order."""

    TRANSFORMERS_MODEL = auto()
    """A model factory that returns the transformers model named by its `name` option."""

    USES_TRACKING_SERVER = auto()
    """A hook that reports to an experiment tracker. Bundles and trial runs exclude it."""

    SKIPPED_IN_TRIAL_RUNS = auto()
    """A hook that is disabled under `--smoke` and `--overfit`."""

    SKIPPED_WHEN_OVERFITTING = auto()
    """A hook that is disabled under `--overfit`."""

    REQUIRES_RUN_DIRECTORY = auto()
    """A hook that writes to the run directory or the terminal, or pauses the run. `Model.train` excludes it."""


_declarations: dict[Any, frozenset[Capability]] = {}


def declare_capabilities(*capabilities: Capability) -> Callable[[T], T]:
    """Return a decorator that declares `capabilities` for a class or a function."""

    def register_declaration(target: T) -> T:
        _declarations[target] = frozenset(capabilities)
        return target

    return register_declaration


def has_capability(target: Any, capability: Capability) -> bool:
    """Return whether exactly this class or function has declared `capability`. For an instance, pass its type."""
    return capability in _declarations.get(target, ())
