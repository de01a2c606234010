"""Mutation testing of the speed-ups' guards: removing any of them must make some program differ."""

import math
import pkgutil
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import torch
from plain_loops import generate_samples
from programs import Program
from suites import SUITES, run_program

from trainer_cli.execution.cpu import feature_cache

_EXECUTION = "trainer_cli.execution"
_CHANNELS_LAST = f"{_EXECUTION}.cpu.channels_last"


@dataclass(frozen=True)
class Guard:
    target: str  # The dotted path of the function that implements the guard.
    replacement: Callable  # It is called with the original function, followed by the call's arguments.
    suite_name: str = "default"
    likely_feature: str | None = None  # Programs with this feature run first, which only saves time.
    needs_compiled_step: bool = False

    def resolve_target(self):
        return pkgutil.resolve_name(self.target)

    def patch_target(self):
        original_function = self.resolve_target()
        return mock.patch(self.target, lambda *args, **kwargs: self.replacement(original_function, *args, **kwargs))


def _return_constant(value):
    return lambda *args, **kwargs: value


def _skip_trainer_hooks(register_hook, tensor, hook):
    return None if "trainer_cli" in hook.__module__ else register_hook(tensor, hook)


def _accept_dropout(preserves_layout, mode, function, *args):
    return function is torch.nn.functional.dropout or preserves_layout(mode, function, *args)


def _ignore_autocast(is_supported_call, *args):
    with torch.autocast("cpu", enabled=False):
        return is_supported_call(*args)


def _detach_gradients(compute_gradients, *args):
    return [None if gradient is None else gradient.detach() for gradient in compute_gradients(*args)]


def _ignore_changed_inputs(call_with_cache, cache, inputs):
    is_cached = all(digest in cache._row_by_digest for digest in feature_cache._digest_rows(inputs))
    if torch.is_grad_enabled() and not is_cached:
        inputs = generate_samples()["input"][: len(inputs)]
    return call_with_cache(cache, inputs)


def _ignore_layouts(compute_signature, parameters, gradients):
    return [gradient is None for gradient in gradients]


def _ignore_optimizer_settings(invalidate_if_changed, cache, settings):
    return invalidate_if_changed(cache, [])


_SKIP_CALL = _return_constant(None)
_SKIP_CONTEXT = _return_constant(nullcontext())
GUARDS = {
    "module hooks": Guard(f"{_EXECUTION}.allowlist.has_no_hooks", _return_constant(True)),
    "autograd mode": Guard(f"{_EXECUTION}.allowlist.is_default_autograd_mode", _return_constant(True)),
    "layout for unknown functions": Guard(f"{_CHANNELS_LAST}.ChannelsLastMode._restore_layout", _SKIP_CALL),
    "layout after the forward pass": Guard(f"{_CHANNELS_LAST}._count_baseline_references", _return_constant(math.inf)),
    "layout of gradients": Guard("torch.Tensor.register_hook", _skip_trainer_hooks),
    "custom autograd functions": Guard("torch._C._is_fwd_grad_enabled", _return_constant(True)),
    "layout-preserving functions": Guard(f"{_CHANNELS_LAST}.ChannelsLastMode._preserves_layout", _accept_dropout),
    "inner autocast": Guard(f"{_EXECUTION}.cpu.onednn_linear._is_supported_call", _ignore_autocast),
    "second-order pooling": Guard(
        f"{_EXECUTION}.cpu.norm_relu_pool._compute_differentiable_gradients", _detach_gradients
    ),
    "positive scales": Guard(f"{_EXECUTION}.cpu.norm_relu_pool._is_monotonic", _return_constant(True)),
    "in-place changes to outputs": Guard(
        f"{_EXECUTION}.cpu.pooling_first.apply_relu_saving_input",
        lambda original, values: torch.relu(values),
        likely_feature="in_place_after_pool",
    ),
    "changes to frozen layers": Guard(
        f"{_EXECUTION}.mutation_detection.LayerChangeDetector.passes_fast_identity_check", _return_constant(True)
    ),
    "writes through data": Guard("torch._C._is_cow_tensor", _return_constant(True)),
    "inputs of the frozen prefix": Guard(
        f"{_EXECUTION}.cpu.feature_cache.FeatureCache._call_with_cache",
        _ignore_changed_inputs,
        likely_feature="change_input",
    ),
    "layout for fused kernels": Guard(
        "trainer_cli.optim.fused._compute_layout_signature", _ignore_layouts, likely_feature="transposed_data"
    ),
    "edits to the optimizer state": Guard("trainer_cli.optim.fused.FusedOptimizer.detect_state_edits", _SKIP_CALL),
    "optimizer hooks": Guard("trainer_cli.optim.optimizer_wrapper.OptimizerWrapper.has_hooks", _return_constant(False)),
    "gradient hooks in a compiled step": Guard(
        f"{_EXECUTION}.compile.step.has_gradient_hooks",
        _return_constant(False),
        likely_feature="late_gradient_hook",
        needs_compiled_step=True,
    ),
    "restored attributes": Guard("trainer_cli.state.restorer.Restorer.restore_built_object", _SKIP_CALL),
    "buffers in a recomputation": Guard(
        f"{_EXECUTION}.activation_checkpointing._BufferPreserver", _SKIP_CONTEXT, "checkpointing"
    ),
    "side effects of the compiling step": Guard(
        f"{_EXECUTION}.trial_step.discard_side_effects", _SKIP_CONTEXT, "module_compile"
    ),
    "hooks in compiled modules": Guard(
        f"{_EXECUTION}.compile.modules.use_compiler_settings", _SKIP_CONTEXT, "module_compile", "late_forward_hook"
    ),
    "side effects of a capture": Guard(f"{_EXECUTION}.cuda_graph.capture._restore_state", _SKIP_CONTEXT, "cuda_graph"),
    "learning rate in a replay": Guard(
        f"{_EXECUTION}.cuda_graph.steps.GraphedStep._use_learning_rate_tensors", _SKIP_CONTEXT, "cuda_graph"
    ),
    "momentum in a replay": Guard(
        f"{_EXECUTION}.cuda_graph.cache.GraphCache._invalidate_if_changed", _ignore_optimizer_settings, "cuda_graph"
    ),
    "one graph for each bucket": Guard(
        f"{_EXECUTION}.cuda_graph.cache._compute_signature", _return_constant(()), "packing"
    ),
}


def _list_candidate_seeds(guard, seed_count):
    def is_missing_likely_feature(seed):
        program = Program.from_seed(seed)
        return guard.likely_feature not in program.model_features | program.hook_features

    suite = SUITES[guard.suite_name]
    if guard.needs_compiled_step:
        seeds = [seed for seed in range(10 * seed_count) if Program.from_seed(seed).compiles_step]
    elif guard.suite_name == "default":
        seeds = [seed for seed in range(seed_count) if not Program.from_seed(seed).compiles_step]
    else:
        seeds = suite.list_seeds(math.ceil(seed_count * suite.relative_count))
    return sorted(seeds, key=is_missing_likely_feature)


def find_detecting_program(guard_name, seed_count=3000):
    """Return the seed and the error of a program that fails without the guard and passes with it, or None."""
    guard = GUARDS[guard_name]
    for seed in _list_candidate_seeds(guard, seed_count):
        with guard.patch_target():
            _, error = run_program(guard.suite_name, seed)
        if error and not run_program(guard.suite_name, seed)[1]:
            return seed, error
    return None
