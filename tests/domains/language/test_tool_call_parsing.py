"""Tool calls are parsed back from the syntax of each published chat template."""

import pytest
from vendor_templates import build_vendor_template, list_vendor_template_names

from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.chat.tool_calls import ToolCall, ToolCallParser
from trainer_cli.errors import InputError

ARGUMENTS = {
    "city": "São Paulo, days=2: (centre) {x}",
    "code": "123",
    "days": 3,
    "metric": True,
    "filters": {"hours": [1, 2.5], "kind": "rain"},
}
PROPERTY_TYPES = {"city": "string", "code": "string", "days": "integer", "metric": "boolean", "filters": "object"}
SCHEMA = {
    "type": "object",
    "properties": {name: {"type": json_type, "description": "A"} for name, json_type in PROPERTY_TYPES.items()},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A", "parameters": SCHEMA}}
    for name in ("get_weather", "get-time")
]
CALLS = [ToolCall("get_weather", ARGUMENTS), ToolCall("get-time", {}), ToolCall("get_weather", {"city": "Oslo"})]
# One template of each syntax. The others are in the slow tests.
DEFAULT_NAMES = ("qwen2_5", "llama3_1", "mistral_nemo", "qwen3_coder", "gemma4", "olmo3_instruct")


def render_calls(template, calls):
    tool_calls = [{"type": "function", "function": call._asdict()} for call in calls]
    messages = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "", "tool_calls": tool_calls}]
    return template.render_response(Conversation(messages, TOOLS))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in DEFAULT_NAMES else pytest.mark.slow)
        for name in list_vendor_template_names()
    ],
)
def test_rendered_calls_are_parsed_back(name):
    try:
        template = build_vendor_template(name)
        render_calls(template, CALLS[:1])
    except InputError:
        pytest.skip("The template renders no tool calls.")
    parser = ToolCallParser(template)
    for calls in (CALLS[:1], CALLS[1:2], CALLS):
        try:
            text = render_calls(template, calls)
        except InputError:  # The template allows only one call.
            continue
        assert parser.parse_calls(text, TOOLS) == calls
        assert text.startswith(parser.get_forcing_prefix(calls[0].name))


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "olmo3_instruct"])
def test_truncated_call_is_not_parsed(name):
    template = build_vendor_template(name)
    text = render_calls(template, CALLS[:1])
    assert ToolCallParser(template).parse_calls(text[: text.index("rain")], TOOLS) == []


def test_json_call_may_omit_whitespace():
    text = 'Let me look. <tool_call>{"name":"get_weather","arguments":{"days":3}}</tool_call>'
    assert ToolCallParser(build_vendor_template("qwen2_5")).parse_calls(text, TOOLS) == [("get_weather", {"days": 3})]


def test_template_without_tool_calls_is_rejected():
    with pytest.raises(InputError, match="does not render"):
        ToolCallParser(build_vendor_template("smollm2"))
