"""Batching, limits, authentication, logging and shutdown of `trainer serve`."""

import contextlib
import json
import logging
import os
import re
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from forked_processes import ForkedProcess
from helpers import REPOSITORY_ROOT, run_training, wait_until, write_table, write_table_config
from serving_helpers import assert_same_rows, run_server

from trainer_cli.inference.prediction.predictor import Predictor

ROW = {"price": "$1,200.50", "sold": "03/04/2021", "city": "Oslo"}
LIMITS = {"max_rows": 4, "max_body_mb": 0.01, "max_queue": 8}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """Return the run directory of a regression model, trained on a table with day-first dates."""
    with contextlib.chdir(tmp_path_factory.mktemp("table")):
        write_table(
            price=[f"${index * 170:,}.50" for index in range(20)],
            sold=[f"{index + 9}/0{index % 9 + 1}/2021" for index in range(20)],
            city=["Oslo", "Rome"] * 10,
            y=list(range(20)),
        )
        write_table_config("regression")
        run_training("train.num_passes=1")
        return Path("run").resolve()


@pytest.fixture(scope="module")
def server(run_directory):
    with run_server(run_directory, **LIMITS) as running_server:
        yield running_server


class BlockedModel:
    """Blocks the model in its first batch, so that later requests queue up. `batches` has the size of each batch."""

    def __init__(self, server, monkeypatch):
        self.batches = []
        self.release = threading.Event()
        self._server = server
        self._executor = ThreadPoolExecutor(10)
        original_predict = Predictor.predict_for_response

        def predict_when_released(predictor, items, options):
            self.batches.append(len(items))
            self.release.wait(60)
            return original_predict(predictor, items, options)

        monkeypatch.setattr(Predictor, "predict_for_response", predict_when_released)
        self.first_response = self._executor.submit(server.predict, [ROW])
        wait_until(lambda: self.batches)

    def queue_requests(self, bodies):
        futures = [self._executor.submit(self._server.client.post, "/predict", json=body) for body in bodies]
        self.wait_for_requests(lambda: 1 + sum(not future.done() for future in futures))
        return futures

    def wait_for_requests(self, get_count):
        wait_until(lambda: self._server.read_metric("trainer_requests_in_flight") == get_count())


@pytest.fixture
def block_model(server, monkeypatch):
    blocked_models = []
    yield lambda: blocked_models.append(BlockedModel(server, monkeypatch)) or blocked_models[-1]
    for blocked_model in blocked_models:
        blocked_model.release.set()
        blocked_model.first_response.result()


def test_queued_requests_share_a_batch_but_not_their_formats(server, block_model):
    """The first date is parsed as day-first. In one table with the second, it would be parsed as month-first."""
    rows = [ROW, ROW | {"sold": "04/13/2021", "price": 3.5}, ROW | {"price": None, "city": "new"}]
    expected_rows = [server.predict([row])[0] for row in rows]
    blocked_model = block_model()
    futures = blocked_model.queue_requests([{"inputs": [row]} for row in rows])
    blocked_model.release.set()
    assert_same_rows([future.result().json()["predictions"][0] for future in futures], expected_rows)
    assert blocked_model.batches == [1, 3]


def test_request_that_fails_in_the_model_does_not_fail_its_batch(server, block_model, monkeypatch):
    original_predict = Predictor.predict_for_response

    def fail_on_rome(predictor, items, options):
        assert all(table.read_strings("city")[index] != "Rome" for table, index in items)
        return original_predict(predictor, items, options)

    monkeypatch.setattr(Predictor, "predict_for_response", fail_on_rome)
    blocked_model = block_model()
    futures = blocked_model.queue_requests([{"inputs": [ROW | {"city": city}]} for city in ("Oslo", "Rome", "Oslo")])
    blocked_model.release.set()
    assert [future.result().status_code for future in futures] == [200, 500, 200]


def test_requests_with_different_options_get_separate_output_columns(block_model):
    blocked_model = block_model()
    futures = blocked_model.queue_requests([{"inputs": [ROW], "interval": 0.5}, {"inputs": [ROW]}])
    blocked_model.release.set()
    assert ["lower" in future.result().json()["predictions"][0] for future in futures] == [True, False]


@pytest.mark.parametrize(
    ("body", "status", "parameter"),
    [
        ({"inputs": [ROW, ROW | {"price": "cheap"}]}, 400, "inputs[1].price"),
        ({"inputs": [ROW | {"price": "5 €"}]}, 400, "inputs[0].price"),
        ({"inputs": [ROW | {"sold": "31/02/2021"}]}, 400, "inputs[0].sold"),
        ({"inputs": [{"price": 1, "sold": None, "town": "Oslo"}]}, 400, "inputs[0].city"),
        ({"inputs": [[1, 2]]}, 400, "inputs[0]"),
        ({"inputs": []}, 400, "inputs"),
        ({"inputs": [ROW], "interval": 2}, 400, "interval"),
        ({"inputs": [ROW], "intervall": 0.5}, 400, "intervall"),
        (b'{"inputs": [', 400, None),
        (b"[" * 5000, 400, None),
        ({"inputs": [ROW] * 5}, 413, "inputs"),
        ({"inputs": [ROW | {"city": "x" * 11_000}]}, 413, None),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_invalid_request_names_its_field(server, body, status, parameter):
    assert server.post_invalid(body, status)["param"] == parameter


def test_body_may_start_with_a_byte_order_mark(server):
    assert server.client.post("/predict", content=json.dumps({"inputs": [ROW]}).encode("utf-8-sig")).status_code == 200


def test_chunked_body_above_the_limit_returns_413(server):
    assert server.client.post("/predict", content=iter([b" " * 6000] * 2)).status_code == 413


def test_full_queue_returns_429_and_health_still_responds(server, block_model):
    block_model().queue_requests([{"inputs": [ROW]}] * (LIMITS["max_queue"] - 1))
    response = server.client.post("/predict", json={"inputs": [ROW]})
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert server.client.get("/health").json() == {"status": "ok"}


def test_request_is_skipped_after_client_disconnects(server, block_model):
    wait_until(lambda: server.read_metric("trainer_requests_in_flight") == 0)
    blocked_model = block_model()
    with pytest.raises(httpx.ReadTimeout):
        server.client.post("/predict", json={"inputs": [ROW, ROW]}, timeout=0.1)
    wait_until(lambda: server.read_metric("trainer_requests_total", status="499"))
    blocked_model.release.set()
    server.predict([ROW])
    assert blocked_model.batches == [1, 1]


def test_request_data_is_not_logged(server, capfd, monkeypatch):
    warning_count = server.read_metric("trainer_input_warnings_total")
    server.predict([ROW | {"city": "secret"}])
    server.post_invalid({"inputs": [ROW | {"price": "secret"}]}, path="/predict?secret=1")
    monkeypatch.setattr(
        Predictor, "predict_for_response", lambda _, items, __: int(items[0].table.read_strings("city")[0])
    )
    server.post_invalid({"inputs": [ROW | {"city": "secret"}]}, 500)
    output = "".join(capfd.readouterr())
    assert "ValueError" in output
    assert "secret" not in output + server.client.get("/metrics").text
    assert server.read_metric("trainer_input_warnings_total") == warning_count + 1


def test_api_key_protects_every_route_except_health(run_directory):
    with run_server(run_directory, api_key="key") as server:
        for token, status in [(None, 401), ("Bearer ke", 401), ("Basic key", 401), ("Bearer key", 200)]:
            headers = {"authorization": token} if token else {}
            assert server.client.post("/predict", json={"inputs": [ROW]}, headers=headers).status_code == status
        statuses = [server.client.get(path).status_code for path in ("/metrics", "/openapi.json", "/health")]
    assert statuses == [401, 401, 200]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "localhost.example"])
def test_non_loopback_host_requires_api_key(cli, monkeypatch, host):
    monkeypatch.setenv("TRAINER_API_KEY", "")
    monkeypatch.setattr("trainer_cli.commands.serve.serve_model", None)
    assert "TRAINER_API_KEY" in cli("serve", "--host", host, code=2).err


def test_port_in_use_is_an_input_error(cli, server):
    assert "--port" in cli("serve", "--init-model-path=run", "--port", server.url.rpartition(":")[2], code=2).err


def test_sigterm_drains_a_request_in_flight():
    log_path = Path("log")
    log_path.touch()
    arguments = ["trainer_cli", "serve", "--port=0", f"--init-model-path={REPOSITORY_ROOT}/tests/format_2/mlp/run"]
    process = ForkedProcess(arguments, os.environ, stderr_path=log_path)
    try:
        wait_until(lambda: "Serving" in log_path.read_text())
        address = ("127.0.0.1", int(re.search(r"127.0.0.1:(\d+)", log_path.read_text())[1]))
        body = b'{"inputs": [[1, 2, 3, 4, 5]]}'
        with socket.create_connection(address, timeout=30) as connection:
            connection.sendall(
                b"POST /predict HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % len(body)
            )
            assert b"100 Continue" in connection.recv(1000)
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(address))
            connection.sendall(body)
            assert b'"predictions"' in connection.makefile("rb").read()
        assert process.wait(30) == 0
    finally:
        process.kill()


def is_listening(address):
    with socket.socket() as connection:
        return connection.connect_ex(address) == 0


def test_starting_a_server_leaves_logging_handlers_open(run_directory):
    with contextlib.closing(logging.FileHandler("user.log")) as handler, run_server(run_directory):
        assert handler.stream is not None
