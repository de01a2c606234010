"""Running an encoder of the BERT family on packed rows, below any head.

The encoder receives a padded batch and returns padded hidden states, and only its blocks receive the packed row.
The hidden states of padding tokens are arbitrary.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer_cli.data.batch import Batch, map_tensors
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.distributed.fsdp import find_blocks
from trainer_cli.domains.language.models import families
from trainer_cli.domains.language.speedups.encoder_calls import find_text_encoder, parse_encoder_call
from trainer_cli.domains.language.speedups.row_packing import RowPacker
from trainer_cli.engine.forward import ForwardPass, LossResult
from trainer_cli.execution import allowlist

# In these families, tokens interact only in attention, and a sequence classifier reads each sequence's first token.
_ENCODER_FAMILIES = ("bert", "distilbert", "roberta", "xlm-roberta")
_FAMILIES_WITH_POSITION_OFFSET = ("roberta", "xlm-roberta")  # They count positions from the padding token's id.


def has_packable_encoder(model: nn.Module) -> bool:
    """Return whether `EncoderPacker` supports `model`."""
    encoder: Any = find_text_encoder(model)
    if encoder is None or families.get_model_family(encoder) not in _ENCODER_FAMILIES:
        return False
    return encoder.config._attn_implementation == "sdpa" and not getattr(encoder.config, "is_decoder", False)


class EncoderPacker:
    """Packs the calls of a model's encoder.

    Within `override_encoder`, each call is packed as it occurs. A training step on a GPU instead packs its batch in
    advance, with `pack_batch`, so that a CUDA graph can capture `compute_losses`.
    """

    reads_on_host = True

    def __init__(self, forward_pass: ForwardPass, row_packer: RowPacker) -> None:
        self._forward_pass = forward_pass
        encoder: Any = find_text_encoder(forward_pass.model)
        self._encoder = encoder
        self._row_packer = row_packer
        self._last_block = find_blocks(encoder)[-1]
        self._reads_first_token = type(forward_pass.model).__name__.endswith("ForSequenceClassification")
        self._packed_batch: Batch | None = None  # It is set while `compute_losses` runs.

    def override_encoder(self) -> AbstractContextManager[None]:
        """Return a context in which the encoder's calls are packed."""
        return allowlist.override_calls({self._encoder: self._call_encoder})

    def pack_batch(self, batch: Batch) -> Batch | None:
        inputs = batch.get("input")
        if self._forward_pass.group.device.type != "cuda" or not (isinstance(inputs, dict) and torch.is_grad_enabled()):
            return None
        names = inputs.keys() & {"input_ids", "attention_mask", "token_type_ids"}
        host_inputs = parse_encoder_call((), {name: inputs[name].flatten(0, -2) for name in names})
        if host_inputs is None:
            return None
        shape = inputs["input_ids"].shape
        width = 1 if self._reads_first_token else 1 << (shape[-1] - 1).bit_length()
        packed_fields = self._pack_inputs(host_inputs, width)
        return packed_fields and _resize_token_fields(batch, shape, width) | packed_fields

    def compute_losses(self, packed_batch: Batch) -> LossResult:
        self._packed_batch = packed_batch
        try:
            with self.override_encoder():
                return self._forward_pass.compute_losses(packed_batch)
        finally:
            self._packed_batch = None

    def compute_state_sums(self, batch: Batch, is_packed: bool) -> Tensor:
        """Return a weighted sum of each sequence's hidden states, to compare the packed layout with the padded one."""
        inputs = {name: batch["input"][name].flatten(0, -2) for name in ("input_ids", "attention_mask")}
        with self._forward_pass.autocast():
            hidden_states = (self._call_encoder if is_packed else self._encoder)(**inputs)[0].float()
        # After a layer norm, an unweighted sum over the features would have almost no gradient.
        hidden_states = hidden_states * torch.linspace(-1, 1, hidden_states.shape[2], device=hidden_states.device)
        if self._reads_first_token:
            return hidden_states[:, 0]
        return (hidden_states * inputs["attention_mask"][..., None]).sum(1)

    def _call_encoder(self, *args: Any, **kwargs: Any) -> Any:
        packed_fields = self._packed_batch
        if packed_fields is None and (host_inputs := parse_encoder_call(args, kwargs)):
            width = 1 if self._reads_first_token else host_inputs["input_ids"].shape[1]
            packed_fields = self._pack_inputs(host_inputs, width)
        if packed_fields is None:
            return self._encoder._call_impl(*args, **kwargs)
        with (
            allowlist.override_calls({self._last_block: partial(self._call_last_block, packed_fields["row_indices"])}),
            self._row_packer.build_model_call(packed_fields["row"], is_causal=False) as keywords,
        ):
            return self._encoder._call_impl(**keywords)

    def _call_last_block(self, row_indices: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        hidden_states = allowlist.get_fallback_call(self._last_block)(*args, **kwargs)
        return hidden_states.squeeze(0).index_select(0, row_indices.flatten()).unflatten(0, row_indices.shape)

    def _pack_inputs(self, host_inputs: dict[str, Tensor], width: int) -> Batch | None:
        """Return `row`, and `row_indices`, which has the index in `row` of each sequence's first `width` tokens."""
        if not self._row_packer.can_pack():
            return None
        is_kept = host_inputs["attention_mask"] != 0
        values = self._build_token_values(host_inputs)
        lengths = is_kept.sum(1)
        row: dict[str, Any]
        if self._forward_pass.group.device.type == "cuda":
            layout = self._row_packer.build_bucketed_layout(is_kept)
            if layout is None:
                return None
            row = {name: layout.pack_values(tensor, 0) for name, tensor in values.items()}
            row["sequence_offsets"] = layout.sequence_offsets
            starts = lengths.cumsum(0) - lengths
        else:
            # Sorting makes sequences of equal length adjacent, so that they share an attention call.
            sorted_lengths, order = lengths.sort(stable=True)
            row = {name: tensor[order][is_kept[order]][None] for name, tensor in values.items()}
            run_lengths, run_counts = sorted_lengths.unique_consecutive(return_counts=True)
            row["run_shapes"] = list(zip(run_counts.tolist(), run_lengths.tolist(), strict=True))
            starts = (sorted_lengths.cumsum(0) - sorted_lengths)[order.argsort()]
        row_indices = (starts[:, None] + torch.arange(width)) % row["input_ids"].shape[1]
        return self._row_packer.copy_to_device({"row": row, "row_indices": row_indices})

    def _build_token_values(self, host_inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the padded inputs that have a value for each token, including those that the encoder would derive."""
        tokens = host_inputs["input_ids"]
        family = families.get_model_family(self._encoder)
        values = {"input_ids": tokens, "position_ids": torch.arange(tokens.shape[1]).expand_as(tokens)}
        if family in _FAMILIES_WITH_POSITION_OFFSET:
            is_token = tokens != self._encoder.config.pad_token_id
            values["position_ids"] = is_token.cumsum(1) * is_token + self._encoder.config.pad_token_id
        if family != "distilbert":
            values["token_type_ids"] = host_inputs.get("token_type_ids", torch.zeros_like(tokens))
        return values


def _resize_token_fields(batch: Batch, token_shape: torch.Size, width: int) -> Batch:
    """Pad or truncate the fields that have a value for each token to `width`, so that few shapes occur."""

    def resize_tensor(tensor: Tensor, padding_value: int = 0) -> Tensor:
        return functional.pad(tensor, (0, width - token_shape[-1]), value=padding_value)

    resized_batch = batch | {"input": map_tensors(resize_tensor, batch["input"])}
    for key, value in batch.items():
        if width > 1 and getattr(value, "shape", None) == token_shape:
            resized_batch[key] = resize_tensor(value, IGNORED_TARGET if key == "target" else 0)
    return resized_batch
