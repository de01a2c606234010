"""Scoring conversations with a trained reward model."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.builders.config_helper import TrainerConfigHelper
from trainer_cli.builders.model import load_saved_model
from trainer_cli.checkpoint.lookup import open_saved_model
from trainer_cli.data.head_spec import HeadSpec
from trainer_cli.data.host_copies import copy_to_device
from trainer_cli.data.pretrained import load_model_config
from trainer_cli.data.schema import DataSpec
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.chat.rows import pad_sequences
from trainer_cli.domains.language.models.huggingface import build_huggingface_model
from trainer_cli.domains.language.post_training.reward_model import RewardModel, compute_rewards
from trainer_cli.domains.language.preferences.tokenization import RewardTokenizer
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.models import pretrained
from trainer_cli.utils.tensors import get_partition_slice

_BATCH_SIZE = 16


class RewardScorer:
    """A frozen reward model with its own tokenizer and template.

    Attributes:
        model: It may be moved to another device, or sharded.
    """

    def __init__(self, path: Path, device: torch.device) -> None:
        """Load a saved model of the task `reward_model`, or a transformers classifier by directory or hub name.

        Raises `InputError` if `path` is neither, or if the classifier does not have exactly one trained output.
        """
        is_transformers_model = (path / "config.json").is_file() or not path.exists()
        self.model, encoder = _load_classifier(str(path)) if is_transformers_model else _load_run(path, device)
        self.model.to(device).requires_grad_(False).eval()
        self._tokenizer = RewardTokenizer(encoder)

    def score_conversations(self, conversations: Sequence[Conversation]) -> list[float]:
        """Return the reward of each conversation, which ends with a response. Raises `InputError` if one is too long.

        If the model is sharded, all ranks must call it with the same conversations.
        """
        sequences = list(map(self._tokenizer.encode_for_scoring, conversations))
        batch_count = math.ceil(len(sequences) / _BATCH_SIZE)
        device = next(self.model.parameters()).device
        return score_sequences(sequences, batch_count, device, lambda inputs: compute_rewards(self.model, **inputs))


@torch.no_grad()
def score_sequences(
    sequences: list[list[int]],
    batch_count: int,
    device: torch.device,
    compute_scores: Callable[[dict[str, Tensor]], Tensor],
) -> list[float]:
    """Return each sequence's reward, from `batch_count` calls of `compute_scores` on sequences of similar length."""
    order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
    rewards = []
    for batch_index in range(batch_count):
        batch = [sequences[index] for index in order[get_partition_slice(len(order), batch_index, batch_count)]]
        inputs = {
            "input_ids": pad_sequences(batch),
            "attention_mask": pad_sequences([[1] * len(tokens) for tokens in batch]),
        }
        rewards.append(compute_scores({name: copy_to_device(values, device) for name, values in inputs.items()}))
    sorted_rewards = torch.cat(rewards).tolist() if rewards else []
    return [reward for _, reward in sorted(zip(order, sorted_rewards, strict=True))]


def _load_run(path: Path, device: torch.device) -> tuple[nn.Module, ChatTokens]:
    saved_model = open_saved_model(path)
    config = TrainerConfigHelper.from_saved(saved_model, {"train.device": device.type}).config
    context, _ = load_saved_model(saved_model, config, ProcessGroup(device), trust_code=False)
    encoder = context.data.spec.get_target_encoder(ChatTokens)
    if not (encoder and isinstance(context.forward_pass.task, RewardModel)):
        raise InputError(f"{path} is not a reward model: it has task.type={config.task.type}, not reward_model.")
    return context.forward_pass.model, encoder


def _load_classifier(name: str) -> tuple[nn.Module, ChatTokens]:
    config: Any = load_model_config(name)
    if config is None:
        raise InputError(f"There is no reward model at '{name}': it is not a run, a bundle or a transformers model.")
    encoder = ChatTokens.from_pretrained(name, None, None, max_length=0)
    model = build_huggingface_model(DataSpec(targets={"target": encoder}), None, name, head_spec=HeadSpec(1))
    if new_names := pretrained.get_load_report(model).new_parameter_names:
        raise InputError(
            f"'{name}' is not a reward model: it has no weights for {format_truncated_list(new_names)} with one "
            "output. Train one with task.type=reward_model."
        )
    pretrained.copy_memory_mapped_tensors(model)
    return model, encoder
