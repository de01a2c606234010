"""Running a reward model on packed rows, so that the prompt of a pair is computed once."""

from typing import Any

import torch
from torch import nn

from trainer_cli.data.batch import Batch, count_rows
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.host_copies import read_on_host
from trainer_cli.domains.language.models import families
from trainer_cli.domains.language.post_training.reward_model import RewardModel
from trainer_cli.domains.language.speedups.row_packing import RowPacker
from trainer_cli.domains.language.speedups.token_layouts import find_needed_tokens
from trainer_cli.engine.forward import ForwardPass, LossResult
from trainer_cli.tasks.supervised import to_full_precision


def is_packable_reward_model(forward_pass: ForwardPass) -> bool:
    """Return whether `RewardPacker` supports the task and the model of `forward_pass`."""
    model = forward_pass.model
    is_classifier = type(model).__name__.endswith("ForSequenceClassification")
    has_score_head = is_classifier and isinstance(getattr(model, "score", None), nn.Module)
    return type(forward_pass.task) is RewardModel and has_score_head and families.has_causal_sdpa_attention(model)


class RewardPacker:
    """Applies a decoder's `score` head to each sequence's last non-padding token, as the model's `forward` does."""

    reads_on_host = True

    def __init__(self, forward_pass: ForwardPass, row_packer: RowPacker) -> None:
        self._forward_pass = forward_pass
        self._model: Any = forward_pass.model
        self._row_packer = row_packer

    def pack_batch(self, batch: Batch) -> Batch | None:
        tokens = read_on_host(batch["input"]).flatten(0, -2)
        is_token = find_needed_tokens(read_on_host(batch["target"]).flatten(0, -2) != IGNORED_TARGET)
        is_token &= tokens != self._model.config.pad_token_id
        pooled_indices = (is_token * torch.arange(tokens.shape[1])).argmax(1, keepdim=True)
        targets = torch.full_like(tokens, IGNORED_TARGET).scatter(1, pooled_indices, 0)
        packed_batch = self._row_packer.pack_causal_batch(batch["input"].flatten(0, -2), targets, True)
        if packed_batch is None:
            return None
        indices = packed_batch["target_indices"][: len(tokens)].view(count_rows(batch), -1)
        return {"row": packed_batch["row"], "pooled_indices": indices}

    def compute_losses(self, packed_batch: Batch) -> LossResult:
        forward_pass = self._forward_pass
        indices = packed_batch["pooled_indices"]
        with forward_pass.autocast():
            with (
                forward_pass.enter_wrappers(),
                self._row_packer.build_model_call(packed_batch["row"], True) as keywords,
            ):
                hidden_states = self._model.base_model(**keywords, use_cache=False).last_hidden_state
                rewards = self._model.score(hidden_states.squeeze(0).index_select(0, indices.flatten()))
            outputs = to_full_precision(rewards).view(indices.shape)
            loss, logged_values = forward_pass.compute_losses_from_outputs(outputs, packed_batch)
        return loss, logged_values, outputs
