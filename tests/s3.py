"""An S3 mock on loopback, which records its requests and can inject failures."""

import io
import logging
import threading
import uuid

import fsspec
from moto.server import create_backend_app
from werkzeug.serving import WSGIRequestHandler, make_server
from werkzeug.test import run_wsgi_app

# With these variables, no client queries a cloud metadata endpoint or reads the developer's AWS settings.
MOCK_S3_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "test-key",
    "AWS_SECRET_ACCESS_KEY": "test-secret",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": "/dev/null",
    "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    "NO_PROXY": "127.0.0.1",
}
ERROR_CODES = {403: "AccessDenied", 412: "PreconditionFailed", 501: "NotImplemented", 503: "ServiceUnavailable"}


class _KeepAliveHandler(WSGIRequestHandler):
    """Keeps connections open, as S3 does. werkzeug's handler needs a new connection and thread for each request."""

    disable_nagle_algorithm = True

    def run_wsgi(self):
        request = self.make_environ()
        request["wsgi.input"] = io.BytesIO(self.rfile.read(int(request.get("CONTENT_LENGTH") or 0)))
        chunks, status, headers = run_wsgi_app(self.server.app, request, buffered=True)
        body = b"".join(chunks)
        headers.setdefault("Content-Length", len(body))
        self.wfile.write(f"HTTP/1.1 {status}\r\n{headers}".encode("latin-1") + body)


class MockS3Server:
    """`failure(method, path)` returns an HTTP status with which to fail a request, or None.

    `request_failure(request)` does the same, given the WSGI environment.
    """

    def __init__(self):
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._moto = create_backend_app("s3")
        self._server = make_server(
            "127.0.0.1", 0, self._handle_request, threaded=True, request_handler=_KeepAliveHandler
        )
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def create_bucket(self):
        self.requests = []
        self.failure = lambda method, path: None
        self.request_failure = lambda request: None
        self.files = fsspec.filesystem("s3", use_listings_cache=False)
        self.url = f"s3://b{uuid.uuid4().hex[:8]}"
        self.files.mkdir(self.url)

    def list_names(self, directory="run"):
        return [path.split("/", 2)[2] for path in self.files.find(f"{self.url}/{directory}")]

    def _handle_request(self, request, start_response):
        method = request["REQUEST_METHOD"]
        path = request["PATH_INFO"]
        status = self.failure(method, path) or self.request_failure(request)
        if not status:
            self.requests.append((method, path))
            return self._moto(request, start_response)
        code = ERROR_CODES[status]
        start_response(f"{status} {code}", [("Content-Type", "application/xml")])
        if method == "HEAD":
            return []
        return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
