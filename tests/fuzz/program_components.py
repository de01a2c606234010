"""The user code of a generated program: a model, a task, two optimizers and a hook, configured by its seed."""

import copy
import pickle
from collections import deque

import torch
from programs import Program
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

from trainer_cli import Hook, Task

_FEATURES_WITH_EXTRA_PARAMETERS = {"shared_layer", "late_layer", "per_sample_gradients", "inner_autocast", "data_write"}


class DoubledRelu(torch.autograd.Function):
    @staticmethod
    def forward(context, values):
        context.save_for_backward(values)
        return values.relu() * 2

    @staticmethod
    def backward(context, gradient):
        (values,) = context.saved_tensors
        return (gradient.view(-1) * (values.view(-1) > 0) * 2).view_as(gradient)


def build_stage(program, in_channels, out_channels):
    layers = [nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=not program.has_batch_norm)]
    if program.has_batch_norm:
        layers.append(nn.BatchNorm2d(out_channels))
    layers += [nn.ReLU(inplace=program.seed % 2 == 0), nn.MaxPool2d(2)]
    return nn.Sequential(nn.Sequential(*layers)) if program.has_nested_blocks else nn.Sequential(*layers)


def find_layer(parent, layer_class):
    return next((module for module in parent.modules() if isinstance(module, layer_class)), None)


def list_parameters(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def halve_output(module, inputs, output):
    return output * 0.5


def shift_by_first_element(gradient):
    """`view` raises an error unless `gradient` is contiguous."""
    return gradient + 0.01 * gradient.view(-1)[0]


def halve_gradient(parameter):
    parameter.grad.mul_(0.5)


def halve_all_gradients(optimizer, args, kwargs):
    for parameter in list_parameters(optimizer):
        if parameter.grad is not None:
            halve_gradient(parameter)


class Net(nn.Module):
    def __init__(self, seed: int):
        super().__init__()
        program = Program.from_seed(seed)
        self.features = program.model_features
        self.trigger_step = program.trigger_step
        self.step_count = 0
        self.temperature = 1.0
        self.body = build_stage(program, 2, 4).requires_grad_(not program.freezes_body)
        self.mixer = nn.Conv2d(4, 4, 1)
        self.top = build_stage(program, 4, 6)
        self.hidden = nn.Linear(24, 8)
        self.late = nn.Linear(8, 8)
        self.head = nn.Linear(8, 3)
        self.center = nn.Parameter(torch.zeros(8), requires_grad=False)
        # The optimizers' fast path requires a gradient for every parameter.
        if seed % 3 and not self.features & _FEATURES_WITH_EXTRA_PARAMETERS:
            del self.late, self.center
            self.late = nn.Identity()
            self.center = 0.0
        self.register_buffer("mean", torch.zeros(8))
        self.recent_means = deque(maxlen=2)
        self.noise_generator = torch.Generator().manual_seed(seed)
        self.counts_steps = bool(self.features & {"counter", "unfreeze", "late_layer", "decay_weight"})
        if "forward_hook" in self.features:
            find_layer(self.body, nn.ReLU).register_forward_hook(self.store_relu_output)
        if "linear_hook" in self.features:
            self.hidden.register_forward_hook(halve_output)
        if "patched_forward" in self.features:
            find_layer(self.body, nn.ReLU).forward = torch.tanh
        if "backward_hook" in self.features:
            self.mixer.register_full_backward_pre_hook(lambda _, gradients: (shift_by_first_element(gradients[0]),))
        if "gradient_hook" in self.features:
            self.mixer.weight.register_hook(shift_by_first_element)
            next(self.top.parameters()).register_hook(shift_by_first_element)
        if "negative_scale" in self.features and program.has_batch_norm:
            find_layer(self.top, nn.BatchNorm2d).weight.data[0] = -1

    def store_relu_output(self, module, inputs, output):
        self.relu_output = output

    def forward(self, images):
        features = self.features
        if self.counts_steps:
            self.step_count += self.training
        is_triggered = self.step_count > self.trigger_step
        if "unfreeze" in features and is_triggered:
            self.body.requires_grad_(True)
        if "decay_weight" in features and is_triggered and self.training:
            next(self.body.parameters()).data.mul_(0.8)
        values = self.hidden(self.transform_images(images).view(len(images), -1))
        if "forward_hook" in features:
            values = values + self.relu_output.view(len(images), -1)[:, 5:13]
        return self.head(self.transform_vectors(values, is_triggered).tanh()) / self.temperature

    def transform_images(self, images):
        features = self.features
        if "iterate_layers" in features:
            for layer in self.body:
                images = layer(images) * 1.1
        else:
            images = self.body(images)
        activations = self.mixer(images)
        if "residual" in features:
            activations += images
        if "gate" in features:
            activations = activations * activations.mean((2, 3), keepdim=True).sigmoid()
        if "write_through_view" in features:
            activations.view(len(activations), -1)[:, :9] = 0
        if "read_strides" in features:
            activations = activations * (activations.stride(1) / 16)
        if "activation_hook" in features and activations.requires_grad:
            activations.register_hook(shift_by_first_element)
        if "custom_function" in features:
            activations = DoubledRelu.apply(activations)
        if "dropout_on_images" in features:
            activations = functional.dropout(activations, 0.3, self.training)
        if "store_activations" in features:
            self.activations = activations
        if "checkpoint" in features and find_layer(self.top, nn.BatchNorm2d) is None:
            return checkpoint(self.top, activations, use_reentrant=False)
        pooled_activations = self.top(activations)
        return pooled_activations.mul_(1.5) if "in_place_after_pool" in features else pooled_activations

    def transform_vectors(self, values, is_triggered):
        features = self.features
        if "shared_layer" in features:
            values = self.late(self.late(values).relu_())
        if "late_layer" in features and is_triggered:
            values = values + self.late(values)
        if "per_sample_gradients" in features:
            values = values + torch.func.vmap(torch.func.grad(lambda row: self.late(row[None]).tanh().sum()))(values)
        if "inner_autocast" in features:
            with torch.autocast("cpu"):
                values = values * self.late(values).itemsize / 2
        if "counter" in features:
            values = values / (1 + 0.1 * self.step_count)
        if self.training:
            if "reassigned_buffer" in features:
                self.mean = 0.5 * self.mean + 0.5 * values.detach().mean(0)
            if "data_write" in features:
                self.center.data.lerp_(values.detach().mean(0), 0.3)
            if "queue" in features:
                self.recent_means.append(values.detach().mean())
            if "custom_generator" in features:
                values = values + torch.rand(8, generator=self.noise_generator).to(values)
        return values - self.mean - self.center + sum(self.recent_means)


class CustomTask(Task):
    target_kind = "classes"

    def __init__(self, seed: int):
        self.variant = Program.from_seed(seed).task
        self.call_count = 0
        if self.variant == "learned_temperature":
            self.scale = nn.Parameter(torch.ones(()))

    def forward(self, model, batch):
        if self.variant != "gradient_penalty" or not model.training:
            return model(batch["input"]), 0.0, model
        images = batch["input"].clone().requires_grad_()
        logits = model(images)
        (gradient,) = torch.autograd.grad(logits[:, 0].sum(), images, create_graph=True)
        penalty = 5 * gradient.view(len(gradient), -1).square().sum(1).mean()
        return logits, penalty, model

    def loss(self, outputs, batch):
        logits, penalty, model = outputs
        if self.variant == "annealed":
            self.call_count += model.training
            penalty = self.call_count / 9 * logits.square().mean()
        if self.variant == "reads_step":
            penalty = (self.step / 9 + self.epoch) * logits.square().mean()
        if self.variant == "learned_temperature":
            logits = logits * self.scale
        if hasattr(model, "activations"):
            penalty = penalty + model.activations.view(len(logits), -1)[:, 3].square().mean()
        return {"loss": functional.cross_entropy(logits, batch["target"]) + penalty, "penalty": penalty}


class CompositeOptimizer(torch.optim.Optimizer):
    """Keeps its state in two inner optimizers, and serializes it with a custom `state_dict`."""

    def __init__(self, params, lr: float):
        super().__init__(params, {"lr": lr})
        parameters = list_parameters(self)
        self.inner_optimizers = [
            torch.optim.SGD(parameters[::2], lr, 0.5),
            torch.optim.Adam(parameters[1::2], lr / 5, eps=1e-2),
        ]

    def step(self, closure=None):
        for optimizer in self.inner_optimizers:
            optimizer.step()

    def state_dict(self):
        return {"inner": [optimizer.state_dict() for optimizer in self.inner_optimizers]}

    def load_state_dict(self, state):
        for optimizer, inner_state in zip(self.inner_optimizers, state["inner"], strict=True):
            optimizer.load_state_dict(inner_state)


class RowNormalizedSgd(torch.optim.Optimizer):
    """Takes views of gradients, calls its closure, and counts its steps in an attribute."""

    def __init__(self, params, lr: float):
        super().__init__(params, {"lr": lr})
        self.step_count = 0

    def step(self, closure=None):
        if closure:
            closure()
        self.step_count += 1
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                rows = parameter.grad.view(len(parameter) if parameter.ndim else 1, -1)
                direction = rows / (1 + rows.norm(dim=1, keepdim=True))
                parameter.data.sub_(direction.view_as(parameter), alpha=group["lr"] / self.step_count**0.5)


class MutatingHook(Hook):
    def __init__(self, seed: int):
        program = Program.from_seed(seed)
        self.features = program.hook_features
        self.trigger_step = program.trigger_step
        self.step_count = 0
        self.has_constant_schedule = program.schedule == "constant"

    def before_train_epoch(self, runner):
        model = runner.model
        if "new_head" in self.features and runner.epoch == 1:
            model.head = nn.Linear(8, 3)
            runner.optimizer.add_param_group({"params": [model.head.weight]})
            runner.optimizer.add_param_group({"params": [model.head.bias], "weight_decay": 0})
        if "temperature" in self.features:
            model.temperature = 1 + runner.epoch

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        is_triggered = self.step_count >= self.trigger_step
        if "change_input" in self.features and is_triggered:
            data_batch["input"] += 0.3
        if "norm_mode" in self.features:
            for module in runner.model.body.modules():
                module.training = is_triggered or not isinstance(module, nn.BatchNorm2d)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.step_count += 1
        model = runner.model
        if "flatten_parameters" in self.features:
            nn.utils.parameters_to_vector(model.top.parameters())
        if "copy_model" in self.features:
            for module_copy in (copy.deepcopy(model.top), pickle.loads(pickle.dumps(model.head))):
                assert all(type(module).__module__.startswith("torch.") for module in module_copy.modules())
                assert vars(module_copy).keys() <= {*vars(nn.Linear(1, 1))}
        if self.step_count == self.trigger_step:
            self.apply_mutations(model, runner.optimizer)

    def apply_mutations(self, model, optimizer):
        features = self.features
        first_conv = find_layer(model.body, nn.Conv2d)
        if "transposed_data" in features and "prune" not in features:  # torch cannot prune a transposed weight.
            model.hidden.weight.data = model.hidden.weight.data.T.contiguous().T
            model.head.weight.data = model.head.weight.data.T.contiguous().T
        if "prune" in features:
            prune.l1_unstructured(model.hidden, "weight", 0.3)
        if "edit_frozen" in features:
            first_conv.weight.data.add_(0.1)
        if "change_dilation" in features:
            first_conv.dilation = (2, 2)
            first_conv.padding = (2, 2)
        if "reset_moments" in features:
            optimizer.state.clear()
        if "step_hook" in features and type(optimizer) not in (RowNormalizedSgd, CompositeOptimizer):
            optimizer.register_step_pre_hook(halve_all_gradients)
        if "unfreeze" in features:
            model.body.requires_grad_(True)
        if "late_forward_hook" in features:
            first_conv.register_forward_hook(halve_output)
            find_layer(model.top, nn.ReLU).register_forward_hook(halve_output)
        if "late_gradient_hook" in features:
            model.head.bias.register_hook(shift_by_first_element)
            model.head.weight.register_post_accumulate_grad_hook(halve_gradient)
        if "replace_layer" in features:
            parent = model.body if len(model.body) > 1 else model.body[0]
            parent[-1] = nn.AvgPool2d(2)
        if "set_learning_rate" in features and self.has_constant_schedule:
            for group in optimizer.param_groups:
                group["lr"] *= 2
