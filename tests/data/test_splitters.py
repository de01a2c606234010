"""Validation splits."""

from collections import Counter

import numpy as np
from helpers import get_validation_ids, read_metrics, run_training, write_rows
from hypothesis import given
from hypothesis import strategies as st

from trainer_cli.data.splits import GroupSplitter, Population, StratifiedSplitter, TimeSplitter

COLUMNS = (
    st.lists(st.integers(0, 5), min_size=12, max_size=60).filter(lambda values: len(set(values)) > 1).map(np.array)
)
SEEDS = st.integers(0, 9)


def split_values(splitter, values):
    """Return the training and validation values of a population whose labels, groups and times are `values`."""
    population = Population(len(values), lambda: values, lambda _: values, lambda _: values.astype(float))
    split = splitter.split(population, 0.3)
    return values[split.training], values[split.held_out]


@given(COLUMNS, SEEDS)
def test_group_split_has_disjoint_training_and_validation_groups(values, seed):
    training, validation = split_values(GroupSplitter(seed, ""), values)
    assert set(training).isdisjoint(validation)
    assert len(training) + len(validation) == len(values)


@given(COLUMNS, SEEDS)
def test_time_split_validates_on_later_rows(values, seed):
    training, validation = split_values(TimeSplitter(seed, [""]), values)
    assert training.max() < validation.min()


@given(COLUMNS, SEEDS)
def test_stratified_split_includes_repeated_classes_in_training_and_validation(values, seed):
    training, validation = split_values(StratifiedSplitter(seed), values)
    repeated_classes = {label for label, count in Counter(values).items() if count > 1}
    assert set(validation) == repeated_classes
    assert repeated_classes <= set(training)


def test_table_group_split_holds_out_complete_groups(mlp_config):
    write_rows("t.csv", [["person", "x", "y"], *([f"p{row // 4}", row, row % 2] for row in range(40))])
    ids = get_validation_ids("data={train: {type: table, path: t.csv, target: y}, test: null, split: {group: person}}")
    assert set(Counter(ids // 4).values()) == {4}


def test_named_validation_sources_are_evaluated_separately_and_first_is_monitored(cli, mlp_config):
    sources = "{near: {type: arrays, path: test.npz}, far: {type: arrays, path: train.npz}}"
    runner = run_training(f"data={{val_fraction: null, val: {sources}}}", "hooks.early_stopping={}")
    assert runner.hooks.by_name["checkpoint"].monitor == "val/near/loss"
    assert runner.metrics["val/near/loss"] == runner.metrics["test/loss"]
    assert runner.metrics["val/near/loss"] != runner.metrics["val/far/loss"]
    evaluate_command = ["eval", "--save-dir=run", "--split=val"]
    assert cli(*evaluate_command, "--json").json["far/loss"] == read_metrics(split="val")[-1]["far/loss"]
    assert "far" in cli(*evaluate_command).out
