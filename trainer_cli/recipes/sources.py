"""Building a source from the arguments of `trainer init`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pydantic_core import to_jsonable_python

from trainer_cli.config.options import resolve_constructor
from trainer_cli.config.schema import Component
from trainer_cli.errors import InputError
from trainer_cli.recipes.base import format_val_fraction

_MAX_STREAM_VALIDATION_SAMPLES = 20_000


def build_source(
    source_type: str, defaults: Mapping[str, Any], user_options: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Return the source, and `user_options` in their validated, serializable form."""
    source_config = Component.model_validate({"type": source_type, **defaults, **user_options})
    factory, arguments = resolve_constructor("source", source_config, "option")
    return factory(**arguments), {name: to_jsonable_python(arguments[name]) for name in user_options}


@contextmanager
def explain_option_syntax(example: str) -> Iterator[None]:
    """Append how `init` takes a source's option, with `example`, to an `InputError` that names an option."""
    try:
        yield
    except InputError as error:
        if "`" not in str(error):  # Messages put the names of options in backticks.
            raise
        raise InputError(f"{error}\n`init` takes a source's option after the file, as in {example}.") from None


def format_stream_val_fraction(sample_count: int) -> str:
    """Return the `val_fraction` line for a stream of about `sample_count` samples."""
    return format_val_fraction(f"{min(0.1, _MAX_STREAM_VALIDATION_SAMPLES / sample_count):.2g}")
