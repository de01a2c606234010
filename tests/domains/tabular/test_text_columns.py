"""Text columns, encoded as n-grams or by a tiny pretrained model."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from helpers import (
    assert_resumes_exactly,
    load_run_weights,
    load_test_config,
    predict_columns,
    read_rows,
    run_training,
    write_config,
    write_table,
)
from sklearn.feature_extraction.text import TfidfVectorizer
from tiny_backbones import NEGATIVE_WORDS, POSITIVE_WORDS, write_tiny_text_model

from trainer_cli import Model
from trainer_cli.domains.tabular.encoders.text import TextEncoder
from trainer_cli.domains.tabular.models.multimodal import NgramBag
from trainer_cli.models.backbone import TextBackbone


def write_tickets(path="t.csv", row_count=240, seed=0):
    """Write a table whose label depends on both the text and the plan."""
    generator = np.random.default_rng(seed)
    sentiments = generator.random(row_count) < 0.5
    plans = generator.choice(["film", "was"], row_count)
    texts = []
    for is_positive in sentiments:
        filler_words = generator.choice(["a", "it", "[UNK]"], generator.integers(2, 7))
        texts.append(" ".join([*filler_words, generator.choice(POSITIVE_WORDS if is_positive else NEGATIVE_WORDS)]))
    labels = [f"{is_positive}-{plan}" for is_positive, plan in zip(sentiments, plans, strict=True)]
    return write_table(path, text=texts, plan=plans, y=labels)


@pytest.fixture
def ngram_run(cli, shared_directory):
    """Provide t.csv, the config that `init` writes for it, and its trained model in `run`."""

    def train_model():
        write_tickets()
        cli("init", "t.csv")
        run_training("train.num_passes=2", save_dir="run")

    shared_directory("ngram_run", train_model)
    return "--init-model-path=run"


def test_ngram_weights_equal_scikit_learns_tfidf():
    texts = np.array(["the red fox", "The red hen!", "a fox, the hen", "red red fox"] * 2, object)
    encoder = TextEncoder.fit(texts, has_ngrams=True, pretrained=None, max_length=0)
    ids = encoder.get_tensor_encoders()["ngrams"](texts).select_rows(torch.arange(8))
    bag = NgramBag(encoder, len(encoder.document_frequencies), 0)
    bag.weight.data = torch.eye(len(encoder.document_frequencies))
    vectorizer = TfidfVectorizer(
        vocabulary=encoder.words, ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", binary=True, smooth_idf=False
    )
    expected = vectorizer.fit_transform(texts).toarray()
    np.testing.assert_allclose(bag(ids)[:, : len(encoder.words)].detach(), expected, atol=1e-6)


def test_default_ngram_model_uses_both_the_text_and_the_category(cli, ngram_run):
    assert load_test_config().to_dict()["data"]["train"]["columns"]["text"]["encoder"] == "ngrams"
    new_path = write_tickets("new.csv", 40, seed=1)
    assert predict_columns(cli, new_path, ngram_run)["prediction"] == [row["y"] for row in read_rows(new_path)]
    importance = cli("explain", ngram_run, "--json").out
    assert "text" in importance
    assert "plan" in importance


def test_ngram_bag_accepts_the_bf16_weight_that_fsdp_gathers():
    bag = NgramBag(SimpleNamespace(words=["a", "b"], document_frequencies=[0.5, 0.2, 0.1]), 4, dropout=0)
    ids = torch.tensor([[0, 1, 2], [1, 2, 2]])
    actual = torch.func.functional_call(bag, {"weight": bag.weight.bfloat16()}, ids)
    torch.testing.assert_close(actual.float(), bag(ids), rtol=0, atol=0.01)


def test_ngram_model_resumes_exactly(cli):
    write_tickets(row_count=100)
    cli("init", "t.csv")
    assert_resumes_exactly("train.num_passes=2", "data.repeat=2", "data.batch_size=160", stops=(3, 7))


@pytest.mark.slow
def test_ngram_model_exports_to_onnx_but_not_with_raw_inputs(cli, ngram_run):
    cli("export", ngram_run, "--output=model.onnx")
    model = Model.load("run")
    inputs = model.preprocess([{"text": "", "plan": "was"}, {"text": "it a great", "plan": "film"}])
    arrays = {name: tensor.numpy() for name, tensor in inputs.items()}
    (outputs,) = onnxruntime.InferenceSession("model.onnx").run(None, arrays)
    np.testing.assert_allclose(outputs, model.module.eval()(**inputs).detach(), atol=1e-4)
    assert "column 'text'" in cli("export", ngram_run, "--raw", "--output=raw.onnx", code=2).err


def test_fine_tuning_keeps_the_ngrams_unless_another_encoder_is_configured(cli):
    write_tickets()
    write_tiny_text_model("distilbert")
    cli("init", "t.csv")
    short_run = ["train.num_passes=1", "data.repeat=1"]
    original_encoder = run_training(*short_run, save_dir="run").task.spec.inputs["text"]
    write_tickets(row_count=100, seed=1)
    runner = run_training(*short_run, save_dir="same_encoder", init_model_path="run")
    assert runner.task.spec.inputs["text"].words == original_encoder.words
    settings = ["data.train.columns.text.encoder=tiny", "train.missing_parameters=rand"]
    runner = run_training(*short_run, *settings, save_dir="other_encoder", init_model_path="run")
    assert runner.task.spec.inputs["text"].pretrained == "tiny"


def test_tokenize_op_appends_and_requires_the_other_columns(cli):
    write_tickets(row_count=60)
    write_tiny_text_model("distilbert", dropout=0.0)
    write_config(
        train={"save_dir": "run", "num_passes": 1},
        data={
            "train": {"type": "table", "path": "t.csv", "target": "y"},
            "val_fraction": 0.2,
            "ops": [{"type": "tokenize", "column": "text", "tokenizer": "tiny"}],
        },
        model={"type": "huggingface", "name": "tiny"},
    )
    run_training()
    inputs = Model.load("run").preprocess([{"text": "a great", "plan": plan} for plan in ("film", "was")])
    assert inputs["input_ids"].tolist() == [[2, 6, 1, 1, 3], [2, 6, 1, 1, 5]]
    assert "missing columns" in cli("predict", "--input", write_table("new.csv", text=["a"], y=[""]), code=2).err


def test_text_backbone_features_do_not_depend_on_the_batch():
    write_tiny_text_model("distilbert")
    rows = [torch.randint(2, 14, (length,)) for length in (150, 3, 40, 1, 3, 149)]
    padded_rows = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    features = TextBackbone("tiny", None, False, 200)(padded_rows)
    reference = transformers.AutoModel.from_pretrained("tiny")
    means = torch.stack([reference(row[None]).last_hidden_state[0].mean(0) for row in rows])
    torch.testing.assert_close(features, torch.nn.functional.layer_norm(means, (16,)), atol=1e-4, rtol=0)


@pytest.mark.parametrize("fine_tune", [pytest.param(False, marks=pytest.mark.slow), True])
def test_pretrained_text_encoder_resumes_and_predicts_without_the_hub(cli, fine_tune):
    write_tickets(row_count=100)
    write_tiny_text_model("distilbert")
    cli("init", "t.csv", "--model=tiny")
    name = "embeddings.word_embeddings.weight"
    pretrained_embeddings = transformers.AutoModel.from_pretrained("tiny").state_dict()[name]
    runner = assert_resumes_exactly("train.num_passes=2", "data.repeat=2", f"model.fine_tune={fine_tune}", stops=(2,))
    assert ("backbone_cache" in runner.plan.speedups) != fine_tune
    weights = load_run_weights("resumed")
    assert torch.equal(weights[f"rich.tokens_0.0.network.{name}"], pretrained_embeddings) != fine_tune
    assert (f"rich.tokens_0.4.network.{name}" in weights) == fine_tune
    shutil.rmtree("tiny")
    Path("trainer.yaml").unlink()
    assert len(predict_columns(cli, "t.csv", "--init-model-path=resumed")["prediction"]) == 100
    if not fine_tune:
        cli("export", "--init-model-path=resumed", "--output=model.pt2")
