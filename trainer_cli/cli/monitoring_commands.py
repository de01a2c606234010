"""The commands that compare runs, models and data. Each imports its implementation only when it runs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trainer_cli.cli.flags import Config, InitModelPath, KeyFile, Overrides, SaveDir, TrustCode, build_path_option
from trainer_cli.cli.resolve import resolve_model_flags
from trainer_cli.storage.paths import to_path

_DEFAULT_RUNS_DIRECTORY = Path("runs")
AsJson = Annotated[bool, Option("--json", help="Print one JSON object.")]


def run_runs(
    directory: Annotated[
        Path, Argument(parser=to_path, metavar="DIRECTORY", help="The directory or URL that contains the runs.")
    ] = _DEFAULT_RUNS_DIRECTORY,
    as_json: AsJson = False,
) -> None:
    """List runs, with their status, their metrics and the config keys that differ."""
    from trainer_cli.commands.runs import print_runs

    print_runs(directory, as_json)


def run_compare(
    first_model: Annotated[str, Argument(metavar="A", help="A run, checkpoint or bundle.")],
    second_model: Annotated[str, Argument(metavar="B", help="The model to compare with A.")],
    input_path: Annotated[Path, build_path_option("--input", "-i", help="Labelled data that is new to both models.")],
    overrides: Overrides = None,
    group: Annotated[
        str | None, Option(metavar="COLUMN", help="Rows with equal values in it are related. By default, data.split's.")
    ] = None,
    independent_rows: Annotated[
        bool, Option("--independent-rows", help="Ignore the groups or times of data.split.")
    ] = False,
    include_trained: Annotated[
        bool, Option("--include-trained", help="Also evaluate the rows that either model was trained on.")
    ] = False,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
    key_file: KeyFile = None,
) -> None:
    """Evaluate two models on the same rows, with a confidence interval for each difference."""
    from trainer_cli.commands.compare import ComparisonRequest, print_comparison

    flags = resolve_model_flags(None, overrides, first_model, None, None, trust_code, key_file)
    request = ComparisonRequest(input_path, group, independent_rows, include_trained)
    print_comparison(flags, [first_model, second_model], request, as_json)


def run_drift(
    input_path: Annotated[Path, build_path_option("--input", "-i", help="A table of new rows. It needs no target.")],
    overrides: Overrides = None,
    init_model_path: InitModelPath = None,
    config: Config = None,
    save_dir: SaveDir = None,
    false_alarm_rate: Annotated[
        float, Option(min=1e-9, max=0.5, help="The maximum probability of reporting any column of an unchanged table.")
    ] = 0.01,
    as_json: AsJson = False,
    trust_code: TrustCode = False,
    key_file: KeyFile = None,
) -> None:
    """Compare each column of a table with its distribution in training."""
    from trainer_cli.commands.drift import print_drift

    flags = resolve_model_flags(config, overrides, init_model_path, save_dir, None, trust_code, key_file)
    print_drift(flags, input_path, false_alarm_rate, as_json)
