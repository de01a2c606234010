"""The manifest, in which a domain declares its extensions to the core.

A manifest refers to code by `module:attribute` paths below `trainer_cli`, so loading it imports neither torch nor the
domain's code.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class CommandOption:
    """A command-line option. The command receives it under `name`, and only if the user specifies it."""

    name: str
    """An identifier: `max_new_tokens` becomes `--max-new-tokens`."""
    value_type: type
    """`str`, `int`, `float`, `pathlib.Path`, `bool` for a flag without a value, or `list[str]` for a repeatable one."""
    help: str
    metavar: str | None = None
    minimum: float | None = None
    maximum: float | None = None


@dataclass(frozen=True)
class Exporter:
    """A writer for `trainer export`."""

    format: str
    function: str
    """The path of `(model: LoadedModel, path: Path, **options) -> ExportResult | None`."""
    writes_directory: bool = False
    """Whether `path` is an empty directory to fill, and not a file to create."""
    selected_by: str | None = None
    """The name of a flag that selects this exporter instead of the default one for `format`."""
    option_names: Sequence[str] = ()
    """The export options that `function` accepts as keyword arguments."""
    required_packages: Sequence[str] = ()
    """The optional packages that `function` imports."""


ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
CORE_EXPORTERS = (
    Exporter("pt2", "inference.export.graph:export_pt2"),
    Exporter("onnx", "inference.export.graph:export_onnx", required_packages=ONNX_PACKAGES),
    Exporter("bundle", "inference.export.bundle:export_bundle", option_names=("key",)),
    Exporter(
        "mlflow",
        "inference.export.mlflow.exporter:export_mlflow",
        writes_directory=True,
        required_packages=("mlflow", "pandas"),
    ),
)


@dataclass(frozen=True)
class CommandExtensions:
    """A domain's extensions to the commands."""

    recipes: Sequence[str] = ()
    """Paths of `Recipe` subclasses, for `trainer init`."""
    recipe_services: Mapping[str, str] = field(default_factory=dict)
    """Paths of classes that other domains' recipes load by name."""
    init_tasks: Sequence[str] = ()
    """Additional values of `trainer init --task`."""
    options: Mapping[str, Sequence[CommandOption]] = field(default_factory=dict)
    """Additional options of the commands `init`, `predict`, `embed` and `export`, by command name."""
    exporters: Sequence[Exporter] = ()
    preprocessing_describers: Sequence[str] = ()
    """Paths of functions `(spec: DataSpec) -> dict`, whose entries go in `preprocessing` of a graph's JSON file."""
    report_sections: Sequence[str] = ()
    """Paths of functions `(run: RunData, context: ReportContext) -> ReportContent | None`."""
    sample_formatters: Sequence[str] = ()
    """Paths of functions `(sample, spec: DataSpec) -> str | None`, whose text `trainer inspect` prints."""
    sample_renderers: Sequence[str] = ()
    """Paths of functions `(sample) -> Tensor | None`, whose image `trainer inspect --output` draws."""


@dataclass(frozen=True)
class Manifest:
    """The components and extensions that a domain registers."""

    components: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For each component type, the config names and their paths."""
    task_inferrers: tuple[str, ...] = ()
    """Paths of functions `(data_spec, model) -> task name or None`, consulted if the config has the default task."""
    behavior_changes: Sequence[str] = ()
    """Paths of functions `(format_version, config, process_count) -> list[str]`, which describe the bug fixes that
    change how a stored run resumes."""
    routes: Sequence[str] = ()
    """Paths of functions `(context: ServingContext) -> list[Route]`, for `trainer serve`. Each is called for every
    model, and returns no route for a model that it does not apply to."""
    commands: CommandExtensions = field(default_factory=CommandExtensions)


def format_flag(option_name: str) -> str:
    """Return the command-line flag of an option, such as `--max-new-tokens` for `max_new_tokens`."""
    return f"--{option_name.replace('_', '-')}"
