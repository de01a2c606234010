"""The `prompts` source, and the recipe that `init` writes for it."""

from pathlib import Path

import pandas as pd
import pytest
import yaml
from helpers import get_validation_ids, load_test_config, predict_columns, run_training, write_rows
from reward_code import write_grpo_config
from tiny_language import build_messages, write_jsonl

from trainer_cli.builders.data.module import DataModule
from trainer_cli.distributed.rendezvous import join_process_group

SHORT_RUN = ["train.num_steps=2", "task={group_size: 2, max_new_tokens: 2}"]
TYPED_ROW = {"prompt": "sky?", "answer": 7, "code": "007", "tests": ["a", "b"], "is_hard": True, "hint": None}


@pytest.fixture(autouse=True)
def grpo_config(shared_directory):
    shared_directory("grpo_config", write_grpo_config)


def read_records(path, *overrides):
    data = DataModule(
        load_test_config(f"data.train.path={path}", "data.val=null", *overrides), join_process_group("cpu")
    )
    data.fit_preprocessing()
    return data.build_indexed_loader("train").get_first_batch(100)["record"]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_columns_keep_their_types(suffix):
    write_jsonl([TYPED_ROW], "rows.jsonl")
    pd.DataFrame([TYPED_ROW]).to_parquet("rows.parquet")
    (record,) = read_records(f"rows.{suffix}")
    assert repr(record.columns) == repr(TYPED_ROW)


@pytest.mark.parametrize(
    ("row", "prompt", "reference"),
    [
        ({"question": "sky?", "solution": "It scatters.", "answer": "blue"}, "sky?", "blue"),
        ({"prompt": build_messages("sky?", system="be brief")}, build_messages("sky?", system="be brief"), None),
        ({"messages": build_messages("sky?", "blue")}, build_messages("sky?"), "blue"),
        (
            {"prompt": build_messages("sky?"), "completion": build_messages("", "blue")[1:]},
            build_messages("sky?"),
            "blue",
        ),
        ({"instruction": "colour?", "input": "sky", "output": "blue"}, "colour?\n\nsky", "blue"),
        ({"topic": "sky?"}, "sky?", None),
    ],
)
def test_layout_is_parsed_into_prompt_and_reference(row, prompt, reference):
    (record,) = read_records(write_jsonl([row]))
    assert (record.prompt, record.reference) == (prompt, reference)
    assert record.conversation.messages[-1]["role"] == "user"


def test_text_file_has_one_prompt_for_each_line():
    Path("lines.txt").write_bytes(b'\xef\xbb\xbfsky, or "sea"?\r\n\r\nsnow?\r\n')
    assert [record.prompt for record in read_records("lines.txt")] == ['sky, or "sea"?', "snow?"]


def test_long_prompt_is_skipped_and_named(cli):
    write_jsonl([{"prompt": "sky?"}, {"prompt": "sky " * 50}], "prompts.jsonl")
    assert "skipping 1 prompt of 40 tokens or more (row 2)" in cli("check", "data.train.max_length=40").err


def test_unrecognized_columns_are_rejected(cli):
    write_rows("prompts.csv", [("a", "b"), ("sky?", "blue")])
    assert "Set the source's `prompt`" in cli("check", "data.train.path=prompts.csv", code=2).err


def test_validation_excludes_training_rows_of_the_initial_model():
    write_jsonl([{"prompt": f"sky {index}?", "completion": "blue"} for index in range(20)], "prompts.jsonl")
    split_override = "data={val: null, val_fraction: 0.25, batch_size: 20}"
    chat_overrides = ["task={type: language_model}", "data.train={type: chat, path: prompts.jsonl}"]
    held_out_ids = get_validation_ids(split_override, *chat_overrides, "train.save_dir=sft")
    run_training(split_override, *chat_overrides, save_dir="sft", num_passes=1)
    assert set(get_validation_ids(split_override, "train={init_model_path: sft, seed: 5}")) <= set(held_out_ids)


def test_inspect_shows_rendered_prompt_and_reference(cli):
    assert "<|im_start|>assistant\\n\n  reference: blue" in cli("inspect", "--samples=1").out


def initialize_config(cli, rows, *arguments):
    cli("init", write_jsonl(rows), "--model=tiny", "--output=new.yaml", *arguments)
    return yaml.safe_load(Path("new.yaml").read_text())


def test_recipe_for_numeric_solutions_trains_and_predicts(cli):
    rows = [{"question": f"{index} + 1?", "answer": f"Add 1.\n#### {index + 1}"} for index in range(12)]
    assert initialize_config(cli, rows, "--task=grpo")["task"]["rewards"] == ["final_number"]
    cli("train", "--config=new.yaml", *SHORT_RUN)
    columns = predict_columns(cli, "chats.jsonl", "--init-model-path=runs/new", "--max-new-tokens=1", "--keep=answer")
    assert columns["prompt"] == [row["question"] for row in rows]


@pytest.mark.parametrize(
    ("answer", "rewards"),
    [
        (3.5, ["final_number"]),
        ("blue", ["exact_match", "rouge_l"]),
        ("it is blue on 3 days of 4", ["rouge_l"]),
        ({"colour": "blue"}, ["valid_json", "rouge_l"]),
    ],
)
def test_recipe_selects_reward_from_answers(cli, answer, rewards):
    rows = [{"prompt": f"sky {index}?", "answer": answer} for index in range(12)]
    assert initialize_config(cli, rows)["task"]["rewards"] == rewards


def test_recipe_for_prompts_without_references_requires_a_reward(cli):
    assert initialize_config(cli, [{"prompt": f"sky {index}?"} for index in range(12)])["task"]["type"] == "grpo"
    assert "must list at least one" in cli("train", "--config=new.yaml", code=2).err


def test_recipe_imports_the_file_of_a_reward(cli):
    Path("mine.py").write_text("def score(completions, **kwargs):\n    return [len(text) for text in completions]\n")
    config = initialize_config(cli, [{"prompt": f"sky {index}?"} for index in range(12)], "--reward=mine.score")
    assert config["imports"] == ["mine.py"]
    cli("train", "--config=new.yaml", *SHORT_RUN)


def test_ground_truth_of_reward_settings_is_the_reference():
    row = {"prompt": build_messages("sky?"), "reward_model": {"style": "rule", "ground_truth": "7"}}
    assert read_records(write_jsonl([row], "verl.jsonl"))[0].reference == "7"
