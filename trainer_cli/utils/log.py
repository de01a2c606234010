"""The package's logger, and formatting for its messages.

The logger writes to stderr on rank 0, and buffers recent records for a log file that is opened later.
"""

import logging
import math
import os
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from trainer_cli.utils.system import write_to_terminal

log = logging.getLogger("trainer")
recent_records: deque[logging.LogRecord] = deque(maxlen=200)


class MessageFormatter(logging.Formatter):
    """Provides the field `prefix` to a format string: "Warning: " for a warning, and otherwise nothing."""

    def format(self, record: logging.LogRecord) -> str:
        record.prefix = "Warning: " if record.levelno == logging.WARNING else ""
        return super().format(record)


class _TerminalHandler(logging.Handler):
    min_level = logging.INFO

    def emit(self, record: logging.LogRecord) -> None:
        recent_records.append(record)
        if os.environ.get("RANK", "0") == "0" and record.levelno >= self.min_level:
            write_to_terminal(self.format(record))


_terminal_handler = _TerminalHandler()
_terminal_handler.setFormatter(MessageFormatter("%(prefix)s%(message)s"))
log.addHandler(_terminal_handler)
log.setLevel(logging.INFO)
log.propagate = False


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by the singular or plural of `noun`, as in `1,024 rows`."""
    return f"{count:,} {noun if count == 1 else pluralize_noun(noun)}"


def pluralize_noun(noun: str) -> str:
    """Return the plural of a regular English noun."""
    return f"{noun}es" if noun.endswith("s") else f"{noun}s"


def format_metric_value(value: float) -> str:
    """Format `value` with a precision that depends on its magnitude. NaN becomes `undefined`."""
    if math.isnan(value):
        return "undefined"
    if 1e4 <= abs(value) < 1e13:
        return f"{value:,.0f}"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e4 else f"{value:.4g}"


def format_metrics(metrics: Mapping[str, float]) -> str:
    """Return the names and values of `metrics` on one line."""
    return "  ".join(f"{name} {format_metric_value(value)}" for name, value in metrics.items())


@contextmanager
def set_terminal_log_level(level: int = logging.WARNING) -> Iterator[None]:
    """Hide messages below `level` from the terminal inside the block. A run's log file still receives them."""
    previous_level = _terminal_handler.min_level
    _terminal_handler.min_level = level
    try:
        yield
    finally:
        _terminal_handler.min_level = previous_level


def escape_unprintable(value: object) -> str:
    """Return `str(value)` with line breaks and terminal control codes escaped."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in str(value))
