"""`trainer report`."""

from functools import cache
from pathlib import Path

from trainer_cli.checkpoint import atomic_files
from trainer_cli.checkpoint.remote.mirror import resolve_run_path
from trainer_cli.commands.model_flags import ModelFlags
from trainer_cli.errors import InputError
from trainer_cli.reports.comparability import format_comparability_warnings
from trainer_cli.reports.page import render_page
from trainer_cli.reports.prediction_charts import get_title_prefix
from trainer_cli.reports.runs import load_run_data
from trainer_cli.reports.sections import ReportContext, build_domain_content
from trainer_cli.reports.thumbnails import render_worst_error_thumbnails
from trainer_cli.utils.log import log
from trainer_cli.utils.urls import replace_local_paths_with_urls


def write_report(run_paths: list[Path], output_path: Path, trust_code: bool = False) -> None:
    """Write one HTML page about the runs. A run is named after its directory, or its path if that is ambiguous."""
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output must be an .html file; got '{output_path.name}'.")
    names = [path.resolve().name for path in run_paths]
    runs = [
        load_run_data(resolve_run_path(path, with_logs=True), name if names.count(name) == 1 else str(path))
        for path, name in zip(run_paths, names, strict=True)
    ]
    for warning in format_comparability_warnings(runs):
        log.warning(f"{warning}")
    domain_content = {}
    for run in runs:
        flags = ModelFlags(init_model_path=replace_local_paths_with_urls(str(run.path / "best")), trust_code=trust_code)
        context = ReportContext(get_title_prefix(run, runs), cache(flags.load_model))
        domain_content[run.name] = build_domain_content(run, context)
        domain_content[run.name].worst_error_thumbnails = render_worst_error_thumbnails(run, context)
    atomic_files.write_text(output_path, render_page(runs, domain_content))
