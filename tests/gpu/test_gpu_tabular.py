"""The config that `trainer init` writes for a table, on a GPU."""

import pytest
from execution_helpers import get_speedup
from helpers import assert_resumes_exactly, generate_customer_rows, read_metrics, run_training, write_rows
from simulated_cuda import needs_gpu

pytestmark = needs_gpu
SETTINGS = ("train.num_passes=2", "data.repeat=20")


@pytest.fixture(autouse=True)
def table_config(cli):
    cli("init", write_rows("t.csv", generate_customer_rows(200)))


def test_table_step_is_graphed_and_resumes_bit_for_bit():
    runner = assert_resumes_exactly(*SETTINGS, "train.device=cuda", stops=[5])
    assert get_speedup(runner, "cuda_graph").cache.replay_count > 0


@pytest.mark.parametrize("micro_batch_size", ["null", 480])
def test_table_losses_match_cpu(micro_batch_size):
    settings = [*SETTINGS, "model.category_dropout=0"]
    run_training(*settings, "train.device=cpu", save_dir="cpu")
    run_training(*settings, "train.device=cuda", f"train.micro_batch_size={micro_batch_size}", save_dir="cuda")
    expected = [row["loss"] for row in read_metrics("cpu")]
    assert [row["loss"] for row in read_metrics("cuda")] == pytest.approx(expected, rel=1e-3)
