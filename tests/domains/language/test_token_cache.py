"""Encoding rows into the token cache, in this process and in workers."""

import os
import uuid
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, strategies

from trainer_cli.domains.language import token_cache
from trainer_cli.errors import InputError

FIELDS = {"tokens": np.int32, "text": np.uint8, "process": np.int64}


def encode_row(row):
    if row == [-1]:
        raise InputError("it is negative.")
    return {"tokens": row, "text": str(row).encode(), "process": [os.getpid()]} if row else {}


def encode_rows(rows, key="rows", encode=encode_row):
    job = token_cache.EncodingJob([rows[start : start + 3] for start in range(0, len(rows), 3)], encode, len(rows))
    return token_cache.load_encoded_rows("data", key, FIELDS, lambda: nullcontext(job))


@pytest.fixture
def workers(monkeypatch):
    monkeypatch.setattr(token_cache, "_SERIAL_SECONDS", -1)
    monkeypatch.setattr(token_cache, "count_usable_cores", lambda: 2)


@given(strategies.lists(strategies.lists(strategies.integers(0, 2**31 - 1), max_size=4), max_size=10))
def test_rows_are_read_back(rows):
    arrays = encode_rows(rows, uuid.uuid4().hex)
    assert [arrays["tokens"][index].tolist() for index in range(len(arrays["tokens"]))] == rows
    assert arrays["text"].values.tobytes().decode() == "".join(str(row) for row in rows if row)


def test_cached_rows_are_not_encoded_again():
    encode_rows([[1]])
    assert encode_rows([[1]], encode=None)["tokens"].values.tolist() == [1]


def test_workers_keep_the_order_of_rows(workers):
    arrays = encode_rows([[index] for index in range(100)])
    assert arrays["tokens"].values.tolist() == list(range(100))
    assert os.getpid() not in arrays["process"].values


def test_invalid_row_error_from_a_worker_has_row_number(workers):
    with pytest.raises(InputError, match="row 8: it is negative"):
        encode_rows([[1]] * 7 + [[-1], [2]])


def test_exception_in_a_worker_is_raised(workers):
    with pytest.raises(ZeroDivisionError):
        encode_rows([[1]], encode=lambda row: 1 / 0)


def test_rows_above_the_cache_limit_are_rejected(monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE_GB", "1e-7")
    with pytest.raises(InputError, match="TRAINER_CACHE_GB"):
        encode_rows([[1]] * 100)
