import torch
from helpers import assert_same_run, load_run_weights, run_training

from trainer_cli import Hook


class ReferenceAverage(Hook):
    def before_train(self, runner):
        self.averages = {name: weight.clone() for name, weight in runner.model.state_dict().items()}

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        weights = runner.model.state_dict()
        self.averages = {name: 0.8 * self.averages[name] + 0.2 * weight for name, weight in weights.items()}


def test_zero_decay_matches_run_without_ema(stochastic_cnn_config):
    run_training(save_dir="reference")
    run_training("hooks.ema.decay=0")
    assert_same_run("run", "reference")


def test_checkpoint_contains_averaged_weights(mlp_config):
    reference = ReferenceAverage()
    runner = run_training("hooks.ema={decay: 0.8, warmup: false}", hooks={"reference": reference})
    torch.testing.assert_close(load_run_weights(), reference.averages)
    assert not runner.model.head.weight.allclose(load_run_weights()["head.weight"])


def test_average_tracks_reassigned_buffer(image_array_config):
    runner = run_training("model=research_code.BufferReplacingLinear", "hooks.ema.decay=0", "data.val_fraction=0.25")
    assert load_run_weights()["mean"].equal(runner.model.mean)
    assert runner.model.mean.mean() > 4
