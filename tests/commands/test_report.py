"""`trainer report`."""

import json
import re
from pathlib import Path

from helpers import (
    generate_customer_rows,
    generate_uniform_columns,
    write_fraud_table,
    write_rows,
    write_table,
    write_table_config,
)


def append_long_unfinished_log(path):
    rows = ({"split": "train", "pass": 2, "step": step, "loss": 1 / step} for step in range(9, 30_000))
    with Path(path).open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
        file.write('{"split": "tra')


def test_comparison_report_is_self_contained_and_escapes_text(cli):
    write_rows("t.csv", generate_customer_rows(labels=["<b>x</b>", "$a_$"]))
    write_table_config(target="label")
    for name, learning_rate in (("<i>one", 0.1), ("two", 0.25)):
        cli("train", "-c", "trainer.yaml", "--num-passes=2", "--save-dir", name, f"optimizer.lr={learning_rate}")
    append_long_unfinished_log("two/metrics.jsonl")
    cli("report", "<i>one", "two", "--output", "r.html")
    page = Path("r.html").read_text()
    for expected in ("&lt;b&gt;x&lt;/b&gt;", "$a_$", "Loss", "accuracy", "Learning rate", "Samples per second"):
        assert expected in page
    assert "<b>" not in page
    assert "<i>" not in page
    assert "<td>optimizer.lr</td><td>0.1</td><td>0.25</td>" in page
    assert "data.batch_size" not in page
    assert not re.search(r'(src|href)="(?!#|data:)', page)
    assert len(page) < 500_000


def test_binary_table_report_has_curves_importance_and_worst_errors(cli):
    write_fraud_table(row_count=400)
    write_table_config()
    cli("train", "--num-passes=3")
    cli("report", "run")
    page = Path("report.html").read_text()
    for expected in ("ROC curve", "Precision and recall", "Calibration", "Importance", "worst errors"):
        assert expected in page
    assert "baseline, always" in page
    assert "best, step" in page


def test_regression_report_without_table_has_scatter_plot_and_no_importance(cli):
    first_feature, second_feature = generate_uniform_columns(300)
    write_table(a=first_feature, b=second_feature, y=(3e6 + 1e6 * first_feature + 1e5 * second_feature).round())
    write_table_config("regression")
    cli("train", "--num-passes=4")
    Path("t.csv").unlink()
    assert "no column importance" in cli("report", "run").err
    page = Path("report.html").read_text()
    assert "predicted against actual" in page
    assert "3.5M" in page
    assert not re.search(r">[\d.]+e\+\d+<", page)
