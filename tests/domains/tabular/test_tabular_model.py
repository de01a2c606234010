"""The table model's independence of batch splitting, and its use of the device."""

import itertools
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from forked_processes import run_cli_forked
from helpers import (
    build_test_runner,
    generate_customer_rows,
    load_run_weights,
    read_metrics,
    run_training,
    write_fraud_table,
    write_rows,
    write_table,
    write_table_config,
)
from simulated_cuda import CUDA, is_on_device, simulate_cuda
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from trainer_cli import Hook
from trainer_cli.data.batch import map_tensors
from trainer_cli.domains.tabular.models.tabular import Tabular
from trainer_cli.domains.tabular.multimodal_columns import TextColumn
from trainer_cli.domains.tabular.source import TableSource
from trainer_cli.models.ensemble import BatchSlice

_SYNCHRONIZING_FUNCTIONS = {
    *("item", "tolist", "cpu", "equal", "nonzero", "unique", "masked_select"),
    *("__int__", "__float__", "__bool__", "__index__"),
}


class DeviceReadRecorder(TorchFunctionMode):
    """Records the torch functions that would wait for a result from the simulated device."""

    def __init__(self):
        super().__init__()
        self.call_sites = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
        is_mask_indexing = name in ("__getitem__", "__setitem__") and any(
            index.dtype == torch.bool for index in tensors[1:]
        )
        if (name in _SYNCHRONIZING_FUNCTIONS or is_mask_indexing) and any(map(is_on_device, tensors)):
            self.call_sites.append(f"{name} in {traceback.extract_stack(limit=2)[0]}")
        return function(*args, **kwargs or {})


@pytest.fixture(scope="module")
def table_data(tmp_path_factory):
    """The spec and the model inputs of 60 rows with a number, a category and a text."""
    generator = np.random.default_rng(0)
    path = write_table(
        tmp_path_factory.mktemp("table") / "t.csv",
        amount=generator.normal(size=60).round(4),
        city=generator.choice(["Oslo", "Lima"], 60),
        note=[" ".join(generator.choice(["late", "lost", "fine", "paid"], 1 + row % 3)) for row in range(60)],
        label=["p", "q"] * 30,
    )
    text_options = TextColumn(kind="text")
    source = TableSource(Path(path), "label", columns={"note": text_options})
    spec = source.fit(np.arange(60), "classes")
    return spec, source.load(spec).read_batch(torch.arange(60))["input"]


def build_model(spec, fold_count, nets):
    torch.manual_seed(0)
    return Tabular(spec.replace(fold_count=fold_count), hidden=[8], nets=nets, waves=2, gated=True, dropout=0)


def forward_rows(model, inputs, fold_indices, rows, batch_slice=None):
    with model.route_rows(None if fold_indices is None else fold_indices[rows], batch_slice):
        return model(**map_tensors(lambda tensor: tensor[rows], inputs))


@pytest.mark.parametrize("fold_count", [None, 2, 5])
@pytest.mark.parametrize("seed", range(5))
def test_training_outputs_do_not_depend_on_batch_splitting(table_data, fold_count, seed):
    spec, inputs = table_data
    generator = np.random.default_rng(seed)
    model = build_model(spec, fold_count, nets=int(generator.integers(2, 5)))
    row_count = int(generator.integers(7, 61))
    fold_indices = fold_count and torch.arange(row_count) % fold_count
    bounds = [0, *sorted(generator.choice(range(1, row_count), 3, replace=False).tolist()), row_count]
    outputs = [
        forward_rows(model, inputs, fold_indices, slice(start, stop), BatchSlice(start, stop, row_count))
        for start, stop in itertools.pairwise(bounds)
    ]
    torch.testing.assert_close(torch.cat(outputs), forward_rows(model, inputs, fold_indices, slice(row_count)))


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("fold_count", [None, 3])
def test_forward_on_device_matches_cpu_without_synchronizing(table_data, fold_count, is_training):
    spec, inputs = table_data
    fold_indices = fold_count and torch.randint(fold_count, (60,), generator=torch.Generator().manual_seed(0))
    batch_slice = BatchSlice(10, 50, 60)
    model = build_model(spec, fold_count, nets=3).train(is_training)
    expected = forward_rows(model, inputs, fold_indices, slice(10, 50), batch_slice)
    with simulate_cuda():
        model.to(CUDA)
        inputs, fold_indices = map_tensors(lambda tensor: tensor.to(CUDA), (inputs, fold_indices))
        with DeviceReadRecorder() as recorder:
            actual = forward_rows(model, inputs, fold_indices, slice(10, 50), batch_slice)
        actual = actual.cpu()
    assert recorder.call_sites == []
    torch.testing.assert_close(actual, expected)


def test_init_config_step_and_hooks_do_not_synchronize(cli):
    recorder = DeviceReadRecorder()

    class RecordingHook(Hook):
        """Records steps 3 to 5, with the hooks that run between them."""

        observes_only = True

        def before_train_iter(self, runner, batch_idx, data_batch=None):
            if runner.iter == 2:
                recorder.__enter__()
            elif runner.iter == 5:
                recorder.__exit__(None, None, None)

    cli("init", write_rows("t.csv", generate_customer_rows()))
    with simulate_cuda():
        overrides = ["train.max_steps=6", "train.device=cuda", "train.compile=false", "model.hidden=[8]"]
        overrides.append("train.cuda_graph=false")  # Graph capture synchronizes once, to compare with an eager step.
        runner = build_test_runner(*overrides, hooks={"recording": RecordingHook()})
        runner.train()
    assert {"ema", "early_stopping", "logger", "progress", "checkpoint"} <= runner.hooks.by_name.keys()
    assert recorder.call_sites == []


def read_metric_values(run_directory):
    return {
        f"{row['split']}/{name}@{row['step']}": value
        for row in read_metrics(run_directory)
        for name, value in row.items()
        if isinstance(value, float)
    }


def test_init_config_produces_same_metrics_with_two_processes_and_micro_batches(cli):
    cli("init", write_rows("t.csv", generate_customer_rows(100)))
    arguments = ["train", "--num-passes=2", "data.repeat=10", "model.category_dropout=0", "model.hidden=[16]"]
    cli(*arguments, "--save-dir=single")
    cli(*arguments, "--save-dir=micro_batches", "train.micro_batch_size=250")
    run_cli_forked(*arguments, "--save-dir=two_processes", "--nproc=2")
    expected = read_metric_values("single")
    assert "val/accuracy@" in " ".join(expected)
    assert read_metric_values("micro_batches") == pytest.approx(expected, rel=1e-4)
    assert read_metric_values("two_processes") == pytest.approx(expected, rel=1e-4)


def test_several_nets_accept_micro_batches_with_a_custom_task():
    write_fraud_table(row_count=100)
    write_table_config(task="distributed_code.FirstClassOnly")
    settings = ["model={type: tabular, nets: 2, hidden: [8], dropout: 0}", "optimizer.type=sgd", "train.num_passes=1"]
    run_training(*settings, save_dir="single")
    run_training(*settings, "train.micro_batch_size=20")
    torch.testing.assert_close(load_run_weights(), load_run_weights("single"))
