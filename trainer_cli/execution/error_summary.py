"""Quoting a library's error in a log line."""

_MAX_LENGTH = 160


def summarize_error(error: BaseException) -> str:
    """Return the start of the error's first line, or its type if it has no message."""
    lines = str(error).strip().splitlines()
    return lines[0][:_MAX_LENGTH] if lines else type(error).__name__
