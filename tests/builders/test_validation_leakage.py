"""A row that any ancestor of a model's weights has trained on is never validated on."""

import shutil
import tempfile
from collections import defaultdict
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
from helpers import load_test_config, run_training, write_config, write_image_directory, write_table, write_table_config
from hypothesis import example, given, settings
from hypothesis import strategies as st

from trainer_cli import Model
from trainer_cli.builders.runner import build_runner
from trainer_cli.data.batch import MEMBER_KEY
from trainer_cli.data.splits import NO_FOLD, Population
from trainer_cli.data.training_row_hashes import TrainingRowHashes, count_trained_rows, encode_array
from trainer_cli.errors import InputError

FEATURES = np.random.default_rng(0).normal(size=(2, 400)).round(5)
LABELS = np.random.default_rng(1).choice(["a", "b"], 400)
DATA_CHANGES = (
    "append",
    "shuffle",
    "drop",
    "restore",
    "seed",
    "columns",
    "hold_out_nothing",
    "fraction",
    "folds",
    "refit",
)


def write_table_rows(rows, path="t.csv", edited_rows=()):
    first_feature = FEATURES[0, rows] + 0.001 * np.isin(rows, edited_rows)
    write_table(path, first=first_feature, second=FEATURES[1, rows], day=rows, y=LABELS[rows])


def collect_rows_by_fold(loader, file_rows):
    rows_by_fold = defaultdict(set)
    for batch in loader or ():
        fold_indices = batch[MEMBER_KEY].tolist() if MEMBER_KEY in batch else [None] * len(batch["id"])
        for fold_index, row in zip(fold_indices, file_rows[batch["id"].numpy()].tolist(), strict=True):
            rows_by_fold[fold_index].add(row)
    return rows_by_fold


class Lineage:
    """Trains a sequence of runs, and tracks the rows that each fold model has received from its loaders."""

    def __init__(self, split):
        self.file_rows = np.arange(60)
        self.row_count = 60
        self.edited_rows = []
        self.overrides = {"data.split": split, "data.val_fraction": 0.25, "model.hidden": [2]}
        self.trained_rows = defaultdict(set)
        self.refitted_rows = {}  # Only a model that starts from the refitted one inherits these.
        self.generation = 0
        self.run_directory = None
        self.initial_path = None

    def change_data(self, change):
        if change == "append":
            self.file_rows = np.append(self.file_rows, np.arange(self.row_count, self.row_count + 25))
            self.row_count += 25
        elif change == "shuffle":
            self.file_rows = np.random.default_rng(self.generation).permutation(self.file_rows)
        elif change == "drop":
            self.file_rows = self.file_rows[len(self.file_rows) // 3 :]
        elif change == "edit":
            self.edited_rows = self.file_rows[self.file_rows % 3 == 2]
        elif change == "edit_all":
            self.edited_rows = self.file_rows
        elif change == "restore":
            self.file_rows = np.arange(self.row_count)
        else:
            self.overrides |= {
                "seed": {"train.seed": self.generation},
                "columns": {"data.train.columns.second": "ignore", "train.missing_parameters": "rand"},
                "hold_out_nothing": {"data.val_fraction": "null", "data.folds": "null"},
                "fraction": {"data.val_fraction": 0.4, "data.folds": "null"},
                "refit": {"train.refit": "true"},
                "folds": {"data.val_fraction": "null", "data.folds": 2},
            }[change]

    def _get_final_model_path(self):
        if self.run_directory is None:
            return None
        return self.run_directory if self.refitted_rows else f"{self.run_directory}/last"

    def train_and_check(self, start_mode):
        """Train one epoch, and return whether the run was accepted."""
        self.generation += 1
        write_table_rows(self.file_rows, edited_rows=self.edited_rows)
        run_directory = self.run_directory if start_mode == "resume" else f"run{self.generation}"
        initial_path = self.initial_path if start_mode == "resume" else self._get_final_model_path()
        if start_mode == "bundle":
            Model.load(initial_path).export(f"{run_directory}.bundle")
            initial_path = f"{run_directory}.bundle"
        overrides = self.overrides | {
            "train.save_dir": run_directory,
            "train.init_model_path": initial_path or "null",
            "train.num_passes": self.generation if start_mode == "resume" else 1,
        }
        config = load_test_config(*(f"{key}={value}" for key, value in overrides.items()))
        try:
            runner = build_runner(config, allow_changes=True)
        except InputError:
            return False
        train_loader = runner.train_dataloader
        validation_loader = runner.val_dataloader
        runner.train()
        inherited_rows = {} if start_mode == "resume" else self.refitted_rows
        for fold_index, rows in [*collect_rows_by_fold(train_loader, self.file_rows).items(), *inherited_rows.items()]:
            self.trained_rows[fold_index] |= rows
        for fold_index, rows in collect_rows_by_fold(validation_loader, self.file_rows).items():
            assert not rows & (self.trained_rows[fold_index] | self.trained_rows[None])
        if config.train.refit:
            self.refitted_rows = collect_rows_by_fold(runner.train_dataloader, self.file_rows)
        self.run_directory = run_directory
        self.initial_path = initial_path
        return True


@settings(max_examples=3, deadline=None)
@given(
    split=st.sampled_from(["random", "stratified", "{time: day}"]),
    steps=st.lists(
        st.tuples(st.sampled_from(DATA_CHANGES), st.sampled_from(["resume", "fine_tune", "bundle"])),
        min_size=2,
        max_size=3,
    ),
)
@example("random", [("drop", "fine_tune"), ("restore", "resume"), ("seed", "bundle")])
@example("random", [("folds", "fine_tune"), ("drop", "resume"), ("restore", "fine_tune")])
@example("random", [("refit", "resume"), ("seed", "bundle"), ("shuffle", "fine_tune"), ("append", "fine_tune")])
@example("random", [("folds", "fine_tune"), ("refit", "resume"), ("append", "fine_tune")])
@example("{time: day}", [("hold_out_nothing", "resume"), ("fraction", "fine_tune")])
def test_validation_rows_are_disjoint_from_all_ancestors_training_rows(split, steps):
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_table_config(source={"columns": {"day": "number"}})
        lineage = Lineage(split)
        assert lineage.train_and_check("new")
        for change, start_mode in steps:
            lineage.change_data(change)
            lineage.train_and_check(start_mode)


@pytest.mark.parametrize(
    ("split", "changes", "start"),
    [
        ("stratified", ["append"], "resume"),
        ("{time: day}", ["append"], "resume"),
        ("random", ["seed"], "resume"),
        ("random", ["columns", "shuffle"], "fine_tune"),
        ("stratified", [], "bundle"),
        ("random", ["edit", "drop", "append"], "resume"),
        ("random", ["edit_all", "append", "seed"], "fine_tune"),
    ],
)
def test_run_continues_when_unseen_rows_can_be_identified(split, changes, start):
    write_table_config(source={"columns": {"day": "number"}})
    lineage = Lineage(split)
    lineage.train_and_check("new")
    for change in changes:
        lineage.change_data(change)
    assert lineage.train_and_check(start)


def test_descendant_of_a_refitted_model_validates_on_the_appended_rows():
    write_table_config(source={"columns": {"day": "number"}})
    lineage = Lineage("{time: day}")
    lineage.change_data("refit")
    lineage.train_and_check("new")
    assert not lineage.train_and_check("fine_tune")
    lineage.change_data("append")
    assert lineage.train_and_check("fine_tune")


def test_run_without_validation_split_cannot_be_validated_on_its_data(cli):
    write_table_rows(np.arange(60))
    write_table_config()
    run_training("train.num_passes=1", "data.val_fraction=null")
    error = cli("train", "--init-model-path=run", "--save-dir=next", "data.val_fraction=0.3", code=2).err
    assert "trained on 60 of the 60 rows" in error


def test_bundle_on_other_data_needs_declaration_that_it_is_unseen(cli):
    write_table_rows(np.arange(60))
    write_table_config()
    run_training("train.num_passes=1")
    Model.load("run").export("model.bundle")
    command = ["train", "--init-model-path=model.bundle", "--save-dir=next", "--num-passes=1"]
    cli(*command, "train.seed=1", "train.data_is_unseen=true", code=2)
    write_table_rows(np.arange(60, 120))
    assert "train.data_is_unseen: true" in cli(*command, code=2).err
    cli(*command, "train.data_is_unseen=true")


def write_explicit_split(training_rows, validation_rows):
    write_table_rows(training_rows)
    write_table_rows(validation_rows, "val.csv")
    return ["data.val_fraction=null", "data.val={type: table, path: val.csv, target: y}", "train.num_passes=1"]


@pytest.mark.parametrize("initial_path", ["run", "run/last/model.safetensors"])
def test_validation_source_with_rows_of_an_ancestor_is_rejected(cli, initial_path):
    write_table_config()
    run_training(*write_explicit_split(np.arange(60), np.arange(60, 100)))
    command = ["train", "--config=trainer.yaml", f"--init-model-path={initial_path}", "--save-dir=next"]
    error = cli(*command, *write_explicit_split(np.arange(100, 160), np.arange(50, 90)), code=2).err
    assert "has trained on 10 of the 40 rows of data.val" in error
    assert "inflated" not in cli(*command, *write_explicit_split(np.arange(100, 160), np.arange(60, 90))).err


def test_weights_file_of_a_checkpoint_excludes_its_training_rows_from_validation():
    write_table_rows(np.arange(60))
    write_table_config()
    expected = run_training("train.num_passes=1").val_dataloader.rows
    overrides = ["train.init_model_path=run/last/model.safetensors", "train.save_dir=next", "train.seed=1"]
    assert build_runner(load_test_config(*overrides)).val_dataloader.rows.equal(expected)


def test_weights_without_record_are_logged_as_unchecked(cli):
    write_table_rows(np.arange(60))
    write_table_config()
    run_training("train.num_passes=1")
    shutil.copy("run/last/model.safetensors", "weights.safetensors")
    command = ["train", "--config=trainer.yaml", "--init-model-path=weights.safetensors", "--save-dir=next"]
    assert "has no record of its training rows" in cli(*command, "--num-passes=1").err


def test_renamed_training_images_in_validation_source_are_counted(cli):
    write_image_directory(Path("train"))
    for index, file in enumerate(sorted(Path("train").rglob("*.png"))):
        Path("val", file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, Path("val", file.parent.name, f"copy-{index}.png"))
    sources = {split: {"type": "image_folder", "path": split, "size": 8} for split in ("train", "val")}
    write_config(train={"save_dir": "run", "num_passes": 1}, model="mlp", data=sources)
    assert "18 of the 18 rows of data.val are also training rows" in cli("train", code=2).err


def test_overlap_of_validation_and_training_sources_is_reported(cli):
    write_table_config()
    overrides = write_explicit_split(np.arange(60), np.arange(50, 90))
    assert "train.allow: [training_overlap]" in cli("train", *overrides, code=2).err
    output = cli("train", *overrides, "train.allow=[training_overlap]").err
    assert "10 of the 40 rows of data.val are also training rows" in output


def get_held_out_rows(*overrides):
    return build_runner(load_test_config(*overrides)).val_dataloader.get_first_batch(1000)["id"]


@pytest.mark.parametrize("column_count", [2, 7])
def test_edited_and_moved_rows_keep_their_split_over_two_generations(column_count):
    generator = np.random.default_rng(column_count)
    features = generator.normal(size=(column_count, 80)).round(4)

    def write_rows_in_order(order):
        write_table(**{f"x{index}": values[order] for index, values in enumerate(features)}, y=LABELS[order])

    write_table_config()
    write_rows_in_order(np.arange(80))
    expected = set(get_held_out_rows().tolist())
    run_training("train.num_passes=1")
    write_rows_in_order(np.arange(40))
    run_training("train.num_passes=1", init_model_path="run", save_dir="second")
    features[generator.integers(column_count, size=80), np.arange(80)] += 1
    order = generator.permutation(80)
    write_rows_in_order(order)
    assert set(order[get_held_out_rows("train.init_model_path=second", "train.save_dir=third")].tolist()) == expected


def test_rounded_and_moved_rows_keep_their_split():
    features = np.random.default_rng(0).normal(size=(4, 80))
    write_table_config()
    write_table(**{f"x{index}": values for index, values in enumerate(features)}, y=LABELS[:80])
    expected = set(get_held_out_rows().tolist())
    run_training("train.num_passes=1")
    order = features[0].argsort()
    write_table(**{f"x{index}": values[order].round(3) for index, values in enumerate(features)}, y=LABELS[order])
    assert set(order[get_held_out_rows("train.init_model_path=run", "train.save_dir=next")].tolist()) == expected


@pytest.mark.parametrize("prefix", ["photo-", ""])
def test_renamed_images_of_an_ancestor_are_recognized(cli, prefix):
    write_image_directory(Path("train"))
    data = {"train": {"type": "image_folder", "path": "train", "size": 8}, "val_fraction": 0.34}
    write_config(train={"save_dir": "run", "num_passes": 1}, model="mlp", data=data)
    expected = {Path("train", name).read_bytes() for name in get_held_out_rows()}
    run_training()
    contents = {file: file.read_bytes() for file in Path("train").rglob("*.png")}
    for file in contents:
        file.unlink()
    for file, content in contents.items():
        file.with_name(f"{prefix}{5 - int(file.stem)}.png").write_bytes(content)
    overrides = ["train.init_model_path=run", "train.save_dir=next"]
    assert {Path("train", name).read_bytes() for name in get_held_out_rows(*overrides)} == expected
    overrides += ["data.val_fraction=null", "data.val={type: image_folder, path: train, size: 8}"]
    assert "has trained on 12 of the 18 rows" in cli("train", *overrides, code=2).err


@pytest.mark.parametrize("distinct_count", [4, 200, 2000])
def test_coincidental_duplicates_are_not_counted_as_training_rows(distinct_count):
    hashes = np.random.default_rng(0).integers(distinct_count, size=600).astype(np.uint64) << np.uint64(32)
    record = encode_array(TrainingRowHashes.from_hashes(hashes[:400], np.full(400, NO_FOLD)).records)
    assert not count_trained_rows(record, None, Population(200, row_hashes=lambda: hashes[400:]), has_folds=False)


def test_dataset_without_content_hashes_is_tracked_by_index(cli):
    Path("numbers_dataset.py").write_text(
        "import torch\n"
        "def build(count):\n"
        "    return torch.utils.data.TensorDataset(torch.arange(count * 1.0)[:, None], torch.arange(count) % 2)\n"
    )
    write_config(
        imports=["numbers_dataset.py"],
        train={"save_dir": "run", "num_passes": 1},
        model="mlp",
        data={"train": {"type": "numbers_dataset.build", "count": 40}, "val_fraction": 0.25},
    )
    expected = run_training().val_dataloader.rows
    assert build_runner(
        load_test_config("train.seed=1", "train.num_passes=2"), allow_changes=True
    ).val_dataloader.rows.equal(expected)
    assert "data.val_fraction: null" in cli("train", "data.train.count=50", "--allow-changes", code=2).err


def test_evaluation_on_new_rows_of_training_groups_warns_with_group_column(cli):
    patients = np.arange(120) % 30
    write_table(patient=[f"p{index}" for index in patients], age=FEATURES[0, patients], y=LABELS[:120])
    write_table("new.csv", patient=[f"p{index}" for index in patients], age=FEATURES[0, patients], y=LABELS[120:240])
    write_table("other.csv", patient=[f"q{index}" for index in patients], age=FEATURES[1, patients], y=LABELS[:120])
    write_table_config(split={"group": "patient"})
    run_training("train.num_passes=1")
    warning = cli("eval", "--init-model-path=run", "--input=new.csv").err
    assert "of the 120 rows in new.csv belong to groups of 'patient'" in warning
    assert "trained on" not in cli("eval", "--init-model-path=run", "--input=other.csv").err


@pytest.mark.parametrize("layer", ["ENCODER", "wrap_weight()"])
def test_folds_reject_parameters_shared_between_fold_models(cli, mlp_config, layer):
    Path("shared_encoder.py").write_text(
        "from torch import nn\n"
        "ENCODER = nn.Linear(5, 4)\n"
        "def wrap_weight():\n"
        "    layer = nn.Linear(5, 4)\n"
        "    layer.weight = nn.Parameter(ENCODER.weight.data)\n"
        "    return layer\n"
        f"def build():\n    return nn.Sequential({layer}, nn.Linear(4, 3))\n"
    )
    overrides = [
        "imports=[shared_encoder.py]",
        "model={type: shared_encoder.build}",
        "data={val_fraction: null, folds: 2}",
    ]
    assert "share the parameter '0.weight'" in cli("train", *overrides, code=2).err
    cli("train", *overrides, "train.freeze=['0']", "--num-passes=1")
