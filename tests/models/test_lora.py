"""LoRA: the contents of checkpoints, the verification of the base, and exports for other libraries."""

import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import peft
import pytest
import torch
import transformers
from forked_processes import run_cli_forked
from helpers import (
    assert_resumes_exactly,
    build_test_runner,
    load_run_weights,
    read_metrics,
    run_training,
)
from simulated_cuda import simulate_cuda
from tiny_language import build_messages, build_model, write_chat_config, write_model
from torch import nn

from trainer_cli import Hook, Model
from trainer_cli.config.schema import LoraConfig
from trainer_cli.models.lora import add_adapters, merge_adapters

TOKENS = torch.arange(10, 22)[None]


def write_lora_config():
    write_model()
    write_chat_config(lora={"rank": 4, "alpha": 8})


@pytest.fixture
def lora_config(shared_directory):
    shared_directory("lora_config", write_lora_config)


@pytest.fixture
def lora_run(lora_config):
    run_training("train.max_steps=2")


@pytest.fixture
def bf16_base(lora_config):
    build_model().bfloat16().save_pretrained("tiny")


def get_dtypes(module, is_trainable):
    return {parameter.dtype for parameter in module.parameters() if parameter.requires_grad == is_trainable}


def test_training_matches_plain_loop_with_peft(lora_config):
    runner = build_test_runner("optimizer={type: sgd, lr: 0.3}", "data.shuffle=false")
    peft_config = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear")
    base_model = transformers.AutoModelForCausalLM.from_pretrained("tiny")
    reference = peft.get_peft_model(base_model, peft_config).base_model.model
    reference.load_state_dict(runner.model.state_dict())
    optimizer = torch.optim.SGD(reference.parameters(), 0.3, runner.optimizer.defaults["momentum"])
    for batch in [*runner.train_dataloader] * 2:
        optimizer.zero_grad()
        nn.functional.cross_entropy(reference(batch["input"]).logits.mT, batch["target"]).backward()
        optimizer.step()
    runner.train()
    expected = {name: weight.detach() for name, weight in reference.named_parameters() if weight.requires_grad}
    torch.testing.assert_close(load_run_weights(), expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "overrides",
    [
        ["train.lora.dropout=0.1", "hooks.ema={}", "hooks.sample_answers={max_new_tokens: 3}"],
        ["train.lora=null", "train.micro_batch_size=3", "train.activation_checkpointing=true"],
        pytest.param(["model.dtype=bfloat16", "data.sampler=by_length"], marks=pytest.mark.slow),
    ],
)
def test_resume_is_exact_and_checkpoint_has_only_trained_fp32_weights(lora_config, overrides):
    assert_resumes_exactly(*overrides, stops=(2, 3))
    weights = load_run_weights("resumed")
    assert {"lora_" in name for name in weights} == {"train.lora=null" not in overrides}
    assert {weight.dtype for weight in weights.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("overrides", "frozen_dtypes"),
    [
        (["train.device=cuda", "train.precision=bf16"], {torch.bfloat16}),
        (["train.device=cuda", "train.precision=bf16", "train.lora.also_train=[model.norm]"], {torch.bfloat16}),
        (["train.device=cuda", "train.precision=fp32", "train.lora.also_train=[model.norm]"], {torch.float32}),
        (["train.device=cuda", "train.lora=null"], set()),
        (["train.device=cpu"], {torch.float32}),
    ],
)
def test_auto_dtype_keeps_pretrained_dtype_only_for_frozen_weights_on_gpu(bf16_base, overrides, frozen_dtypes):
    with simulate_cuda():
        module = Model.from_config("trainer.yaml", ["model.dtype=auto", *overrides]).module
    assert get_dtypes(module, is_trainable=False) == frozen_dtypes
    assert get_dtypes(module, is_trainable=True) == {torch.float32}


def test_auto_dtype_is_fp32_on_gpu_without_bf16(bf16_base, monkeypatch):
    with simulate_cuda(), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)
        module = Model.from_config("trainer.yaml", ["model.dtype=auto", "train.device=cuda"]).module
    assert get_dtypes(module, is_trainable=False) == {torch.float32}


def test_auto_dtype_run_from_gpu_resumes_in_bf16_and_loads_in_fp32_on_cpu(bf16_base):
    overrides = ["model.dtype=auto", "train.device=cuda"]
    with simulate_cuda():
        run_training(*overrides, "train.max_steps=1")
        resumed_module = run_training(*overrides, "train.max_steps=2").model
    assert get_dtypes(resumed_module, is_trainable=False) == {torch.bfloat16}
    assert all("lora_" in name for name in load_run_weights())
    assert get_dtypes(Model.load("run", device="cpu").module, is_trainable=False) == {torch.float32}


def test_auto_dtype_run_from_cpu_stays_fp32_on_gpu(bf16_base):
    run_training("model.dtype=auto", "train.max_steps=1")
    with simulate_cuda():
        module = Model.load("run", device="cuda").module
    assert get_dtypes(module, is_trainable=False) == {torch.float32}


def test_moved_base_is_an_error_until_model_name_is_set(cli, lora_run):
    Path("tiny").rename("moved")
    assert "base is missing" in cli("predict", "--prompt=sky?", code=2).err
    cli("predict", "--prompt=sky?", "model.name=moved", "--max-new-tokens=1")


def test_changed_base_is_rejected_by_all_commands(cli, lora_run):
    write_model(seed=1)
    for command in (["train"], ["eval"], ["export", "-o", "x.bundle"]):
        assert "base has changed" in cli(*command, code=2).err


def test_bundle_contains_base(cli, lora_run):
    cli("export", "-o", "all.bundle")
    expected = Model.load("run").predict(TOKENS)
    shutil.rmtree("tiny")
    assert torch.equal(Model.load("all.bundle").predict(TOKENS), expected)
    write_model(seed=1)
    cli("train", "--init-model-path=all.bundle", "--save-dir=second", "train.max_steps=1")
    assert all("lora_" in name for name in load_run_weights("second"))
    cli("eval", "--init-model-path=second")


def test_hub_base_is_reloaded_at_recorded_commit(lora_config, monkeypatch):
    def publish_commit(commit):
        shutil.copytree("tiny", f"hub/models--some--model/snapshots/{commit}")
        Path("hub/models--some--model/refs").mkdir(exist_ok=True)
        Path("hub/models--some--model/refs/main").write_text(commit)

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").resolve()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    publish_commit("a" * 40)
    run_training("model.name=some/model", "train.max_steps=1")
    newer_model = transformers.AutoModelForCausalLM.from_pretrained("tiny")
    newer_model.model.norm.weight.data += 1
    newer_model.save_pretrained("tiny")
    publish_commit("b" * 40)
    assert not Model.load("run").module.model.norm.weight.equal(newer_model.model.norm.weight)


def test_base_is_found_from_another_working_directory(cli, lora_run, monkeypatch):
    Path("subdirectory").mkdir()
    monkeypatch.chdir("subdirectory")
    assert "loss" in cli("eval", "--init-model-path=../run", "--json").json


def test_changed_base_config_is_rejected(cli, lora_run):
    config_path = Path("tiny/config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"rms_norm_eps": 0.5}))
    assert "rms_norm_eps=0.5" in cli("eval", "--init-model-path=run", code=2).err


@pytest.mark.parametrize("initial_path", ["run", "first.bundle"])
def test_second_run_starts_from_base_and_adapters(cli, lora_config, initial_path):
    run_training("train.lora.also_train=[model.norm]", "train.max_steps=2")
    cli("export", "--output=first.bundle")
    overrides = [f"--init-model-path={initial_path}", "optimizer.lr=0", "train.max_steps=1"]
    cli("train", "--config=trainer.yaml", "--save-dir=second", *overrides)
    torch.testing.assert_close(Model.load("second").predict(TOKENS), Model.load("run").predict(TOKENS))


def test_adapter_export_omits_model_name_if_base_was_fine_tuned(cli, lora_config):
    run_training("train.lora=null", "train.max_steps=1")
    cli("train", "--config=trainer.yaml", "--save-dir=second", "--init-model-path=run", "train.max_steps=1")
    cli("export", "--init-model-path=second", "--output=second.bundle")
    assert "Export those" in cli("export", "--init-model-path=second.bundle", "--format=adapter", "--output=out").err
    assert peft.PeftConfig.from_pretrained("out").base_model_name_or_path is None


def test_base_weight_modified_by_hook_is_saved(lora_config):
    class NormDecayHook(Hook):
        def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
            runner.model.model.norm.weight.data.mul_(0.9)

    for max_steps in (2, "null"):
        run_training(f"train.max_steps={max_steps}", hooks={"decay": NormDecayHook()})
    torch.testing.assert_close(load_run_weights()["model.norm.weight"], torch.full((32,), 0.9**6))


@pytest.mark.parametrize(("family", "also_train"), [("llama", []), ("gpt2", ["transformer.ln_f"]), ("t5", [])])
def test_exports_reproduce_outputs_in_transformers_and_peft(cli, family, also_train):
    write_model(family, template="none")
    write_chat_config(lora={"rank": 4, "also_train": also_train})
    run_training(num_passes=1)
    auto_class = transformers.AutoModelForSeq2SeqLM if family == "t5" else transformers.AutoModelForCausalLM
    inputs = {"input_ids": TOKENS} | ({"decoder_input_ids": TOKENS} if family == "t5" else {})
    model = Model.load("run")
    expected = model.predict(inputs)
    base_model = auto_class.from_pretrained("tiny")
    assert not torch.allclose(base_model(**inputs).logits, expected, atol=0.01)
    for export_format in ("huggingface", "adapter"):
        cli("export", f"--format={export_format}", f"--output={export_format}")
    merged_model = auto_class.from_pretrained("huggingface")
    for exported_model in (merged_model, peft.PeftModel.from_pretrained(base_model, "adapter")):
        torch.testing.assert_close(exported_model(**inputs).logits, expected, rtol=1e-4, atol=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained("huggingface")
    if family != "t5":
        prompt = tokenizer.apply_chat_template(build_messages("sky?"), add_generation_prompt=True, return_tensors="pt")
        response = merged_model.generate(**prompt, max_new_tokens=8)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(response).removesuffix("</s>").removeprefix(" ") == model.generate("sky?", 8)


def test_export_does_not_overwrite_non_empty_directory(cli, lora_run):
    assert "exists" in cli("export", "--format=huggingface", "--output=tiny", code=2).err


@pytest.mark.parametrize(
    ("family", "lora"), [("llama", {"targets": ["q_proj", "lm_head"]}), ("gpt2", {"also_train": ["*.bias"]})]
)
def test_export_merges_tied_head_and_trained_biases(cli, family, lora):
    write_model(family, tie_word_embeddings=True)
    write_chat_config(lora=lora)
    run_training("optimizer.lr=0.03", num_passes=1)
    cli("export", "--format=huggingface", "-o", "merged")
    merged_model = transformers.AutoModelForCausalLM.from_pretrained("merged")
    torch.testing.assert_close(merged_model(TOKENS).logits, Model.load("run").predict(TOKENS), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_custom_model_uses_previous_run_as_base(cli, mlp_config):
    cli("train", "model=user_code.Net", "--save-dir=base")
    assert_resumes_exactly("model=user_code.Net", "train.lora={rank: 2}", "train.init_model_path=base")
    assert all("lora_" in name for name in load_run_weights("resumed"))
    model_flags = ["--init-model-path=resumed", "--trust-code"]
    accuracy = cli("eval", *model_flags, "--json").json["accuracy"]
    cli("export", *model_flags, "-o", "model.onnx")
    shutil.move("base", "moved")
    shutil.rmtree(next(Path("resumed").glob("base-*")))
    assert "train.lora.base" in cli("eval", *model_flags, code=2).err
    assert cli("eval", *model_flags, "--json", "train.lora.base=moved").json["accuracy"] == accuracy


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_run_keeps_base_that_its_source_run_prunes(cli, mlp_config, monkeypatch, has_hard_links):
    if not has_hard_links:
        monkeypatch.setattr("os.link", Mock(side_effect=OSError))
    flags = ["--config=trainer.yaml", "train.lora={rank: 2}"]
    cli("train", "--save-dir=base", "train.max_steps=1")
    cli("train", *flags, "--save-dir=first", "--init-model-path=base", "train.max_steps=1")
    shutil.rmtree("base")
    cli("train", *flags, "--save-dir=second", "--init-model-path=first", "train.max_steps=1")
    expected = Model.load("second").weights()
    shutil.rmtree("first")
    torch.testing.assert_close(Model.load("second").weights(), expected, rtol=0, atol=0)
    cli("train", "--config=second/config.yaml", "train.max_steps=2")


@pytest.mark.slow
def test_run_in_bucket_keeps_its_base(cli, mlp_config, s3, switch_cache_directory):
    cli("train", "--save-dir=base", "train.max_steps=1")
    flags = ["--config=trainer.yaml", f"--save-dir={s3.url}/run", "train.lora={rank: 2}"]
    cli("train", *flags, "--init-model-path=base", "train.max_steps=1")
    shutil.rmtree("base")
    switch_cache_directory()
    cli("eval", f"--init-model-path={s3.url}/run")
    switch_cache_directory()
    cli("train", *flags, "--init-model-path=base", "train.max_steps=2")


def test_torch_transformer_encoder_applies_adapters_in_evaluation_mode():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True), 1)
    add_adapters(model, LoraConfig(), [])
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.3)
    inputs = torch.randn(2, 3, 8)
    expected = model(inputs)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(inputs), expected)
        torch.testing.assert_close(merge_adapters(model)(inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.lora.targets=q_prj"], "Did you mean 'q_proj'"),
        (["train.lora=null", "model.dtype=bf16"], "frozen weights"),
        (["train.lora.also_train=[lm_head]", "model.dtype=bf16"], "train.precision"),
        (["data.val=null", "data.folds=2"], "data.folds"),
    ],
)
def test_invalid_config_is_rejected_with_its_cause(cli, lora_config, overrides, message):
    assert message in cli("train", *overrides, code=2).err


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_match_single_process(lora_config, strategy):
    overrides = ["optimizer={type: sgd, lr: 0.3}", "hooks.sample_answers={max_new_tokens: 3}", "data.batch_size=5"]
    run_training(*overrides, save_dir="single")
    run_cli_forked("train", "--nproc=2", f"train.strategy={strategy}", *overrides)
    torch.testing.assert_close(load_run_weights(), load_run_weights("single"), rtol=1e-3, atol=1e-5)
    expected_loss = read_metrics("single", "val")[-1]["loss"]
    assert read_metrics(split="val")[-1]["loss"] == pytest.approx(expected_loss, rel=1e-4)
    assert "chunked_loss" in json.loads(Path("run/last/state.json").read_text())["state"]["plan"]["speedups"]
