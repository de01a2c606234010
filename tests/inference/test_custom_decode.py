"""The output files for the values that a custom task's `decode` may return."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import read_rows
from torch.nn import functional

from trainer_cli import ClassLabels, Model, Task
from trainer_cli.data.encoders.multi_label import MultiLabelEncoder
from trainer_cli.data.schema import DataSpec
from trainer_cli.errors import InputError
from trainer_cli.inference.export.description import build_description
from trainer_cli.inference.prediction.writers import write_columns
from trainer_cli.tasks.classification import Classification

DECODERS = {
    "tensor": lambda scores: {"prediction": scores},
    "array": lambda scores: {"prediction": scores.numpy()},
    "list_of_tensors": lambda scores: {"prediction": list(scores)},
    "list_of_numpy_scalars": lambda scores: {"prediction": list(scores.numpy())},
    "reordered": lambda scores: dict(
        sorted({"prediction": scores, "negated": -scores}.items(), reverse=len(scores) < 100)
    ),
    "list": lambda scores: scores.tolist(),
    "scalar": lambda scores: {"prediction": scores.mean()},
    "renamed": lambda scores: {"prediction": scores, f"score_{len(scores)}": scores},
    "no_prediction": lambda scores: {"score": scores},
}
ROW_COUNT = 4099  # The last batch is shorter than 100 rows, and the others are longer.


class ScoringTask(Task):
    target_kind = "classes"

    def __init__(self, decoder: str = "tensor"):
        super().__init__()
        self.decoder = decoder

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch["target"])

    def decode(self, outputs, probabilities=False):
        return DECODERS[self.decoder](outputs[:, 0])


@pytest.fixture
def predict(cli, mlp_config):
    inputs = np.random.default_rng(0).normal(size=(ROW_COUNT, 5)).astype(np.float32)
    np.save("new.npy", inputs)

    def run_prediction(decoder, output_path, code=0):
        cli("train", f"task={{type: {__name__}.ScoringTask, decoder: {decoder}}}", "--num-passes=1")
        return cli("predict", "--input=new.npy", f"--output={output_path}", code=code).err

    return run_prediction


@pytest.mark.parametrize("decoder", ["tensor", "array", "list_of_tensors", "list_of_numpy_scalars", "reordered"])
def test_every_format_has_the_exact_values(predict, decoder):
    for suffix in ("csv", "jsonl", "npy"):
        predict(decoder, f"scores.{suffix}")
    expected_scores = np.asarray(Model.load("run", trust_code=True).predict(np.load("new.npy")))[:, 0]
    csv_scores = [float(row["prediction"]) for row in read_rows("scores.csv")]
    np.testing.assert_allclose(csv_scores, expected_scores, atol=1e-6)
    assert [json.loads(line)["prediction"] for line in Path("scores.jsonl").read_text().splitlines()] == csv_scores
    assert np.load("scores.npy").tolist() == csv_scores


@pytest.mark.parametrize(
    ("decoder", "message"),
    [
        ("list", "`decode` returned a list"),
        ("scalar", "a float for the column `prediction`"),
        ("renamed", "'score_3'] for another"),
        ("no_prediction", "no `prediction`"),
    ],
)
def test_invalid_columns_are_rejected(predict, decoder, message):
    assert message in predict(decoder, "scores.npy", code=2)
    assert not Path("scores.npy").exists()


@pytest.mark.parametrize(
    "chunks", [[[1, 2], [0.5]], [["a"], ["longer"]], [[1.5, None]], [[1.5, "a"]], [[[1], [1, 2], [3]]]]
)
def test_npy_rejects_values_that_one_array_cannot_store(chunks):
    with pytest.raises(InputError, match=r"must be a \.jsonl file"):
        write_columns([{"prediction": rows} for rows in chunks], Path("scores.npy"))


def test_npy_stores_classes_of_mixed_types_as_strings():
    spec = DataSpec(targets={"target": ClassLabels(classes=[1, "other"])})
    write_columns([{"prediction": [1]}, {"prediction": ["other", 1]}], Path("labels.npy"), spec)
    assert np.load("labels.npy").tolist() == ["1", "other", "1"]


def test_csv_escapes_a_formula_after_a_number():
    write_columns([{"prediction": [0.5, "=1+1"]}], Path("scores.csv"))
    assert [row["prediction"] for row in read_rows("scores.csv")] == ["0.5", "'=1+1"]


def test_multi_label_model_may_return_other_values():
    spec = DataSpec(targets={"target": MultiLabelEncoder(tags=["cat", "dog"])})
    write_columns([{"prediction": ["cat"]}], Path("labels.csv"), spec)
    assert read_rows("labels.csv") == [{"prediction": "cat"}]
    write_columns([{"prediction": [[0.25, 0.5]]}], Path("scores.npy"), spec)
    assert np.load("scores.npy").tolist() == [[0.25, 0.5]]


class AlwaysFirstClass(Classification):
    def decode(self, outputs, probabilities=False):
        return {"prediction": [0] * len(outputs)}


def test_exports_do_not_apply_the_base_class_decoding(mlp_config):
    Path("table.csv").write_text("size,label\n" + "".join(f"{index / 7},{index % 2}\n" for index in range(40)))
    table_settings = ["data.train={type: table, path: table.csv, target: label}", "data.test=null"]
    assert "decoding" in build_description(Model.from_config("trainer.yaml", table_settings)._loaded_model)
    model = Model.from_config("trainer.yaml", [*table_settings, f"task={__name__}.AlwaysFirstClass"])
    assert "decoding" not in build_description(model._loaded_model)
    with pytest.raises(InputError, match="the decoding of the task AlwaysFirstClass"):
        model.export("model.onnx", raw=True)
