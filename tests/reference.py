"""A reference PyTorch training loop, which the trainer's results are compared with."""

from types import SimpleNamespace

import torch
from helpers import run_training

from trainer_cli import Hook


class BatchRecorder(Hook):
    """Records each training batch, with its epoch and the state of torch's generator."""

    observes_only = True

    def __init__(self):
        self.steps = []

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        batch_copy = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, data_batch)
        self.steps.append((runner.epoch, batch_idx, batch_copy, torch.get_rng_state()))

    def replay(self):
        for epoch, index, batch, generator_state in self.steps:
            torch.set_rng_state(generator_state)
            yield epoch, index, batch


def train_with_recorder(*settings, **options):
    recorder = BatchRecorder()
    return run_training(*settings, hooks={"recorder": recorder}, **options), recorder


def build_with_seed(factory):
    torch.manual_seed(0)
    return factory()


def run_reference_loop(recorder, model, optimizer, compute_loss, hook=None, after_step=lambda: None):
    """Train `model` on the recorded batches with eager PyTorch, and return its `state_dict`."""
    runner = SimpleNamespace(model=model, optimizer=optimizer)
    hook = hook or Hook()
    for runner.iter, (runner.epoch, index, batch) in enumerate(recorder.replay()):
        if index == 0:
            hook.before_train_epoch(runner)

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = compute_loss(batch)
            loss.backward()
            return loss

        if isinstance(optimizer, torch.optim.LBFGS):
            optimizer.step(closure)
        elif type(optimizer).__name__ == "SharpnessAware":
            closure()
            optimizer.step(closure)
        else:
            closure()
            optimizer.step()
        hook.after_train_iter(runner, index, batch)
        after_step()
    return model.state_dict()
