"""The role, padding value and dynamic axes of each field of a sample."""

from collections.abc import Mapping
from typing import Literal

from pydantic import BaseModel, ConfigDict

from trainer_cli.data.batch import TARGET_KEYS

FieldRole = Literal["values", "image", "tokens", "mask", "target"]


class FieldSpec(BaseModel):
    """How ops, collators and exporters must treat one field.

    Attributes:
        role: A `mask` is discrete, so it is never interpolated or blended. A `target` may be a mask, depending on its
            values. `values` implies nothing.
        padding_value: The value that pads the field, or None for the collator's default.
        dynamic_axes: The axes whose size varies between batches. Axis 0 is the batch axis and is not listed.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    role: FieldRole = "values"
    padding_value: int | float | None = None
    dynamic_axes: tuple[int, ...] = ()


FieldSpecs = Mapping[str, FieldSpec]

_DEFAULT_MASK_SPEC = FieldSpec(role="mask", padding_value=0)
_DEFAULT_TARGET_SPEC = FieldSpec(role="target")
_DEFAULT_VALUES_SPEC = FieldSpec()


def resolve_field_spec(key: str, declared_specs: FieldSpecs) -> FieldSpec:
    """Return the spec of the field at the dotted path `key`.

    A tensor in an `input` mapping is declared under its own name, without `input.`. An undeclared field, such as one
    from a user's dataset or op, gets a default from its name: it is a mask if the name contains `mask`, and a target
    if it starts with one of `TARGET_KEYS`.
    """
    declared_spec = declared_specs.get(key.removeprefix("input."))
    if declared_spec is not None:
        return declared_spec
    if "mask" in key.lower():
        return _DEFAULT_MASK_SPEC
    if key.partition(".")[0] in TARGET_KEYS:
        return _DEFAULT_TARGET_SPEC
    return _DEFAULT_VALUES_SPEC
