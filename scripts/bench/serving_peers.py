"""A trained `Model` behind LitServe and behind plain FastAPI, with the request and response of `trainer serve`."""

import argparse
from typing import Any

import fastapi
import litserve
import uvicorn

from trainer_cli import Model


class BatchedApi(litserve.LitAPI):
    def __init__(self, run_directory: str, **options: Any) -> None:
        super().__init__(**options)
        self.run_directory = run_directory

    def setup(self, device: str) -> None:
        self.model = Model.load(self.run_directory)

    def decode_request(self, request: dict[str, Any]) -> dict[str, Any]:
        return request["inputs"][0]

    def batch(self, inputs: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return inputs

    def predict(self, rows: list[dict[str, Any]]) -> list[Any]:
        return self.model.predict_raw(rows, details=True)

    def encode_response(self, output: dict[str, Any]) -> dict[str, Any]:
        return {"predictions": [output]}


def run_fastapi(run_directory: str, host: str, port: int) -> None:
    model = Model.load(run_directory)
    app = fastapi.FastAPI()

    @app.get("/health")
    def get_health() -> str:
        return "ok"

    @app.post("/predict")
    def predict(body: dict[str, Any]) -> dict[str, Any]:
        return {"predictions": model.predict_raw(body["inputs"], details=True)}

    uvicorn.run(app, host=host, port=port, log_level="warning")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["litserve", "litserve-tuned", "fastapi"])
    parser.add_argument("run_directory")
    parser.add_argument("--host", required=True)
    parser.add_argument("--port", type=int, required=True)
    options = parser.parse_args()
    if options.peer == "fastapi":
        run_fastapi(options.run_directory, options.host, options.port)
        return
    api = BatchedApi(options.run_directory, max_batch_size=32, batch_timeout=0.002)
    server = litserve.LitServer(api, accelerator="cpu", fast_queue=options.peer == "litserve-tuned")
    server.run(host=options.host, port=options.port, log_level="warning", generate_client_file=False)


if __name__ == "__main__":
    main()
