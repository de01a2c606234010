"""The sequences that decoders extend."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

MAX_BATCH_TOKENS = 2**15


@dataclass
class Completion:
    """One sample for one prompt. A decoder appends to `tokens` and `log_probabilities`, which have equal lengths."""

    prompt_tokens: list[int]
    seed: int
    max_new_tokens: int
    tokens: list[int] = field(default_factory=list)  # Includes the end token, if one was generated.
    log_probabilities: list[float] = field(default_factory=list)
    has_ended: bool = False  # Whether the model generated an end token, as opposed to reaching a length limit.
    text_before_stop: str | None = None  # A progress callback sets it at a stop string, which finishes the completion.

    @property
    def is_finished(self) -> bool:
        return self.has_ended or self.text_before_stop is not None or len(self.tokens) >= self.max_new_tokens

    @property
    def is_truncated(self) -> bool:
        """Whether a finished completion reached a length limit before an end token or a stop string."""
        return not self.has_ended and self.text_before_stop is None

    @property
    def content_tokens(self) -> list[int]:
        """The generated tokens without the end token."""
        return self.tokens[:-1] if self.has_ended else self.tokens

    def append_token(self, token: int, log_probability: float, is_end_token: bool) -> None:
        self.tokens.append(token)
        self.log_probabilities.append(log_probability)
        self.has_ended = is_end_token


# It is called with a completion after each token that is appended to it. It may finish the completion.
ProgressCallback = Callable[[Completion], None]


def split_into_batches(
    completions: list[Completion], max_batch_size: int = 32, max_tokens: int = MAX_BATCH_TOKENS
) -> Iterator[list[Completion]]:
    """Yield batches of similar prompt lengths, each within `max_tokens` at full length unless it has only one row."""
    pending_completions = sorted(completions, key=lambda completion: -len(completion.prompt_tokens))
    start = 0
    while start < len(pending_completions):
        full_length = len(pending_completions[start].prompt_tokens) + pending_completions[start].max_new_tokens
        batch_size = max(1, min(max_batch_size, max_tokens // full_length))
        yield pending_completions[start : start + batch_size]
        start += batch_size
