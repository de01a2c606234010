"""`POST /predict` returns what `trainer predict` writes, for each model type and input type."""

import base64
import io
import json
from pathlib import Path

import jsonschema
import numpy as np
import pytest
from helpers import REPOSITORY_ROOT, read_rows, write_config, write_image_directory, write_table, write_table_config
from PIL import Image
from serving_helpers import assert_same_rows, predict_with_cli, run_server
from stored_runs import copy_stored_project

from trainer_cli.data import item_formats

FIXTURES = REPOSITORY_ROOT / "tests/format_2"
SEQUENCE_CODE = """
import torch
from torch import nn

class Words(torch.utils.data.Dataset):
    def __len__(self): return 8
    def __getitem__(self, index): return "ab"[index % 2] * (index + 1), index % 2

def collate_words(items):
    words = [item if isinstance(item, str) else item[0] for item in items]
    batch = {"input": torch.tensor([[float(word.count("a")), float(len(word))] for word in words])}
    return batch if isinstance(items[0], str) else batch | {"target": torch.tensor([item[1] for item in items])}

class Pairs(Words):
    def __getitem__(self, index): return torch.tensor([index / 8]), torch.tensor([index % 3, 1]), index % 2

class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.EmbeddingBag(3, 2)
    def forward(self, scale, ids): return scale * self.embedding(ids)
"""


def encode_file(path):
    return base64.b64encode(Path(path).read_bytes()).decode()


def read_table_items(path):
    return read_rows(path) if path.endswith(".csv") else list(map(json.loads, Path(path).read_text().splitlines()))


@pytest.mark.parametrize(
    ("case", "path", "options"),
    [
        ("table_classification", "new.csv", {"probabilities": True}),
        ("table_regression", "new.csv", {"interval": 0.8}),
        ("multi_label", "new.csv", {}),
        ("table_shards", "new.jsonl", {}),
        ("text_classifier", "new.csv", {}),
    ],
)
def test_table_rows_equal_trainer_predict_and_match_the_schema(cli, case, path, options):
    copy_stored_project(FIXTURES / case)
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    with run_server() as server:
        rows = server.predict(read_table_items(path), **options)
        operation = server.client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    assert_same_rows(rows, predict_with_cli(cli, "--input", path, *flags))
    jsonschema.validate({"predictions": rows}, operation["responses"]["200"]["content"]["application/json"]["schema"])


def test_arrays_equal_trainer_predict(cli):
    copy_stored_project(FIXTURES / "cnn")
    with run_server() as server:
        rows = server.predict(np.load("new.npy").tolist())
    assert_same_rows(rows, predict_with_cli(cli, "--input=new.npy"))


def test_bundle_is_served_and_schema_lists_its_columns():
    copy_stored_project(FIXTURES / "table_classification")
    with run_server("model.bundle") as server:
        inputs_schema = server.client.get("/openapi.json").json()["components"]["schemas"]["PredictRequest"]
        inputs_schema = inputs_schema["properties"]["inputs"]
        assert inputs_schema["items"]["required"] == list(server.model.model_context.data.spec.inputs)
        assert len(server.predict(inputs_schema["examples"][0])) == 1


def test_bundle_is_served_from_a_url(cli, s3):
    copy_stored_project(FIXTURES / "mlp")
    cli("export", "--init-model-path=run", "--output", f"{s3.url}/model.bundle")
    with run_server(f"{s3.url}/model.bundle") as server:
        assert_same_rows(server.predict(np.load("new.npy").tolist()), predict_with_cli(cli, "--input=new.npy"))


def test_images_as_base64_data_url_and_raw_body_equal_trainer_predict(cli):
    copy_stored_project(FIXTURES / "image_folder")
    path = min(Path("photos").rglob("*.png"))
    expected_rows = predict_with_cli(cli, "--input", path, "--probabilities")
    with run_server() as server:
        for item in (encode_file(path), f"data:image/png;base64,{encode_file(path)}"):
            assert_same_rows(server.predict([item], probabilities=True), expected_rows)
        headers = {"content-type": "image/png"}
        response = server.client.post("/predict?probabilities=true", content=path.read_bytes(), headers=headers)
    assert_same_rows(response.json()["predictions"], expected_rows)


def test_invalid_images_are_rejected_at_their_index(monkeypatch):
    copy_stored_project(FIXTURES / "image_folder")
    path = min(Path("photos").rglob("*.png")).resolve()
    image = encode_file(path)
    truncated_image = base64.b64encode(path.read_bytes()[:60]).decode()
    with run_server() as server:
        for item in (
            str(path),
            path.as_uri(),
            f"{server.url}/health",
            {"bytes": None, "path": str(path)},
            truncated_image,
        ):
            assert server.post_invalid({"inputs": [image, item, image]})["param"] == "inputs[1]"
        assert server.read_metric("trainer_requests_total", route="/health") == 0
        monkeypatch.setattr(item_formats, "MAX_REQUEST_PIXELS", np.prod(Image.open(path).size))
        assert server.post_invalid({"inputs": [image, image]}, 413)["param"] == "inputs[1]"


def test_image_column_accepts_bytes_and_rejects_paths(cli):
    copy_stored_project(FIXTURES / "table_multimodal")
    items = read_rows("new.csv")
    paths = [Path("photos", item["file"]).resolve() for item in items]
    with run_server() as server:
        rows = server.predict([item | {"file": encode_file(path)} for item, path in zip(items, paths, strict=True)])
        for value in (items[0]["file"], str(paths[0]), {"bytes": None, "path": str(paths[0])}):
            assert server.post_invalid({"inputs": [items[0] | {"file": value}]})["param"] == "inputs[0].file"
        server.post_invalid({"inputs": [items[0] | {"file": encode_file(paths[0]), "File": str(paths[0])}]})
    assert_same_rows(rows, predict_with_cli(cli, "--input=new.csv"))


def test_table_with_only_an_image_column_accepts_rows_and_unwrapped_images(cli):
    write_image_directory("photos", per_class=3)
    paths = sorted(Path("photos").rglob("*.png"))
    write_table(file=paths, y=[path.parent.name for path in paths])
    write_table_config(source={"columns": {"file": {"kind": "image", "size": 8}}})
    cli("train", "model={type: cnn, channels: [2]}", "--num-passes=1")
    with run_server() as server:
        rows = server.predict([{"file": encode_file(paths[0])}, *map(encode_file, paths[1:])])
    assert_same_rows(rows, predict_with_cli(cli, "--input=t.csv"))


def test_mask_is_the_png_that_trainer_predict_writes(cli):
    copy_stored_project(FIXTURES / "masks")
    path = min(Path("cells/images").iterdir())
    cli("predict", "--init-model-path=run", "--input", path, "--output=masks")
    with run_server() as server:
        (row,) = server.predict([encode_file(path)])
    mask = Image.open(io.BytesIO(base64.b64decode(row["prediction"])))
    assert np.array_equal(mask, Image.open(next(Path("masks").iterdir())))


def train_custom_model(cli, model, data):
    Path("serving_code.py").write_text(SEQUENCE_CODE)
    write_config(imports=["serving_code.py"], train={"save_dir": "run", "num_passes": 1}, model=model, data=data)
    cli("train")


def test_custom_model_accepts_named_inputs_and_rejects_an_invalid_index(cli):
    train_custom_model(cli, "serving_code.TwoInputs", {"train": "serving_code.Pairs", "test": "serving_code.Pairs"})
    items = [{"input_0": [index / 8 if index else 0], "input_1": [index % 3, 1.0]} for index in range(8)]
    with run_server(trust_code=True) as server:
        assert_same_rows(server.predict(items), predict_with_cli(cli, "--split=test", "--trust-code"))
        error = server.post_invalid({"inputs": [items[0], {"input_0": [1], "input_1": [7, 1]}]})
    assert error["param"] == "inputs[1]"


def test_items_of_different_lengths_in_one_request_equal_their_separate_responses(cli):
    train_custom_model(cli, "serving_code.TwoInputs", {"train": "serving_code.Pairs"})
    items = [{"input_0": [1], "input_1": ids} for ids in ([1, 2], [0], [2, 2, 1])]
    with run_server(trust_code=True) as server:
        expected = [server.predict([item])[0]["confidence"] for item in items]
        assert [row["confidence"] for row in server.predict(items)] == expected


def test_custom_code_receives_strings_only_with_allow_strings(cli):
    model = {"type": "torch.nn.Linear", "in_features": 2, "out_features": 2}
    train_custom_model(cli, model, {"train": "serving_code.Words", "collate": "serving_code.collate_words"})
    with run_server(trust_code=True) as server:
        assert "--allow-strings" in server.post_invalid({"inputs": ["aa"]})["message"]
    with run_server(trust_code=True, allow_strings=True) as server:
        assert len(server.predict(["aa", "b"])) == 2
