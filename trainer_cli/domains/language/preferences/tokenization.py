"""Tokenizing the candidates of a preference: as completions for a language model, or in full for a reward model."""

from functools import partial
from typing import Any

from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.chat.rendering import PROBE_PROMPT, ConversationRenderer
from trainer_cli.domains.language.chat.template import ChatTemplate, Example
from trainer_cli.domains.language.chat.verification import VerifiedRenderer
from trainer_cli.domains.language.preferences.parsing import Candidate
from trainer_cli.errors import InputError
from trainer_cli.utils.sequences import find_common_prefix


def has_response(candidate: Candidate) -> bool:
    """Return whether `candidate` has a completion that is neither empty nor excluded from the loss."""
    return bool(candidate.strip() if isinstance(candidate, str) else candidate.get_trained_turn_indices())


def find_prompt_ending(encoder: ChatTokens) -> str | None:
    """Return the text that the template renders between a prompt and its response, if that has a special token."""
    probe = Conversation([{"role": "user", "content": PROBE_PROMPT}])
    text = ConversationRenderer(encoder).render_conversation(probe, add_generation_prompt=True)
    suffix = text.partition(PROBE_PROMPT)[2].strip()
    return suffix if any(token in suffix for token in encoder.build_tokenizer().added_tokens_encoder) else None


class CompletionTokenizer:
    """Tokenizes conversations exactly as the `chat` source does."""

    def __init__(self, encoder: ChatTokens, max_length: int) -> None:
        self._template = ChatTemplate(encoder)
        self._max_length = max_length

    def build_examples(self, candidates: list[Candidate]) -> list[Example]:
        """Return an example for each candidate, which must have a response. It may exceed `max_length`.

        There are more examples if a completion has several responses, and the template rewrites the earlier ones.
        """
        conversations = [candidate for candidate in candidates if not isinstance(candidate, str)]
        if conversations:
            build_examples = partial(self._template.build_examples, max_length=self._max_length)
            return [example for conversation in conversations for example in build_examples(conversation)]
        tokenizer = self._template.tokenizer
        sequences = [_encode_text(tokenizer, str(text)) for text in candidates]
        prompt_length = min(len(find_common_prefix(sequences)), min(map(len, sequences)) - 1)
        if not prompt_length:  # The first token needs a context to be predicted from.
            sequences = [[self._template.end_token, *tokens] for tokens in sequences]
            prompt_length = 1
        return [Example(tokens, [index >= prompt_length for index in range(len(tokens))]) for tokens in sequences]


class RewardTokenizer:
    """Tokenizes a conversation as transformers' `apply_chat_template` does, so an export returns equal rewards."""

    def __init__(self, encoder: ChatTokens) -> None:
        self._tokenizer = encoder.build_tokenizer()
        self._context_length = encoder.positions
        render = ConversationRenderer(encoder).render_conversation
        self._renderer = VerifiedRenderer(lambda conversation, _: (render(conversation),) * 2)

    def encode_for_scoring(self, candidate: Candidate) -> list[int]:
        """Return the tokens to score. Raises `InputError` if they exceed the context or the template drops a field."""
        tokens = self._encode_candidate(candidate)
        if self._context_length and len(tokens) > self._context_length:
            raise InputError(
                f"the text has {len(tokens):,} tokens, but the reward model can read only {self._context_length:,}."
            )
        return tokens

    def _encode_candidate(self, candidate: Candidate) -> list[int]:
        if isinstance(candidate, str):
            return _encode_text(self._tokenizer, candidate)
        text, _ = self._renderer.render_turn(candidate, has_response=True)
        # An encoder such as BERT is pooled at a first token that no template renders.
        is_cls_token_missing = not text.startswith(self._tokenizer.cls_token or "")
        return self._tokenizer.encode(text, add_special_tokens=is_cls_token_missing)

    def build_examples(self, candidates: list[Candidate]) -> list[Example]:
        """Return an example for each candidate, in which only the last token is marked as trained."""
        sequences = map(self._encode_candidate, candidates)
        return [Example(tokens, [False] * (len(tokens) - 1) + [True]) for tokens in sequences]


def _encode_text(tokenizer: Any, text: str) -> list[int]:
    """Return the tokens of a plain text, with one BOS token if the tokenizer adds it, and ending in an EOS token."""
    has_bos_token = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    tokens = tokenizer.encode(text, add_special_tokens=not has_bos_token)
    eos_token = tokenizer.eos_token
    if eos_token is None or tokens[-1:] == [tokenizer.eos_token_id] or text.rstrip().endswith(eos_token):
        return tokens
    return [*tokens, tokenizer.eos_token_id]
