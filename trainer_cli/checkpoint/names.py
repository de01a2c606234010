"""The names in a run directory, and the retention policy for checkpoints."""

import re
from collections.abc import Collection, Iterable

MANIFEST_FILE = "manifest.json"
RUN_RECORD_FILE = "run.json"
ARCHIVE_PREFIX = "set-aside-"
REFIT_DIRECTORY = "refit"  # It is a separate run directory, with a separate mirror and lease in a bucket.
CHECKPOINT_NAME_PATTERN = r"pass-\d{5,}|(?:step|final)-\d{9,}"
_KEPT_STEP_CHECKPOINTS = 2


def format_epoch_checkpoint_name(epoch: int) -> str:
    return f"pass-{epoch:05d}"


def format_step_checkpoint_name(step: int) -> str:
    return f"step-{step:09d}"


def format_final_checkpoint_name(step: int) -> str:
    return f"final-{step:09d}"


def is_final_checkpoint_name(name: str) -> bool:
    """Return whether `name` has the weights that `after_train` wrote. A run never resumes from such a checkpoint."""
    return name.startswith("final-")


def is_checkpoint_name(name: str) -> bool:
    return re.fullmatch(CHECKPOINT_NAME_PATTERN, name) is not None


def filter_prunable(names: Iterable[str], keep_last: int | None) -> set[str]:
    """Return the checkpoints that may ever be pruned: epoch checkpoints only if `keep_last` is set."""
    return {name for name in names if keep_last or name.startswith("step")}


def select_checkpoints_to_prune(
    names: Iterable[str], keep_last: int | None, protected_names: Collection[str | None]
) -> set[str]:
    """Return `names` without the latest two step checkpoints, the latest `keep_last` epochs and `protected_names`."""
    sorted_names = sorted(filter_prunable(names, keep_last), key=lambda name: (len(name), name))
    old_names = [name for name in sorted_names if name.startswith("step")][:-_KEPT_STEP_CHECKPOINTS]
    if keep_last:
        old_names += [name for name in sorted_names if name.startswith("pass")][:-keep_last]
    return set(old_names).difference(protected_names)
