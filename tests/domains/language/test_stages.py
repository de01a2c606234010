"""Runs that start from the previous stage's model: continued pretraining, then SFT, then DPO."""

import re
from pathlib import Path

import pytest
import torch
from helpers import build_test_runner, load_test_config, run_training
from tiny_language import (
    COLOURS,
    build_colour_chats,
    write_chat_config,
    write_jsonl,
    write_model,
    write_tokenizer,
)

from trainer_cli import Model
from trainer_cli.errors import InputError

TOKENS = torch.tensor([[0, 7, 40, 90, 200, 31]])
LORA = "train.lora={rank: 2}"
FULL_FINE_TUNING = "train.lora=null"
ONE_TOKEN = "model.special_tokens=['<call>']"
REWARD_MODEL = ("task=reward_model", "data={train: {type: preference, path: pairs.jsonl}, val: null}")
TWO_TOKENS = "model.special_tokens=['<call>', '<done>']"


@pytest.fixture(autouse=True)
def chat_config():
    write_model(tie_word_embeddings=True)
    write_chat_config()


def compute_logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def write_pairs():
    rows = ({"prompt": f"{noun}?", "chosen": colour, "rejected": "no"} for noun, colour in COLOURS.items())
    return write_jsonl(rows, "pairs.jsonl")


@pytest.mark.parametrize(
    ("first_settings", "second_settings"),
    [
        ([LORA], [LORA, ONE_TOKEN]),
        ([LORA, ONE_TOKEN], [LORA, TWO_TOKENS]),
        ([LORA, ONE_TOKEN, "model.quantization=int8"], [FULL_FINE_TUNING, TWO_TOKENS]),
        ([FULL_FINE_TUNING], [LORA, ONE_TOKEN]),
        ([FULL_FINE_TUNING, ONE_TOKEN], [FULL_FINE_TUNING, TWO_TOKENS]),
    ],
)
def test_stage_starts_with_the_logits_of_the_previous_one(first_settings, second_settings):
    expected = compute_logits(run_training(*first_settings, "train.max_steps=1", save_dir="first").model)
    runner = build_test_runner(*second_settings, "train.max_steps=1", init_model_path="first")
    torch.testing.assert_close(compute_logits(runner.model)[..., : expected.shape[-1]], expected, atol=1e-4, rtol=1e-4)
    runner.train()
    assert torch.equal(compute_logits(Model.load("run").module), compute_logits(runner.model))


@pytest.mark.slow
def test_stage_from_a_quantized_bundle_reloads_its_base(cli):
    settings = (LORA, ONE_TOKEN, "model.quantization=nf4", "train.max_steps=1")
    run_training(*settings, save_dir="first")
    cli("export", "--init-model-path=first", "--output=first.bundle")
    runner = run_training(*settings, init_model_path="first.bundle")
    torch.testing.assert_close(compute_logits(Model.load("run").module), compute_logits(runner.model))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([LORA], r"model.special_tokens: \[<call>\]"),
        ([LORA, ONE_TOKEN, "train.lora.alpha=4"], "train.lora.alpha: 16"),
    ],
)
def test_settings_that_would_change_the_previous_model_are_rejected(settings, expected):
    run_training(LORA, ONE_TOKEN, "train.max_steps=1", save_dir="first")
    with pytest.raises(InputError, match=expected):
        build_test_runner(*settings, init_model_path="first")


def compute_hidden_states(model):
    with torch.no_grad():
        return model.eval().base_model(TOKENS).last_hidden_state


@pytest.mark.parametrize(
    ("stages", "settings"),
    [
        ([[LORA, ONE_TOKEN]], [LORA, ONE_TOKEN]),
        ([[FULL_FINE_TUNING]], [LORA]),
        pytest.param([[LORA]], [FULL_FINE_TUNING], marks=pytest.mark.slow),
        pytest.param([[FULL_FINE_TUNING, ONE_TOKEN]], [FULL_FINE_TUNING, ONE_TOKEN], marks=pytest.mark.slow),
        pytest.param(
            [[FULL_FINE_TUNING], [LORA, "model.quantization=int8"]],
            [LORA, "model.quantization=int8"],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_reward_model_starts_with_the_hidden_states_of_a_language_model(stages, settings):
    write_pairs()
    path = None
    for index, stage_settings in enumerate(stages):
        previous_runner = run_training(
            *stage_settings, "train.max_steps=1", init_model_path=path, save_dir=f"stage{index}"
        )
        path = f"stage{index}"
    runner = build_test_runner(*settings, *REWARD_MODEL, "train.max_steps=1", init_model_path=path)
    torch.testing.assert_close(
        compute_hidden_states(runner.model), compute_hidden_states(previous_runner.model), atol=1e-4, rtol=1e-4
    )
    initial_head = runner.model.score.weight.clone()
    runner.train()
    assert not torch.equal(runner.model.score.weight, initial_head)
    assert torch.equal(compute_logits(Model.load("run").module), compute_logits(runner.model))


def test_reward_model_rejects_adapters_whose_base_has_changed():
    write_pairs()
    run_training(LORA, "train.max_steps=1", save_dir="first")
    write_model(seed=1, tie_word_embeddings=True)
    with pytest.raises(InputError, match="base has changed"):
        build_test_runner(LORA, *REWARD_MODEL, init_model_path="first")


def test_language_model_cannot_continue_the_adapters_of_a_reward_model():
    write_pairs()
    run_training(LORA, *REWARD_MODEL, "train.max_steps=1", save_dir="first")
    with pytest.raises(InputError, match="needs a head other than"):
        build_test_runner(LORA, init_model_path="first")


def test_peft_adapter_is_rejected_as_a_model(cli):
    run_training(LORA, "train.max_steps=1")
    cli("export", "--init-model-path=run", "--format=adapter", "--output=adapter")
    assert "is a peft adapter" in cli("init", "chats.jsonl", "--model=adapter", "--output=new.yaml", code=2).err
    with pytest.raises(InputError, match="is a peft adapter"):
        build_test_runner(LORA, "model.name=adapter", save_dir="second")


@pytest.mark.parametrize(
    ("rms", "setting", "expected"),
    [
        (0.125, "type=adamw", 0.016),
        (0.125, "type=rmsprop", 0.016),
        (0.125, "type=sgd", 0.001),
        (0.005, "type=adamw", 0.001),
        (0.125, "groups=[{match: '*lora_tokens*'}]", 0.001),
    ],
)
def test_learning_rate_of_special_tokens_scales_with_the_embeddings(rms, setting, expected):
    write_model(tie_word_embeddings=True, initializer_range=rms)
    runner = build_test_runner(LORA, ONE_TOKEN, f"optimizer.{setting}", "optimizer.lr=0.001")
    learning_rates = {
        parameter: group["lr"] for group in runner.optimizer.param_groups for parameter in group["params"]
    }
    assert learning_rates.pop(runner.model.get_input_embeddings().lora_tokens["default"]) == expected
    assert set(learning_rates.values()) == {0.001}


@pytest.mark.parametrize("task", ["language_model", "dpo"])
def test_init_counts_tokens_with_the_template_and_special_tokens_of_the_previous_stage(cli, task):
    Path("tools.jinja").write_text(
        "{{ tools or '' }}{% for m in messages %}{{ m.content }}{{ '<call>' if m.role == 'assistant' else '' }}"
        "{% endfor %}"
    )
    run_training(LORA, ONE_TOKEN, "train.max_steps=1", "data.train.template=tools.jinja", "data.val=null")
    responses = {"chosen": "a", "rejected": "b"} if task == "dpo" else {"completion": "a"}
    write_jsonl([{"prompt": "?", "tools": [{"name": "look"}], **responses}], "tools.jsonl")
    prompt = "[{'type': 'function', 'function': {'name': 'look'}}]?"
    prompt_length = len(write_tokenizer().encode(prompt, add_special_tokens=False))
    output = cli("init", "tools.jsonl", "--model=run", "--output=next.yaml").out
    assert f"with {len(responses) * (prompt_length + 2)} tokens" in output


def test_init_copies_the_tokenizer_of_the_previous_stage(cli):
    write_model(template="headers", directory="instruct")
    run_training("train.max_steps=1", "data.train.tokenizer=instruct", "data.val=null")
    cli("init", write_pairs(), "--model=run", "--output=dpo.yaml")
    assert load_test_config(file="dpo.yaml").data.train.options["tokenizer"] == "instruct"
    cli("init", "pairs.jsonl", "--model=run", "--output=other.yaml", "tokenizer=tiny")
    assert load_test_config(file="other.yaml").data.train.options["tokenizer"] == "tiny"


def test_adapter_export_names_a_base_that_can_be_exported(cli, caplog):
    run_training("train.max_steps=1", save_dir="first")
    run_training(LORA, "train.max_steps=1", init_model_path="first")
    cli("export", "--init-model-path=run", "--format=adapter", "--output=adapter")
    base_path = re.search(r"initial weights, (\S+)\. Export", caplog.text)[1]
    assert torch.equal(compute_logits(Model.load(base_path).module), compute_logits(Model.load("first").module))


def test_init_chains_pretraining_supervised_tuning_and_dpo(cli):
    write_jsonl(
        ({"text": messages[-1]["content"], "source": "web"} for messages in build_colour_chats()), "corpus.jsonl"
    )
    cli("init", "corpus.jsonl", "--model=tiny", "--output=text.yaml")
    cli("train", "--config=text.yaml", "train.max_steps=2", "train.lora.rank=3")
    cli("init", "chats.jsonl", "--model=runs/text", "--output=sft.yaml", "template=plain")
    cli("train", "--config=sft.yaml", "train.max_steps=2", ONE_TOKEN, "hooks.sample_answers=null")
    cli("init", write_pairs(), "--model=runs/sft", "--output=dpo.yaml")
    config = load_test_config(file="dpo.yaml")
    assert (config.train.lora.rank, config.data.train.options["template"]) == (3, "plain")
    runner = build_test_runner(file="dpo.yaml")
    assert torch.equal(compute_logits(runner.model), compute_logits(Model.load("runs/sft").module))
