"""The report's HTML page and its tables."""

import base64
import html
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from trainer_cli.engine.evaluation_result import extract_scalar_metrics
from trainer_cli.reports.charts import draw_training_curves
from trainer_cli.reports.comparability import format_comparability_warnings
from trainer_cli.reports.metric_format import (
    format_baseline_title,
    format_metric_remarks,
    group_metrics_by_source,
    qualify_metric_name,
)
from trainer_cli.reports.prediction_charts import draw_prediction_charts, get_title_prefix
from trainer_cli.reports.runs import RunData, find_differing_settings, list_settings
from trainer_cli.reports.sections import ReportContent
from trainer_cli.utils.log import format_metric_value
from trainer_cli.utils.terminal_format import format_cell

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>{title}</title>
<style>
body {{ font: 15px system-ui, sans-serif; color: #222; background: #fff }}
body {{ max-width: 1240px; margin: 2em auto; padding: 0 1em }}
.charts {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(380px, 1fr)); gap: 1em }}
svg {{ width: 100%; height: auto }}
table {{ border-collapse: collapse; display: block; overflow-x: auto }}
th, td {{ padding: .3em 1.4em .3em 0; text-align: left; border-bottom: 1px solid #ddd }}
img {{ width: 100%; image-rendering: pixelated }}
img.wide {{ max-width: 900px }}
img.thumbnail {{ width: auto; display: block }}
pre {{ white-space: pre-wrap }}
figure {{ margin: 0 }}
td {{ font-variant-numeric: tabular-nums }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def render_page(runs: list[RunData], domain_content: Mapping[str, ReportContent]) -> str:
    """Return a self-contained HTML page. `domain_content` maps each run name to its domain-specific sections."""
    has_several_runs = len(runs) > 1
    charts = {"Predictions": draw_prediction_charts(runs)}
    for content in domain_content.values():
        for heading, domain_charts in content.charts.items():
            charts.setdefault(heading, []).extend(domain_charts)
    worst_errors = [_render_worst_errors(run, domain_content[run.name], has_several_runs) for run in runs]
    media = [figure for run in runs for figure in _render_media(run, has_several_runs)]
    sections = [
        ("Metrics of the best checkpoint", _render_metrics_table(runs) + _render_remarks(runs)),
        ("Predictions", _render_prediction_images(runs) + _render_grid(charts.pop("Predictions"))),
        *((heading, _render_grid(domain_charts)) for heading, domain_charts in charts.items()),
        ("The worst errors", "".join(worst_errors)),
        ("Training", _render_grid(draw_training_curves(runs)) or "<p>Nothing has been logged yet.</p>"),
        ("Logged images and texts", _render_grid(media)),
        ("Config differences" if has_several_runs else "Config", _render_config_table(runs)),
    ]
    body = "\n".join(f"<h2>{html.escape(heading)}</h2>\n{markup}" for heading, markup in sections if markup)
    return _PAGE.format(title=html.escape(", ".join(run.name for run in runs)), body=body)


def _render_grid(figures: list[str]) -> str:
    cells = "".join(f"<div>{figure}</div>" for figure in figures)
    return f'<div class="charts">{cells}</div>' if cells else ""


def _render_figure(caption: str, markup: str) -> str:
    return f"<figure><figcaption>{html.escape(caption)}</figcaption>{markup}</figure>"


def _render_prediction_images(runs: list[RunData]) -> str:
    figures = []
    for run in runs:
        for title, encoded_png in run.final_metrics.get("plots", {}).get("pictures", {}).items():
            image = (
                f'<img class="wide" alt="{html.escape(title)}" src="data:image/png;base64,{html.escape(encoded_png)}">'
            )
            figures.append(_render_figure(f"{title}: {run.name} on {run.final_split}", image))
    return "".join(figures)


def _render_media(run: RunData, show_run_name: bool) -> Iterator[str]:
    """Yield the first, the middle and the last file under each logged name."""
    for name, entries in run.media.items():
        for step, file in sorted({entries[0], entries[len(entries) // 2], entries[-1]}):
            caption = f"{run.name if show_run_name else ''} {name}, step {step:,}".strip()
            if file.suffix == ".txt":
                markup = f"<pre>{html.escape(file.read_text(encoding='utf-8'))}</pre>"
            else:
                encoded_png = base64.b64encode(file.read_bytes()).decode()
                markup = f'<img alt="{html.escape(caption)}" src="data:image/png;base64,{encoded_png}">'
            yield _render_figure(caption, markup)


def _render_metrics_table(runs: list[RunData]) -> str:
    rows: list[tuple[str, str, dict[str, float]]] = []
    for run in runs:
        run_label = run.name if run.record.ending else f"{run.name} (unfinished)"
        for split, metrics in run.best_metrics.items():
            rows.append((run_label, split, extract_scalar_metrics(metrics)))
            rows += [("", title, values) for title, values in _iterate_reference_rows(metrics)]
    if not rows:
        return "<p>There are no metrics yet.</p>"
    names = list(dict.fromkeys(name for _, _, values in rows for name in values))
    cells = [
        [run_label, title, *(format_metric_value(values[name]) if name in values else "" for name in names)]
        for run_label, title, values in rows
    ]
    return render_table(["run", "", *names], cells)


def _iterate_reference_rows(metrics: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, float]]]:
    """Yield `(title, values)` for each source's standard deviation over folds and for its baselines."""
    for source_name, source_metrics in _group_by_source(metrics).items():
        titles = {
            "spread": "spread over the folds",
            "baseline": format_baseline_title(source_metrics),
            "last_value_baseline": f"baseline, {source_metrics.get('last_value_name')}",
        }
        for key, title in titles.items():
            values = extract_scalar_metrics(source_metrics.get(key) or {})
            if values:
                yield title, {qualify_metric_name(name, source_name): value for name, value in values.items()}


def _group_by_source(metrics: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    source_names = [name.rpartition("/")[0] for name in metrics if name.rpartition("/")[2] == "loss"]
    return group_metrics_by_source(metrics, source_names)


def _render_remarks(runs: list[RunData]) -> str:
    paragraphs = [f"<p><strong>{html.escape(line)}</strong></p>" for line in format_comparability_warnings(runs)]
    tables = []
    for run in runs:
        if run.record.config["train"].get("refit"):
            remark = "With train.refit, this page describes the validated model, and not the refitted one."
            paragraphs.append(f"<p>{html.escape(get_title_prefix(run, runs) + remark)}</p>")
        for metrics in _group_by_source(run.final_metrics).values():
            lines = (get_title_prefix(run, runs) + remark for remark in format_metric_remarks(metrics))
            paragraphs += [f"<p>{html.escape(line)}</p>" for line in lines]
        target_rows = run.final_metrics.get("targets")
        if target_rows:
            cells = [list(map(format_cell, row.values())) for row in target_rows]
            tables.append(render_table(list(target_rows[0]), cells))
    return "".join([*paragraphs, *tables])


def _render_worst_errors(run: RunData, content: ReportContent, show_run_name: bool) -> str:
    errors = run.final_metrics.get("plots", {}).get("worst")
    if not errors:
        return ""
    id_heading = "row index" if "id" in content.worst_error_ids else "id"  # A table may have a column named `id`.
    columns = [
        (id_heading, [str(error["id"]) for error in errors]),
        *content.worst_error_ids.items(),
        *((key, [format_cell(error[key]) for error in errors]) for key in errors[0] if key != "id"),
        *(column for column in content.worst_error_columns.items() if column[0] not in content.worst_error_ids),
    ]
    rows = [list(row) for row in zip(*(cells for _, cells in columns), strict=True)]
    heading = f"<h3>{html.escape(run.name)} on {run.final_split}</h3>" if show_run_name else ""
    return heading + render_table([name for name, _ in columns], rows, content.worst_error_thumbnails)


def _render_config_table(runs: list[RunData]) -> str:
    """Return a single run's settings, or the settings that differ among several runs."""
    settings = find_differing_settings(runs) if len(runs) > 1 else list_settings(runs)
    rows = [[key, *("" if value is None else str(value) for value in values)] for key, values in settings.items()]
    rows = [row for row in rows if any(row[1:])]
    return render_table(["key", *(run.name for run in runs)], rows) if rows else "<p>The configs are the same.</p>"


def render_table(header: list[str], rows: list[list[str]], thumbnails: Sequence[str] = ()) -> str:
    """Return a table of text. `thumbnails` has a base64 PNG file for each row, or is empty."""
    images = [f'<img class="thumbnail" alt="input" src="data:image/png;base64,{png}">' for png in thumbnails]
    body = "".join(_render_row(row, "td", image) for row, image in itertools.zip_longest(rows, images))
    return f"<table>{_render_row(header, 'th', 'input' if images else None)}{body}</table>"


def _render_row(cells: list[str], tag: str, leading_markup: str | None) -> str:
    contents = [*filter(None, [leading_markup]), *map(html.escape, cells)]
    markup = "".join(f"<{tag}>{content}</{tag}>" for content in contents)
    return f"<tr>{markup}</tr>\n"
