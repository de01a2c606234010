"""The built-in rewards, users' reward functions, and `task.generation_metrics`."""

import statistics
from fractions import Fraction
from pathlib import Path

import pytest
import reward_code
import sacrebleu
from helpers import predict_columns, read_metrics, run_training, write_rows
from hypothesis import given, settings
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from tiny_language import COLOURS, build_messages, write_chat_config, write_jsonl, write_model

from trainer_cli.config.schema import Component
from trainer_cli.domains.language.chat.conversations import parse_prompt
from trainer_cli.domains.language.rewards.base import FunctionReward, build_rewards
from trainer_cli.domains.language.rewards.records import PromptRecord
from trainer_cli.domains.language.rewards.text_rewards import find_final_number
from trainer_cli.errors import InputError, RunError

METRICS = "task.generation_metrics=[exact_match, rouge_l, bleu, reward_code.count_vowels]"
RESPONSES = [f"it is {colour}." for colour in COLOURS.values()]


def score_completion(name, completion, reference=None, **columns):
    (reward,) = build_rewards([Component(type=name)], "task.rewards").values()
    records = [PromptRecord("row 1", [1], parse_prompt("sky?"), "sky?", columns, reference)]
    reward.check_records(records)
    return reward.score_completions(records, [completion])[0]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("9 * 2 = $<<9*2=18>>18 every day.\n#### 18", 18),
        ("It costs $1,200.50.", Fraction("1200.5")),
        ("He lost -$5", -5),
        ("pages 3-5", 5),
        ("x = \u22127", -7),
        ("1, 2,3", 3),
        ("so.5", 5),
        ("about .5 of it", Fraction(1, 2)),
        ("3/4 of it", Fraction(3, 4)),
        (r"\boxed{-\frac{1}{2}}", Fraction(-1, 2)),
        ("1e-05", Fraction(1, 100_000)),
        ("1/0", None),
        ("9" * 5000, None),
        ("none", None),
    ],
    ids=lambda value: str(value)[:20],
)
def test_final_number_is_parsed(text, expected):
    assert find_final_number(text) == expected


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.decimals(-(10**9), 10**9, places=2), st.sampled_from(["{:f}", "{:,f}"]))
def test_formatted_number_round_trips(number, template):
    assert find_final_number(f"With 3 apples, the answer is {template.format(number)}.") == Fraction(number)


@pytest.mark.parametrize(
    ("name", "completion", "reference", "expected"),
    [
        ("exact_match", " blue\n", "blue", 1),
        ("exact_match", "Blue", "blue", 0),
        ("exact_match", "navy", ["blue", "navy"], 1),
        ("exact_match", "42", 42, 1),
        ("final_number", "2 and 2 make 4.0", "#### 4", 1),
        ("final_number", "4, or maybe 5", 4, 0),
        ("final_number", "no idea", 0, 0),
        ("valid_json", ' {"a": [1]}\n', None, 1),
        ("valid_json", '{"a": NaN}', None, 0),
        ("valid_json", "[" * 100_000, None, 0),
        ("rouge_l", "Жизнь идёт", "жизнь идёт!", 1),
        ("rouge_l", "天空", "天气", 0.5),
        ("bleu", "it is blue.", "it is blue.", 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_built_in_reward_has_expected_value(name, completion, reference, expected):
    assert score_completion(name, completion, reference) == pytest.approx(expected)


@pytest.mark.parametrize("reference", [None, " ", []])
def test_missing_reference_is_rejected(reference):
    with pytest.raises(InputError, match="row 1: the reference is missing or empty"):
        score_completion("exact_match", "", reference)


@pytest.mark.parametrize("reference", ["4,5", "1 200", "1.200,5", "#DIV/0!", "x^2", r"\sqrt{2}", r"2\pi", "10:30"])
def test_reference_that_would_be_misread_as_a_number_is_rejected(reference):
    with pytest.raises(InputError, match="has no final number"):
        score_completion("final_number", "", reference)


def test_asynchronous_function_is_awaited():
    assert score_completion("reward_code.count_vowels_asynchronously", "aaaa") == 1


def test_function_that_needs_token_ids_is_rejected():
    reward = FunctionReward("length", lambda completion_ids, **columns: list(map(len, completion_ids)), ())
    with pytest.raises(InputError, match="has the parameter `completion_ids`"):
        reward.check_records([PromptRecord("row 1", [1], parse_prompt("sky?"), "sky?", {}, None)])


def test_function_that_needs_a_missing_column_is_rejected():
    with pytest.raises(InputError, match="has the parameter `number`, but row 1 has only the columns numbr"):
        score_completion("reward_code.score_even_rows", "", numbr=1)


def test_function_that_returns_too_few_scores_is_rejected():
    (reward,) = build_rewards([Component(type="reward_code.return_one_score")], "task.rewards").values()
    record = PromptRecord("row 1", [1], parse_prompt("sky?"), "sky?", {}, None)
    with pytest.raises(RunError, match=r"must return a list of 2 numbers.*returned 1 values"):
        reward.score_completions([record] * 2, ["a", "b"])


@pytest.fixture
def monitored_run(shared_directory):
    """A run that partly memorizes the colours, and selects `best` by val/bleu."""

    def train_chat_model():
        write_model()
        write_chat_config(
            [build_messages(f"what colour is {noun}?", f"it is {colour}.") for noun, colour in COLOURS.items()]
        )
        run_training(METRICS, "task.max_new_tokens=8", "hooks.checkpoint.monitor=val/bleu", num_passes=6)

    shared_directory("generation_metrics_run", train_chat_model)


def compute_expected_metrics(completions):
    rouge = RougeScorer(["rougeL"])
    pairs = list(zip(RESPONSES, completions, strict=True))
    return {
        "exact_match": statistics.fmean(response == completion.strip() for response, completion in pairs),
        "rouge_l": statistics.fmean(rouge.score(*pair)["rougeL"].fmeasure for pair in pairs),
        "bleu": sacrebleu.corpus_bleu(completions, [RESPONSES]).score / 100,
        "count_vowels": statistics.fmean(reward_code.count_vowels(None, completions)),
    }


def test_best_checkpoint_has_the_highest_generation_metric(cli, monitored_run):
    values = [row["bleu"] for row in read_metrics(split="val")]
    assert len(set(values)) > 2
    assert cli("eval", "--json").json["bleu"] == max(values)


@pytest.mark.parametrize(
    "model_flags", [[], ["--config=trainer.yaml", "--init-model-path=tiny"]], ids=["tuned", "base"]
)
def test_eval_metrics_match_the_completions_of_predict(cli, monitored_run, model_flags):
    completions = predict_columns(cli, "chats.jsonl", "--max-new-tokens=8", *model_flags)["prediction"]
    metrics = cli("eval", "--json", METRICS, "task.max_new_tokens=8", *model_flags).json
    expected = compute_expected_metrics(completions)
    assert {name: metrics[name] for name in expected} == pytest.approx(expected)


def test_generation_metrics_do_not_change_training(monitored_run):
    runner = run_training("task.max_new_tokens=8", num_passes=6, save_dir="plain")
    assert read_metrics("plain", "train") == read_metrics("run", "train")
    assert "val/bleu" not in runner.metrics


def test_function_receives_last_prompt_with_its_row(cli, monitored_run):
    messages = build_messages("sky?", "blue", "snow?", "white")
    write_jsonl([{"messages": messages, "level": 3}], "new.jsonl")
    cli("eval", "--input=new.jsonl", "task.generation_metrics=[reward_code.record_arguments]")
    arguments = reward_code.calls[-1]
    assert (arguments["prompts"], arguments["reference"], arguments["level"]) == ([messages[:3]], ["white"], [3])


def test_reference_is_not_truncated_at_max_length(cli, monitored_run):
    write_rows("new.csv", [("prompt", "completion"), ("sky?", "blue " * 40)])
    cli("eval", "--input=new.csv", "data.train.max_length=30", "task.generation_metrics=[reward_code.record_arguments]")
    assert reward_code.calls[-1]["reference"] == ["blue " * 40]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.generation_metrics=[final_number]"], "row 1: the reference 'it is blue.' has no final number"),
        (["task={metrics: [exact_match], generation_metrics: [exact_match]}"], "already logged as `exact_match`"),
    ],
)
def test_unusable_metric_is_rejected_before_training(cli, monitored_run, overrides, message):
    assert message in cli("train", "--save-dir=new", *overrides, code=2).err


def test_text_source_is_rejected(cli, gpt_config):
    assert "needs prompts" in cli("train", "task.generation_metrics=[valid_json]", code=2).err


def test_stored_reward_function_needs_trust(cli, monitored_run):
    Path("trainer.yaml").unlink()
    assert "reward_code.count_vowels" in cli("eval", "--init-model-path=run", code=2).err
