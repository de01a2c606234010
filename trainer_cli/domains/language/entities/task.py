"""The task of finding entities in a text."""

from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import functional

from trainer_cli.config.schema import Positive
from trainer_cli.data.batch import Batch, select_rows
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.head_spec import HeadSpec
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.entities.head import PER_TOKEN_HEAD
from trainer_cli.domains.language.entities.metrics import EntityMetric
from trainer_cli.domains.language.entities.rows import WORD_NUMBERS_FIELD
from trainer_cli.domains.language.entities.tags import TagSet
from trainer_cli.domains.language.entities.tokens import get_window_tokens
from trainer_cli.errors import InputError
from trainer_cli.tasks.base import DRY_RUN_ROW_COUNT, Task
from trainer_cli.tasks.metrics.base import Metric
from trainer_cli.utils.capabilities import Capability, declare_capabilities

if TYPE_CHECKING:
    from trainer_cli.inference.loaded_model import LoadedModel
    from trainer_cli.inference.prediction.predictor import Predictor

TASK_NAME = "token_classification"


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class TokenClassification(Task):
    """The model returns logits for each token of the source `tagged_text`, and the loss is their cross-entropy.

    Only each word's first token has a loss, since only its prediction is decoded.
    `outside_weight` multiplies the loss of the words outside entities. A lower value trades precision for recall.
    Metrics, over complete entities: `f1`, `precision`, `recall`, `f1_macro`.
    """

    takes_logits = True
    not_saved = ("_spec",)

    def __init__(self, data_spec: DataSpec, outside_weight: Positive = 1.0) -> None:
        self._spec = data_spec
        self.outside_weight = outside_weight
        self._outside_index = TagSet.from_spec(data_spec).outside_index

    @classmethod
    def resolve_config(cls, config: Any, data_spec: DataSpec, inferred_type: str | None) -> Any:
        if get_window_tokens(data_spec) is None:
            raise InputError(
                f"task.type={config.type} requires data.train.type=tagged_text, but the data has the inputs "
                f"{list(data_spec.inputs)}."
            )
        return config

    @classmethod
    def get_head_spec(cls, data_spec: DataSpec) -> HeadSpec:
        return HeadSpec(data_spec.num_outputs, PER_TOKEN_HEAD)

    def check_outputs(self, outputs: Any) -> None:
        class_count = self._spec.num_outputs
        if not (isinstance(outputs, Tensor) and outputs.shape[2:] == (class_count,)):
            actual = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
            raise InputError(
                f"task.type={TASK_NAME} needs outputs of shape (samples, tokens, {class_count}); got {actual}."
            )

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        targets = batch["target"].where(batch[WORD_NUMBERS_FIELD] > 0, IGNORED_TARGET).flatten()
        losses = functional.cross_entropy(outputs.flatten(0, 1).float(), targets, reduction="none")
        weighted_losses = losses.where(targets != self._outside_index, losses * self.outside_weight)
        return weighted_losses.sum() / self.weight(batch).clamp(min=1)

    def weight(self, batch: Batch) -> Tensor:
        return (batch[WORD_NUMBERS_FIELD] > 0).sum()

    def shorten_dry_run_batch(self, model: Any, batch: Batch) -> Batch:
        return select_rows(batch, slice(DRY_RUN_ROW_COUNT))

    def metrics(self) -> list[Metric]:
        return [EntityMetric(TagSet.from_spec(self._spec), self._context.group)]

    def for_metrics(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        return outputs, batch

    def build_predictor(self, model: "LoadedModel") -> "Predictor":
        from trainer_cli.domains.language.entities.prediction import EntityPredictor

        return EntityPredictor(model)
