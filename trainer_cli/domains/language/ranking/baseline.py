"""Computing a split's metrics for the trained model, and for the pretrained model as the baseline."""

import logging
from typing import Any

import torch
from torch import Tensor

from trainer_cli.data.batch import Batch, count_rows, select_rows
from trainer_cli.domains.language.models.families import get_transformers_config
from trainer_cli.domains.language.pairs.text_keys import TEXT_KEYS_FIELD
from trainer_cli.domains.language.ranking.metrics import MetricSet
from trainer_cli.domains.language.speedups.length_groups import group_encoder_calls
from trainer_cli.engine.out_of_memory import is_out_of_memory
from trainer_cli.errors import InputError
from trainer_cli.execution.error_summary import summarize_error
from trainer_cli.models.pretrained import set_pad_token_id
from trainer_cli.tasks.base import Task
from trainer_cli.tasks.metrics.base import AllReduceSum, Metric
from trainer_cli.utils.digests import digest_bytes
from trainer_cli.utils.log import log, set_terminal_log_level

BaselineCache = dict[str, dict[str, float] | None]  # The baseline's metrics, by the digest of a split's rows.
_BASELINE_NAME = "the untuned model"
_BASELINE_BATCH_SIZE = 32


class MetricWithBaseline(Metric):
    """Collects the rows of all ranks, and computes `metric_set` on them.

    The pretrained model is loaded once for each split that `cache` does not have, and is then released.
    """

    def __init__(self, task: Task, cache: BaselineCache, metric_set: MetricSet) -> None:
        self.directions = dict.fromkeys(metric_set.names, "max")
        self._task = task
        self._cache = cache
        self._metric_set = metric_set
        self._outputs: list[Tensor] = []
        self._batches: list[Batch] = []

    def update(self, predictions: Tensor, targets: Batch) -> None:
        """Store one batch's outputs. `targets` is the batch, with `input`, the text keys and any `target`."""
        self._outputs.append(predictions.detach())
        self._batches.append({key: targets[key] for key in ("input", TEXT_KEYS_FIELD, "target") if key in targets})

    def compute(self, all_reduce_sum: AllReduceSum) -> dict[str, Any]:
        text_keys = self._gather_rows([batch[TEXT_KEYS_FIELD] for batch in self._batches])
        targets = self._gather_rows([batch["target"] for batch in self._batches if "target" in batch])
        metric_values = self._metric_set.compute(self._gather_rows(self._outputs), text_keys, targets)
        digest = digest_bytes(text_keys.numpy().tobytes() + targets.numpy().tobytes())
        if digest not in self._cache:
            self._cache[digest] = self._compute_baseline(text_keys, targets)
        baseline = self._cache[digest]
        if baseline is None:
            return metric_values
        main_metric_name = self._metric_set.names[-1]
        if metric_values[main_metric_name] <= baseline[main_metric_name]:
            metric_values["remark"] = f"The model does not outperform {_BASELINE_NAME} on {main_metric_name}."
        return metric_values | {"baseline": baseline, "baseline_name": _BASELINE_NAME}

    def _gather_rows(self, tensors: list[Tensor]) -> Tensor:
        """Return the concatenated `tensors` of all ranks, on the CPU."""
        group = self._task._context.group
        assert group
        local_rows = torch.cat(tensors).cpu() if tensors else None
        rank_rows = [rows for rows in group.all_gather_object(local_rows) if rows is not None]
        return torch.cat(rank_rows) if rank_rows else torch.empty(0)

    def _compute_baseline(self, text_keys: Tensor, targets: Tensor) -> dict[str, float] | None:
        if self._task._context.build_pretrained_model is None:
            return None
        local_outputs = []
        try:
            local_outputs = self._compute_baseline_outputs()
        except (InputError, RuntimeError, MemoryError) as error:
            if not (isinstance(error, InputError) or is_out_of_memory(error)):
                raise
            log.warning(f"The metrics have no baseline, since {_BASELINE_NAME} failed: {summarize_error(error)}")
        outputs = self._gather_rows(local_outputs)
        if len(outputs) != len(text_keys):
            return None
        values = self._metric_set.compute(outputs, text_keys, targets)
        return {name: values[name] for name in self._metric_set.names}

    @torch.no_grad()
    def _compute_baseline_outputs(self) -> list[Tensor]:
        context = self._task._context
        assert context.group and context.forward_pass and context.build_pretrained_model
        with set_terminal_log_level(logging.ERROR):  # The run has logged its messages when it loaded the same model.
            model = context.build_pretrained_model().to(context.group.device).eval()
        set_pad_token_id(model, getattr(get_transformers_config(context.forward_pass.model), "pad_token_id", None))
        with group_encoder_calls(model):
            return [
                self._task.forward(model, select_rows(batch, slice(start, start + _BASELINE_BATCH_SIZE)))
                for batch in self._batches
                for start in range(0, count_rows(batch), _BASELINE_BATCH_SIZE)
            ]
