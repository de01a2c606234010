import pytest
import torch
import user_code
from helpers import build_test_runner, load_run_weights
from reference import BatchRecorder
from torch import nn, optim


@pytest.mark.parametrize("model_name", ["ConvNet", "ViewWritingNet"])
def test_view_of_a_convolution_output_matches_eager_mode(stochastic_cnn_config, model_name):
    recorder = BatchRecorder()
    runner = build_test_runner(
        f"model={{type: user_code.{model_name}, view: true}}",
        "optimizer={type: sgd, schedule: constant, clip_norm: null}",
        hooks={"recorder": recorder},
    )
    reference = getattr(user_code, model_name)(view=True)
    reference.load_state_dict(runner.model.state_dict())
    runner.train()
    optimizer = optim.SGD(reference.parameters(), 0.01)
    for _, _, batch in recorder.replay():
        optimizer.zero_grad()
        nn.functional.cross_entropy(reference(batch["input"]), batch["target"]).backward()
        optimizer.step()
    assert "channels_last" in runner.plan.speedups
    torch.testing.assert_close(load_run_weights(), reference.state_dict())
    torch.testing.assert_close(runner.model.eval()(batch["input"]), reference.eval()(batch["input"]))
