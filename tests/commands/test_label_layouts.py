"""Labels that are stored twice, as lists, or as the names of directories."""

from pathlib import Path

import numpy as np
import pytest
from helpers import load_test_config, read_table, write_table

from trainer_cli.data.encoders.targets import ClassLabels
from trainer_cli.domains.tabular.source import TableSource

CLASS_INDICES = np.random.default_rng(0).integers(0, 3, 60)
FEATURE = np.random.default_rng(1).normal(size=60).round(3)
CLASS_NAMES = np.array(["bug", "docs", "question"])[CLASS_INDICES]


@pytest.mark.parametrize(("target", "renamed_column"), [("label", "label_text"), ("label_text", "label")])
def test_init_excludes_a_renamed_target(cli, target, renamed_column):
    write_table(a=FEATURE, is_bug=CLASS_INDICES == 0, label=CLASS_INDICES, label_text=CLASS_NAMES)
    assert "excluded: one-to-one with the classes" in cli("init", "t.csv", f"--target={target}").out
    expected_types = {"a": "number", "is_bug": "category", renamed_column: "ignore"}
    assert load_test_config().data.train.columns == expected_types


def test_configured_column_is_used_although_it_renames_the_target():
    write_table(a=FEATURE, label=CLASS_INDICES, label_text=CLASS_NAMES)
    assert list(read_table("t.csv")[0].inputs) == ["a"]
    assert list(read_table("t.csv", columns={"label_text": "category"})[0].inputs) == ["a", "label_text"]


@pytest.mark.parametrize("template", ["[{}]", "['{}']", '["{}"]', "{{{}}}"])
def test_one_element_lists_are_classes_without_brackets(template):
    write_table(a=FEATURE, label=[template.format(name) for name in CLASS_NAMES])
    spec, batch = read_table("t.csv")
    assert spec.classes == ["bug", "docs", "question"]
    assert batch["target"].tolist() == CLASS_INDICES.tolist()


def test_stored_classes_with_brackets_still_match():
    write_table(a=FEATURE, label=[f"[{name}]" for name in CLASS_NAMES])
    spec = read_table("t.csv")[0].replace(targets={"label": ClassLabels(classes=["[bug]", "[docs]", "[question]"])})
    rows = TableSource(Path("t.csv"), "label").load(spec)
    assert rows.arrays["target"].tolist() == CLASS_INDICES.tolist()


@pytest.mark.parametrize(
    ("labels", "expected_task"),
    [
        (["[bug]", "[docs]", "[bug, urgent]"], "multi_label"),
        (["[0, 10]", "[11, 20]", "[21, 30]"], "classification"),
    ],
)
def test_lists_of_several_lengths_are_multi_label(cli, labels, expected_task):
    write_table(a=FEATURE, label=np.array(labels)[CLASS_INDICES])
    cli("init", "t.csv")
    assert load_test_config().task.type == expected_task


@pytest.mark.parametrize(
    ("flags", "parents"), [([], [""]), (["--task=classification"], ["all"]), ([], ["train", "test"])]
)
def test_class_directories_of_texts_raise_error_with_both_remedies(cli, flags, parents):
    for parent in parents:
        for index, name in enumerate(CLASS_NAMES):
            Path("texts", parent, name).mkdir(parents=True, exist_ok=True)
            Path("texts", parent, name, f"{index}.txt").write_text(f"This is the text with the number {index}.\n")
    message = cli("init", "texts", *flags, code=2).err
    assert "--task language_model" in message
    cli("init", Path("texts", parents[0]), "--task=language_model")
    exec(message.strip().splitlines()[-1].strip())
    spec, batch = read_table("texts.parquet", keep=["text"])
    assert spec.classes == ["bug", "docs", "question"]
    assert len(batch["target"]) == len(CLASS_NAMES)
