"""Runs on several ranks, compared with a single process. All scenarios share two launches."""

import re
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass, field
from pathlib import Path

import distributed_code
import numpy as np
import pytest
import torch
from entity_data import write_tagger_project
from helpers import (
    assert_same_run,
    load_run_weights,
    run_training,
    write_blobs,
    write_config,
    write_fraud_table,
    write_table_config,
)
from preference_data import build_pairs, write_preference_config
from rank_worker import assert_close_run, launch_ranks
from reference import build_with_seed
from reward_code import write_grpo_config, write_prompts
from series_data import write_sales_config
from tiny_encoders import write_distributed_embedding_project, write_distributed_reranker_project
from tiny_language import write_chat_config, write_model

RANK_COUNTS = {"shared_memory": 2, "gloo": 3}
FSDP = "train.strategy=fsdp"
SGD = "optimizer={type: sgd, lr: 0.1}"
MICRO_BATCHES = "train.micro_batch_size=2"
UNEVEN_MLP = ["optimizer.clip_norm=0.5", "hooks.ema={}", "model.hidden=[8, 2]"]
UNUSED_BRANCHES = ["model=user_code.BranchingNet", "optimizer={eps: 1e-3, lr: 1e-4, clip_norm: 0.5}", MICRO_BATCHES]
NAN_AND_UNFREEZE = [
    "data={train: {path: nan.npz}, val_fraction: null, batch_size: 16}",
    "train={on_nan: skip, freeze: [backbone]}",
    "hooks.unfreeze=user_code.UnfreezeHook",
]
RAGGED_TOKENS = [
    "data={train: user_code.RaggedTokens, test: null, val_fraction: 0.2}",
    "task=language_model",
    "model={type: gpt, layers: 1, width: 8}",
    "optimizer={type: sgd, lr: 1}",
    "hooks.ema={}",  # With it, a checkpoint contains two more copies of the tied weights.
]
MANUAL_STEP = [
    "model=research_code.GanNet",
    "task=research_code.AdversarialTask",
    "optimizer=null",
    "optimizers={d: {match: discriminator, clip_norm: 0.1}, g: {match: generator, type: sgd}}",
]
GATHERED_ROWS = [
    "task=research_code.GatheredContrastive",
    "optimizer={type: muon, eps: 0.001}",
    "data.sampler=balanced",
]
CLOSURE = [
    "task=research_code.LearnedTemperatureTask",
    "optimizer={type: LBFGS, max_iter: 2}",
    "data.sampler=RandomSampler",
]
STOCHASTIC_CNN = [
    "model={type: cnn, channels: [4], dropout: 0.3}",
    "optimizer={schedule: {type: cosine, warmup_steps: 2}, clip_norm: 1.0}",
    "data={train: {path: images.npz}, test: null, val_fraction: 0.2, batch_size: 12}",
    "data.ops=[{type: random_crop, size: 6, padding: 1}, random_flip, normalize]",
    "hooks.logger.every_steps=3",
    "hooks.signal={type: user_code.SignalAt, step: 5, rank: 1}",
]
GRADIENT_HOOKS = ["model=distributed_code.ClampedGradientNet", SGD]
LOGGED_NORM = ["model=distributed_code.ResidualNet", "hooks.norm=distributed_code.LogWeightNorm", "train.max_steps=2"]
RANK_DEPENDENT_METRIC = [
    "train.num_passes=4",
    "hooks.score=distributed_code.RankDependentMetric",
    "hooks.reduce_on_plateau={monitor: val/score, mode: min, patience: 1}",
    "optimizer.schedule={type: ReduceLROnPlateau, monitor: val/score, patience: 0}",
]
PREFERENCES = ["optimizer={type: sgd, lr: 0.01}", "train.micro_batch_size=1"]
GRPO = [
    "train.allow=[training_overlap]",
    "task={beta: 0.1, max_new_tokens: 3, generation_metrics: [bleu, reward_code.count_vowels]}",
    "train={num_passes: 1, micro_batch_size: 2, lora: {rank: 2}}",
    "data={val: {path: validation.jsonl}, batch_size: 6}",
    SGD,
]
QUANTIZED_MIXTURE = [
    "data.train={type: mixture, sources: [{type: chat, path: chats.jsonl}, {type: text, path: a.txt}]}",
    "data.train.weights=[2, 1]",
    "train.allow=[training_overlap]",
    "model={quantization: int8, special_tokens: [colour]}",
    "optimizer={type: sgd, lr: 0.01}",
]
# Without bins and categories, the embedding table is an empty parameter.
TABULAR_ENSEMBLE = ["model={type: tabular, nets: 2, hidden: [8], bins: false, dropout: 0}", "train.num_passes=2", SGD]


def write_numeric_table():
    write_fraud_table(row_count=100)
    write_table_config(source={"columns": {"w": "number"}})


def write_mixture_files():
    write_model()
    write_chat_config(lora={"rank": 2})
    Path("a.txt").write_text("what colour is sky? " * 40)


def write_grpo_files():
    """The last training batch has one prompt, and the generation metrics have a chunk of prompts for each rank."""
    write_grpo_config()
    write_prompts("validation.jsonl", 33)


def write_preference_files():
    """The last batch has one pair, so the other ranks run a dummy batch."""
    write_model()
    write_preference_config(rows=build_pairs()[:9])


@dataclass
class Scenario:
    transport: str
    settings: list[str]
    runs: list[list[str]] = field(default_factory=lambda: [[]])  # The additional settings of each consecutive run.
    uses_ddp: bool = False
    error: str = ""
    write_files: Callable[[], object] | None = None  # It replaces or adds to the files of `write_project`.


WITH_RESUME = [["train.max_steps=3"], []]
WITH_BASELINE = [[], [], ["train.save_dir=uninterrupted"]]
EQUIVALENCE_SCENARIOS = {
    "all_reduce": Scenario("shared_memory", [*UNEVEN_MLP, "task.metrics=[AUROC]", "train.micro_batch_size=3"]),
    "ddp": Scenario("gloo", UNEVEN_MLP, uses_ddp=True),
    "fsdp_micro_batches": Scenario(
        "shared_memory", [*UNEVEN_MLP, "task.metrics=[AUROC]", "train.micro_batch_size=3"], [[FSDP]]
    ),
    "fsdp_three_ranks": Scenario("gloo", UNEVEN_MLP, [[FSDP]]),
    "unused_branches_all_reduce": Scenario("shared_memory", UNUSED_BRANCHES),
    "unused_branches_ddp_hook": Scenario("shared_memory", UNUSED_BRANCHES, uses_ddp=True),
    "unused_branches_ddp": Scenario("gloo", UNUSED_BRANCHES, uses_ddp=True),
    "nan_and_unfreeze_all_reduce": Scenario("shared_memory", NAN_AND_UNFREEZE),
    "nan_and_unfreeze_ddp": Scenario("gloo", NAN_AND_UNFREEZE, uses_ddp=True),
    "hook_adds_parameter": Scenario(
        "gloo",
        ["model=user_code.Net", "hooks.add=distributed_code.AddBias", "train.allow=[unsaved_forward_hooks]"],
        uses_ddp=True,
    ),
    "hook_freezes_parameter": Scenario(
        "gloo", ["model=distributed_code.ResidualNet", "hooks.freeze=distributed_code.FreezeStem"], uses_ddp=True
    ),
    "loss_without_parameters": Scenario("gloo", ["task=distributed_code.FirstClassOnly", SGD], uses_ddp=True),
    "sparse_gradients": Scenario("gloo", ["model=distributed_code.SparseEmbeddingNet", SGD]),
    "reentrant_checkpointing": Scenario("gloo", ["model=distributed_code.ReentrantCheckpointNet", SGD]),
    "token_counts_fsdp": Scenario("shared_memory", RAGGED_TOKENS, [[FSDP, "train.activation_checkpointing=true"]]),
    "token_counts_ddp": Scenario("gloo", RAGGED_TOKENS, uses_ddp=True),
    "fsdp_scalar_parameter": Scenario(
        "shared_memory",
        ["model=distributed_code.ScalarParameterNet", "optimizer.clip_norm=0.5"],
        [[FSDP, "train.max_steps=3"], [FSDP]],
    ),
    "fsdp_in_place_views": Scenario("shared_memory", ["model=distributed_code.InPlaceViewNet"], [[FSDP]]),
    "fsdp_uneven_first_batch_and_hook_writes": Scenario(
        "shared_memory",
        ["model=distributed_code.ResidualNet", "data.batch_size=7", "hooks.shrink=distributed_code.ShrinkWeights", SGD],
        [[FSDP]],
    ),
    "ddp_gradient_hooks": Scenario("gloo", GRADIENT_HOOKS, uses_ddp=True),
    "fsdp_gradient_hooks": Scenario("shared_memory", GRADIENT_HOOKS, [[FSDP]]),
    "manual_step_gradient_hooks": Scenario("shared_memory", [*GRADIENT_HOOKS, "task=distributed_code.SingleUpdate"]),
    "late_parametrization": Scenario("gloo", [SGD, "hooks.tanh=distributed_code.ParametrizeHead"], uses_ddp=True),
    "noise_in_hook": Scenario("shared_memory", [SGD, "hooks.noise=distributed_code.AddWeightNoise", "hooks.ema={}"]),
    "fsdp_logged_norm": Scenario("shared_memory", LOGGED_NORM, [[FSDP]]),
    "rank_dependent_metric": Scenario("shared_memory", RANK_DEPENDENT_METRIC),
    "main_process_metric": Scenario(
        "gloo", [*RANK_DEPENDENT_METRIC, "hooks.score=distributed_code.MainProcessMetric"], uses_ddp=True
    ),
    "task_buffer": Scenario("shared_memory", ["task=distributed_code.RankDependentBuffer"]),
    "fsdp_tabular_ensemble": Scenario("shared_memory", TABULAR_ENSEMBLE, [[FSDP]], write_files=write_numeric_table),
    "fsdp_sharded_accumulation": Scenario(
        "shared_memory", ["model=distributed_code.ShardingProbeNet", MICRO_BATCHES], [[FSDP]]
    ),
    "prepared_rows": Scenario("gloo", ["task=distributed_code.RepeatRows", MICRO_BATCHES], uses_ddp=True),
    "backward_override": Scenario("gloo", ["hooks.override=distributed_code.OverrideBackward", MICRO_BATCHES]),
    "dpo_fsdp": Scenario(
        "shared_memory", PREFERENCES, [[FSDP, "train.max_steps=2"], [FSDP]], write_files=write_preference_files
    ),
    "kto": Scenario(
        "shared_memory",
        [*PREFERENCES, "task=kto", "train.lora={rank: 2}"],
        WITH_RESUME,
        write_files=write_preference_files,
    ),
    "orpo": Scenario("shared_memory", [*PREFERENCES, "task.loss=orpo"], write_files=write_preference_files),
    "reward_model": Scenario("shared_memory", [*PREFERENCES, "task=reward_model"], write_files=write_preference_files),
    "grpo": Scenario("shared_memory", GRPO, write_files=write_grpo_files),
    "grpo_fsdp": Scenario("shared_memory", GRPO, [[FSDP]], write_files=write_grpo_files),
    "refit": Scenario("gloo", ["train.refit=true"], [["train.max_steps=3"], [FSDP]]),
    "quantized_mixture": Scenario("shared_memory", QUANTIZED_MIXTURE, WITH_RESUME, write_files=write_mixture_files),
    "manual_step": Scenario("shared_memory", MANUAL_STEP, WITH_RESUME),
    "gathered_rows": Scenario("shared_memory", [*GATHERED_ROWS, FSDP], WITH_RESUME),
    "closure_all_reduce": Scenario("shared_memory", CLOSURE, WITH_RESUME),
    "closure_ddp_hook": Scenario("shared_memory", CLOSURE, WITH_RESUME, uses_ddp=True),
}
EQUIVALENCE_SCENARIOS |= {
    "gradient_cache": Scenario("gloo", [MICRO_BATCHES], write_files=write_distributed_embedding_project),
    "gradient_cache_fsdp": Scenario(
        "shared_memory", ["train.micro_batch_size=3"], [[FSDP]], write_files=write_distributed_embedding_project
    ),
    "forecasting": Scenario(
        "gloo", [SGD, "train={num_passes: 1, micro_batch_size: 8}"], uses_ddp=True, write_files=write_sales_config
    ),
    "reranker": Scenario("gloo", [MICRO_BATCHES], uses_ddp=True, write_files=write_distributed_reranker_project),
    "token_classification": Scenario(  # At this learning rate it still predicts entities, so that F1 is above 0.
        "gloo", [MICRO_BATCHES, "optimizer.lr=0.005"], uses_ddp=True, write_files=write_tagger_project
    ),
}
SIGNAL_SCENARIOS = {
    "signal_ddp": Scenario("gloo", STOCHASTIC_CNN, WITH_BASELINE),
    "signal_fsdp": Scenario("shared_memory", [*STOCHASTIC_CNN, FSDP], WITH_BASELINE),
}
STOP_AND_BASELINE = [["train.max_steps=2"], *WITH_BASELINE[1:]]
EXACT_RESUME_SCENARIOS = {
    "per_rank_model_state": Scenario("shared_memory", ["model=user_code.ContainerStateNet"], STOP_AND_BASELINE),
    "several_ddp_buckets": Scenario("gloo", ["model={type: mlp, hidden: [600, 600, 8]}"], STOP_AND_BASELINE),
}
ERROR_SCENARIOS = {
    "skipped_block": Scenario(
        "shared_memory",
        ["model=distributed_code.BlockSkippingNet", FSDP],
        error="InputError: .* forward pass rank 0 reached 'blocks.1' and rank 1 reached 'blocks.0'",
    ),
    "skipped_last_block": Scenario(
        "gloo",
        ["model=distributed_code.LastBlockSkippingNet", FSDP],
        error="InputError: .* forward pass rank 0 reached 'blocks.2' and rank 1 reached the end",
    ),
    "discarded_block_output": Scenario(
        "gloo",
        ["model=distributed_code.OutputDiscardingNet", FSDP],
        error="InputError: .* backward pass rank 0 reached 'blocks.0' and rank 1 reached the end",
    ),
    "write_to_gathered_parameter": Scenario(
        "shared_memory", ["model=distributed_code.ForwardWriteNet", FSDP], error="InputError: .* write to head.weight,"
    ),
    "assignment_to_sharded_parameter": Scenario(
        "shared_memory",
        ["model=distributed_code.DataAssignmentNet", FSDP],
        error="InputError: .* sharded parameter blocks.0.0.weight",
    ),
    "update_without_optimizer": Scenario(
        "shared_memory", ["task=distributed_code.InPlaceUpdate"], error="InputError: .* without an optimizer's `update`"
    ),
    "partial_scalar": Scenario(
        "shared_memory", [*LOGGED_NORM, "hooks.norm.completes_norm=false", FSDP], error="InputError: .*full_tensor"
    ),
    "parameter_outside_forward": Scenario(
        "shared_memory",
        ["model=distributed_code.ResidualNet", "task=distributed_code.WeightPenalty", FSDP],
        error="InputError: The loss uses a shard of head.weight",
    ),
    "copy_of_sharded_model": Scenario(
        "shared_memory", ["hooks.copy=distributed_code.CopyModel", FSDP], error="(?s)InputError: .*Use hooks.ema"
    ),
    "pruned_shard": Scenario(
        "shared_memory", ["hooks.prune=distributed_code.PruneHead", FSDP], error="(?s)InputError: .*is a shard"
    ),
    "mixed_dtypes": Scenario(
        "shared_memory", ["model=distributed_code.MixedDtypeNet", FSDP], error="InputError: .*needs one dtype"
    ),
    "buffer_sizes_differ": Scenario(
        "shared_memory", ["model=distributed_code.RankSizedBufferNet"], error=r"RunError: .*different sizes.*\[4, 8\]"
    ),
    "local_metric": Scenario(
        "shared_memory",
        ["task=distributed_code.LocalMetricTask"],
        error="InputError: The metric 'maximum' is .* rank 1",
    ),
    "rows_not_gathered": Scenario(
        "shared_memory", ["task=research_code.DeclaredContrastive"], error=r"(?s)InputError: .*self\.gather"
    ),
}
BF16_SETTINGS = ["model=distributed_code.ShardingProbeNet", SGD, MICRO_BATCHES, "train.precision=bf16"]
SCENARIOS = EQUIVALENCE_SCENARIOS | SIGNAL_SCENARIOS | EXACT_RESUME_SCENARIOS | ERROR_SCENARIOS
SCENARIOS["fsdp_bf16"] = Scenario("shared_memory", [*BF16_SETTINGS, FSDP])
SCENARIOS["composed_plan"] = Scenario(
    "gloo",
    [
        "model=distributed_code.ResidualNet",
        SGD,
        "train={compile: true, activation_checkpointing: true, micro_batch_size: 2}",
        "data={batch_size: 12, drop_last: true, shuffle: false, val_fraction: null, test: null}",
    ],
)
# One run, which a single process starts and finishes: (transport, strategy, last step) for each stage in between.
MIGRATION_STAGES = [
    ("shared_memory", "fsdp", 2),
    ("shared_memory", "ddp", 3),
    ("shared_memory", "fsdp", 4),
    ("gloo", "fsdp", 5),
    ("gloo", "ddp", 6),
    ("gloo", "fsdp", 7),
]


def write_project(directory):
    """Write 25 training samples in batches of 8. Three ranks get 3, 3 and 2 rows, and 1, 0 and 0 of the last batch."""
    directory.mkdir()
    with chdir(directory):
        inputs, targets = write_blobs("train.npz", 50)
        inputs[3] = np.nan
        np.savez("nan.npz", input=inputs, target=targets)
        write_blobs("test.npz", 21, seed=1)
        write_blobs("images.npz", 50, shape=(1, 6, 6))
        write_config(
            train={"save_dir": "run", "num_passes": 2, "device": "cpu"},
            model={"type": "mlp", "hidden": [8]},
            optimizer={"lr": 0.01},
            data={
                "train": {"type": "arrays", "path": "train.npz"},
                "test": {"type": "arrays", "path": "test.npz"},
                "val_fraction": 0.5,
                "batch_size": 8,
            },
        )


def iterate_jobs(transport):
    """Yield the directory name, the worker function and the options of each job in one launch."""
    for name, scenario in SCENARIOS.items():
        if scenario.transport == transport:
            for run_settings in scenario.runs:
                settings = [*scenario.settings, *run_settings]
                yield name, "run_training_job", {"settings": settings, "force_ddp": scenario.uses_ddp}
    for stage_transport, strategy, last_step in MIGRATION_STAGES:
        if stage_transport == transport:
            settings = [*UNEVEN_MLP, f"train.strategy={strategy}", f"train.max_steps={last_step}"]
            yield "migration", "run_training_job", {"settings": settings}
    yield f"collectives_{transport}", "compare_shared_memory_with_gloo", {"case_count": 40}
    if transport == "gloo":
        yield "slow_storage", "wait_for_slow_storage", {}


@pytest.fixture(scope="module")
def launch_results(tmp_path_factory):
    """Return the root directory, and for each directory in it the results of its jobs, each a list by rank."""
    root = tmp_path_factory.mktemp("ranks")
    jobs_by_transport = {transport: list(iterate_jobs(transport)) for transport in RANK_COUNTS}
    results = {name: [] for jobs in jobs_by_transport.values() for name, _, _ in jobs}
    for name in results:
        write_project(root / name)
        if name in SCENARIOS and SCENARIOS[name].write_files:
            with chdir(root / name):
                SCENARIOS[name].write_files()
    with chdir(root / "migration"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINER_CACHE_DIR", str(root / "cache"))
        run_training(*UNEVEN_MLP, "train.max_steps=1")
    for transport, jobs in jobs_by_transport.items():
        requests = [
            {"directory": str(root / name), "function": function, "options": options}
            for name, function, options in jobs
        ]
        job_results = launch_ranks(root / f"launch_{transport}", RANK_COUNTS[transport], transport, requests)
        for (name, _, _), job_result in zip(jobs, job_results, strict=True):
            results[name].append(job_result)
    return root, results


@pytest.fixture
def open_scenario(launch_results, monkeypatch):
    """Return a function that changes to a scenario's directory and returns its results."""
    root, results = launch_results

    def change_directory(name):
        monkeypatch.chdir(root / name)
        return results[name]

    return change_directory


@pytest.mark.parametrize("name", EQUIVALENCE_SCENARIOS)
def test_several_ranks_match_single_process(open_scenario, name):
    scenario = SCENARIOS[name]
    for result in open_scenario(name)[-1]:
        assert result.get("error") is None
        assert result["uses_ddp"] == scenario.uses_ddp
    run_training(*scenario.settings, save_dir="single")
    assert_close_run("run", "single")


def test_refit_on_several_ranks_matches_single_process(open_scenario):
    open_scenario("refit")
    run_training("train.refit=true", save_dir="single_refit")
    assert_close_run("run/refit", "single_refit/refit")


def test_run_resumes_on_other_rank_counts_and_strategies(open_scenario):
    results = open_scenario("migration")
    assert [len(stage_results) for stage_results in results] == [2, 2, 2, 3, 3, 3]
    assert Path("run/last").resolve().name == "step-000000007"
    assert len(list(Path("run/last").glob("shard-*.safetensors"))) == 3
    assert not list(Path("run/last").glob(".*"))
    run_training(*UNEVEN_MLP)
    run_training(*UNEVEN_MLP, save_dir="single")
    assert_close_run("run", "single")


@pytest.mark.parametrize("name", SIGNAL_SCENARIOS)
def test_signal_to_one_rank_saves_and_stops_all_ranks(open_scenario, name):
    for result in open_scenario(name)[0]:
        assert result == {"exit_code": 143, "checkpoint": "step-000000005"}


@pytest.mark.parametrize("name", [*SIGNAL_SCENARIOS, *EXACT_RESUME_SCENARIOS])
def test_resume_on_same_ranks_is_bit_for_bit(open_scenario, name):
    resumed_results = open_scenario(name)[1]
    assert resumed_results[0]["uses_ddp"] == (SCENARIOS[name].transport == "gloo")
    assert_same_run("run", "uninterrupted")


@pytest.mark.parametrize("name", ERROR_SCENARIOS)
def test_inconsistent_ranks_raise_error_on_every_rank(open_scenario, name):
    for result in open_scenario(name)[0]:
        assert re.match(SCENARIOS[name].error, result["error"])


def test_compilation_with_ddp_checkpointing_and_micro_batches_matches_eager_loop(open_scenario):
    for result in open_scenario("composed_plan")[0]:
        assert result["uses_ddp"]
        assert result["checkpoints_activations"]
        assert result["is_compiled"]
        assert result["compiled_graph_count"] > 0
    model = build_with_seed(distributed_code.ResidualNet)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    arrays = np.load("train.npz")
    input_batches = torch.from_numpy(arrays["input"][:48]).split(12)
    target_batches = torch.from_numpy(arrays["target"][:48]).split(12)
    for inputs, targets in zip(input_batches * 2, target_batches * 2, strict=True):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    torch.testing.assert_close(load_run_weights(), model.state_dict(), rtol=1e-4, atol=1e-5)


def test_fsdp_gathers_parameters_in_bf16(open_scenario):
    assert all("error" not in result for result in open_scenario("fsdp_bf16")[0])
    run_training(*BF16_SETTINGS, save_dir="single")
    torch.testing.assert_close(load_run_weights(), load_run_weights("single"), rtol=0, atol=0.02)


@pytest.mark.parametrize("transport", RANK_COUNTS)
def test_shared_memory_collectives_match_gloo(open_scenario, transport):
    assert open_scenario(f"collectives_{transport}") == [[[]] * RANK_COUNTS[transport]]


@pytest.mark.parametrize("transport", RANK_COUNTS)
def test_ranks_print_no_warning_from_ddp(launch_results, transport):
    root, _ = launch_results
    assert "find_unused_parameters" not in (root / f"launch_{transport}" / "output.log").read_text()


def test_storage_barrier_waits_longer_than_collective_timeout(open_scenario):
    assert min(open_scenario("slow_storage")[0]) > 0.5
