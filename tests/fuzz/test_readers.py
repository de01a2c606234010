"""A sample of the inputs that `make fuzz-readers` runs."""

from pathlib import Path

import pytest
from reader_targets import TARGETS, Target
from readers import fuzz_target


@pytest.mark.parametrize("name", TARGETS)
def test_mutated_file_is_read_or_raises_input_error(name):
    assert list(fuzz_target(name, range(3))) == []


def test_unexpected_exception_is_reported(monkeypatch):
    def read_strictly(path):

        return {b"valid": None}[Path(path).read_bytes()]

    monkeypatch.setitem(TARGETS, "strict", Target("data", lambda: b"valid", read_strictly))
    assert any("KeyError" in error for _, error in fuzz_target("strict", range(5)))
