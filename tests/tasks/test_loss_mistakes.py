"""Models and losses that run in plain PyTorch, but train the wrong objective."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

from trainer_cli import InputError, Model, Task

BATCH_SIZE = 8
INPUTS = torch.linspace(-1, 1, 4 * BATCH_SIZE).view(BATCH_SIZE, 4)
TARGETS = INPUTS.sum(1)


def train_with_loss(compute_loss):
    class CustomTask(Task):
        def loss(self, outputs, batch):
            return compute_loss(outputs, batch["target"])

    Model(nn.Linear(4, 1), task=CustomTask()).train(1, (INPUTS, TARGETS), batch_size=BATCH_SIZE)


@pytest.mark.filterwarnings("ignore:Using a target size")
@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda outputs, targets: (outputs - targets).square().mean(),
        lambda outputs, targets: functional.l1_loss(outputs, targets),
        lambda outputs, targets: (outputs[:, :, None].expand(-1, 1, 3) * targets[:, None].expand(-1, 3)).mean(),
    ],
)
def test_loss_that_broadcasts_over_the_batch_raises_error(compute_loss):
    with pytest.raises(InputError, match=r"test_loss_mistakes.py, line \d+ broadcasts the shapes \(8, 1"):
        train_with_loss(compute_loss)


@pytest.mark.parametrize(
    "compute_loss",
    [
        lambda outputs, targets: (outputs - targets[None]).square().mean(),
        lambda outputs, targets: (outputs - torch.linspace(0, 1, BATCH_SIZE)).square().mean(),
    ],
)
def test_intended_broadcast_is_accepted(compute_loss):
    train_with_loss(compute_loss)


@pytest.mark.parametrize(
    ("layers", "name"),
    [([nn.Linear(4, 2), nn.Softmax(1)], "softmax"), ([nn.Linear(4, 1), nn.Sigmoid(), nn.Flatten(0)], "sigmoid")],
)
def test_probabilities_instead_of_logits_raise_error(layers, name):
    with pytest.raises(InputError, match=f"ends in a {name}"):
        Model(nn.Sequential(*layers)).train(1, (INPUTS, (TARGETS > 0).long()))


def test_probabilities_raise_error_with_custom_loss():
    task = {"type": "classification", "loss": "torch.nn.MultiMarginLoss"}
    with pytest.raises(InputError, match="ends in a softmax"):
        Model(nn.Sequential(nn.Linear(4, 2), nn.Softmax(1)), task=task).train(1, (INPUTS, (TARGETS > 0).long()))


class SequenceModel(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, inputs):
        outputs = self.layer(inputs.view(-1, 2, 2))
        return (outputs[0] if isinstance(outputs, tuple) else outputs).mean((1, 2))


SEQUENCE_LAYERS = [partial(nn.LSTM, 2, 2), partial(nn.GRU, 2, 2), partial(nn.TransformerEncoderLayer, 2, 1, 2)]


@pytest.mark.parametrize("build_layer", SEQUENCE_LAYERS)
def test_batch_axis_used_as_time_axis_raises_error(build_layer):
    with pytest.raises(InputError, match="batch_first=True"):
        Model(SequenceModel(build_layer()), task="regression").train(1, (INPUTS, TARGETS))


@pytest.mark.parametrize("build_layer", SEQUENCE_LAYERS)
def test_batch_first_layer_is_accepted(build_layer):
    Model(SequenceModel(build_layer(batch_first=True)), task="regression").train(1, (INPUTS, TARGETS))


class Probe(nn.Module):
    """Applies `transform(self, hidden)` between two layers, with `weights` as a plain attribute."""

    def __init__(self, transform, weights=None):
        super().__init__()
        self.body = nn.Linear(4, 4)
        self.head = nn.Linear(4, 2)
        self.transform = transform
        self.weights = weights

    def forward(self, inputs):
        return self.head(self.transform(self, self.body(inputs)))


def train_probe(transform, weights=None, **options):
    Model(Probe(transform, weights), **options).train(1, (INPUTS, (TARGETS > 0).long()))


@pytest.mark.parametrize(
    ("transform", "weights", "name"),
    [
        (lambda model, hidden: model.weights[0](hidden), [nn.Linear(4, 4)], "Probe.weights"),
        (lambda model, hidden: model.weights["a"][0](hidden), {"a": (nn.Linear(4, 4),)}, "Probe.weights"),
        (lambda model, hidden: hidden * model.weights, torch.ones(4, requires_grad=True), "Probe.weights"),
        (lambda model, hidden: nn.Linear(4, 4)(hidden), None, "created in `forward`"),
    ],
)
def test_unregistered_weights_raise_error_until_allowed(transform, weights, name):
    with pytest.raises(InputError, match=rf"{name}.*train.allow: \[unregistered_weights\]"):
        train_probe(transform, weights)
    train_probe(transform, weights, allow=["unregistered_weights"])


def test_unregistered_teacher_outside_the_graph_is_accepted():
    train_probe(lambda model, hidden: hidden + model.weights[0](hidden).detach(), [nn.Linear(4, 4)])


@pytest.mark.parametrize(
    "transform",
    [
        lambda model, hidden: functional.dropout(hidden),
        lambda model, hidden: nn.Dropout1d()(hidden),
        lambda model, hidden: torch.dropout(hidden, 0.5, True),
        lambda model, hidden: functional.scaled_dot_product_attention(*[hidden[:, None]] * 3, dropout_p=0.1)[:, 0],
    ],
)
def test_dropout_in_evaluation_mode_raises_error_until_allowed(transform):
    with pytest.raises(InputError, match=r"train.allow: \[evaluation_dropout\]"):
        train_probe(transform)
    train_probe(transform, allow=["evaluation_dropout"])


def test_dropout_that_follows_the_mode_is_accepted():
    train_probe(lambda model, hidden: functional.dropout(hidden, training=model.training))


@pytest.mark.parametrize(
    "transform",
    [
        lambda model, hidden: (hidden - hidden.mean(0)) / hidden.std(0),
        lambda model, hidden: hidden / hidden.norm(),
        lambda model, hidden: hidden - hidden.amin(0),
        lambda model, hidden: functional.batch_norm(hidden, None, None, training=True),
    ],
)
def test_batch_statistics_in_evaluation_mode_raise_error_until_allowed(transform):
    with pytest.raises(InputError, match=r"train.allow: \[batch_dependence\]"):
        train_probe(transform)
    train_probe(transform, allow=["batch_dependence"])


@pytest.mark.parametrize(
    "transform",
    [
        lambda model, hidden: hidden - hidden.mean(0) if model.training else hidden,
        lambda model, hidden: hidden + 1e-6 * hidden.sum(0),
        lambda model, hidden: hidden + torch.randn_like(hidden),
        lambda model, hidden: hidden + torch.randn(hidden.shape, generator=model.weights),
    ],
)
def test_rounding_noise_and_training_statistics_are_not_batch_dependence(transform):
    train_probe(transform, torch.Generator().manual_seed(0))


def test_model_that_trims_padding_is_not_batch_dependent():
    class TrimmingModel(nn.Embedding):
        def forward(self, tokens):
            return super().forward(tokens[:, : tokens.count_nonzero(1).max()]).mean(1)

    tokens = torch.ones(8, 9, dtype=torch.long).tril()
    Model(TrimmingModel(2, 2)).train(1, (tokens, torch.arange(8) % 2))


def test_softmax_over_the_batch_raises_error():
    with pytest.raises(InputError, match="along the batch axis"):
        train_probe(lambda model, hidden: hidden.softmax(0))


class DetachedModel(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 5), nn.Linear(5, 3))

    def forward(self, inputs):
        return self[1](functional.dropout(self[0](inputs).detach()))


def test_parameters_without_gradients_are_listed(cli, mlp_config):
    command = ["train", f"model={__name__}.DetachedModel", "--num-passes=1"]
    assert "dropout in evaluation mode" in cli(*command, code=2).err
    assert "no gradient for 0.weight, 0.bias" in cli(*command, "train.allow=[evaluation_dropout]").err
