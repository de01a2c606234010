"""The server's address, credentials and limits. This module imports no torch, so `--help` can show the defaults."""

import ipaddress
from dataclasses import dataclass, field

from trainer_cli.errors import InputError

API_KEY_VARIABLE = "TRAINER_API_KEY"


@dataclass(frozen=True)
class ServerSettings:
    """The flags of `trainer serve`. Raises `InputError` if they would expose the model without authentication."""

    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    no_auth: bool = False
    max_body_mb: float = 16
    max_rows: int = 1024
    max_tokens: int = 8192
    max_queue: int = 256
    max_batch_size: int = 64
    drain_timeout: int = 25
    allow_strings: bool = False

    def __post_init__(self) -> None:
        if self.no_auth and self.api_key:
            raise InputError(f"--no-auth cannot be combined with {API_KEY_VARIABLE}. Remove one of them.")
        if not (self.api_key or self.no_auth or _is_loopback(self.host)):
            raise InputError(
                f"--host '{self.host}' is not a loopback address, so other machines could use the model. "
                f"Set {API_KEY_VARIABLE} to a secret bearer token, or pass --no-auth."
            )

    @property
    def max_body_bytes(self) -> int:
        return int(self.max_body_mb * 2**20)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
