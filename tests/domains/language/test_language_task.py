"""The language model task: its metrics, its subclasses, its context length and the settings in its exports."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from helpers import run_training
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny_language import build_messages, write_chat_config, write_model

from trainer_cli import Model
from trainer_cli.config.schema import Component
from trainer_cli.data.encoders.tokens import Tokens
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.task import LanguageModel

TEXT_SOURCE = "{type: text, path: story.txt, tokenizer: tiny, block_size: 8}"
TOOL_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }} {{ m.content }}{% if m.tool_calls %}"
    "{{ m.tool_calls[0].function.name }}{{ m.tool_calls[0].function.arguments | tojson }}<|eot|>"
    "{% else %}<|im_end|>{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
)
CUSTOM_TASKS = """
from torch import nn
from trainer_cli.domains.language.task import LanguageModel

class ScaledLoss(LanguageModel):
    def loss(self, outputs, batch):
        return 2 * super().loss(outputs, batch)

class CustomForward(LanguageModel):
    def forward(self, model, batch):
        return model(batch["input"]).logits

class SmoothedLoss(nn.Module):
    def forward(self, logits, targets):
        return nn.functional.cross_entropy(logits, targets, label_smoothing=0.1)
"""


def train_on_text(*overrides):
    Path("story.txt").write_text("the sky is blue. " * 10)
    write_chat_config()
    config_path = Path("trainer.yaml")
    config_values = yaml.safe_load(config_path.read_text())
    config_values["data"] = {"train": yaml.safe_load(TEXT_SOURCE), "batch_size": 4}
    config_path.write_text(yaml.safe_dump(config_values))
    run_training("train.max_steps=1", *overrides)


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.sampled_from(["masked", "right", "wrong"]), min_size=3, max_size=3), max_size=4))
def test_metrics_count_only_tokens_with_targets(rows):
    rows = [["masked", "right", "wrong"], *rows]
    targets = torch.tensor([[{"masked": -100, "right": 0, "wrong": 1}[token] for token in row] for row in rows])
    logits = torch.tensor([1.0, 0, 0, 5]).expand(*targets.shape, 4)  # The last logit pads the vocabulary.
    spec = DataSpec(targets={"target": Tokens(vocab_size=3)})
    task = LanguageModel(spec, metrics=[Component(type="exact_match"), Component(type="accuracy")])
    results = {}
    for metric in task.metrics():
        metric.update(*task.for_metrics(logits, {"target": targets}))
        results |= metric.compute(torch.as_tensor)
    trained_rows = [row for row in rows if set(row) != {"masked"}]
    assert results["exact_match"] == pytest.approx(sum("wrong" not in row for row in trained_rows) / len(trained_rows))
    assert results["accuracy"] == pytest.approx((targets == 0).sum() / (targets >= 0).sum())


def test_untrained_model_has_no_exact_match():
    write_model()
    write_chat_config()
    assert Model.from_config("trainer.yaml", ["task.metrics=[exact_match]"]).evaluate()["exact_match"] == 0


@pytest.mark.parametrize(
    "override",
    ["task=custom_tasks.ScaledLoss", "task=custom_tasks.CustomForward", "task.loss=custom_tasks.SmoothedLoss"],
)
def test_custom_task_generates_and_exports(cli, override):
    Path("custom_tasks.py").write_text(CUSTOM_TASKS)
    write_model()
    write_chat_config()
    cli("train", override, "train.max_steps=1")
    flags = ["--init-model-path=run", "--trust-code"]
    cli("predict", *flags, "--prompt=sky?", "--max-new-tokens=2")
    cli("export", *flags, "--format=huggingface", "--output=exported")


def test_completion_keeps_markers_and_stops_after_tool_call(cli):
    write_model(template=TOOL_TEMPLATE)
    tool_chat = build_messages("grass?", "")
    tool_chat[1]["tool_calls"] = [{"type": "function", "function": {"name": "look", "arguments": {}}}]
    write_chat_config([build_messages("sky?", "<turn>it is</turn>blue"), tool_chat])
    run_training("data.val=null", "data.repeat=80", "train.num_passes=1")
    assert Model.load("run").predict_raw(["sky?", "grass?"]) == ["<turn>it is</turn>blue", "look{}"]
    cli("export", "--init-model-path=run", "--format=huggingface", "--output=exported")
    assert set(transformers.GenerationConfig.from_pretrained("exported").eos_token_id) == {1, 4, 6}


def test_text_model_stops_at_tokenizer_eos():
    write_model(eos_token_id=None)
    train_on_text()
    model = Model.load("run")
    model.module.lm_head.register_forward_hook(lambda _, __, logits: logits.index_fill(-1, torch.tensor([1]), 99))
    assert model.generate("the sky") == ""


def test_pretrained_model_reads_prompt_up_to_its_context_length(cli):
    tokenizer = write_model(max_position_embeddings=64)
    train_on_text()
    model = Model.load("run")
    prompt = "what colour is grass? " * 4
    tokens = tokenizer.encode(prompt, add_special_tokens=False, return_tensors="pt")
    assert tokens.shape[1] > 8
    expected = model.module.eval().generate(tokens, max_new_tokens=5)[0, tokens.shape[1] :]
    assert model.generate(prompt, max_new_tokens=5) == tokenizer.decode(expected)
    assert "context length is 64" in cli("predict", f"--prompt={prompt * 4}", code=2).err


@pytest.mark.parametrize("source", ["text", "chat"])
def test_export_keeps_tokenizer_and_generation_settings(cli, source):
    tokenizer = write_model()
    tokenizer.model_max_length = 77
    tokenizer.padding_side = "left"
    tokenizer.init_kwargs["padding_side"] = "left"
    tokenizer.save_pretrained("tiny")
    # transformers cannot save a temperature without `do_sample`, but published models have one.
    expected = {"eos_token_id": [1, 4, 6], "temperature": 0.6, "repetition_penalty": 1.1}
    Path("tiny/generation_config.json").write_text(json.dumps(expected))
    if source == "text":
        train_on_text()
    else:
        write_chat_config()
        run_training("train.max_steps=1")
    shutil.rmtree("tiny")
    cli("export", "--init-model-path=run", "--format=huggingface", "--output=exported")
    assert json.loads(Path("exported/generation_config.json").read_text()).items() >= expected.items()
    exported_tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    for name in ("special_tokens_map", "chat_template", "model_max_length", "padding_side"):
        assert getattr(exported_tokenizer, name) == getattr(tokenizer, name)
    assert exported_tokenizer.encode("the sky") == tokenizer.encode("the sky")
