"""The `preference` source reads the layouts of published data sets, and accounts for every row and column."""

import json
from pathlib import Path

import pytest
import torch
from helpers import load_test_config, write_rows
from preference_data import build_labelled_rows, build_pairs, write_preference_config
from tiny_language import build_messages, write_jsonl, write_model

from trainer_cli.data.encoders.targets import IGNORED_TARGET
from trainer_cli.domains.language.chat.source import ChatSource
from trainer_cli.domains.language.preferences.source import PreferenceSource
from trainer_cli.errors import InputError

PAIR = {"chosen": "blue", "rejected": "red"}
CONVERSATION_PAIR = {name: build_messages("sky?", text) for name, text in PAIR.items()}
RESPONSE_PAIR = {name: messages[1:] for name, messages in CONVERSATION_PAIR.items()}
PROMPT_TEXT = "<|im_start|>user\nsky?<|im_end|>\n<|im_start|>assistant\n"
SYSTEM_TEXT = "<|im_start|>system\nbe brief<|im_end|>\n"
HISTORY_TEXT = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\nhello<|im_end|>\n"
TRANSCRIPT = "\n\nHuman: hi\n\nAssistant: hello\n\nHuman: sky?\n\nAssistant:"
# For each layout, a row and the text that precedes `PROMPT_TEXT`.
PAIR_LAYOUTS = {
    "strings": ({"prompt": "sky?", **PAIR}, ""),
    "messages": ({"prompt": build_messages("hi", "hello", "sky?"), **RESPONSE_PAIR}, HISTORY_TEXT),
    "implicit_prompt": (CONVERSATION_PAIR, ""),
    "ultrafeedback": (
        {"prompt": "sky?", **CONVERSATION_PAIR, "messages": CONVERSATION_PAIR["chosen"], "score_chosen": 8.5},
        "",
    ),
    "anthropic": ({name: f"{TRANSCRIPT} {text}" for name, text in PAIR.items()}, HISTORY_TEXT),
    "transcript_prompt": ({"prompt": TRANSCRIPT, "chosen": " blue", "rejected": " red"}, HISTORY_TEXT),
    "orca": ({"system": "be brief", "question": "sky?", **PAIR}, SYSTEM_TEXT),
    "system_prompt": ({"prompt": [{"role": "system", "content": "be brief"}], **CONVERSATION_PAIR}, SYSTEM_TEXT),
    "alpaca": ({"instruction": "sky?", "input": "", "history": [["hi", "hello"]], **PAIR}, HISTORY_TEXT),
    "sharegpt": (
        {"conversations": [{"from": "human", "value": "sky?"}]}
        | {name: {"from": "gpt", "value": text} for name, text in PAIR.items()},
        "",
    ),
    "openai": (
        {
            "input": {"messages": build_messages("sky?"), "tools": [], "parallel_tool_calls": True},
            "preferred_output": RESPONSE_PAIR["chosen"],
            "non_preferred_output": RESPONSE_PAIR["rejected"],
        },
        "",
    ),
}


@pytest.fixture(autouse=True)
def tokenizer():
    return write_model()


def load_batch(path, source_class=PreferenceSource, **options):
    source = source_class(Path(path), tokenizer="tiny", **options)
    rows = source.load(source.fit(None, "tokens"))
    return rows.read_batch(torch.arange(len(rows)))


def decode_candidates(tokenizer, batch):
    """Return the prompt and the trained text of each candidate in the first row."""
    texts = []
    for inputs, targets in zip(batch["input"][0], batch["target"][0], strict=True):
        is_trained = targets != IGNORED_TARGET
        texts.append((tokenizer.decode(inputs[: is_trained.int().argmax() + 1]), tokenizer.decode(targets[is_trained])))
    return texts


@pytest.mark.parametrize("layout", PAIR_LAYOUTS)
def test_pair_layout_trains_on_last_responses_only(tokenizer, layout):
    row, prefix = PAIR_LAYOUTS[layout]
    expected = [(prefix + PROMPT_TEXT, f"{text}<|im_end|>") for text in PAIR.values()]
    assert decode_candidates(tokenizer, load_batch(write_jsonl([row]))) == expected


@pytest.mark.parametrize(
    ("row", "prefix", "expected_label"),
    [
        ({"prompt": "sky?", "completion": "blue", "label": False}, "", False),
        ({"prompt": build_messages("sky?"), "completion": RESPONSE_PAIR["chosen"], "label": 1}, "", True),
        ({"instruction": "sky?", "input": "", "output": "blue", "kto_tag": "False"}, "", False),
        ({"messages": build_messages("hi", "hello", "sky?", "blue"), "label": True}, HISTORY_TEXT, True),
    ],
)
def test_labelled_layout_trains_on_last_response_only(tokenizer, row, prefix, expected_label):
    batch = load_batch(write_jsonl([row]))
    assert decode_candidates(tokenizer, batch) == [(prefix + PROMPT_TEXT, "blue<|im_end|>")]
    assert batch["is_desirable"].tolist() == [[expected_label]]


def test_chosen_tokens_equal_those_of_chat_source():
    path = write_jsonl(build_pairs())
    batch = load_batch(path)
    expected = load_batch(path, ChatSource, prompt="prompt", response="chosen")
    for name in ("input", "target"):
        assert batch[name][:, 0, : expected[name].shape[1]].equal(expected[name])


def test_texts_without_prompt_use_common_prefix_and_no_template(tokenizer):
    batch = load_batch(write_jsonl([{"chosen": "it is blue", "rejected": "it is red"}]))
    assert decode_candidates(tokenizer, batch) == [("<s>it is", " blue</s>"), ("<s>it is", " red</s>")]


def test_options_select_custom_columns(tokenizer):
    path = write_rows("pairs.csv", [("q", "good", "bad"), ("sky?", "blue", "red")])
    batch = load_batch(path, prompt="q", chosen="good", rejected="bad")
    assert decode_candidates(tokenizer, batch)[1] == (PROMPT_TEXT, "red<|im_end|>")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (
            {**CONVERSATION_PAIR, "rejected": build_messages("grass?", "red")},
            "must have the same prompt, but message 1",
        ),
        ({"prompt": "grass?", **CONVERSATION_PAIR}, r"does not contain the text of `prompt`.*ignore: \[prompt\]"),
        ({"topic": "sky?", **PAIR}, r"prompt=COLUMN.*ignore: \[topic\]"),
        ({"system": "be brief", "chosen": "it is blue", "rejected": "it is red"}, "`system` requires a prompt"),
        (RESPONSE_PAIR, "are responses, but there is no prompt"),
        ({"prompt": CONVERSATION_PAIR["chosen"], **PAIR}, "ends with an assistant message"),
        ({"prompt": CONVERSATION_PAIR["chosen"], "completion": "red", "label": True}, "ends with an assistant message"),
        ({"prompt": PROMPT_TEXT, **PAIR}, "template has already been applied"),
        ({"prompt": "", **PAIR}, "`prompt` is empty"),
        ({"prompt": "sky?", "completion": "blue", "label": 2}, "row 1: `label` is '2'"),
        ({"prompt": "sky?", "completion": "blue", "label": None}, "row 1: `label` is ''"),
        ({"prompt": "sky?", "completion": "blue"}, "Preferences need `chosen` and `rejected`"),
        ({"input": "sky?", "output_1": "blue", "output_2": "red", "label": 1}, "do not state which one is preferred"),
    ],
)
def test_ambiguous_row_is_rejected(row, message):
    with pytest.raises(InputError, match=message):
        load_batch(write_jsonl([row]))


def test_completion_that_template_rewrites_is_skipped(caplog):
    write_model(template="drops_previous_reasoning")
    long_pair = CONVERSATION_PAIR | {"chosen": build_messages("sky?", "<think>so</think>blue", "sure?", "yes")}
    assert load_batch(write_jsonl([long_pair, CONVERSATION_PAIR]))["id"].tolist() == [1]
    assert "cannot render as one sequence (row 1)" in caplog.text


def test_skipped_rows_and_unused_columns_are_logged(caplog):
    long_text = "what " * 60
    rows = [
        {"prompt": "sky?", **PAIR},
        {"prompt": "sky?", "chosen": "blue", "rejected": "blue"},
        {"prompt": "sky?", "chosen": "blue", "rejected": None},
        {"prompt": long_text, **PAIR},
        {"prompt": "sky?", "chosen": f"{long_text}blue", "rejected": f"{long_text}red"},
        {"prompt": "sky?", "chosen": "blue", "rejected": long_text},
    ]
    batch = load_batch(write_jsonl(row | {"score": 1} for row in rows), max_length=40)
    assert batch["id"].tolist() == [0, 5]
    assert batch["input"].shape[2] == 39
    for text in (
        "columns: score",
        "identical (row 2)",
        "response (row 3)",
        "tokens (rows 4, 5)",
        "truncating 1 sample",
    ):
        assert text in caplog.text


@pytest.mark.parametrize(
    ("rows", "arguments", "expected_task"),
    [
        (build_pairs(), [], {"type": "dpo", "loss": "sigmoid"}),
        ([PAIR_LAYOUTS["ultrafeedback"][0]], [], {"type": "dpo", "loss": "sigmoid"}),
        (build_pairs(), ["--task=reward_model"], {"type": "reward_model"}),
        (build_pairs(), ["--task=kto"], {"type": "kto"}),
        (build_labelled_rows(), [], {"type": "kto", "undesirable_weight": 2.0}),
        (build_labelled_rows(), ["--task=language_model"], {"type": "language_model"}),
        (build_pairs(), ["prompt=prompt", "response=chosen"], {"type": "language_model"}),
    ],
)
def test_init_selects_task(cli, rows, arguments, expected_task):
    cli("init", write_jsonl(rows), "--model=tiny", *arguments)
    assert load_test_config().task.model_dump(exclude_none=True, exclude_unset=True).items() >= expected_task.items()


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        ([{"input": "sky?", "output_1": "blue", "output_2": "red", "label": 1}], [], "chosen=output_1"),
        ([row | {"label": int(row["label"])} for row in build_labelled_rows()], [], "add --task kto"),
        (build_labelled_rows(), ["--task=dpo"], "Use --task kto"),
    ],
)
def test_init_rejects_ambiguous_preferences(cli, rows, arguments, message):
    Path("rows.json").write_text(json.dumps(rows))
    assert message in cli("init", "rows.json", "--model=tiny", *arguments, code=2).err


@pytest.mark.parametrize(
    ("task", "expected_lines"),
    [
        ("dpo", [f"context: {PROMPT_TEXT}", "chosen: blue<|im_end|>", "rejected: red<|im_end|>"]),
        ("reward_model", [f"{name}: {PROMPT_TEXT}{text}<|im_end|>\n" for name, text in PAIR.items()]),
    ],
)
def test_inspect_shows_both_candidates(cli, task, expected_lines):
    write_preference_config(task, [{"prompt": "sky?", **PAIR}])
    lines = cli("inspect").out.splitlines()[1:]
    assert [line.strip().replace("\\n", "\n") for line in lines] == expected_lines
