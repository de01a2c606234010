"""Track how an op's settings have changed during a run, relative to their configured values."""

from collections.abc import Mapping
from typing import Any

SettingChanges = dict[str, list[Any]]  # For each name: `[configured value, current value]`.
_SCALAR_TYPES = (bool, int, float, str, type(None))


def get_scalar_settings(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the public `attributes` that are scalars or flat sequences of scalars, the latter as lists."""
    settings = {}
    for name, value in attributes.items():
        is_sequence = isinstance(value, list | tuple)
        items = value if is_sequence else [value]
        if name[0] != "_" and all(isinstance(item, _SCALAR_TYPES) for item in items):
            settings[name] = list(value) if is_sequence else value
    return settings


def find_changes(configured_settings: Mapping[str, Any], attributes: Mapping[str, Any]) -> SettingChanges:
    """Return the scalar settings among `attributes` that differ from their `configured_settings` values."""
    settings = get_scalar_settings(attributes)
    return {
        name: [configured_settings.get(name), value]
        for name, value in settings.items()
        if value != configured_settings.get(name)
    }


def apply_changes(changes: SettingChanges, configured_settings: Mapping[str, Any], attributes: dict[str, Any]) -> None:
    """Reset `attributes` to `configured_settings`, then apply the `changes` whose configured value is the same."""
    values = {
        name: configured_settings[name]
        for name in find_changes(configured_settings, attributes)
        if name in configured_settings
    }
    for name, (original_value, changed_value) in changes.items():
        if configured_settings.get(name) == original_value:
            values[name] = changed_value
    for name, value in get_scalar_settings(values).items():
        attributes[name] = tuple(value) if isinstance(attributes.get(name), tuple) and value else value
