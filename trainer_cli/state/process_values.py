"""Values that are valid only in the current process: the timestamps and paths that hooks set in their startup stages.

The hooks of a resumed run set these again, and a restore must not overwrite them with the previous process's values.
"""

import datetime
import os
import time
from pathlib import PurePath
from typing import Any

from trainer_cli.state.snapshot import Snapshot

_CLOCKS = (time.time, time.monotonic, time.perf_counter, time.time_ns, time.monotonic_ns, time.perf_counter_ns)
_MAX_TIMESTAMP_AGE_SECONDS = 3600
_MIN_EPOCH_SECONDS = 10**9


class ProcessLocalValues:
    """Tracks process-local slots. Construct it before the hooks' startup stages, then call `record_values`."""

    def __init__(self) -> None:
        self._start_times = [read_clock() for read_clock in _CLOCKS]
        self._values: dict[str, dict[str, Any]] = {}

    def record_values(self, built_snapshot: Snapshot, post_hook_snapshot: Snapshot) -> None:
        """Record the slots that were set to a path or to the current time between the two snapshots."""
        time_ranges = [(start, read_clock()) for start, read_clock in zip(self._start_times, _CLOCKS, strict=True)]
        for name in built_snapshot.slots.keys() & post_hook_snapshot.slots.keys():
            self._values[name] = {
                slot: value
                for slot, value in post_hook_snapshot.slots[name].items()
                if built_snapshot.slots[name].get(slot) is not value and _is_process_local(value, time_ranges)
            }

    def get_slot_names(self, name: str, snapshot: Snapshot) -> list[str]:
        """Return the slots of the object `name` that still have their recorded value in `snapshot`."""
        return [slot for slot, value in self._values.get(name, {}).items() if snapshot.slots[name].get(slot) is value]


def is_current_time(value: float) -> bool:
    """Return whether the number `value` is a recent reading of a clock."""
    for read_clock in _CLOCKS:
        now = read_clock()
        max_age = _MAX_TIMESTAMP_AGE_SECONDS * (10**9 if isinstance(now, int) else 1)
        is_plausible = value > _MIN_EPOCH_SECONDS or (isinstance(value, float) and not value.is_integer())
        if is_plausible and max(now / 2, now - max_age) < value <= now:
            return True
    return False


def _is_process_local(value: Any, time_ranges: list[tuple[float, float]]) -> bool:
    if type(value) in (int, float):
        return any(type(value) is type(start) and start < value < end for start, end in time_ranges)
    return isinstance(value, PurePath | datetime.datetime) or (type(value) is str and os.sep in value)
