"""Generating text through `Model` and `trainer predict`."""

import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
import transformers
from helpers import predict_columns, run_training, write_rows
from tiny_language import COLOURS, build_messages, write_chat_config, write_jsonl, write_model

from trainer_cli import Model
from trainer_cli.cli import main
from trainer_cli.domains.language.speedups import packed_weights

PROMPTS = ["sky?", "what colour is grass?", "what colour is snow on a long day?", "é"]
RESPONSES = [f"it is {colour}." for colour in COLOURS.values()]


@pytest.fixture
def untrained_model():
    write_model()
    write_chat_config()
    return Model.from_config("trainer.yaml")


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "mistral", "bloom", "mamba", "lfm2", "t5", "bart"])
def test_batched_generation_equals_transformers_on_single_prompts(family):
    tokenizer = write_model(family, **({"sliding_window": 5} if family == "mistral" else {}))
    write_chat_config()
    is_seq2seq = family in ("t5", "bart")
    auto_class = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    reference = auto_class.from_pretrained("tiny")
    end_tokens = [1, 4, *range(40, 330, 9)]  # Many end tokens make the response lengths differ.
    expected = []
    for prompt in PROMPTS:
        if is_seq2seq:
            prompt_tokens = tokenizer.encode(prompt)
        else:
            prompt_tokens = tokenizer.apply_chat_template(build_messages(prompt), add_generation_prompt=True).input_ids
        sequences = reference.generate(
            torch.tensor([prompt_tokens]),
            attention_mask=torch.ones(1, len(prompt_tokens)).long(),
            max_new_tokens=12,
            eos_token_id=end_tokens,
            forced_eos_token_id=None,
        )
        new_tokens = sequences[0, 1 if is_seq2seq else len(prompt_tokens) :].tolist()
        content_tokens = [token for token in new_tokens if token not in end_tokens]
        expected.append(tokenizer.decode(content_tokens).removeprefix("<s>" if is_seq2seq else ""))
    model = Model.from_config("trainer.yaml")
    model.module.generation_config.eos_token_id = end_tokens
    assert model.predict_raw(PROMPTS, max_new_tokens=12) == expected


@pytest.mark.parametrize(("family", "packed_layer_count"), [("llama", 15), ("qwen2", 15), ("gpt2", 1)])
def test_packed_weights_preserve_responses(family, packed_layer_count, monkeypatch):
    pack_spy = Mock(wraps=packed_weights._pack_weight)
    linear_spy = Mock(wraps=packed_weights.compute_linear)
    monkeypatch.setattr(packed_weights, "_MIN_MODEL_BYTES", 0)
    monkeypatch.setattr(packed_weights, "_pack_weight", pack_spy)
    monkeypatch.setattr(packed_weights, "compute_linear", linear_spy)
    write_model(family)
    write_chat_config(lora={"rank": 2})
    model = Model.from_config("trainer.yaml")
    for name, parameter in model.module.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    expected = [model.generate(prompt, 8) for prompt in PROMPTS]
    assert not linear_spy.called
    assert model.predict_raw(PROMPTS, max_new_tokens=8) == expected
    assert linear_spy.called
    assert pack_spy.call_count == packed_layer_count


def test_sampled_response_depends_on_seed_but_not_on_batch(untrained_model):
    batched_responses = untrained_model.predict_raw(PROMPTS, max_new_tokens=6, temperature=1.0, seed=3)
    assert untrained_model.generate(PROMPTS[1], 6, 1.0, 3) == batched_responses[1]
    assert untrained_model.generate(PROMPTS[1], 6, 1.0, 4) != batched_responses[1]


def test_repeated_prompts_get_independent_samples_seeded_by_train_seed(untrained_model):
    samples = untrained_model.predict_raw(["sky?"] * 4, max_new_tokens=6, temperature=1.0, seed=3)
    assert len(set(samples)) == 4
    for train_seed, is_equal in ((3, True), (4, False)):
        model = Model.from_config("trainer.yaml", overrides=[f"train.seed={train_seed}"])
        assert (model.predict_raw(["sky?"] * 4, max_new_tokens=6, temperature=1.0) == samples) is is_equal


@pytest.mark.parametrize("truncation", [{"top_k": 1}, {"top_p": 1e-6}])
def test_sampling_from_one_candidate_equals_greedy_decoding(untrained_model, truncation):
    assert untrained_model.generate("sky?", 6, 2.0, **truncation) == untrained_model.generate("sky?", 6)


def test_each_generated_token_is_embedded_once(untrained_model):
    input_lengths = []
    embedding = untrained_model.module.model.embed_tokens
    embedding.register_forward_hook(lambda _, inputs, __: input_lengths.append(inputs[0].shape[1]))
    untrained_model.generate(PROMPTS[1], 6)
    assert input_lengths[1:] == [1] * 6


@pytest.fixture(params=["llama", pytest.param("t5", marks=pytest.mark.slow), "gpt"])
def trained_chat_run(request, shared_directory):
    """A run that has memorized the colours. Its log is in train.log."""
    cli = request.getfixturevalue("cli")

    def train_chat_model():
        write_model("llama" if request.param == "gpt" else request.param, template="none")
        chats = [build_messages(f"what colour is {noun}?", f"it is {colour}.") for noun, colour in COLOURS.items()]
        write_chat_config(chats, tokenizer="tiny")
        overrides = ["data.repeat=60", "data.batch_size=6", "hooks.sample_answers={}"]
        if request.param == "gpt":
            overrides += ["model={type: gpt, layers: 1, width: 32, rotary: true}", "data.train.max_length=40"]
            overrides += ["--num-passes=1", "data.repeat=600", "optimizer.lr=0.003"]
        Path("train.log").write_text(cli("train", *overrides).err)

    shared_directory(f"trained_chat_{request.param}", train_chat_model)


def test_trained_model_responds_to_prompt_and_stops(cli, trained_chat_run):
    assert cli("predict", "--prompt=what colour is coal?").out == "it is black.\n"
    assert Model.load("run").generate(build_messages("what colour is snow?")) == "it is white."


def test_predict_reads_prompts_from_each_file_type(cli, trained_chat_run):
    assert predict_columns(cli, "chats.jsonl")["prediction"] == RESPONSES
    write_rows("new.csv", [("prompt", "key"), ("what colour is rose?", "k")])
    expected_columns = {"id": [0], "prompt": ["what colour is rose?"], "prediction": ["it is red."], "key": ["k"]}
    assert predict_columns(cli, "new.csv", "--keep=key") == expected_columns
    Path("new.txt").write_text("what colour is sky?\nwhat colour is grass?\n")
    assert predict_columns(cli, "new.txt")["prediction"] == RESPONSES[:2]


def test_sample_answers_appear_in_log_and_report(cli, trained_chat_run):
    assert "what colour is sky?\n    -> it is blue." in Path("train.log").read_text()
    cli("report", "run")
    assert "Model: it is blue.\nData:  it is blue." in Path("report.html").read_text()


def test_streaming_emits_complete_characters(monkeypatch):
    write_model()
    write_chat_config([build_messages("sky?", "é😀 ok")])
    run_training("data.repeat=60", "data.batch_size=1", num_passes=1)
    fragments = []
    monkeypatch.setattr(sys, "argv", ["trainer", "predict", "--prompt=sky?"])
    monkeypatch.setattr(sys.stdout, "write", fragments.append)
    assert main.run_cli() == 0
    assert fragments[:2] == ["é", "😀"]
    assert "".join(fragments) == "é😀 ok\n"


def test_context_length_limits_are_reported(cli):
    write_model("gpt2", n_positions=40)
    write_chat_config()
    assert "at 40 tokens" in cli("train", "train.max_steps=1", "optimizer.lr=0").err
    assert "did not end" in cli("predict", "--prompt=sky?").err
    write_jsonl([{"prompt": "sky?"}, {"prompt": "sky " * 50}], "long.jsonl")
    assert "Prompt 2 cannot be used" in cli("predict", "--input=long.jsonl", code=2).err


@pytest.mark.hub
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small", "distilbert/distilgpt2"]
)
def test_published_model_learns_to_respond_and_stop(cli, name):
    write_jsonl({"prompt": f"Code {number}?", "completion": "Lamps in Lisbon."} for number in range(20))
    cli("init", "chats.jsonl", f"--model={name}")
    cli("train", "optimizer.lr=0.003", "--num-passes=8")
    assert cli("predict", "--prompt=Code 77?").out == "Lamps in Lisbon.\n"
    cli("export", "--format=huggingface", "--output=merged")
