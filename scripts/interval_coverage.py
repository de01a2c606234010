"""The coverage of 90% prediction intervals on later rows, for a refitted model and for its validated model.

Each model has the config that `trainer init` writes, with a split by time. It needs the `bench` extra.
"""

import argparse
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from scripts.time_ordered_tables import TimeOrderedTable, list_design_tables, list_held_out_tables
from trainer_cli import Model
from trainer_cli.utils.log import set_terminal_log_level

_INTERVAL_LEVEL = 0.9


def train_run(table: TimeOrderedTable, rows: pd.DataFrame, directory: Path) -> None:
    """Train in `directory`/runs/table. A run that is already finished there is reused."""
    directory.mkdir(parents=True, exist_ok=True)
    rows.to_csv(directory / "table.csv", index=False)
    split = [f"data.split={{time: {table.time_column}}}", "data.folds=null", "data.val_fraction=0.2"]
    commands = [["train", "train.refit=true", *split]]
    if not (directory / "trainer.yaml").exists():
        commands.insert(0, ["init", "table.csv", "--target", table.target, "--task", "regression"])
    for arguments in commands:
        subprocess.run(
            [sys.executable, "-m", "trainer_cli", *arguments], cwd=directory, check=True, capture_output=True
        )


def measure_model(model_path: Path, rows: pd.DataFrame, target: str) -> list[str]:
    """Return the cells for the mean absolute error, the coverage and the mean width on `rows`."""
    with set_terminal_log_level(logging.ERROR):
        outputs = pd.DataFrame(Model.load(model_path).predict_raw(rows, interval=_INTERVAL_LEVEL), index=rows.index)
    error = (outputs["prediction"] - rows[target]).abs().mean()
    coverage = rows[target].between(outputs["lower"], outputs["upper"]).mean()
    width = (outputs["upper"] - outputs["lower"]).mean()
    return [f"{error:,.{0 if error > 100 else 2}f}", f"{coverage:.0%}", f"{width / error:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="Use only the tables whose names contain one of these strings.")
    parser.add_argument("--held-out", action="store_true", help="Use the tables that the method was not designed on.")
    parser.add_argument("--pollution", type=Path, help="A CSV file of UCI's Beijing PM2.5 data, to include it.")
    parser.add_argument("--directory", type=Path, help="Keep the runs here, and reuse them.")
    options = parser.parse_args()
    tables = (list_held_out_tables if options.held_out else list_design_tables)(options.pollution)
    header = ["Table", "Later rows start", "Past, later rows", "Validated: MAE", "Coverage", "Width"]
    header += ["Refitted: MAE", "Coverage", "Width"]
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}")
    with tempfile.TemporaryDirectory() as temporary_directory:
        for table in tables:
            if options.names and not any(name in table.name for name in options.names):
                continue
            past_rows, later_rows = table.load_periods()
            directory = (options.directory or Path(temporary_directory)) / table.name / str(table.start)
            train_run(table, past_rows, directory)
            cells = [table.name, str(table.start), f"{len(past_rows):,}; {len(later_rows):,}"]
            for model_path in ("runs/table/best", "runs/table"):
                cells += measure_model(directory / model_path, later_rows, table.target)
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
