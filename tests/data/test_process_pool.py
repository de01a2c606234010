import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from trainer_cli.data import decode_cache, process_pool
from trainer_cli.data.decode_cache import DecodedArrays
from trainer_cli.data.process_pool import ProcessPool, WorkerError, get_shared_pool, start_shared_pool
from trainer_cli.errors import InputError


def copy_arrays(arrays):
    return [array.copy() for array in arrays]


@pytest.mark.parametrize("buffer_bytes", [64, 2**20])
def test_arrays_are_returned_whether_or_not_they_fit_the_buffer(monkeypatch, buffer_bytes):
    monkeypatch.setattr(process_pool, "_BUFFER_BYTES", buffer_bytes)
    expected = [np.arange(3, dtype=np.uint8), np.linspace(0, 1, 500), np.ones((2, 2), np.int16)]
    actual = ProcessPool(1, lambda _: expected).run_call(None, copy_arrays)
    for actual_array, expected_array in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array, strict=True)


def test_worker_is_reusable_after_an_exception():
    pool = ProcessPool(1, lambda divisor: 6 // divisor)
    with pytest.raises(WorkerError, match="raised an exception"):
        pool.run_call(0, int)
    assert pool.run_call(3, int) == 2


def test_exited_worker_raises_instead_of_blocking():
    pool = ProcessPool(1, lambda _: os._exit(1))
    with pytest.raises(WorkerError, match="has exited"):
        pool.run_call(None, int)


def test_worker_ignores_a_stop_signal():
    pool = ProcessPool(1)
    process_id = pool.run_call(os.getpid, int)
    os.kill(process_id, signal.SIGTERM)
    assert pool.run_call(os.getpid, int) == process_id


def test_worker_closes_inherited_descriptors():
    with Path("lock").open("w") as file:
        pool = ProcessPool(1, os.fstat)
        with pytest.raises(WorkerError):
            pool.run_call(file.fileno(), tuple)


def test_shared_pool_stops_when_it_is_unreferenced():
    pool = start_shared_pool(3)
    assert start_shared_pool(3) is pool
    process_id = pool.run_call(os.getpid, int)
    del pool
    assert get_shared_pool() is None
    with pytest.raises(ProcessLookupError):
        os.kill(process_id, 0)


@pytest.fixture
def cache_filled_by_processes(monkeypatch):
    monkeypatch.setattr(decode_cache, "_MAX_CORES_FOR_THREADS", 0)
    monkeypatch.setattr(decode_cache, "_MAX_SMALL_ROW_COUNT", 0)


def read_all_rows(arrays):
    return arrays.read_rows(torch.arange(len(arrays))).numpy()


def test_cache_is_filled_by_workers_in_row_order(cache_filled_by_processes):
    values = read_all_rows(DecodedArrays(50, lambda row: np.array([row, os.getpid()]), "key"))
    assert values[:, 0].tolist() == list(range(50))
    assert os.getpid() not in values[:, 1]


@pytest.mark.parametrize("float_row", [0, 20])
def test_one_float_row_converts_all_cached_rows_to_float(cache_filled_by_processes, float_row):
    def decode_row(row):
        return np.full(2, 0.5, np.float32) if row == float_row else np.full(2, 255, np.uint8)

    values = read_all_rows(DecodedArrays(30, decode_row, "key"))
    assert values[:, 0].tolist() == [0.5 if row == float_row else 1 for row in range(30)]


def test_decoding_error_in_a_worker_keeps_its_message(cache_filled_by_processes):
    def decode_row(row):
        if row == 17:
            raise InputError("row 17 is corrupt")
        return np.zeros(2)

    with pytest.raises(InputError, match="row 17 is corrupt"):
        DecodedArrays(30, decode_row, "key")
