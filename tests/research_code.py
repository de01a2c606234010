"""Research-style user code for test configs. The image models fit `helpers.write_image_array_config`."""

import copy
import csv
import itertools
import pickle
import random

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils.data import Dataset

from trainer_cli import Hook, Task


def build_conv_block(input_channels, output_channels, has_norm=True):
    norms = [nn.BatchNorm2d(output_channels)] if has_norm else []
    return nn.Sequential(nn.Conv2d(input_channels, output_channels, 3, padding=1), *norms, nn.ReLU(), nn.MaxPool2d(2))


class Cnn(nn.Module):
    def __init__(self, norm: bool = True):
        super().__init__()
        self.body = nn.Sequential(build_conv_block(3, 32, norm), build_conv_block(32, 16, norm))
        self.head = nn.Linear(256, 4)

    def forward(self, images):
        return self.head(self.body(images).flatten(1))


class InnerFeatures(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Flatten(), nn.Linear(768, 9), nn.Tanh(), nn.Linear(9, 2)).requires_grad_(False)
        self.head = nn.Linear(9, 4)
        self.activations = {}
        self.body[2].register_forward_hook(lambda layer, inputs, output: self.activations.update(inner=output))

    def forward(self, images):
        self.body(images)
        return self.head(self.activations["inner"])


class SelfUnfreezingNet(Cnn):
    def __init__(self):
        super().__init__(norm=False)
        self.body.requires_grad_(False)
        self.calls = 0

    def forward(self, images):
        self.calls += self.training
        self.body.requires_grad_(self.calls > 5)
        return super().forward(images)


class EmaCodebook(nn.Module):
    """A frozen parameter that tracks the mean input, and a buffer."""

    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.zeros(768), requires_grad=False)
        self.register_buffer("batches", torch.zeros(()))

    def forward(self, values):
        if self.training:
            self.batches += 1
            self.codes.data.lerp_(values.mean(0), 1 / self.batches)
        return values - self.codes


class EmaCodebookNet(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), EmaCodebook(), nn.Linear(768, 4))


class BufferReplacingLinear(nn.Linear):
    def __init__(self):
        super().__init__(768, 4)
        self.register_buffer("mean", torch.zeros(768))

    def forward(self, images):
        if self.training:
            self.mean = (self.mean + images.flatten(1).mean(0) + 5) / 2
        return super().forward(images.flatten(1) + 5 - self.mean)


class TeacherStudentNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.teacher = nn.Sequential(nn.Flatten(), nn.Dropout(0.5), nn.Linear(768, 4)).requires_grad_(False).eval()
        self.student = nn.Linear(4, 4)
        self.teachers_modes = set()

    def forward(self, images):
        self.teachers_modes.add(self.teacher[1].training)
        return self.student(self.teacher(images))


class TrainingOnlyLazyNet(nn.Linear):
    def __init__(self):
        super().__init__(768, 4)
        self.auxiliary = nn.LazyLinear(4)

    def forward(self, images):
        return super().forward(images.flatten(1)) + (self.auxiliary(images.flatten(1)) if self.training else 0)


class SparseBag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.EmbeddingBag(50, 4, sparse=True)

    def forward(self, images):
        return self.table((images[:, 0, 0].abs() * 9).long().clamp(max=49))


class WeightNormed(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Flatten(), nn.utils.weight_norm(nn.Linear(768, 4)))


class ClassificationTask(Task):
    target_kind = "classes"

    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs, batch["target"])


class GradientPenalty(ClassificationTask):
    def forward(self, model, batch):
        return model(batch["input"].requires_grad_())

    def loss(self, outputs, batch):
        (input_gradient,) = torch.autograd.grad(outputs[:, 0].sum(), batch["input"], create_graph=True)
        return super().loss(outputs, batch) + input_gradient.square().sum((1, 2, 3)).mean()


class FixedBatch(ClassificationTask):
    def loss(self, outputs, batch):
        return (functional.cross_entropy(outputs, batch["target"], reduction="none") @ torch.ones(16)) / 16


class LearnedTemperatureTask(ClassificationTask):
    def __init__(self):
        self.scale = nn.Parameter(torch.ones(()))

    def loss(self, outputs, batch):
        return super().loss(outputs * self.scale, batch)


class AnnealedPenaltyTask(ClassificationTask):
    def __init__(self):
        self.history = []
        self.noise = random.Random(1)

    def loss(self, outputs, batch):
        if torch.is_grad_enabled():
            self.history.append(self.noise.random())
        output_penalty = outputs.square().mean()
        return {
            "loss": super().loss(outputs, batch) + sum(self.history) / 99 * output_penalty,
            "size": output_penalty,
            "step_seen": self.step,
        }


class Contrastive(Task):
    def loss(self, outputs, batch):
        return functional.cross_entropy(outputs @ outputs.T / 50, torch.arange(len(outputs)))


class DeclaredContrastive(Contrastive):
    mixes_samples = True


class GatheredContrastive(DeclaredContrastive):
    def __init__(self):
        self.scale = nn.Parameter(torch.ones(()))

    def loss(self, outputs, batch):
        return super().loss(self.gather(outputs) * self.scale, batch)


class NoisyLogitsTask(ClassificationTask):
    def loss(self, outputs, batch):
        return super().loss(outputs + 3 * torch.randn_like(outputs), batch)


class GanNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Linear(3, 5)
        self.discriminator = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 1))

    def forward(self, values):
        return self.discriminator(values)


class AdversarialTask(Task):
    def training_step(self, model, batch, optimizers):
        real_samples = batch["input"]
        generated_samples = model.generator(real_samples[:, :3].sin())
        discriminator_loss = optimizers["d"].update(
            (functional.softplus(-model(real_samples)) + functional.softplus(model(generated_samples.detach()))).mean()
        )
        return {
            "loss": optimizers["g"].update(functional.softplus(-model(generated_samples)).mean()),
            "d_loss": discriminator_loss,
        }


class ClosureTask(Task):
    target_kind = "classes"

    def training_step(self, model, batch, optimizers):
        return optimizers["main"].update(lambda: functional.cross_entropy(model(batch["input"]), batch["target"]))


class SharpnessAware(torch.optim.SGD):
    """Perturbs the weights along the existing gradients, and calls the closure for new ones."""

    def step(self, closure=None):
        parameters = self.param_groups[0]["params"]
        perturbations = [0.05 * parameter.grad for parameter in parameters]
        for parameter, perturbation in zip(parameters, perturbations, strict=True):
            parameter.data.add_(perturbation)
        closure()
        for parameter, perturbation in zip(parameters, perturbations, strict=True):
            parameter.data.sub_(perturbation)
        super().step()


class CountingLoss:
    calls = 0

    def __call__(self, outputs, targets):
        self.calls += torch.is_grad_enabled()
        return functional.cross_entropy(outputs, targets) * (1 + 1 / (1 + self.calls))


class DriftingOp:
    def __init__(self):
        self.sample_counts = np.zeros(1)

    def __call__(self, sample):
        self.sample_counts += 1
        return sample | {"input": sample["input"] + float(self.sample_counts[0]) / 100}


def build_exponential_decay_schedule():
    factors = [1.0]

    def compute_factor(step):
        factors.append(factors[-1] * 0.9)
        return factors[-1]

    return compute_factor


def compute_inverse_decay(step):
    return 1 / (1 + step)


class Curriculum:
    """A sampler that yields 14 more samples in each epoch."""

    def __init__(self, data_source):
        self.sample_count = len(data_source)
        self.epoch_count = 0

    def __iter__(self):
        self.epoch_count += 1
        return iter(torch.randperm(self.sample_count)[: 14 * self.epoch_count].tolist())


class IteratorStateTask(ClassificationTask):
    def __init__(self):
        self.weights = itertools.cycle([1, 2])


class IteratorCreatingHook(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter == 4:
            self.numbers = itertools.count()


class DataAssignmentHook(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter != 3:
            return
        for parameter in runner.model.parameters():
            parameter.data = parameter.data.transpose(0, -1).contiguous().transpose(0, -1)


class ModelInspectionHook(Hook):
    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        for model in (runner.model, copy.deepcopy(runner.model), pickle.loads(pickle.dumps(runner.model))):
            assert [(type(module), *vars(module)) for module in model.modules()] == [
                (type(module), *vars(module)) for module in Cnn().modules()
            ]
        nn.utils.parameters_to_vector(runner.model.parameters())
        nn.utils.parameters_to_vector(parameter.grad for parameter in runner.model.parameters())


class HeadReplacementHook(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch == 1:
            runner.model.head = nn.Linear(256, 4)
            runner.optimizer.add_param_group({"params": list(runner.model.head.parameters())})


class PruningHook(Hook):
    def before_train_epoch(self, runner):
        if runner.epoch == 1:
            prune.l1_unstructured(runner.model.head, "weight", 0.5)


class MediaLoggingHook(Hook):
    observes_only = True

    def after_train_epoch(self, runner):
        runner.log_image("../weights", next(runner.model.parameters()))
        runner.log_text("notes/best", f"<b>pass {runner.epoch}</b>")


class Pairs(Dataset):
    """Each sample has two float64 inputs."""

    def __len__(self):
        return 24

    def __getitem__(self, index):
        return (np.full(3, index / 24), np.full(2, index % 3, float)), index % 3


class TwoInputs(nn.Bilinear):
    def __init__(self):
        super().__init__(3, 2, 3)


class Sequences(Dataset):
    def __len__(self):
        return 22

    def __getitem__(self, index):
        return torch.arange(1 + index % 7) + index % 3, index % 3


def pack_sequences(items):
    sequences, targets = zip(*items, strict=True)
    return nn.utils.rnn.pad_sequence(list(sequences), batch_first=True), torch.tensor(targets)


class Bag(nn.EmbeddingBag):
    def __init__(self):
        super().__init__(12, 3)


class Detections(Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        image = Image.new("RGB", (6, 4), (index * 20, 0, 255))
        return {
            "input": image,
            "boxes": torch.ones(1 + index % 3, 4),
            "caption": f"image {index}",
            "target": "ab"[index % 2],
        }


class Masks(Dataset):
    """Each mask is 7 where its image is bright, and 0 elsewhere."""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        image = torch.zeros(1, 8, 8)
        image[:, :4, : 2 + index % 4] = 1
        return image, (image[0] * 7).long()


class LossReturningLinear(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, features, labels):
        logits = super().forward(features)
        return Output(logits, 2 * functional.cross_entropy(logits, labels))


class Output:
    def __init__(self, logits, loss):
        self.logits = logits
        self.loss = loss


def build_hugging_face_dataset():
    import datasets

    rows = {"features": [[index / 9, index % 2] for index in range(20)], "label": [0, 1] * 10, "text": ["a"] * 20}
    return datasets.Dataset.from_dict(rows).class_encode_column("label")


class TensorRetainingHook(Hook):
    def before_train(self, runner):
        self.total = torch.zeros(3, device=runner.group.device)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.total = self.total + next(runner.model.parameters()).detach().flatten()[:3]

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


class MixedDtypeNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow = nn.Linear(5, 4)
        self.wide = nn.Linear(4, 3).double()

    def forward(self, values):
        return self.wide(self.narrow(values).double())


class Probability(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 1), nn.Sigmoid())


class ViewClippingHook(Hook):
    def before_train_epoch(self, runner):
        self.weights = [
            *(parameter.data for parameter in runner.model.parameters()),
            *runner.model.state_dict().values(),
        ]

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        for view in self.weights:
            view.copy_(view * 0.9)


class EpochScalingHook(Hook):
    def before_train_epoch(self, runner):
        self.scale = 1 / (runner.epoch + 2)
        self.handle = runner.model.head.register_forward_hook(lambda module, inputs, output: output * self.scale)

    def after_train_epoch(self, runner):
        self.handle.remove()

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class EpochWriterHook(Hook):
    def before_train_epoch(self, runner):
        self.file = (runner.work_dir / "steps.csv").open("a")
        self.writer = csv.writer(self.file)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.writer.writerow([runner.iter])
        self.serializable_values = slice(0, runner.iter), np.dtype("f4"), runner.config.optimizer

    def after_train_epoch(self, runner):
        self.file.close()


class Float32CastNet(nn.Linear):
    def __init__(self):
        super().__init__(5, 3)

    def forward(self, inputs):
        outputs = super().forward(inputs.float()).to(torch.float32)
        return outputs @ torch.eye(3, dtype=torch.float32)


class TensorItems(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.linspace(-1, index % 3 - 1, 5)


def stack_tensor_items(items):
    inputs = torch.stack(items)
    return {"input": inputs, "target": (inputs[:, -1] > 0).long()}
