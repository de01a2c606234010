"""The losses and gradients of the preference tasks equal those of TRL's trainers."""

import copy

import pytest
import torch
from helpers import build_test_runner
from preference_data import build_labelled_rows, build_pairs, write_preference_config
from tiny_language import build_messages, write_model

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.filterwarnings("ignore")
ROW_COUNT = 4


def convert_to_messages(row):
    """Return `row` in TRL's conversational layout."""
    return {
        key: value if key == "label" else [{"role": "user" if key == "prompt" else "assistant", "content": value}]
        for key, value in row.items()
    }


def build_diverged_runner(task, rows, *settings):
    """Return `(runner, model_copy, reference_copy, tokenizer)`, where the model differs from its reference."""
    tokenizer = write_model(template="headers")  # TRL also trains on any text after the end token.
    write_preference_config(task, rows)
    runner = build_test_runner("optimizer={type: sgd, lr: 0}", *settings)
    reference = copy.deepcopy(runner.model)
    if runner.task.uses_reference:
        runner.task.reference.capture_weights()
    # One step increases the likelihood of all completions, so that KTO's KL estimate is not clamped to 0.
    runner.task.forward(runner.model, runner.val_dataloader.get_first_batch()).sum().backward()
    torch.optim.SGD(runner.model.parameters(), lr=0.0005, maximize=True).step()
    runner.model.zero_grad()
    return runner, copy.deepcopy(runner.model), reference, tokenizer


def build_trl_arguments(config_class, **options):
    return config_class(
        "trl",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=ROW_COUNT,
        report_to=[],
        **options,
    )


def assert_step_matches_trl(runner, trainer):
    """Compare one step on all rows, in the file's order. Return the values that the step reports."""
    trainer.model.train()
    expected_loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    expected_loss.backward()
    with runner.apply_execution_plan() as run_step:
        step_metrics = run_step(runner.val_dataloader.get_first_batch(), ROW_COUNT)
    assert step_metrics["loss"].item() == pytest.approx(expected_loss.item(), rel=1e-4)
    gradient, expected_gradient = (
        torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
        for model in (runner.model, trainer.model)
    )
    assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()
    return step_metrics


def build_dataset(rows):
    return datasets.Dataset.from_list(list(map(convert_to_messages, rows)))


@pytest.mark.parametrize("loss", ["sigmoid", "ipo"])
def test_dpo_matches_trl(loss):
    rows = build_pairs()[:ROW_COUNT]
    runner, model, reference, tokenizer = build_diverged_runner({"type": "dpo", "loss": loss, "beta": 0.3}, rows)
    arguments = build_trl_arguments(trl.DPOConfig, loss_type=[loss], beta=0.3)
    trainer = trl.DPOTrainer(model, reference, arguments, train_dataset=build_dataset(rows), processing_class=tokenizer)
    step_metrics = assert_step_matches_trl(runner, trainer)
    expected_metrics = trainer._metrics["train"]
    assert step_metrics["reward_accuracy"].item() == expected_metrics["rewards/accuracies"][0]
    assert step_metrics["reward_margin"].item() == pytest.approx(expected_metrics["rewards/margins"][0], abs=1e-4)


def test_dpo_on_untemplated_texts_matches_trl():
    rows = [{name: f"{row['prompt']} {row[name]}" for name in ("chosen", "rejected")} for row in build_pairs()[:4]]
    runner, model, reference, tokenizer = build_diverged_runner("dpo", rows)
    dataset = datasets.Dataset.from_list(rows)
    arguments = build_trl_arguments(trl.DPOConfig)
    assert_step_matches_trl(
        runner, trl.DPOTrainer(model, reference, arguments, train_dataset=dataset, processing_class=tokenizer)
    )


def test_simpo_matches_trl():
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    rows = build_pairs()[:ROW_COUNT]
    runner, model, _, tokenizer = build_diverged_runner({"type": "dpo", "loss": "simpo", "gamma": 0.7}, rows)
    tokenizer.eos_token = "<|eot|>"  # This trainer appends the EOS token unless the completion ends with it.
    arguments = build_trl_arguments(CPOConfig, loss_type="simpo", beta=2.0, simpo_gamma=0.7, cpo_alpha=0.0)
    trainer = CPOTrainer(model, arguments, train_dataset=build_dataset(rows), processing_class=tokenizer)
    assert_step_matches_trl(runner, trainer)


@pytest.mark.parametrize("micro_batch_size", ["null", 3])
def test_orpo_matches_trl(micro_batch_size):
    from trl.experimental.orpo import ORPOConfig, ORPOTrainer

    rows = build_pairs()[:ROW_COUNT]
    task = {"type": "dpo", "loss": "orpo", "beta": 0.5}
    runner, model, _, tokenizer = build_diverged_runner(task, rows, f"train.micro_batch_size={micro_batch_size}")
    tokenizer.eos_token = "<|eot|>"
    arguments = build_trl_arguments(ORPOConfig, beta=0.5)
    trainer = ORPOTrainer(model, arguments, train_dataset=build_dataset(rows), processing_class=tokenizer)
    assert_step_matches_trl(runner, trainer)


@pytest.mark.parametrize("micro_batch_size", ["null", 1])
def test_kto_matches_trl(micro_batch_size):
    rows = build_labelled_rows()[:ROW_COUNT]
    options = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.7}
    setting = f"train.micro_batch_size={micro_batch_size}"
    runner, model, reference, tokenizer = build_diverged_runner({"type": "kto", **options}, rows, setting)
    arguments = build_trl_arguments(trl.KTOConfig, **options)
    dataset = build_dataset(rows)
    trainer = trl.KTOTrainer(
        model, reference, arguments, train_dataset=dataset, eval_dataset=dataset, processing_class=tokenizer
    )
    trainer.train_dataset = trainer.eval_dataset  # It is not shuffled, so the KL term pairs the same rows.
    step_metrics = assert_step_matches_trl(runner, trainer)
    assert step_metrics["kl"].item() == pytest.approx(trainer._metrics["train"]["kl"][0], abs=1e-4)
    assert step_metrics["kl"].item() > 0.01


def test_reward_model_matches_trl():
    rows = build_pairs()[:ROW_COUNT]
    runner, model, _, tokenizer = build_diverged_runner({"type": "reward_model", "center_weight": 0.1}, rows)
    conversations = [
        {name: build_messages(row["prompt"], row[name]) for name in ("chosen", "rejected")} for row in rows
    ]
    arguments = build_trl_arguments(trl.RewardConfig, center_rewards_coefficient=0.1)
    dataset = datasets.Dataset.from_list(conversations)
    assert_step_matches_trl(
        runner, trl.RewardTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
    )
    assert "flat_tokens" in runner.plan.speedups
