"""The description of the output layer that a task requires of a model."""

from dataclasses import dataclass

from trainer_cli.data.encoders.tokens import Tokens
from trainer_cli.data.schema import DataSpec

PER_SAMPLE_HEAD = "per_sample"  # Outputs have the shape (samples, output_size).
NEXT_TOKEN_HEAD = "next_token"  # Outputs have the shape (samples, positions, vocabulary size).


@dataclass(frozen=True)
class HeadSpec:
    """A model constructor that has a `head_spec` parameter receives the result of `Task.get_head_spec`."""

    output_size: int | None
    """The number of outputs for each sample or position. None means that the model's vocabulary size is used."""

    type: str = PER_SAMPLE_HEAD
    """The layout of the outputs. Any name that both the task and the model support is valid."""


def infer_head_spec(data_spec: DataSpec) -> HeadSpec:
    """Return the head that predicts the targets of `data_spec`. Raise `InputError` if they define no output size."""
    if data_spec.get_target_encoder(Tokens):
        return HeadSpec(data_spec.vocab_size, NEXT_TOKEN_HEAD)
    return HeadSpec(data_spec.num_outputs)


def get_output_size(data_spec: DataSpec, head_spec: HeadSpec | None) -> int:
    """Return the width of a per-sample head: that of `head_spec` if it has one, or else that of the targets."""
    if head_spec and head_spec.type != NEXT_TOKEN_HEAD and head_spec.output_size:
        return head_spec.output_size
    return data_spec.num_outputs
