"""`trainer explain`."""

import json
from pathlib import Path

from trainer_cli.commands.evaluate import select_loaders
from trainer_cli.commands.model_flags import ModelFlags
from trainer_cli.inference.importance import compute_column_importance
from trainer_cli.utils.terminal_format import format_path, format_table

_MAX_BAR_LENGTH = 30


def explain_model(flags: ModelFlags, split: str | None, input_path: Path | None, as_json: bool) -> None:
    """Print each column's permutation importance on `split` or `input_path`."""
    model, data_name, loaders = select_loaders(flags.load_model(), split, input_path, default_splits=("val", "test"))
    importance = compute_column_importance(model, next(iter(loaders.values())))
    if as_json:
        print(json.dumps({"checkpoint": model.name, "split": data_name, "importance": importance}))
        return
    max_importance = max(*importance.values(), 1e-9)
    rows = [[name, value, "#" * round(_MAX_BAR_LENGTH * value / max_importance)] for name, value in importance.items()]
    print(f"{format_path(model.name)} on {data_name}\n\n{format_table([['column', 'importance', ''], *rows])}\n")
    print("Importance is the increase in loss when the column is shuffled, as a fraction of the baseline's loss.")
