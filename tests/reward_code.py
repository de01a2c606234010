"""Users' reward functions, and the configs that use them."""

import random

from helpers import write_config
from tiny_language import COLOURS, write_jsonl, write_model

calls = []  # The arguments of each call of `record_arguments`.


def count_vowels(prompts, completions, **columns):
    return [sum(character in "aeiou" for character in completion) / 4 for completion in completions]


def measure_length(completions, scale=0.1, **kwargs):
    """Return `scale` times each completion's length. As in TRL, the signature omits `prompts`."""
    return [scale * len(completion) for completion in completions]


def score_even_rows(prompts, completions, number):
    """Return the completion's length if `number` is even, else 0, so that odd rows have equal rewards."""
    return [len(completion) * (1 - value % 2) for completion, value in zip(completions, number, strict=True)]


def record_arguments(prompts, completions, **columns):
    calls.append({"prompts": prompts, "completions": completions, **columns})
    return count_vowels(prompts, completions)


def raise_on_row_three(prompts, completions, number):
    return [1 / (value - 3) for value in number]


def return_nan_on_row_three(prompts, completions, number):
    return [float("nan") if value == 3 else 0.0 for value in number]


def return_one_score(prompts, completions):
    return [1.0]


async def count_vowels_asynchronously(prompts, completions):
    return count_vowels(prompts, completions)


class NoisyCounter:
    """Its scores depend on its own state and on the global generator."""

    def __init__(self):
        self.call_count = 0

    def __call__(self, prompts, completions):
        self.call_count += 1
        return [random.random() + len(completion) % self.call_count for completion in completions]


def write_prompts(path="prompts.jsonl", prompt_count=7):
    """Write prompts of different lengths. `number` is the 1-based row number."""
    nouns = list(COLOURS) * prompt_count
    rows = [
        {"prompt": " ".join(nouns[index : index + 1 + index % 4]) + f" {index}?", "answer": "blue", "number": index + 1}
        for index in range(prompt_count)
    ]
    return write_jsonl(rows, path)


def write_grpo_model(family="llama"):
    """Write a tiny model with many end tokens, so that its completions differ in length."""
    write_model(family)
    import transformers

    transformers.GenerationConfig(eos_token_id=[1, 4, *range(40, 330, 8)]).save_pretrained("tiny")


def write_grpo_config(family="llama", **task_options):
    write_grpo_model(family)
    source = {"type": "prompts", "path": write_prompts()}
    task = {"type": "grpo", "rewards": ["reward_code.count_vowels"], "group_size": 4, "max_new_tokens": 6}
    return write_config(
        train={"save_dir": "run", "num_passes": 2, "device": "cpu"},
        model={"type": "huggingface", "name": "tiny"},
        task=task | task_options,
        optimizer={"lr": 0.01},
        data={"train": source, "val": dict(source), "batch_size": 3},
    )
