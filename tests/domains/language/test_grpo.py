"""GRPO: its objective, its rewards, its logs, and resuming it."""

import re
from pathlib import Path

import numpy as np
import pytest
import reward_code
import torch
import transformers
from helpers import assert_resumes_exactly, build_test_runner, load_run_weights, read_metrics, run_training
from reward_code import write_grpo_config
from simulated_cuda import cuda_device  # noqa: F401
from tiny_language import build_messages, build_model, write_jsonl, write_tokenizer

from trainer_cli import Model
from trainer_cli.domains.language.speedups import packed_weights

LORA = "train.lora={rank: 2}"
NO_VALIDATION = "data.val=null"
SGD = "optimizer={type: sgd, lr: 0.1, momentum: 0}"
TWO_REWARDS = "task={rewards: [reward_code.score_even_rows, reward_code.count_vowels], reward_weights: [0.5, 2]}"


def run_first_step(*overrides):
    """Run a step with lr=0 on weights that differ from the reference. Return `(runner, outputs)`."""
    runner = build_test_runner(NO_VALIDATION, "optimizer={type: sgd, lr: 0}", *overrides)
    batch = runner.train_dataloader.get_first_batch()
    with runner.apply_execution_plan() as run_step:
        run_step(batch, 3)
        generator = torch.Generator().manual_seed(0)
        for parameter in runner.step.parameters:
            parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
        outputs = run_step(batch, 3)
    return runner, outputs


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("llama", ["task.rewards=[reward_code.score_even_rows]"]),
        ("llama", [TWO_REWARDS, "task={beta: 0.3, temperature: 0.7}", "train.micro_batch_size=2"]),
        ("bloom", ["task={beta: 0.3, scale_rewards: false}", "train.micro_batch_size=1"]),
    ],
    ids=["tied_groups", "weights_and_kl", "without_packing"],
)
def test_loss_and_gradients_equal_trl(family, overrides):
    """TRL computes the rewards, the advantages and the loss, from our completions."""
    import datasets
    import trl

    write_grpo_config(family)
    runner, outputs = run_first_step(*overrides)
    task = runner.task
    groups = task.latest_groups
    completions = [tokens for group in groups for tokens in group.completions]
    texts = [text for group in groups for text in group.texts]
    assert len(set(map(len, completions))) > 1
    rows = [
        {"prompt": group.record.conversation.messages, "number": group.record.columns["number"]} for group in groups
    ]
    reward_functions = [
        lambda number, reward=reward, **kwargs: reward.function(None, texts, number=number)
        for reward in task.rewards.values()
    ]
    options = trl.GRPOConfig(
        "trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=len(completions),
        num_generations=task.group_size,
        beta=task.beta,
        temperature=task.temperature,
        reward_weights=task.reward_weights,
        scale_rewards="group" if task.scale_rewards else "none",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained("tiny")
    trainer = trl.GRPOTrainer(model, reward_functions, options, datasets.Dataset.from_list(rows))
    model.load_state_dict(runner.model.state_dict())
    trainer._generate_single_turn = lambda *_: (completions, None, None)
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    inputs = trainer._generate_and_score_completions([row for row in rows for _ in range(task.group_size)])
    expected_loss = trainer.compute_loss(model, inputs)
    expected_loss.backward()
    assert outputs["loss"].item() == pytest.approx(expected_loss.item(), abs=1e-5)
    assert outputs["reward"].item() == pytest.approx(trainer._metrics["train"]["reward"][0], rel=1e-5)
    for parameter, expected in zip(runner.model.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, expected.grad, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_training_increases_reward_and_selects_best_checkpoint_by_reward(cli):
    write_grpo_config()
    cli("train", "--num-passes=5")
    rewards = [row["reward"] for row in read_metrics(split="val")]
    assert rewards[-1] > 1.5 * rewards[0]
    assert cli("eval", "--json").json["reward"] == pytest.approx(max(rewards))
    assert Model.load("run", trust_code=True).generate("sky?", 3)


@pytest.mark.parametrize(
    "overrides",
    [[LORA, "task.beta=0.1", "train.micro_batch_size=2"], ["task.rewards=[reward_code.NoisyCounter]", NO_VALIDATION]],
    ids=["lora_with_kl", "stateful_reward"],
)
def test_resume_is_bit_for_bit(overrides, monkeypatch):
    monkeypatch.setattr(packed_weights, "_MIN_MODEL_BYTES", 0)
    write_grpo_config(generation_metrics=["exact_match"], max_new_tokens=3)
    runner = assert_resumes_exactly(*overrides, "hooks.logger.every_steps=2", stops=(1, 3))
    assert "packed_weights" in runner.plan.speedups


def test_packed_weights_are_refreshed_after_optimizer_steps(monkeypatch):
    monkeypatch.setattr(packed_weights, "_MIN_MODEL_BYTES", 0)
    write_grpo_config()
    run_training(LORA, SGD, NO_VALIDATION, num_passes=1)
    run_training(LORA, SGD, NO_VALIDATION, "train.speedups=false", num_passes=1, save_dir="eager")
    torch.testing.assert_close(load_run_weights(), load_run_weights("eager"), rtol=1e-3, atol=1e-5)


@pytest.mark.usefixtures("cuda_device")
def test_device_step_equals_cpu_step():
    write_grpo_config(beta=0.1, max_new_tokens=3)
    for device in ("cpu", "cuda"):
        run_training(LORA, SGD, NO_VALIDATION, "train.num_steps=2", f"train.device={device}", save_dir=device)
    torch.testing.assert_close(load_run_weights("cuda"), load_run_weights("cpu"), rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("cuda_device")
def test_device_step_resumes_exactly():
    write_grpo_config(beta=0.1)
    runner = assert_resumes_exactly("train.device=cuda", LORA, "train.num_passes=1", stops=(2,))
    assert "flat_tokens" in runner.plan.speedups


def test_logged_values_are_means_over_completions():
    write_grpo_config(rewards=["reward_code.record_arguments", {"type": "reward_code.measure_length", "scale": 2}])
    reward_code.calls.clear()
    run_training(NO_VALIDATION, "task.reward_weights=[1, -0.5]", "train.micro_batch_size=2", num_passes=1)
    completions = [completion for call in reward_code.calls for completion in call["completions"]]
    vowel_reward = np.mean(reward_code.count_vowels(None, completions))
    length_reward = 2 * np.mean(list(map(len, completions)))
    (row,) = read_metrics(split="train")
    assert len(completions) == 7 * 4
    assert row["reward_record_arguments"] == pytest.approx(vowel_reward)
    assert row["reward_measure_length"] == pytest.approx(length_reward)
    assert row["reward"] == pytest.approx(vowel_reward - 0.5 * length_reward)
    assert 1 < row["completion_length"] < 6
    assert 0 < row["truncated_fraction"] < 1
    assert "Reward " in next(Path("run/media").glob("*/*.txt")).read_text()


def write_reward_model(**config_overrides):
    write_tokenizer("headers", directory="judge")
    config = build_model(seed=1, num_labels=1, **config_overrides).config
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained("judge")
    return model


def test_reward_model_scores_conversation_with_its_chat_template():
    write_grpo_config(rewards=["judge"])
    reward_model = write_reward_model()
    tokenizer = transformers.AutoTokenizer.from_pretrained("judge")
    runner = assert_resumes_exactly(NO_VALIDATION, "train.num_passes=1", stops=(1,))
    (group,) = runner.task.latest_groups
    for text, (score,) in zip(group.texts, group.scores, strict=True):
        inputs = tokenizer.apply_chat_template(build_messages(group.record.prompt, text), return_tensors="pt")
        assert score == pytest.approx(reward_model(**inputs).logits.item(), abs=1e-4)


def test_reward_model_names_a_sample_that_exceeds_its_context(cli):
    write_grpo_config(rewards=["judge"])
    write_reward_model(max_position_embeddings=8)
    assert re.search(r"can read only 8\.\n  sample: .*prompts\.jsonl, row \d", cli("train", code=1).err)


def test_each_step_samples_new_completions_for_each_row():
    write_grpo_config(rewards=["reward_code.record_arguments"])
    write_jsonl([{"prompt": "sky?"}] * 2, "prompts.jsonl")
    reward_code.calls.clear()
    run_training(NO_VALIDATION, "optimizer.lr=0")
    groups = {tuple(call["completions"][start : start + 4]) for call in reward_code.calls for start in (0, 4)}
    assert len(groups) == 4


def test_group_computes_its_prompt_once():
    write_grpo_config(group_size=8, max_new_tokens=1, rewards=["reward_code.NoisyCounter"])
    write_jsonl([{"prompt": "what colour is sky? " * 10}], "prompts.jsonl")
    runner = build_test_runner(NO_VALIDATION)
    batch = runner.train_dataloader.get_first_batch()
    with runner.apply_execution_plan() as run_step, torch.profiler.profile(record_shapes=True) as profile:
        run_step(batch, 1)
    token_counts = [np.prod(event.input_shapes[1]) for event in profile.events() if event.name == "aten::embedding"]
    assert sum(token_counts) < 2.5 * batch["input"].numel()


@pytest.mark.parametrize(
    ("function", "message"),
    [("raise_on_row_three", "raised ZeroDivisionError"), ("return_nan_on_row_three", "returned nan")],
)
def test_faulty_reward_stops_the_run_and_names_the_sample(cli, function, message):
    write_grpo_config(rewards=[f"reward_code.{function}"])
    error = cli("train", code=1).err
    assert f"The reward reward_code.{function} {message}" in error
    assert "prompts.jsonl, row 3\n  prompt: 'snow coal rose 2?'\n  completion: " in error


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("task.rewards=[]", "must list at least one"),
        ("task.rewards=[final_numbr]", "Did you mean 'final_number'"),
        ("task.rewards=[final_number]", "prompts.jsonl, row 1: the reference 'blue' has no final number"),
        ("task.rewards=[{type: exact_match, column: answr}]", "Did you mean 'answer'"),
        ("task.rewards=[{type: reward_code.measure_length, scal: 2}]", "Did you mean 'scale'"),
        ("task.reward_weights=[1, 2]", "must have a number for each of the rewards"),
        ("task.group_size=1", "task.group_size"),
        ("hooks.early_stopping={}", "Set `monitor: val/reward`"),
        ("data.val={type: chat, path: prompts.jsonl, prompt: prompt, response: answer}", "needs `type: prompts`"),
    ],
)
def test_invalid_config_is_rejected_before_training(cli, override, message):
    write_grpo_config()
    assert message in cli("train", override, code=2).err


@pytest.mark.parametrize(
    ("command", "code", "message"),
    [
        (["time", "--steps=1"], 0, "prepare"),
        (["train", "--overfit=1", "--num-passes=1"], 0, "the training reward went from"),
        (["find-lr"], 2, "do not measure quality"),
        (["check", "--grad"], 2, "--grad does not apply"),
    ],
)
def test_diagnostic_command_works_or_states_the_reason(cli, command, code, message):
    write_grpo_config(max_new_tokens=1)
    result = cli(*command, code=code)
    assert message in result.out + result.err
