"""Strict reading of stored mappings: an unknown key is an error, since ignoring it would reset state silently."""

from collections.abc import Iterable
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from trainer_cli.errors import InputError, format_truncated_list

M = TypeVar("M", bound=BaseModel)


class UnknownStoredKeyError(InputError):
    """A stored file has a key, attribute or class name that this release does not define."""

    def __init__(self, location: str, keys: Iterable[object]) -> None:
        super().__init__(
            f"Cannot restore {location}: unknown stored key {format_truncated_list(map(repr, keys))}. "
            "Use the release of trainer that wrote it, which run.json records under starts[].versions."
        )


def check_known_keys(stored_keys: Iterable[str], known_keys: Iterable[str], location: str) -> None:
    """Raise `UnknownStoredKeyError` for `location` if any of `stored_keys` is not in `known_keys`."""
    unknown_keys = set(stored_keys).difference(known_keys)
    if unknown_keys:
        raise UnknownStoredKeyError(location, sorted(unknown_keys, key=str))


def parse_stored_model(model_class: type[M], stored_fields: object, location: str) -> M:
    """Validate `stored_fields` as a `model_class` that forbids extra fields.

    Raises `UnknownStoredKeyError` if extra fields are the only errors, and pydantic's `ValidationError` otherwise.
    """
    try:
        return model_class.model_validate(stored_fields)
    except ValidationError as error:
        details = error.errors()
        if any(detail["type"] != "extra_forbidden" for detail in details):
            raise
        key_paths = [".".join(map(str, detail["loc"])) for detail in details]
        raise UnknownStoredKeyError(location, key_paths) from None
