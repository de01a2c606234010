"""Quantized bases, special tokens, and the options that are passed to transformers and peft."""

from pathlib import Path

import pytest
import torch
from execution_helpers import assert_replays_match_eager
from helpers import assert_resumes_exactly, build_test_runner, load_run_weights, run_training
from simulated_cuda import cuda_device  # noqa: F401
from tiny_language import TEMPLATES, build_colour_chats, build_model, write_chat_config, write_model
from torch import nn

from trainer_cli import Model
from trainer_cli.errors import InputError
from trainer_cli.models.quantization import QuantizedLinear, count_parameters, quantize_layers

TOKENS = torch.tensor([[0, 7, 40, 90, 200, 31]])
NEW_TOKENS = "model.special_tokens=['<call>', '<done>']"
ALL_OPTIONS = ("model.quantization=nf4", NEW_TOKENS, "train.lora.options={use_dora: true, use_rslora: true}")


def write_adapter_config(family="llama", **config_overrides):
    """Write a LoRA config whose responses contain the tokens of `NEW_TOKENS`, and return the base's tokenizer."""
    chats = build_colour_chats()
    for messages in chats:
        messages[-1]["content"] = f"<call>{messages[-1]['content']}<done>"
    write_chat_config(chats, lora={"rank": 2})
    return write_model(family, **config_overrides)


def compute_logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model.eval()(tokens).logits


def load_module(location):
    return Model.load(location).module


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_nf4_base_equals_that_of_transformers(family):
    import transformers

    write_adapter_config(family)
    actual = compute_logits(build_test_runner("model.quantization=nf4").model)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    reference = transformers.AutoModelForCausalLM.from_pretrained("tiny", quantization_config=settings)
    for module in reference.modules():  # In training mode, bitsandbytes does not convert to bf16 on any CPU.
        module.training = type(module).__name__ == "Linear4bit"
    torch.testing.assert_close(actual, reference(TOKENS).logits, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(actual, compute_logits(build_model(family, vocab_size=actual.shape[-1])), atol=1e-2)


@pytest.mark.parametrize(("quantization", "tolerance"), [("nf4", 0.16), ("int8", 0.004)])
@pytest.mark.parametrize("shape", [(7, 5), (96, 32)])
def test_quantized_layer_matches_linear_with_its_dequantized_weight(quantization, tolerance, shape):
    torch.manual_seed(0)
    original_layer = nn.Linear(*shape)
    original_layer.weight.data[0] = 0
    layer = QuantizedLinear(original_layer, quantization, torch.device("cpu"))
    assert (layer.weight - original_layer.weight).abs().max() <= tolerance * original_layer.weight.abs().max()
    inputs = torch.randn(2, 3, shape[0], requires_grad=True)
    outputs = [layer(inputs), nn.functional.linear(inputs, layer.weight, layer.bias)]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(output.square().sum(), inputs) for output in outputs))


def test_parameter_count_does_not_depend_on_quantization():
    model = build_model()
    expected = count_parameters(model)
    quantize_layers(model, "nf4", [], torch.device("cpu"))
    assert count_parameters(model) == expected > sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("setting", "expected"), [("train.lora=null", "requires train.lora"), ("train.strategy=fsdp", "train.strategy=ddp")]
)
def test_unsupported_quantization_is_rejected(setting, expected):
    write_adapter_config()
    with pytest.raises(InputError, match=expected):
        build_test_runner("model.quantization=int8", setting)


def test_run_with_all_options_resumes_exactly_on_the_fast_path():
    write_adapter_config(tie_word_embeddings=True)
    runner = assert_resumes_exactly(*ALL_OPTIONS, stops=(3,))
    assert {"chunked_loss", "flat_tokens"} <= set(runner.plan.speedups)
    assert all(".lora_" in name for name in load_run_weights("uninterrupted"))


def test_fast_path_trains_the_same_weights_as_eager_mode():
    write_adapter_config(tie_word_embeddings=True)
    settings = (*ALL_OPTIONS, "optimizer={type: sgd, lr: 0.1}", "train.max_steps=2")
    run_training(*settings, "train.micro_batch_size=3", save_dir="fast")
    run_training(*settings, "train.speedups=false", save_dir="eager")
    torch.testing.assert_close(load_run_weights("fast"), load_run_weights("eager"), atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.usefixtures("cuda_device")
@pytest.mark.parametrize("quantization", ["nf4", "int8"])
def test_step_with_all_options_replays_as_a_cuda_graph(quantization):
    write_adapter_config(tie_word_embeddings=True)
    settings = (*ALL_OPTIONS, f"model.quantization={quantization}", "model.dtype=auto", "data.val=null")
    cache = assert_replays_match_eager(*settings, "train={device: cuda, precision: bf16, num_passes: 3}")
    assert cache.replay_count, cache.disabled_reason


@pytest.mark.parametrize(
    ("family", "is_tied"),
    [
        pytest.param("llama", False, marks=pytest.mark.slow),
        ("gpt2", True),
        pytest.param("gemma3_text", True, marks=pytest.mark.slow),
    ],
)
def test_exports_compute_the_logits_of_the_trained_model(cli, family, is_tied):
    import transformers

    vocabulary_size = len(write_adapter_config(family, tie_word_embeddings=is_tied))
    tokens = torch.tensor([[0, vocabulary_size, 7, vocabulary_size + 1, 9]])
    expected = compute_logits(run_training(*ALL_OPTIONS, "train.max_steps=2").model, tokens)
    cli("export", "--init-model-path=run/last", "--output=model.bundle")
    cli("export", "--init-model-path=run/last", "--format=huggingface", "--output=merged")
    Path("tiny").rename("moved")
    assert torch.equal(compute_logits(load_module("model.bundle"), tokens), expected)
    merged_model = transformers.AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(compute_logits(merged_model, tokens), expected, atol=1e-4, rtol=1e-4)
    assert merged_model.config.tie_word_embeddings == is_tied
    tokenizer = transformers.AutoTokenizer.from_pretrained("merged")
    assert tokenizer.encode("<call><done>", add_special_tokens=False) == [vocabulary_size, vocabulary_size + 1]


@pytest.mark.parametrize("is_tied", [pytest.param(False, marks=pytest.mark.slow), True])
def test_adapter_export_loads_in_peft_with_its_special_tokens(cli, is_tied):
    import peft
    import transformers

    vocabulary_size = len(write_adapter_config(tie_word_embeddings=is_tied))
    tokens = torch.tensor([[0, vocabulary_size, 7, vocabulary_size + 1, 9]])
    expected = compute_logits(run_training(*ALL_OPTIONS[1:], "train.max_steps=2").model, tokens)
    cli("export", "--init-model-path=run/last", "--format=adapter", "--output=adapter")
    base = transformers.AutoModelForCausalLM.from_pretrained("tiny")
    base.resize_token_embeddings(vocabulary_size + 2)
    torch.testing.assert_close(compute_logits(peft.PeftModel.from_pretrained(base, "adapter"), tokens), expected)


@pytest.mark.slow
@pytest.mark.parametrize("lora", ["{rank: 8}", "null"])
def test_special_token_ends_a_response_and_is_learned(lora):
    write_adapter_config()
    Path("template.jinja").write_text(TEMPLATES["chatml"][0].replace("<|im_end|>", "<end>"))
    settings = ("model.special_tokens=['<call>', '<done>', '<end>']", "data.train.template=template.jinja")
    run_training(*settings, f"train.lora={lora}", "optimizer.lr=0.01", "data.val=null", num_passes=15)
    response = Model.load("run").generate("what colour is sky?", max_new_tokens=20)
    assert response.endswith("<done>")


def test_config_value_applies_to_training_and_to_the_saved_model():
    write_adapter_config()
    options = "model.options={rope_parameters: {rope_theta: 5.0}, attn_implementation: eager}"
    runner = run_training(options, "train.lora=null", "train.max_steps=1")
    for module in (runner.model, load_module("run")):
        assert module.config.rope_parameters["rope_theta"] == 5
        assert module.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("model.options={attention_dropuot: 0.1}", "attention_dropout"),
        ("model.options={token: secret}", "HF_TOKEN"),
        ("model.options={auto_map: {}}", "not a key"),
        ("model.special_tokens=[a, a]", "once"),
        ("train.lora.options={init_lora_weights: pissa}", "pissa"),
        ("train.lora.options={r: 4}", "use_dora"),
        ("train.lora.options={exclude_modules: [missing]}", "excludes none"),
    ],
)
def test_unsupported_option_is_rejected(cli, setting, expected):
    write_adapter_config()
    assert expected in cli("train", setting, code=2).err


def test_layers_to_transform_selects_the_adapted_blocks():
    write_adapter_config()
    model = build_test_runner("train.lora.options={layers_to_transform: [1]}").model
    assert {name.split(".")[2] for name, _ in model.named_parameters() if "lora_" in name} == {"1"}


def test_stored_option_that_runs_code_requires_trust(cli):
    write_adapter_config()
    run_training("model.options={trust_remote_code: true}", "train.max_steps=1")
    arguments = ("predict", "--init-model-path=run", "--prompt=a", "--max-new-tokens=1")
    assert "model.options.trust_remote_code" in cli(*arguments, code=2).err
    assert "model.options.trust_remote_code" in cli("init", "chats.jsonl", "--model=run", "--output=b.yaml", code=2).err
    cli(*arguments, "--trust-code")
