"""Running the frozen prefix of a model once for each sample, instead of once in each epoch.

Features are looked up by a digest of the values that the prefix receives, so it does not matter how user code has
changed the batch.
"""

import itertools
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast

import torch
import xxhash
from torch import Tensor, nn

from trainer_cli.data.batch import Batch
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.engine.plan import Plan
from trainer_cli.engine.step import StepFunction, StepOutputs
from trainer_cli.execution import allowlist
from trainer_cli.execution.cpu.frozen_prefix import (
    apply_stages,
    count_parameters,
    find_frozen_prefix,
    get_stages,
    iterate_layers,
)
from trainer_cli.execution.mutation_detection import LayerChangeDetector
from trainer_cli.execution.speedup import Speedup, Workload
from trainer_cli.state.snapshot import rollback_changes
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.randomness import fork_global_rngs
from trainer_cli.utils.tensors import view_as_bytes

MAX_CACHE_BYTES = 2 * 2**30
# The limits for a batch while the cache is filled.
_FILL_BATCH_VALUES = 2**21
_MAX_FILL_BATCH_SIZE = 1024


@declare_capabilities(Capability.BUILT_IN)
class FeatureCache(Speedup):
    """Caches the output of a model's frozen prefix.

    `state` contains the name of the `module`, the number of cached `stages`, their input `shape` and `digest`.
    """

    def __init__(self, name: str, workload: Workload) -> None:
        super().__init__(name, workload)
        self._row_by_digest: dict[bytes, int] = {}
        self._features: Tensor | None = None
        self._change_detector: LayerChangeDetector | None = None

    def why_not(self) -> str | None:
        if all(parameter.requires_grad for parameter in self.model.parameters()) and self.workload.step:
            return "no parameter is frozen"
        reason = find_cache_unsupported_reason(self.workload) or allowlist.check_override_support()
        return reason or self._select_prefix()

    def wrap_step(self, run_step: StepFunction) -> StepFunction:
        def fill_cache_and_step(batch: Batch, global_size: int) -> StepOutputs:
            if self._features is None and self.is_enabled and self._verify_prefix_unchanged():
                self._fill_cache()
            return run_step(batch, global_size)

        return fill_cache_and_step

    def create_forward_context(self) -> AbstractContextManager[None]:
        return allowlist.override_calls({} if self._features is None else {self._module: self._call_with_cache})

    def _select_prefix(self) -> str | None:
        """Store the module that receives the batch's input and has the largest frozen prefix, or return a reason."""
        batch = self.workload.loaders["train"].get_first_batch(2)
        if not isinstance(batch.get("input"), Tensor):
            return "the input is not one tensor"
        candidates = self._find_candidates(batch)
        if not candidates:
            return "no nn.Sequential that receives the input starts with allowlisted, frozen layers whose features fit"
        _, state = max(candidates, key=lambda candidate: (candidate[0], -len(candidate[1]["module"])))
        self.state.update(state)
        return None

    def _find_candidates(self, batch: Batch) -> list[tuple[int, dict[str, Any]]]:
        """Run the model on `batch`. Return the parameter count and the `state` of each prefix that can be cached."""
        forward_pass = self.workload.forward_pass
        batch_digests = _digest_rows(batch["input"])
        candidates = []

        def inspect_call(name: str, module: nn.Module, *arguments: Any, **keywords: Any) -> Any:
            inputs = _get_cacheable_input(arguments, keywords)
            prefix = find_frozen_prefix(module)
            if inputs is not None and _digest_rows(inputs) == batch_digests and count_parameters(prefix):
                row_bytes = apply_stages(prefix, inputs.clone())[0].nbytes
                if row_bytes * self._count_samples() <= MAX_CACHE_BYTES:
                    state = {"module": name, "stages": len(prefix), "shape": list(inputs.shape[1:])}
                    candidates.append((count_parameters(prefix), state))
            return module._call_impl(*arguments, **keywords)

        modules = self.model.named_modules()
        calls = {module: partial(inspect_call, name, module) for name, module in modules if get_stages(module)}
        roots = {"model": self.model, "task": forward_pass.task}
        with rollback_changes(roots), fork_global_rngs(0), allowlist.override_calls(calls):
            forward_pass.train()
            try:
                forward_pass.compute_outputs(batch)
            except Exception:  # The model may need a full batch, or state that a hook initializes.
                return []
        return candidates

    def _count_samples(self) -> int:
        return sum(loader.sample_count or 0 for loader in list_cached_loaders(self.workload))

    def _fill_cache(self) -> None:
        """Compute and cache the features of all samples, in a fixed order so that a resumed run reproduces them."""
        forward_pass = self.workload.forward_pass
        prefix = get_stages(self._module)[: self.state["stages"]]
        input_shape = torch.Size(self.state["shape"])
        cached_features = None
        row_count = 0
        for loader in list_cached_loaders(self.workload):
            for batch in loader.create_sequential_loader(self._choose_fill_batch_size(loader)):
                if batch["input"][0].numel() != input_shape.numel():
                    continue
                inputs = batch["input"].reshape(-1, *input_shape)
                self._row_by_digest.update(zip(_digest_rows(inputs), itertools.count(row_count)))
                with forward_pass.autocast(), forward_pass.enter_wrappers():
                    features = apply_stages(prefix, inputs)
                if cached_features is None:
                    cached_features = features.new_empty(self._count_samples(), *features.shape[1:])
                    self._input_dtype = inputs.dtype
                cached_features[row_count : row_count + len(features)] = features
                row_count += len(features)
        self._features = cached_features
        if cached_features is None:
            self.step_aside(f"the input no longer has the shape {tuple(input_shape)}")

    def _choose_fill_batch_size(self, loader: IndexedLoader) -> int:
        workload = self.workload
        training_batch_size = getattr(workload.step, "micro_batch_size", None) or workload.loaders["train"].batch_size
        values_per_sample = loader.get_first_batch(1)["input"].numel()
        return max(training_batch_size, min(_MAX_FILL_BATCH_SIZE, _FILL_BATCH_VALUES // values_per_sample))

    def _call_with_cache(self, *arguments: Any, **keywords: Any) -> Any:
        inputs = _get_cacheable_input(arguments, keywords)
        features = None if inputs is None else self._look_up_features(inputs)
        if features is not None:
            return apply_stages(get_stages(self._module)[self.state["stages"] :], features)
        if self.model.training:
            self.step_aside(
                f"the frozen layers of {type(self._module).__name__} received inputs that are not in the data"
            )
        return allowlist.get_fallback_call(self._module)(*arguments, **keywords)

    def _look_up_features(self, inputs: Tensor) -> Tensor | None:
        if self._features is None or inputs.dtype != self._input_dtype or list(inputs.shape[1:]) != self.state["shape"]:
            return None
        if not (has_planned_precision(self.plan) and allowlist.is_default_autograd_mode()):
            return None
        if not self._verify_prefix_unchanged():
            return None
        rows = [self._row_by_digest.get(digest) for digest in _digest_rows(inputs)]
        return None if None in rows else self._features.index_select(0, torch.tensor(rows))

    def _verify_prefix_unchanged(self) -> bool:
        """Disable this speed-up if the prefix has changed, is unfrozen or has hooks. Return whether it is enabled."""
        if self._features is None:
            self._module = dict(self.model.named_modules()).get(self.state["module"], nn.Identity())
        elif (
            self._change_detector
            and allowlist.has_no_hooks(self._module)
            and self._change_detector.passes_fast_identity_check()
        ):
            return True
        prefix = find_frozen_prefix(self._module)[: self.state["stages"]]
        self._change_detector = LayerChangeDetector(self._module, list(iterate_layers(prefix)))
        digest = self._change_detector.digest
        if len(prefix) < self.state["stages"] or self.state.setdefault("digest", digest) != digest:
            self.step_aside(f"the frozen layers have changed in {type(self._module).__name__}")
        return self.is_enabled


def find_cache_unsupported_reason(workload: Workload) -> str | None:
    """Return why caching features would be ineffective or incorrect for `workload`, or None if it is safe."""
    loader = workload.loaders.get("train")
    if workload.step is None or loader is None:
        return "each sample is read only once"
    steps_per_epoch = loader.steps_per_epoch or 1
    if (workload.train.num_steps or workload.train.num_passes * steps_per_epoch) < 2 * steps_per_epoch:
        return "the run has only one epoch"
    if workload.plan.process_count > 1 or workload.plan.device != "cpu":
        return "it applies only to one process on a CPU"
    if workload.train.compile is True and workload.mutating_hooks:
        return "train.compile=true takes precedence, since a hook may unfreeze the layers"
    if workload.plan.checkpoints_activations:
        return "train.activation_checkpointing is enabled"
    if any(named_op.training_only for named_op in loader.pipeline.drop_debug_ops().ops):
        return "data.ops has a random op"
    if workload.has_user_data_code:
        return "a user-defined dataset or op may be random"
    if any(name.startswith("data.") for name in workload.mutating_hooks):
        return "a callback may change the ops"
    return None


def list_cached_loaders(workload: Workload) -> list[IndexedLoader]:
    """Return the loaders that are read in every epoch. They have random access, since their samples are repeatable."""
    return [cast(IndexedLoader, loader) for split, loader in workload.loaders.items() if split != "test"]


def has_planned_precision(plan: Plan) -> bool:
    """Return whether autocast is in the state that `plan` specifies, which is that of the cached features."""
    return torch.is_autocast_enabled("cpu") == (plan.precision != "fp32")


def _get_cacheable_input(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Tensor | None:
    """Return the only argument of a call, if it is a contiguous CPU batch that needs no gradient."""
    if len(arguments) != 1 or keywords or type(arguments[0]) is not Tensor:
        return None
    inputs = arguments[0]
    is_cacheable = inputs.ndim >= 2 and inputs.is_cpu and inputs.is_contiguous() and not inputs.requires_grad
    return inputs if is_cacheable else None


def _digest_rows(inputs: Tensor) -> list[bytes]:
    return list(map(xxhash.xxh3_128_digest, view_as_bytes(inputs).reshape(len(inputs), -1)))
