"""The flags of `trainer serve`."""

import os
from typing import Annotated

from typer import Option

from trainer_cli.cli.flags import Config, InitModelPath, KeyFile, Overrides, SaveDir, StartPass, TrustCode
from trainer_cli.cli.resolve import resolve_model_flags
from trainer_cli.serving.settings import API_KEY_VARIABLE, ServerSettings


def run_serve(
    overrides: Overrides = None,
    init_model_path: InitModelPath = None,
    config: Config = None,
    save_dir: SaveDir = None,
    start_pass: StartPass = None,
    host: Annotated[
        str, Option(metavar="ADDRESS", help=f"Any but a loopback address needs a token in {API_KEY_VARIABLE}.")
    ] = ServerSettings.host,
    port: Annotated[int, Option(min=0, max=65535, help="0 selects a free port.")] = ServerSettings.port,
    no_auth: Annotated[bool, Option("--no-auth", help="Serve any host without a token.")] = False,
    max_body_mb: Annotated[
        float, Option(min=0.001, max=4096, help="The size limit of a request's body, in MiB.")
    ] = ServerSettings.max_body_mb,
    max_rows: Annotated[int, Option(min=1, help="The limit on the items in one request.")] = ServerSettings.max_rows,
    max_tokens: Annotated[
        int, Option(min=2, help="The limit on the tokens of a prompt and its completion together.")
    ] = ServerSettings.max_tokens,
    max_queue: Annotated[
        int, Option(min=1, help="The limit on requests in flight. Further ones get a 429.")
    ] = ServerSettings.max_queue,
    max_batch_size: Annotated[
        int, Option(min=1, help="Combine requests into batches of up to this many rows or sequences.")
    ] = ServerSettings.max_batch_size,
    drain_timeout: Annotated[
        int, Option(min=0, help="The seconds that requests in flight may take after SIGTERM.")
    ] = ServerSettings.drain_timeout,
    allow_strings: Annotated[
        bool, Option("--allow-strings", help="Pass a request's strings to custom code, which must not open them.")
    ] = False,
    trust_code: TrustCode = False,
    key_file: KeyFile = None,
) -> None:
    """Serve a model over HTTP."""
    settings = ServerSettings(
        host=host,
        port=port,
        api_key=os.environ.get(API_KEY_VARIABLE, "").strip() or None,
        no_auth=no_auth,
        max_body_mb=max_body_mb,
        max_rows=max_rows,
        max_tokens=max_tokens,
        max_queue=max_queue,
        max_batch_size=max_batch_size,
        drain_timeout=drain_timeout,
        allow_strings=allow_strings,
    )
    from trainer_cli.commands.serve import serve_model

    serve_model(
        resolve_model_flags(config, overrides, init_model_path, save_dir, start_pass, trust_code, key_file), settings
    )
