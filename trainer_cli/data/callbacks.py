"""Callbacks on the progress of the training data. They run in the training process, never in a worker."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from trainer_cli.config.schema import NonNegativeInt
from trainer_cli.errors import InputError, format_suggestion
from trainer_cli.utils.capabilities import Capability, declare_capabilities


@dataclass(frozen=True)
class DataContext:
    """The argument of every event. The three counters start at 1, and are 0 in `ds_begin`."""

    cur_epoch_num: int
    cur_step_num_in_epoch: int
    cur_step_num: int
    metrics: Mapping[str, float]
    ops: Mapping[str, Any]  # The ops by name. Setting an op's attribute changes its option.


class DataCallback:
    """The base class of callbacks. With `step_size` N, step events fire on an epoch's steps 1, N + 1, 2N + 1, ..."""

    events = ("ds_begin", "ds_epoch_begin", "ds_step_begin", "ds_step_end", "ds_epoch_end", "ds_end")
    step_size = 1

    def __init__(self, step_size: int = 1) -> None:
        if step_size < 1:
            raise InputError(f"step_size must be at least 1; got {step_size}.")
        self.step_size = step_size

    def check_ops(self, ops: Mapping[str, Any]) -> None:
        """Raise `InputError` if the callback does not support `ops`. It is called before the run writes any file."""

    def ds_begin(self, context: DataContext) -> None: ...
    def ds_epoch_begin(self, context: DataContext) -> None: ...
    def ds_step_begin(self, context: DataContext) -> None: ...
    def ds_step_end(self, context: DataContext) -> None: ...
    def ds_epoch_end(self, context: DataContext) -> None: ...
    def ds_end(self, context: DataContext) -> None: ...


@declare_capabilities(Capability.BUILT_IN)
class OpSchedule(DataCallback):
    """Change an op's option by epoch. `values` maps an epoch to the value from then on; `linear` interpolates."""

    def __init__(
        self, op: str, option: str, values: dict[NonNegativeInt, Any] | list[Any], linear: bool = False
    ) -> None:
        self.op = op
        self.option = option
        self.linear = linear
        self.values = dict(enumerate(values)) if isinstance(values, list) else dict(sorted(values.items()))
        if not values:
            raise InputError("`values` is empty. It needs at least one entry.")
        if linear and not all(isinstance(value, int | float) for value in self.values.values()):
            raise InputError(f"`linear: true` requires numeric `values`; got {list(self.values.values())}.")

    def check_ops(self, ops: Mapping[str, Any]) -> None:
        if self.op not in ops:
            raise InputError(f"data.ops has no op '{self.op}'. {format_suggestion(self.op, ops)}")
        option_names = [name for name in vars(ops[self.op]) if not name.startswith("_")]
        if self.option not in option_names:
            suggestion = format_suggestion(self.option, option_names)
            raise InputError(f"the op {self.op} has no option '{self.option}'. {suggestion}")

    def ds_epoch_begin(self, context: DataContext) -> None:
        epoch = context.cur_epoch_num - 1
        op = context.ops[self.op]
        reached_values = [value for start_epoch, value in self.values.items() if start_epoch <= epoch]
        if not reached_values:
            return
        value = reached_values[-1]
        if self.linear:
            value = float(np.interp(epoch, list(self.values), list(self.values.values())))
            if isinstance(getattr(op, self.option), int):
                value = round(value)
        setattr(op, self.option, value)
