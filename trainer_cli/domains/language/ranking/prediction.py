"""Predicting with a reranker."""

from collections.abc import Mapping
from typing import Any

from trainer_cli.data.batch import Batch
from trainer_cli.inference.prediction.predictor import Predictor
from trainer_cli.inference.prediction.writers import Columns


class RerankingPredictor(Predictor):
    """Scores pairs as sentence-transformers does: with a sigmoid, unless the model is published without one."""

    def decode_batch(self, batch: Batch, outputs: Any, options: Mapping[str, Any]) -> Columns:
        config = getattr(self.forward_pass.model, "config", None)
        legacy_activation = getattr(config, "sbert_ce_default_activation_function", None)
        activation = getattr(config, "sentence_transformers", {}).get("activation_fn") or legacy_activation or ""
        scores = outputs if activation.endswith(".Identity") else outputs.double().sigmoid()
        return super().decode_batch(batch, scores, options)
