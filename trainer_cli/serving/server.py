"""Running the application on uvicorn."""

import socket

import uvicorn
from starlette.types import ASGIApp

from trainer_cli.errors import InputError
from trainer_cli.serving.settings import ServerSettings

_KEEP_ALIVE_SECONDS = 75  # Longer than the idle timeouts of common clients and load balancers.


def bind_socket(settings: ServerSettings) -> socket.socket:
    """Return a socket that is bound but refuses connections until the server runs. Raise `InputError` on failure."""
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET, proto=socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        raise InputError(f"Cannot listen on --host {settings.host} --port {settings.port}: {error.strerror}.") from None
    return listener


def get_socket_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if listener.family == socket.AF_INET6 else f"http://{host}:{port}"


def build_server(app: ASGIApp, settings: ServerSettings) -> uvicorn.Server:
    """Return a server without an access log, whose URLs could contain request data."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,  # Applying one would close every logging handler of the process, and with some their streams.
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.drain_timeout,
    )
    return uvicorn.Server(config)
