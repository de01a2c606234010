"""Common PyTorch idioms produce the correct result, or an error that states the remedy."""

import pytest
import pytorch_idioms
import torch
from helpers import assert_resumes_exactly, assert_same_run, load_run_weights, read_rows, run_training, write_config


@pytest.fixture
def sequence_config():
    write_config(
        train={"save_dir": "run", "num_passes": 2},
        model="pytorch_idioms.SumPoolingNet",
        data={
            "train": "pytorch_idioms.generate_sequences",
            "test": "pytorch_idioms.generate_sequences",
            "batch_size": 8,
        },
    )


@pytest.mark.parametrize("has_missing_items", [False, True])
def test_predictions_keep_sample_ids_when_collate_sorts_or_drops_items(cli, sequence_config, has_missing_items):
    runner = run_training(
        "data.collate=pytorch_idioms.collate_longest_first",
        f"data.train.has_missing_items={has_missing_items}",
        f"data.test.has_missing_items={has_missing_items}",
    )
    cli("predict", "--init-model-path=run", "--trust-code", "--split=test", "--output=out.csv")
    items = {index: item for index, item in enumerate(pytorch_idioms.generate_sequences(has_missing_items)) if item}
    expected = {index: runner.model([inputs]).softmax(1).max().item() for index, (inputs, _) in items.items()}
    assert {int(row["id"]): float(row["confidence"]) for row in read_rows("out.csv")} == pytest.approx(expected)


def test_transposed_batch_splits_into_micro_batches(sequence_config):
    settings = ["data.collate=pytorch_idioms.collate_transposed", "task=pytorch_idioms.ListTargetTask"]
    run_training(*settings)
    run_training(*settings, "train.micro_batch_size=3", save_dir="split")
    torch.testing.assert_close(load_run_weights("split"), load_run_weights("run"))


def test_model_receives_required_lengths_argument(sequence_config):
    runner = run_training("data.collate=pad", "model=pytorch_idioms.MeanPoolingNet")
    inputs, targets = zip(*pytorch_idioms.generate_sequences(), strict=True)
    logits = torch.cat([runner.model(sequence[None], torch.tensor([len(sequence)])) for sequence in inputs])
    expected = torch.nn.functional.cross_entropy(logits, torch.tensor(targets))
    assert runner.metrics["test/loss"] == pytest.approx(expected.item())


@pytest.mark.parametrize("as_dataclass", [False, True])
def test_custom_task_receives_full_output_that_has_logits(cli, mlp_config, as_dataclass):
    runner = run_training(
        f"model={{type: pytorch_idioms.ActorCritic, as_dataclass: {as_dataclass}}}", "task=pytorch_idioms.ValueLossTask"
    )
    assert runner.model.actor.weight.grad is None
    assert runner.model.critic.weight.grad.any()
    model_flags = ["--init-model-path=run", "--trust-code"]
    cli("predict", *model_flags, "--split=test", "--output=out.csv")
    assert len(read_rows("out.csv")) == 21
    cli("export", *model_flags, "--output=model.pt2")


def test_evaluation_of_stateful_manual_step_is_independent_of_batch_size(cli, mlp_config):
    run_training("task=pytorch_idioms.TargetNetworkTask")
    command = ["eval", "--init-model-path=run", "--trust-code", "--json"]
    small_batch_loss = cli(*command, "data.batch_size=2").json["loss"]
    assert small_batch_loss == pytest.approx(cli(*command, "data.batch_size=64").json["loss"])


def test_intermittent_gradient_penalty_has_gradients_in_validation(mlp_config, monkeypatch):
    run_training("task=pytorch_idioms.LazyPenaltyTask")
    monkeypatch.setattr(pytorch_idioms.LazyPenaltyTask, "needs_gradients", True)
    run_training("task=pytorch_idioms.LazyPenaltyTask", save_dir="declared")
    assert_same_run("run", "declared")


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_reentrant_checkpointing_works_with_two_optimizers(mlp_config):
    optimizer_settings = ["optimizer=null", "optimizers={a: {match: head.*}, b: {match: backbone.*}}"]
    for reentrant in (False, True):
        run_training(
            *optimizer_settings,
            f"task={{type: pytorch_idioms.CheckpointedTask, reentrant: {reentrant}}}",
            save_dir=str(reentrant),
        )
    assert_same_run("False", "True")


@pytest.mark.parametrize(
    ("setting", "expected_hint"),
    [
        ("task=pytorch_idioms.RawOptimizerTask", "optimizers['main'].update(loss)"),
        ("optimizer.schedule=pytorch_idioms.NonCallableSchedule", "LRScheduler"),
    ],
)
def test_code_that_would_have_no_effect_is_rejected(cli, mlp_config, setting, expected_hint):
    assert expected_hint in cli("train", setting, code=2).err


def test_causal_language_model_needs_no_task(sequence_config):
    data_settings = [
        "data.train=pytorch_idioms.generate_token_rows",
        "data.test=pytorch_idioms.generate_token_rows",
        "data.collate=pad",
    ]
    metrics = run_training("model=pytorch_idioms.build_tiny_gpt2", *data_settings).metrics
    assert torch.tensor(metrics["test/loss"]).exp().item() == pytest.approx(metrics["test/perplexity"], rel=1e-4)


@pytest.mark.filterwarnings("ignore:`torch.jit.script")
def test_scripted_model_trains_and_resumes(mlp_config):
    assert_resumes_exactly("model=pytorch_idioms.build_scripted_model", stops=(2,))
