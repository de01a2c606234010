"""Running a frozen pretrained backbone once for each text or image, instead of once in each epoch.

Features are looked up by a digest of the values that the backbone receives. Other inputs bypass the cache.
"""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from trainer_cli.data.batch import Batch, count_rows
from trainer_cli.engine.step import StepFunction, StepOutputs
from trainer_cli.execution import allowlist
from trainer_cli.execution.cpu.feature_cache import (
    MAX_CACHE_BYTES,
    find_cache_unsupported_reason,
    has_planned_precision,
    list_cached_loaders,
)
from trainer_cli.execution.mutation_detection import LayerChangeDetector
from trainer_cli.execution.speedup import Speedup, Workload
from trainer_cli.models.backbone import Backbone, TextBackbone
from trainer_cli.state.snapshot import rollback_changes
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.log import log
from trainer_cli.utils.progress import track_progress
from trainer_cli.utils.randomness import fork_global_rngs
from trainer_cli.utils.tensors import view_as_bytes

_TEXT_BATCH_SIZE = 1024
_IMAGE_BATCH_SIZE = 16


@declare_capabilities(Capability.BUILT_IN)
class BackboneCache(Speedup):
    def __init__(self, name: str, workload: Workload) -> None:
        super().__init__(name, workload)
        # These are keyed by the backbone's name in the model.
        self._backbones = {path: module for path, module in self.model.named_modules() if isinstance(module, Backbone)}
        self._features: dict[str, dict[bytes, Tensor]] = {}
        self._change_detectors: dict[str, LayerChangeDetector] = {}

    def why_not(self) -> str | None:
        if not (self._backbones and all(map(_is_cacheable, self._backbones.values()))):
            return "the model has no frozen pretrained backbone"
        reason = find_cache_unsupported_reason(self.workload)
        if reason:
            return reason
        sample_count = sum(loader.sample_count or 0 for loader in self.workload.loaders.values())
        feature_count = sum(backbone.feature_count for backbone in self._backbones.values())
        if sample_count * feature_count * torch.float32.itemsize > MAX_CACHE_BYTES:
            return f"the features would exceed {MAX_CACHE_BYTES // 2**30} GiB"
        return allowlist.check_override_support()

    def wrap_step(self, run_step: StepFunction) -> StepFunction:
        def fill_cache_and_step(batch: Batch, global_size: int) -> StepOutputs:
            if not self._features and self.is_enabled and all(map(self._verify_unchanged, self._backbones)):
                self._fill_cache()
            return run_step(batch, global_size)

        return fill_cache_and_step

    def create_forward_context(self) -> AbstractContextManager[None]:
        calls = {self._backbones[name]: partial(self._look_up_features, name) for name in self._features}
        return allowlist.override_calls(calls)  # type: ignore[arg-type]

    def _fill_cache(self) -> None:
        """Compute and cache the features of all samples, in a fixed order so that a resumed run reproduces them."""
        log.info("Computing the pretrained features, once for each sample.")
        loaders = list_cached_loaders(self.workload)
        sample_count = sum(loader.sample_count or 0 for loader in loaders)
        cached_count = 0
        forward_pass = self.workload.forward_pass
        self._features = {name: {} for name in self._backbones}
        has_only_texts = all(isinstance(backbone, TextBackbone) for backbone in self._backbones.values())
        batch_size = _TEXT_BATCH_SIZE if has_only_texts else _IMAGE_BATCH_SIZE
        calls: dict[nn.Module, Any] = {
            backbone: partial(self._store_features, name) for name, backbone in self._backbones.items()
        }
        roots = {"model": self.model, "task": forward_pass.task}
        with (
            rollback_changes(roots),
            fork_global_rngs(0),
            allowlist.override_calls(calls),
            forward_pass.use_evaluation_mode(),
            track_progress("Pretrained features") as report_progress,
        ):
            for loader in loaders:
                for batch in loader.create_sequential_loader(batch_size):
                    forward_pass.compute_outputs(batch)
                    cached_count += count_rows(batch)
                    report_progress(cached_count / sample_count)

    def _store_features(self, name: str, inputs: Tensor) -> Tensor:
        backbone = self._backbones[name]
        features = self._features[name]
        digests = _digest_rows(backbone, inputs)
        missing_rows = {digest: row for row, digest in enumerate(digests) if digest not in features}
        if missing_rows:
            features.update(zip(missing_rows, backbone._call_impl(inputs[list(missing_rows.values())]), strict=True))
        return torch.stack([features[digest] for digest in digests])

    def _look_up_features(self, name: str, inputs: Tensor) -> Tensor:
        backbone = self._backbones[name]
        features = self._features[name]
        if (
            has_planned_precision(self.plan)
            and not inputs.requires_grad
            and allowlist.is_default_autograd_mode()
            and self._verify_unchanged(name)
        ):
            digests = _digest_rows(backbone, inputs)
            if all(digest in features for digest in digests):
                return torch.stack([features[digest] for digest in digests])
        return backbone._call_impl(inputs)

    def _verify_unchanged(self, name: str) -> bool:
        """Disable this speed-up if the backbone has changed. Return whether it is still enabled."""
        backbone = self._backbones[name]
        previous_detector = self._change_detectors.get(name)
        if previous_detector and allowlist.has_no_hooks(backbone) and previous_detector.passes_fast_identity_check():
            return self.is_enabled
        detector = LayerChangeDetector(backbone, list(backbone.network.modules()))
        self._change_detectors[name] = detector
        # Only the weights are compared across a resume, since a network also records where it was loaded from.
        weights_digest = digest_values(detector.tensor_digests)
        has_same_weights = self.state.setdefault(name, weights_digest) == weights_digest
        has_same_settings = (previous_detector or detector).digest == detector.digest
        if not (has_same_weights and has_same_settings and _is_cacheable(backbone)):
            self.step_aside(f"the frozen backbone has changed ('{name}')")
        return self.is_enabled


def _is_cacheable(backbone: Backbone) -> bool:
    return (
        backbone.has_only_library_modules()
        and all(map(allowlist.has_no_hooks, backbone.modules()))
        and not any(parameter.requires_grad for parameter in backbone.parameters())
        and not any(module.training for module in backbone.network.modules())
    )


def _digest_rows(backbone: Backbone, inputs: Tensor) -> list[bytes]:
    rows = backbone.split_unpadded_rows(inputs)
    return [xxhash.xxh3_128_digest(view_as_bytes(row.contiguous()), seed=row.shape[-1]) for row in rows]
