"""Print docs/reference.md, which is generated from the config schema and the components' constructors."""

import json
from collections.abc import Iterable, Iterator

from pydantic import BaseModel

from trainer_cli import registry
from trainer_cli.commands.catalog import describe_options, format_type_name, get_component_summary
from trainer_cli.config import schema

SECTION_SCHEMAS: dict[str, type[BaseModel]] = {
    "train": schema.TrainConfig,
    "data": schema.DataConfig,
    "optimizer": schema.OptimizerConfig,
    "sweep": schema.SweepConfig,
}


def format_key_table(section: str, section_schema: type[BaseModel]) -> Iterator[str]:
    """Yield the Markdown lines that describe the keys of one config section."""
    yield f"\n## `{section}` keys\n"
    yield "| Key | Type | Default | Meaning |\n|---|---|---|---|"
    for key, field in section_schema.model_json_schema()["properties"].items():
        default = f"`{json.dumps(field['default'])}`" if "default" in field else "required"
        yield f"| `{key}` | {format_type_name(field)} | {default} | {field['description']} |"


def format_component_table(component_type: str, names: Iterable[str]) -> Iterator[str]:
    """Yield the Markdown lines that describe the built-in components of one type."""
    plural_suffix = "es" if component_type.endswith("s") else "s"
    yield f"\n## {component_type.capitalize()}{plural_suffix}\n"
    yield "| Name | Description | Options |\n|---|---|---|"
    for name in names:
        options = "<br>".join(f"`{option}`" for option in describe_options(component_type, name))
        yield f"| `{name}` | {get_component_summary(component_type, name)} | {options} |"


def main() -> None:
    lines = ["# Reference\n", "`make reference` generates this page. `trainer list` also prints the components."]
    for section, section_schema in SECTION_SCHEMAS.items():
        lines += format_key_table(section, section_schema)
    for component_type, names in registry.BUILT_IN_COMPONENTS.items():
        lines += format_component_table(component_type, names)
    print("\n".join(lines))


if __name__ == "__main__":
    main()
