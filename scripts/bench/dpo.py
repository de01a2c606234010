"""DPO with LoRA on a small language model, compared with TRL.

The pairs are made from E2E (Novikova, Dušek and Rieser, 2017; CC BY-SA 4.0): the rejected sentence describes another
restaurant. The run has one epoch, so every step also computes the reference.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from scripts.bench import language
from scripts.bench.running import TRAINER, build_measurement, measure_interleaved, run_command

LEARNING_RATE = 5e-5
GOAL = 3
TRL_VARIANTS: dict[str, dict[str, Any]] = {
    "TRL": {},
    "TRL, no gradient checkpointing": {"gradient_checkpointing": False},
}


def _build_rows() -> list[dict[str, str]]:
    pairs = language.sample_pairs("e2e")
    return [
        {"prompt": prompt, "chosen": sentence, "rejected": pairs[index - 1][1]}
        for index, (prompt, sentence) in enumerate(pairs)
    ]


def measure_dpo(repeat_count: int) -> None:
    """trainer uses the config that `init` writes, with the peer's batches, precision and learning rate."""
    with tempfile.TemporaryDirectory() as directory:
        data_path = Path(directory, "pairs.jsonl")
        data_path.write_text("\n".join(map(json.dumps, _build_rows())))
        config_path = f"{directory}/dpo.yaml"
        run_command(*TRAINER, "init", data_path, f"--model={language.MODEL_NAME}", f"--output={config_path}")
        train_command = [*TRAINER, "train", f"--config={config_path}", "--save-dir={temporary}/run", "--num-passes=1"]
        train_command += ["train.device=cpu", "train.precision=fp32", f"hooks.timer={language.__name__}.TimerHook"]
        train_command += ["data.val_fraction=null", "data.shuffle=false"]
        train_command += [f"optimizer.lr={LEARNING_RATE}", "optimizer.schedule.warmup_steps=0"]
        measurements = {
            "trainer": build_measurement(*train_command),
            "trainer, activation_checkpointing": build_measurement(
                *train_command, "train.activation_checkpointing=true"
            ),
            **{variant: build_measurement("-m", __name__, variant) for variant in TRL_VARIANTS},
        }
        results = measure_interleaved(measurements, repeat_count)
    language.print_step_times("DPO on e2e", results, GOAL)
    memory_ratio = results["trainer"]["mb"] / results["TRL"]["mb"]
    print(f"  {memory_ratio:.2f}x the peer's memory: {'reaches' if memory_ratio <= 1 else 'MISSES'} 1x")


ROWS = {"dpo": measure_dpo}

if __name__ == "__main__":
    language.time_trl_trainer("DPO", _build_rows(), LEARNING_RATE, **TRL_VARIANTS[sys.argv[1]])
