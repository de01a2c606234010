"""Converting a growing list of tokens to fragments of text, up to the first stop string."""

from collections.abc import Callable, Sequence

from trainer_cli.errors import InputError


def parse_stop_strings(stop: object) -> tuple[str, ...]:
    """Return `stop`, which is None, a string or a list of strings, as a tuple. Raises `InputError` otherwise."""
    values = [] if stop is None else [stop] if isinstance(stop, str) else stop
    if not isinstance(values, list | tuple) or not all(isinstance(value, str) and value for value in values):
        raise InputError(f"stop={stop!r} must be a non-empty string, or a list of non-empty strings.")
    return tuple(values)


class TextStreamer:
    """Decodes one completion as it grows, and emits only text that later tokens cannot retract.

    Attributes:
        text: The concatenation of the fragments so far. It excludes the stop string and everything after it.
        has_stopped: Whether a stop string has occurred.
    """

    def __init__(
        self,
        decode_tokens: Callable[[list[int]], str],
        stop_strings: Sequence[str] = (),
        is_partial_prefix: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """`is_partial_prefix` returns whether a text may grow into a prefix that `decode_tokens` removes."""
        self.text = ""
        self.has_stopped = False
        self._decode_tokens = decode_tokens
        self._stop_strings = stop_strings
        self._is_partial_prefix = is_partial_prefix

    def update(self, tokens: list[int], is_finished: bool) -> str:
        """Return the next fragment, which may be empty. `tokens` are all generated tokens, without the end token.

        Until `is_finished`, an incomplete character, a partial prefix and a partial stop string are withheld.
        """
        if self.has_stopped:
            return ""
        text = self._decode_tokens(tokens)
        if not is_finished:  # A character whose tokens are incomplete decodes as U+FFFD.
            text = text.rstrip("\ufffd")
            if self._is_partial_prefix(text):
                return ""
        stop_indices = [text.index(stop_string) for stop_string in self._stop_strings if stop_string in text]
        if stop_indices:
            self.has_stopped = True
            text = text[: min(stop_indices)]
        elif not is_finished:
            text = text[: self._find_partial_stop_index(text)]
        if not text.startswith(self.text):
            return ""
        fragment = text[len(self.text) :]
        self.text = text
        return fragment

    def _find_partial_stop_index(self, text: str) -> int:
        """Return the start of the longest suffix of `text` that is a prefix of a stop string, or `len(text)`."""
        for index in range(len(self.text), len(text)):
            if any(stop_string.startswith(text[index:]) for stop_string in self._stop_strings):
                return index
        return len(text)
