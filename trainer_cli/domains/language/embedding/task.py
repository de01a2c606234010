"""The task of embedding texts, so that those that belong together have a high cosine similarity."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer_cli.config.schema import Positive
from trainer_cli.data.batch import Batch, select_rows
from trainer_cli.data.head_spec import HeadSpec
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.embedding.model import EMBEDDING_HEAD
from trainer_cli.domains.language.embedding.tokens import get_embedding_tokens
from trainer_cli.domains.language.pairs.text_keys import ABSENT_KEY, TEXT_KEYS_FIELD
from trainer_cli.domains.language.ranking import metrics
from trainer_cli.domains.language.ranking.baseline import BaselineCache, MetricWithBaseline
from trainer_cli.errors import InputError
from trainer_cli.tasks.base import DRY_RUN_ROW_COUNT, Task
from trainer_cli.tasks.metrics.base import Metric
from trainer_cli.utils.capabilities import Capability, declare_capabilities

if TYPE_CHECKING:
    from trainer_cli.inference.loaded_model import LoadedModel
    from trainer_cli.inference.prediction.predictor import Predictor


@declare_capabilities(Capability.BUILT_IN, Capability.PURE_FORWARD)
class Embedding(Task):
    """The model returns a vector for each text of the source `pairs`. `scale` multiplies the cosine similarities.

    Pairs and triplets train with in-batch negatives. Metrics: `recall_at_1`, `recall_at_10`, `mrr`, `ndcg_at_10`.
    Scored pairs train with the CoSENT loss. Metric: `spearman`.
    """

    mixes_samples = True
    caches_gradients = True
    not_saved = ("_baseline_cache",)

    def __init__(self, data_spec: DataSpec, scale: Positive = 20.0) -> None:
        self.scale = scale
        self._has_scores = bool(data_spec.targets)
        self._baseline_cache: BaselineCache = {}

    @classmethod
    def resolve_config(cls, config: Any, data_spec: DataSpec, inferred_type: str | None) -> Any:
        if get_embedding_tokens(data_spec) is None:
            raise InputError(
                f"task.type={config.type} requires data.train.type=pairs, but the data has the inputs "
                f"{list(data_spec.inputs)}."
            )
        return config

    @classmethod
    def get_head_spec(cls, data_spec: DataSpec) -> HeadSpec:
        return HeadSpec(None, EMBEDDING_HEAD)

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return one embedding for each sample, or one for each of its texts if `input_ids` has three dimensions."""
        inputs = batch["input"]
        if inputs["input_ids"].ndim == 2:
            return model(**inputs)
        embeddings = model(**{name: tensor.flatten(0, 1) for name, tensor in inputs.items()})
        return embeddings.unflatten(0, inputs["input_ids"].shape[:2])

    def loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        embeddings = self.gather(functional.normalize(outputs.float(), dim=-1))
        with torch.autocast(outputs.device.type, enabled=False):  # 16 bits cannot resolve close similarities.
            if self._has_scores:
                similarities = self.scale * (embeddings[:, 0] * embeddings[:, 1]).sum(1)
                return _compute_cosent_loss(similarities, self.gather(batch["target"]))
            candidates = embeddings[:, 1:].transpose(0, 1).flatten(0, 1)  # Candidate `i` is the positive of row `i`.
            logits = self.scale * embeddings[:, 0] @ candidates.T
            is_excluded = _find_false_negatives(self.gather(batch[TEXT_KEYS_FIELD]))
            targets = torch.arange(len(logits), device=logits.device)
            return functional.cross_entropy(logits.masked_fill(is_excluded, -torch.inf), targets)

    def shorten_dry_run_batch(self, model: nn.Module, batch: Batch) -> Batch:
        return select_rows(batch, slice(DRY_RUN_ROW_COUNT))

    def metrics(self) -> list[Metric]:
        if self._has_scores:
            return [MetricWithBaseline(self, self._baseline_cache, metrics.SIMILARITY_METRICS)]
        return [MetricWithBaseline(self, self._baseline_cache, metrics.RETRIEVAL_METRICS)]

    def for_metrics(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Batch]:
        return outputs, batch

    def build_subset_scorer(self, results: Iterable[tuple[Batch, Any]]) -> Callable[[Tensor], dict[str, float]] | None:
        if self._has_scores:
            return None
        chunks = [(outputs.cpu(), batch[TEXT_KEYS_FIELD].cpu()) for batch, outputs in results]
        return metrics.build_retrieval_scorer(*map(torch.cat, zip(*chunks, strict=True)))

    def decode(self, outputs: Tensor, probabilities: bool = False) -> dict[str, list[Any]]:
        """Return the embedding of each text, or the cosine similarity of each pair."""
        if outputs.ndim == 2:
            return {"prediction": outputs.tolist()}
        return {"prediction": functional.cosine_similarity(outputs[:, 0], outputs[:, 1]).tolist()}

    def build_predictor(self, model: "LoadedModel") -> "Predictor":
        from trainer_cli.domains.language.embedding.prediction import EmbeddingPredictor

        return EmbeddingPredictor(model)


def _find_false_negatives(text_keys: Tensor) -> Tensor:
    """Return a boolean mask of shape (rows, candidates) of the candidates to exclude from each row's negatives.

    It marks duplicates of the anchor, positives of any row with that anchor, and absent texts, but not the target.
    """
    anchors = text_keys[:, :1]
    candidates = text_keys[:, 1:].T.flatten()
    is_positive = (anchors == anchors.T).float() @ (text_keys[:, 1:2] == candidates).float() > 0
    is_target = torch.eye(*is_positive.shape, dtype=torch.bool, device=text_keys.device)
    return (is_positive | (anchors == candidates) | (candidates == ABSENT_KEY)) & ~is_target


def _compute_cosent_loss(similarities: Tensor, scores: Tensor) -> Tensor:
    """Return log(1 + the sum of exp(s[i] - s[j])), over the pairs of rows in which `i` has the lower score."""
    differences = (similarities[:, None] - similarities).masked_fill(scores[:, None] >= scores, -torch.inf)
    return functional.pad(differences.flatten(), (0, 1)).logsumexp(0)
