"""Cross-validation within one run."""

import copy

import numpy as np
import pytest
import torch
from forked_processes import run_cli_forked
from helpers import (
    assert_resumes_exactly,
    build_test_runner,
    concatenate_batches,
    generate_uniform_columns,
    list_checkpoint_names,
    load_run_weights,
    predict_columns,
    run_training,
    write_image_directory,
    write_table,
    write_table_config,
)
from hypothesis import assume, given
from hypothesis import strategies as st
from sklearn import metrics
from torch import nn

from trainer_cli import Model
from trainer_cli.data.splits import GroupSplitter, Population, StratifiedSplitter, TimeSplitter

TABULAR_MODEL = "model={type: tabular, nets: 2, waves: 4, bins: false, gated: true, dropout: 0, category_dropout: 0.1}"
ROW_VALUES = st.lists(st.integers(0, 14), min_size=60, max_size=90).filter(lambda values: len(set(values)) > 12)


def write_regression_table(targets=None, row_count=120):
    first_feature, second_feature = generate_uniform_columns(row_count)
    if targets is None:
        targets = 100 + 30 * first_feature + 5 * generate_uniform_columns(row_count, 1, seed=4)[0]
    write_table(a=first_feature, b=second_feature, city=np.resize(list("xyz"), row_count), y=targets)
    write_table_config("regression", val_fraction=None, folds=3, batch_size=32)
    return targets


def build_population(values):
    """Return a population in which `values` are the rows' groups and times, and their parity is the class."""
    return Population(len(values), lambda: values % 2, lambda _: values, lambda _: values.astype(float))


def predict_held_out_rows(runner):
    """Return each row's fold, and its prediction by the fold model that held it out."""
    batch = next(runner.val_dataloader.create_sequential_loader(1000).iterate_batches())
    with runner.forward_pass.use_evaluation_mode():
        predictions = runner.task.decode(runner.forward_pass.compute_outputs(batch))["prediction"]
    return batch["member"].numpy(), np.array(predictions)


@given(ROW_VALUES.map(np.array), st.integers(2, 4))
def test_stratified_folds_balance_each_class(values, fold_count):
    row_folds = StratifiedSplitter(0).build_folds(build_population(values), fold_count).row_folds
    for class_index in (0, 1):
        assert np.ptp(np.bincount(row_folds[values % 2 == class_index])) <= 1


@given(ROW_VALUES.map(np.array), st.integers(2, 4))
def test_group_folds_share_no_group_with_their_training_rows(values, fold_count):
    folds = GroupSplitter(0, "").build_folds(build_population(values), fold_count)
    for fold, training_indices in enumerate(folds.training_indices):
        assert not set(values[training_indices]) & set(values[folds.row_folds == fold])


@given(ROW_VALUES.map(np.array), st.integers(2, 4))
def test_time_folds_train_only_on_earlier_rows(values, fold_count):
    assume(np.bincount(values).max() < len(values) / (fold_count + 1))
    folds = TimeSplitter(0, [""]).build_folds(build_population(values), fold_count)
    for fold, training_indices in enumerate(folds.training_indices):
        assert values[training_indices].max() < values[folds.row_folds == fold].min()
    assert (folds.row_folds[values == values.min()] == -1).all()
    assert (folds.row_folds[values == values.max()] == fold_count - 1).all()


def test_fold_models_match_reference_training_loops_on_their_training_rows(mlp_config):
    runner = build_test_runner("data={val_fraction: null, folds: 3}", "optimizer={type: sgd, lr: 0.1}")
    reference_models = copy.deepcopy(runner.model.members)
    validation_batches = list(runner.val_dataloader)
    row_ids = concatenate_batches(validation_batches, "id").tolist()
    fold_by_id = dict(zip(row_ids, concatenate_batches(validation_batches, "member").tolist(), strict=True))
    for epoch in range(3):
        for batch in runner.train_dataloader.iterate_batches(epoch):
            for fold_index, fold_model in enumerate(reference_models):
                is_routed = batch["member"] == fold_index
                assert all(fold_by_id[row_id] != fold_index for row_id in batch["id"][is_routed].tolist())
                fold_model.zero_grad()
                nn.functional.cross_entropy(
                    fold_model(batch["input"][is_routed]), batch["target"][is_routed]
                ).backward()
                torch.optim.SGD(fold_model.parameters(), 0.1).step()
    runner.train()
    torch.testing.assert_close(runner.model.members.state_dict(), reference_models.state_dict())
    inputs = torch.randn(4, 5)
    expected = torch.stack([fold_model(inputs) for fold_model in reference_models]).mean(0)
    torch.testing.assert_close(Model.load("run/last").predict(inputs), expected)


@pytest.mark.parametrize("model", [TABULAR_MODEL, "model=mlp"])
def test_fold_model_is_independent_of_its_held_out_targets(model):
    settings = [model, "train.num_passes=4", "optimizer.eps=1e-14"]
    targets = write_regression_table()
    folds, original_predictions = predict_held_out_rows(run_training(*settings))
    write_regression_table(np.where(folds == 0, 3 * targets[::-1], targets))
    _, predictions = predict_held_out_rows(run_training(*settings, save_dir="other"))
    assert predictions[folds == 0] == pytest.approx(original_predictions[folds == 0], rel=1e-4)
    assert np.abs(predictions - original_predictions)[folds > 0].mean() > 20


def test_eval_reports_out_of_fold_metrics_and_their_standard_deviation(cli):
    targets = write_regression_table()
    assert "spread over the folds" in cli("train", TABULAR_MODEL).out
    results = cli("eval", "--json").json
    runner = build_test_runner(TABULAR_MODEL, save_dir="reference")
    runner.model.load_state_dict(load_run_weights("run", "best"))
    folds, predictions = predict_held_out_rows(runner)
    fold_r2 = [metrics.r2_score(targets[folds == fold], predictions[folds == fold]) for fold in range(3)]
    assert results["samples"] == 120
    assert results["r2"] == pytest.approx(metrics.r2_score(targets, predictions))
    assert results["spread"]["r2"] == pytest.approx(np.std(fold_r2, ddof=1), rel=1e-3)
    assert metrics.r2_score(targets, predict_columns(cli, "t.csv")["prediction"]) > results["r2"] > 0.85


def test_high_cardinality_category_does_not_leak_into_validation(cli):
    generator = np.random.default_rng(0)
    write_table(shop=generator.integers(0, 300, 900), y=generator.choice(["p", "q"], 900))
    cli("init", "t.csv", "columns.shop=category")
    assert "outperform the constant baseline" in cli("train").out
    assert cli("eval", "--json").json["auc"] < 0.57
    assert len(list_checkpoint_names("runs/t")) <= 4


def test_folds_resume_exactly():
    write_regression_table()
    assert_resumes_exactly(TABULAR_MODEL, "train.num_passes=3", "data.repeat=2", "hooks.ema={}")


def test_folds_are_independent_of_micro_batches_and_process_count():
    write_regression_table()
    settings = ["train.num_passes=2", "model={type: tabular, dropout: 0}", "optimizer={type: sgd, lr: 0.05}"]
    run_training(*settings, save_dir="unsplit")
    run_training(*settings, "train.micro_batch_size=20", save_dir="micro_batches")
    run_cli_forked("train", "-c", "trainer.yaml", *settings, "--save-dir=distributed", "--nproc=2")
    for run_directory in ("micro_batches", "distributed"):
        torch.testing.assert_close(load_run_weights(run_directory), load_run_weights("unsplit"), rtol=1e-3, atol=1e-5)


def test_image_fold_models_start_from_single_initial_model(cli):
    write_image_directory("photos")
    cli("init", "photos")
    cli("train", "--num-passes=1", "model.channels=[4]")
    settings = ["data={val_fraction: null, folds: 2}", "train.freeze=[backbone]", "--num-passes=2", "--save-dir=folded"]
    cli("train", "--init-model-path=runs/photos", *settings)
    weights = load_run_weights("folded")
    for name, initial_weight in load_run_weights("runs/photos", "best").items():
        assert weights[f"members.1.{name}"].equal(initial_weight) != name.startswith("head")
    # The initial model has trained on all other samples.
    assert cli("eval", "--init-model-path=folded", "--json").json["samples"] == 4


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("data.ops=[mixup]", "blends samples"),
        ("data.sampler=RandomSampler", "a custom sampler"),
        ("data.folds=60", "too few rows"),
        ("data.val_fraction=0.1", "not both"),
    ],
)
def test_folds_reject_incompatible_setting(cli, mlp_config, setting, expected_message):
    assert expected_message in cli("train", "data={val_fraction: null, folds: 3}", setting, code=2).err
