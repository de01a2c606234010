"""The interface through which a domain adds to the report."""

from collections.abc import Callable
from dataclasses import dataclass, field

from trainer_cli import registry
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.reports.charts import use_chart_style
from trainer_cli.reports.runs import RunData


@dataclass(frozen=True)
class ReportContext:
    """The arguments of a report section in addition to the `RunData`."""

    title_prefix: str
    """The text that identifies the run in a chart's title. It is empty if the report has only one run."""
    load_model: Callable[[], LoadedModel]
    """Loads the run's best checkpoint. It raises `InputError` if that needs `--trust-code` or does not exist."""


@dataclass
class ReportContent:
    """The charts and table columns that a report section adds for one run."""

    charts: dict[str, list[str]] = field(default_factory=dict)
    """SVG charts or HTML figures by heading. `Predictions` extends the core's section, and any other starts one."""
    worst_error_columns: dict[str, list[str]] = field(default_factory=dict)
    """Additional columns for the table of the worst errors, with one string for each of its rows."""
    worst_error_ids: dict[str, list[str]] = field(default_factory=dict)
    """Like `worst_error_columns`, for identifier columns, which are displayed first."""
    worst_error_thumbnails: list[str] = field(default_factory=list)
    """A base64 PNG file for each row of that table."""


def build_domain_content(run: RunData, context: ReportContext) -> ReportContent:
    """Return the merged content of the sections that the domains' manifests list."""
    merged_content = ReportContent()
    paths = [path for manifest in registry.MANIFESTS for path in manifest.commands.report_sections]
    for path in paths:
        with use_chart_style():
            content = registry.load_attribute(path)(run, context)
        if content is None:
            continue
        for heading, charts in content.charts.items():
            merged_content.charts.setdefault(heading, []).extend(charts)
        merged_content.worst_error_columns |= content.worst_error_columns
        merged_content.worst_error_ids |= content.worst_error_ids
    return merged_content
