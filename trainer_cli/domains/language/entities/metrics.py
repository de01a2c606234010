"""Entity-level precision, recall and F1, as seqeval's default mode computes them."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainer_cli.data.batch import Batch
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.domains.language.entities.rows import WORD_NUMBERS_FIELD
from trainer_cli.domains.language.entities.tags import TagSet
from trainer_cli.tasks.metrics.base import AllReduceSum, Metric
from trainer_cli.tasks.metrics.confusion import ConfusionCounts

_MAX_PENDING_BATCHES = 256


class EntityMetric(Metric):
    """Collects each word's tags, since an entity may extend over windows that are in other batches or ranks."""

    directions = dict.fromkeys(("f1", "precision", "recall", "f1_macro"), "max")

    def __init__(self, tag_set: TagSet, group: ProcessGroup | None) -> None:
        self._tag_set = tag_set
        self._group = group
        self._pending_tokens: list[Tensor] = []  # On the device.
        self._words = [np.zeros((4, 0), np.int32)]  # Rows of document ids, word numbers, predictions and targets.

    def update(self, predictions: Tensor, targets: Batch) -> None:
        word_numbers = targets[WORD_NUMBERS_FIELD]
        document_ids = targets["id"].to(word_numbers.device, non_blocking=True)[:, None].expand_as(word_numbers)
        fields = [document_ids, word_numbers, predictions.argmax(-1), targets["target"]]
        self._pending_tokens.append(torch.stack(fields).flatten(1).int())
        if len(self._pending_tokens) == _MAX_PENDING_BATCHES:
            self._read_pending_tokens()

    def _read_pending_tokens(self) -> None:
        if self._pending_tokens:
            tokens = torch.cat(self._pending_tokens, 1).cpu().numpy()
            self._words.append(tokens[:, tokens[1] > 0])
            self._pending_tokens = []

    def compute(self, all_reduce_sum: AllReduceSum) -> dict[str, Any]:
        self._read_pending_tokens()
        local_words = np.concatenate(self._words, 1)
        words = np.concatenate(self._group.all_gather_object(local_words) if self._group else [local_words], 1)
        document_ids, _, predictions, targets = words[:, np.lexsort((words[1], words[0]))]
        counts = self._count_entities(predictions, targets, document_ids)
        averages = counts.compute_metrics()
        metrics: dict[str, Any] = {name: averages[f"{name}_micro"] for name in ("f1", "precision", "recall")}
        metrics["f1_macro"] = averages["f1_macro"]
        metrics = {name: float(np.nan_to_num(value)) for name, value in metrics.items()}
        return metrics | {"classes": counts.build_class_table(list(self._tag_set.labels), counts.actual)}

    def _count_entities(
        self, predictions: np.ndarray, targets: np.ndarray, document_ids: np.ndarray
    ) -> ConfusionCounts:
        predicted_entities = np.column_stack(self._tag_set.find_entities(predictions, document_ids))
        actual = np.column_stack(self._tag_set.find_entities(targets, document_ids))
        entities, occurrence_counts = np.unique(
            np.concatenate([predicted_entities, actual]), axis=0, return_counts=True
        )
        label_counts = (
            np.bincount(rows[:, 2], minlength=len(self._tag_set.labels))
            for rows in (entities[occurrence_counts == 2], predicted_entities, actual)
        )
        return ConfusionCounts(*(torch.from_numpy(counts).double() for counts in label_counts))
