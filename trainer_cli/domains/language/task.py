"""The task of predicting each position's next token."""

from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from trainer_cli.config.schema import Count, LossOption, MetricOption
from trainer_cli.data.batch import Batch, map_tensors
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.metrics import MaskedTokenMetric, Perplexity, flatten_targets
from trainer_cli.domains.language.models import families, router_loss
from trainer_cli.domains.language.post_training.completion_task import CompletionTask
from trainer_cli.domains.language.rewards.base import RewardOption
from trainer_cli.domains.language.rewards.generating_task import GeneratingTask
from trainer_cli.errors import InputError
from trainer_cli.tasks.base import DRY_RUN_ROW_COUNT, Losses, LossOnlyOutput, Task
from trainer_cli.tasks.metrics.base import Metric
from trainer_cli.tasks.supervised import SupervisedTask, get_targets, to_full_precision
from trainer_cli.utils.capabilities import Capability, declare_capabilities

if TYPE_CHECKING:
    from trainer_cli.engine.hook import Hook
    from trainer_cli.inference.loaded_model import LoadedModel
    from trainer_cli.inference.prediction.predictor import Predictor

_DRY_RUN_TOKEN_COUNT = 16


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class LanguageModel(SupervisedTask, GeneratingTask):
    """The model returns logits for each position's next token. The loss is a mean over tokens. Metric: `perplexity`."""

    target_kind = "tokens"
    default_loss = "cross_entropy"
    built_in_metric_names = ("perplexity",)

    def __init__(
        self,
        data_spec: DataSpec,
        loss: LossOption | None = None,
        metrics: list[MetricOption] | None = None,
        generation_metrics: list[RewardOption] | None = None,
        max_new_tokens: Count | None = None,
    ) -> None:
        super().__init__(data_spec, loss, metrics)
        self.configure_generation(generation_metrics, max_new_tokens)

    def check_outputs(self, outputs: Any) -> None:
        super().check_outputs(outputs)
        if outputs.ndim != 3 or outputs.shape[2] < (self.spec.vocab_size or 0):
            raise InputError(
                f"task.type=language_model needs logits of shape (samples, positions, "
                f"{self.spec.vocab_size or 'vocabulary size'}), but the model returned {tuple(outputs.shape)}."
            )

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        """Return the logits. Those of a mixture of experts have its weighted `router_loss` as an attribute."""
        if not router_loss.has_router_loss(model):
            return super().forward(model, batch)
        if "input" in batch and "target" in batch:
            batch = batch | {"input": router_loss.add_padding_mask(batch["input"], batch["target"])}
        logits = super().forward(model, batch)
        logits.router_loss = router_loss.compute_router_loss(model, logits)
        return logits

    def loss(self, outputs: Tensor, batch: Batch) -> Losses:
        model_loss = self.get_model_loss(outputs, batch)
        if model_loss is not None:
            return model_loss
        loss = self.criterion(*self.for_metrics(outputs, batch))
        auxiliary_loss = getattr(outputs, "router_loss", None)
        return loss if auxiliary_loss is None else loss + auxiliary_loss

    @property
    def has_default_cross_entropy(self) -> bool:
        """Whether the loss is the mean cross-entropy, with no class weights or label smoothing."""
        criterion = self.criterion
        if type(criterion) is not nn.CrossEntropyLoss:
            return False
        is_unweighted_mean = criterion.weight is None and criterion.reduction == "mean"
        return is_unweighted_mean and not criterion.label_smoothing and criterion.ignore_index == IGNORED_TARGET

    def weight(self, batch: Batch) -> Tensor:
        return (_get_next_tokens(batch) != getattr(self.criterion, "ignore_index", IGNORED_TARGET)).sum()

    def metrics(self) -> list[Metric]:
        implied_options = {"task": "multiclass", "num_classes": self.spec.vocab_size, "ignore_index": IGNORED_TARGET}
        extra_metrics = self.build_extra_metrics(**implied_options)
        return [Perplexity(), *(MaskedTokenMetric(metric, self.spec.vocab_size) for metric in extra_metrics)]

    def for_metrics(self, outputs: Tensor | LossOnlyOutput, batch: Batch) -> tuple[Any, Tensor]:
        targets = flatten_targets(_get_next_tokens(batch))
        if isinstance(outputs, LossOnlyOutput):
            return outputs, targets
        return to_full_precision(outputs).flatten(0, 1), targets

    def list_loss_changes(self, model: nn.Module) -> list[str]:
        """Describe the fixes since format 2 to the loss of `model`."""
        if not router_loss.has_router_loss(model):
            return []
        return ["a mixture of experts: the router loss was dropped, and is now part of the loss"]

    def list_redefined_metrics(self) -> list[str]:
        """Return the names of the metrics whose definition has changed since format 2.

        Until format 2, `exact_match` counted single tokens, including those without a target.
        """
        metrics = LanguageModel.metrics(self)
        return [name for metric in metrics if getattr(metric, "is_per_sequence", False) for name in metric.directions]

    def build_default_hooks(self) -> dict[str, "Hook"]:
        from trainer_cli.domains.language.sample_answers import SampleAnswers

        return {"sample_answers": SampleAnswers()} if self.spec.get_target_encoder(ChatTokens) else {}

    def build_predictor(self, model: "LoadedModel") -> "Predictor":
        from trainer_cli.domains.language.text_prediction import TextPredictor

        return TextPredictor(model)

    def shorten_dry_run_batch(self, model: nn.Module, batch: Batch) -> Batch:
        """Return `batch` with fewer rows and tokens if `chunked_loss` applies, and otherwise unchanged.

        A step with `chunked_loss` never allocates the logits of a full batch, so the dry run must not either.
        """
        is_chunked = type(self) is LanguageModel and self.has_default_cross_entropy
        if not (is_chunked and families.is_transformers_model(model)):
            return batch
        if "input" not in batch or not isinstance(batch.get("target"), Tensor):
            return batch
        return map_tensors(_shorten_sequences, batch)


def has_custom_forward(task: Task) -> bool:
    """Return whether user code overrides the task's `forward`, so that generation must call the model through it."""
    return type(task).forward not in (Task.forward, LanguageModel.forward, CompletionTask.forward)


def _shorten_sequences(tensor: Tensor) -> Tensor:
    rows = tensor[:DRY_RUN_ROW_COUNT]
    return rows[:, -_DRY_RUN_TOKEN_COUNT:] if tensor.ndim == 2 else rows


def _get_next_tokens(batch: Batch) -> Tensor:
    targets = get_targets(batch)
    if "labels" in batch and "input_ids" in batch:  # By Hugging Face's convention, labels are not shifted yet.
        return nn.functional.pad(targets[:, 1:], (0, 1), value=IGNORED_TARGET)
    return targets
