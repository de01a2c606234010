"""GGUF export and `--dtype`, without llama.cpp. `test_llama_cpp.py` runs the files."""

import json
import re
from pathlib import Path

import gguf
import pytest
import torch
import transformers
from gguf_models import write_family
from helpers import run_training
from preference_data import write_preference_config
from safetensors.torch import load_file
from tiny_language import write_chat_config, write_model

from trainer_cli import InputError, Model

TOKENS = torch.arange(10, 90)[None]


@pytest.fixture
def lora_run(shared_directory):
    def train_model():
        write_family("llama3", {"rank": 4}, rope_parameters={"rope_type": "default", "rope_theta": 500.0})
        run_training()

    shared_directory("gguf_lora_run", train_model)


def export_untrained_model(*overrides, **options):
    Model.from_config("trainer.yaml", overrides).export("model.gguf", **options)
    return gguf.GGUFReader("model.gguf")


def read_value(reader, key):
    return reader.get_field(key).contents()


def parse_logit_distance(output):
    return float(re.search(r"logits differ by at most ([^,]+),", output)[1])


def update_json(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


def test_transformers_reads_merged_weights_from_file(cli, lora_run):
    cli("export", "--output=model.gguf", "--dtype=f32")
    actual = transformers.AutoModelForCausalLM.from_pretrained(".", gguf_file="model.gguf")(TOKENS).logits
    torch.testing.assert_close(actual, Model.load("run").predict(TOKENS)[..., :-5], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("flags", "expected"), [([], "F16"), (["--dtype=bf16"], "BF16"), (["--dtype=Q8_0"], "Q8_0")])
def test_dtype_applies_to_matrices_only(cli, lora_run, flags, expected):
    cli("export", "--output=model.gguf", *flags)
    types = {(len(tensor.shape), tensor.tensor_type.name) for tensor in gguf.GGUFReader("model.gguf").tensors}
    assert types == {(1, "F32"), (2, expected)}


def test_reported_logit_distance_increases_at_lower_precision(cli, lora_run):
    outputs = [cli("export", "--output=model.gguf", f"--dtype={dtype}").out for dtype in ("f32", "f16", "q8_0")]
    f32_distance, f16_distance, q8_distance = map(parse_logit_distance, outputs)
    assert f32_distance < 1e-4 < f16_distance < q8_distance / 4


@pytest.mark.parametrize(("dtype", "expected"), [("fp16", torch.float16), ("bf16", torch.bfloat16)])
def test_huggingface_export_has_requested_dtype(cli, lora_run, dtype, expected):
    output = cli("export", "--format=huggingface", "--output=merged", f"--dtype={dtype}").out
    assert {weight.dtype for weight in load_file("merged/model.safetensors").values()} == {expected}
    assert transformers.AutoConfig.from_pretrained("merged").dtype == expected
    assert parse_logit_distance(output) > 1e-4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--format=gguf", "--dtype=q4_k_m"], "f16, bf16, q8_0, f32 for --format gguf; got 'q4_k_m'"),
        (["--format=huggingface", "--dtype=q8_0"], "f32, f16, bf16 for --format huggingface"),
        (["--format=adapter", "--dtype=f16"], "--dtype applies to --format huggingface, gguf"),
    ],
)
def test_unsupported_dtype_is_rejected(cli, lora_run, flags, message):
    assert message in cli("export", "--output=out", *flags, code=2).err


def test_f16_overflow_is_rejected_and_leaves_no_file(lora_run):
    model = Model.load("run")
    model.module.model.embed_tokens.weight.data[-6, 0] = 1e5
    with pytest.raises(InputError, match=r"embed_tokens.*--dtype bf16"):
        model.export("model.gguf")
    assert not list(Path().glob("*gguf*"))


def test_unsupported_family_is_rejected_by_name():
    write_model("gpt2")
    write_chat_config()
    with pytest.raises(InputError, match="model type 'gpt2'"):
        export_untrained_model()


def test_built_in_model_is_rejected(gpt_config):
    with pytest.raises(InputError, match=r"model\.type=huggingface that generates text"):
        export_untrained_model()


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama3", {"hidden_act": "relu"}, "hidden_act=relu"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob=False"),
        ("gemma", {"tie_word_embeddings": False}, "only a tied head"),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types="),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "beta_fast": 8.0}}, "beta_fast=8.0"),
    ],
)
def test_setting_that_llama_cpp_ignores_is_rejected(family, settings, message):
    write_family(family, **settings)
    with pytest.raises(InputError, match=message):
        export_untrained_model()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True, "trim_offsets": True}}, "add_prefix_space"),
    ],
)
def test_tokenizer_unsupported_by_llama_cpp_is_rejected(changes, message):
    write_family("llama3")
    update_json("tiny/tokenizer.json", **changes)
    with pytest.raises(InputError, match=message):
        export_untrained_model()


def test_unsupported_sliding_window_limits_context_length(capsys):
    write_family("mistral")
    assert read_value(export_untrained_model(), "llama.context_length") == 256
    assert "sliding_window=256" in capsys.readouterr().err


def test_file_stores_eos_and_end_of_turn_token_ids():
    tokenizer = write_family("gemma")
    reader = export_untrained_model()
    assert read_value(reader, "tokenizer.ggml.eos_token_id") == tokenizer.eos_token_id
    assert read_value(reader, "tokenizer.ggml.eot_token_id") == tokenizer.convert_tokens_to_ids("<end_of_turn>")


def test_file_has_the_template_that_was_trained_with():
    write_family("llama3")
    assert "Assistant:" in read_value(export_untrained_model("data.train.template=plain"), "tokenizer.chat_template")


def test_reward_model_is_rejected():
    write_family("llama3")
    write_preference_config("reward_model")
    with pytest.raises(InputError, match="requires a model that generates text"):
        export_untrained_model()


def test_token_that_strips_whitespace_is_reported(capsys):
    write_family("llama3")
    added_tokens = json.loads(Path("tiny/tokenizer.json").read_text())["added_tokens"]
    update_json("tiny/tokenizer.json", added_tokens=[token | {"rstrip": True} for token in added_tokens])
    export_untrained_model()
    assert "strips the whitespace beside <|end_header_id|>" in capsys.readouterr().err
