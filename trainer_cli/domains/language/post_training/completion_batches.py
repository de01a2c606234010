"""Batches in which each row has several completions of one prompt."""

from collections.abc import Sequence

import torch

from trainer_cli.data.batch import Batch
from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.data.host_copies import copy_to_device
from trainer_cli.domains.language.chat.rows import pad_sequences

CompletionGroup = tuple[Sequence[int], Sequence[Sequence[int]]]  # The tokens of a prompt, and of each completion.


def build_completion_batch(groups: Sequence[CompletionGroup], device: torch.device) -> Batch:
    """Return `input` and `target` on `device`, both of shape (groups, completions, tokens) and right-padded.

    Each group needs a nonempty prompt and the same number of completions. `target` is the next token where that
    belongs to a completion, and `IGNORED_TARGET` elsewhere.
    """
    inputs = []
    targets = []
    for prompt, completions in groups:
        for completion in completions:
            inputs.append([*prompt, *completion][:-1])
            targets.append([IGNORED_TARGET] * (len(prompt) - 1) + list(completion))
    fields = {"input": pad_sequences(inputs), "target": pad_sequences(targets, IGNORED_TARGET)}
    return {name: copy_to_device(tokens.unflatten(0, (len(groups), -1)), device) for name, tokens in fields.items()}
