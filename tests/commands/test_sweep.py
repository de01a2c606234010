"""`trainer sweep`."""

import errno
import statistics
from functools import partial
from pathlib import Path

import pytest
from helpers import build_test_runner, concatenate_batches, read_metrics, read_rows, write_blobs

from trainer_cli.builders.resume import code_digests
from trainer_cli.commands.sweep import study

TWO_TRIAL_SWEEP = ["sweep", "sweep={method: grid, space: {optimizer.lr: [0.001, 0.05]}}", "--num-passes=1"]


def test_interrupted_grid_sweep_with_failed_trials_matches_uninterrupted(cli, mlp_config):
    arguments = [
        "sweep",
        "sweep={method: grid, space: {optimizer.lr: [0.001, 0.05, -1], model.hidden: [[4], [8, 8]]}}",
        "--num-passes=2",
    ]
    cli(*arguments, "--save-dir=uninterrupted")
    for _ in range(2):
        cli(*arguments, "hooks.pause={type: user_code.PauseAt, step: 4}", code=75)
    cli(*arguments)
    rows = read_rows("run/results.csv")
    assert rows == read_rows("uninterrupted/results.csv")
    assert [row["state"] for row in rows] == ["complete"] * 4 + ["failed"] * 2
    best_loss = float(rows[0]["val/loss"])
    assert best_loss == min(row["loss"] for trial in range(4) for row in read_metrics(f"run/trial-{trial:03d}", "val"))
    cli("train", "--config=run/best.yaml", "--save-dir=best")
    assert min(row["loss"] for row in read_metrics("best", "val")) == best_loss


def test_sweep_does_not_resume_with_changed_config_or_data(cli, mlp_config):
    cli(*TWO_TRIAL_SWEEP)
    assert "differs" in cli(*TWO_TRIAL_SWEEP, "train.seed=4", code=2).err
    write_blobs("train.npz", 50, seed=8)
    assert "contents.train" in cli(*TWO_TRIAL_SWEEP, code=2).err


def test_sweep_with_format_2_code_digests_resumes(cli, mlp_config, monkeypatch):
    arguments = [*TWO_TRIAL_SWEEP, "model=user_code.Net"]
    compute_format_2_digests = partial(code_digests.compute_code_digests, normalize_source=code_digests._unparse_source)
    with monkeypatch.context() as patch:
        patch.setattr(study, "compute_code_digests", compute_format_2_digests)
        patch.setattr(study, "migrate_code_digests", lambda stored_digests, *_: stored_digests)
        cli(*arguments)
    expected_rows = read_rows("run/results.csv")
    cli(*arguments)
    assert read_rows("run/results.csv") == expected_rows


@pytest.mark.parametrize("method", ["random", "tpe"])
def test_sweep_samples_distinct_values_and_prunes(cli, mlp_config, method):
    space = "{optimizer.lr: {low: 1e-5, high: 0.1, log: true}}"
    cli("sweep", f"sweep={{method: {method}, trials: 10, prune: true, space: {space}}}", "--num-passes=2")
    rows = read_rows("run/results.csv")
    assert len({row["optimizer.lr"] for row in rows}) == 10
    assert {row["state"] for row in rows} == {"complete", "pruned"}


def test_sweep_rejects_misspelt_key_before_any_trial(cli, mlp_config):
    assert "Did you mean 'lr'" in cli("sweep", "sweep={space: {optimizer.lrr: [1]}}", code=2).err
    assert not Path("run").exists()


def test_sweep_seeds_share_one_split_and_rank_by_mean(cli, mlp_config):
    cli(*TWO_TRIAL_SWEEP, "sweep.seeds=[1, 2]")
    best_row = read_rows("run/results.csv")[0]
    run_directories = [f"run/trial-001/seed-{seed}" for seed in (1, 2)]
    losses = [read_metrics(directory, "val")[0]["loss"] for directory in run_directories]
    assert losses[0] != losses[1]
    assert float(best_row["val/loss"]) == pytest.approx(statistics.mean(losses))
    assert float(best_row["spread"]) == pytest.approx(statistics.stdev(losses))
    first_ids, second_ids = (
        concatenate_batches(list(build_test_runner(file=f"{directory}/config.yaml").val_dataloader), "id")
        for directory in run_directories
    )
    assert first_ids.equal(second_ids)


def test_sweep_stops_on_full_disk_and_resumes(cli, mlp_config, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("trainer_cli.checkpoint.writer.save_file", raise_disk_full)
        assert "No space left" in cli(*TWO_TRIAL_SWEEP, code=1).err
    cli(*TWO_TRIAL_SWEEP)
    assert [row["state"] for row in read_rows("run/results.csv")] == ["complete"] * 2


def test_sweep_directory_name_is_not_parsed_as_url(cli, mlp_config):
    for index, name in enumerate(["A", "%41", "A?x=1"]):
        cli(*TWO_TRIAL_SWEEP, "sweep.trials=1", f"--save-dir={name}", f"train.seed={index}")
        assert Path(name, "sweep.db").exists()
