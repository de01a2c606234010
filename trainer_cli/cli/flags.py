"""The flags that several commands share."""

import itertools
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from trainer_cli.cli.domain_options import get_domain_options
from trainer_cli.errors import InputError
from trainer_cli.manifest import format_flag
from trainer_cli.storage.bucket import check_url_has_no_credentials
from trainer_cli.storage.paths import to_path
from trainer_cli.utils.urls import is_url

DEFAULT_CONFIG = Path("trainer.yaml")


def build_path_option(*flags: str, help: str) -> Any:
    """Return an option whose value is a local path or a URL."""
    return Option(*flags, parser=to_path, metavar="PATH", help=help)


Split = Literal["train", "val", "test"]
Overrides = Annotated[
    list[str] | None,
    Argument(metavar="KEY=VALUE", help="Config overrides, such as optimizer.lr=0.01.", show_default=False),
]
Config = Annotated[
    list[Path] | None,
    Option(
        "--config",
        "-c",
        metavar="PATH",
        help=f"A YAML config; repeat it to merge several. By default {DEFAULT_CONFIG}.",
    ),
]
SaveDir = Annotated[Path | None, build_path_option(help="The run directory, local or at a URL.")]
InitModelPath = Annotated[
    str | None, Option(metavar="PATH", help="A run (its best), checkpoint, bundle, weights file or hf://owner/name.")
]
StartPass = Annotated[int | None, Option(help="Use the run's checkpoint of the epoch before this one.")]
NumPasses = Annotated[int | None, Option(help="The total number of epochs, including those already trained.")]
ProcessCount = Annotated[int, Option("--nproc", min=1, help="The number of local processes.")]
TrustCode = Annotated[bool, Option("--trust-code", help="Let a saved model's config import and run code.")]
KeyFile = Annotated[
    Path | None, Option(exists=True, dir_okay=False, help="The key of an encrypted bundle: 16 or 32 raw bytes.")
]

_FOREIGN_FLAG_REPLACEMENTS = {
    "--job": "a command: trainer train, trainer eval, trainer check --grad or trainer time",
    "--use-gpu": "train.device=cpu or train.device=cuda",
    "--trainer-count": "--nproc={}",
    "--log-period": "hooks.logger.every_steps={}",
    "--saving-period": "hooks.checkpoint.every_passes={}",
    "--epochs": "--num-passes={}",
    "--max-epochs": "--num-passes={}",
    "--lr": "optimizer.lr={}",
    "--batch-size": "data.batch_size={}",
    "--seed": "train.seed={}",
    "--resume": "the same command again, which resumes automatically",
}
_PATH_FLAGS = ("--config", "--save-dir", "--init-model-path", "--input", "--output")


def get_config_paths(config_paths: list[Path] | None, *other_config_origins: object) -> list[Path]:
    """Return `config_paths`, or else an existing trainer.yaml unless one of the other origins is set."""
    if config_paths:
        return config_paths
    return [DEFAULT_CONFIG] if not any(other_config_origins) and DEFAULT_CONFIG.exists() else []


def validate_arguments(arguments: list[str]) -> None:
    """Raise `InputError` for another trainer's flag, an empty path, a remote config or a URL with credentials."""
    domain_flags = {format_flag(option.name) for option in get_domain_options(arguments[0] if arguments else "")}
    for argument, next_argument in itertools.pairwise([*arguments, "N"]):
        flag, equals_sign, inline_value = argument.partition("=")
        flag = flag.replace("_", "-")
        value = inline_value if equals_sign else next_argument
        if flag in _FOREIGN_FLAG_REPLACEMENTS and flag not in domain_flags:
            raise InputError(f"There is no {flag}. Use {_FOREIGN_FLAG_REPLACEMENTS[flag].format(value)}.")
        if flag in _PATH_FLAGS and not value:
            raise InputError(f"{flag} is empty. Specify a path, or omit the flag.")
        if flag == "--config" and is_url(value):
            raise InputError(
                f"--config {value} is a URL, and a config must be a local file. "
                "To use a run's config, specify --save-dir."
            )
        if is_url(value):
            check_url_has_no_credentials(value)
