"""Overlapping windows are split by time, whichever source provides them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import build_test_runner

from trainer_cli.config.schema import TimeSplit
from trainer_cli.data.sources.arrays import ArraySource
from trainer_cli.data.sources.dataset import DatasetSource
from trainer_cli.errors import InputError

SERIES = np.random.default_rng(0).normal(size=(400, 3)).astype(np.float32)
ITEM_BUILDERS = {
    "tuple": lambda window, label: (torch.tensor(window), label),
    "channels_first": lambda window, label: (window.T, label),
    "mapping": lambda window, label: {"label": np.array([label]), "series": window[:, 0]},
    "several_inputs": lambda window, label: (window, len(window), label),
}


def build_dataset_source(items):
    flags = dict.fromkeys(("copy_items", "keep_raw_items", "needs_output_size", "needs_class_counts"), False)
    return DatasetSource(lambda: items, {}, **flags)


@pytest.mark.parametrize("layout", ITEM_BUILDERS)
@pytest.mark.parametrize("target_kind", ["numbers", "classes", "raw"])
@pytest.mark.parametrize("stride", [1, 4, 8])
def test_dataset_is_split_by_time_only_if_its_windows_overlap(layout, target_kind, stride):
    items = [ITEM_BUILDERS[layout](SERIES[index * stride :][:8], index % 2) for index in range(45)]
    method = build_dataset_source(items).choose_split(target_kind).method
    assert method == (TimeSplit(time="index") if stride < 8 else "random")


def test_run_validates_on_last_windows_of_dataset():
    Path("windows.py").write_text(
        "import torch\n\n\ndef build_windows():\n"
        "    series = torch.arange(58.0).sin()\n"
        "    return [(series[index : index + 8], series[index + 8, None]) for index in range(50)]\n"
    )
    Path("trainer.yaml").write_text(
        "imports: [windows.py]\ntask: regression\nmodel: mlp\n"
        "data: {train: {type: windows.build_windows}, val_fraction: 0.2}\n"
    )
    assert build_test_runner().val_dataloader.get_first_batch()["id"].tolist() == list(range(40, 50))


def test_windows_sorted_by_class_raise_error():
    windows = np.lib.stride_tricks.sliding_window_view(SERIES[:67, 0], 8)
    np.savez("mixed.npz", X=windows, y=np.arange(60) % 3)
    assert ArraySource(Path("mixed.npz")).choose_split("classes").method == TimeSplit(time="index")
    np.savez("sorted.npz", X=windows, y=np.arange(60) // 20)
    with pytest.raises(InputError, match=r"data\.split: stratified"):
        ArraySource(Path("sorted.npz")).choose_split("classes")
