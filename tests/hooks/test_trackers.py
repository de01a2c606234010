import shutil
import sqlite3
import sys
import threading
from contextlib import closing
from pathlib import Path

import pytest
from helpers import generate_uniform_columns, read_metrics, wait_until, write_table, write_table_config


def crash_and_resume(cli, hook):
    overrides = ["hooks.logger.every_steps=1", "hooks.checkpoint.every_steps=4", hook]
    cli("train", *overrides, "hooks.fail={type: user_code.FailAt, step: 6}", code=1)
    assert read_metrics()[-1]["step"] == 5
    assert "at step 4" in cli("train", *overrides).err
    assert [row["step"] for row in read_metrics(split="train")] == list(range(1, 10))
    return [(row["step"], pytest.approx(row["loss"])) for row in read_metrics(split="train")]


def test_tensorboard_has_each_step_once_across_a_resume(cli, mlp_config):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    expected = crash_and_resume(cli, "hooks.tensorboard={}")
    events = EventAccumulator("run/tensorboard", purge_orphaned_data=False).Reload()
    assert [(event.step, event.value) for event in events.Scalars("train/loss")] == expected
    assert [event.step for event in events.Scalars("val/accuracy")] == [3, 6, 9]


@pytest.mark.usefixtures("copied_mlflow_schema")
def test_mlflow_has_each_step_once_across_a_resume(cli, mlp_config):
    from mlflow import MlflowClient

    expected = crash_and_resume(cli, "hooks.mlflow.log_model=false")
    client = MlflowClient(f"sqlite:///{Path('run/mlflow.db').resolve()}")
    (run,) = client.search_runs([client.get_experiment_by_name("trainer").experiment_id])
    assert (
        sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, "train/loss"))
        == expected
    )
    assert run.info.status == "FINISHED"
    assert run.data.params["optimizer.lr"] == "0.01"
    assert not Path("mlruns").exists()


def test_missing_tracker_package_error_names_install_command(cli, mlp_config, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert cli("train", "hooks.mlflow.log_model=false", code=2).err.strip().endswith("pip install mlflow")


def test_running_tensorboard_purges_steps_repeated_by_resume(cli, mlp_config):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    overrides = [
        "hooks.logger.every_steps=1",
        "hooks.checkpoint={every_passes: null, monitor: train/loss}",
        "hooks.tensorboard={}",
    ]
    cli("train", *overrides, "hooks.fail={type: user_code.FailAt, step: 6}", code=1)
    events = EventAccumulator("run/tensorboard").Reload()
    cli("train", *overrides)
    assert [event.step for event in events.Reload().Tensors("train/loss")] == list(range(1, 10))


@pytest.mark.usefixtures("copied_mlflow_schema")
def test_mlflow_outage_does_not_block_run_and_backlog_is_sent_later(cli, mlp_config, monkeypatch):
    from mlflow import MlflowClient

    command = ["train", "hooks.mlflow.log_model=false", "--save-dir=%41?x"]
    release_event = threading.Event()

    def block_and_fail(*args, **kwargs):
        release_event.wait(60)
        raise ConnectionError("The server is down.")

    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "log_batch", block_and_fail)
        patch.setattr("trainer_cli.hooks.tracker._SHUTDOWN_TIMEOUT_SECONDS", 0.2)
        assert "entries are still queued" in cli(*command).err
        release_event.set()
        wait_until(lambda: all(thread.name != "tracker" for thread in threading.enumerate()))
    assert "already finished" in cli(*command).err
    shutil.copy("%41?x/mlflow.db", "copy.db")
    client = MlflowClient(f"sqlite:///{Path('copy.db').resolve()}")
    (run,) = client.search_runs([client.get_experiment_by_name("trainer").experiment_id])
    assert sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "val/loss")) == [3, 6, 9]


def test_wandb_has_each_step_once_across_a_resume(cli, mlp_config, monkeypatch):
    import wandb

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_PROJECT", "from-environment")
    calls = []
    summaries = []
    original_log = wandb.Run.log

    original_finish = wandb.Run.finish

    def record_log(run, values, step=None, commit=None):
        calls.append((run.id, step, values))
        original_log(run, values, step, commit)

    def record_finish(run, exit_code):
        summaries.append((run.project, run.summary.get("val/loss")))
        original_finish(run, exit_code)

    monkeypatch.setattr(wandb.Run, "log", record_log)
    monkeypatch.setattr(wandb.Run, "finish", record_finish)
    expected = crash_and_resume(cli, "hooks={wandb: {mode: offline}, media: research_code.MediaLoggingHook}")
    wandb.teardown()
    best_loss = min(row["loss"] for row in read_metrics(split="val"))
    assert summaries[-1] == ("from-environment", pytest.approx(best_loss))
    assert [(step, values["train/loss"]) for _, step, values in calls if "train/loss" in values] == expected
    assert len({run_id for run_id, _, _ in calls}) == 1
    assert len(list(Path("run/wandb").glob("offline-run-*/files/media/**/*.png"))) == 3


def test_media_is_written_once_to_run_directory_report_and_tensorboard(cli, mlp_config):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    crash_and_resume(cli, "hooks={tensorboard: {}, media: research_code.MediaLoggingHook}")
    assert len(list(Path("run/media").glob("*/*"))) == 6
    assert not Path("run/weights").exists()
    events = EventAccumulator("run/tensorboard").Reload()
    assert [event.step for event in events.Images("../weights")] == [3, 6, 9]
    assert [event.step for event in events.Tensors("notes/best")] == [3, 6, 9]
    cli("report", "run")
    page = Path("report.html").read_text()
    assert "&lt;b&gt;pass 2" in page
    assert "<b>" not in page
    assert page.count('<img alt="../weights') == 3


@pytest.mark.usefixtures("copied_mlflow_schema")
def test_mlflow_accepts_similar_column_names_and_summarizes_best_checkpoint(cli, monkeypatch):
    from mlflow import MlflowClient

    uri = f"sqlite:///{Path('from_environment.db').resolve()}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    first_feature, second_feature, noise = generate_uniform_columns(60, 3)
    write_table(**{"Discount ($)": first_feature, "Discount (%)": second_feature}, y=noise)
    write_table_config("regression", source={"columns": {"Discount ($)": "number", "Discount (%)": "number"}})
    cli("train", "hooks.mlflow.log_model=false", "optimizer.lr=0.1", "--num-passes=4")
    client = MlflowClient(uri)
    (run,) = client.search_runs([client.get_experiment_by_name("trainer").experiment_id])
    assert sum("Discount" in key for key in run.data.params) == 2
    assert run.data.metrics["best/val/loss"] == pytest.approx(min(row["loss"] for row in read_metrics(split="val")))


@pytest.mark.usefixtures("copied_mlflow_schema")
def test_mlflow_database_with_older_schema_is_rebuilt_on_resume(cli, mlp_config):
    cli("train", "hooks.mlflow.log_model=false", "--num-passes=1")
    with closing(sqlite3.connect("run/mlflow.db")) as database, database:
        database.execute("update alembic_version set version_num = '6953534de441'")
    cli("train", "hooks.mlflow.log_model=false", "--num-passes=2")
    with closing(sqlite3.connect("run/mlflow.db")) as database:
        assert database.execute("select step from metrics where key = 'val/loss' order by 1").fetchall() == [(3,), (6,)]
