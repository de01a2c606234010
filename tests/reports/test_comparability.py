"""A report warns if its runs were evaluated on different rows."""

from pathlib import Path

import pytest


@pytest.mark.slow
def test_report_names_runs_with_different_validation_rows(cli, mlp_config):
    overrides_by_run = {"first": [], "same_rows": ["optimizer.lr=0.1"], "other_rows": ["train.seed=1"]}
    for name, overrides in overrides_by_run.items():
        cli("train", f"--save-dir={name}", "--num-passes=1", *overrides)
    assert "different" not in cli("report", "first", "same_rows").err
    warning = cli("report", "first", "other_rows").err
    expected = "different validation rows (first: 10 rows; other_rows: 10 rows)"
    assert expected in warning
    assert expected in Path("report.html").read_text()
    assert "different test rows" not in warning
