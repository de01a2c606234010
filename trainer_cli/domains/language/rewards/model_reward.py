"""The reward that a trained reward model assigns."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
from pydantic import AfterValidator
from torch import nn

from trainer_cli.config.validation import to_absolute_path
from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.rewards.base import Reward, check_scores, format_sample
from trainer_cli.domains.language.rewards.records import PromptRecord
from trainer_cli.errors import InputError, RunError
from trainer_cli.utils.capabilities import Capability, declare_capabilities

if TYPE_CHECKING:
    from trainer_cli.domains.language.post_training.reward_scorer import RewardScorer


def _resolve_local_path(path: str) -> str:
    """Return `path` as an absolute path if it exists. Otherwise it is a hub name, and is returned unchanged."""
    return str(to_absolute_path(path)) if Path(path).expanduser().exists() else path


@declare_capabilities(Capability.BUILT_IN)
class ModelReward(Reward):
    """The score of the reward model at `path`: a run of the task `reward_model`, or a classifier from transformers."""

    def __init__(self, path: Annotated[str, AfterValidator(_resolve_local_path)]) -> None:
        self.path = path
        self._scorer: RewardScorer | None = None

    def load_model(self) -> nn.Module:
        from trainer_cli.domains.language.post_training.reward_scorer import RewardScorer

        self._scorer = RewardScorer(Path(self.path.removeprefix("hf://")), torch.device("cpu"))
        return self._scorer.model

    def score_completions(self, records: Sequence[PromptRecord], completions: Sequence[str]) -> list[float]:
        try:
            scores = self._score_responses(records, completions)
        except InputError:  # A text is too long, or the template rejects it.
            scores = list(map(self._score_single_response, records, completions))
        check_scores(self.path, records, completions, scores)
        return scores

    def _score_responses(self, records: Sequence[PromptRecord], completions: Sequence[str]) -> list[float]:
        assert self._scorer, "`load_model` must be called first."
        conversations = [
            Conversation(
                [*record.conversation.messages, {"role": "assistant", "content": text}], record.conversation.tools
            )
            for record, text in zip(records, completions, strict=True)
        ]
        return self._scorer.score_conversations(conversations)

    def _score_single_response(self, record: PromptRecord, completion: str) -> float:
        try:
            return self._score_responses([record], [completion])[0]
        except InputError as error:
            raise RunError(f"The reward {self.path} failed: {error}\n{format_sample(record, completion)}") from None
