"""The reference loops in eager PyTorch, and the optimizer settings that they share with the trainer's configs."""

import copy
import math
from functools import partial
from types import SimpleNamespace

import torch
from program_components import CompositeOptimizer, CustomTask, MutatingHook, Net, RowNormalizedSgd, list_parameters
from torch import nn
from torch.optim import lr_scheduler

EPOCH_COUNT = 3
STEPS_PER_EPOCH = 3
BATCH_SIZE = 6
LEARNING_RATE = 0.05
_MAX_GRADIENT_NORM = 0.5
# Each entry has the config and the equivalent factory. A large `eps` keeps rounding errors from being amplified.
_OPTIMIZERS = {
    "sgd": ({"type": "sgd", "momentum": 0.8}, partial(torch.optim.SGD, momentum=0.8)),
    "adam": ({"type": "adam", "eps": 0.1}, partial(torch.optim.Adam, eps=0.1)),
    "adamw": ({"type": "adamw", "eps": 0.1, "weight_decay": 0}, partial(torch.optim.Adam, eps=0.1)),
    "rmsprop": ({"type": "RMSprop", "eps": 0.3}, partial(torch.optim.RMSprop, eps=0.3)),
    "composite": ({"type": "program_components.CompositeOptimizer"}, CompositeOptimizer),
    "row_normalized": ({"type": "program_components.RowNormalizedSgd"}, RowNormalizedSgd),
}
_SCHEDULE_OPTIONS = {"StepLR": {"step_size": 4, "gamma": 0.5}, "OneCycleLR": {"max_lr": LEARNING_RATE}}


def build_optimizer_config(program):
    return {
        **_OPTIMIZERS[program.optimizer][0],
        "lr": LEARNING_RATE,
        "clip_norm": _MAX_GRADIENT_NORM if program.clips_gradients else None,
        "schedule": {"type": program.schedule, **_SCHEDULE_OPTIONS.get(program.schedule, {})},
    }


class _ScheduledOptimizer:
    """The equivalent of `build_optimizer_config(program)`. It first scales `parameters` by 1 + N(0, perturbation²)."""

    def __init__(self, program, parameters, step_count, perturbation):
        if perturbation:
            for parameter in parameters:
                parameter.data.mul_(1 + perturbation * torch.randn_like(parameter))
        self.optimizer = _OPTIMIZERS[program.optimizer][1](parameters, LEARNING_RATE)
        self._program = program
        self._step_count = step_count
        self._scheduler = None
        if program.schedule == "StepLR":
            self._scheduler = lr_scheduler.StepLR(self.optimizer, **_SCHEDULE_OPTIONS["StepLR"])
        elif program.schedule == "OneCycleLR":
            self._scheduler = lr_scheduler.OneCycleLR(self.optimizer, LEARNING_RATE, step_count)

    def start_step(self, step):
        self.optimizer.zero_grad()
        if self._program.schedule == "cosine":
            for group in self.optimizer.param_groups:
                group["lr"] = LEARNING_RATE * (1 + math.cos(math.pi * step / self._step_count)) / 2

    def update_parameters(self):
        if self._program.clips_gradients:
            nn.utils.clip_grad_norm_(list_parameters(self.optimizer), _MAX_GRADIENT_NORM)
        self.optimizer.step()
        if self._scheduler:
            self._scheduler.step()


def generate_samples():
    sample_count = STEPS_PER_EPOCH * BATCH_SIZE
    inputs = torch.randn(sample_count, 2, 8, 8, generator=torch.Generator().manual_seed(0))
    return {"input": inputs, "target": torch.arange(sample_count) % 3}


def _generate_batches():
    samples = generate_samples()
    start_indices = range(0, len(samples["input"]), BATCH_SIZE)
    return [
        {key: values[start : start + BATCH_SIZE].clone() for key, values in samples.items()} for start in start_indices
    ]


def collect_results(model, task, validation_loss):
    scale = getattr(task, "scale", torch.ones(())).detach()
    return {**model.state_dict(), "scale": scale, "validation_loss": torch.tensor(validation_loss)}


def train_user_program(program, rng_state, perturbation=0.0):
    """Train a `Program` without the trainer, starting from torch's `rng_state`. Return `collect_results` of it."""
    torch.manual_seed(program.seed)
    model = Net(program.seed)
    task = CustomTask(program.seed)
    parameters = [*model.parameters(), *(value for value in vars(task).values() if isinstance(value, nn.Parameter))]
    scheduled_optimizer = _ScheduledOptimizer(program, parameters, EPOCH_COUNT * STEPS_PER_EPOCH, perturbation)
    hook = MutatingHook(program.seed)
    runner = SimpleNamespace(model=model, optimizer=scheduled_optimizer.optimizer)
    torch.set_rng_state(rng_state)

    def compute_loss(batch):
        if program.task == "built_in":
            return nn.functional.cross_entropy(model(batch["input"]), batch["target"])
        return task.loss(task.forward(model, batch), batch)["loss"]

    task.step = 0
    for epoch in range(EPOCH_COUNT):
        runner.epoch = epoch
        task.epoch = epoch
        model.train()
        for module in model.modules():
            if isinstance(module, nn.BatchNorm2d) and not module.weight.requires_grad:
                module.eval()
        hook.before_train_epoch(runner)
        for index, batch in enumerate(_generate_batches()):
            scheduled_optimizer.start_step(task.step)
            hook.before_train_iter(runner, index, batch)
            compute_loss(batch).backward()
            scheduled_optimizer.update_parameters()
            hook.after_train_iter(runner, index, batch)
            task.step += 1
        task.epoch += 1
        with torch.no_grad():
            model.eval()
            validation_loss = torch.stack([compute_loss(batch) for batch in _generate_batches()]).mean()
    return collect_results(model, task, validation_loss.item())


def train_classifier(program, initial_model, recorder, perturbation=0.0):
    """Train a copy of `initial_model` on a `BatchRecorder`'s batches, and return its `state_dict`."""
    model = copy.deepcopy(initial_model).train()
    scheduled_optimizer = _ScheduledOptimizer(program, list(model.parameters()), len(recorder.steps), perturbation)
    for step, (_, _, batch) in enumerate(recorder.replay()):
        scheduled_optimizer.start_step(step)
        row_count = len(batch["target"])
        micro_batch_count = math.ceil(row_count / (program.micro_batch_size or row_count))
        for rows in torch.arange(row_count).tensor_split(micro_batch_count):
            loss = nn.functional.cross_entropy(model(batch["input"][rows]), batch["target"][rows])
            (loss * len(rows) / row_count).backward()
        scheduled_optimizer.update_parameters()
    return model.state_dict()
