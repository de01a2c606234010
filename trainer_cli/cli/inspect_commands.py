"""The commands that examine a config or a run. Each imports its implementation only when it runs."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from trainer_cli.checkpoint.encryption import read_key
from trainer_cli.cli.flags import (
    Config,
    InitModelPath,
    KeyFile,
    NumPasses,
    Overrides,
    SaveDir,
    Split,
    TrustCode,
    build_path_option,
)
from trainer_cli.cli.resolve import resolve_config
from trainer_cli.storage.paths import to_path

_DEFAULT_REPORT = Path("report.html")


def run_check(
    overrides: Overrides = None,
    config: Config = None,
    save_dir: SaveDir = None,
    init_model_path: InitModelPath = None,
    num_passes: NumPasses = None,
    grad: Annotated[bool, Option("--grad", help="Compare gradients with finite differences.")] = False,
    trust_code: TrustCode = False,
    key_file: KeyFile = None,
) -> None:
    """Show the config, hooks, model and execution plan, and run one batch. Writes nothing."""
    key = read_key(key_file)
    helper = resolve_config(config, overrides, save_dir, init_model_path, None, num_passes, trust_code, key)
    from trainer_cli.commands.diagnostics.check import check_run_setup

    check_run_setup(helper.config, key, grad)


def run_inspect(
    overrides: Overrides = None,
    config: Config = None,
    split: Annotated[Split, Option(help="The split to show.")] = "train",
    samples: Annotated[int, Option(min=1, max=64, help="The number of samples.")] = 4,
    output: Annotated[Path | None, build_path_option("--output", "-o", help="Draw image samples in this .png.")] = None,
) -> None:
    """Show a few samples after each op."""
    helper = resolve_config(config, overrides)
    from trainer_cli.commands.diagnostics.inspect_samples import inspect_samples

    inspect_samples(helper.config, split, samples, output)


def run_time(
    overrides: Overrides = None,
    config: Config = None,
    init_model_path: InitModelPath = None,
    steps: Annotated[int, Option(min=1, help="The number of steps to time.")] = 20,
    trust_code: TrustCode = False,
    key_file: KeyFile = None,
) -> None:
    """Time the phases of a step, and name the bottleneck."""
    key = read_key(key_file)
    helper = resolve_config(config, overrides, init_model_path=init_model_path, trust_code=trust_code, key=key)
    from trainer_cli.commands.diagnostics.timing import time_steps

    time_steps(helper.config, key, steps)


def run_report(
    runs: Annotated[list[Path], Argument(parser=to_path, metavar="RUN", help="Run directories, finished or running.")],
    output: Annotated[Path, build_path_option("--output", "-o", help="The page to write.")] = _DEFAULT_REPORT,
    trust_code: TrustCode = False,
) -> None:
    """Write one self-contained page of metrics, charts and config differences."""
    from trainer_cli.commands.report import write_report

    write_report(runs, output, trust_code)
    print(f"Wrote {output}.")


def run_list(
    component_type: Annotated[
        str | None,
        Argument(
            metavar="TYPE",
            help="model, task, loss, optimizer, schedule, source, sampler, collate, op, hook or callback.",
        ),
    ] = None,
    config: Annotated[
        list[Path] | None,
        Option("--config", "-c", metavar="PATH", help="Also list what this config's imports register."),
    ] = None,
) -> None:
    """List the components and their options."""
    from trainer_cli.commands.catalog import format_component_list

    if config:
        resolve_config(config, None)
    print(format_component_list(component_type))


def run_schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from trainer_cli.commands.catalog import build_config_schema

    print(json.dumps(build_config_schema(), indent=1))
