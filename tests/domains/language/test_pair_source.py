"""Reading, splitting and recognizing tables of pairs."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import build_test_runner, concatenate_batches, write_rows
from hypothesis import given
from hypothesis import strategies as st
from tiny_encoders import (
    generate_candidates,
    generate_pairs,
    generate_triplets,
    write_encoder,
    write_pairs_config,
    write_records,
)

from trainer_cli.data.splits import DuplicateSplitter, GroupSplitter
from trainer_cli.domains.language.pairs.source import PairSource
from trainer_cli.domains.language.ranking.metrics import compute_reranking_metrics
from trainer_cli.errors import InputError
from trainer_cli.utils.arrays import find_connected_rows


def split_rows(rows, splitter, target_kind="raw"):
    population = PairSource(Path(write_records(rows))).population(target_kind)
    return [[rows[index] for index in indices] for indices in splitter.split(population, 0.3)]


def collect_texts(rows, *names):
    return {row[name].casefold() for row in rows for name in names}


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(0, 30)), min_size=1, max_size=25))
def test_connected_rows_equal_transitive_closure(keys):
    is_linked = np.array(
        [[bool({*row_keys} & {*other_row_keys} - {0}) for other_row_keys in keys] for row_keys in keys], float
    )
    groups = find_connected_rows(np.array(keys))
    assert ((groups[:, None] == groups) == (np.linalg.matrix_power(is_linked, 32) > 0)).all()


@pytest.mark.parametrize("splitter", [DuplicateSplitter(0), GroupSplitter(0, "page")], ids=["texts", "group"])
def test_rows_that_share_a_text_in_any_column_stay_in_one_split(splitter):
    rows = [
        {
            "anchor": f"Text {index}",
            "positive": f"text {index + 40}",
            "negative": f"TEXT {index + 80}",
            "page": index // 2,
        }
        for index in range(80)
    ]
    training_rows, held_out_rows = split_rows(rows, splitter)
    names = ("anchor", "positive", "negative")
    assert not collect_texts(training_rows, *names) & collect_texts(held_out_rows, *names)


def test_negative_that_connects_all_rows_does_not_prevent_the_split():
    rows = [{"anchor": f"a {index // 2}", "positive": f"p {index}", "negative": "shared"} for index in range(40)]
    training_rows, held_out_rows = split_rows(rows, DuplicateSplitter(0))
    assert len(held_out_rows) == 12
    assert not collect_texts(training_rows, "anchor") & collect_texts(held_out_rows, "anchor")


def test_no_text_is_in_both_splits_if_negatives_connect_all_rows():
    write_encoder()
    rows = [
        {"anchor": f"w{index} w1", "positive": f"w{index} w2", "negative": [f"w{(index + 1) % 40} w2", "w3"]}
        for index in range(40)
    ]
    write_pairs_config(rows)
    runner = build_test_runner()
    batches = [loader.get_first_batch(40) for loader in (runner.train_dataloader, runner.val_dataloader)]
    training_keys, held_out_keys = (set(batch["text_keys"].flatten().tolist()) - {0} for batch in batches)
    assert not training_keys & held_out_keys
    assert len(training_keys | held_out_keys) == 81
    assert (batches[0]["text_keys"][:, 2] != 0).sum() > 15
    for batch in batches:
        assert torch.equal(batch["input"]["attention_mask"].sum(-1) > 1, batch["text_keys"] != 0)


def test_list_of_passages_has_a_list_of_labels():
    rows = [
        {"query": "q", "docs": ["p1", "", "p2"], "labels": [1, 1, 0]},
        {"query": "r", "docs": ["p3"], "labels": [2]},
    ]
    pairs = PairSource(Path(write_records(rows))).pairs
    assert pairs.texts == [("q", "p1"), ("q", "p2"), ("r", "p3")]
    assert pairs.scores.tolist() == [1, 0, 2]


@pytest.mark.parametrize("seed", range(4))
def test_dominant_group_is_never_held_out(seed):
    rows = [{"anchor": f"a {index}", "positive": f"p {max(index, 36)}"} for index in range(40)]
    assert "p 36" not in collect_texts(split_rows(rows, DuplicateSplitter(seed))[1], "positive")


def test_reranker_split_keeps_each_query_in_one_split_although_passages_are_shared():
    rows = [{"query": f"q {index // 4}", "passage": f"p {index % 4}", "label": index % 2} for index in range(40)]
    training_rows, held_out_rows = split_rows(rows, DuplicateSplitter(0), "numbers")
    assert len(held_out_rows) == 12
    assert not collect_texts(training_rows, "query") & collect_texts(held_out_rows, "query")


def test_lists_and_numbered_columns_are_read_and_incomplete_rows_are_skipped():
    rows = [
        {"query": "q", "pos": ["p1", "p2"], "negative_1": "n1", "negative_2": "n2", "note": "x"},
        {"query": " ", "pos": ["p3"], "negative_1": None, "negative_2": None, "note": "x"},
        {"query": "[r]", "pos": ["p4"], "negative_1": None, "negative_2": "n3", "note": "x"},
    ]
    pairs = PairSource(Path(write_records(rows))).pairs
    assert pairs.texts == [("q", "p1", "n1", "n2"), ("q", "p2", "n1", "n2"), ("[r]", "p4", "n3")]
    assert pairs.row_ids.tolist() == [0, 0, 2]
    assert pairs.unused_columns == ["note"]


@pytest.mark.parametrize(
    ("extra_columns", "message"),
    [
        (lambda index: {"score": "high" if index == 2 else "1"}, r"data row 3 .* 'score': .* got 'high'"),
        (lambda index: {"score": 1, "negative": "n"}, "only one of them"),
        (lambda index: {"scores": [1, 0]}, "one score for each of the 1 texts"),
        (lambda index: {"label": index % 3}, "may be classes"),
        (lambda index: {"negative": [{"text": "n"}]}, "a text or a list of texts"),
    ],
)
def test_invalid_table_is_an_error(extra_columns, message):
    rows = [row | extra_columns(index) for index, row in enumerate(generate_pairs(4))]
    with pytest.raises(InputError, match=message):
        PairSource(Path(write_records(rows))).population("raw")


def test_triplets_become_labelled_pairs_for_a_reranker():
    write_encoder(auto_class="AutoModelForSequenceClassification", num_labels=1)
    rows = [{"query": "w1", "passage": "w2", "negative": negative} for negative in ("w3", "w4", "W2")]
    write_pairs_config(rows, "reranking", val_fraction=None, shuffle=False)
    batches = list(build_test_runner().train_dataloader)
    assert batches[0]["columns"]["passage"] == ["w2", "w3", "w4"]
    assert concatenate_batches(batches, "target").tolist() == [1, 0, 0]


def test_graded_labels_are_gains_and_tied_scores_ignore_the_row_order():
    text_keys = torch.tensor([[1, 3], [1, 5], [1, 7]])
    gains = torch.tensor([1.0, 0.0, 2.0])
    metrics = compute_reranking_metrics(torch.zeros(3), text_keys, gains)
    assert metrics["ndcg_at_10"] == pytest.approx((1 + 2 / 2) / (2 + 1 / math.log2(3)))
    assert metrics == compute_reranking_metrics(torch.zeros(3), text_keys.flip(0), gains.flip(0))


def rename_columns(rows, *names):
    return [dict(zip(names, row.values(), strict=True)) for row in rows]


@pytest.mark.parametrize(
    ("rows", "flags", "task", "monitor"),
    [
        (generate_triplets(), [], "embedding", "val/ndcg_at_10"),
        (rename_columns(generate_candidates(), "Sentence 1", "Sentence 2", "label"), [], "embedding", "val/spearman"),
        (rename_columns(generate_pairs(), "question", "answer"), ["--task=embedding"], "embedding", "val/ndcg_at_10"),
        (generate_candidates(), ["--target=label"], "reranking", "val/ndcg_at_10"),
        (generate_triplets(), ["--task=reranking", "max_length=16"], "reranking", "val/ndcg_at_10"),
    ],
)
def test_init_writes_a_config_that_trains(cli, rows, flags, task, monitor):
    write_encoder()
    cli("init", write_records(rows), "--model=tiny", *flags)
    config = yaml.safe_load(Path("trainer.yaml").read_text())
    assert config["task"]["type"] == task
    assert config["hooks"]["checkpoint"]["monitor"] == monitor
    assert "baseline, the untuned model" in cli("train", "train.num_passes=1").out


def test_init_reads_identifiers_as_a_table_and_not_as_texts(cli):
    write_rows(
        "t.csv",
        [("query", "document", "label"), *((f"q{index % 5}", f"d{index % 7}", index % 2) for index in range(60))],
    )
    cli("init", "t.csv")
    assert yaml.safe_load(Path("trainer.yaml").read_text())["data"]["train"]["type"] == "table"


def test_reranker_without_irrelevant_passages_is_an_error(cli):
    write_encoder()
    arguments = ["init", write_records(generate_pairs()), "--model=tiny", "--task=reranking"]
    assert "needs irrelevant passages" in cli(*arguments, code=2).err
