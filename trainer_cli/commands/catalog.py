"""The components and their options, derived from their constructors, as text and as a JSON Schema."""

import inspect
import json
from typing import Any

from pydantic import PydanticUserError

from trainer_cli import registry
from trainer_cli.config.components import COMPONENT_SCHEMAS
from trainer_cli.config.options import REQUIRED, Option, get_signature
from trainer_cli.config.schema import Component, TrainerConfig
from trainer_cli.errors import InputError, format_suggestion
from trainer_cli.utils.log import pluralize_noun

Schema = dict[str, Any]
_TYPE_DISPLAY_NAMES = {"object": "mapping", "string": "text"}


def format_component_list(component_type: str | None) -> str:
    """Return a listing of the components of `component_type` (singular or plural; None for all) and their options."""
    all_types = registry.BUILT_IN_COMPONENTS
    types_by_plural = {pluralize_noun(name): name for name in all_types}
    component_type = types_by_plural.get(component_type or "", component_type)
    if component_type and component_type not in all_types:
        raise InputError(f"'{component_type}' is not a component type. {format_suggestion(component_type, all_types)}")
    lines = []
    for listed_type in [component_type] if component_type else list(all_types):
        lines.append(f"# {listed_type}")
        for name in registry.list_names(listed_type):
            lines.append(f"{name}: {get_component_summary(listed_type, name)}")
            lines += [f"    {description}" for description in describe_options(listed_type, name)]
        lines.append("")
    return "\n".join(lines).rstrip()


def get_component_summary(component_type: str, name: str) -> str:
    """Return the first paragraph of the component's docstring, on one line."""
    docstring = inspect.cleandoc(registry.resolve_component(component_type, name).__doc__ or "")
    return " ".join(docstring.partition("\n\n")[0].split())


def describe_options(component_type: str, name: str) -> list[str]:
    """Return one `name: type = default` line for each option of the component."""
    options = get_signature(component_type, registry.resolve_component(component_type, name)).options
    return [
        f"{option_name}: {format_type_name(_build_option_schema(option))} {_format_default(option)}"
        for option_name, option in options.items()
    ]


def _format_default(option: Option) -> str:
    return "(required)" if option.default is REQUIRED else f"= {json.dumps(option.default, default=repr)}"


def format_type_name(schema: Schema) -> str:
    """Return the type that a JSON Schema describes, such as `list of integer`."""
    if "anyOf" in schema:
        names = (format_type_name(variant) for variant in schema["anyOf"] if variant.get("type") != "null")
        return " or ".join(dict.fromkeys(names))
    if "enum" in schema or "const" in schema:
        return " or ".join(json.dumps(value) for value in schema.get("enum", [schema.get("const")]))
    if "$ref" in schema:
        return "mapping"
    json_type: str = schema.get("type", "any")
    if json_type == "array":
        return "pair" if "prefixItems" in schema else f"list of {format_type_name(schema.get('items', {}))}"
    return str(schema.get("format", "")) or _TYPE_DISPLAY_NAMES.get(json_type, json_type)


def build_config_schema() -> Schema:
    """Return the JSON Schema of a config file, including the options of every registered component."""
    schema = TrainerConfig.model_json_schema()
    definitions = schema["$defs"]
    for component_type in registry.BUILT_IN_COMPONENTS:
        definitions[component_type] = _build_component_type_schema(component_type)
    definitions["optimizer"]["properties"]["schedule"] = _build_reference("schedule")
    sections = schema["properties"]
    sections["base"] = {
        "type": ["array", "string"],
        "items": {"type": "string"},
        "description": "Configs to merge first.",
    }
    sections |= {name: _build_reference(name) for name in ("model", "task", "optimizer")}
    data_keys = definitions["DataConfig"]["properties"]
    data_keys |= {split: _build_reference("source") for split in ("train", "test")}
    data_keys |= {name: _build_reference(name) for name in ("sampler", "collate")}
    sources_by_name = {
        "type": "object",
        "not": {"required": ["type"]},
        "additionalProperties": _build_reference("source"),
    }
    data_keys["val"] = {"anyOf": [_build_reference("source"), sources_by_name]}
    data_keys["ops"]["items"] = _build_reference("op")
    sections["hooks"] |= _build_named_components_schema("hook")
    data_keys["callbacks"] |= _build_named_components_schema("callback")
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}


def _build_reference(component_type: str) -> Schema:
    return {"$ref": f"#/$defs/{component_type}"}


def _build_named_components_schema(component_type: str) -> Schema:
    """Return the schema of a mapping in which an entry without `type` takes its key as its type."""
    missing_type_schema = {"not": {"required": ["type"]}}
    reference = _build_reference(component_type)
    properties = {
        name: reference | {"if": missing_type_schema, "then": _build_component_schema(component_type, name)}
        for name in registry.list_names(component_type)
    }
    return {"additionalProperties": reference, "properties": properties}


def _build_component_type_schema(component_type: str) -> Schema:
    """Return the schema of `component_type`. It accepts any `type`, and validates the options of registered ones."""
    names = registry.list_names(component_type)
    properties = COMPONENT_SCHEMAS.get(component_type, Component).model_json_schema()["properties"]
    properties["type"] = {"anyOf": [{"enum": names}, {"type": "string"}]}
    cases = [
        {
            "if": {"type": "object", "required": ["type"], "properties": {"type": {"const": name}}},
            "then": _build_component_schema(component_type, name),
        }
        for name in names
    ]
    return {"type": ["object", "string", "null"], "properties": properties, "allOf": cases}


def _build_component_schema(component_type: str, name: str) -> Schema:
    signature = get_signature(component_type, registry.resolve_component(component_type, name))
    common_keys = dict.fromkeys(COMPONENT_SCHEMAS.get(component_type, Component).model_fields, True)
    option_schemas = {option_name: _build_option_schema(option) for option_name, option in signature.options.items()}
    # No option is `required`, because a `base` file may supply it.
    return {
        "description": get_component_summary(component_type, name),
        "properties": common_keys | option_schemas,
        "additionalProperties": signature.accepts_any_option,
    }


def _build_option_schema(option: Option) -> Schema:
    try:
        schema = option.adapter.json_schema()
    except PydanticUserError:
        return {}
    # The only pydantic model that an option can contain is a component, which may also be a bare name.
    component_schema = json.dumps({"anyOf": [{"type": "string"}, {"type": "object"}]})
    schema_json = json.dumps({key: value for key, value in schema.items() if key != "$defs"})
    for name in schema.get("$defs", ()):
        schema_json = schema_json.replace(json.dumps({"$ref": f"#/$defs/{name}"}), component_schema)
    return json.loads(schema_json)
