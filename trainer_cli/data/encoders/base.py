"""The interface of encoders, which store the preprocessing parameters fitted on the training split."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

from pydantic import BaseModel, ConfigDict

from trainer_cli import registry
from trainer_cli.data.fields import FieldSpec
from trainer_cli.data.histograms import Histogram
from trainer_cli.utils.capabilities import Capability, declare_capabilities


class ScaledFeature(Protocol):
    """One standardized numeric feature in a table's `input`."""

    mean: float
    std: float
    quantiles: list[float]


class Encoder(BaseModel):
    """The fitted preprocessing of one input or target. Its fields are immutable, and are saved with the model."""

    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")

    def to_dict(self) -> dict[str, Any]:
        """Return the fields and the registered `type`, which `load_encoder` reads back."""
        return {"type": registry.get_registered_name("encoder", type(self)), **self.model_dump()}

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        """Return the entries for an exported graph's description. `name` is this encoder's input or target."""
        return {}

    def format_summary(self) -> str:
        """Return a short description of the fitted values, for the run summary."""
        return ""

    def get_input_width(self) -> int:
        """Return the number of features that this encoder contributes to a table's `input`. The default is 0."""
        return 0

    def get_scaled_features(self) -> Sequence[ScaledFeature]:
        """Return the standardized numeric features that this encoder contributes to a table's `input`."""
        return ()

    def get_typical_features(self, histogram: Histogram | None) -> list[float]:
        """Return this encoder's part of a table's `input` for a typical training value, such as the median."""
        return [0.0] * self.get_input_width()

    def get_category_count(self) -> int | None:
        """Return the number of distinct codes if this encoder outputs a category code, and otherwise None."""
        return None

    def get_extra_tensor_specs(self) -> dict[str, FieldSpec]:
        """Return the specs of this column's output tensors other than `input`, keyed by a name such as `tokens`."""
        return {}

    def get_configured_options(self) -> tuple[Any, ...]:
        """Return the options set in the config. A previous model's encoder is reused only if they are equal."""
        return ()

    def extend_categories(self, other_encoder: Self) -> Self:
        """Return a copy with the new categories of `other_encoder` appended, so that existing codes do not change."""
        return self

    def inherit_value_range(self, previous_encoder: Encoder) -> Self:
        """Return a copy that maps raw input values to the same range as a previous model's encoder."""
        return self

    def inherit_target(self, previous_encoder: Encoder, has_same_inputs: bool) -> Self:
        """Return this target encoder, adapted so that a previous model's output layer remains valid.

        `has_same_inputs` is True if both models read the same table columns.
        """
        return self


@declare_capabilities(Capability.BUILT_IN)
class IdentityEncoder(Encoder):
    """Passes values to the model unchanged."""

    full_scale: int | None = None  # 1 or 255, if the training values span that range, as pixels do.

    def inherit_value_range(self, previous_encoder: Encoder) -> Self:
        return self.model_copy(update={"full_scale": getattr(previous_encoder, "full_scale", None) or self.full_scale})


def load_encoder(stored_fields: Encoder | Mapping[str, Any]) -> Encoder:
    """Return the encoder that `Encoder.to_dict` serialized. An `Encoder` is returned unchanged."""
    if isinstance(stored_fields, Encoder):
        return stored_fields
    fields = dict(stored_fields)
    return registry.resolve_component("encoder", fields.pop("type"))(**fields)
