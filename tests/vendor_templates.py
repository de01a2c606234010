"""The chat templates of published models, which are read from the installed trl package."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.chat.template import build_chat_template

_SPECIAL_TOKEN_PATTERN = re.compile(r"<\|\w+\|?>|<\w+\|>|<｜[\w▁]+｜>|<end_of_turn>")  # noqa: RUF001
_TRL_SPEC = find_spec("trl")
_DIRECTORY = Path(_TRL_SPEC.origin).with_name("chat_templates") if _TRL_SPEC else Path("missing")


def list_vendor_template_names():
    """Return one name for each vendor template, without trl's training variants and the numbered revisions."""
    return sorted(path.stem for path in _DIRECTORY.glob("*.jinja") if not re.search(r"_training$|_v\d+$", path.stem))


def read_vendor_template(name):
    path = _DIRECTORY / f"{name}.jinja"
    if not path.exists():
        pytest.skip(f"The installed trl has no template {name}.")
    return path.read_text(encoding="utf-8")


@cache
def build_vendor_template(name):
    """Return a `ChatTemplate` with a byte-level tokenizer that has the special tokens of the template `name`."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    source = read_vendor_template(name)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>", *sorted(set(_SPECIAL_TOKEN_PATTERN.findall(source)))])
    backend.add_tokens(["<tool_call>", "</tool_call>"])
    encoder = ChatTokens(
        vocab_size=backend.get_vocab_size(),
        definition=backend.to_str(),
        template=source,
        special_tokens={"bos_token": "<s>", "eos_token": "</s>"},
        max_length=100_000,
    )
    return build_chat_template(encoder)
