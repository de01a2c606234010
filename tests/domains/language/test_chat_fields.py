"""Each field of a conversation changes the tokens, is listed as unused, or is an error."""

import itertools
import logging
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings, strategies
from tiny_language import TEMPLATES, build_messages, write_jsonl, write_tokenizer
from vendor_templates import build_vendor_template, list_vendor_template_names, read_vendor_template

from trainer_cli.config.schema import TrainerConfig
from trainer_cli.domains.language.behavior_changes import list_behavior_changes
from trainer_cli.domains.language.chat import sandbox
from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.chat.messages import parse_message, parse_tools
from trainer_cli.domains.language.chat.source import ChatSource
from trainer_cli.errors import InputError

QUESTION, RESPONSE = build_messages("When is high tide?", "At noon.")
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "A port"}}}
FUNCTION = {"name": "get_tide", "description": "Tide table", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLED_FUNCTION = {"name": "get_tide", "arguments": '{"port": "Brest"}'}
CALL = {"role": "assistant", "tool_calls": [{"id": "call_0123456789", "type": "function", "function": CALLED_FUNCTION}]}
RESULT = {"role": "tool", "content": "12:04", "tool_call_id": "call_0123456789"}
TOOL_ROW = {"messages": [QUESTION, CALL, RESULT, RESPONSE], "tools": TOOLS}
BASIC_ROW = {"messages": [QUESTION, RESPONSE]}
SAMPLED_TEMPLATE_NAMES = ["qwen3", "deepseek_r1_distill", "phi3_5", "smollm2", "llama3_1", "mistral_nemo", "glm4_7"]

# Each function inserts `text` into one field of a conversation.
FIELD_BUILDERS = {
    "system": lambda text: Conversation([{"role": "system", "content": text}, QUESTION, RESPONSE]),
    "developer": lambda text: Conversation([{"role": "developer", "content": text}, QUESTION, RESPONSE]),
    "later_system": lambda text: Conversation([QUESTION, {"role": "system", "content": text}, RESPONSE]),
    "name": lambda text: Conversation([QUESTION | {"name": text}, RESPONSE]),
    "unknown_key": lambda text: Conversation([QUESTION, RESPONSE | {"score": [text]}]),
    "reasoning": lambda text: Conversation([QUESTION, RESPONSE | {"reasoning_content": text}]),
    "inline_reasoning": lambda text: Conversation([QUESTION, RESPONSE | {"content": f"<think>{text}</think>At noon."}]),
    "tool": lambda text: Conversation([QUESTION, RESPONSE], parse_tools([FUNCTION | {"description": text}], "tools")),
    "tool_result": lambda text: Conversation([QUESTION, RESPONSE, {"role": "tool", "content": text}, RESPONSE]),
    "content_beside_call": lambda text: Conversation([QUESTION, CALL | {"content": text}]),
    "argument": lambda text: Conversation(
        [QUESTION, {"role": "assistant", "tool_calls": [{"name": "get_tide", "arguments": {"port": text}}]}]
    ),
}


def build_examples(template, conversation):
    messages = list(map(parse_message, conversation.messages))
    return list(template.build_examples(Conversation(messages, conversation.tools), 100_000))


def decode_trained_spans(template, conversation):
    return [
        template.tokenizer.decode([token for token, _ in span])
        for tokens, loss_mask in build_examples(template, conversation)
        for is_trained, span in itertools.groupby(zip(tokens, loss_mask, strict=True), lambda pair: pair[1])
        if is_trained
    ]


def assert_field_is_rendered_or_rejected(template_name, field_name, text):
    try:
        template = build_vendor_template(template_name)
        examples = build_examples(template, FIELD_BUILDERS[field_name](text))
        changed_examples = build_examples(template, FIELD_BUILDERS[field_name](f"{text}Zq"))
    except InputError:
        return
    assert examples != changed_examples
    assert any(f"{text}Zq" in template.tokenizer.decode(tokens) for tokens, _ in changed_examples)


def read_batch(rows, **options):
    source = ChatSource(Path(write_jsonl(rows)), tokenizer="tiny", max_length=4096, **options)
    loaded_rows = source.load(source.fit(np.arange(0), "tokens"))
    return loaded_rows.read_batch(torch.arange(len(loaded_rows)))


def read_trained_text(tokenizer, rows, **options):
    targets = read_batch(rows, **options)["target"]
    return tokenizer.decode(targets[targets >= 0])


@settings(max_examples=80, derandomize=True, deadline=None)
@given(
    strategies.sampled_from(SAMPLED_TEMPLATE_NAMES),
    strategies.sampled_from(list(FIELD_BUILDERS)),
    strategies.text("abé7", min_size=1, max_size=8),
)
@example("deepseek_r1_distill", "reasoning", "Six hours")
@example("deepseek_r1_distill_v2", "inline_reasoning", "Six hours")
@example("phi3_5", "tool_result", "12")
@example("smollm2", "tool", "Tide table")
@example("qwen3", "developer", "Use UTC")
@example("qwen3", "unknown_key", "a")
def test_field_is_rendered_or_rejected(template_name, field_name, text):
    assert_field_is_rendered_or_rejected(template_name, field_name, text)


@pytest.mark.slow
@pytest.mark.parametrize("template_name", list_vendor_template_names())
def test_each_field_is_rendered_or_rejected_by_vendor_template(template_name):
    for field_name in FIELD_BUILDERS:
        assert_field_is_rendered_or_rejected(template_name, field_name, "value")


def test_dropped_field_whose_text_occurs_elsewhere_is_rejected():
    with pytest.raises(InputError, match=r"message 3 \(role=tool\) has `content`: 'noon'"):
        build_examples(build_vendor_template("phi3_5"), FIELD_BUILDERS["tool_result"]("noon"))


def test_prompt_for_generation_is_verified():
    with pytest.raises(InputError, match="has `tools`"):
        build_vendor_template("smollm2").encode_prompt(Conversation([QUESTION], TOOLS))


@pytest.mark.parametrize("template_name", ["deepseekv3", "deepseek_r1_distill", "mistral_nemo", "mistral_7b_v0_3"])
def test_every_turn_of_tool_conversation_has_system_text_and_tools(template_name):
    template = build_vendor_template(template_name)
    messages = [{"role": "system", "content": "Use UTC."}, *map(parse_message, TOOL_ROW["messages"])]
    texts = [template.tokenizer.decode(tokens) for tokens, _ in build_examples(template, Conversation(messages, TOOLS))]
    assert "At noon." in texts[-1]
    assert {(text.count("Use UTC."), text.count("Tide table")) for text in texts} == {(1, 1)}


def test_template_without_system_role_is_an_error_that_names_the_options():
    with pytest.raises(InputError, match=r"no system role.*ignore: \[system\]"):
        build_examples(build_vendor_template("gemma"), FIELD_BUILDERS["system"]("Use UTC."))


def test_developer_message_becomes_system_message_if_role_is_unsupported():
    template = build_vendor_template("qwen3")
    expected = build_examples(template, FIELD_BUILDERS["system"]("Use UTC."))
    assert build_examples(template, FIELD_BUILDERS["developer"]("Use UTC.")) == expected


@pytest.mark.parametrize(
    "template_name",
    [
        pytest.param(name, marks=() if name in SAMPLED_TEMPLATE_NAMES else pytest.mark.slow)
        for name in list_vendor_template_names()
    ],
)
def test_sandbox_renders_same_text_as_transformers(template_name):
    from transformers.utils.chat_template_utils import render_jinja_template

    source = read_vendor_template(template_name)
    messages = [parse_message(message) for message in (QUESTION, RESPONSE, QUESTION, CALL, RESULT)]
    variables = {"bos_token": "<s>", "eos_token": "</s>", "add_generation_prompt": True, "documents": None}
    for conversation, tools in ((messages[:3], None), (messages, TOOLS)):
        try:
            (expected,), _ = render_jinja_template([conversation], tools, chat_template=source, **variables)
        except Exception:  # The template rejects this conversation.
            continue
        assert sandbox.render_template(source, variables | {"messages": conversation, "tools": tools}) == expected


@pytest.mark.parametrize(
    ("template_name", "end_text"),
    [
        ("glm4moe", "<|observation|>"),
        ("glm4_7", "<|observation|>"),
        ("gptoss", "<|call|>"),
        ("gemma4", "<|tool_response>"),
        ("nemotron_3_nano", "<|im_end|>"),
        ("mistral_nemo", "</s>"),
        ("mistral_medium_3_5", "</s>"),
        ("deepseekv3", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
    ],
)
def test_tool_call_is_trained_up_to_token_that_stops_generation(template_name, end_text):
    template = build_vendor_template(template_name)
    call_text, response_text = decode_trained_spans(template, Conversation(TOOL_ROW["messages"]))
    assert "get_tide" in call_text
    assert "Brest" in call_text
    assert call_text.endswith(end_text)
    assert template.tokenizer.convert_tokens_to_ids(end_text) in template.end_tokens
    assert "At noon." in response_text


def replace_call(call):
    return TOOL_ROW | {"messages": [QUESTION, {"role": "assistant", "tool_calls": [call]}, RESULT, RESPONSE]}


def test_tool_and_call_formats_produce_same_tokens():
    write_tokenizer(read_vendor_template("qwen2_5"))
    sharegpt_turns = [
        ("human", QUESTION["content"]),
        ("function_call", '{"name": "get_tide", "arguments": {"port": "Brest"}}'),
        ("observation", "12:04"),
        ("gpt", [{"type": "text", "value": RESPONSE["content"]}]),
    ]
    legacy_call = {"role": "assistant", "function_call": CALLED_FUNCTION, "refusal": None, "annotations": []}
    rows = [
        TOOL_ROW,
        {"messages": [QUESTION, legacy_call, RESULT, RESPONSE], "functions": [FUNCTION]},
        {"messages": [{"role": "system", "content": "", "tools": TOOLS}, *TOOL_ROW["messages"]]},
        {"messages": [{"from": role, "value": value} for role, value in sharegpt_turns], "tools": [FUNCTION]},
        replace_call(CALLED_FUNCTION),
        replace_call({"function": CALLED_FUNCTION | {"arguments": r'"{\"port\": \"Brest\"}"'}}),
    ]
    expected, *actual = read_batch(rows)["input"].tolist()
    assert actual == [expected] * (len(rows) - 1)


def test_system_list_and_both_context_columns_are_read_as_text():
    write_tokenizer()
    system = [{"type": "text", "text": "be brief"}]
    row = {"system": system, "instruction": "count", "input": "rows", "context": "table", "output": "2"}
    expected = read_batch([{"messages": build_messages("count\n\nrows\n\ntable", "2", system="be brief")}])
    torch.testing.assert_close(read_batch([row]), expected)


@pytest.mark.parametrize("flag", [{"loss": False}, {"train": False}, {"loss_weight": 0.0}])
def test_excluded_message_is_not_trained(flag):
    messages = [QUESTION, RESPONSE | {"content": "bad"} | flag, QUESTION, RESPONSE | dict.fromkeys(flag, True)]
    assert read_trained_text(write_tokenizer(), [{"messages": messages}]) == "At noon.<|im_end|>"


@pytest.mark.parametrize("flag", [{"label": False}, {"kto_tag": False}, {"weight": 0}])
def test_excluded_row_is_reported_and_not_trained(flag, caplog):
    rows = [{"messages": build_messages("sky?", "bad")} | flag, BASIC_ROW]
    assert read_trained_text(write_tokenizer(), rows) == "At noon.<|im_end|>"
    assert "marked as excluded (row 1)" in caplog.text


@pytest.mark.parametrize(
    ("row", "key"),
    [
        ({"messages": [QUESTION, RESPONSE | {"mask": True}]}, "mask"),
        ({"messages": [QUESTION, RESPONSE | {"reasoning_content": "hm"}]}, "reasoning_content"),
        ({"messages": [QUESTION, RESPONSE | {"value": "other"}]}, "value"),
        ({"messages": [QUESTION, RESPONSE | {"content": [{"text": "At noon.", "mask": 1}]}]}, "mask"),
        (BASIC_ROW | {"functions": [FUNCTION]}, "tools"),
        (BASIC_ROW | {"label": 0}, "label"),
        (BASIC_ROW | {"weight": 0.5}, "weight"),
        ({"messages": [{"role": "system", "content": "a"}, QUESTION, RESPONSE], "system": "b"}, "system"),
    ],
)
def test_unused_field_is_an_error_until_ignored_by_name(row, key):
    tokenizer = write_tokenizer()
    with pytest.raises(InputError, match=rf"row 1: .*`ignore: \[{key}\]`"):
        read_batch([row])
    assert read_trained_text(tokenizer, [row], ignore=[key]) == "At noon.<|im_end|>"


def test_custom_key_that_template_uses_is_accepted():
    tokenizer = write_tokenizer(TEMPLATES["chatml"][0].replace("<|im_end|>", "{{ '!' if m.is_urgent }}<|im_end|>"))
    assert read_trained_text(tokenizer, [{"messages": [QUESTION, RESPONSE | {"is_urgent": True}]}]).startswith(
        "At noon.!"
    )


def test_row_key_changes_tokens_or_is_listed_or_rejected(caplog):
    write_tokenizer()
    caplog.set_level(logging.INFO, "trainer")
    base_row = {"prompt": "sky?", "completion": "blue", "input": "by day", "system": "be brief"}
    base_tokens = read_batch([base_row])["input"].tolist()
    keys = ["context", "system_prompt", "history", "functions", "label", "weight", "rejected", "images", "output"]

    @settings(max_examples=12, derandomize=True, deadline=None)
    @given(strategies.sampled_from(keys), strategies.sampled_from(["text", ["text"], 7]))
    def assert_key_is_accounted_for(key, value):
        caplog.clear()
        try:
            tokens = read_batch([base_row | {key: value}])["input"].tolist()
        except InputError as error:
            message = str(error)
            assert "row 1" in message
        else:
            assert tokens != base_tokens or f"unused columns: {key}." in caplog.text

    assert_key_is_accounted_for()


@pytest.mark.parametrize(
    "source",
    [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% set n = namespace(s='ab') %}{% for i in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{% set s = 'a' * 1000000 %}{% for i in range(99999) %}{{ s }}{% endfor %}",
        "{{ 'a ' * 20000000 }}",
        "{{ 9 ** 999999999 }}",
        "{{ 'a' | center(20000000) }}",
        "{{ 'a'.ljust(20000000) }}",
        "{{ '\t'.expandtabs(tabsize=9999999999) }}",
        "{{ '%20000000s' % 'a' }}",
        "{{ ('a' * 5000).replace('a', 'a' * 5000) }}",
    ],
)
def test_expanding_template_is_rejected_with_limit(source, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_RENDER_SECONDS", 0.1)
    with pytest.raises(InputError, match="exceeded the limit of"):
        sandbox.render_template(source, {})


@pytest.mark.parametrize(
    ("source_type", "row", "change_count"),
    [
        ("chat", BASIC_ROW, 0),
        ("chat", TOOL_ROW, 1),
        ("chat", BASIC_ROW | {"label": False}, 1),
        ("text", {"text": "a"}, 1),
    ],
)
def test_previous_run_on_misread_data_has_behavior_change(source_type, row, change_count):
    source = {"type": source_type, "path": write_jsonl([row])}
    config = TrainerConfig.model_validate({"model": {"type": "gpt"}, "data": {"train": source}})
    assert len(list_behavior_changes(2, config, 1)) == change_count
