"""The commands that use a saved model. Each imports its implementation only when it runs."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from trainer_cli.cli.domain_options import build_export_format_type
from trainer_cli.cli.flags import (
    Config,
    InitModelPath,
    KeyFile,
    Overrides,
    ProcessCount,
    SaveDir,
    Split,
    StartPass,
    TrustCode,
    build_path_option,
)
from trainer_cli.cli.resolve import relaunch_in_processes, resolve_model_flags
from trainer_cli.errors import InputError

ExportFormat = build_export_format_type()
LabelledInput = Annotated[
    Path | None, build_path_option("--input", "-i", help="Other labelled data, in the format of the training data.")
]
KeptColumns = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Copy a column of the input; repeat it for more.")
]


def run_eval(
    overrides: Overrides = None,
    init_model_path: InitModelPath = None,
    config: Config = None,
    save_dir: SaveDir = None,
    start_pass: StartPass = None,
    split: Annotated[Split | None, Option(help="By default test, else val. For every epoch, val first.")] = None,
    input_path: LabelledInput = None,
    all_passes: Annotated[bool, Option("--all-passes", help="Evaluate the checkpoint of every epoch.")] = False,
    watch: Annotated[
        bool, Option("--watch", help="Evaluate every epoch, and each new one until the run finishes.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object for each checkpoint.")] = False,
    process_count: ProcessCount = 1,
    trust_code: TrustCode = False,
    key_file: KeyFile = None,
) -> None:
    """Evaluate a saved model."""
    if watch and process_count > 1:
        raise InputError(f"--watch runs in one process; got --nproc={process_count}.")
    relaunch_in_processes(process_count)
    from trainer_cli.commands.evaluate import evaluate_epoch_checkpoints, evaluate_model

    flags = resolve_model_flags(config, overrides, init_model_path, save_dir, start_pass, trust_code, key_file)
    if all_passes or watch:
        evaluate_epoch_checkpoints(flags, split, input_path, as_json, watch)
    else:
        evaluate_model(flags, split, input_path, as_json)


def run_predict(
    overrides: Overrides = None,
    init_model_path: InitModelPath = None,
    config: Config = None,
    save_dir: SaveDir = None,
    start_pass: StartPass = None,
    input_path: Annotated[
        Path | None,
        build_path_option(
            "--input", "-i", help="Raw data, as in training. For a language model, also a prompt per line."
        ),
    ] = None,
    split: Annotated[
        Split | None, Option(help="Read this source of the config instead, such as a custom dataset.")
    ] = None,
    output: Annotated[
        Path | None,
        build_path_option("--output", "-o", help="A .csv, .jsonl, .xlsx or .npy file. By default, CSV to stdout."),
    ] = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Add every class's probability.")] = False,
    interval: Annotated[
        float | None, Option(min=0.001, max=0.999, help="Add `lower` and `upper` with this coverage, such as 0.9.")
    ] = None,
    explain: Annotated[
        int | None, Option(min=1, metavar="N", help="For a table: add the N columns that moved each prediction most.")
    ] = None,
    keep: KeptColumns = None,
    trust_code: TrustCode = False,
    key_file: KeyFile = None,
    *,
    domain_options: dict[str, Any],
) -> None:
    """Predict from raw files, in input order."""
    from trainer_cli.commands.predict import write_predictions
    from trainer_cli.inference.prediction.predictor import PredictionRequest

    flags = resolve_model_flags(config, overrides, init_model_path, save_dir, start_pass, trust_code, key_file)
    core_options = {"probabilities": probabilities, "interval": interval, "explain": explain}
    options = {name: value for name, value in core_options.items() if value} | domain_options
    write_predictions(flags, PredictionRequest(input_path, split, output, keep or [], options))


def run_embed(
    input_path: Annotated[
        Path, build_path_option("--input", "-i", help="A table, a file with one text per line, or images.")
    ],
    output: Annotated[Path, build_path_option("--output", "-o", help="An .npy matrix, or a .parquet table with ids.")],
    overrides: Overrides = None,
    init_model_path: InitModelPath = None,
    config: Config = None,
    save_dir: SaveDir = None,
    start_pass: StartPass = None,
    keep: KeptColumns = None,
    trust_code: TrustCode = False,
    key_file: KeyFile = None,
    *,
    domain_options: dict[str, Any],
) -> None:
    """Write a vector for each text or image, in input order."""
    from trainer_cli.commands.embed import write_embeddings
    from trainer_cli.inference.prediction.predictor import PredictionRequest

    flags = resolve_model_flags(config, overrides, init_model_path, save_dir, start_pass, trust_code, key_file)
    write_embeddings(flags, PredictionRequest(input_path, None, output, keep or [], domain_options))


def run_explain(
    overrides: Overrides = None,
    init_model_path: InitModelPath = None,
    config: Config = None,
    save_dir: SaveDir = None,
    split: Annotated[Split | None, Option(help="By default val, else test.")] = None,
    input_path: LabelledInput = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    trust_code: TrustCode = False,
    key_file: KeyFile = None,
) -> None:
    """Show how much a model relies on each column."""
    from trainer_cli.commands.explain import explain_model

    flags = resolve_model_flags(config, overrides, init_model_path, save_dir, None, trust_code, key_file)
    explain_model(flags, split, input_path, as_json)


def run_export(
    output: Annotated[Path, build_path_option("--output", "-o", help="The file or directory to write.")],
    overrides: Overrides = None,
    init_model_path: InitModelPath = None,
    config: Config = None,
    save_dir: SaveDir = None,
    start_pass: StartPass = None,
    format: Annotated[ExportFormat | None, Option(help="By default, the suffix of --output.")] = None,  # type: ignore[valid-type]
    trust_code: TrustCode = False,
    key_file: Annotated[
        Path | None, Option(exists=True, dir_okay=False, help="Encrypt the bundle with these 16 or 32 raw bytes.")
    ] = None,
    *,
    domain_options: dict[str, Any],
) -> None:
    """Write a model for use elsewhere."""
    from trainer_cli.commands.export import export_saved_model

    flags = resolve_model_flags(config, overrides, init_model_path, save_dir, start_pass, trust_code, key_file)
    export_saved_model(flags, output, format or output.suffix.removeprefix("."), domain_options)
