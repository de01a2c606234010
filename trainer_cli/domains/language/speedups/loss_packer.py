"""A language model's loss, with logits only for tokens that have a target, and only for a chunk of them at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trainer_cli.data.batch import Batch
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.host_copies import copy_to_device, read_on_host
from trainer_cli.domains.language.models import families, router_loss
from trainer_cli.domains.language.models.gpt import Gpt
from trainer_cli.domains.language.speedups.chunked_cross_entropy import compute_chunk_loss, compute_summed_loss
from trainer_cli.domains.language.speedups.row_packing import RowPacker
from trainer_cli.engine.forward import LossResult
from trainer_cli.execution import allowlist
from trainer_cli.execution.speedup import Workload
from trainer_cli.tasks.base import LossOnlyOutput

# Logits in one chunk. A CPU's chunk fits its cache, and a GPU's fills the device. Compiled code makes no fp32 copies.
_CHUNK_LOGIT_COUNTS = {"cpu": 2**23, "cuda": 2**27}
_COMPILED_CHUNK_FACTOR = 4
_MIN_CHUNK_SIZE = 64


class LanguageLossPacker:
    """Runs the unmodified model, with its output projection overridden to return the loss."""

    def __init__(self, workload: Workload, is_enabled: Callable[[], bool], disable: Callable[[str], None]) -> None:
        self.row_packer: RowPacker | None = None  # `flat_tokens` sets it.
        self.reads_on_host = type(workload.forward_pass.model) is not Gpt
        self._workload = workload
        self._forward_pass = workload.forward_pass
        self._model: Any = workload.forward_pass.model
        self._is_enabled = is_enabled
        self._disable = disable

    def pack_batch(self, batch: Batch) -> Batch | None:
        inputs = batch.get("input")
        targets = batch.get("target")
        if inputs is None or not isinstance(targets, Tensor) or not self._is_enabled():
            return None
        if not self.reads_on_host:
            return {"input": inputs, "target": targets}
        return self._pack_sequences(inputs, read_on_host(targets).long())

    def compute_losses(self, packed_batch: Batch) -> LossResult | None:
        result = self._call_with_head_override(packed_batch, partial(self._compute_mean_loss, packed_batch))
        if result is None:
            return None
        loss = result[0].reshape(())
        total_loss = loss if result[1] is None else loss + result[1]
        return total_loss, {"loss": total_loss.detach()}, LossOnlyOutput(loss.detach())

    def _pack_sequences(self, inputs: Any, host_targets: Tensor, has_shared_prompts: bool = False) -> Batch:
        """Return the model's `row` or `input`, and the `target` of each hidden state in `target_indices`."""
        if self.row_packer and (
            packed_batch := self.row_packer.pack_causal_batch(inputs, host_targets, has_shared_prompts)
        ):
            return packed_batch
        device = self._forward_pass.group.device
        if router_loss.has_router_loss(self._model):
            inputs = router_loss.add_padding_mask(inputs, copy_to_device(host_targets, device))
        target_indices = (host_targets != IGNORED_TARGET).flatten().nonzero()[:, 0]
        return {
            "input": inputs,
            "target": copy_to_device(host_targets.flatten()[target_indices], device),
            "target_indices": copy_to_device(target_indices, device),
        }

    def _call_with_head_override(
        self, packed_batch: Batch, compute_values: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor | None] | None:
        """Return `compute_values` of the targets' hidden states, and the router loss of a mixture of experts.

        Return None, and disable the speed-up, if the model applies an unknown function to its logits.
        """
        model = self._model
        results: list[Tensor] = []

        def compute_values_instead_of_logits(hidden_states: Tensor) -> Tensor:
            hidden_states = hidden_states.flatten(0, -2)
            if "target_indices" in packed_batch:
                hidden_states = hidden_states.index_select(0, packed_batch["target_indices"])
            # Under FSDP, a view would be cloned later, and so fail the identity check below.
            results.append(compute_values(hidden_states).view(1, -1, 1).clone())
            return results[-1]

        overrides = {model.get_output_embeddings(): compute_values_instead_of_logits}
        with self._forward_pass.autocast(), allowlist.override_calls(overrides):
            try:
                logits, auxiliary_loss = self._call_model(packed_batch)
            except (RuntimeError, IndexError):
                if not results:
                    raise
                logits = None  # The model raised an error while processing the values as logits.
        is_unchanged = len(results) == 1 and logits is results[0] and not results[0]._version
        has_known_transform = families.get_model_family(model) in families.LOGIT_TRANSFORM_FAMILIES
        if logits is None or not (is_unchanged or has_known_transform):
            self._disable(f"{type(model).__name__} changes the logits after its output projection")
            return None
        # FSDP detects the start of the backward pass from the gradient of the model's output.
        return results[0] + 0 * logits, auxiliary_loss

    def _call_model(self, packed_batch: Batch) -> tuple[Tensor, Tensor | None]:
        """Return the model's logits, and the router loss of a mixture of experts."""
        with self._forward_pass.enter_wrappers():
            if self.row_packer and "row" in packed_batch:
                with self.row_packer.build_model_call(packed_batch["row"], is_causal=True) as keywords:
                    return self._model(**keywords, use_cache=False).logits, None
            inputs = packed_batch["input"]
            if type(self._model) is Gpt:
                return self._model(inputs), None
            outputs = self._model(**inputs if isinstance(inputs, dict) else {"input_ids": inputs})
            return outputs.logits, router_loss.compute_router_loss(self._model, outputs)

    def _compute_mean_loss(self, packed_batch: Batch, hidden_states: Tensor) -> Tensor:
        targets = packed_batch["target"].flatten().long()
        head = self._model.get_output_embeddings()
        summed_loss = compute_summed_loss(hidden_states, head, targets, *self._build_chunk_function(compute_chunk_loss))
        return summed_loss / (targets != IGNORED_TARGET).sum().clamp(min=1)

    def _build_chunk_function(self, chunk_function: Callable[..., Tensor]) -> tuple[int, Callable[..., Tensor]]:
        """Return the number of tokens in a chunk, and `chunk_function` with the model's logit transform."""
        transform = None
        if families.get_model_family(self._model) in families.LOGIT_TRANSFORM_FAMILIES:
            transform = partial(families.apply_logit_transform, self._model)
        logit_count = _CHUNK_LOGIT_COUNTS[self._workload.plan.device]
        if (
            self._forward_pass.function_compiler
            and "compile" in self._workload.plan.speedups
            and torch.is_grad_enabled()
        ):
            chunk_function = self._forward_pass.function_compiler(chunk_function)
            logit_count *= _COMPILED_CHUNK_FACTOR
        chunk_size = max(_MIN_CHUNK_SIZE, logit_count // len(self._model.get_output_embeddings().weight))
        return chunk_size, partial(chunk_function, transform=transform, is_gpu=self._workload.plan.device == "cuda")
