"""Tokenization: as bytes, or with a Hugging Face tokenizer whose serialized definition is saved with the model."""

import base64
import json
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.encoders.tokenizer_settings import get_tokenizer_settings
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.extras import import_optional

_PYTHON_TOKENIZER_KEY = "python_tokenizer"
_BYTE_VOCAB_SIZE = 256


@declare_capabilities(Capability.BUILT_IN)
class Tokens(Encoder):
    """A field whose values are token IDs."""

    vocab_size: int
    is_text: bool = True  # False if the data was already tokenized, by an unknown tokenizer.
    definition: str | None = None  # The result of `serialize_tokenizer`. None means that the tokens are bytes.
    tokenizer_settings: dict[str, Any] = {}  # The result of `get_tokenizer_settings`.

    @classmethod
    def from_tokenizer_name(
        cls, tokenizer: str, revision: str | None = None, added_tokens: Sequence[str] = ()
    ) -> "Tokens":
        """Return the encoder for `bytes`, or for the result of `load_tokenizer`."""
        if tokenizer == "bytes":
            return cls(vocab_size=_BYTE_VOCAB_SIZE)
        loaded_tokenizer = load_tokenizer(tokenizer, revision, added_tokens)
        definition = serialize_tokenizer(loaded_tokenizer)
        settings = get_tokenizer_settings(loaded_tokenizer)
        return cls(vocab_size=Tokenizer(definition).vocab_size, definition=definition, tokenizer_settings=settings)

    def build_text_tokenizer(self) -> "Tokenizer":
        """Return the tokenizer for plain text, with the `eos_token` of `tokenizer_settings` if it is set."""
        return Tokenizer(self.definition, self.tokenizer_settings.get("eos_token"))

    def get_export_metadata(self, name: str) -> dict[str, Any]:
        if not self.is_text:
            return {}
        return {"tokenizer": json.loads(set_truncation(self.definition, None)) if self.definition else "bytes"}


def fetch_tokenizer_definition(name: str) -> str:
    """Return the serialized form of the tokenizer with this hub name or directory."""
    return serialize_tokenizer(load_tokenizer(name))


def load_tokenizer(name: str, revision: str | None = None, added_tokens: Sequence[str] = ()) -> Any:
    """Return the transformers tokenizer with this hub name or directory. Raises `InputError` if there is none.

    `added_tokens` become special tokens, and those missing from its vocabulary get the next IDs, in order.
    """
    transformers = import_optional("transformers", f"The tokenizer {name}")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        cause = str(error).strip().splitlines()[0]
        if cause.rstrip().endswith(":"):  # This line only introduces a list of the files that were searched for.
            cause = "it has no tokenizer files. Check that it is a text model."
        raise InputError(f"Cannot load the tokenizer '{name}': {cause}") from None
    if added_tokens:
        tokenizer.add_tokens(list(added_tokens), special_tokens=True)
    return tokenizer


def serialize_tokenizer(tokenizer: Any) -> str:
    """Return a transformers tokenizer as JSON, with padding enabled if it has a pad or EOS token."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return json.dumps(
            {_PYTHON_TOKENIZER_KEY: type(tokenizer).__name__, "files": _encode_tokenizer_files(tokenizer)}
        )
    pad_token = tokenizer.pad_token or tokenizer.eos_token
    if pad_token is not None:
        tokenizer.backend_tokenizer.enable_padding(
            pad_id=tokenizer.convert_tokens_to_ids(pad_token), pad_token=pad_token
        )
    return tokenizer.backend_tokenizer.to_str()


def set_truncation(definition: str, max_length: int | None) -> str:
    """Return a serialized tokenizer that truncates at `max_length`, or never, whatever its published setting."""
    tokenizer = deserialize_tokenizer(definition)
    if isinstance(tokenizer, _PythonTokenizerAdapter):
        return definition
    if max_length is None:
        tokenizer.no_truncation()
    else:
        tokenizer.enable_truncation(max_length)
    return tokenizer.to_str()


def _encode_tokenizer_files(tokenizer: Any) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as directory:
        tokenizer.save_pretrained(directory)
        return {path.name: base64.b64encode(path.read_bytes()).decode() for path in Path(directory).iterdir()}


def deserialize_tokenizer(definition: str | None) -> Any:
    """Return a serialized tokenizer as an object with the interface of `tokenizers.Tokenizer`."""
    if definition and definition.startswith(f'{{"{_PYTHON_TOKENIZER_KEY}"'):
        return _PythonTokenizerAdapter(json.loads(definition))
    return import_optional("tokenizers", "A Hugging Face tokenizer").Tokenizer.from_str(definition)


def build_transformers_tokenizer(definition: str, special_tokens: dict[str, str] | None = None) -> Any:
    """Return a serialized tokenizer as a transformers tokenizer, which can render templates and save itself."""
    backend = deserialize_tokenizer(definition)
    if isinstance(backend, _PythonTokenizerAdapter):
        return backend.tokenizer
    token_options = {"pad_token": backend.padding["pad_token"]} if backend.padding else {}
    backend.no_padding()
    backend.no_truncation()
    # The keys come from an untrusted checkpoint, and must not set other options of the constructor.
    token_options |= {key: text for key, text in (special_tokens or {}).items() if key.endswith("_token")}
    transformers = import_optional("transformers", "A Hugging Face tokenizer")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **token_options)


def get_pad_token_id(definition: str) -> int | None:
    return (deserialize_tokenizer(definition).padding or {}).get("pad_id")


class _PythonTokenizerAdapter:
    """Adapts a pure-Python tokenizer to the methods of `tokenizers.Tokenizer` that this package calls."""

    def __init__(self, serialized_tokenizer: dict[str, Any]) -> None:
        transformers = import_optional("transformers", "A Hugging Face tokenizer")
        class_name = serialized_tokenizer[_PYTHON_TOKENIZER_KEY]
        tokenizer_class: Any = getattr(transformers, class_name, None)
        if not (isinstance(tokenizer_class, type) and transformers.PreTrainedTokenizerBase in tokenizer_class.__mro__):
            raise InputError(f"The saved tokenizer has the class {class_name}, which is not a transformers tokenizer.")
        directory = tempfile.TemporaryDirectory()
        for file_name, content in serialized_tokenizer["files"].items():
            Path(directory.name, Path(file_name).name).write_bytes(base64.b64decode(content))
        self.tokenizer = tokenizer_class.from_pretrained(  # type: ignore[attr-defined]
            directory.name, local_files_only=True, trust_remote_code=False
        )
        weakref.finalize(self.tokenizer, directory.cleanup)  # Some tokenizers read their files again later.
        self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token
        self.padding = {"pad_id": self.tokenizer.pad_token_id}
        self._max_length = 0

    def no_padding(self) -> None:
        """Do nothing, since `encode` never pads."""

    def no_truncation(self) -> None:
        """Do nothing, since `encode` never truncates."""

    def enable_truncation(self, max_length: int) -> None:
        self._max_length = max_length

    def get_vocab_size(self) -> int:
        return len(self.tokenizer)

    def encode(self, text: str, add_special_tokens: bool) -> SimpleNamespace:
        return SimpleNamespace(ids=self.tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def encode_batch_fast(self, texts: list[str]) -> list[SimpleNamespace]:
        batch_encoding = self.tokenizer(
            texts, padding=True, truncation=True, max_length=self._max_length, return_token_type_ids=True
        )
        rows = zip(
            batch_encoding["input_ids"], batch_encoding["attention_mask"], batch_encoding["token_type_ids"], strict=True
        )
        return [SimpleNamespace(ids=ids, attention_mask=mask, type_ids=type_ids) for ids, mask, type_ids in rows]

    def token_to_id(self, token: str) -> int:
        return self.tokenizer.convert_tokens_to_ids(token)

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=skip_special_tokens)


class Tokenizer:
    """Tokenizes plain text, without padding or special tokens. Without a `definition`, tokens are UTF-8 bytes."""

    def __init__(self, definition: str | None, eos_token: str | None = None) -> None:
        self._backend = deserialize_tokenizer(definition) if definition else None
        if self._backend:
            self._backend.no_padding()
            self._backend.no_truncation()
        self.vocab_size: int = self._backend.get_vocab_size() if self._backend else _BYTE_VOCAB_SIZE
        self.eos_token_id: int | None = self._backend.token_to_id(eos_token) if self._backend and eos_token else None
        self.dtype = np.min_scalar_type(self.vocab_size - 1)

    def encode(self, text: str) -> np.ndarray:
        if not self._backend:
            return np.frombuffer(text.encode(), np.uint8)
        return np.array(self._backend.encode(text, add_special_tokens=False).ids, self.dtype)

    def decode(self, tokens: list[int]) -> str:
        """Return the text of `tokens`, including that of special tokens."""
        if not self._backend:
            return bytes(tokens).decode(errors="replace")
        return self._backend.decode(tokens, skip_special_tokens=False)
