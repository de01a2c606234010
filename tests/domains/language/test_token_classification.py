"""Training, evaluating, predicting with, serving and exporting a token classifier."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from entity_data import generate_sentences, write_conll, write_tagger_project
from execution_helpers import assert_replays_match_eager
from helpers import assert_resumes_exactly, build_test_runner, load_run_weights, read_metrics, read_rows, run_training
from safetensors.torch import load_file
from seqeval import metrics as seqeval
from serving_helpers import predict_with_cli, run_server
from simulated_cuda import cuda_device  # noqa: F401
from tiny_encoders import write_records

from trainer_cli import Model
from trainer_cli.domains.language.entities.head import find_layer_names

GPU_SETTINGS = ["train.device=cuda", "train.precision=bf16", "data.val_fraction=null"]
TEXTS = ["Ada met  Bo Li, in Rome", "", "\t😀 New Ys\r\nsaw <b>Ada</b> of Rome in Rome met a Bo Li"]


def train_tagger():
    write_tagger_project(24)
    write_conll(generate_sentences(30, seed=1), "test.conll")
    run_training("optimizer={type: adamw, lr: 0.01}", "train.num_passes=2")
    shutil.rmtree("tiny")  # Everything after training needs only the checkpoint.


@pytest.fixture
def trained_tagger(shared_directory):
    shared_directory("trained_tagger", train_tagger)


def select_fields(entities, names=("start", "end", "label")):
    return [tuple(entity[name] for name in names) for entity in entities]


def test_metrics_equal_those_of_seqeval_on_the_predictions(cli, trained_tagger):
    expected_tags = [tags for _, tags in generate_sentences(30, seed=1)]
    predicted_tags = [["O"] * len(tags) for tags in expected_tags]
    for tags, row in zip(predicted_tags, predict_with_cli(cli, "--input", "test.conll"), strict=True):
        for start, end, label in select_fields(row["entities"], ("token_start", "token_end", "label")):
            tags[start:end] = [f"B-{label}", *[f"I-{label}"] * (end - start - 1)]
    actual = cli("eval", "--input", "test.conll", "--json").json
    assert 0.1 < actual["f1"] < 1
    for name in ("f1", "precision", "recall"):
        assert actual[name] == pytest.approx(getattr(seqeval, f"{name}_score")(expected_tags, predicted_tags))
    assert actual["f1_macro"] == pytest.approx(seqeval.f1_score(expected_tags, predicted_tags, average="macro"))


def test_offsets_refer_to_the_original_text(cli, trained_tagger):
    rows = predict_with_cli(cli, "--input", write_records([{"text": text, "key": "k"} for text in TEXTS]))
    assert [bool(row["entities"]) for row in rows] == [True, False, True]
    for text, row in zip(TEXTS, rows, strict=True):
        for start, end, entity_text in select_fields(row["entities"], ("start", "end", "text")):
            assert text[start:end] == entity_text == entity_text.strip()


def test_csv_output_has_json_for_each_line_of_a_text_file(cli, trained_tagger):
    Path("texts.txt").write_text("\n".join(TEXTS[:2] * 2) + "\n")
    cli("predict", "--input", "texts.txt", "--output", "out.csv")
    actual = [select_fields(json.loads(row["entities"])) for row in read_rows("out.csv")]
    assert actual == list(map(select_fields, Model.load("run").predict_raw(TEXTS[:2] * 2)))


def test_server_returns_the_entities_of_predict_raw(trained_tagger):
    items = [*TEXTS, ["Ada", "met"], {"text": "Rome"}]
    with run_server() as server:
        rows = server.predict(items)
        server.post_invalid({"inputs": [{"a": "Rome", "b": "Ys"}]})
    expected = Model.load("run").predict_raw(items)
    assert [select_fields(row["entities"]) for row in rows] == list(map(select_fields, expected))


def test_exported_model_has_the_same_entities_in_a_transformers_pipeline(cli, trained_tagger):
    cli("export", "--format", "huggingface", "--output", "exported")
    pipeline = transformers.pipeline("token-classification", "exported", aggregation_strategy="first")
    text = "Ada met Bo Li,"
    (actual,) = Model.load("run").predict_raw([text])
    assert actual
    assert select_fields(actual) == select_fields(pipeline(text), ("start", "end", "entity_group"))
    assert [entity["score"] for entity in actual] == pytest.approx([row["score"] for row in pipeline(text)], abs=1e-5)


@pytest.mark.slow
def test_exported_byte_level_tokenizer_has_the_tokens_of_training(cli):
    write_tagger_project(family="roberta")
    run_training("train.num_steps=1")
    cli("export", "--format", "huggingface", "--output", "exported")
    encoding = transformers.AutoTokenizer.from_pretrained("exported")("A in Ys", return_offsets_mapping=True)
    assert encoding["input_ids"] == Model.load("run").preprocess(["A in Ys"])["input_ids"][0].tolist()
    assert encoding["offset_mapping"][1] == (0, 1)


@pytest.mark.slow
def test_onnx_graph_has_the_logits_of_the_model(cli, trained_tagger):
    import onnxruntime

    cli("export", "--format", "onnx", "--output", "model.onnx")
    model = Model.load("run")
    inputs = model.preprocess(["Ada met Bo Li", "in"])
    (logits,) = onnxruntime.InferenceSession("model.onnx").run(None, {key: inputs[key].numpy() for key in inputs})
    description = json.loads(next(Path().glob("model*.json")).read_text())
    first_entity = model.predict_raw(["Ada met Bo Li"])[0][0]
    assert description["labels"][np.argmax(logits[0, 1])][2:] == first_entity["label"]
    assert description["preprocessing"]["max_length"] == 14


def test_report_marks_entities_and_escapes_their_text(cli):
    write_tagger_project()
    write_conll([(["<i>", "<u>"], ["O", "B-PER"])], "test.conll")
    run_training("train.num_steps=1", "data.test={type: tagged_text, path: test.conll}")
    cli("report", "run", "--output", "report.html")
    assert re.search(r"Annotated:</b> &lt;i&gt; <mark [^>]+>&lt;u&gt; <small><b>PER", Path("report.html").read_text())


def test_loss_covers_first_subwords_and_weights_words_outside_entities():
    write_tagger_project()
    runner = build_test_runner("task.outside_weight=0.3")
    batch = next(iter(runner.train_dataloader))
    logits = torch.randn(*batch["target"].shape, runner.task._spec.num_outputs)
    class_weights = torch.tensor([0.3 if name == "O" else 1.0 for name in runner.task._spec.classes])
    is_word = batch["word_numbers"] > 0
    assert (batch["target"][~is_word] >= 0).any()
    targets = batch["target"][is_word]
    summed_loss = torch.nn.functional.cross_entropy(logits[is_word], targets, class_weights, reduction="sum")
    torch.testing.assert_close(runner.task.loss(logits, batch), summed_loss / len(targets))


def test_micro_batches_and_packing_produce_the_update_and_metrics_of_the_padded_batch():
    write_tagger_project()
    run_training("train.speedups=false", save_dir="baseline")
    runner = run_training("train.micro_batch_size=3")
    assert "flat_tokens" in runner.plan.speedups
    torch.testing.assert_close(load_run_weights("run"), load_run_weights("baseline"), rtol=1e-4, atol=1e-5)
    actual, expected = (read_metrics(directory, "val")[0] | {"split": 0} for directory in ("run", "baseline"))
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "setting"),
    [("bert", "train.micro_batch_size=4"), pytest.param("electra", "train.lora={rank: 2}", marks=pytest.mark.slow)],
)
def test_run_with_dropout_resumes_exactly(family, setting):
    write_tagger_project(family=family, dropout=0.2)
    assert_resumes_exactly("train.num_passes=2", "optimizer={type: adamw, lr: 0.001}", setting, stops=[3])


@pytest.mark.parametrize(
    ("classes", "is_kept"),
    [(["B-PER", "I-PER", "O", "B-LOC", "I-LOC"], True), (["O", "B-ORG", "I-ORG", "B-PER", "I-PER"], False)],
)
def test_published_head_is_kept_only_if_it_has_the_labels(classes, is_kept):
    write_tagger_project(classes=classes)
    model = build_test_runner().model
    assert model.classifier.weight.equal(load_file("tiny/model.safetensors")["classifier.weight"]) == is_kept
    assert (list(model.config.id2label.values()) == classes) == is_kept


@pytest.mark.parametrize("classes", [None, ["O", "B-ORG", "I-ORG", "B-PER", "I-PER"]])
def test_only_the_head_is_new_if_it_is_registered_before_the_encoder(classes):
    write_tagger_project(family="xlm-roberta", classes=classes)
    published = {name.removeprefix("roberta."): value for name, value in load_file("tiny/model.safetensors").items()}
    new_names = [
        name
        for name, value in build_test_runner().model.named_parameters()
        if not value.equal(published.get(name.removeprefix("roberta."), torch.empty(0)))
    ]
    assert sorted(new_names) == ["classifier.bias", "classifier.weight"]
    assert find_layer_names("tiny") == ("roberta.embeddings.word_embeddings", "classifier")


@pytest.mark.hub
def test_published_tagger_finds_entities_in_a_long_text(cli):
    cli("init", write_conll(generate_sentences()), "--model=dslim/bert-base-NER")
    cli("train", "--save-dir=run", "train.num_steps=1", "data.batch_size=2")
    text = "It rained all day, and nobody went out. " * 20 + "Then Barack Obama visited New York."
    (entities,) = Model.load("run").predict_raw([text])
    assert select_fields(entities, ("text", "label")) == [("Barack Obama", "PER"), ("New York", "LOC")]


@pytest.mark.usefixtures("cuda_device")
def test_gpu_evaluation_equals_cpu_evaluation(cli, trained_tagger):
    expected = cli("eval", "--json", "train.device=cpu").json
    actual = cli("eval", "--json", "train.device=cuda").json
    assert actual["f1"] == pytest.approx(expected["f1"])


@pytest.mark.usefixtures("cuda_device")
def test_gpu_step_replays_graphs():
    write_tagger_project()
    cache = assert_replays_match_eager(
        *GPU_SETTINGS, "data.batch_size=2", "data.train.max_length=32", "train.num_passes=2"
    )
    assert cache.replay_count >= 6, cache.disabled_reason
