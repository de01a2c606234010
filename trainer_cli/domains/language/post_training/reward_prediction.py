"""Predicting with a reward model: one reward for each conversation."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Self

from pydantic import StrictStr

from trainer_cli.data.item_formats import ItemFormat, build_union_type
from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.chat.messages import format_excerpt, parse_messages
from trainer_cli.domains.language.post_training.reward_scorer import score_sequences
from trainer_cli.domains.language.preferences.parsing import Candidate
from trainer_cli.domains.language.preferences.source import PreferenceSource
from trainer_cli.domains.language.preferences.tokenization import RewardTokenizer
from trainer_cli.errors import InputError
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.inference.prediction.predictor import PredictionRequest, Predictor, append_input_columns
from trainer_cli.inference.prediction.writers import Columns
from trainer_cli.inference.session import get_inference_batch_size

_EXAMPLE_ITEM = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good morning."}]


class RewardPredictor(Predictor):
    """An item is a list of messages that ends with a response, or a plain text.

    For a file of pairs, `prediction` is `chosen_reward` minus `rejected_reward`.
    """

    option_names = ()

    def __init__(self, model: LoadedModel) -> None:
        super().__init__(model)
        encoder = model.model_context.data.spec.get_target_encoder(ChatTokens)
        assert encoder
        self._tokenizer = RewardTokenizer(encoder)

    @contextmanager
    def open_session(self, sample_items: Sequence[Any] = ()) -> Iterator[Self]:
        """Set evaluation mode once. No speed-up depends on `sample_items`."""
        with super().open_session():
            yield self

    def get_item_format(self) -> ItemFormat:
        item_type = build_union_type(list[dict[str, Any]] | StrictStr, "a list of messages or a string")
        return ItemFormat(item_type, _EXAMPLE_ITEM)

    def iterate_item_predictions(self, items: Sequence[Any], options: Mapping[str, Any]) -> Iterator[Columns]:
        yield {"prediction": self._score_items(items, "item")}

    def iterate_file_predictions(self, request: PredictionRequest) -> Iterator[Columns]:
        source = self.build_input_source(replace(request, keep_columns=()))
        assert isinstance(source, PreferenceSource)
        preferences, input_columns = source.read_preferences(list(request.keep_columns))
        candidate_columns = zip(*(preference.candidates for preference in preferences), strict=True)
        rewards = [self._score_items(candidates, f"{source.path}, row") for candidates in candidate_columns]
        columns: Columns = {"id": list(range(len(preferences))), "prediction": rewards[0]}
        if len(rewards) == 2:
            columns["prediction"] = [
                chosen_reward - rejected_reward for chosen_reward, rejected_reward in zip(*rewards, strict=True)
            ]
            columns |= {"chosen_reward": rewards[0], "rejected_reward": rewards[1]}
        yield append_input_columns(columns, input_columns)

    def _score_items(self, items: Sequence[Any], item_name: str) -> list[float]:
        sequences = []
        for item_number, item in enumerate(items, 1):
            try:
                sequences.append(self._tokenizer.encode_for_scoring(_parse_item(item)))
            except InputError as error:
                raise InputError(f"Cannot score {item_name} {item_number}: {error}") from None
        batch_count = math.ceil(len(sequences) / get_inference_batch_size(self.model.model_context))
        with self.model.open_shared_session() as session:
            device = self.forward_pass.group.device
            return score_sequences(
                sequences, batch_count, device, lambda inputs: session.compute_outputs({"input": inputs})
            )


def _parse_item(item: object) -> Candidate:
    if isinstance(item, str):
        return item
    if not isinstance(item, Conversation):
        if not isinstance(item, list | tuple) or not item:
            raise InputError(f"it must be a list of messages or a string, but is {format_excerpt(item)}.")
        item = Conversation(parse_messages(item))
    if all(message["role"] != "assistant" for message in item.messages):
        raise InputError("it has no response: no message has role=assistant, and there is no `completion`.")
    return item
