import contextlib
import gc
import itertools
import json
import os
import shutil
import sqlite3
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import sqlalchemy
import torch
from helpers import REPOSITORY_ROOT, SAMPLE_TEXT, write_blobs, write_config, write_image_array_config
from hypothesis import HealthCheck, settings
from session_caches import (  # noqa: F401
    shared_column_stats,
    shared_command_parsers,
    shared_distribution_index,
    shared_onnx_registry,
)

from trainer_cli.cli import main

settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # With it, every subprocess would compile the package again.
gc.set_threshold(50_000, 20, 100)  # With the libraries loaded, one full collection takes most of a second.
# Tests kill processes and not the machine, so they cannot observe a flush. Waiting for them took a tenth of the suite.
os.fsync = lambda descriptor: None
sqlalchemy.event.listen(sqlalchemy.Engine, "connect", lambda database, _: database.execute("PRAGMA synchronous = OFF"))
os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"  # Otherwise inductor compiles and loads a probe for each instruction set.


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """Exclude the objects of earlier modules from garbage collection, so that the product's `gc.collect()` is fast."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    directory = tmp_path / "work"
    directory.mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", list(sys.path))  # Importing a user's file adds its directory.
    monkeypatch.setenv("TRAINER_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", f"{Path(__file__).parent}{os.pathsep}{REPOSITORY_ROOT}", prepend=os.pathsep)
    return directory


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """Return `copy(name, write_files)`, which copies the files of `write_files()` into the working directory.

    `write_files` runs once for each name, in an empty directory, so tests can share a trained run and still modify it.
    """
    directories = {}

    def copy_shared_directory(name, write_files):
        if name not in directories:
            directory = tmp_path_factory.mktemp("shared")
            with contextlib.chdir(directory):
                write_files()
            directories[name] = directory
        shutil.copytree(directories[name], ".", symlinks=True, dirs_exist_ok=True)

    return copy_shared_directory


@dataclass
class CliResult:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Return a function that runs the command in this process, and asserts that it exits with `code`."""

    def invoke_cli(*arguments, code=0):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["trainer", *map(str, arguments)])
        result = CliResult(main.run_cli(), *capsys.readouterr())
        assert result.code == code, result.err
        assert code != 2 or "Traceback" not in result.err
        return result

    return invoke_cli


@pytest.fixture
def mlp_config():
    """Write trainer.yaml for a small MLP: 40 training samples in batches of 16, so three steps per epoch."""
    write_blobs("train.npz", 50)
    write_blobs("test.npz", 21, seed=1)
    return write_config(
        train={"save_dir": "run", "num_passes": 3, "device": "cpu"},
        model={"type": "mlp", "hidden": [8]},
        optimizer={"lr": 0.01},
        data={
            "train": {"type": "arrays", "path": "train.npz"},
            "val_fraction": 0.2,
            "test": {"type": "arrays", "path": "test.npz"},
            "batch_size": 16,
        },
    )


@pytest.fixture
def stochastic_cnn_config():
    """Write trainer.yaml with state to resume: dropout, batch norm, augmentation, a schedule and a partial batch."""
    write_blobs("train.npz", 50, shape=(1, 6, 6))
    return write_config(
        train={"save_dir": "run", "num_passes": 3, "device": "cpu"},
        model={"type": "cnn", "channels": [4], "dropout": 0.3},
        optimizer={"lr": 0.01, "schedule": {"type": "cosine", "warmup_steps": 2}, "clip_norm": 1.0},
        data={
            "train": {"type": "arrays", "path": "train.npz"},
            "val_fraction": 0.2,
            "batch_size": 12,
            "ops": [{"type": "random_crop", "size": 6, "padding": 1}, "random_flip", "normalize"],
        },
        hooks={"logger": {"every_steps": 3}},
    )


@pytest.fixture
def trained_run_args(cli, mlp_config):
    cli("train", "optimizer.lr=0.002")
    return ["--init-model-path", "run"]


@pytest.fixture
def gpt_config():
    Path("story.txt").write_text(SAMPLE_TEXT)
    return write_config(
        train={"save_dir": "run", "num_passes": 2},
        task="language_model",
        model={"type": "gpt", "layers": 1, "width": 32},
        optimizer={"lr": 0.01},
        data={"train": {"type": "text", "path": "story.txt", "block_size": 16}, "batch_size": 16, "val_fraction": 0.1},
    )


@pytest.fixture
def image_array_config():
    return write_image_array_config()


@pytest.fixture(scope="session")
def s3_server():
    import s3

    return s3.MockS3Server(), s3.MOCK_S3_ENVIRONMENT


@pytest.fixture
def s3(s3_server, monkeypatch):
    """Return the mock server, with a new bucket at `s3.url`."""
    server, environment = s3_server
    for name, value in (environment | {"AWS_ENDPOINT_URL": server.endpoint}).items():
        monkeypatch.setenv(name, value)
    server.create_bucket()
    return server


@pytest.fixture
def switch_cache_directory(monkeypatch, tmp_path):
    """Return a function that switches to an empty cache directory, as on a new machine."""
    machine_indices = itertools.count()
    return lambda: monkeypatch.setenv("TRAINER_CACHE_DIR", str(tmp_path / f"machine-{next(machine_indices)}"))


@pytest.fixture(scope="session")
def mlflow_database_template(tmp_path_factory):
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("mlflow") / "mlflow.db"
    with contextlib.chdir(path.parent):
        MlflowClient(f"sqlite:///{path}")
    with contextlib.closing(sqlite3.connect(path)) as template:
        template.execute("DELETE FROM experiments")  # The default experiment has this directory's path.
        template.commit()
    return path


@pytest.fixture
def copied_mlflow_schema(mlflow_database_template, monkeypatch):
    """Make MLflow copy an empty database, since creating one runs all of its migrations and takes seconds."""

    def copy_tables(engine):
        with contextlib.closing(sqlite3.connect(mlflow_database_template)) as template, engine.connect() as connection:
            template.backup(connection.connection.driver_connection)

    monkeypatch.setattr("mlflow.store.db.utils._initialize_tables", copy_tables)
