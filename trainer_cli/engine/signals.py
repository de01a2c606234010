"""Stop signals. The handler only sets a flag, and the runner saves a checkpoint when the step ends."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from trainer_cli.utils.system import STOP_SIGNALS

# A wrapper such as `timeout` forwards a signal that the entire process group also receives.
_DUPLICATE_SIGNAL_SECONDS = 0.05
_SHOW_CURSOR = b"\x1b[?25h\n"


class StopSignalHandler:
    def __init__(self) -> None:
        self.received_signal = 0  # The number of the first stop signal, or 0.
        self._first_interrupt_time = 0.0

    @contextmanager
    def handle_signals(self) -> Iterator[None]:
        """Handle the stop signals within the context. It has no effect outside the main thread."""
        signal_numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {
            signal_number: signal.signal(signal_number, self._handle_signal) for signal_number in signal_numbers
        }
        try:
            yield
        finally:
            for signal_number, handler in previous_handlers.items():
                signal.signal(signal_number, handler)

    def _handle_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if signal_number == signal.SIGINT:
            self._handle_interrupt()
        self.received_signal = self.received_signal or signal_number

    def _handle_interrupt(self) -> None:
        if not self._first_interrupt_time:
            self._first_interrupt_time = time.monotonic()
            if os.environ.get("RANK", "0") == "0":
                os.write(2, b"\nSaving a checkpoint after this step. Press Ctrl-C again to exit immediately.\n")
        elif time.monotonic() - self._first_interrupt_time > _DUPLICATE_SIGNAL_SECONDS:
            if os.isatty(2):
                os.write(2, _SHOW_CURSOR)  # The progress bar has hidden it.
            os._exit(128 + signal.SIGINT)  # Checkpoints are written atomically, so this is as safe as SIGKILL.
