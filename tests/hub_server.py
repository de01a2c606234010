"""A loopback server with the part of the Hugging Face hub's API that reading a data set needs."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPOSITORY = "owner/corpus"
DATASET_URL = f"hf://datasets/{REPOSITORY}"
_ROUTE_PATTERN = re.compile(rf"/(?:api/)?datasets/{REPOSITORY}(?:/([\w-]+)/([^/]+)/?(.*))?")


class MockHub(ThreadingHTTPServer):
    """Serves one data set, whose branch `main` is the last result of `add_commit`."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.commits = {}
        self.download_count = 0
        self.is_gated = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def add_commit(self, contents_by_name):
        """Publish a commit that has exactly these files, and return its hash."""
        commit = hashlib.sha1(repr((self.endpoint, contents_by_name)).encode()).hexdigest()
        self.commits[commit] = contents_by_name
        return commit


def _list_entries(files):
    directories = {name[:index] for name in files for index, character in enumerate(name) if character == "/"}
    return [{"type": "directory", "path": name, "oid": "0" * 40} for name in sorted(directories)] + [
        {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for name, content in files.items()
    ]


class _RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        match = _ROUTE_PATTERN.fullmatch(url.path)
        if not match:
            return self._send_error("RepoNotFound")
        action, revision, path = (unquote(group or "") for group in match.groups())
        commit = list(self.server.commits)[-1] if revision in ("", "main") else revision
        if commit not in self.server.commits:
            return self._send_error("RevisionNotFound")
        files = self.server.commits[commit]
        entries = _list_entries(files)
        if action == "resolve" and self.server.is_gated:
            return self._send_response(403, b"{}", {"X-Error-Code": "GatedRepo"})
        if action == "resolve" and path in files:
            self.server.download_count += self.command == "GET"
            return self._send_response(200, files[path], {"X-Repo-Commit": commit})
        if action in ("", "revision"):
            result = {"id": REPOSITORY, "sha": commit}
        elif action == "paths-info":
            result = [entry for entry in entries if entry["path"] in parse_qs(body)["paths"]]
        else:
            prefix = f"{path}/".lstrip("/")
            is_recursive = "recursive=true" in url.query.lower()
            children = (entry for entry in entries if entry["path"].startswith(prefix))
            result = [entry for entry in children if is_recursive or "/" not in entry["path"].removeprefix(prefix)]
            if not result:
                return self._send_error("EntryNotFound")
        return self._send_response(200, json.dumps(result).encode())

    do_HEAD = do_POST = do_GET

    def _send_error(self, code):
        self._send_response(404, b"{}", {"X-Error-Code": code})

    def _send_response(self, status, content, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass
