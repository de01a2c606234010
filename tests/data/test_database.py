import gc
import os
from contextlib import closing

import duckdb
import pytest

from trainer_cli.data import database
from trainer_cli.data.database import Database

SETTINGS_QUERY = "SELECT name, value FROM duckdb_settings() ORDER BY name"


@pytest.fixture(autouse=True)
def collected_databases():
    """Finalize the unclosed databases of earlier tests, which would add idle engines."""
    gc.collect()


def query_rows(query, **options):
    with closing(Database(**options)) as open_database:
        return open_database.connection.execute(query).fetchall()


def test_reused_engine_keeps_no_object_or_setting(tmp_path):
    database._close_idle_engines()
    expected_settings = query_rows(SETTINGS_QUERY)
    engine = database._idle_engines[0]
    first_database = Database(tmp_path, "100MB", 1)
    first_database.connection.execute("CREATE TABLE cells AS SELECT 1; CREATE TYPE kind AS ENUM ('a')")
    first_database.connection.execute("CREATE TEMP VIEW frame AS SELECT 1")
    first_database.close()
    first_database.close()
    assert query_rows(SETTINGS_QUERY) == expected_settings
    for query in ("FROM cells", "FROM frame", "SELECT 'a'::kind"):
        with pytest.raises(duckdb.CatalogException):
            query_rows(query)
    assert database._idle_engines == [engine]
    with pytest.raises(duckdb.ConnectionException):
        first_database.connection.execute("SELECT 1")


def test_engine_of_unclosed_database_is_reused_without_its_tables():
    database._close_idle_engines()
    unclosed_database = Database()
    unclosed_database.connection.execute("CREATE TABLE cells AS SELECT 1")
    engine = unclosed_database._engine
    del unclosed_database
    assert engine in database._idle_engines
    assert query_rows("SHOW TABLES") == []


def test_open_databases_are_independent():
    with closing(Database(thread_count=1)) as first_database, closing(Database(thread_count=3)) as second_database:
        for open_database in (first_database, second_database):
            open_database.connection.execute("CREATE TABLE cells AS SELECT current_setting('threads')")
        assert [
            open_database.connection.execute("FROM cells").fetchone()
            for open_database in (first_database, second_database)
        ] == [(1,), (3,)]


def test_engine_that_spilled_is_not_reused(tmp_path):
    database._close_idle_engines()
    query = "CREATE TABLE cells AS SELECT hash(range) FROM range(4000000)"
    query_rows(query, spill_directory=tmp_path, memory_limit="20MB", thread_count=1)
    assert not database._idle_engines


def test_forked_process_inherits_no_engine():
    query_rows("SELECT 1")
    process_id = os.fork()
    if not process_id:
        os._exit(len(database._idle_engines))
    assert os.waitpid(process_id, 0)[1] == 0
