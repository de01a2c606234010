"""Checks on the simulated CUDA device. Each raises an error on a difference, and returns the paths that it used."""

import math
import random
from dataclasses import dataclass
from functools import partial

import plain_loops
import tiny_language
from comparisons import TOLERANCE, assert_matches_plain_loop, compute_distance, isolate_program
from execution_helpers import get_speedup, prevent_capture
from helpers import assert_same_run, build_test_runner, load_run_weights, run_training, write_blobs, write_config
from programs import draw_stop_steps
from reference import BatchRecorder
from simulated_cuda import simulate_cuda

_EAGER_CPU_SETTINGS = ["train.device=cpu", "train.cuda_graph=false", "train.speedups=false"]


@dataclass(frozen=True)
class GraphProgram:
    """A built-in classifier. Micro-batches or RMSprop select the scope `backward`, and otherwise it is `step`."""

    model: dict
    sample_count: int
    optimizer: str
    schedule: str
    clips_gradients: bool
    micro_batch_size: int | None
    checkpoints_activations: bool
    stop_steps: tuple

    @classmethod
    def from_seed(cls, seed):
        rng = random.Random(f"cuda_graph {seed}")
        model_type, size_option = rng.choice([("mlp", "hidden"), ("cnn", "channels")])
        model = {
            "type": model_type,
            size_option: [rng.randint(3, 6) for _ in range(rng.randint(1, 2))],
            "batch_norm": rng.random() < 0.5,
            "dropout": rng.choice([0.0, 0.3]),
        }
        sample_count = rng.choice([18, 22])  # With 22, each epoch ends with a partial batch.
        step_count = plain_loops.EPOCH_COUNT * math.ceil(sample_count / plain_loops.BATCH_SIZE)
        return cls(
            model=model,
            sample_count=sample_count,
            optimizer=rng.choice(["sgd", "adam", "adamw", "rmsprop"]),
            schedule=rng.choice(["constant", "cosine", "StepLR", "OneCycleLR"]),
            clips_gradients=rng.random() < 0.3,
            micro_batch_size=rng.choice([None, None, 3]),
            checkpoints_activations=model_type == "cnn" and not model["dropout"] and rng.random() < 0.5,
            stop_steps=draw_stop_steps(rng, step_count),
        )


def _assert_replays_and_resumes_exactly(settings, stop_steps):
    """Compare the finished run in `run` with one without captures, and with one that stops and resumes."""
    with prevent_capture():
        run_training(*settings, save_dir="eager")
    assert_same_run("run", "eager")
    for max_steps in (*stop_steps, "null"):
        run_training(*settings, f"train.max_steps={max_steps}", save_dir="resumed")
    assert_same_run("resumed", "run")


def _list_used_paths(runner):
    used_paths = set(runner.plan.speedups)
    speedup = get_speedup(runner, "cuda_graph")
    if speedup and speedup.cache.replay_count:
        used_paths.add(f"replayed_{speedup.state.get('scope', 'step')}")
    return used_paths


def check_cuda_graph(seed):
    """Compare a replayed run with the plain loop, with eager mode, and with a run that stops and resumes."""
    program = GraphProgram.from_seed(seed)
    with isolate_program():
        write_blobs("train.npz", program.sample_count, shape=(1, 6, 6) if program.model["type"] == "cnn" else (5,))
        write_config(
            train={
                "save_dir": "run",
                "num_passes": plain_loops.EPOCH_COUNT,
                "seed": seed,
                "device": "cuda",
                "precision": "fp32",
                "cuda_graph": True,
                "micro_batch_size": program.micro_batch_size,
                "activation_checkpointing": program.checkpoints_activations,
            },
            model=program.model,
            optimizer=plain_loops.build_optimizer_config(program),
            data={"train": {"type": "arrays", "path": "train.npz"}, "batch_size": plain_loops.BATCH_SIZE},
            hooks={"progress": None},
        )
        initial_model = build_test_runner(*_EAGER_CPU_SETTINGS, save_dir="initial").model
        recorder = BatchRecorder()
        with simulate_cuda():
            runner = run_training(hooks={"recorder": recorder})
            _assert_replays_and_resumes_exactly([], program.stop_steps)
        run_plain_loop = partial(plain_loops.train_classifier, program, initial_model, recorder)
        assert_matches_plain_loop(runner.model.state_dict(), run_plain_loop, program)
    return _list_used_paths(runner)


def check_packing(seed):
    """Compare a transformer's run on packed buckets with padded batches, with eager mode, and with a resumed run."""
    rng = random.Random(f"packing {seed}")
    max_word_count = rng.choice([2, 6, 20])

    def generate_text():
        return " ".join(rng.choices(list(tiny_language.COLOURS), k=rng.randint(1, max_word_count)))

    chats = [
        tiny_language.build_messages(*(generate_text() for _ in range(rng.choice([2, 2, 4]))))
        for _ in range(rng.randint(9, 16))
    ]
    settings = [
        "data.val=null",
        "optimizer={type: sgd, lr: 0.05}",
        "hooks.progress=null",
        f"train.seed={seed}",
        "train.precision=fp32",
        f"train.micro_batch_size={rng.choice(['null', 'auto', 2])}",
    ]
    device_settings = [*settings, "train.device=cuda", f"train.activation_checkpointing={rng.random() < 0.3}"]
    with isolate_program():
        tiny_language.write_model(rng.choice(["llama", "qwen2", "gpt2", "gemma3_text"]), seed=seed)
        tiny_language.write_chat_config(chats, lora=rng.choice([None, {"rank": 2}]))
        run_training(*settings, *_EAGER_CPU_SETTINGS, save_dir="padded")
        with simulate_cuda():
            runner = run_training(*device_settings)
            assert "flat_tokens" in runner.plan.speedups, runner.plan.disabled_reasons["flat_tokens"]
            _assert_replays_and_resumes_exactly(device_settings, draw_stop_steps(rng, runner.iter))
        distance = compute_distance(load_run_weights("run"), load_run_weights("padded"))
        assert distance <= TOLERANCE, f"The distance from the padded run is {distance:.2g}: {device_settings}"
    return _list_used_paths(runner)
