import copy

import torch
from torch import nn

from trainer_cli import Hook


class EditBuiltIns(Hook):
    """Copy the built-in model at step 2, edit built-in objects, and let the copy's outputs decide the learning rate."""

    snapshot = None

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        if runner.iter == 1:
            self.snapshot = copy.deepcopy(runner.model).eval()
            runner.optimizer.param_groups[0]["weight_decay"] = 0.5
            for module in runner.model.modules():
                if isinstance(module, nn.Dropout):
                    module.p = 0.4
            if hasattr(runner.task, "dice_weight"):
                runner.task.dice_weight = 0.25
        if self.snapshot is not None:
            with torch.no_grad():
                runner.lr_scale = 1 / (1 + self.snapshot(data_batch["input"]).abs().mean().item())
