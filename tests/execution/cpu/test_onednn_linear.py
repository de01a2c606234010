from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from trainer_cli.execution import allowlist
from trainer_cli.execution.cpu import onednn_linear


def compute_outputs_and_gradients(layer, inputs):
    """Return the outputs, and first-order and second-order gradients."""
    outputs = layer(inputs).relu_()
    gradients = torch.autograd.grad(outputs.square().sum(), [inputs, *layer.parameters()], retain_graph=True)
    (input_gradient,) = torch.autograd.grad(outputs.square().sum(), inputs, create_graph=True)
    return outputs, gradients, torch.autograd.grad(input_gradient.square().sum(), layer.weight)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@given(st.lists(st.integers(1, 9), min_size=2, max_size=3), st.integers(1, 9), st.booleans())
def test_onednn_linear_matches_torch_on_noncontiguous_inputs(shape, out_features, has_bias):
    layer = nn.Linear(shape[-1], out_features, has_bias)
    inputs = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))).requires_grad_()
    expected = compute_outputs_and_gradients(layer, inputs)
    with (
        mock.patch.object(onednn_linear, "MIN_MULTIPLY_COUNT", 0),
        allowlist.override_calls({layer: partial(onednn_linear._call_linear, layer)}),
    ):
        assert onednn_linear._is_supported_call(layer, inputs)
        assert layer(inputs).grad_fn.name() in ("_LinearBackward", "ViewBackward0")
        torch.testing.assert_close(compute_outputs_and_gradients(layer, inputs), expected, rtol=1e-4, atol=1e-4)
    assert type(layer) is nn.Linear
