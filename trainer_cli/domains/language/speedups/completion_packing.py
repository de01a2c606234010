"""The packer of a `CompletionTask`: each prompt is computed once, and logits exist for a chunk of tokens at a time."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor

from trainer_cli.data.batch import Batch
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.host_copies import read_on_host
from trainer_cli.domains.language.post_training import completion_task
from trainer_cli.domains.language.post_training.completion_task import CompletionTask
from trainer_cli.domains.language.speedups import chunked_cross_entropy
from trainer_cli.domains.language.speedups.loss_packer import LanguageLossPacker
from trainer_cli.engine.forward import LossResult
from trainer_cli.execution.speedup import Workload


class CompletionPacker(LanguageLossPacker):
    """Computes the log-probabilities of the targets in place of the logits, and passes them to the task's loss."""

    def __init__(self, workload: Workload, is_enabled: Callable[[], bool], disable: Callable[[str], None]) -> None:
        super().__init__(workload, is_enabled, disable)
        self.reads_on_host = True

    def pack_batch(self, batch: Batch) -> Batch | None:
        """Return the model's inputs, the task's `fields`, and the `output_indices` of the targets in those fields."""
        if not self._is_enabled():
            return None
        targets = batch["target"]
        length = targets.shape[-1]
        is_trained = read_on_host(targets) != IGNORED_TARGET
        flat_indices = torch.arange(targets.numel()).view(targets.shape).where(is_trained, IGNORED_TARGET)
        has_shared_prompts = targets.ndim == 3 and targets.shape[1] > 1
        # Packing the indices in place of the targets shows where each packed target came from.
        packed_batch = self._pack_sequences(
            batch["input"].flatten(0, -2), flat_indices.flatten(0, -2), has_shared_prompts
        )
        is_padding = packed_batch["target"] == IGNORED_TARGET
        indices = packed_batch["target"].clamp(min=0)
        packed_batch["target"] = targets.flatten().index_select(0, indices).masked_fill(is_padding, IGNORED_TARGET)
        fields = {name: value for name, value in batch.items() if isinstance(value, Tensor)}
        if "sequence_offsets" in packed_batch.get("row", ()):  # All shapes must then depend only on the bucket.
            bucket_length = packed_batch["row"]["input_ids"].shape[1]
            indices = indices // length * bucket_length + indices % length
            fields |= {
                name: completion_task.resize_token_axis(value, bucket_length, IGNORED_TARGET if name == "target" else 0)
                for name, value in fields.items()
                if completion_task.is_token_field(value, batch)
            }
        return packed_batch | {"fields": fields, "output_indices": indices}

    def compute_outputs(self, packed_batch: Batch) -> Tensor | None:
        """Return the task's outputs, shaped like the target in `fields`, or None if they need the default path."""
        result = self._call_with_head_override(packed_batch, partial(self._compute_log_probabilities, packed_batch))
        if result is None:
            return None
        values, auxiliary_loss = result
        targets = packed_batch["fields"]["target"]
        outputs = values.new_zeros(targets.numel()).index_add(0, packed_batch["output_indices"], values.flatten())
        return completion_task.attach_router_loss(outputs.view(targets.shape), auxiliary_loss)

    def compute_losses(self, packed_batch: Batch) -> LossResult | None:
        outputs = self.compute_outputs(packed_batch)
        if outputs is None:
            return None
        with self._forward_pass.autocast():
            loss, logged_values = self._forward_pass.compute_losses_from_outputs(outputs, packed_batch["fields"])
        return loss, logged_values, outputs

    def _compute_log_probabilities(self, packed_batch: Batch, hidden_states: Tensor) -> Tensor:
        chunk_size, chunk_function = self._build_chunk_function(chunked_cross_entropy.compute_chunk_log_probabilities)
        chunk_function = partial(chunk_function, temperature=cast(CompletionTask, self._forward_pass.task).temperature)
        head = self._model.get_output_embeddings()
        return chunked_cross_entropy.compute_log_probabilities(
            hidden_states, head, packed_batch["target"], chunk_size, chunk_function
        )
