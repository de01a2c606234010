"""A resume detects changed streams, files and code, and nothing else."""

import ast
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import build_test_runner, write_config

from trainer_cli.data.sources.paths import find_files
from trainer_cli.errors import InputError
from trainer_cli.utils import user_code
from trainer_cli.utils.digests import digest_bytes

DATASETS_SOURCE = """
import random, numpy as np, torch
ORDER = list(range(32))
ENTROPY_ORDER = np.random.default_rng().permutation(32)
def create_sample(index): return torch.full((5,), index / 32), int(index % 3)
def unseeded(): return map(create_sample, np.random.default_rng().permutation(32))
def unseeded_at_import(): return map(create_sample, ENTROPY_ORDER)
def shuffles_global():
    random.shuffle(ORDER)
    yield from map(create_sample, ORDER)
class Logs(torch.utils.data.Dataset):
    def __init__(self, log_path: str, writes: bool = False):
        self.log_path = log_path
        self.writes = writes
    def __len__(self): return 32
    def __getitem__(self, index):
        if self.writes:
            with open(self.log_path, "a") as file: file.write("read")
        return create_sample(index)
"""


@pytest.fixture
def train(cli):
    """Return a function that trains with a fresh copy of the datasets' module, as a new process does."""
    Path("generated_datasets.py").write_text(DATASETS_SOURCE)
    write_config(imports=["generated_datasets.py"], train={"save_dir": "run", "num_passes": 3}, data={"batch_size": 16})

    def run_command(*arguments, code=0):
        sys.modules.pop("generated_datasets", None)
        return cli("train", "model=mlp", *arguments, code=code)

    return run_command


@pytest.mark.parametrize("name", ["unseeded", "unseeded_at_import", "shuffles_global"])
def test_irreproducible_stream_cannot_resume_between_epochs(train, name):
    train(f"data.train=generated_datasets.{name}", "--num-passes=1")
    assert "yields different samples" in train(f"data.train=generated_datasets.{name}", code=2).err


def test_changed_input_is_detected_although_its_option_is_named_like_an_output(train):
    Path("events.txt").write_text("a")
    source = "data.train={type: generated_datasets.Logs, log_path: events.txt}"
    train(source, "train.max_steps=1")
    Path("events.txt").write_text("b")
    assert "data.train.log_path: the contents have changed" in train(source, code=2).err


def test_file_that_the_dataset_writes_is_not_a_change(train):
    Path("events.txt").write_text("a")
    for step_count in (1, 2, 3):
        train(
            "data.train={type: generated_datasets.Logs, log_path: events.txt, writes: true}",
            f"train.max_steps={step_count}",
        )


@pytest.mark.parametrize("cursor_length", [3, 2], ids=["current", "format_2"])
def test_shard_row_ids_continue_after_resume(cursor_length):
    Path("parts").mkdir()
    for shard_index, values in enumerate(np.random.default_rng(0).normal(size=(4, 20))):
        lines = [json.dumps({"x": value, "label": "ab"[int(value > 0)]}) for value in values]
        Path(f"parts/{shard_index}.jsonl").write_text("\n".join(lines))
    source = {"type": "shards", "path": "parts", "target": "label", "mix": 1}
    write_config(train={"save_dir": "run"}, model="mlp", data={"train": source, "batch_size": 16})
    loader = build_test_runner().train_dataloader
    batches = loader.continue_epoch(0)
    for _ in range(3):
        next(batches)
    state = loader.state_dict()
    expected_ids = [loaded_batch.batch["id"].tolist() for loaded_batch in batches]
    loader.load_state_dict(state | {"cursor": state["cursor"][:cursor_length]})
    assert [loaded_batch.batch["id"].tolist() for loaded_batch in loader.continue_epoch(0)] == expected_ids


def test_broken_symlink_among_data_files_is_an_error():
    Path("parts").mkdir()
    Path("parts/0.jsonl").write_text("{}")
    Path("parts/1.jsonl").symlink_to("missing.jsonl")
    with pytest.raises(InputError, match=r"1\.jsonl is a symlink to missing\.jsonl"):
        find_files(Path("parts"))


def test_normalized_source_does_not_depend_on_python_version(monkeypatch):
    source = b"def scale(x, *, by=None):\n    for a, b in x: yield f'{a[\"k\"]:>{b}} of' f'{b!r}', u'\\xe9', 0\n"
    normalized_source = user_code.normalize_source.__wrapped__(source)
    assert digest_bytes(normalized_source) == "d055b7dd1416225056eae72839172607"
    tree = ast.parse(source)
    tree.body[0]._fields = (*{*ast.FunctionDef._fields, "type_params"},)  # As in Python 3.12.
    tree.body[0].type_params = []
    for node in ast.walk(tree):
        if isinstance(node, ast.JoinedStr):
            node.values.append(ast.Constant(""))
    monkeypatch.setattr(user_code, "parse_without_docstrings", lambda source: tree)
    assert user_code.normalize_source.__wrapped__(source) == normalized_source


def test_package_installed_with_target_is_not_user_code(tmp_path):
    (tmp_path / "library-1.0.dist-info").mkdir()
    (tmp_path / "library-1.0.dist-info/RECORD").write_text("library/model.py,sha256=abc,10\n")
    user_code._list_installed_files.cache_clear()
    assert not user_code.is_user_file(str(tmp_path / "library/model.py"))
    assert user_code.is_user_file(str(tmp_path / "project.py"))
