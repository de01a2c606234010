"""The tokens of a conversation that are trained on, for many templates and file layouts."""

import itertools
import json
from pathlib import Path

import duckdb
import numpy as np
import pandas
import pytest
import torch
from helpers import build_test_runner, load_test_config, write_rows
from hypothesis import given, strategies
from tiny_language import TEMPLATES, build_messages, write_chat_config, write_jsonl, write_model, write_tokenizer

from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.domains.language.chat.conversations import Conversation
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.chat.source import ChatSource
from trainer_cli.domains.language.chat.template import build_chat_template
from trainer_cli.errors import InputError

MESSAGES = build_messages("what colour is sky?", "it is blue.", "and coal?", "black", system="be brief")
CHATML_TEMPLATE = TEMPLATES["chatml"][0]
FEW_SHOT_ROW = {"prompt": build_messages("sky?", "blue", "coal?"), "completion": "black"}


def read_batch(path="chats.jsonl", **options):
    source = ChatSource(Path(path), tokenizer="tiny", **options)
    rows = source.load(source.fit(np.arange(0), "tokens"))
    return rows.read_batch(torch.arange(len(rows)))


def tokenize_conversation(messages, **options):
    return read_batch(write_jsonl([{"messages": messages}]), **options)


def extract_trained_spans(batch):
    """Return each contiguous span of targets as `(preceding_tokens, target_tokens)`."""
    spans = []
    for inputs, targets in zip(batch["input"].tolist(), batch["target"].tolist(), strict=True):
        for is_trained, span in itertools.groupby(enumerate(targets), lambda entry: entry[1] != IGNORED_TARGET):
            indices, tokens = zip(*span, strict=True)
            if is_trained:
                assert inputs[indices[0] + 1 : indices[-1] + 1] == list(tokens[:-1])
                spans.append((inputs[: indices[0] + 1], list(tokens)))
    return spans


def decode_trained_responses(tokenizer, batch):
    """Return the text of each trained response, without its end token."""
    return [tokenizer.decode(response[:-1]) for _, response in extract_trained_spans(batch)]


def build_tool_call_template(call_expression):
    tool_calls = "{% for call in m.tool_calls or [] %}{{ " + call_expression + " }}{% endfor %}"
    return CHATML_TEMPLATE.replace("<|im_end|>", tool_calls + "<|im_end|>")


@pytest.mark.parametrize("style", ["bytes", "sentencepiece"])
@pytest.mark.parametrize("template", [name for name in TEMPLATES if name != "none"])
def test_response_and_end_token_are_trained_after_generation_prompt(template, style):
    tokenizer = write_tokenizer(template, style)
    response_formats = {"inst": " {} ", "system_in_last_prompt": " {}", "opens_response": "</think>{}"}
    spans = extract_trained_spans(tokenize_conversation(MESSAGES))
    assert len(spans) == 2
    for (prompt, response), index in zip(spans, (2, 4), strict=True):
        assert prompt == tokenizer.apply_chat_template(MESSAGES[:index], add_generation_prompt=True)["input_ids"]
        assert tokenizer.convert_ids_to_tokens(response[-1]) == TEMPLATES[template][1]
        text = tokenizer.decode(prompt + response[:-1]).removeprefix(tokenizer.decode(prompt))
        assert text == response_formats.get(template, "{}").format(MESSAGES[index]["content"])


def test_tokenizer_without_template_gets_fallback_template_with_one_bos_token():
    tokenizer = write_tokenizer("none")
    batch = tokenize_conversation(MESSAGES)
    assert tokenizer.decode(batch["input"][0]) == (
        "<s>System: be brief\nUser: what colour is sky?\nAssistant: it is blue.</s>\nUser: and coal?\nAssistant: black"
    )
    responses = [tokenizer.decode(response) for _, response in extract_trained_spans(batch)]
    assert responses == [" it is blue.</s>", " black</s>"]


def test_conversation_is_split_only_if_template_rewrites_previous_turns():
    messages = build_messages("sky?", "<think>hm</think>blue", "coal?", "<think>so</think>black")
    write_tokenizer("chatml")
    assert tokenize_conversation(messages)["id"].tolist() == [0]
    tokenizer = write_tokenizer("drops_previous_reasoning")
    batch = tokenize_conversation(messages)
    assert batch["id"].tolist() == [0, 0]
    assert "hm" not in tokenizer.decode(batch["input"][1])
    assert decode_trained_responses(tokenizer, batch) == [messages[1]["content"], messages[3]["content"]]


def test_token_spanning_prompt_boundary_is_split():
    tokenizer = write_tokenizer("ends_in_a_space")
    assert tokenizer.tokenize("assistant: it")[-1] == "Ġit"
    ((prompt, response),) = extract_trained_spans(tokenize_conversation(build_messages("sky?", "it")))
    assert tokenizer.decode(prompt[-1:]) == " "
    assert tokenizer.decode(response) == "it</s>"


def test_trained_tokens_decode_to_original_responses():
    tokenizer = write_tokenizer("chatml")
    template = build_chat_template(ChatTokens.from_pretrained("tiny", None, None, 1000))
    message_texts = strategies.text(" \nit.é😀", min_size=1, max_size=6).filter(str.strip)

    @given(strategies.lists(message_texts, min_size=2, max_size=6))
    def assert_round_trip(texts):
        examples = template.build_examples(Conversation(build_messages(*texts)), 1000)
        trained_tokens = [token for example in examples for token in itertools.compress(*example)]
        assert tokenizer.decode(trained_tokens) == "".join(f"{text}<|im_end|>" for text in texts[1::2])

    assert_round_trip()


def test_zero_weight_response_is_skipped_and_explicit_end_token_is_not_repeated():
    tokenizer = write_tokenizer()
    messages = build_messages("sky?", "green", "no!", "blue<|im_end|>", "thanks")
    messages[1]["weight"] = 0
    ((_, response),) = extract_trained_spans(tokenize_conversation(messages))
    assert tokenizer.decode(response) == "blue<|im_end|>"


def test_template_receives_tools_and_parsed_call_arguments():
    template = "{{ tools[0].function.name if tools }}" + build_tool_call_template(
        "call.function.name ~ call.function.arguments"
    )
    tokenizer = write_tokenizer(template)
    messages = [
        *build_messages("rain?"),
        {"role": "assistant", "content": None, "tool_calls": [{"name": "get", "arguments": '{"city": "Oslo"}'}]},
        {"role": "tool", "content": "dry"},
        {"role": "assistant", "content": "no"},
    ]
    batch = read_batch(write_jsonl([{"messages": messages, "tools": [{"name": "weather"}]}]))
    assert tokenizer.decode(batch["input"][0]).startswith("weather")
    assert decode_trained_responses(tokenizer, batch) == ["get{'city': 'Oslo'}", "no"]


def write_all_layouts(pairs):
    """Write `(prompt, response)` pairs in each layout and file format, and return the paths."""
    rows_by_layout = {name: [] for name in ("messages", "sharegpt", "alpaca", "segments", "pairs", "message_pairs")}
    for prompt, response in pairs:
        messages = build_messages(prompt, response)
        instruction, _, context = prompt.partition("\n\n")
        turns = [{"from": "human", "value": prompt}, {"from": "gpt", "value": response}]
        segmented_messages = [
            message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages
        ]
        rows_by_layout["messages"].append({"messages": messages})
        rows_by_layout["sharegpt"].append({"conversations": turns})
        rows_by_layout["alpaca"].append({"instruction": instruction, "input": context, "output": response})
        rows_by_layout["segments"].append({"messages": segmented_messages})
        rows_by_layout["pairs"].append({"prompt": prompt, "completion": response})
        rows_by_layout["message_pairs"].append({"prompt": messages[:1], "completion": messages[1:]})
    jsonl_paths = [write_jsonl(rows, f"{name}.jsonl") for name, rows in rows_by_layout.items()]
    pandas.DataFrame(rows_by_layout["messages"]).to_csv("pandas.csv")
    Path("list.json").write_text(json.dumps(rows_by_layout["messages"], indent=1))
    duckdb.sql("COPY (FROM read_json('messages.jsonl')) TO 'nested.parquet'")
    write_rows("pairs.csv", [("Prompt", "Completion"), *pairs], delimiter=";")
    return [*jsonl_paths, "pandas.csv", "list.json", "nested.parquet", "pairs.csv"]


def test_all_layouts_and_formats_produce_same_tokens():
    write_tokenizer()
    pairs = [("sky?\n\nby day", "12:30"), ("[1, 2]", "550E8400-E29B-41D4-A716-446655440000"), ("None", 'a "b", é')]
    reference_path, *other_paths = write_all_layouts(pairs)
    expected = read_batch(reference_path)
    for path in other_paths:
        torch.testing.assert_close(read_batch(path), expected, msg=path)
    write_rows("custom.csv", [("q", "a"), *pairs])
    torch.testing.assert_close(read_batch("custom.csv", prompt="q", response="a"), expected)


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("hello", "list of messages"),
        (None, "list of messages"),
        ([{"role": "wizard", "content": "x"}], "'wizard' is unknown"),
        ([{"role": "user", "text": "x"}], "no `content`"),
        ([{"role": "user", "content": None}, {"role": "assistant", "content": "x"}], "no `content`"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "only text"),
        ([*build_messages("sky?"), {"role": "assistant", "tool_calls": 1}], "list of calls"),
        ([*build_messages("sky?"), {"role": "assistant", "tool_calls": [{"name": "look"}]}], "does not render"),
        ([*build_messages("sky?"), {"role": "assistant", "function_call": {"name": "look"}}], "does not render"),
        ([*build_messages("sky?"), {"role": "assistant", "content": "blue", "weight": "0"}], "0 or 1"),
        (build_messages("sky?", "blue", system="forbidden"), "no system here"),
    ],
)
def test_malformed_messages_are_reported_with_row_number(messages, cause):
    system_check = "{% if messages[0].role == 'system' %}{{ raise_exception('no system here') }}{% endif %}"
    write_tokenizer(system_check + CHATML_TEMPLATE)
    with pytest.raises(InputError, match=f"row 2: .*{cause}"):
        read_batch(write_jsonl([{"messages": build_messages("sky?", "blue")}, {"messages": messages, "id": 2}]))


@pytest.fixture
def overlong_chats():
    """Write conversations that are complete, truncated, too long and unanswered, and return the tokenizer."""
    tokenizer = write_model()
    texts = [("sky?", "blue"), ("sky?", "blue " * 50), ("sky " * 50, "blue"), ("sky?",), ("a", " ")]
    write_chat_config([build_messages(*turns) for turns in texts], max_length=30)
    return tokenizer


def test_skipped_and_truncated_conversations_are_reported(cli, overlong_chats):
    result = cli("inspect")
    assert "2 conversations with no response (rows 4, 5)" in result.err
    assert "1 conversation with no response in the first 30 tokens (row 3)" in result.err
    assert "truncating 1 conversation at 30 tokens" in result.err
    assert "  trained: blue<|im_end|>\n" in result.out


def test_truncated_response_gets_no_end_token(overlong_chats):
    assert overlong_chats.convert_tokens_to_ids("<|im_end|>") not in read_batch(max_length=30)["target"][1]


def test_max_length_that_leaves_no_response_is_an_error(cli, overlong_chats):
    assert "Increase `max_length`" in cli("train", "data.train.max_length=5", code=2).err


def test_conversations_with_same_prompt_stay_in_one_split():
    write_model(template="drops_previous_reasoning")
    write_chat_config([build_messages(f"n{row // 4}", f"<think></think>{row}", "more", "yes") for row in range(40)])
    loaders = build_test_runner("data.val=null", "data.val_fraction=0.3").loaders
    training_ids, validation_ids = (
        torch.cat([batch["id"] for batch in loader]).tolist() for loader in loaders.values()
    )
    assert sorted(training_ids + validation_ids) == sorted([*range(40)] * 2)
    assert {row // 4 for row in training_ids}.isdisjoint(row // 4 for row in validation_ids)


def test_template_renders_saved_date():
    tokenizer = write_tokenizer("{{ strftime_now('%Y') }}" + CHATML_TEMPLATE)
    encoder = ChatTokens.from_pretrained("tiny", None, None, 100).model_copy(update={"date": "1999-01-01"})
    prompt = build_chat_template(encoder).encode_prompt(Conversation(build_messages("sky?")))
    assert tokenizer.decode(prompt).startswith("1999")


def test_init_requires_one_named_column_of_two_column_table(cli):
    write_model()
    write_rows("two.csv", [("mr", "ref"), *((f"thing {row}", f"colour {row}") for row in range(20))])
    assert "prompt=COLUMN" in cli("init", "two.csv", "--model=tiny", code=2).err
    assert "'mr'" in cli("init", "two.csv", "--model=tiny", "--target=ref").out
    source_options = load_test_config().data.train.options
    assert source_options["prompt"] == "mr"
    assert source_options["response"] == "ref"


def test_init_requires_column_names_for_wider_table(cli):
    write_model()
    write_rows("three.csv", [("a", "b", "c"), *((f"thing {row}", f"colour {row}", "x") for row in range(20))])
    assert "prompt=COLUMN" in cli("init", "three.csv", "--model=tiny", code=2).err
    cli("init", "three.csv", "prompt=b", "--target=a", "--model=tiny")
    assert "trained: thing" in cli("inspect").out


def test_tool_call_gets_no_arguments_from_other_rows():
    tokenizer = write_tokenizer(build_tool_call_template("call.function.name ~ call.function.arguments | tojson"))
    argument_sets = [{"city": "Rome"}, {"a": 2}]
    expected = [f"get{json.dumps(values)}" for values in argument_sets]
    calls = [{"role": "assistant", "tool_calls": [{"name": "get", "arguments": values}]} for values in argument_sets]
    pandas.DataFrame({"messages": [[*build_messages("go"), call] for call in calls]}).to_parquet("calls.parquet")
    write_jsonl([{"prompt": "go", "completion": [call]} for call in calls], "calls.jsonl")
    for path in ("calls.parquet", "calls.jsonl"):
        assert decode_trained_responses(tokenizer, read_batch(path)) == expected


@pytest.mark.parametrize(
    ("row", "texts"),
    [
        ({"prompt": "say", "input": "a", "response": "b"}, ["say\n\na", "b"]),
        ({"prompt": "say " + "sky " * 5, "input": "sky " * 5, "response": "b"}, ["say " + "sky " * 5, "b"]),
        ({"instruction": "c", "output": "d", "history": [["a", "b"]]}, ["a", "b", "c", "d"]),
        ({"prompt": [{"from": "human", "value": "a"}], "completion": build_messages("a", "b")[1]}, ["a", "b"]),
        ({"prompt": "who", "completion": '[{"role": "cook"}]'}, ["who", '[{"role": "cook"}]']),
        *(
            ({"prompt": "a", "completion": text}, ["a", text])
            for text in ('{"from": "USD", "value": 5}', '[{"from": 1, "value": 5}]', '{"role": "cook", "content": "x"}')
        ),
        ({"messages": build_messages("a", "b<|im_end|>", "c", "d<|im_end|>")}, ["a", "b", "c", "d"]),
    ],
)
def test_row_fields_are_neither_dropped_nor_duplicated(row, texts):
    write_tokenizer()
    torch.testing.assert_close(read_batch(write_jsonl([row])), tokenize_conversation(build_messages(*texts)))


def test_responses_inside_prompt_are_not_trained():
    tokenizer = write_tokenizer()
    assert decode_trained_responses(tokenizer, read_batch(write_jsonl([FEW_SHOT_ROW]))) == ["black"]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": str(FEW_SHOT_ROW["prompt"]).replace("}", "}}", 1)}, "resembles a list of messages"),
        ({"completion": [{"role": "asistant", "content": "x"}]}, "'asistant' is unknown"),
        ({"tools": "weather"}, "`tools` must be a list"),
    ],
)
def test_malformed_list_value_is_rejected(fields, cause):
    write_tokenizer()
    with pytest.raises(InputError, match=f"row 1: .*{cause}"):
        read_batch(write_jsonl([FEW_SHOT_ROW | fields]))


def test_dropped_reasoning_does_not_count_towards_max_length():
    tokenizer = write_tokenizer("drops_previous_reasoning")
    messages = build_messages("sky?", f"<think>{'hm ' * 90}</think>blue", "coal?", "black")
    assert decode_trained_responses(tokenizer, tokenize_conversation(messages, max_length=60))[-1] == "black"
