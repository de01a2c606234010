"""Click logs and relevance judgments: their feedback columns, repeated pairs, lists and prompts."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import write_rows
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError
from tiny_encoders import generate_candidates, write_encoder, write_records
from tokenizers import Tokenizer

from trainer_cli.data.encoders.tokens import Tokens
from trainer_cli.data.schema import DataSpec
from trainer_cli.data.splits import DuplicateSplitter
from trainer_cli.domains.language.pairs.source import PairSource
from trainer_cli.domains.language.ranking.metrics import compute_reranking_metrics
from trainer_cli.domains.language.tokenize_op import Tokenize
from trainer_cli.errors import InputError


@pytest.fixture
def encoder(shared_directory):
    def write_truncating_encoder():
        write_encoder()
        tokenizer = Tokenizer.from_file("tiny/tokenizer.json")
        tokenizer.enable_truncation(6)
        tokenizer.save("tiny/tokenizer.json")

    shared_directory("truncating_encoder", write_truncating_encoder)


def build_log_source(name, values):
    rows = [{"query": f"q {index}", "document": f"d {index}", name: value} for index, value in enumerate(values)]
    return PairSource(Path(write_records(rows)))


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("clicks", [7, 3, 0, 1, 12], "0"),
        ("is_click", [True, False], "false"),
        ("CTR", [0.5, 0.0, 0.1, 0.2], "0.0"),
        ("grade", [10, 4, 3, 2], "2"),
        ("esci_label", ["Exact", "Substitute", "Complement", "Irrelevant"], "irrelevant"),
    ],
)
def test_unused_column_of_clicks_or_grades_is_an_error(name, values, expected):
    with pytest.raises(InputError, match=f"`{name}` is '{expected}'.* score={name}"):
        build_log_source(name, values).population("raw")


@pytest.mark.parametrize(
    ("name", "values"), [("clicks", [1, 2, 9]), ("clicked", [1, 1]), ("position", [0, 1]), ("shop_rating", [0, 4])]
)
def test_log_of_clicked_rows_has_matching_pairs(name, values):
    assert build_log_source(name, values).pairs.unused_columns == [name]


@pytest.mark.parametrize("flag", ["score=clicked", "--target=clicked"])
def test_init_writes_a_reranker_for_a_column_of_clicks(cli, encoder, flag):
    write_rows("log.csv", [["query", "document", "clicked"], *(row.values() for row in generate_candidates())])
    cli("init", "log.csv", "--model=tiny", flag)
    config = yaml.safe_load(Path("trainer.yaml").read_text())
    assert (config["task"]["type"], config["data"]["train"]["score"]) == ("reranking", "clicked")


def test_scored_pairs_that_shared_passages_connect_are_split_by_query():
    rows = [{"query": f"q {index // 4}", "passage": f"p {index % 4}", "label": index % 2} for index in range(40)]
    splits = DuplicateSplitter(0).split(PairSource(Path(write_records(rows))).population("raw"), 0.3)
    training_queries, held_out_queries = ({rows[index]["query"] for index in indices} for indices in splits)
    assert (len(training_queries), len(held_out_queries)) == (7, 3)


def test_repeated_pair_is_ranked_once_with_its_mean_gain():
    text_keys = torch.tensor([[1, 3], [1, 3], [1, 5], [1, 5], [1, 7]])
    metrics = compute_reranking_metrics(torch.tensor([2.0, 2, 1, 1, 0]), text_keys, torch.tensor([0.0, 1, 1, 1, 0]))
    expected_ndcg = (0.5 + 1 / math.log2(3)) / (1 + 0.5 / math.log2(3))
    assert metrics == pytest.approx({"recall_at_1": 0.5, "recall_at_10": 1, "mrr": 1, "ndcg_at_10": expected_ndcg})


@given(st.lists(st.tuples(st.integers(1, 2), st.integers(1, 4), st.integers(0, 2)), min_size=1, max_size=12))
def test_reranking_metrics_ignore_reversing_and_repeating_the_rows(rows):
    def compute_metrics(table):
        return compute_reranking_metrics((table[:, 1] % 3).float(), table[:, :2], table[:, 2].float())

    assert compute_metrics(torch.tensor(rows)) == compute_metrics(torch.tensor(rows[::-1] * 2))


@pytest.mark.parametrize("format_list", [str, json.dumps, lambda values: str(np.array(values))])
def test_lists_in_csv_cells_have_a_sample_for_each_text(format_list):
    lists = [["it's", "b, c"], ["d"]]
    rows = [
        [query, format_list(texts), format_list([1, 0][: len(texts)])] for query, texts in zip("qr", lists, strict=True)
    ]
    write_rows("data.csv", [["query", "docs", "labels"], *rows])
    source = PairSource(Path("data.csv"), "query", "docs", keep=["labels"])
    assert source.pairs.texts == [("q", "it's"), ("q", "b, c"), ("r", "d")]
    assert source.pairs.scores.tolist() == [1, 0, 1]
    (unlabelled_rows,) = source.load_unlabelled_rows(DataSpec())
    batch = unlabelled_rows.read_batch(torch.arange(3))
    assert batch["id"].tolist() == [0, 0, 1]
    assert batch["columns"]["docs"] == ["it's", "b, c", "d"]
    assert batch["columns"]["labels"] == [rows[0][2], rows[0][2], rows[1][2]]


@pytest.mark.parametrize("document_key", ["document", "passage"])
@pytest.mark.parametrize("has_scores", [False, True])
def test_configured_prompts_are_trained_on(encoder, document_key, has_scores):
    rows = [{"text1": "w1", "text2": "w2"} | ({"score": score} if has_scores else {}) for score in (0, 1)]
    prompts = {"query": "query: ", document_key: "passage: "}
    source = PairSource(Path(write_records(rows)), tokenizer="tiny", prompts=prompts)
    token_ids = source.load(source.fit(np.arange(2), "raw")).read_batch(torch.arange(1))["input"]["input_ids"]
    texts = Tokenizer.from_file("tiny/tokenizer.json").decode_batch(token_ids[0].tolist())
    assert texts == ["query : w1", "passage : w2"]


def test_prompt_with_another_name_is_an_error(encoder):
    source = PairSource(Path(write_records(generate_candidates())), tokenizer="tiny", prompts={"doc": "passage: "})
    with pytest.raises(InputError, match="has the key 'doc'"):
        source.fit(np.arange(20), "raw")


def test_exported_tokenizers_truncate_as_the_model_does(encoder):
    source = PairSource(Path(write_records(generate_candidates())), tokenizer="tiny", max_length=10)
    encoders = [source.fit(np.arange(20), "raw").inputs["text"], Tokens.from_tokenizer_name("tiny")]
    definitions = [json.dumps(encoder.get_export_metadata("text")["tokenizer"]) for encoder in encoders]
    op = Tokenize("query", "tiny", max_length=12)
    op.fit([])
    lengths = [len(Tokenizer.from_str(definition).encode("w1 " * 30)) for definition in (*definitions, op.definition)]
    assert lengths == [10, 32, 12]


def test_invalid_request_item_has_one_error_at_its_index():
    item_type = PairSource(Path("unused.csv")).get_item_format(DataSpec()).item_type
    with pytest.raises(ValidationError, match="a list of two strings") as error:
        TypeAdapter(list[item_type]).validate_python([["query", "passage"], "query"])
    assert [details["loc"] for details in error.value.errors()] == [(1,)]
