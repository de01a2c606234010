"""The Typer application, with the commands in the order that --help shows."""

from collections.abc import Callable
from typing import Annotated, Any

from typer import Exit, Option, Typer
from typer.core import TyperArgument, TyperCommand

from trainer_cli import __version__
from trainer_cli.cli import inspect_commands, model_commands, monitoring_commands, serve_command, train_commands
from trainer_cli.cli.domain_options import add_domain_options

_COMMANDS: dict[str, Callable[..., None]] = {
    "init": train_commands.run_init,
    "train": train_commands.run_train,
    "eval": model_commands.run_eval,
    "predict": model_commands.run_predict,
    "embed": model_commands.run_embed,
    "explain": model_commands.run_explain,
    "export": model_commands.run_export,
    "serve": serve_command.run_serve,
    "runs": monitoring_commands.run_runs,
    "compare": monitoring_commands.run_compare,
    "drift": monitoring_commands.run_drift,
    "check": inspect_commands.run_check,
    "inspect": inspect_commands.run_inspect,
    "time": inspect_commands.run_time,
    "report": inspect_commands.run_report,
    "find-lr": train_commands.run_find_lr,
    "sweep": train_commands.run_sweep,
    "list": inspect_commands.run_list,
    "schema": inspect_commands.run_schema,
}


class _Command(TyperCommand):
    """Omits the Python type, such as `<list[str]>`, that Typer prints after a positional argument's name."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        for parameter in self.params:
            if isinstance(parameter, TyperArgument):
                vars(parameter)["display_type_rich"] = lambda ctx: None
        super().format_help(ctx, formatter)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"trainer {__version__}")
        raise Exit


def _handle_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """From your files to a trained, evaluated and exported PyTorch model. To begin: trainer init --demo"""


def build_app(first_argument: str = "") -> Typer:
    """Return the application, with the options of all domains.

    If `first_argument` is a command, the others are omitted, since Typer inspects all signatures at each start.
    """
    app = Typer(
        name="trainer",
        callback=_handle_global_options,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={
            "help_option_names": ["-h", "--help"],
            "max_content_width": 110,
            "token_normalize_func": lambda flag: flag.replace("_", "-"),  # Paddle's scripts use underscores in flags.
        },
    )
    for name in [first_argument] if first_argument in _COMMANDS else _COMMANDS:
        app.command(name, cls=_Command)(add_domain_options(name, _COMMANDS[name]))
    return app
