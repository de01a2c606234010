"""Composite models, state-space models and mixtures of experts, compared with transformers and peft."""

import peft
import pytest
import torch
import transformers
from helpers import assert_resumes_exactly, build_test_runner, load_run_weights, run_training
from tiny_language import FAMILIES, write_chat_config, write_tokenizer

from trainer_cli import Model
from trainer_cli.models import lora_targets

TOKENS = torch.arange(10, 22)[None]
TEXT_CONFIG = FAMILIES["llama"] | {"vocab_size": 330, "initializer_range": 0.2}
VISION_CONFIG = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
EXPERT_CONFIG = TEXT_CONFIG | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LINEAR_ATTENTION_CONFIG = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), 8),
    **dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads"), 2),
}
CONFIGS = {
    "gemma3": {
        "text_config": TEXT_CONFIG,
        "vision_config": VISION_CONFIG | {"image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "mistral3": {
        "text_config": TEXT_CONFIG | {"model_type": "mistral"},
        "vision_config": VISION_CONFIG | {"model_type": "pixtral"},
    },
    "qwen3_5": {
        "text_config": TEXT_CONFIG | LINEAR_ATTENTION_CONFIG,
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
    },
    "mamba": FAMILIES["mamba"] | {"vocab_size": 330},
    "qwen3_moe": EXPERT_CONFIG,
    # It has enough layers for peft to shorten the list of targets.
    "qwen2_moe": EXPERT_CONFIG | {"shared_expert_intermediate_size": 16, "num_hidden_layers": 3},
}


def write_family(family, lora=None, **config_overrides):
    write_tokenizer()
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | config_overrides)
    is_composite = "text_config" in CONFIGS[family]
    auto_class = transformers.AutoModelForImageTextToText if is_composite else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained("tiny")
    write_chat_config(lora=lora)


def load_reference(family, directory="tiny"):
    auto_class = transformers.AutoModelForImageTextToText if family == "mistral3" else transformers.AutoModelForCausalLM
    return auto_class.from_pretrained(directory)


@pytest.mark.parametrize(
    "family",
    [
        "gemma3",
        pytest.param("mistral3", marks=pytest.mark.slow),
        pytest.param("qwen3_5", marks=pytest.mark.slow),
        pytest.param("mamba", marks=pytest.mark.slow),
        "qwen2_moe",
    ],
)
def test_all_linear_adapters_train_and_export(cli, family):
    write_family(family, lora={"rank": 2})
    run_training("train.max_steps=1")
    adapters = load_run_weights()
    assert not [name for name in adapters if "vision" in name or "projector" in name]
    assert not [name for name, weight in adapters.items() if not weight.any()]
    assert any(".experts." in name for name in adapters) == (family == "qwen2_moe")
    model = Model.load("run")
    model.generate("sky?", max_new_tokens=2)
    cli("export", "--format=huggingface", "--output=merged")
    cli("export", "--format=adapter", "--output=adapter")
    for exported_model in (
        load_reference(family, "merged"),
        peft.PeftModel.from_pretrained(load_reference(family), "adapter"),
    ):
        torch.testing.assert_close(exported_model(input_ids=TOKENS).logits, model.predict(TOKENS), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("family", ["gemma3", "mistral3"])
def test_fully_fine_tuned_composite_model_reloads(family):
    write_family(family)
    trained_model = run_training("train.max_steps=1").model.eval()
    torch.testing.assert_close(Model.load("run/last").predict(TOKENS), trained_model(TOKENS).logits)


@pytest.mark.parametrize(
    "override",
    ["train.speedups.chunked_loss=true", "train.speedups.chunked_loss=false", "train.activation_checkpointing=true"],
)
def test_router_loss_matches_transformers_and_ignores_padding(override):
    write_family("qwen3_moe", output_router_logits=False, router_aux_loss_coef=0.5)  # As in published models.
    overrides = ["optimizer={type: sgd, lr: 0.1}", "data.shuffle=false", "train.max_steps=1"]
    runner = build_test_runner(*overrides, override)
    batch = next(iter(runner.train_dataloader))
    reference = load_reference("qwen3_moe")
    reference.config.output_router_logits = True
    mask = (batch["input"] != 0).long()  # Token 0 is padding; the template never renders it.
    reference(batch["input"], mask, labels=batch["target"], shift_labels=batch["target"]).loss.backward()
    torch.optim.SGD(reference.parameters(), 0.1).step()
    runner.train()
    torch.testing.assert_close(runner.model.state_dict(), reference.state_dict(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("config_change", [{"mlp_only_layers": [0]}, {"moe_intermediate_size": 8}])
def test_missing_or_mismatched_body_weights_are_rejected(cli, config_change):
    write_family("qwen3_moe")
    transformers.AutoConfig.from_pretrained("tiny", **config_change).save_pretrained("tiny")
    assert "has no weights for model.layers.0.mlp" in cli("train", code=2).err


def test_model_with_router_loss_generates_and_accepts_micro_batches():
    write_family("qwen3_moe", output_router_logits=True)
    run_training("train.max_steps=1", "train.micro_batch_size=2")
    assert len(Model.load("run").predict_raw(["sky?", "what colour is grass?"], max_new_tokens=3)) == 2


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [(["experts"], {"gate_up_proj", "down_proj"}), (["gate_proj", "up_proj"], {"gate_up_proj"}), (["q_proj"], set())],
)
def test_patterns_select_expert_parameters(patterns, expected):
    model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**EXPERT_CONFIG))
    targets = lora_targets.select_targets(model, patterns, set(), None)
    assert {name.rpartition(".")[2] for name in targets.expert_parameters} == expected


@pytest.mark.slow
def test_expert_adapters_resume_exactly():
    write_family("qwen3_moe", lora={"rank": 2}, output_router_logits=True)
    assert_resumes_exactly("train.num_passes=1", "train.activation_checkpointing=true", stops=(2,))


def test_resuming_format_2_run_names_changed_loss_and_metric(cli, monkeypatch):
    write_family("qwen3_moe", output_router_logits=True)
    overrides = ["task.metrics=[exact_match]", "hooks.checkpoint={monitor: val/exact_match}"]
    with monkeypatch.context() as patch:
        patch.setattr("trainer_cli.checkpoint.reader.FORMAT_VERSION", 2)
        cli("train", *overrides, "train.max_steps=1")
    error = cli("train", *overrides, "train.max_steps=2", code=2).err
    assert "router loss was dropped" in error
    assert "exact_match: this metric was computed differently" in error
    cli("train", *overrides, "train.max_steps=2", "--allow-changes")


def test_dropout_on_expert_adapters_is_rejected(cli):
    write_family("qwen3_moe", lora={"dropout": 0.1})
    assert "train.lora.dropout=0," in cli("train", code=2).err


def test_run_saved_without_expert_adapters_keeps_its_adapters(monkeypatch):
    write_family("qwen3_moe", lora={"rank": 2})

    def select_only_layers(*arguments):
        return lora_targets.select_targets(*arguments)._replace(expert_parameters=[])

    with monkeypatch.context() as patch:
        patch.setattr("trainer_cli.models.lora.select_targets", select_only_layers)
        run_training("train.max_steps=1")
    run_training("train.max_steps=2")
    assert all("self_attn" in name for name in load_run_weights())
