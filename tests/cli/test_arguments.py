"""Argument parsing, help and start-up."""

import subprocess
import sys

import pytest

from trainer_cli.cli.app import build_app


def run_python(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("argument", "expected_hint"),
    [("--use_gpu=false", "train.device"), ("runs/a", "--init-model-path"), ("x.yaml", "--config")],
)
def test_common_invalid_argument_is_rejected_with_hint(cli, mlp_config, argument, expected_hint):
    assert expected_hint in cli("eval", argument, code=2).err


def test_cli_on_windows_exits_with_one_line_error():
    result = run_python(
        "import signal, sys; del signal.SIGUSR1; from trainer_cli.cli.main import main; sys.platform = 'win32'; main()"
    )
    assert result.returncode == 1
    assert "WSL" in result.stderr
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("command", [command.name for command in build_app().registered_commands])
def test_help_shows_no_python_container_types(cli, command):
    output = cli(command, "--help").out
    assert f"Usage: trainer {command}" in output
    assert "list[" not in output


def test_help_lists_domain_options_without_importing_heavy_libraries():
    result = run_python(
        "import sys; from trainer_cli.cli.main import run_cli; sys.argv[1:] = ['predict', '--help']; run_cli(); "
        "print({'torch', 'numpy'} & set(sys.modules))"
    )
    assert "--prompt" in result.stdout
    assert result.stdout.endswith("set()\n")
