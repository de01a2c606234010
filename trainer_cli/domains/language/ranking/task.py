"""The task of scoring how relevant a passage is to a query, with a model that reads both together."""

from typing import TYPE_CHECKING, Any

from torch import Tensor

from trainer_cli.config.schema import LossOption
from trainer_cli.data.batch import Batch
from trainer_cli.data.encoders.targets import NumberTarget
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.pairs.text_keys import TEXT_KEYS_FIELD
from trainer_cli.domains.language.ranking.baseline import BaselineCache, MetricWithBaseline
from trainer_cli.domains.language.ranking.metrics import RERANKING_METRICS
from trainer_cli.errors import InputError
from trainer_cli.tasks.metrics.base import Metric
from trainer_cli.tasks.supervised import SupervisedTask, get_targets
from trainer_cli.utils.capabilities import Capability, declare_capabilities

if TYPE_CHECKING:
    from trainer_cli.inference.loaded_model import LoadedModel
    from trainer_cli.inference.prediction.predictor import Predictor


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Reranking(SupervisedTask):
    """The model returns one logit for a query and a passage. The training labels' range is mapped to [0, 1].

    Metrics, over each query's own passages: `recall_at_1`, `recall_at_10`, `mrr`, `ndcg_at_10`.
    """

    target_kind = "numbers"
    default_loss = "binary_cross_entropy"
    built_in_metric_names = RERANKING_METRICS.names
    not_saved = ("_baseline_cache",)

    def __init__(self, data_spec: DataSpec, loss: LossOption | None = None) -> None:
        super().__init__(data_spec, loss)
        encoder = data_spec.get_target_encoder(NumberTarget)
        if encoder is None or encoder.size != 1 or encoder.value_range is None:
            raise InputError(f"reranking requires one numeric target; got {', '.join(data_spec.targets) or 'none'}.")
        self._min_label, self._max_label = encoder.value_range
        if self._min_label == self._max_label:
            raise InputError(
                f"Every training row has the label {self._min_label:g}, but reranking requires relevant and "
                "irrelevant passages."
            )
        self._baseline_cache: BaselineCache = {}

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        if TEXT_KEYS_FIELD not in batch:
            raise InputError(
                f"task.type=reranking requires a pair of texts, but the batch has only {list(batch)}. "
                "Set data.ops: [{type: tokenize, column: [QUERY, PASSAGE], tokenizer: MODEL}]."
            )
        targets = (self._compute_gains(batch) / (self._max_label - self._min_label)).clamp(max=1)
        return self.compute_mean_loss(outputs.float(), targets.view_as(outputs), batch)

    def _compute_gains(self, batch: Batch) -> Tensor:
        return (get_targets(batch).flatten().float() - self._min_label).clamp(min=0)

    def metrics(self) -> list[Metric]:
        return [MetricWithBaseline(self, self._baseline_cache, RERANKING_METRICS)]

    def for_metrics(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        return outputs, batch | {"target": self._compute_gains(batch)}

    def decode(self, outputs: Tensor, probabilities: bool = False) -> dict[str, list[Any]]:
        return {"prediction": outputs.flatten().tolist()}

    def build_predictor(self, model: "LoadedModel") -> "Predictor":
        from trainer_cli.domains.language.ranking.prediction import RerankingPredictor

        return RerankingPredictor(model)
