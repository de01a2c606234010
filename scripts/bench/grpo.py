"""GRPO with LoRA on a small language model, compared with TRL without vLLM.

The prompts are GSM8K's (Cobbe et al., 2021; MIT). The reward varies within each group, so none is skipped as tied.
"""

import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from scripts.bench import language
from scripts.bench.language import MODEL_NAME, create_timer_callback, sample_pairs
from scripts.bench.running import (
    TRAINER,
    build_measurement,
    measure_interleaved,
    print_speedup,
    run_command,
    write_result,
)
from trainer_cli import Runner

PROMPTS_PER_STEP = 2
GROUP_SIZE = 8
MAX_NEW_TOKENS = 48
STEP_COUNT = 3
LEARNING_RATE = 1e-4
GOAL = 3
TRL_VARIANTS: dict[str, dict[str, Any]] = {
    "TRL": {},
    "TRL, no gradient checkpointing": {"gradient_checkpointing": False},
}


def compute_word_overlap(completions: list[Any], answer: list[str], **columns: Any) -> list[float]:
    """Return the Jaccard similarity of each completion's words with its answer's. TRL passes messages."""
    texts = [completion if isinstance(completion, str) else completion[0]["content"] for completion in completions]
    word_sets = [(set(text.split()), set(expected.split())) for text, expected in zip(texts, answer, strict=True)]
    return [len(words & expected_words) / len(words | expected_words) for words, expected_words in word_sets]


def _write_step_time(start_time: float, loss: float, reward: float, length: float) -> None:
    write_result(seconds=(time.perf_counter() - start_time) / (STEP_COUNT - 1), loss=loss, reward=reward, length=length)


class TimerHook(language.TimerHook):
    """Also reports the reward and the completion length."""

    def after_train(self, runner: Runner) -> None:
        values = (runner.metrics[f"train/{name}"] for name in ("loss", "reward", "completion_length"))
        _write_step_time(self.start_time, *values)


def _sample_rows() -> list[dict[str, str]]:
    pairs = sample_pairs("gsm8k", STEP_COUNT * PROMPTS_PER_STEP)
    return [{"question": question, "answer": answer} for question, answer in pairs]


def _time_trl(variant: str) -> None:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    rows = [
        {"prompt": [{"role": "user", "content": row["question"]}], "answer": row["answer"]} for row in _sample_rows()
    ]
    timer = create_timer_callback()
    with tempfile.TemporaryDirectory() as directory:
        options = trl.GRPOConfig(
            directory,
            num_train_epochs=1,
            use_cpu=True,
            bf16=False,
            per_device_train_batch_size=PROMPTS_PER_STEP * GROUP_SIZE,
            num_generations=GROUP_SIZE,
            max_completion_length=MAX_NEW_TOKENS,
            learning_rate=LEARNING_RATE,
            shuffle_dataset=False,
            logging_steps=1,
            **TRL_VARIANTS[variant],
        )
        trainer = trl.GRPOTrainer(
            transformers.AutoModelForCausalLM.from_pretrained(MODEL_NAME, dtype=torch.float32),
            compute_word_overlap,
            options,
            train_dataset=datasets.Dataset.from_list(rows),
            peft_config=peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[timer],
        )
        loss = trainer.train().training_loss
        logs = [row for row in trainer.state.log_history if "reward" in row]
        means = (statistics.fmean(row[name] for row in logs) for name in ("reward", "completions/mean_length"))
        _write_step_time(timer.start_time, loss, *means)


def measure_grpo(repeat_count: int) -> None:
    """trainer uses the config that `init` writes, with the peer's batches, reward, precision and learning rate."""
    with tempfile.TemporaryDirectory() as directory:
        data_path = Path(directory, "prompts.jsonl")
        data_path.write_text("\n".join(map(json.dumps, _sample_rows())))
        config_path = f"{directory}/grpo.yaml"
        reward_flag = f"--reward={__name__}.compute_word_overlap"
        run_command(*TRAINER, "init", str(data_path), f"--model={MODEL_NAME}", reward_flag, f"--output={config_path}")
        train_command = [*TRAINER, "train", f"--config={config_path}", "--save-dir={temporary}/run", "--num-passes=1"]
        train_command += ["train.device=cpu", "train.precision=fp32", f"hooks.timer={__name__}.TimerHook"]
        train_command += ["data.val_fraction=null", "data.shuffle=false", f"data.batch_size={PROMPTS_PER_STEP}"]
        train_command += [f"task.group_size={GROUP_SIZE}", f"task.max_new_tokens={MAX_NEW_TOKENS}"]
        train_command += [f"optimizer.lr={LEARNING_RATE}", "optimizer.schedule.warmup_steps=0"]
        measurements = {
            "trainer": build_measurement(*train_command),
            **{variant: build_measurement("-m", __name__, variant) for variant in TRL_VARIANTS},
        }
        results = measure_interleaved(measurements, repeat_count)
    print(f"\n{f'GRPO on gsm8k, groups of {GROUP_SIZE}':38}  s/step  wall s  peak MB    loss  reward  tokens")
    for contender, result in results.items():
        costs = f"{result['seconds']:8.2f}{result['wall']:8.1f}{result['mb']:9.0f}"
        print(f"  {contender:36}{costs}{result['loss']:8.3f}{result['reward']:8.3f}{result['length']:8.1f}")
    print_speedup(results["TRL"]["seconds"] / results["trainer"]["seconds"], GOAL)


ROWS = {"grpo": measure_grpo}

if __name__ == "__main__":
    _time_trl(sys.argv[1])
