"""Adding the options that the domains' manifests list to a command."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from trainer_cli import registry
from trainer_cli.manifest import CORE_EXPORTERS, CommandOption, format_flag
from trainer_cli.storage.paths import to_path

_CORE_INIT_TASKS = ("classification", "regression", "multi_label")


def get_domain_options(command_name: str) -> list[CommandOption]:
    return [option for manifest in registry.MANIFESTS for option in manifest.commands.options.get(command_name, ())]


def add_domain_options(command_name: str, command: Callable[..., None]) -> Callable[..., None]:
    """Return `command` with its `domain_options` parameter replaced by one parameter for each option of the domains.

    `domain_options` receives the options that the user specified. A command without that parameter is unchanged.
    """
    parameters = dict(inspect.signature(command).parameters)
    if parameters.pop("domain_options", None) is None:
        return command
    options = get_domain_options(command_name)

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        values = {option.name: arguments.pop(option.name) for option in options}
        specified_options = {name: value for name, value in values.items() if value is not None and value is not False}
        command(**arguments, domain_options=specified_options)

    signature = inspect.Signature([*parameters.values(), *map(_build_parameter, options)])
    run_command.__signature__ = signature  # type: ignore[attr-defined]
    run_command.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
    return run_command


def _build_parameter(option: CommandOption) -> inspect.Parameter:
    is_path = option.value_type is Path
    declaration = Option(
        format_flag(option.name),
        help=option.help,
        metavar=option.metavar or ("PATH" if is_path else None),
        min=option.minimum,
        max=option.maximum,
        parser=to_path if is_path else None,
    )
    is_flag = option.value_type is bool
    annotation = Annotated[bool if is_flag else option.value_type | None, declaration]  # type: ignore[valid-type]
    default = False if is_flag else None
    return inspect.Parameter(option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def build_init_task_type() -> Any:
    """Return the `Literal` type of the values of `trainer init --task`."""
    domain_tasks = [task for manifest in registry.MANIFESTS for task in manifest.commands.init_tasks]
    return Literal[(*_CORE_INIT_TASKS, *domain_tasks)]


def build_export_format_type() -> Any:
    """Return the `Literal` type of the values of `trainer export --format`."""
    domain_exporters = [exporter for manifest in registry.MANIFESTS for exporter in manifest.commands.exporters]
    return Literal[tuple(exporter.format for exporter in (*CORE_EXPORTERS, *domain_exporters))]
