"""A config's `sweep:` space, and each trial's point in it."""

from __future__ import annotations

import itertools
import json
import math
import warnings
from typing import TYPE_CHECKING, Any

from trainer_cli.config.schema import Range, SweepConfig
from trainer_cli.errors import InputError
from trainer_cli.utils.extras import import_optional
from trainer_cli.utils.randomness import derive_seed

if TYPE_CHECKING:
    from optuna import Study, Trial
    from optuna.trial import FrozenTrial

_DEFAULT_TRIAL_COUNT = 20
_MAX_GRID_SIZE = 100_000


class SearchSpace:
    """Optuna's distributions for `settings.space`. The constructor raises `InputError` for an invalid range or grid."""

    def __init__(self, settings: SweepConfig, seed: int) -> None:
        self._settings = settings
        self._seed = seed
        self._optuna = import_optional("optuna", "trainer sweep")
        self._distributions = {name: self._build_distribution(name, values) for name, values in settings.space.items()}
        self._grid = self._build_grid() if settings.method == "grid" else []
        self.trial_count = settings.trials or len(self._grid) or _DEFAULT_TRIAL_COUNT
        if self._grid:
            self.trial_count = min(self.trial_count, len(self._grid))

    def get_first_point(self) -> dict[str, Any]:
        """Return each key's first value or lower bound."""
        space = self._settings.space
        return {name: values.low if isinstance(values, Range) else values[0] for name, values in space.items()}

    def _build_distribution(self, name: str, values: list[Any] | Range) -> Any:
        distributions = self._optuna.distributions
        if not isinstance(values, Range):  # Optuna stores no lists or mappings, so the choices are JSON strings.
            return distributions.CategoricalDistribution([json.dumps(value) for value in values])
        is_integer = all(isinstance(value, int) for value in (values.low, values.high, values.step or 1))
        try:
            if is_integer:
                return distributions.IntDistribution(values.low, values.high, values.log, values.step or 1)
            return distributions.FloatDistribution(values.low, values.high, values.log, values.step)
        except ValueError as error:
            raise InputError(f"sweep.space.{name}: {error}") from None

    def _build_grid(self) -> list[dict[str, Any]]:
        for name, values in self._settings.space.items():
            if isinstance(values, Range):
                raise InputError(f"sweep.space.{name}: sweep.method=grid requires a list; got {values!r}.")
        axes = [distribution.choices for distribution in self._distributions.values()]
        point_count = math.prod(map(len, axes))
        if point_count > _MAX_GRID_SIZE:
            raise InputError(
                f"sweep.space has {point_count:,} points, and a grid may have at most {_MAX_GRID_SIZE:,}. "
                "Set sweep.method to random or tpe."
            )
        return [dict(zip(self._distributions, point, strict=True)) for point in itertools.product(*axes)]

    def sample_point(self, study: Study, trial: Trial) -> dict[str, Any]:
        """Return the trial's values. They depend only on its number and the finished trials, so resume is exact."""
        samplers = self._optuna.samplers
        seed = derive_seed(self._seed, trial.number) % 2**32
        is_tpe = self._settings.method == "tpe"
        study.sampler = samplers.TPESampler(seed=seed) if is_tpe else samplers.RandomSampler(seed)
        if self._grid:
            with warnings.catch_warnings(action="ignore"):
                study.sampler = samplers.PartialFixedSampler(self._grid[trial.number], study.sampler)
        for name, distribution in self._distributions.items():
            if hasattr(distribution, "choices"):
                trial.suggest_categorical(name, distribution.choices)
            else:
                suggest_value = trial.suggest_int if isinstance(distribution.low, int) else trial.suggest_float
                suggest_value(name, distribution.low, distribution.high, step=distribution.step, log=distribution.log)
        return get_trial_values(trial)


def get_trial_values(trial: Trial | FrozenTrial) -> dict[str, Any]:
    """Return the trial's config overrides by key."""
    return {name: json.loads(value) if isinstance(value, str) else value for name, value in trial.params.items()}
