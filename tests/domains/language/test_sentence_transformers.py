"""Embedding models and rerankers have the outputs, losses and metrics that sentence-transformers computes."""

import base64
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
import pytest
import torch
from helpers import build_test_runner, predict_columns, run_training, write_image_directory, write_rows
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from sentence_transformers.sentence_transformer import evaluation, losses, modules
from serving_helpers import run_server
from tiny_encoders import (
    generate_candidates,
    generate_pairs,
    generate_triplets,
    write_encoder,
    write_pairs_config,
    write_records,
)

from trainer_cli import Model
from trainer_cli.inference import comparison

pytestmark = pytest.mark.filterwarnings("ignore")
TEXTS = [row["positive"] for row in generate_pairs(25, seed=5)] + ["", "w1 " * 50, "W3 w4"]
CANDIDATES = generate_candidates(seed=1)
PAIRS = [[row["query"], row["passage"]] for row in CANDIDATES]


def write_sentence_transformer(pooling_mode="mean", include_prompt=True, layers=()):
    write_encoder(directory="base")
    transformer = modules.Transformer("base", max_seq_length=16, do_lower_case=True)
    all_modules = [transformer, modules.Pooling(32, pooling_mode, include_prompt), *layers]
    prompts = {"query": "query: ", "document": "passage: w9 "}
    SentenceTransformer(modules=all_modules, prompts=prompts).save("tiny", create_model_card=False)


def train_embedding_model():
    layers = [modules.Dense(64, 12), modules.Dropout(0.1), modules.LayerNorm(12), modules.Normalize()]
    write_sentence_transformer(("mean", "cls"), include_prompt=False, layers=layers)
    write_pairs_config(generate_triplets())
    run_training()


def train_reranker():
    write_encoder(auto_class="AutoModelForSequenceClassification", num_labels=1)
    write_pairs_config(generate_candidates(), "reranking")
    run_training()


@pytest.fixture
def embedding_run(shared_directory):
    shared_directory("embedding_run", train_embedding_model)


@pytest.fixture
def reranker_run(shared_directory):
    shared_directory("reranker_run", train_reranker)


def export_model(cli):
    cli("export", "--format=huggingface", "--output=exported")
    return "exported"


def test_published_pooling_and_prompts_are_kept():
    write_sentence_transformer(modules.Pooling.POOLING_MODES, include_prompt=False)
    write_pairs_config(generate_pairs())
    run_training("optimizer.lr=1e-30")
    expected = SentenceTransformer("tiny").encode_query(TEXTS)
    np.testing.assert_allclose(Model.load("run").embed(TEXTS, "query"), expected, atol=2e-5)


@pytest.mark.parametrize("has_scores", [False, True])
def test_loss_equals_reference(has_scores):
    write_encoder()
    rows = generate_pairs(10)
    extra_columns = [{"score": index % 3} if has_scores else {"negative": TEXTS[index]} for index in range(10)]
    rows = [row | columns for row, columns in zip(rows, extra_columns, strict=True)]
    write_pairs_config(rows, val_fraction=None, shuffle=False)
    runner = build_test_runner()
    loss, _, _ = runner.forward_pass.compute_losses(runner.train_dataloader.get_first_batch())
    reference = SentenceTransformer("tiny")
    features = [reference.preprocess([row[name] for row in rows]) for name in rows[0] if name != "score"]
    reference_loss = (losses.CoSENTLoss if has_scores else losses.MultipleNegativesRankingLoss)(reference)
    expected = reference_loss(features, torch.tensor([row.get("score", 0.0) for row in rows]))
    assert loss.item() == pytest.approx(expected.item(), rel=1e-4)


def test_export_without_pretrained_files_matches_checkpoint_embeddings(cli, embedding_run):
    shutil.rmtree("tiny")
    reference = SentenceTransformer(export_model(cli))
    model = Model.load("run")
    np.testing.assert_allclose(model.embed(TEXTS), reference.encode(TEXTS), atol=1e-5)
    np.testing.assert_allclose(model.embed(TEXTS, "document"), reference.encode_document(TEXTS), atol=1e-5)


def test_retrieval_metrics_and_baseline_equal_reference(cli, embedding_run):
    rows = generate_triplets(seed=3)
    metrics = cli("eval", "--json", "--input", write_records(rows, "test.jsonl")).json
    corpus = {text: text for row in rows for text in (row["positive"], *row["negative"])}
    relevant_passages = {
        row["anchor"]: {other_row["positive"] for other_row in rows if other_row["anchor"] == row["anchor"]}
        for row in rows
    }
    queries = {anchor: anchor for anchor in relevant_passages}
    evaluator = evaluation.InformationRetrievalEvaluator(queries, corpus, relevant_passages, mrr_at_k=[len(corpus)])
    names = {
        "recall_at_1": "recall@1",
        "recall_at_10": "recall@10",
        "mrr": f"mrr@{len(corpus)}",
        "ndcg_at_10": "ndcg@10",
    }
    for actual, directory in ((metrics, export_model(cli)), (metrics["baseline"], "tiny")):
        expected = evaluator(SentenceTransformer(directory))
        for name, reference_name in names.items():
            assert actual[name] == pytest.approx(expected[f"cosine_{reference_name}"]), name


def test_comparison_ranks_each_subset_of_anchors_against_the_full_corpus(cli, embedding_run):
    write_records(generate_pairs(40, seed=3), "test.jsonl")
    expected = cli("eval", "--json", "--input=test.jsonl").json["mrr"]
    with mock.patch.object(comparison, "_compute_differences", wraps=comparison._compute_differences) as spy:
        cli("compare", "run", "run", "--input=test.jsonl")
    block_metrics = spy.call_args.args[1]
    assert np.mean([first_metrics["mrr"] for first_metrics, _ in block_metrics]) == pytest.approx(expected)


def test_spearman_equals_reference(cli):
    write_sentence_transformer()
    rows = [row | {"score": index % 4} for index, row in enumerate(generate_pairs())]
    write_pairs_config(rows)
    run_training()
    evaluator = evaluation.EmbeddingSimilarityEvaluator(*([row[name] for row in rows] for name in rows[0]))
    expected = evaluator(SentenceTransformer(export_model(cli)))["spearman_cosine"]
    assert cli("eval", "--json", "--input=pairs.jsonl").json["spearman"] == pytest.approx(expected)


def test_evaluation_without_the_pretrained_model_omits_the_baseline(cli, embedding_run):
    shutil.move("tiny", "moved")
    result = cli("eval", "--json")
    assert "baseline" not in result.json
    assert "The metrics have no baseline" in result.err


def test_embed_writes_a_row_for_each_line(cli, embedding_run):
    Path("texts.txt").write_text("\r\n".join(TEXTS))
    cli("embed", "--input=texts.txt", "--output=vectors.npy", "--prompt-name=query")
    vectors = np.load("vectors.npy")
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(vectors, Model.load("run").embed(TEXTS, "query"), atol=1e-5)


def test_embed_applies_the_prompt_of_a_training_column(cli, embedding_run):
    from pyarrow import parquet

    assert "--column" in cli("embed", "--input=pairs.jsonl", "--output=vectors.parquet", code=2).err
    cli("embed", "--input=pairs.jsonl", "--output=vectors.parquet", "--column=positive", "--keep=positive")
    table = parquet.read_table("vectors.parquet").to_pydict()
    assert table["id"] == list(range(40))
    np.testing.assert_allclose(table["embedding"], Model.load("run").embed(table["positive"], "document"), atol=1e-5)


def test_embed_writes_parquet_in_order_without_pyarrow(cli, embedding_run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    monkeypatch.setattr("trainer_cli.commands.embed._BATCHES_PER_INSERT", 1)
    rows = [{"text": f"w{index % 50}", 'a "b"': f"it's {index}"} for index in range(600)]
    write_records(rows, "texts.jsonl")
    cli("embed", "--input=texts.jsonl", "--output=vectors.parquet", "--column=text", '--keep=a "b"')
    table = duckdb.connect().read_parquet("vectors.parquet")
    assert dict(zip(table.columns, map(str, table.types), strict=True)) == {
        "id": "BIGINT",
        "embedding": "FLOAT[]",
        'a "b"': "VARCHAR",
    }
    ids, embeddings, kept_values = zip(*table.fetchall(), strict=True)
    assert list(zip(ids, kept_values, strict=True)) == [(index, row['a "b"']) for index, row in enumerate(rows)]
    np.testing.assert_allclose(embeddings, Model.load("run").embed([row["text"] for row in rows]), atol=1e-5)


def test_embed_returns_the_features_of_an_image_model(cli):
    write_image_directory("images", per_class=2)
    cli("init", "images")
    cli("train", "--save-dir=run", "train.num_passes=1")
    cli("embed", "--save-dir=run", "--input=images", "--output=vectors.npy")
    model = Model.load("run")
    paths = sorted(Path("images").rglob("*.png"))
    logits = model.module.head(torch.from_numpy(np.load("vectors.npy")))
    torch.testing.assert_close(logits, model.predict(model.preprocess(paths)))


def test_predict_scores_pairs_by_cosine_similarity(cli, embedding_run):
    rows = generate_triplets()
    model = Model.load("run")
    anchors = model.embed([row["anchor"] for row in rows], "query")
    positives = model.embed([row["positive"] for row in rows], "document")
    np.testing.assert_allclose(
        predict_columns(cli, "pairs.jsonl")["prediction"], (anchors * positives).sum(1), atol=1e-5
    )


def test_server_returns_embeddings_in_both_encodings(embedding_run):
    expected = Model.load("run").embed(TEXTS[:2])
    with run_server() as server:
        response = server.client.post("/v1/embeddings", json={"input": TEXTS[:2], "model": "any"}).json()
        base64_response = server.client.post(
            "/v1/embeddings", json={"input": TEXTS[0], "encoding_format": "base64"}
        ).json()
        predictions = server.predict(TEXTS[:2])
        for body in ({"input": [[1, 2]]}, {"input": "w1", "dimensions": 3}, {"input": "w1", "prompt_name": "other"}):
            server.post_invalid(body, path="/v1/embeddings")
    np.testing.assert_allclose([item["embedding"] for item in response["data"]], expected, atol=1e-5)
    np.testing.assert_allclose([row["prediction"] for row in predictions], expected, atol=1e-5)
    decoded_embedding = np.frombuffer(base64.b64decode(base64_response["data"][0]["embedding"]), "<f4")
    np.testing.assert_allclose(decoded_embedding, expected[0], atol=1e-5)
    assert response["usage"]["prompt_tokens"] == sum(min(16, len(text.split()) + 2) for text in TEXTS[:2])


@pytest.mark.slow
@pytest.mark.parametrize("run", ["embedding_run", "reranker_run"])
def test_onnx_graph_has_the_outputs_of_the_model(cli, request, run):
    import onnxruntime

    request.getfixturevalue(run)
    cli("export", "--output=model.onnx")
    model = Model.load("run")
    inputs = model.preprocess(TEXTS if run == "embedding_run" else PAIRS)
    (outputs,) = onnxruntime.InferenceSession("model.onnx").run(
        None, {key: value.numpy() for key, value in inputs.items()}
    )
    np.testing.assert_allclose(outputs, model.predict(inputs), atol=1e-4)


@pytest.mark.parametrize(
    ("file_name", "change", "message"),
    [
        ("modules.json", lambda content: [*content, {"type": "my.Layer", "path": ""}], "my.Layer"),
        ("2_Dense/config.json", lambda content: content | {"use_residual": True}, "use_residual=True"),
        ("2_Dense/config.json", lambda content: content | {"activation_function": "os.system"}, "os.system"),
    ],
)
def test_unsupported_module_is_an_error(cli, embedding_run, file_name, change, message):
    path = Path("tiny", file_name)
    path.write_text(json.dumps(change(json.loads(path.read_text()))))
    assert message in cli("train", "--save-dir=other", code=2).err


def test_reranker_export_has_the_scores_of_the_checkpoint(cli, reranker_run):
    shutil.rmtree("tiny")
    scores = predict_columns(cli, write_records(CANDIDATES, "test.jsonl"))["prediction"]
    np.testing.assert_allclose(scores, CrossEncoder(export_model(cli)).predict(PAIRS), atol=1e-5)


def test_reranker_export_omits_a_chat_template(cli, reranker_run):
    Path("tiny/chat_template.jinja").write_text("{{ messages[0].content }}")
    expected = Model.load("run").predict_raw(PAIRS)
    np.testing.assert_allclose(CrossEncoder(export_model(cli)).predict(PAIRS), expected, atol=1e-5)


def test_classifier_embedding_is_the_input_of_a_head_that_is_registered_before_the_encoder():
    write_encoder("xlm-roberta", auto_class="AutoModelForSequenceClassification", num_labels=1)
    write_pairs_config(generate_candidates(4, 4), "reranking")
    run_training("optimizer.lr=1e-30")
    model = Model.load("run")
    head = CrossEncoder("tiny").model.classifier.out_proj
    scores = head(torch.from_numpy(model.embed(PAIRS))).sigmoid().detach().flatten()
    np.testing.assert_allclose(scores, model.predict_raw(PAIRS), atol=1e-5)


def test_reranker_keeps_the_published_head_and_activation():
    activation = {"activation_fn": "torch.nn.modules.linear.Identity"}
    write_encoder(auto_class="AutoModelForSequenceClassification", num_labels=1, sentence_transformers=activation)
    write_pairs_config(generate_candidates(), "reranking")
    run_training("optimizer.lr=1e-30")
    expected = CrossEncoder("tiny", max_length=20).predict(PAIRS)
    np.testing.assert_allclose(Model.load("run").predict_raw(PAIRS), expected, atol=1e-5)


def test_reranking_metrics_and_baseline_equal_reference(cli, reranker_run):
    rows = generate_candidates(candidate_count=10, seed=2)
    metrics = cli("eval", "--json", "--input", write_records(rows[::-1], "test.jsonl")).json
    samples = {row["query"]: {"query": row["query"], "positive": [], "negative": []} for row in rows}
    for row in rows:
        samples[row["query"]]["positive" if row["label"] else "negative"].append(row["passage"])
    evaluator = CrossEncoderRerankingEvaluator(list(samples.values()))
    for actual, directory in ((metrics, export_model(cli)), (metrics["baseline"], "tiny")):
        expected = evaluator(CrossEncoder(directory, max_length=20))
        assert actual["mrr"] == pytest.approx(expected["mrr@10"])
        assert actual["ndcg_at_10"] == pytest.approx(expected["ndcg@10"])


def test_server_scores_pairs(reranker_run):
    with run_server() as server:
        rows = server.predict([PAIRS[0], {"query": PAIRS[1][0], "passage": PAIRS[1][1]}])
        assert "'passage'" in server.post_invalid({"inputs": [{"query": "w1"}]})["message"]
    assert [row["prediction"] for row in rows] == pytest.approx(Model.load("run").predict_raw(PAIRS[:2]), abs=1e-5)


@pytest.mark.slow
def test_table_source_trains_a_reranker_with_the_same_scores(cli, reranker_run):
    rows = generate_candidates()
    write_rows("pairs.csv", [list(rows[0]), *(row.values() for row in rows)])
    settings = ["data.val_fraction=null", "train.num_steps=2"]
    run_training(*settings, save_dir="pairs")
    run_training(*settings, "data.train={type: table, path: pairs.csv, target: label}", save_dir="table")
    assert Model.load("table").predict_raw(CANDIDATES) == pytest.approx(
        Model.load("pairs").predict_raw(PAIRS), abs=1e-5
    )


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", "embedding"),
        ("sentence-transformers/all-mpnet-base-v2", "embedding"),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", "reranking"),
    ],
)
def test_published_model_and_its_export_have_the_reference_outputs(cli, name, task):
    cli("init", write_records(generate_triplets(6)), f"--model={name}", f"--task={task}")
    cli("train", "--save-dir=run", "train.num_passes=1", "optimizer.lr=1e-30")
    texts = ["Größe: 5 µm, 你好!", "A longer Text. " * 200]
    items = texts if task == "embedding" else [texts, texts[::-1]]
    actual = Model.load("run").predict_raw(items)
    cli("export", "--save-dir=run", "--format=huggingface", "--output=exported")
    for path in (name, "exported"):
        expected = SentenceTransformer(path).encode(items) if task == "embedding" else CrossEncoder(path).predict(items)
        np.testing.assert_allclose(actual, expected, atol=1e-4)
