"""The settings with which llama.cpp builds the same prompts, and stops at the same tokens, as `trainer predict`."""

import json
import re
from typing import Any

from trainer_cli.domains.language.chat.rendering import PROBE_PROMPT, PROBE_RESPONSE
from trainer_cli.domains.language.chat.sandbox import render_template
from trainer_cli.domains.language.generation.text_generator import TextGenerator
from trainer_cli.domains.language.gguf.architecture import Metadata
from trainer_cli.domains.language.gguf.vocabulary import SPACE_MARKER, Vocabulary
from trainer_cli.errors import InputError, format_truncated_list
from trainer_cli.utils.log import log

# llama.cpp stops at the token in each of these keys.
_STOP_TOKEN_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_PROBE_MESSAGES = [
    {"role": "user", "content": PROBE_PROMPT},
    {"role": "assistant", "content": PROBE_RESPONSE},
    {"role": "user", "content": PROBE_PROMPT},
]


class PromptFormat:
    """A model's special tokens and chat templates, adapted to llama.cpp."""

    def __init__(self, tokenizer: Any, vocabulary: Vocabulary, generator: TextGenerator) -> None:
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._generator = generator
        self._special_tokens = {
            key: text for key, text in tokenizer.special_tokens_map.items() if isinstance(text, str)
        }
        source = tokenizer.chat_template or {}
        self._templates: dict[str, str] = source if isinstance(source, dict) else {"default": source}
        self._probe_text = PROBE_PROMPT
        if generator.template:
            self._special_tokens |= generator.template.encoder.special_tokens
            self._probe_text = self._render_probe()
        self._adds_space_prefix, self._prompt_prefix = self._select_space_rule()

    def build_token_metadata(self) -> Metadata:
        """Return the keys below `tokenizer.ggml`. Raises `InputError` if there are too many stop tokens."""
        tokenizer = self._tokenizer
        stop_tokens = self._list_stop_tokens()
        token_ids = dict(zip(_STOP_TOKEN_KEYS, stop_tokens, strict=False))
        named_ids = {
            "bos": tokenizer.bos_token_id,
            "unknown": tokenizer.unk_token_id,
            "padding": tokenizer.pad_token_id,
        }
        token_ids |= {key: token_id for key, token_id in named_ids.items() if self._is_in_vocabulary(token_id)}
        token_ids.setdefault("bos", stop_tokens[0])  # llama.cpp would default to an ordinary token.
        template_text = "".join(self._templates.values())
        control_tokens = {
            text for text, token in self._vocabulary.added_tokens.items() if token["special"] and text in template_text
        }
        control_tokens |= set(tokenizer.convert_ids_to_tokens(list(token_ids.values())))
        self._warn_about_whitespace_stripping()
        return {
            **self._vocabulary.build_metadata(control_tokens & self._vocabulary.added_tokens.keys()),
            **{f"{key}_token_id": token_id for key, token_id in token_ids.items()},
            "eos_token_ids": stop_tokens,
            "add_bos_token": self._has_automatic_bos_token(),
            "add_eos_token": False,
            "add_space_prefix": self._adds_space_prefix,
        }

    def build_templates(self) -> dict[str, str]:
        """Return the chat templates by name. Each starts by setting the variables whose values differ in llama.cpp."""
        variables: dict[str, Any] = {"bos_token": "", "eos_token": ""} | self._special_tokens
        variables = {
            name: text for name, text in variables.items() if not (text and name in ("bos_token", "eos_token"))
        }
        # llama.cpp sets `enable_thinking` by default, and training leaves it undefined.
        if self._generator.template and self._render_probe(enable_thinking=True) != self._probe_text:
            variables["enable_thinking"] = False
        templates = {}
        for name, source in self._templates.items():
            statements = [
                f"{{% set {variable} = {json.dumps(value, ensure_ascii=False)} %}}\n"
                for variable, value in variables.items()
                if variable.isidentifier() and variable in source
            ]
            templates[name] = "".join([*statements, self._prompt_prefix, source])
        return templates

    def _render_probe(self, **variables: Any) -> str:
        variables |= {"messages": _PROBE_MESSAGES, "tools": None, "documents": None, "add_generation_prompt": True}
        return render_template(self._templates["default"], self._special_tokens | variables)

    def _is_in_vocabulary(self, token_id: int | None) -> bool:
        return token_id is not None and token_id < self._vocabulary.size

    def _list_stop_tokens(self) -> list[int]:
        """Return the stop tokens. The first is what a template renders as `eos_token`, and the next ends a turn."""
        template = self._generator.template
        turn_end_tokens = [template.end_token] if template else []
        candidates = [self._tokenizer.eos_token_id, *turn_end_tokens, *sorted(self._generator.end_tokens)]
        stop_tokens = [token for token in dict.fromkeys(candidates) if self._is_in_vocabulary(token)]
        if not 0 < len(stop_tokens) <= len(_STOP_TOKEN_KEYS):
            raise InputError(
                f"--format gguf requires 1 to {len(_STOP_TOKEN_KEYS)} stop tokens, but the model has {stop_tokens}. "
                "Set eos_token_id in the generation_config.json of model.name."
            )
        return stop_tokens

    def _has_automatic_bos_token(self) -> bool:
        """Return whether llama.cpp should add the BOS token. It then removes the one that a template renders."""
        bos_tokens = [self._tokenizer.bos_token_id]
        return self._generator.encode_prompt(PROBE_PROMPT)[:1] == self._tokenizer.encode("")[:1] == bos_tokens

    def _select_space_rule(self) -> tuple[bool, str]:
        """Return `add_space_prefix`, and the source that a template must start with, to match the tokenizer's spaces.

        llama.cpp prepends a space to every section of text between added tokens, or to none.
        """
        scheme = self._vocabulary.prepend_scheme
        if scheme in ("never", "unconditional"):
            return scheme == "unconditional", ""
        added_tokens = sorted(self._vocabulary.added_tokens, key=len, reverse=True)
        sections = re.split("|".join(map(re.escape, added_tokens)) or "(?!)", self._probe_text)
        has_prefix = [
            (scheme == "always" or index == 0) and not section.startswith((" ", SPACE_MARKER))
            for index, section in enumerate(sections)
            if section
        ]
        if all(has_prefix):
            return True, ""
        if any(has_prefix[1:]) or (has_prefix[0] and not sections[0]):
            log.warning(
                f"With prepend_scheme={scheme}, the tokenizer prepends a space to the text after some of the "
                "template's special tokens. llama.cpp prepends none, so a prompt has slightly different tokens there."
            )
        return False, "{{ ' ' }}" if has_prefix[0] and sections[0] else ""

    def _warn_about_whitespace_stripping(self) -> None:
        texts = [
            text
            for text, token in self._vocabulary.added_tokens.items()
            if (token["lstrip"] and re.search(rf"\s{re.escape(text)}", self._probe_text))
            or (token["rstrip"] and re.search(rf"{re.escape(text)}\s", self._probe_text))
        ]
        if texts:
            log.warning(
                f"The tokenizer strips the whitespace beside {format_truncated_list(texts)}. llama.cpp keeps it, so a "
                "prompt has more tokens there."
            )
