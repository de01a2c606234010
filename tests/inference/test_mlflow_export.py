"""`export --format mlflow`, and the model that the `mlflow` hook logs."""

import base64
import json
import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path
from urllib.parse import urlparse

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    generate_customer_rows,
    predict_columns,
    run_training,
    write_config,
    write_image_directory,
    write_rows,
    write_table,
    write_table_config,
)
from mlflow.pyfunc.scoring_server import invocations
from PIL import Image
from tiny_language import build_messages, write_chat_config, write_model

from trainer_cli import InputError, Model
from trainer_cli.config.migrations import add_missing_keys
from trainer_cli.inference.export.mlflow.pyfunc import PyfuncModel

CUSTOM_FILES = {
    "lib/__init__.py": "",
    "lib/layers.py": "import scipy\nfrom torch import nn\n\nActivation = nn.Tanh\n",
    "lib/scaling.py": "FACTOR = 3\n",
    "code/shipped_net.py": """
from pathlib import Path

from lib.layers import Activation
from torch import nn


class Net(nn.Sequential):
    def __init__(self, width_file: Path):
        width = int(width_file.read_text())
        super().__init__(nn.Linear(5, width), Activation(), nn.Linear(width, 3))

    def forward(self, inputs):
        from lib.scaling import FACTOR

        return super().forward(inputs) * FACTOR
""",
    "width.txt": "7",
}
LOAD_SCRIPT = """
import sys, mlflow, numpy
predictions = mlflow.pyfunc.load_model("exported").predict(numpy.load("test.npz")["input"])
print(sys.modules["trainer_cli"].__file__)
print(predictions.to_json(orient="columns"))
"""


find_distributions_once = cache(metadata.packages_distributions)  # It reads the file list of each installed package.


@pytest.fixture(autouse=True)
def clear_loaded_user_modules(monkeypatch):
    """The requirements include the imports of all user code in the process, which other tests have loaded."""
    monkeypatch.setattr("trainer_cli.utils.user_code._loaded_files_by_module", {})


@pytest.fixture(autouse=True)
def isolate_import_state(monkeypatch):
    monkeypatch.setattr(metadata, "packages_distributions", find_distributions_once)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("shipped_net", "lib", "lib.layers", "lib.scaling"):
        sys.modules.pop(name, None)


def export_run():
    Model.load("run", trust_code=True).export("exported", "mlflow")


@pytest.fixture
def table_model(shared_directory):
    def train_and_export():
        write_rows("t.csv", [row[1:] for row in generate_customer_rows()])
        write_table_config(target="label")
        run_training("train.num_passes=2")
        export_run()

    shared_directory("mlflow_table", train_and_export)
    return mlflow.pyfunc.load_model("exported")


@pytest.fixture
def image_paths(shared_directory):
    def train_and_export():
        write_image_directory("photos", per_class=3)
        write_config(
            train={"save_dir": "run", "num_passes": 1},
            model={"type": "cnn", "channels": [4]},
            data={"train": {"type": "image_folder", "path": "photos", "size": 8}},
        )
        run_training()
        export_run()

    shared_directory("mlflow_images", train_and_export)
    return sorted(Path("photos").glob("*/0.png"))


@pytest.fixture
def custom_run(mlp_config):
    for name, text in CUSTOM_FILES.items():
        Path("project", name).parent.mkdir(parents=True, exist_ok=True)
        Path("project", name).write_text(text)
    sys.path.append(str(Path("project").resolve()))
    model = "model={type: shipped_net.Net, width_file: project/width.txt}"
    run_training("imports=[project/code/shipped_net.py]", model, "train.num_passes=1")


def send_request(model, **body):
    """Return the predictions of MLflow's scoring server for a JSON request."""
    response = invocations(json.dumps(body), "application/json", model, model.metadata.get_input_schema())
    return pd.DataFrame(json.loads(response.response)["predictions"])


def read_requirement_names():
    return {line.partition("==")[0].lower() for line in Path("exported/requirements.txt").read_text().splitlines()}


def test_table_predictions_equal_those_of_predict(cli, table_model):
    expected = predict_columns(cli, "t.csv", "--probabilities")
    del expected["id"]
    actual = table_model.predict(pd.read_csv("t.csv", parse_dates=["joined"]), params={"probabilities": True})
    pd.testing.assert_frame_equal(actual, pd.DataFrame(expected), atol=1e-5)


def test_predictions_have_index_of_input(table_model):
    assert table_model.predict(pd.read_csv("t.csv").iloc[[7, 3]]).index.tolist() == [7, 3]


def test_scoring_server_accepts_formatted_and_missing_values(table_model):
    rows = [{"age": None, "spend": "1,250.50", "city": "Oslo", "joined": "2024-03-01"}]
    expected = Model.load("run").predict_raw(rows, details=True)[0]["confidence"]
    assert send_request(table_model, dataframe_records=rows)["confidence"][0] == pytest.approx(expected, abs=1e-5)


def test_requirements_list_dependencies_but_not_this_package(table_model):
    names = read_requirement_names()
    assert {"torch", "duckdb", "pandas"} <= names
    assert not names & {"trainer-cli", "trainer_cli", "transformers"}
    assert "trainer" not in Path("exported/conda.yaml").read_text()


@pytest.mark.parametrize(
    "convert_path", [Path, Path.read_bytes, Image.open, lambda path: base64.b64encode(path.read_bytes()).decode()]
)
def test_image_predictions_equal_those_of_model(image_paths, convert_path):
    expected = [row["confidence"] for row in Model.load("run").predict_raw(image_paths, details=True)]
    frame = pd.DataFrame({"image": list(map(convert_path, image_paths))})
    assert mlflow.pyfunc.load_model("exported").predict(frame)["confidence"].tolist() == expected


def test_string_is_read_as_path_only_with_allow_paths(image_paths):
    paths = list(map(str, image_paths))
    with pytest.raises(InputError, match=r"Item 0.*allow_paths"):
        mlflow.pyfunc.load_model("exported").predict(paths)
    assert len(mlflow.pyfunc.load_model("exported", model_config={"allow_paths": True}).predict(paths)) == 3


@pytest.mark.slow
def test_language_model_loads_without_its_base_and_accepts_parameters():
    write_model()
    write_chat_config(lora={"rank": 2})
    run_training("train.num_passes=1")
    prompts = [build_messages("hello", system="be brief"), build_messages("sky?")]
    expected = Model.load("run").predict_raw(prompts, max_new_tokens=4)
    export_run()
    shutil.rmtree("tiny")
    model = mlflow.pyfunc.load_model("exported")
    assert model.predict(prompts, params={"max_new_tokens": 4})["prediction"].tolist() == expected
    assert send_request(model, inputs=["sky?"], params={"max_new_tokens": 4})["prediction"][0] == expected[1]
    assert {"transformers", "peft"} <= read_requirement_names()


@pytest.mark.slow
def test_quantized_model_requires_bitsandbytes():
    write_model()
    write_chat_config(lora={"rank": 2})
    Model.from_config("trainer.yaml", ["model.quantization=nf4"]).export("exported", "mlflow")
    assert "bitsandbytes" in read_requirement_names()


@pytest.mark.slow
@pytest.mark.parametrize("convert_path", [Path, Path.read_bytes, Image.open])
def test_table_with_image_column_matches_model_predictions(convert_path):
    write_image_directory("photos", per_class=2)
    paths = sorted(Path("photos").glob("*/*.png"))
    write_table(image=list(map(str, paths)), size=range(6), y=[path.parent.name for path in paths])
    write_table_config(
        source={"columns": {"image": {"kind": "image", "size": 16}, "size": "number"}}, val_fraction=None
    )
    model = Model.from_config("trainer.yaml", ["model={type: tabular}"])
    model.export("exported", "mlflow")
    frame = pd.read_csv("t.csv")
    expected = [row["confidence"] for row in model.predict_raw(frame, details=True)]
    actual = mlflow.pyfunc.load_model("exported").predict(frame.assign(image=list(map(convert_path, paths))))
    assert actual["confidence"].tolist() == pytest.approx(expected)


def test_custom_model_includes_its_code_files_and_requirements(custom_run):
    export_run()
    code_files = {path.relative_to("exported/code").as_posix() for path in Path("exported/code").glob("[ls]*/*.py")}
    assert code_files == {"lib/__init__.py", "lib/layers.py", "lib/scaling.py"}
    assert Path("exported/code/shipped_net.py").exists()
    assert [path.name for path in Path("exported/data/files").glob("*/*")] == ["width.txt"]
    assert "scipy" in read_requirement_names()


def test_collate_function_receives_tensor_items_unchanged(mlp_config):
    run_training(
        "model=research_code.Float32CastNet",
        "data={train: research_code.TensorItems, test: null, collate: research_code.stack_tensor_items}",
        "train.num_passes=1",
    )
    model = Model.load("run", trust_code=True)
    items = [torch.ones(5), torch.zeros(5)]
    assert PyfuncModel(model._loaded_model).predict(items)["prediction"].tolist() == model.predict_raw(items)


@pytest.mark.slow
def test_custom_model_loads_in_new_process_without_project(custom_run):
    expected = Model.load("run", trust_code=True).predict_raw(np.load("test.npz")["input"], details=True)
    export_run()
    shutil.rmtree("project")
    shutil.rmtree("run")
    process = subprocess.run([sys.executable, "-I", "-c", LOAD_SCRIPT], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    package_file, predictions = process.stdout.splitlines()
    assert "exported/code/trainer_cli" in package_file
    actual = list(json.loads(predictions)["confidence"].values())
    assert actual == pytest.approx([row["confidence"] for row in expected])


@pytest.mark.slow
def test_loaded_module_with_different_source_is_rejected(custom_run):
    export_run()
    Path("project/lib/layers.py").write_text("Activation = None\n")
    with pytest.raises(InputError, match=r"'lib\.layers' is already loaded"):
        mlflow.pyfunc.load_model("exported")


def test_component_of_running_script_is_rejected(mlp_config, monkeypatch):
    from user_code import FailAt

    monkeypatch.setattr(
        sys.modules["__main__"], "ScriptHook", type("ScriptHook", (FailAt,), {"__module__": "__main__"}), False
    )
    model = Model.from_config("trainer.yaml", ["hooks.script={type: __main__.ScriptHook, step: 99}"])
    with pytest.raises(InputError, match="defined in the running script"):
        model.export("exported", "mlflow")


def search_logged_models():
    client = mlflow.MlflowClient(f"sqlite:///{Path('run/mlflow.db').resolve()}")
    return client.search_logged_models([client.get_experiment_by_name("trainer").experiment_id])


@pytest.mark.slow
def test_hook_logs_best_model_after_failed_upload(cli, mlp_config, monkeypatch, copied_mlflow_schema):
    def fail_request(*arguments):
        raise ConnectionError("The server is down.")

    with monkeypatch.context() as patch:
        patch.setattr(mlflow.MlflowClient, "create_logged_model", fail_request)
        assert "Run the same command" in cli("train", "hooks.mlflow={}").err
    cli("train", "hooks.mlflow={}")
    cli("train", "hooks.mlflow={}")
    (logged_model,) = search_logged_models()
    inputs = np.load("test.npz")["input"]
    actual = mlflow.pyfunc.load_model(logged_model.artifact_location).predict(inputs)["confidence"].tolist()
    assert actual == [row["confidence"] for row in Model.load("run").predict_raw(inputs, details=True)]


@pytest.fixture
def exported_checkpoints(monkeypatch, copied_mlflow_schema):
    """The checkpoints that the hook exports when its artifact store is mocked as remote."""
    checkpoints = []
    monkeypatch.setattr("trainer_cli.hooks.mlflow.urlparse", lambda uri: urlparse("mlflow-artifacts:/1"))
    monkeypatch.setattr(
        "trainer_cli.inference.export.mlflow.exporter.export_checkpoint",
        lambda checkpoint, _: checkpoints.append(checkpoint),
    )
    return checkpoints


@pytest.mark.parametrize(("log_model", "expected_count"), [("auto", 0), ("true", 1)])
def test_hook_uploads_user_code_only_on_request(cli, mlp_config, exported_checkpoints, log_model, expected_count):
    cli("train", f"hooks.mlflow.log_model={log_model}", "hooks.custom={type: user_code.FailAt, step: 9999}")
    assert len(exported_checkpoints) == expected_count


def test_hook_skips_a_large_model_by_default(cli, mlp_config, exported_checkpoints, monkeypatch):
    monkeypatch.setattr("trainer_cli.hooks.mlflow._MAX_AUTO_MODEL_BYTES", 10)
    assert "log_model=true" in cli("train", "hooks.mlflow={}").err
    assert not exported_checkpoints


def test_stored_config_without_log_model_logs_no_model():
    assert add_missing_keys({"hooks": {"mlflow": {"type": "mlflow"}}})["hooks"]["mlflow"]["log_model"] is False
