"""Preference data and configs for a tiny language model."""

from helpers import write_config
from tiny_language import COLOURS, write_jsonl


def build_pairs():
    """Return 12 rows with `prompt`, `chosen` and `rejected`, of different lengths."""
    colours = list(COLOURS.values())
    return [
        {
            "prompt": f"{prefix}what colour is {noun}?",
            "chosen": f"it is {colour}.",
            "rejected": f"it is {colours[index - 1]}{' or what' * (index % 3)}",
        }
        for prefix in ("", "user: so, ")
        for index, (noun, colour) in enumerate(COLOURS.items())
    ]


def build_labelled_rows():
    """Return 12 rows with `prompt`, `completion` and `label`, of which 8 are desirable."""
    return [
        {"prompt": pair["prompt"], "completion": pair["chosen" if index % 3 else "rejected"], "label": bool(index % 3)}
        for index, pair in enumerate(build_pairs())
    ]


def write_preference_config(task="dpo", rows=None, lora=None, **source_options):
    """Write trainer.yaml for the model in `tiny`, with three steps per epoch on the default rows."""
    default_rows = build_labelled_rows() if "kto" in str(task) else build_pairs()
    source = {"type": "preference", "path": write_jsonl(rows or default_rows, "preferences.jsonl"), **source_options}
    return write_config(
        train={"save_dir": "run", "num_passes": 2, "device": "cpu", "lora": lora},
        model={"type": "huggingface", "name": "tiny"},
        task=task,
        optimizer={"lr": 0.003},
        data={"train": source, "val": dict(source), "batch_size": 4},
        hooks={"sample_answers": None},
    )
