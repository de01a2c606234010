"""A llama-server process on the loopback interface, from the directory LLAMA_CPP_BIN or else from PATH."""

import json
import os
import shutil
import socket
import subprocess
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from helpers import wait_until

# In fp32, llama.cpp's arithmetic differs from torch's only by rounding.
EXACT_FLAGS = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class LlamaClient:
    def __init__(self, port):
        self.url = f"http://127.0.0.1:{port}"

    def send_request(self, path, **body):
        request = urllib.request.Request(f"{self.url}{path}", json.dumps(body).encode() if body else None)
        with _OPENER.open(request, timeout=120) as response:
            return json.load(response)

    def is_ready(self):
        try:
            return bool(self.send_request("/health"))
        except (urllib.error.URLError, ConnectionError):
            return False

    def tokenize_text(self, text, add_special=False):
        return self.send_request("/tokenize", content=text, add_special=add_special)["tokens"]

    def tokenize_chat(self, messages, **options):
        """Return the server's prompt tokens for `messages`."""
        prompt = self.send_request("/apply-template", messages=messages, **options)["prompt"]
        return self.tokenize_text(prompt, add_special=True)

    def complete_prompt(self, prompt, **options):
        return self.send_request("/completion", prompt=prompt, return_tokens=True, cache_prompt=False, **options)

    def complete_chat(self, messages, **options):
        return self.send_request("/v1/chat/completions", messages=messages, **options)["choices"][0]


@contextmanager
def run_llama_server(model_path, *flags):
    """Yield a client of a server for `model_path`."""
    executable = shutil.which("llama-server", path=os.environ.get("LLAMA_CPP_BIN"))
    assert executable, "llama-server was not found. Run `make test-llama-cpp`, or set LLAMA_CPP_BIN."
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    command = [executable, "--model", model_path, "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", "512", "--fit", "off", "--device", "none", *flags]
    log_path = Path("llama-server.log")
    with log_path.open("w") as log_file, subprocess.Popen(command, stdout=log_file, stderr=log_file) as process:
        try:
            client = LlamaClient(port)
            wait_until(lambda: process.poll() is not None or client.is_ready())
            assert process.poll() is None, log_path.read_text(errors="replace")[-2000:]
            yield client
        finally:
            process.kill()
