"""The parameters that map outputs to predictions. They are fitted on held-out rows and saved with the weights."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from trainer_cli.checkpoint.reader import POSTPROCESSING_FILE, SavedModel
from trainer_cli.config.schema import Probability
from trainer_cli.state.stored_keys import parse_stored_model

ThresholdGoal = Annotated[dict[Literal["recall", "precision"], Probability], Field(min_length=1, max_length=1)]
Threshold = Probability | Literal["f1"] | ThresholdGoal


class PostprocessingParameters(BaseModel):
    """Calibration, threshold and interval parameters. The defaults leave the model's outputs unchanged."""

    model_config = ConfigDict(extra="forbid")

    scale: float = 1.0  # Logits are multiplied by this before the softmax or sigmoid.
    offsets: list[float] | None = None  # Added to the scaled logits, to undo class weights or resampling.
    threshold: float | None = None  # The minimum probability at which the positive class, or a label, is predicted.
    fitted_for: str = ""  # The task options that `threshold` was fitted for.
    margins: list[list[float]] = []  # Entry i has each target's margin for an interval that covers (i + 1) / 1000.
    # For each target, the (prediction, scale) knots of a piecewise linear multiplier of `margins`, if any.
    error_scales: list[list[tuple[float, float]]] = []
    margin_increments: list[list[float]] = []  # Like `margins`, but added after that multiplication, if there are any.
    combination_weights: list[float] = []  # If the outputs are several candidate predictions, the weight of each.
    interval_factors: list[list[float]] = []  # For each interval that the model predicts, a width factor per output.

    @classmethod
    def from_saved(cls, saved_model: SavedModel) -> Self | None:
        """Return the stored parameters, or None if the model was not validated at the step of its checkpoint."""
        if POSTPROCESSING_FILE not in saved_model.manifest.files:
            return None
        return parse_stored_model(
            cls, saved_model.read_json(POSTPROCESSING_FILE), f"{saved_model.name}/{POSTPROCESSING_FILE}"
        )


class PostprocessedOutputs(NamedTuple):
    """Each row's prediction, and its probabilities if the task has any."""

    prediction: Tensor
    probabilities: Tensor | None = None

    def map_tensors(self, function: Callable[[Tensor], Tensor]) -> "PostprocessedOutputs":
        probabilities = None if self.probabilities is None else function(self.probabilities)
        return PostprocessedOutputs(function(self.prediction), probabilities)
