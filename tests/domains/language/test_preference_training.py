"""Runs of the preference tasks: their reference, resume, prediction and export."""

import math
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from execution_helpers import assert_replays_match_eager
from helpers import assert_resumes_exactly, build_test_runner, predict_columns, read_metrics, run_training
from preference_data import build_labelled_rows, build_pairs, write_preference_config
from rank_worker import assert_close_run
from simulated_cuda import cuda_device  # noqa: F401
from tiny_language import build_messages, write_chat_config, write_jsonl, write_model

from trainer_cli import Model
from trainer_cli.builders.planning import estimate_runner_memory
from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.post_training.completion_task import CompletionTask
from trainer_cli.domains.language.post_training.reward_scorer import RewardScorer
from trainer_cli.errors import InputError

LORA = {"rank": 2}
LOG_EVERY_STEP = "hooks.logger.every_steps=1"


def mark_slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def tokenizer():
    return write_model()


def test_first_loss_is_ln_2_despite_dropout():
    write_model("gpt2", resid_pdrop=0.5)
    write_preference_config(lora=LORA | {"dropout": 0.5})
    run_training(LOG_EVERY_STEP, "train.max_steps=1")
    assert read_metrics(split="train")[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.parametrize("lora", [LORA, mark_slow(None)])
def test_reference_is_supervised_model_after_its_run_is_deleted(cli, lora):
    write_chat_config(lora=lora)
    supervised_model = run_training("train.num_passes=1", save_dir="sft").model
    write_preference_config(lora=lora)
    run_training("train.max_steps=2", "data.val=null", init_model_path="sft")
    shutil.rmtree("sft")
    cli("train", "--config=run/config.yaml", "train.max_steps=null")
    model = Model.load("run/last")
    tokens = torch.arange(10)[None]
    assert not model.module(tokens).logits.allclose(supervised_model(tokens).logits, atol=1e-3)
    with model._forward_pass.task.reference.activate_weights():
        assert model.module(tokens).logits.equal(supervised_model(tokens).logits)


def test_lora_reference_stores_only_adapters():
    write_preference_config(lora=LORA)
    weights = run_training("train.max_steps=1").task.reference.state_dict()["weights"]
    assert weights
    assert all("lora_" in name for name in weights)


def test_memory_estimate_includes_reference():
    write_preference_config()
    estimate = estimate_runner_memory(build_test_runner())
    assert 2 <= estimate.weights / estimate.gradients < 2.01


def test_reference_is_computed_once_also_across_resume(monkeypatch):
    row_counts = []
    original_compute = CompletionTask.compute_log_probabilities
    write_preference_config(lora=LORA)
    monkeypatch.setattr(
        CompletionTask,
        "compute_log_probabilities",
        lambda task, batch: row_counts.append(len(batch["target"])) or original_compute(task, batch),
    )
    for max_steps in (4, "null"):
        runner = build_test_runner(f"train.max_steps={max_steps}", "train.num_passes=3")
        row_counts.clear()  # Discard the calls from the dry run.
        runner.train()
        assert sum(row_counts) == (24 if max_steps == 4 else 0)


@pytest.mark.parametrize(("task", "lora"), [("dpo", LORA), ("kto", None), mark_slow("reward_model", LORA)])
def test_resume_is_exact_and_accuracy_increases(task, lora):
    write_preference_config(task, lora=lora)
    assert_resumes_exactly(LOG_EVERY_STEP, stops=[2])
    assert read_metrics("uninterrupted", "val")[-1]["reward_accuracy"] > 0.6


@pytest.mark.parametrize("task", ["{type: dpo, loss: orpo}", mark_slow("kto")])
def test_unpacked_model_has_same_update_with_micro_batches(task):
    write_model("bloom")
    write_preference_config(rows=build_pairs())
    settings = [f"task={task}", "train.num_passes=1", "optimizer={type: sgd, lr: 0.01}"]
    run_training(*settings, save_dir="uninterrupted")
    run_training(*settings, "train.micro_batch_size=3")
    assert_close_run("run", "uninterrupted")


@pytest.mark.usefixtures("cuda_device")
@pytest.mark.parametrize("task", ["dpo", mark_slow("{type: dpo, loss: orpo}"), mark_slow("kto"), "reward_model"])
def test_gpu_step_is_packed_and_does_not_synchronize(task):
    write_preference_config(task, lora=LORA)
    runner = build_test_runner(
        f"task={task}", "train={device: cuda, precision: bf16, cuda_graph: false}", "data.val=null"
    )
    with runner.apply_execution_plan() as run_step:
        batches = [batch for batch, _, _ in runner.train_dataloader.read_epoch()]
        run_step(batches[0], 4)  # The optimizer creates its state.
        torch.cuda.set_sync_debug_mode("error")
        try:
            run_step(batches[1], 4)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert "flat_tokens" in runner.plan.speedups, runner.plan.disabled_reasons


@pytest.mark.usefixtures("cuda_device")
@pytest.mark.slow
@pytest.mark.parametrize("task", ["dpo", "kto", "reward_model"])
def test_graph_replays_match_eager(task):
    write_preference_config(task, lora=LORA)
    cache = assert_replays_match_eager("train={device: cuda, precision: bf16, num_passes: 3}", "data.val=null")
    assert cache.replay_count >= 2, cache.disabled_reason


@pytest.mark.parametrize(
    ("task", "rows", "settings", "message"),
    [
        ("dpo", build_labelled_rows(), [], "Set task.type: kto"),
        ("kto", None, ["data.batch_size=1"], "must be at least 2"),
        ("language_model", None, [], "must be dpo, kto or reward_model"),
        ("dpo", None, ["data.val={type: chat, path: preferences.jsonl, response: chosen}"], "of type `preference`"),
        ("dpo", None, ["task.gamma=1"], "only to loss=simpo"),
    ],
)
def test_unsupported_combination_is_rejected_before_training(task, rows, settings, message):
    write_preference_config(task, rows)
    with pytest.raises(InputError, match=message):
        build_test_runner(*settings)


def test_dpo_checkpoint_evaluates_predicts_and_exports(cli):
    write_preference_config(lora=LORA)
    cli("train", "hooks.checkpoint.monitor=val/reward_margin")
    expected_margin = read_metrics(split="val")[-1]["reward_margin"]
    assert cli("eval", "--json").json["reward_margin"] == pytest.approx(expected_margin, abs=1e-5)
    columns = predict_columns(cli, "preferences.jsonl", "--max-new-tokens=2")
    assert columns["prompt"] == [row["prompt"] for row in build_pairs()]
    cli("export", "--format=huggingface", "--output=exported")
    cli("export", "--format=bundle", "--output=model.bundle")
    results = [
        cli("eval", "--json", f"--init-model-path={path}", "--input=preferences.jsonl").json["reward_margin"]
        for path in ("model.bundle", "run")
    ]
    assert results[0] == results[1] != 0


@pytest.mark.parametrize("task", [mark_slow("dpo"), "kto"])
def test_validation_generates_for_desirable_rows(task):
    write_preference_config({"type": task, "generation_metrics": ["exact_match"], "max_new_tokens": 2})
    runner = run_training("train.max_steps=1", "hooks.sample_answers={max_new_tokens: 2}")
    assert runner.metrics["val/exact_match"] == 0
    assert "Data:  it is" in next(Path("run/media").rglob("*.txt")).read_text()


@pytest.mark.parametrize("template", [mark_slow("chatml"), "inst"])  # "inst" ends with the padding token.
def test_rewards_agree_in_evaluation_prediction_scorer_and_export(cli, template):
    write_model(template=template)
    write_preference_config("reward_model", lora=LORA)
    cli("train", "train.num_passes=1")
    columns = predict_columns(cli, "preferences.jsonl")
    expected_rewards = pytest.approx(columns["chosen_reward"], abs=1e-4)
    assert sum(columns["prediction"]) / 12 == pytest.approx(read_metrics(split="val")[-1]["reward_margin"], abs=1e-4)
    chats = [build_messages(row["prompt"], row["chosen"]) for row in build_pairs()]
    assert Model.load("run").predict_raw(chats) == expected_rewards
    assert predict_columns(cli, write_jsonl({"messages": chat} for chat in chats))["prediction"] == expected_rewards
    cli("export", "--format=huggingface", "--output=exported")
    for path in ("run", "exported"):
        assert (
            RewardScorer(Path(path), torch.device("cpu")).score_conversations(list(map(Conversation, chats)))
            == expected_rewards
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("exported")
    logits = model(**tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")).logits
    assert logits[:, 0].tolist() == expected_rewards


@pytest.mark.slow
def test_served_reward_model_scores_conversations():
    from serving_helpers import run_server

    write_preference_config("reward_model")
    run_training("train.max_steps=1")
    chat = build_messages("what colour is sky?", "it is blue.")
    with run_server() as server:
        predictions = server.client.post("/predict", json={"inputs": [chat]}).json()["predictions"]
        assert server.client.post("/predict", json={"inputs": [chat[:1]]}).is_client_error
    assert [row["prediction"] for row in predictions] == pytest.approx(Model.load("run").predict_raw([chat]))


@pytest.mark.parametrize("path", ["tiny", "missing"])
def test_scorer_rejects_non_reward_models(path):
    with pytest.raises(InputError, match="reward model"):
        RewardScorer(Path(path), torch.device("cpu"))
