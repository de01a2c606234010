"""Packing a padded batch into one row of tokens, for a transformer whose family is allowlisted."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.data.batch import Batch, map_tensors
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.host_copies import copy_to_device, read_on_host
from trainer_cli.domains.language.models import families
from trainer_cli.domains.language.speedups import packed_attention, token_layouts
from trainer_cli.domains.language.speedups.token_layouts import BucketedLayout
from trainer_cli.execution import allowlist
from trainer_cli.execution.speedup import Workload

_MIN_SAVED_FRACTION = 0.05  # On a CPU, packing is slower unless it removes this fraction of the tokens.


class RowPacker:
    """Packs a padded batch into one row.

    On a CPU the row has no padding and stores shared prefixes once. On a GPU it is padded to a bucket length, and
    stores shared prefixes once only if the sequences have shared prompts.
    """

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        model: Any = workload.forward_pass.model
        self._model = model
        self._device = workload.forward_pass.group.device
        self._max_sequence_count = max((loader.batch_size for loader in workload.loaders.values()), default=1)
        dtype = workload.forward_pass.autocast_dtype or model.get_input_embeddings().weight.dtype
        supports_flash = packed_attention.supports_flash_attention(self._model, dtype, self._device)
        self._flash_dtype = dtype if supports_flash else None
        self._has_length_dependent_rope = families.has_length_dependent_rope(model)
        self._hook_detector = allowlist.HookDetector(self._model)
        self._casting_adapters = [
            module for module in self._model.modules() if getattr(module, "cast_input_dtype_enabled", False)
        ]

    def can_pack(self) -> bool:
        """Return whether packing is enabled, and no user code could observe the packed shapes."""
        if "flat_tokens" not in self._workload.plan.speedups or self._hook_detector.has_hooks():
            return False
        skips_allowlist_check = self._device.type == "cuda" and self._workload.has_no_user_code_between_steps
        return skips_allowlist_check or allowlist.has_pure_modules(self._model)

    def pack_causal_batch(self, inputs: Any, host_targets: Tensor, has_shared_prompts: bool) -> Batch | None:
        """Return `row`, `target` and `target_indices` on the device, or None if the model needs the padded batch."""
        if not isinstance(inputs, Tensor) or inputs.shape != host_targets.shape:
            return None
        if not (self.can_pack() and families.has_standard_attention(self._model, inputs.shape[1])):
            return None
        is_needed = token_layouts.find_needed_tokens(host_targets != IGNORED_TARGET)
        if not is_needed.any():
            return None
        if self._has_length_dependent_rope and not is_needed[:, -1].any():
            return None
        pack = self._pack_with_shared_prefixes
        if self._device.type == "cuda":
            pack = self._pack_shared_prompts_into_bucket if has_shared_prompts else self._pack_into_bucket
        packed_batch = pack(read_on_host(inputs), host_targets, is_needed)
        return packed_batch and self.copy_to_device(packed_batch)

    def build_bucketed_layout(self, is_kept: Tensor, length: int | None = None) -> BucketedLayout | None:
        """Return the layout for the tokens in `is_kept`, or None if no attention kernel supports its length."""
        layout = token_layouts.build_bucketed_layout(is_kept, self._max_sequence_count, length)
        return layout if self._flash_dtype or layout.length <= packed_attention.MAX_MASKED_LENGTH else None

    def copy_to_device(self, host_batch: Batch) -> Batch:
        return map_tensors(lambda tensor: copy_to_device(tensor, self._device), host_batch)

    @contextmanager
    def build_model_call(self, row: dict[str, Tensor], is_causal: bool) -> Iterator[dict[str, Any]]:
        """Yield the keywords with which to call the model on a packed row, within this context."""
        with ExitStack() as stack:
            # peft casts each adapter's input to fp32, and autocast casts it back. The compiler removes both by itself.
            if self._workload.forward_pass.autocast_dtype and not self._workload.forward_pass.function_compiler:
                _set_input_casting(self._casting_adapters, False)
                stack.callback(_set_input_casting, self._casting_adapters, True)
            yield packed_attention.build_model_keywords(row, self._flash_dtype, is_causal)

    def _pack_into_bucket(self, tokens: Tensor, targets: Tensor, is_needed: Tensor) -> Batch | None:
        layout = self.build_bucketed_layout(is_needed)
        if layout is None:
            return None
        positions = torch.arange(tokens.shape[1]).expand_as(tokens)
        packed_targets = layout.pack_values(targets, IGNORED_TARGET)[0]
        target_indices = token_layouts.select_target_bucket(packed_targets != IGNORED_TARGET)
        row = {
            "input_ids": layout.pack_values(tokens, 0),
            "position_ids": layout.pack_values(positions, 0),
            "sequence_offsets": layout.sequence_offsets,
        }
        return {"row": row, "target": packed_targets[target_indices], "target_indices": target_indices}

    def _pack_shared_prompts_into_bucket(self, tokens: Tensor, targets: Tensor, is_needed: Tensor) -> Batch | None:
        """Return a row that stores shared prefixes once. Attention runs on a longer row of the complete sequences."""
        prefix_layout = token_layouts.build_shared_prefix_layout(
            tokens, is_needed, not _has_active_dropout(self._model)
        )
        length = token_layouts.round_up_to_bucket(len(prefix_layout.source_indices))
        attention_length = token_layouts.round_up_to_row_fraction(int(is_needed.sum()), length)
        attention_layout = self.build_bucketed_layout(is_needed, attention_length)
        if attention_layout is None:
            return None
        source_indices = _pad_to_length(prefix_layout.source_indices, length)
        row = {
            "input_ids": tokens.flatten()[source_indices][None],
            "position_ids": (source_indices % tokens.shape[1])[None],
            "source_indices": (is_needed.flatten().cumsum(0) - 1).clamp(min=0)[source_indices],
            "row_indices": attention_layout.pack_values(prefix_layout.row_indices, 0),
            "sequence_offsets": attention_layout.sequence_offsets,
        }
        is_trained = targets != IGNORED_TARGET
        target_count = token_layouts.round_up_to_row_fraction(int(is_trained.sum()), length)
        return {
            "row": row,
            "target": _pad_to_length(targets[is_trained], target_count, IGNORED_TARGET),
            "target_indices": _pad_to_length(prefix_layout.row_indices[is_trained], target_count),
        }

    def _pack_with_shared_prefixes(self, tokens: Tensor, targets: Tensor, is_needed: Tensor) -> Batch | None:
        # Under dropout, equal prefixes have different activations.
        layout = token_layouts.build_shared_prefix_layout(tokens, is_needed, not _has_active_dropout(self._model))
        if len(layout.source_indices) > (1 - _MIN_SAVED_FRACTION) * tokens.numel():
            return None
        is_trained = targets != IGNORED_TARGET
        row = {
            "input_ids": tokens.flatten()[layout.source_indices][None],
            "position_ids": (layout.source_indices % tokens.shape[1])[None],
            **layout._asdict(),
        }
        return {"row": row, "target": targets[is_trained], "target_indices": layout.row_indices[is_trained]}


def _pad_to_length(values: Tensor, length: int, padding_value: int = 0) -> Tensor:
    return nn.functional.pad(values, (0, length - len(values)), value=padding_value)


def _has_active_dropout(model: nn.Module) -> bool:
    for module in model.modules():
        probability = module.p if isinstance(module, nn.Dropout) else getattr(module, "attention_dropout", 0)
        if module.training and probability:
            return True
    return False


def _set_input_casting(adapters: list[nn.Module], is_enabled: bool) -> None:
    for adapter in adapters:
        vars(adapter)["cast_input_dtype_enabled"] = is_enabled
