"""The config that `trainer init` writes, compared with CatBoost's and LightGBM's defaults on public tables.

All train on the same rows, and are evaluated on other rows by RMSE or log loss. It needs the `bench` extra.
"""

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any, NamedTuple

import catboost
import lightgbm
import numpy as np
import pandas as pd
from sklearn import metrics

from scripts.public_tables import HELD_OUT_TABLES, TUNING_TABLES, PublicTable
from trainer_cli import Model
from trainer_cli.utils.log import set_terminal_log_level


class Predictions(NamedTuple):
    values: np.ndarray  # Numbers, or probabilities by sorted label.
    training_seconds: float
    interval_coverage: float | None = None  # The fraction of targets within their 90% prediction intervals.


class TableResult(NamedTuple):
    errors: dict[str, float]  # By contender.
    interval_coverage: float | None


def run_trainer(train: pd.DataFrame, test: pd.DataFrame, target: str, is_classification: bool) -> Predictions:
    """The time covers the `init` and `train` processes. Like the peers, `init` gets only the target and task."""
    task = "classification" if is_classification else "regression"
    with tempfile.TemporaryDirectory() as directory:
        train.to_csv(f"{directory}/table.csv", index=False)
        start_time = time.perf_counter()
        for arguments in (["init", "table.csv", "--target", target, "--task", task], ["train"]):
            command = [sys.executable, "-m", "trainer_cli", *arguments]
            subprocess.run(command, cwd=directory, check=True, capture_output=True)
        seconds = time.perf_counter() - start_time
        with set_terminal_log_level():
            model = Model.load(f"{directory}/runs/table")
            outputs = pd.DataFrame(model.predict_raw(test, details=True, interval=None if is_classification else 0.9))
    if not is_classification:
        coverage = test[target].between(outputs.lower.to_numpy(), outputs.upper.to_numpy()).mean()
        return Predictions(outputs.prediction.to_numpy(), seconds, coverage)
    labels = [label if isinstance(label, str) else int(label) for label in np.unique(train[target])]
    return Predictions(outputs[[f"probability_{label}" for label in labels]].to_numpy(), seconds)


def run_gradient_boosting(model: Any, train: pd.DataFrame, test: pd.DataFrame, target: str) -> Predictions:
    features = pd.concat([train, test]).drop(columns=target)
    categorical_columns = [name for name in features if features[name].dtype.kind not in "iuf"]
    for name in categorical_columns:
        features[name] = features[name].astype(object).fillna("").astype(str).astype("category")
    fit_options = {"cat_features": categorical_columns} if isinstance(model, catboost.CatBoost) else {}
    start_time = time.perf_counter()
    model.fit(features[: len(train)], train[target], **fit_options)
    seconds = time.perf_counter() - start_time
    predict_rows = getattr(model, "predict_proba", model.predict)
    return Predictions(predict_rows(features[len(train) :]), seconds)


def _format_error(error: float) -> str:
    """Return `error` with at least four significant digits."""
    decimal_count = max(0, 3 - math.floor(math.log10(error)))
    return f"{error:,.{decimal_count}f}"


def compare_on_table(table: PublicTable) -> TableResult:
    """Train each contender on `table`, and print its Markdown row."""
    train, test = table.load_splits()
    target = table.target
    is_classification = train[target].dtype.kind not in "iuf" or train[target].nunique() == 2
    if is_classification:
        test = test[test[target].isin(train[target])]
    catboost_class = catboost.CatBoostClassifier if is_classification else catboost.CatBoostRegressor
    lightgbm_class = lightgbm.LGBMClassifier if is_classification else lightgbm.LGBMRegressor
    predictions = {
        "trainer": run_trainer(train, test, target, is_classification),
        "CatBoost": run_gradient_boosting(catboost_class(verbose=0, allow_writing_files=False), train, test, target),
        "LightGBM": run_gradient_boosting(lightgbm_class(verbose=-1), train, test, target),
    }

    def compute_error(values: np.ndarray) -> float:
        if not is_classification:
            return metrics.root_mean_squared_error(test[target], values)
        return metrics.log_loss(test[target], values / values.sum(1, keepdims=True), labels=np.unique(train[target]))

    errors = {name: compute_error(prediction.values) for name, prediction in predictions.items()}
    columns = [
        table.name,
        f"{len(train):,} x {train.shape[1] - 1}",
        f"{train[target].nunique()} classes" if is_classification else "a number",
        *(f"{_format_error(errors[name])} in {predictions[name].training_seconds:.1f} s" for name in predictions),
        f"{errors['trainer'] / errors['CatBoost']:.3f}",
    ]
    print(f"| {' | '.join(columns)} |", flush=True)
    return TableResult(errors, predictions["trainer"].interval_coverage)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Use only the tables whose names contain one of these strings.")
    parser.add_argument("--tuning", action="store_true", help="Use the tables that the defaults were chosen on.")
    options = parser.parse_args()
    tables = TUNING_TABLES if options.tuning else HELD_OUT_TABLES
    if options.names:
        tables = [table for table in tables if any(name in table.name for name in options.names)]
    print("| Table | Rows x columns | Target | trainer | CatBoost | LightGBM | Over CatBoost's |\n|" + "---|" * 7)
    results = [compare_on_table(table) for table in tables]
    for peer in ("CatBoost", "LightGBM"):
        ratios = [result.errors["trainer"] / result.errors[peer] for result in results]
        win_count = sum(ratio < 1 for ratio in ratios)
        print(f"Over {peer}'s: {statistics.geometric_mean(ratios):.3f}, with {win_count} wins in {len(ratios)}.")
    coverages = [f"{result.interval_coverage:.1%}" for result in results if result.interval_coverage is not None]
    print(f"90% intervals cover: {', '.join(coverages)}")


if __name__ == "__main__":
    main()
