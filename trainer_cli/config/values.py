"""Validating config values with pydantic, and converting its errors to messages about config keys."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trainer_cli.config.merging import KeyPath, get_node
from trainer_cli.config.yaml_io import UnquotedScalar, infer_scalar_types

_STRING_EXPECTED_ERRORS = ("string_type", "path_type")


@dataclass(frozen=True)
class ConfigViolation:
    """A validation error at one key of the config."""

    key_path: KeyPath
    message: str
    is_unknown_key: bool = False


def validate_value(
    validator: Callable[[Any], Any], raw_value: Any, key_path: KeyPath = ()
) -> tuple[Any, list[ConfigViolation]]:
    """Run a pydantic `validator` on the value at `key_path`. Return the result, or None and the violations.

    Where a string is expected and an unquoted scalar was parsed as a number or a boolean, its source text is used.
    """
    root = {"value": infer_scalar_types(raw_value)}
    while True:
        try:
            return validator(root["value"]), []
        except ValidationError as error:
            located_errors = [(_get_error_path(raw_value, details), details) for details in error.errors()]
        string_paths = {
            path
            for path, details in located_errors
            if details["type"] in _STRING_EXPECTED_ERRORS
            and isinstance(get_node(raw_value, path), UnquotedScalar)
            and not isinstance(get_node(root["value"], path), str)
        }
        if not string_paths:
            return None, _build_violations(located_errors, key_path)
        for path in string_paths:
            full_path = ("value", *path)
            get_node(root, full_path[:-1])[full_path[-1]] = str(get_node(raw_value, path))


def _get_error_path(raw_value: Any, details: ErrorDetails) -> KeyPath:
    """Return the error's location without the union member names that pydantic inserts."""
    path: KeyPath = ()
    for depth, key in enumerate(details["loc"], 1):
        parent = get_node(raw_value, path)
        is_missing_key = details["type"] == "missing" and depth == len(details["loc"])
        is_list_index = isinstance(parent, list) and isinstance(key, int)
        if is_list_index or (isinstance(parent, dict) and (key in parent or is_missing_key)):
            path = (*path, key)
    return path


def _build_violations(located_errors: list[tuple[KeyPath, ErrorDetails]], key_path: KeyPath) -> list[ConfigViolation]:
    errors_by_path: dict[KeyPath, list[ErrorDetails]] = {}
    for path, details in located_errors:
        errors_by_path.setdefault(path, []).append(details)
    return [
        ConfigViolation((*key_path, *path), _format_errors(errors), errors[0]["type"] == "extra_forbidden")
        for path, errors in errors_by_path.items()
    ]


def _format_errors(errors: list[ErrorDetails]) -> str:
    """Return one message for the `errors` of one value. A union type has one error for each member."""
    if errors[0]["type"] == "missing":
        return "is required."
    expected = " or ".join(dict.fromkeys(map(_format_expectation, errors)))
    actual = errors[0]["input"]
    if isinstance(actual, dict) and errors[0]["type"] == "value_error":
        return f"{expected}."
    prefix = "" if expected[0].isupper() else "should be "
    hint = " Write decimals with a point." if re.fullmatch(r"-?\d*,\d+", str(actual)) else ""
    return f"{prefix}{expected}, not {actual!r}.{hint}"


def _format_expectation(details: ErrorDetails) -> str:
    if details["type"] in ("model_type", "dict_type"):
        return "a mapping, such as {name: ...}"
    return re.sub(r"^(Value error, )?(Input should be )?|, unable to .*", "", details["msg"])
