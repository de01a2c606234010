"""`trainer init`: writing a working, commented config for a user's data."""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer_cli.config.merging import apply_overrides
from trainer_cli.errors import InputError
from trainer_cli.recipes.demo import build_demo_config
from trainer_cli.recipes.request import InitRequest
from trainer_cli.recipes.selection import select_recipe
from trainer_cli.recipes.split_files import check_single_split
from trainer_cli.recipes.stages import PreviousStage
from trainer_cli.storage.hub import pin_revisions
from trainer_cli.storage.paths import to_path
from trainer_cli.utils.urls import is_url, replace_local_paths_with_urls


def write_config(
    data_path: Path | None,
    output_path: Path,
    targets: list[str],
    task: str | None,
    pretrained: bool,
    model: str | None,
    source_options: list[str],
    options: Mapping[str, Any] | None = None,
) -> None:
    """Write the config of the recipe that matches `data_path`, or of the demo if that is None.

    The other arguments are those of `InitRequest`. Raise `InputError` if `output_path` exists or is a URL.
    """
    if is_url(output_path):
        raise InputError(f"--output {output_path} is a URL, and a config must be a local file.")
    if output_path.exists():
        raise InputError(f"--output {output_path} already exists. Choose another --output.")
    if data_path is None:
        config_text = build_demo_config(output_path.parent)
    else:
        stage = PreviousStage.from_argument(model)
        request = InitRequest(
            path=to_path(pin_revisions(str(data_path))),
            run_directory=_find_unused_run_directory(data_path, output_path),
            targets=targets,
            task=task,
            pretrained=pretrained,
            model=stage.model["name"] if stage else model,
            source_options=apply_overrides({}, source_options),
            options=options or {},
            previous_stage=stage,
        )
        config_text = replace_local_paths_with_urls(select_recipe(request).build_config(request))
        check_single_split(request, config_text)
        if stage:
            config_text = stage.apply_to_config(config_text)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    with output_path.open("x", encoding="utf-8") as file:
        file.write(config_text)


def _find_unused_run_directory(data_path: Path, output_path: Path) -> str:
    """Return an unused run directory, named after the config file if one was specified, else after the data."""
    named_path = output_path
    if output_path.stem == "trainer":
        named_path = data_path.resolve().parent if "*" in data_path.name else data_path.resolve()
    name = re.sub(r"[^\w-]+", "", named_path.name.partition(".")[0]) or "run"
    candidates = itertools.chain(
        [f"runs/{name}"], (f"runs/{name}-{suffix_number}" for suffix_number in itertools.count(2))
    )
    return next(directory for directory in candidates if not Path(directory).exists())
