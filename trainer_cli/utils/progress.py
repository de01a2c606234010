"""Progress bars on the terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from trainer_cli.utils.log import log
from trainer_cli.utils.urls import replace_local_paths_with_urls

if TYPE_CHECKING:
    import rich.progress

_LOG_INTERVAL_SECONDS = 30


def create_progress_bar() -> "rich.progress.Progress":
    """Return a bar on stderr that is followed by its task's description, and is erased when it stops."""
    import rich.console
    import rich.progress

    return rich.progress.Progress(
        rich.progress.BarColumn(bar_width=20),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=rich.console.Console(stderr=True, soft_wrap=True),
        auto_refresh=False,
        transient=True,
        redirect_stdout=sys.stdout.isatty(),
    )


@contextmanager
def track_progress(description: str) -> Iterator[Callable[[float], None]]:
    """Yield a function that reports the completed fraction of a job, from 0 to 1.

    The first report starts a progress bar. Without a terminal, a line is logged every `_LOG_INTERVAL_SECONDS`.
    """
    bar: rich.progress.Progress | None = None
    start_time = time.monotonic()
    next_log_time = start_time + _LOG_INTERVAL_SECONDS

    def report_progress(fraction: float) -> None:
        nonlocal bar, next_log_time
        now = time.monotonic()
        line = f"{description}  {fraction:.0%}  {(now - start_time) * (1 - fraction) / fraction:,.0f} s left"
        if sys.stderr.isatty():
            if bar is None:
                bar = create_progress_bar()
                bar.add_task("", total=1)
                bar.start()
            line = replace_local_paths_with_urls(line)
            bar.update(bar.task_ids[0], completed=fraction, description=line, refresh=True)
        elif now >= next_log_time:
            log.info(line)
            next_log_time = now + _LOG_INTERVAL_SECONDS

    try:
        yield report_progress
    finally:
        if bar:
            bar.stop()
