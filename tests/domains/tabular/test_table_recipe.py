"""The config that `trainer init` writes for a table."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    build_test_runner,
    generate_customer_rows,
    load_test_config,
    predict_columns,
    run_training,
    write_rows,
    write_table,
)


def test_inferred_column_types_are_printed_and_written(cli):
    output = cli("init", write_rows("my: data.csv", generate_customer_rows())).out
    expected_types = {"customer_id": "id", "age": "number", "spend": "number", "city": "category", "joined": "date"}
    assert load_test_config().data.train.columns == expected_types
    for name, column_type in expected_types.items():
        assert re.search(f"{name} +{column_type}", output)


def test_source_option_resolves_ambiguous_decimal_mark(cli):
    write_rows("t.csv", [["x", "kind"], ["1,234", "a"], ["2,500", "b"]])
    assert "--target" in cli("init", "t.csv", code=2).err
    assert "decimal" in cli("init", "t.csv", "--target=kind", code=2).err
    cli("init", "t.csv", "--target=kind", "decimal=,")
    assert load_test_config().data.train.decimal == ","


def test_unspaced_text_and_space_separated_labels_are_detected(cli):
    words = ["质量很好", "物流太慢", "价格便宜", "包装破损", "还会再买"]
    generator = np.random.default_rng(0)
    texts = ["".join(generator.choice(words, 6)) for _ in range(60)]
    labels = [" ".join(generator.permutation(["haze", "road", "water"])[: 1 + index % 2]) for index in range(60)]
    write_table(review=texts, price=generator.normal(size=60), tags=labels)
    output = cli("init", "t.csv", "--target=tags").out
    assert "n-grams" in output
    assert re.search("3 (tags|labels)", output)


def test_empty_text_in_single_column_file_gets_prediction(cli):
    texts = [f"it was {word} {index} times" for index in range(15) for word in ("good", "bad")]
    write_table(text=texts, label=["+", "-"] * 15)
    cli("init", "t.csv")
    cli("train", "train.max_steps=1")
    Path("new.csv").write_text('text\ngood\n""\n\nbad\n')
    assert predict_columns(cli, "new.csv", "--keep=text")["text"] == ["good", "", "bad"]


@pytest.mark.slow
def test_wide_table_gets_small_model_that_learns(cli):
    columns = np.random.default_rng(0).normal(size=(310, 100)).round(2)
    columns[:100] += np.arange(100) % 2
    write_table(**{f"x{index}": column for index, column in enumerate(columns)}, label=["a", "b"] * 50)
    cli("init", "t.csv")
    runner = run_training("train.max_steps=40")
    assert sum(parameter.numel() for parameter in runner.model.parameters()) < 1_000_000
    assert runner.metrics["val/accuracy"] > 0.9


def test_identifier_column_is_rejected_as_target(cli):
    write_table(x=[index % 7 for index in range(60)], name=[f"n{index}" for index in range(60)])
    assert "60 distinct values" in cli("init", "t.csv", "--target=name", code=2).err


def test_newline_separated_labels_are_detected(cli):
    labels = ["red\nbig", "big", "old\nred", "red", "big\nold", "old"] * 10
    write_table(x=[index % 7 for index in range(60)], tags=labels)
    cli("init", "t.csv", "--target=tags")
    assert build_test_runner().task.spec.tags == ["big", "old", "red"]


def test_column_names_with_yaml_syntax_round_trip_through_init_and_the_saved_config(cli):
    names = ["q${x}", "a: b", "007", "long name " * 15 + "?"]
    columns = {name: [(index * (offset + 3)) % 17 / 2 for index in range(40)] for offset, name in enumerate(names)}
    write_table(**columns, label=["p", "q"] * 20)
    cli("init", "t.csv")
    cli("train", "train.max_steps=1", "train.save_dir=run")
    cli("predict", "--init-model-path=run", "--input=t.csv", "--output=predictions.csv")
