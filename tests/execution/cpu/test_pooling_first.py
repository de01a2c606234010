import copy
from functools import partial

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from trainer_cli.execution import allowlist
from trainer_cli.execution.cpu import pooling_first


def enable_pooling_first(sequence):
    return allowlist.override_calls({sequence: partial(pooling_first._call_sequence, sequence)})


def run_forward_and_backward(model, inputs):
    """Return the outputs, gradients and buffers in fp32, and the name of the outputs' backward function."""
    outputs = model(inputs.requires_grad_())
    gradients = torch.autograd.grad(outputs.float().square().sum(), [inputs, *model.parameters()])
    return [tensor.float() for tensor in (outputs, *gradients, *model.buffers())], outputs.grad_fn.name()


@given(st.integers(2, 3), st.integers(1, 3), st.booleans(), st.sampled_from([1.0, -1.0]), st.booleans())
def test_pooling_before_batch_norm_matches_the_original_order(kernel_size, stride, training, first_weight, is_bf16):
    torch.manual_seed(0)
    norm = nn.BatchNorm2d(3)
    norm.weight.data = torch.tensor([first_weight, 0.5, 2])
    norm.bias.data = torch.randn(3)
    pool = nn.MaxPool2d(kernel_size, stride, 1, ceil_mode=True)
    reference = nn.Sequential(nn.Sequential(norm, nn.ReLU()), pool).train(training)
    model = copy.deepcopy(reference)
    # The values are distinct and exact in bf16, so that rounding selects no other pixel.
    images = ((torch.randperm(240) - 100) / 64).view(2, 3, 5, 8).to(memory_format=torch.channels_last)
    with enable_pooling_first(model):
        actual, backward_name = run_forward_and_backward(model, images.bfloat16() if is_bf16 else images.clone())
    expected, _ = run_forward_and_backward(reference, images)
    assert ("_NormReluPool" in backward_name) == (training and first_weight > 0)
    tolerance = 0.3 if is_bf16 else 1e-4
    torch.testing.assert_close(actual, expected, rtol=tolerance / 10, atol=tolerance)


def test_pooling_before_the_relu_of_a_convolution_is_bit_identical():
    model = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
    images = torch.randn(4, 2, 9, 9, generator=torch.Generator().manual_seed(0))
    expected, _ = run_forward_and_backward(model, images)
    with enable_pooling_first(model):
        actual, backward_name = run_forward_and_backward(model, images)
    assert "Threshold" in backward_name
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
