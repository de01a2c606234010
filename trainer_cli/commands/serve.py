"""`trainer serve`."""

import gc
import signal
from pathlib import PurePosixPath

import torch

from trainer_cli.commands.model_flags import ModelFlags
from trainer_cli.serving.settings import ServerSettings
from trainer_cli.utils.extras import import_optional


def serve_model(flags: ModelFlags, settings: ServerSettings) -> None:
    """Serve the model that `flags` select until SIGTERM or SIGINT, and then drain the requests in flight."""
    for package in ("starlette", "uvicorn", "prometheus_client"):
        import_optional(package, "trainer serve", "starlette uvicorn uvloop httptools prometheus-client")
    from trainer_cli.serving.app import open_app
    from trainer_cli.serving.errors import server_log
    from trainer_cli.serving.server import bind_socket, build_server, get_socket_url

    with bind_socket(settings) as listener:
        location = flags.resolve_location()
        model = flags.load_model(location)
        thread_count = model.model_context.config.train.threads
        if thread_count:
            torch.set_num_threads(thread_count)
        with open_app(model, PurePosixPath(location).name or "model", settings) as app:
            server = build_server(app, settings)
            # uvicorn raises the signal again after the drain. With this handler, the command then exits with 0.
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(signal_number, lambda *arguments: setattr(server, "should_exit", True))
            gc.freeze()  # A full collection of torch's objects would stall every request in flight.
            listener.listen()
            server_log.info(f"Serving {model.name} at {get_socket_url(listener)}. Its routes are in /openapi.json.")
            server.run([listener])
    server_log.info("The server has stopped.")
