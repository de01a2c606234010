"""oneDNN is disabled only during a tiny run without convolutions."""

import pytest
import torch
from helpers import build_test_runner, load_run_weights, run_training

from trainer_cli import Hook

pytestmark = pytest.mark.usefixtures("image_array_config")
GELU_MLP = "model={type: mlp, hidden: [8], activation: gelu}"


class RecordOneDnnFlag(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.is_enabled = torch.backends.mkldnn.enabled


def test_tiny_mlp_trains_without_onednn_to_the_same_weights():
    hooks = {"native": RecordOneDnnFlag(), "onednn": RecordOneDnnFlag()}
    for name, hook in hooks.items():
        speedups = f"train.speedups={{native_kernels: {name == 'native'}}}"
        run_training(GELU_MLP, speedups, f"train.save_dir={name}", hooks={"record": hook})
        assert hook.is_enabled == (name == "onednn")
        assert torch.backends.mkldnn.enabled
    torch.testing.assert_close(load_run_weights("native"), load_run_weights("onednn"))


def test_convolutions_keep_onednn():
    plan = build_test_runner("model={type: cnn, channels: [2]}").plan
    assert "convolutional" in plan.disabled_reasons["native_kernels"]
