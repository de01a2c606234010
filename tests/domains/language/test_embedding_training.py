"""The embedding task's loss, its gradient caching, and its execution plan."""

import math

import pytest
import torch
from execution_helpers import assert_replays_match_eager
from helpers import assert_resumes_exactly, build_test_runner, load_run_weights, read_metrics, run_training
from simulated_cuda import cuda_device  # noqa: F401
from tiny_encoders import generate_pairs, generate_triplets, write_encoder, write_pairs_config

from trainer_cli.data.batch import select_rows
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.embedding.task import Embedding
from trainer_cli.domains.language.pairs.text_keys import ABSENT_KEY

GPU_SETTINGS = ["train.device=cuda", "train.precision=bf16", "data.val_fraction=null"]


def compute_loss_of_equal_embeddings(text_keys):
    """Return the loss if all similarities are equal, which is the mean logarithm of each row's candidate count."""
    keys = torch.tensor(text_keys)
    return Embedding(DataSpec()).loss(torch.ones(*keys.shape, 4), {"text_keys": keys}).item()


@pytest.mark.parametrize(
    ("text_keys", "candidate_counts"),
    [
        pytest.param([[1, 2], [3, 4], [5, 6]], [3, 3, 3], id="distinct"),
        pytest.param([[1, 2], [3, 2], [5, 6]], [2, 2, 3], id="duplicate_positive"),
        pytest.param([[1, 2], [1, 4], [5, 6]], [2, 2, 3], id="duplicate_anchor"),
        pytest.param([[1, 2], [3, 1]], [1, 2], id="anchor_as_candidate"),
        pytest.param([[1, 2, 4], [3, 4, ABSENT_KEY]], [3, 2], id="positive_as_negative"),
    ],
)
def test_false_negatives_are_not_candidates(text_keys, candidate_counts):
    expected = sum(map(math.log, candidate_counts)) / len(candidate_counts)
    assert compute_loss_of_equal_embeddings(text_keys) == pytest.approx(expected)


@pytest.fixture
def triplet_config():
    write_encoder()
    write_pairs_config(generate_triplets())


@pytest.fixture
def dropout_config():
    write_encoder(dropout=0.2)
    write_pairs_config(generate_triplets())


@pytest.mark.parametrize("has_scores", [False, True])
def test_gradient_cache_produces_the_update_and_metrics_of_the_full_batch(has_scores):
    write_encoder()
    scored_pairs = [row | {"score": index % 4} for index, row in enumerate(generate_pairs())]
    write_pairs_config(scored_pairs if has_scores else generate_triplets())
    run_training("optimizer.lr=0.002", "train.speedups=false", save_dir="baseline")
    runner = run_training("optimizer.lr=0.002", "train.micro_batch_size=3")
    assert "flat_tokens" in runner.plan.speedups
    torch.testing.assert_close(load_run_weights("run"), load_run_weights("baseline"), rtol=1e-4, atol=1e-5)
    actual, expected = (read_metrics(directory, "val")[0] | {"split": 0} for directory in ("run", "baseline"))
    assert actual == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("settings", [[], ["train.activation_checkpointing=true"]], ids=["default", "checkpointing"])
def test_gradient_cache_repeats_dropout_masks(dropout_config, settings):
    runner = build_test_runner("train.micro_batch_size=5", *settings)
    batch = runner.train_dataloader.get_first_batch()
    forward_pass = runner.forward_pass
    weight = runner.model.get_input_embeddings().weight
    with runner.apply_execution_plan():
        torch.manual_seed(0)
        outputs = torch.cat(
            [forward_pass.compute_outputs(select_rows(batch, slice(start, start + 5))) for start in (0, 5)]
        )
        (expected_gradient,) = torch.autograd.grad(runner.task.loss(outputs, batch), weight)
        expected_rng_state = torch.get_rng_state()
        torch.manual_seed(0)
        runner.step.backward(batch, 10)
    torch.testing.assert_close(weight.grad, expected_gradient)
    assert torch.get_rng_state().equal(expected_rng_state)


def test_gradient_cache_never_runs_more_than_a_micro_batch(triplet_config):
    runner = build_test_runner("train.micro_batch_size=2")
    text_counts = []
    runner.model.register_forward_hook(lambda module, inputs, outputs: text_counts.append(len(outputs)))
    runner.train()
    assert max(text_counts) == 2 * 4


@pytest.mark.parametrize(
    ("family", "setting", "speedup"),
    [
        ("bert", "train.micro_batch_size=4", "flat_tokens"),
        pytest.param("mpnet", "train.lora={rank: 2}", "length_groups", marks=pytest.mark.slow),
    ],
)
def test_run_with_dropout_resumes_exactly(family, setting, speedup):
    write_encoder(family, dropout=0.2)
    write_pairs_config(generate_triplets(24))
    runner = assert_resumes_exactly("train.num_passes=2", "optimizer={type: adamw, lr: 0.001}", setting, stops=[3])
    assert speedup in runner.plan.speedups


@pytest.mark.slow
def test_out_of_memory_starts_gradient_caching_with_the_same_update(triplet_config):
    def limit_batch_size(module, inputs, outputs):
        if len(outputs) > 12:
            raise torch.OutOfMemoryError

    run_training(save_dir="baseline")
    runner = build_test_runner("train.micro_batch_size=auto")
    runner.model.register_forward_hook(limit_batch_size)
    runner.train()
    assert runner.step.micro_batch_size == 3
    torch.testing.assert_close(load_run_weights("run"), load_run_weights("baseline"), rtol=1e-3, atol=1e-4)


@pytest.mark.usefixtures("cuda_device")
def test_gpu_evaluation_equals_cpu_evaluation(cli, triplet_config):
    run_training("train.num_steps=1")
    expected = cli("eval", "--json", "train.device=cpu").json
    actual = cli("eval", "--json", "train.device=cuda").json
    assert actual["loss"] == pytest.approx(expected["loss"], rel=1e-3)
    assert actual["baseline"] == pytest.approx(expected["baseline"])


@pytest.mark.usefixtures("cuda_device")
def test_gpu_step_replays_graphs():
    write_encoder()
    write_pairs_config(generate_pairs(24), batch_size=2)
    cache = assert_replays_match_eager(*GPU_SETTINGS)
    assert cache.replay_count >= 6, cache.disabled_reason


@pytest.mark.usefixtures("cuda_device")
def test_gpu_step_with_gradient_cache_does_not_synchronize():
    write_encoder(dropout=0.1)
    write_pairs_config(generate_triplets(12), batch_size=4)
    runner = build_test_runner(*GPU_SETTINGS, "train.micro_batch_size=2")
    with runner.apply_execution_plan() as run_step:
        assert "flat_tokens" in runner.plan.speedups, runner.plan.disabled_reasons
        run_step(runner.train_dataloader.get_first_batch(), 4)  # The optimizer creates its state.
        torch.cuda.set_sync_debug_mode("error")
        try:
            for batch, global_size, _ in runner.train_dataloader.read_epoch():
                run_step(batch, global_size)
        finally:
            torch.cuda.set_sync_debug_mode("default")
