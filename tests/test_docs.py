"""The manual's examples, the shipped configs and the example scripts run, and the manual's references are valid."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    REPOSITORY_ROOT,
    generate_customer_rows,
    load_test_config,
    read_metrics,
    write_rows,
    write_stub_example_data,
)

README = REPOSITORY_ROOT / "README.md"
PAGES = [README, *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
EXAMPLE_SCRIPTS = REPOSITORY_ROOT / "scripts/examples"
DEMO_SAMPLE_COUNT = 200
RELEASED_COMMIT = "12b03bd"
RELEASED_EXAMPLE_PAGES = [
    "README.md",
    "docs/architecture.md",
    "docs/checkpoints.md",
    "docs/commands.md",
    "docs/config.md",
    "docs/data.md",
    "docs/hooks.md",
    "docs/language-models.md",
    "docs/performance.md",
    "docs/python.md",
    "docs/research.md",
    "docs/scores.md",
    "docs/streams.md",
    "docs/tables.md",
    "docs/text-and-images.md",
    "docs/using-a-model.md",
]


def find_examples(text):
    """Return `(language, code)` for each runnable block. `shell` blocks need downloads or hardware, and are skipped."""
    return re.findall(r"^```(sh|python|yaml)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def truncate_demo_data():
    for path in Path().glob("digits_*.npz"):
        arrays = {key: values[:DEMO_SAMPLE_COUNT] for key, values in np.load(path).items()}
        np.savez(path, **arrays)


def shorten_generated_config(path):
    """Reduce the epoch count and `data.repeat` that `init` has written, which are about 100 for a tiny table."""
    text, replacement_count = re.subn(r"(num_passes|num_steps): \d+", r"\1: 2", path.read_text())
    assert replacement_count == 1
    path.write_text(re.sub(r"repeat: \d+", "repeat: 2", text))


def run_example_command(cli, line):
    program, *arguments = shlex.split(line, comments=True)
    assert program == "trainer"
    cli(*arguments)
    if arguments == ["init", "--demo"]:
        truncate_demo_data()
    elif arguments[0] == "init" and "--output" in arguments:
        shorten_generated_config(Path(arguments[arguments.index("--output") + 1]))


def write_executable(path, body):
    path.write_text(f"#!/bin/bash\n{body}\n")
    path.chmod(0o755)


def run_example_script(name, executable_directory):
    """Run a script with the `trainer` in `executable_directory`, and return its standard output."""
    environment = os.environ | {"PATH": f"{executable_directory}{os.pathsep}{os.environ['PATH']}"}
    command = ["bash", EXAMPLE_SCRIPTS / name]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout


def run_examples(cli, text, is_readme):
    """A block whose first line is a comment with a file name is written to that file. Other blocks are executed."""
    write_rows("customers.csv", generate_customer_rows())
    if not is_readme:
        run_example_command(cli, "trainer init --demo")
    for language, code in find_examples(text):
        file_name_match = re.match(r"# (\w+\.(py|yaml))\n", code)
        if file_name_match:
            Path(file_name_match[1]).write_text(code)
        elif language == "python":
            exec(code, {})
        else:
            for line in code.splitlines():
                run_example_command(cli, line)


def run_git(*arguments):
    return subprocess.run(["git", *arguments], cwd=REPOSITORY_ROOT, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_examples(page.read_text())], ids=lambda page: page.name
)
def test_page_examples_run(cli, page):
    run_examples(cli, page.read_text(), page == README)


@pytest.mark.slow
@pytest.mark.parametrize("page_name", RELEASED_EXAMPLE_PAGES)
def test_examples_of_the_released_manual_run(cli, page_name):
    text = run_git("show", f"{RELEASED_COMMIT}:{page_name}")
    assert find_examples(text)
    run_examples(cli, text, page_name == "README.md")


@pytest.mark.parametrize("page", [*PAGES, REPOSITORY_ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            heading_pattern = rf"^#+ {anchor.replace('-', '[- ]')}$"
            assert re.search(heading_pattern, path.read_text(), re.MULTILINE | re.IGNORECASE), f"{target}#{anchor}"


@pytest.mark.parametrize("page_name", ["architecture.md", "extending.md", "development.md"])
def test_source_paths_in_contributor_page_exist(page_name):
    text = (REPOSITORY_ROOT / "docs" / page_name).read_text()
    paths = re.findall(r"`((?:[a-z_0-9]+/)+(?:\w+\.\w+)?)`", text)
    roots = (REPOSITORY_ROOT, REPOSITORY_ROOT / "trainer_cli")
    missing_paths = [path for path in paths if not any((root / path).exists() for root in roots)]
    assert paths
    assert missing_paths == []


def test_reference_matches_generator_output(capsys):
    runpy.run_path(str(REPOSITORY_ROOT / "scripts/reference.py"), run_name="__main__")
    assert capsys.readouterr().out == (REPOSITORY_ROOT / "docs/reference.md").read_text(), "Run: make reference"


@pytest.mark.parametrize("path", sorted(REPOSITORY_ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_shipped_config_trains_and_eval_reproduces_validation_loss(cli, path):
    config = load_test_config(file=path)
    if config.model.type == "huggingface":
        pytest.skip("`make test-hub` trains it")
    write_stub_example_data()
    cli("train", "--config", path, "--num-passes=1")
    metrics = cli("eval", "--init-model-path", config.train.save_dir, "--split=val", "--json").json
    assert metrics["loss"] == pytest.approx(read_metrics(config.train.save_dir, "val")[0]["loss"], rel=1e-4)


@pytest.mark.slow
def test_example_scripts_train_resume_and_evaluate_four_epochs(cli, mlp_config):
    """The training scripts' commands are captured and run in this process, to avoid importing torch for each."""
    write_executable(Path("trainer"), 'printf "%q " "$@"; echo')
    for name in ("override_flags.sh", "resume_by_pass.sh"):
        for line in run_example_script(name, Path.cwd()).splitlines():
            cli(*shlex.split(line))
    output = run_example_script("evaluate_every_pass.sh", Path(sys.executable).parent)
    assert len(output.splitlines()) == 4


@pytest.mark.parametrize(("signal", "expected_calls"), [("USR1", ["saved", "requeue"]), ("TERM", ["saved"])])
def test_slurm_script_checkpoints_and_requeues_unless_cancelled(signal, expected_calls):
    wait_loop = "while :; do sleep 0.05; done"
    stub_commands = {
        "srun": f"echo $$ >job; trap 'echo saved >>calls; exit' TERM; kill -{signal} $PPID; {wait_loop}",
        "scancel": "kill $(cat job)",
        "scontrol": "echo $1 >> calls",
    }
    for name, body in stub_commands.items():
        write_executable(Path(name), body)
    environment = {
        "PATH": f"{Path.cwd()}:{os.environ['PATH']}",
        "SLURM_JOB_NODELIST": "a",
        "SLURM_NNODES": "1",
        "SLURM_JOB_ID": "7",
    }
    subprocess.run(["bash", REPOSITORY_ROOT / "scripts/slurm.sh"], env=environment, timeout=20)
    assert Path("calls").read_text().split() == ["show", *expected_calls]
