"""User-defined tasks that use the optional methods of `Task`."""

from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from trainer_cli import HeadSpec, Hook, Task
from trainer_cli.utils.tensors import is_sharded


def build_teacher():
    """Return a model with dropout and batch norm, whose outputs would differ in training mode."""
    blocks = [nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Dropout(0.5)) for _ in range(2)]
    return nn.Sequential(*blocks, nn.Linear(5, 3))


def compute_distillation_loss(logits, teacher_logits):
    return functional.cross_entropy(logits, teacher_logits.softmax(1))


class Distillation(Task):
    """Each `prepare_batch` call appends its row count, the gradient mode and the sharding to `prepared-RANK.log`."""

    target_kind = "classes"

    def build_auxiliary_models(self):
        teacher = build_teacher()
        teacher.load_state_dict(torch.load("teacher.weights"))
        return {"teacher": teacher}

    def prepare_batch(self, model, batch):
        teacher = self.auxiliary_models["teacher"]
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        with Path(f"prepared-{rank}.log").open("a") as file:
            print(len(batch["input"]), torch.is_grad_enabled(), is_sharded(next(teacher.parameters())), file=file)
        return batch | {"teacher_logits": teacher(batch["input"])}

    def loss(self, outputs, batch):
        return compute_distillation_loss(outputs, batch["teacher_logits"])


class RandomNetworkDistillation(Task):
    """Its teacher has random weights, and it reads that teacher in the loss."""

    def build_auxiliary_models(self):
        return {"teacher": build_teacher()}

    @classmethod
    def get_head_spec(cls, data_spec):
        return HeadSpec(3)

    def loss(self, outputs, batch):
        return compute_distillation_loss(outputs, self.auxiliary_models["teacher"](batch["input"]))


class InvalidAuxiliaryModels(Distillation):
    def build_auxiliary_models(self):
        return build_teacher()


class GaussianRegression(Task):
    """The model predicts a mean and a log variance."""

    target_kind = "numbers"

    @classmethod
    def get_head_spec(cls, data_spec):
        return HeadSpec(output_size=2 * data_spec.num_outputs)

    def loss(self, outputs, batch):
        return functional.gaussian_nll_loss(outputs[:, 0], batch["target"].flatten().float(), outputs[:, 1].exp())


class MisspelledTargetKind(GaussianRegression):
    target_kind = "number"


class MarkerHook(Hook):
    observes_only = True

    def after_train(self, runner):
        Path("marker").touch()


class TaskWithDefaultHook(GaussianRegression):
    def build_default_hooks(self):
        return {"marker": MarkerHook()}
