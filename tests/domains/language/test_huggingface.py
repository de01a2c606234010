"""The `huggingface` model: on tiny local models and, with `make test-hub`, on published ones."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import onnxruntime
import pytest
import tokenizers
import torch
import transformers
import user_code
from helpers import (
    REPOSITORY_ROOT,
    build_test_runner,
    read_rows,
    run_training,
    write_config,
    write_image_directory,
    write_rows,
)
from safetensors.torch import save_file
from tiny_language import build_model

from trainer_cli import Model
from trainer_cli.models import pretrained

WORDS_BY_LABEL = {"good": ["great", "lovely", "superb", "fine"], "bad": ["awful", "dull", "boring", "poor"]}


def write_reviews(path):
    rows = [["text", "label"]]
    for pattern in ("{0}", "a {0} film", "it was {0}", "it was a {0} film", "a {0} {0} film"):
        rows += [[pattern.format(word), label] for label, words in WORDS_BY_LABEL.items() for word in words]
    return write_rows(path, rows)


def write_headless_model(family, **config_overrides):
    """Write a model without a head, and a word-level tokenizer, to `tiny`."""
    words = ["[PAD]", "[UNK]", "a", "film", "it", "was", *WORDS_BY_LABEL["good"], *WORDS_BY_LABEL["bad"]]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]").save_pretrained("tiny")
    options = {"vocab_size": len(words), "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    options |= {"hidden_dim": 16} if family == "distilbert" else {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.AutoConfig.for_model(family, **options | config_overrides)
    transformers.AutoModel.from_config(config).save_pretrained("tiny")


def write_classifier_config():
    source = {"type": "table", "path": write_reviews("reviews.csv"), "target": "label"}
    data = {"train": source, "batch_size": 8, "ops": [{"type": "tokenize", "column": "text", "tokenizer": "tiny"}]}
    write_config(train={"save_dir": "run", "num_passes": 1}, model={"type": "huggingface", "name": "tiny"}, data=data)


def assert_onnx_classifies_reviews(cli, run_directory):
    cli("export", "--init-model-path", run_directory, "--output=model.onnx")
    inputs = Model.load(run_directory).preprocess([{"text": "it was a superb film"}, {"text": "dull"}])
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(None, arrays)
    labels = json.loads(Path("model.onnx.json").read_text())["labels"]
    assert [labels[index] for index in logits.argmax(1)] == ["good", "bad"]


@pytest.mark.slow
def test_fine_tuned_classifier_predicts_and_exports_without_pretrained_files(cli):
    write_headless_model("distilbert")
    write_classifier_config()
    assert "Randomly initialized: classifier.bias" in cli("train", "optimizer.lr=0.01", "--num-passes=10").err
    shutil.rmtree("tiny")
    cli("predict", "--input=reviews.csv", "--output=p.csv", "--keep=label")
    rows = read_rows("p.csv")
    assert len(rows) == 40
    assert [row["prediction"] for row in rows] == [row["label"] for row in rows]
    assert_onnx_classifies_reviews(cli, "run")


def test_language_model_fine_tunes_on_text_with_its_tokenizer(cli):
    write_headless_model("gpt2")
    Path("story.txt").write_text("it was a great film " * 80)
    write_config(
        train={"save_dir": "run"},
        task="language_model",
        model={"type": "huggingface", "name": "tiny"},
        optimizer={"lr": 0.02},
        data={"train": {"type": "text", "path": "story.txt", "block_size": 8, "tokenizer": "tiny"}, "batch_size": 8},
    )
    cli("train")
    assert Model.load("run").generate("it was", max_new_tokens=3) == "a great film"


@pytest.mark.parametrize("end_token", [3, [3, 4]])
def test_decoder_classifier_prediction_does_not_depend_on_batch(end_token):
    write_headless_model("qwen3", eos_token_id=end_token, num_key_value_heads=2, head_dim=8, intermediate_size=16)
    write_classifier_config()
    run_training()
    model = Model.load("run")
    records = [{"text": "dull"}, {"text": "it was a great film"}]
    batched_prediction = model.predict_raw(records, details=True)[0]
    single_prediction = model.predict_raw(records[:1], details=True)[0]
    assert batched_prediction["probability_good"] == pytest.approx(single_prediction["probability_good"], abs=1e-5)


def test_architecture_key_containing_kernel_is_preserved():
    write_headless_model("convbert", conv_kernel_size=3, embedding_size=16, intermediate_size=16)
    write_classifier_config()
    run_training("train.max_steps=1")
    assert Model.load("run").module.config.conv_kernel_size == 3


def test_hub_kernels_are_disabled(monkeypatch):
    write_headless_model("distilbert")
    write_classifier_config()
    set_use_kernels = Mock()
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", set_use_kernels, raising=False)
    run_training("train.max_steps=1")
    assert [call.args[0] for call in set_use_kernels.call_args_list] == [False]


def test_python_tokenizer_is_saved_with_model():
    write_headless_model("distilbert", vocab_size=400)
    for path in Path("tiny").glob("token*"):
        path.unlink()
    tokenizer = transformers.ByT5Tokenizer()
    tokenizer.save_pretrained("tiny")
    write_classifier_config()
    run_training("train.max_steps=1")
    shutil.rmtree("tiny")
    assert Model.load("run").preprocess([{"text": "ab"}])["input_ids"].tolist() == [tokenizer("ab").input_ids]


def test_overwriting_the_weights_file_does_not_change_loaded_weights():
    write_headless_model("distilbert")
    write_classifier_config()
    model = Model.from_config("trainer.yaml")
    expected = model.weights()
    weights_path = Path("tiny/model.safetensors")
    with weights_path.open("r+b") as file:
        file.write(bytes(weights_path.stat().st_size))
    torch.testing.assert_close(model.weights(), expected, rtol=0, atol=0)


def test_skipping_initialization_zeroes_only_large_parameters():
    with pretrained.skip_random_initialization():
        model = build_model("llama", vocab_size=2**13)
    assert not model.model.embed_tokens.weight.any()
    assert not model.lm_head.weight.any()
    assert model.model.layers[0].mlp.up_proj.weight.any()


def test_saved_model_is_loaded_without_random_initialization(monkeypatch):
    write_headless_model("distilbert")
    write_classifier_config()
    expected = run_training("train.max_steps=1").model.state_dict()
    skip_spy = Mock(wraps=pretrained.skip_random_initialization)
    monkeypatch.setattr(pretrained, "skip_random_initialization", skip_spy)
    monkeypatch.setattr(pretrained, "_MIN_SKIPPED_INITIALIZATION_SIZE", 0)
    torch.testing.assert_close(Model.load("run/last").weights(), expected, rtol=0, atol=0)
    skip_spy.assert_called_once()


def test_all_shards_of_hub_repository_are_loaded(mlp_config, monkeypatch):
    expected = user_code.Net().state_dict()
    weight_map = {name: f"{name}.safetensors" for name in expected}
    for name, file_name in weight_map.items():
        save_file({name: expected[name]}, file_name)
    Path("model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    def download_file(repository, file_name):
        if not Path(file_name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(file_name)
        return file_name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    runner = build_test_runner("model=user_code.Net", init_model_path="hf://some/one")
    torch.testing.assert_close(runner.model.state_dict(), expected)


@pytest.mark.hub
def test_distilbert_config_trains_and_exports_to_onnx(cli):
    overrides = [f"data.train.path={write_reviews('reviews.csv')}", "data.batch_size=4", "--num-passes=4"]
    cli("train", "-c", REPOSITORY_ROOT / "configs/finetune_distilbert.yaml", *overrides, "--save-dir=run")
    assert_onnx_classifies_reviews(cli, "run")


@pytest.mark.hub
def test_distilgpt2_config_memorizes_text(cli):
    Path("story.txt").write_text("The zebra keeps forty lamps in Lisbon.\n" * 60)
    source = "data.train={path: story.txt, block_size: 32}"
    cli("train", "-c", REPOSITORY_ROOT / "configs/finetune_distilgpt2.yaml", source, "--num-passes=4", "--save-dir=run")
    assert Model.load("run").generate("The zebra keeps", max_new_tokens=4) == " forty lamps in Lisbon"


def convert_to_transformers_resnet(resnet):
    """Return the ResNet-18 of transformers with the weights of the built-in `resnet`, except for its head."""
    replacements = {
        r"^(conv|bn)1": r"embedder.embedder.\1",
        r"^layer(\d)": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers",
        r"(conv|bn)(\d)": lambda match: f"layer.{int(match[2]) - 1}.{match[1]}",
        r"downsample\.(\d)": lambda match: f"shortcut.{'bn' if int(match[1]) else 'conv'}",
        r"\b(conv|bn)\b": lambda match: "convolution" if match[1] == "conv" else "normalization",
    }
    weights = {name: weight for name, weight in resnet.state_dict().items() if not name.startswith("fc.")}
    for pattern, replacement in replacements.items():
        weights = {re.sub(pattern, replacement, name): weight for name, weight in weights.items()}
    config = transformers.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    reference = transformers.ResNetModel(config).eval()
    reference.load_state_dict(weights)
    return reference


@pytest.mark.hub
def test_published_resnet_fine_tunes_and_matches_transformers(cli):
    write_image_directory("photos")
    initial_weights = {"init_model_path": "hf://timm/resnet18.a1_in1k", "missing_parameters": "rand"}
    write_config(
        train={"save_dir": "runs/photos", "freeze": ["conv1", "bn1", "layer*"], "num_passes": 20, **initial_weights},
        model="resnet",
        optimizer={"lr": 0.003},
        data={"train": {"type": "image_folder", "path": "photos", "size": 64}, "val_fraction": 0.2, "batch_size": 8},
    )
    assert "not loaded (random): fc.weight" in cli("train").err
    assert cli("eval", "--json").json["accuracy"] == 1
    resnet = Model.load("runs/photos").module.eval()
    reference = convert_to_transformers_resnet(resnet)
    resnet.fc = torch.nn.Identity()
    images = torch.rand(2, 3, 64, 64)
    torch.testing.assert_close(resnet(images), reference(images).pooler_output.flatten(1), rtol=1e-3, atol=1e-4)
