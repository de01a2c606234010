"""The commands that train. Each imports its implementation only when it runs."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from trainer_cli.checkpoint.encryption import read_key
from trainer_cli.cli.domain_options import build_init_task_type
from trainer_cli.cli.flags import (
    DEFAULT_CONFIG,
    Config,
    InitModelPath,
    KeyFile,
    NumPasses,
    Overrides,
    ProcessCount,
    SaveDir,
    StartPass,
    TrustCode,
    build_path_option,
    get_config_paths,
)
from trainer_cli.cli.resolve import has_override, relaunch_in_processes, resolve_config
from trainer_cli.errors import InputError
from trainer_cli.storage.paths import to_path

InitTask = build_init_task_type()


def run_init(
    data: Annotated[
        Path | None,
        Argument(
            parser=to_path, metavar="DATA", help="A table, conversations, a directory of images, an .npz, or text."
        ),
    ] = None,
    source_options: Annotated[
        list[str] | None, Argument(metavar="OPTION=VALUE", help="The source's options, such as decimal=, or size=32")
    ] = None,
    target: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="The table's column to predict; repeat it for several.")
    ] = None,
    task: Annotated[InitTask | None, Option(help="By default, inferred from the target.")] = None,  # type: ignore[valid-type]
    output: Annotated[
        Path, build_path_option("--output", "-o", help="The config to write. It is never overwritten.")
    ] = DEFAULT_CONFIG,
    demo: Annotated[bool, Option("--demo", help="Use the packaged handwritten digits.")] = False,
    pretrained: Annotated[
        bool, Option("--pretrained", help="For images and text: start from a small pretrained model.")
    ] = False,
    model: Annotated[
        str | None, Option(metavar="NAME", help="Start from this Hugging Face or timm model, or model directory.")
    ] = None,
    *,
    domain_options: dict[str, Any],
) -> None:
    """Write a working, commented config for your data."""
    if bool(data) == demo:
        actual = f"both DATA={data} and --demo" if demo else "neither"
        raise InputError(f"Specify either DATA or --demo, as in: trainer init data.csv --target label. Got {actual}.")
    from trainer_cli.commands.init import write_config

    write_config(data, output, target or [], task, pretrained, model, source_options or [], domain_options)
    config_flag = "" if output == DEFAULT_CONFIG else f" --config {output}"
    print(f"\nWrote {output}. Next: trainer train{config_flag}")


def run_train(
    overrides: Overrides = None,
    config: Config = None,
    save_dir: SaveDir = None,
    init_model_path: InitModelPath = None,
    start_pass: StartPass = None,
    num_passes: NumPasses = None,
    process_count: ProcessCount = 1,
    allow_changes: Annotated[
        bool, Option("--allow-changes", help="Resume even if the config, data or code has changed.")
    ] = False,
    restart: Annotated[bool, Option("--restart", help="Archive the directory's run, and start again.")] = False,
    smoke: Annotated[
        bool, Option("--smoke", help="A few steps, a validation, a save and a resume, in a temporary directory.")
    ] = False,
    overfit: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Train and evaluate on the first N batches, in a temporary directory."),
    ] = None,
    trust_code: TrustCode = False,
    key_file: KeyFile = None,
) -> None:
    """Train, or resume the run in the run directory."""
    key = read_key(key_file)
    helper = resolve_config(config, overrides, save_dir, init_model_path, start_pass, num_passes, trust_code, key)
    modes = [flag for flag, value in (("--restart", restart), ("--smoke", smoke), ("--overfit", overfit)) if value]
    if len(modes) > 1:
        raise InputError(f"Specify only one of --restart, --smoke and --overfit; got {' and '.join(modes)}.")
    relaunch_in_processes(process_count)
    from trainer_cli.commands.diagnostics import trial_runs
    from trainer_cli.commands.train import train_model

    if smoke:
        trial_runs.run_smoke_test(helper.config, key)
    elif overfit:
        has_explicit_length = bool(num_passes) or has_override(overrides, "train.num_", "train.max_steps")
        trial_runs.run_overfit_test(helper.config, key, overfit, has_explicit_length)
    else:
        train_model(helper.config, allow_changes, key, restart)


def run_find_lr(
    overrides: Overrides = None,
    config: Config = None,
    init_model_path: InitModelPath = None,
    steps: Annotated[int, Option(min=20, help="The number of steps over which the learning rate increases.")] = 100,
    min_lr: Annotated[float, Option(help="The first learning rate.")] = 1e-6,
    max_lr: Annotated[float, Option(help="The last learning rate.")] = 10.0,
    output: Annotated[
        Path | None, build_path_option("--output", "-o", help="Plot the loss in this .png, .svg or .pdf.")
    ] = None,
    trust_code: TrustCode = False,
    key_file: KeyFile = None,
) -> None:
    """Suggest a learning rate, from a short run in which it increases. Writes no run."""
    key = read_key(key_file)
    helper = resolve_config(config, overrides, init_model_path=init_model_path, trust_code=trust_code, key=key)
    from trainer_cli.commands.diagnostics.find_lr import find_learning_rate

    find_learning_rate(helper.config, key, steps, min_lr, max_lr, output)


def run_sweep(
    overrides: Overrides = None,
    config: Config = None,
    save_dir: SaveDir = None,
    init_model_path: InitModelPath = None,
    num_passes: NumPasses = None,
    key_file: KeyFile = None,
) -> None:
    """Search the config's `sweep:` space, or resume the search."""
    key = read_key(key_file)
    helper = resolve_config(get_config_paths(config), overrides, save_dir, init_model_path, None, num_passes, key=key)
    from trainer_cli.commands.sweep.study import Sweep

    Sweep(helper, key).run_trials()
