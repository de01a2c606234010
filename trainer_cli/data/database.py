"""Empty in-memory DuckDB databases. The engine is reused, since starting one takes longer than reading a small file."""

import os
import sys
from contextlib import suppress
from pathlib import Path

import duckdb

_MAX_REUSED_MEMORY_BYTES = 64 * 2**20  # An engine that uses more is closed, which frees its memory.
_MAX_IDLE_ENGINES = 4  # Shards are opened and parsed in several threads.
_ENGINE_CONFIG = {"autoinstall_known_extensions": False, "enable_external_file_cache": False}

_idle_engines: list[duckdb.DuckDBPyConnection] = []


class Database:
    """A `connection` to a database that shares no table, type or setting with another one.

    Data beyond `memory_limit` is written to `spill_directory`, or raises `duckdb.OutOfMemoryException` if that is None.
    """

    def __init__(
        self, spill_directory: Path | None = None, memory_limit: str | None = None, thread_count: int | None = None
    ) -> None:
        try:
            engine = _idle_engines.pop()
        except IndexError:
            engine = duckdb.connect(config=dict(_ENGINE_CONFIG))
        self._engine: duckdb.DuckDBPyConnection | None = engine
        self.connection = engine.cursor()
        # Without the time zone, timestamps would depend on the machine.
        self.connection.execute(
            "ATTACH ':memory:' AS work; USE work; SET enable_progress_bar = false; SET TimeZone = 'UTC'"
        )
        self._settings = {"memory_limit": memory_limit, "threads": thread_count}
        for name, value in self._settings.items():
            if value:
                self.connection.execute(f"SET {name} = ?", [value])
        self.connection.execute("SET temp_directory = ?", [str(spill_directory or "")])
        self._process_id = os.getpid()  # It is set last, so an incomplete instance is not reused.

    def close(self) -> None:
        """Close the connection and discard the data. Further calls do nothing."""
        engine = self._engine
        if engine is None:
            return
        self._engine = None
        self.connection.close()
        if len(_idle_engines) < _MAX_IDLE_ENGINES and self._process_id == os.getpid() and self._reset_engine(engine):
            _idle_engines.append(engine)
        else:
            engine.close()

    def __del__(self) -> None:
        """Keep the engine of a database that was never closed, such as that of a table that was only profiled."""
        if not sys.is_finalizing() and vars(self).get("_process_id") == os.getpid():
            with suppress(duckdb.Error):
                self.close()

    def _reset_engine(self, engine: duckdb.DuckDBPyConnection) -> bool:
        """Restore the initial state of `engine`, and return whether it can be reused."""
        resets = "".join(f"; RESET {name}" for name, value in self._settings.items() if value)
        with suppress(duckdb.Error):  # An engine that has spilled data cannot change its directory.
            used_bytes = engine.execute("SELECT sum(memory_usage_bytes) FROM duckdb_memory()").fetchall()[0][0]
            engine.execute(f"DETACH work; SET temp_directory = ''{resets}")
            return bool(used_bytes <= _MAX_REUSED_MEMORY_BYTES)
        return False


def _close_idle_engines() -> None:
    with suppress(IndexError):
        while True:
            _idle_engines.pop().close()


os.register_at_fork(before=_close_idle_engines)  # A forked process would inherit an engine without its threads.
