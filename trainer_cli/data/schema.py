"""The schema of a model's inputs and targets. It is fitted on the training split, and saved in every checkpoint."""

from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator

from trainer_cli.data.encoders.base import Encoder, ScaledFeature, load_encoder
from trainer_cli.data.encoders.multi_label import MultiLabelEncoder
from trainer_cli.data.encoders.targets import ClassLabels, Label, NumberTarget
from trainer_cli.data.encoders.tokens import Tokens
from trainer_cli.data.fields import FieldSpec, resolve_field_spec
from trainer_cli.data.histograms import Histogram
from trainer_cli.errors import InputError

# Built-in sources support `classes`, `numbers`, `tags`, `tokens` and `raw`. A user's source and task may use others.
TargetKind = str
AnyEncoder = Annotated[Encoder, PlainValidator(load_encoder), PlainSerializer(Encoder.to_dict)]
EncoderT = TypeVar("EncoderT", bound=Encoder)


class TensorSpec(BaseModel):
    """The name, shape and dtype of a model's input or output. None in `shape` marks a dynamic axis."""

    model_config = ConfigDict(extra="forbid")

    name: str
    shape: tuple[int | None, ...]
    dtype: str


class DataSpec(BaseModel):
    """The schema of the data. It is passed to a model or task whose constructor has a `data_spec` parameter.

    Attributes:
        inputs: The input encoders. A table has one for each column that is used.
        targets: The target encoders.
        tensors: The tensors that the model receives, after the encoders and the ops.
        has_input: Whether those tensors are under the batch's `input` key, and not under their own names.
        field_specs: The result of the training source's `get_field_specs`.
        table_columns: All column names of a training table that has no header.
        text_context_columns: The columns that an op appends to the text that it tokenizes.
        sample_count: For a stream, the estimated number of samples per epoch.
        fold_count: In cross-validation, the number of ensemble members.
        histograms: For a table, the training distribution of each input column that has one.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    inputs: dict[str, AnyEncoder] = {}
    targets: dict[str, AnyEncoder] = {}
    tensors: list[TensorSpec] = []
    has_input: bool = True
    field_specs: dict[str, FieldSpec] = {}
    table_columns: list[str] | None = None
    text_context_columns: list[str] = []
    sample_count: int | None = None
    fold_count: int | None = None
    histograms: dict[str, Histogram] = {}

    def replace(self, **fields: Any) -> Self:
        """Return a copy with `fields` changed. Raises `TypeError` for a name that is not a field."""
        if unknown_names := fields.keys() - type(self).model_fields.keys():
            raise TypeError(f"DataSpec has no field '{min(unknown_names)}'.")
        return self.model_copy(update=fields)

    def get_input_encoders(self, encoder_type: type[EncoderT]) -> dict[str, EncoderT]:
        """Return the input encoders that are instances of `encoder_type`, by input name."""
        return {name: encoder for name, encoder in self.inputs.items() if isinstance(encoder, encoder_type)}

    def get_target_encoder(self, encoder_type: type[EncoderT]) -> EncoderT | None:
        """Return the first target encoder that is an instance of `encoder_type`, or None."""
        return next((encoder for encoder in self.targets.values() if isinstance(encoder, encoder_type)), None)

    def get_field_spec(self, key: str) -> FieldSpec:
        """Return the declared or default spec of the field at the dotted path `key`."""
        return resolve_field_spec(key, self.field_specs)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one sample, with 0 for a dynamic axis. Raises `InputError` unless there is one input tensor."""
        if len(self.tensors) != 1:
            if self.get_extra_inputs():
                columns = list(dict.fromkeys(column for column, _ in self.get_extra_inputs().values()))
                raise InputError(f"The text or image columns {columns} require model.type: tabular.")
            names = [tensor.name for tensor in self.tensors]
            raise InputError(f"This model takes one tensor as `input`, but the data provides {names or 'none'}.")
        return tuple(size or 0 for size in self.tensors[0].shape[1:])

    @property
    def classes(self) -> list[Label] | None:
        """The class labels in output order, or None if the target is not a class."""
        encoder = self.get_target_encoder(ClassLabels)
        return encoder.classes if encoder else None

    @property
    def tags(self) -> list[str | int] | None:
        """The labels in output order, or None if the target is not multi-label."""
        encoder = self.get_target_encoder(MultiLabelEncoder)
        return encoder.tags if encoder else None

    @property
    def vocab_size(self) -> int | None:
        """The size of the vocabulary, or None if the target is not a token."""
        encoder = self.get_target_encoder(Tokens)
        return encoder.vocab_size if encoder else None

    @property
    def num_outputs(self) -> int:
        """The number of regression targets, labels or classes. Raises `InputError` if the data has none of them."""
        if number_encoder := self.get_target_encoder(NumberTarget):
            return number_encoder.size
        if labels := self.tags or self.classes:
            return len(labels)
        target_types = {name: type(encoder).__name__ for name, encoder in self.targets.items()}
        raise InputError(f"This model requires classification or regression targets; got {target_types or 'none'}.")

    @property
    def features(self) -> list[ScaledFeature]:
        """The standardized features at the start of a table's `input`. One code per category column follows them."""
        return [feature for encoder in self.inputs.values() for feature in encoder.get_scaled_features()]

    @property
    def category_sizes(self) -> list[int]:
        """The number of distinct codes of each category column, in the order of `input`."""
        counts = (encoder.get_category_count() for encoder in self.inputs.values())
        return [category_count for category_count in counts if category_count is not None]

    def get_column_ranges(self) -> dict[str, range]:
        """Return the indices in a table's `input` that each column fills. Category columns come last."""
        column_ranges = {}
        start = 0
        for name in sorted(self.inputs, key=lambda name: self.inputs[name].get_category_count() is not None):
            if width := self.inputs[name].get_input_width():
                column_ranges[name] = range(start, start + width)
                start += width
        return column_ranges

    def get_extra_inputs(self) -> dict[str, tuple[str, str]]:
        """Return the tensors other than `input` that a table's columns are encoded as.

        A key such as `tokens_0` maps to the column's name and to the encoder's name for the tensor, such as `tokens`.
        """
        columns = [name for name, encoder in self.inputs.items() if encoder.get_extra_tensor_specs()]
        return {
            f"{tensor_name}_{index}": (column, tensor_name)
            for index, column in enumerate(columns)
            for tensor_name in self.inputs[column].get_extra_tensor_specs()
        }

    def get_extra_input_specs(self) -> dict[str, FieldSpec]:
        """Return the spec of each tensor in `get_extra_inputs`."""
        return {
            key: self.inputs[column].get_extra_tensor_specs()[tensor_name]
            for key, (column, tensor_name) in self.get_extra_inputs().items()
        }

    @property
    def is_single_image_input(self) -> bool:
        """Whether a table's only input is one image column. The images are then the batch's `input`."""
        roles = [field_spec.role for field_spec in self.get_extra_input_specs().values()]
        return roles == ["image"] and not self.get_column_ranges()

    def get_used_columns(self) -> list[str]:
        """Return the names of the table columns that the model reads."""
        extra_columns = [column for column, _ in self.get_extra_inputs().values()]
        return list(dict.fromkeys([*self.get_column_ranges(), *extra_columns]))

    def has_same_columns(self, other_spec: "DataSpec") -> bool:
        """Return whether both specs are of tables and use the same columns, ignoring case and order."""
        columns = {name.casefold() for name in self.get_used_columns()}
        return bool(columns) and columns == {name.casefold() for name in other_spec.get_used_columns()}

    def inherit_encoders(self, previous_spec: "DataSpec", allow_new_categories: bool) -> Self:
        """Return a copy that reuses a previous model's encoders where they apply, so that its weights stay valid.

        With `allow_new_categories`, categories that only this data has are appended to the previous ones.
        """
        inputs = {
            name: encoder.inherit_value_range(previous_spec.inputs[name]) if name in previous_spec.inputs else encoder
            for name, encoder in self.inputs.items()
        }
        has_same_columns = self.has_same_columns(previous_spec)
        if has_same_columns:
            current_encoders = {name.casefold(): encoder for name, encoder in inputs.items()}
            inputs = {
                name: _inherit_column_encoder(current_encoders.get(name.casefold()), encoder, allow_new_categories)
                for name, encoder in previous_spec.inputs.items()
            }
        previous_targets = {_normalize_target_name(name): encoder for name, encoder in previous_spec.targets.items()}
        targets = dict(self.targets)
        for name, encoder in self.targets.items():
            if previous_encoder := previous_targets.get(_normalize_target_name(name)):
                targets[name] = encoder.inherit_target(previous_encoder, has_same_columns)
        histograms = {name.casefold(): histogram for name, histogram in self.histograms.items()}
        renamed_histograms = {name: histograms[name.casefold()] for name in inputs if name.casefold() in histograms}
        return self.replace(inputs=inputs, targets=targets, histograms=renamed_histograms)


def check_class_count(spec: DataSpec) -> None:
    """Raise `InputError` if a table's target column has fewer than two classes."""
    if spec.classes is not None and len(spec.classes) < 2:
        raise InputError(
            f"The target column '{next(iter(spec.targets))}' needs at least two different labels, "
            f"but has {spec.classes}."
        )


def _normalize_target_name(name: str) -> frozenset[str]:
    """Return a key that ignores the case and order of a target's comma-separated column names."""
    return frozenset(name.casefold().split(", "))


def _inherit_column_encoder(
    current_encoder: Encoder | None, previous_encoder: Encoder, allow_new_categories: bool
) -> Encoder:
    if current_encoder is None:
        return previous_encoder
    if current_encoder.get_configured_options() != previous_encoder.get_configured_options():
        return current_encoder
    if allow_new_categories and current_encoder.get_category_count() is not None:
        return previous_encoder.extend_categories(current_encoder)
    return previous_encoder
