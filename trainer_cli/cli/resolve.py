"""Resolving the flags that several commands share."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Exit

from trainer_cli.checkpoint.encryption import read_key
from trainer_cli.cli.flags import (
    Config,
    InitModelPath,
    KeyFile,
    NumPasses,
    Overrides,
    SaveDir,
    StartPass,
    get_config_paths,
)
from trainer_cli.errors import InputError, UntrustedConfigError

if TYPE_CHECKING:
    from trainer_cli.builders.config_helper import TrainerConfigHelper
    from trainer_cli.commands.model_flags import ModelFlags


def has_override(overrides: Overrides, *prefixes: str) -> bool:
    """Return whether an override starts with one of `prefixes`."""
    return any(override.startswith(prefixes) for override in overrides or ())


def resolve_config(
    config: Config,
    overrides: Overrides,
    save_dir: SaveDir = None,
    init_model_path: InitModelPath = None,
    start_pass: StartPass = None,
    num_passes: NumPasses = None,
    trust_code: bool = False,
    key: bytes | None = None,
) -> TrainerConfigHelper:
    """Return the validated config. trainer.yaml is used if no flag names a config, a model or an existing run.

    It also replaces a run's untrusted config that it reproduces, so that the command that started the run resumes it.
    """
    from trainer_cli.builders.config_helper import TrainerConfigHelper
    from trainer_cli.config.diff import diff_trees
    from trainer_cli.config.yaml_io import decode_dumped_tree, read_file

    def load_config(paths: list[Path]) -> TrainerConfigHelper:
        return TrainerConfigHelper.from_flags(
            paths, save_dir, init_model_path, start_pass, num_passes, overrides or (), trust_code, key
        )

    contains_run = save_dir and (save_dir / "config.yaml").is_file()
    overrides_model = has_override(overrides, "train.init_model_path=")
    try:
        return load_config(get_config_paths(config, init_model_path, contains_run, overrides_model))
    except UntrustedConfigError:
        if save_dir and contains_run and (default_paths := get_config_paths(None, init_model_path, overrides_model)):
            with suppress(InputError):
                helper = load_config(default_paths)
                if not diff_trees(decode_dumped_tree(read_file(save_dir / "config.yaml")), helper.config.to_dict()):
                    return helper
        raise


def resolve_model_flags(
    config: Config,
    overrides: Overrides,
    init_model_path: InitModelPath,
    save_dir: SaveDir,
    start_pass: StartPass,
    trust_code: bool,
    key_file: KeyFile,
) -> ModelFlags:
    """Return the flags that select a saved model. The default is the run directory of trainer.yaml."""
    from trainer_cli.commands.model_flags import ModelFlags

    key = read_key(key_file)
    overrides_model = has_override(overrides, "train.init_model_path=", "train.save_dir=")
    default_paths = get_config_paths(None, config, init_model_path, save_dir, overrides_model)
    return ModelFlags(
        config or [], init_model_path, save_dir, start_pass, overrides or [], trust_code, key, default_paths
    )


def relaunch_in_processes(process_count: int) -> None:
    """Run this command in `process_count` workers and exit with their code. Inside a worker, do nothing."""
    if process_count > 1 and "LOCAL_RANK" not in os.environ:
        from trainer_cli.distributed.launch import launch_processes

        raise Exit(launch_processes(process_count, sys.argv[1:]))
