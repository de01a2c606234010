"""Learning-rate schedules. Each returns a function from the step index to the factor on the learning rate."""

import math
from collections.abc import Callable

from trainer_cli.config.schema import BelowOne, Count, NonNegativeInt, Positive, Probability
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities

Schedule = Callable[[int], float]


def _add_warmup(warmup_steps: int, schedule: Schedule) -> Schedule:
    return lambda step: (step + 1) / warmup_steps if step < warmup_steps else schedule(step)


def _compute_progress(step: int, start: float, end: float) -> float:
    return min(1.0, (step - start) / max(1, end - start))


def _interpolate_cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


@declare_capabilities(Capability.BUILT_IN)
def constant(warmup_steps: NonNegativeInt = 0) -> Schedule:
    """A constant learning rate, after an optional linear warm-up."""
    return _add_warmup(warmup_steps, lambda step: 1.0)


@declare_capabilities(Capability.BUILT_IN)
def cosine(total_steps: int, warmup_steps: NonNegativeInt = 0, final_factor: Probability = 0.0) -> Schedule:
    """Cosine decay to `final_factor` times the learning rate."""
    return _add_warmup(
        warmup_steps,
        lambda step: _interpolate_cosine(1, final_factor, _compute_progress(step, warmup_steps, total_steps)),
    )


@declare_capabilities(Capability.BUILT_IN)
def linear(total_steps: int, warmup_steps: NonNegativeInt = 0, final_factor: Probability = 0.0) -> Schedule:
    """Linear decay to `final_factor` times the learning rate."""
    return _add_warmup(
        warmup_steps, lambda step: 1 - (1 - final_factor) * _compute_progress(step, warmup_steps, total_steps)
    )


@declare_capabilities(Capability.BUILT_IN)
def step(
    steps_per_pass: int,
    every_passes: Count | None = None,
    every_steps: Count | None = None,
    gamma: Positive = 0.1,
    warmup_steps: NonNegativeInt = 0,
) -> Schedule:
    """Multiply the learning rate by `gamma` every `every_passes` epochs or `every_steps` steps."""
    if bool(every_passes) == bool(every_steps):
        raise InputError(
            f"set exactly one of `every_passes` and `every_steps`; they are {every_passes} and {every_steps}."
        )
    interval = every_steps or (every_passes or 1) * steps_per_pass
    return _add_warmup(warmup_steps, lambda step: gamma ** (step // interval))


@declare_capabilities(Capability.BUILT_IN)
def one_cycle(
    total_steps: int,
    warmup_fraction: BelowOne = 0.3,
    warmup_steps: NonNegativeInt | None = None,
    start_factor: Probability = 0.04,
    final_factor: Probability = 4e-6,
) -> Schedule:
    """Cosine warm-up from `start_factor` to 1, then cosine decay to `final_factor`. Momentum is constant."""
    peak_step = warmup_fraction * total_steps - 1 if warmup_steps is None else warmup_steps

    def compute_factor(step: int) -> float:
        if step < peak_step:
            return _interpolate_cosine(start_factor, 1, step / peak_step)
        return _interpolate_cosine(1, final_factor, _compute_progress(step, peak_step, total_steps - 1))

    return compute_factor
