"""Running `trainer serve`'s application in a thread of the test process, on a free loopback port."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx
import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from trainer_cli.commands.model_flags import ModelFlags
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.serving.app import open_app
from trainer_cli.serving.server import bind_socket, build_server, get_socket_url
from trainer_cli.serving.settings import ServerSettings


@dataclass
class RunningServer:
    url: str
    client: httpx.Client
    model: LoadedModel

    def predict(self, inputs, **options):
        """Return the rows of a successful `POST /predict`."""
        response = self.client.post("/predict", json={"inputs": inputs, **options})
        assert response.status_code == 200, response.text
        return response.json()["predictions"]

    def post_invalid(self, body, status=400, path="/predict"):
        """Assert that the request fails with `status`, and return its error object."""
        response = self.client.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
        assert response.status_code == status, response.text
        return response.json()["error"]

    def read_metric(self, name, **labels):
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def run_server(location="run", trust_code=False, **settings):
    """Yield a `RunningServer` for the model at `location`. `settings` are fields of `ServerSettings`."""
    server_settings = ServerSettings(port=0, **settings)
    model = ModelFlags(init_model_path=str(location), trust_code=trust_code).load_model()
    with bind_socket(server_settings) as listener, open_app(model, "run", server_settings) as app:
        server = build_server(app, server_settings)
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        url = get_socket_url(listener)
        try:
            with httpx.Client(base_url=url, verify=False, trust_env=False, timeout=60) as client:
                yield RunningServer(url, client, model)
        finally:
            server.should_exit = True
            thread.join()


def predict_with_cli(cli, *flags, location="run"):
    """Return the rows that `trainer predict` writes, with their index as `id`."""
    cli("predict", "--init-model-path", location, "--output", "expected.jsonl", *flags)
    lines = Path("expected.jsonl").read_text().splitlines()
    return [json.loads(line) | {"id": index} for index, line in enumerate(lines)]


def assert_same_rows(rows, expected_rows):
    """Assert that the rows differ at most by floating-point rounding."""
    for row, expected_row in zip(rows, expected_rows, strict=True):
        assert list(row) == list(expected_row)
        for name, expected_value in expected_row.items():
            is_float = np.asarray(expected_value).dtype.kind == "f"
            assert row[name] == (pytest.approx(expected_value, 1e-4, 1e-5) if is_float else expected_value), name
