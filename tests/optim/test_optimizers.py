import copy

import pytest
import torch
from helpers import build_test_runner, load_run_weights, run_training
from simulated_cuda import simulate_cuda
from torch import nn

from trainer_cli import Model
from trainer_cli.optim import adam, muon, sgd

OPTIMIZER_PAIRS = {
    "sgd": (sgd.Sgd, torch.optim.SGD, {"lr": 0.1, "momentum": 0.5}),
    "adam": (adam.Adam, torch.optim.Adam, {"lr": 0.1}),
}
MUON_SHAPES = [(16, 16), (16, 64), (96, 32), (8, 4, 3, 3)]


def test_adamw_decays_only_matrices():
    module = nn.Sequential(nn.Linear(3, 3), nn.GroupNorm(1, 3))
    module.register_parameter("gain", nn.Parameter(torch.ones(3)))
    model = Model(module, optimizer={"type": "adamw", "lr": 0.1, "weight_decay": 0.5})
    initial_weights = model.weights()
    model.apply_gradients({name: torch.zeros_like(tensor) for name, tensor in initial_weights.items()})
    torch.testing.assert_close(model.weights(), initial_weights | {"0.weight": initial_weights["0.weight"] * 0.95})


def test_parameter_group_overrides_optimizer_options(mlp_config):
    initial_weights = copy.deepcopy(build_test_runner().model.state_dict())
    run_training("optimizer.groups=[{match: head.*, lr: 0}]")
    unchanged_names = {name for name, tensor in load_run_weights().items() if tensor.equal(initial_weights[name])}
    assert unchanged_names == {"head.weight", "head.bias"}


def test_misspelled_group_pattern_gets_a_suggestion(cli, mlp_config):
    assert "'head.*'" in cli("train", "optimizer.groups=[{match: haed.*, lr: 0}]", code=2).err


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.complex64, "sparse"])
@pytest.mark.parametrize("name", OPTIMIZER_PAIRS)
def test_built_in_optimizer_matches_torch_for_every_parameter_type(dtype, name):
    values = torch.linspace(1, 2, 1000).view(10, 100).to(torch.float32 if dtype == "sparse" else dtype)
    actual = nn.Parameter(values.clone())
    expected = nn.Parameter(values.clone())
    built_in_class, reference_class, options = OPTIMIZER_PAIRS[name]
    optimizers = [built_in_class([{"params": [actual]}], **options), reference_class([expected], **options)]
    for _ in range(3):
        expected.grad = values * (1 + 1j if values.is_complex() else 1)
        actual.grad = expected.grad.to_sparse() if dtype == "sparse" else expected.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0.03 if values.itemsize == 2 else 1e-5)


def test_adamw_accepts_a_group_from_a_generator():
    optimizer = adam.AdamW(nn.Linear(2, 2).parameters())
    layer = nn.Linear(2, 2)
    optimizer.add_param_group({"params": layer.parameters()})
    assert [group["params"] for group in optimizer.param_groups[2:]] == [[layer.weight], [layer.bias]]


def test_update_count_is_restored_on_resume(mlp_config):
    run_training("train.max_steps=4")
    assert run_training().optimizer.update_count == 9


@pytest.mark.parametrize("shape", MUON_SHAPES)
@pytest.mark.parametrize("rank", [1, 3, 8])
def test_muon_maps_singular_values_by_its_polynomial(shape, rank):
    torch.manual_seed(rank)
    parameter = nn.Parameter(torch.zeros(shape))
    row_count, column_count = parameter.flatten(1).shape
    gradient = torch.randn(row_count, rank) * torch.logspace(0, -3, rank) @ torch.randn(rank, column_count)
    parameter.grad = gradient.view(shape)
    muon.Muon([parameter], lr=1.0).step()
    left_vectors, values, right_vectors = torch.linalg.svd(gradient.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    actual = parameter.detach().flatten(1).double() / (-0.2 * max(row_count, column_count) ** 0.5)
    torch.testing.assert_close(actual, left_vectors * values @ right_vectors, rtol=0, atol=0.003)


@pytest.mark.parametrize("shape", MUON_SHAPES[:3])
def test_batched_orthogonalization_matches_single_matrices(shape):
    scales = torch.tensor([1e-3, 1.0, 50.0]).view(3, 1, 1)
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0)) * scales
    expected = torch.stack([muon.orthogonalize_matrices(matrix) for matrix in matrices])
    torch.testing.assert_close(muon.orthogonalize_matrices(matrices), expected, rtol=0, atol=1e-4)


def build_muon_parameters(device):
    generator = torch.Generator().manual_seed(0)
    parameters = []
    for shape in MUON_SHAPES * 2:
        parameters.append(nn.Parameter(torch.zeros(shape, device=device)))
        parameters[-1].grad = torch.randn(shape, generator=generator).to(device)
    return parameters


def test_muon_on_a_device_batches_equal_shapes_and_matches_cpu(monkeypatch):
    expected_parameters = build_muon_parameters("cpu")
    muon.Muon(expected_parameters, lr=0.1).update()
    orthogonalize_matrices = muon.orthogonalize_matrices
    batch_shapes = set()

    def record_batch_shape(matrices):
        batch_shapes.add(matrices.shape[:-2])
        return orthogonalize_matrices(matrices)

    monkeypatch.setattr(muon, "orthogonalize_matrices", record_batch_shape)
    with simulate_cuda():
        parameters = build_muon_parameters("cuda")
        muon.Muon(parameters, lr=0.1).update(torch.zeros((), device="cuda"))
        actual_parameters = [parameter.cpu() for parameter in parameters]
    assert batch_shapes == {(2,)}
    for actual, expected in zip(actual_parameters, expected_parameters, strict=True):
        assert (actual - expected).norm() < 0.1 * expected.norm()


def test_skipped_muon_update_on_a_device_preserves_parameters_and_momentum():
    with simulate_cuda():
        parameters = build_muon_parameters("cuda")
        optimizer = muon.Muon(parameters, lr=0.1)
        optimizer.update()
        tensors = [*parameters, *(state["momentum_buffer"] for state in optimizer.state.values())]
        expected = [tensor.cpu() for tensor in tensors]
        for parameter in parameters:
            parameter.grad.fill_(torch.nan)
        optimizer.update(torch.ones((), device="cuda"))
        actual = [tensor.cpu() for tensor in tensors]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
