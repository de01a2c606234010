"""LoRA on a small language model, compared with TRL, and generation, compared with transformers.

The data is E2E (Novikova, Dušek and Rieser, 2017; CC BY-SA 4.0) and GSM8K (Cobbe et al., 2021; MIT).
"""

import csv
import json
import random
import sys
import tempfile
import time
import urllib.request
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from scripts.bench.running import (
    TRAINER,
    Result,
    build_measurement,
    exclude_slow_peers,
    measure_interleaved,
    print_results,
    print_speedup,
    run_command,
    write_elapsed_seconds,
    write_result,
)
from trainer_cli import Hook, Model, Runner
from trainer_cli.config import yaml_io

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 8
STEP_COUNT = 6
LEARNING_RATE = 5e-4
PROMPT_COUNT = 32
MAX_NEW_TOKENS = 48
_GITHUB = "https://raw.githubusercontent.com"
DATA_FILES = {
    "e2e": ("e2e_dev.csv", f"{_GITHUB}/tuetschek/e2e-dataset/master/devset.csv"),
    "gsm8k": ("gsm8k_test.jsonl", f"{_GITHUB}/openai/grade-school-math/master/grade_school_math/data/test.jsonl"),
}
LORA_GOALS = {"e2e": 3, "gsm8k": 2}
GENERATION_GOAL = 5
TRL_VARIANTS: dict[str, dict[str, Any]] = {
    "TRL": {},
    "TRL, no gradient checkpointing": {"gradient_checkpointing": False},
    "TRL, that and padding_free": {"gradient_checkpointing": False, "padding_free": True, "max_length": None},
}


def sample_pairs(dataset_name: str, row_count: int = STEP_COUNT * BATCH_SIZE) -> list[tuple[str, str]]:
    """Return `row_count` prompts with their completions. The dataset is downloaded on first use."""
    filename, url = DATA_FILES[dataset_name]
    path = Path("data/bench", filename)
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        urllib.request.urlretrieve(url, path)
    with path.open(encoding="utf-8") as file:
        rows = csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file)
        return random.Random(0).sample([tuple(row.values()) for row in rows], row_count)


def _write_step_time(start_time: float, loss: float) -> None:
    write_result(seconds=(time.perf_counter() - start_time) / (STEP_COUNT - 1), loss=loss)


class TimerHook(Hook):
    """Times every step but the first, and the checkpoint."""

    observes_only = True

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        if batch_idx == 1:
            self.start_time = time.perf_counter()

    def after_train(self, runner: Runner) -> None:
        _write_step_time(self.start_time, runner.metrics["train/loss"])


def prepare_lora_run(dataset_name: str, directory: str) -> list[str]:
    """Write the data and the config, and return the command that trains on them."""
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in sample_pairs(dataset_name)]
    Path(directory, "t.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = {
        "train": {"num_passes": 1, "lora": {"rank": 8, "alpha": 16}, "device": "cpu"},
        "model": {"type": "huggingface", "name": MODEL_NAME},
        "task": "language_model",
        "data": {"train": {"type": "chat", "path": f"{directory}/t.jsonl"}, "batch_size": BATCH_SIZE, "shuffle": False},
        "optimizer": {"lr": LEARNING_RATE, "weight_decay": 0, "clip_norm": 1.0, "schedule": "linear"},
    }
    Path(directory, "t.yaml").write_text(yaml_io.dump_yaml(config))
    return [*TRAINER, "train", f"--config={directory}/t.yaml"]


def create_timer_callback() -> Any:
    """Return a transformers callback whose `start_time` is the start of the second step."""
    import transformers

    class TimerCallback(transformers.TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            if state.global_step == 1:
                self.start_time = time.perf_counter()

    return TimerCallback()


def time_trl_trainer(name: str, texts: list[dict[str, str]], learning_rate: float, **options: Any) -> None:
    """Train TRL's `name`, such as SFT, for one epoch. `texts` has each row's prompt and responses."""
    import datasets
    import peft
    import torch
    import transformers
    import trl

    rows = [
        {key: [{"role": "user" if key == "prompt" else "assistant", "content": text}] for key, text in row.items()}
        for row in texts
    ]
    timer = create_timer_callback()
    with tempfile.TemporaryDirectory() as directory:
        arguments = getattr(trl, f"{name}Config")(
            directory,
            num_train_epochs=1,
            use_cpu=True,
            bf16=False,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=learning_rate,
            train_sampling_strategy="sequential",
            **options,
        )
        trainer = getattr(trl, f"{name}Trainer")(
            transformers.AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32),
            args=arguments,
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[timer],
        )
        loss = trainer.train().training_loss
        _write_step_time(timer.start_time, loss)


def _time_trl(dataset_name: str, variant: str) -> None:
    rows = [{"prompt": prompt, "completion": completion} for prompt, completion in sample_pairs(dataset_name)]
    time_trl_trainer("SFT", rows, LEARNING_RATE, **TRL_VARIANTS[variant])


def print_step_times(title: str, results: Mapping[str, Result], goal: float, peer_name: str = "TRL") -> None:
    print(f"\n{title:38}  s/step  wall s  peak MB    loss")
    for contender, result in results.items():
        print(f"  {contender:36}{result['seconds']:8.2f}{result['wall']:8.1f}{result['mb']:9.0f}{result['loss']:8.3f}")
    print_speedup(results[peer_name]["seconds"] / results["trainer"]["seconds"], goal)


def measure_lora(dataset_name: str, repeat_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:
        train_command = prepare_lora_run(dataset_name, directory)
        train_command += ["--save-dir={temporary}/run", f"hooks.timer={__name__}.TimerHook"]
        measurements = {
            "trainer": build_measurement(*train_command),
            "trainer, activation_checkpointing": build_measurement(
                *train_command, "train.activation_checkpointing=true"
            ),
            **{variant: build_measurement("-m", __name__, "trl", dataset_name, variant) for variant in TRL_VARIANTS},
        }
        results = measure_interleaved(measurements, repeat_count)
    print_step_times(f"LoRA on {dataset_name}", results, LORA_GOALS[dataset_name])


def _time_generation(contender: str, model_path: str) -> None:
    """`contender` is "trainer", or "batched" or "sequential" for transformers."""
    prompts = [prompt for prompt, _ in sample_pairs("e2e", PROMPT_COUNT)]
    if contender == "trainer":
        model = Model.load(model_path)
        start_time = time.perf_counter()
        model.predict_raw(prompts, max_new_tokens=MAX_NEW_TOKENS)
    else:
        import transformers

        tokenizer = transformers.AutoTokenizer.from_pretrained(model_path, padding_side="left")
        peer_model = transformers.AutoModelForCausalLM.from_pretrained(model_path)
        start_time = time.perf_counter()
        chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
        batches = [chats] if contender == "batched" else [[chat] for chat in chats]
        for batch in batches:
            inputs = tokenizer.apply_chat_template(batch, add_generation_prompt=True, padding=True, return_tensors="pt")
            peer_model.generate(**inputs, max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
    write_elapsed_seconds(start_time)


def measure_generation(repeat_count: int) -> None:
    """The peer has the same model, with the adapters merged in."""
    with tempfile.TemporaryDirectory() as directory:
        run_directory = f"{directory}/run"
        merged_directory = f"{directory}/merged"
        run_command(*prepare_lora_run("e2e", directory), f"--save-dir={run_directory}")
        run_command(*TRAINER, "export", f"--save-dir={run_directory}", "--format=huggingface", f"-o{merged_directory}")
        generate_command = ["-m", __name__, "generate"]
        measurements = {
            "trainer": build_measurement(*generate_command, "trainer", run_directory),
            "generate, one at a time": build_measurement(*generate_command, "sequential", merged_directory),
            "generate, as one batch": build_measurement(*generate_command, "batched", merged_directory),
        }
        peers = measurements.keys() - {"trainer"}
        results = measure_interleaved(measurements, repeat_count, partial(exclude_slow_peers, peers, "seconds"))
    print_results(f"completions of {PROMPT_COUNT} prompts, of up to {MAX_NEW_TOKENS} tokens", results, "seconds")
    print_speedup(results["generate, one at a time"]["seconds"] / results["trainer"]["seconds"], GENERATION_GOAL)


ROWS = {
    "lora-e2e": partial(measure_lora, "e2e"),
    "lora-gsm8k": partial(measure_lora, "gsm8k"),
    "generation": measure_generation,
}

if __name__ == "__main__":
    {"trl": _time_trl, "generate": _time_generation}[sys.argv[1]](*sys.argv[2:])
