"""Errors that the command line prints without a traceback, and functions that format their messages."""

import difflib
import os
from collections.abc import Iterable

PAUSED_EXIT_CODE = 75  # EX_TEMPFAIL, which job schedulers treat as a request to retry.


class TrainerError(Exception):
    """An error whose message is complete without a traceback. The command exits with `exit_code`."""

    exit_code = 1


class InputError(TrainerError, ValueError):
    """The config, a flag or an input file is invalid."""

    exit_code = 2


class UntrustedConfigError(InputError):
    """A stored config names code, an environment variable or a server, and the user has not trusted it."""


class RunError(TrainerError, RuntimeError):
    """The run failed after it had started."""


class SaveError(RunError):
    """A checkpoint could not be written."""


class Interrupted(SystemExit):
    """A signal stopped the run, after a checkpoint was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(128 + signal_number)


class Paused(SystemExit):
    """A hook paused the run."""

    def __init__(self) -> None:
        # torchrun treats every non-zero exit code as a failure, and would restart the run.
        super().__init__(0 if "TORCHELASTIC_RESTART_COUNT" in os.environ else PAUSED_EXIT_CODE)


def format_suggestion(name: str, valid_names: Iterable[str]) -> str:
    """Return a sentence for an error about the unknown `name`: the closest valid name, or else a list of them."""
    names_by_lowercase = {valid_name.lower(): valid_name for valid_name in valid_names}
    if not names_by_lowercase:
        return "No valid names are defined."
    if matches := difflib.get_close_matches(name.lower(), names_by_lowercase, n=1):
        return f"Did you mean '{names_by_lowercase[matches[0]]}'?"
    return f"Choose from: {format_truncated_list(names_by_lowercase.values(), 30)}."


def format_truncated_list(items: Iterable[object], max_items: int = 8) -> str:
    """Join the first `max_items` items with commas, followed by the number of omitted items."""
    names = [str(item) for item in items]
    suffix = f" and {len(names) - max_items} more" if len(names) > max_items else ""
    return ", ".join(names[:max_items]) + suffix


def format_indented_list(heading: str, lines: Iterable[str]) -> str:
    return "\n  ".join([heading, *lines])
