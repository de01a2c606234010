"""The base of the built-in optimizers, which use torch's fused kernels if possible, or else its functional API.

The classes of torch.optim spend longer in Python than a small model's update takes, and constructing one imports
the compiler, which adds a second to every start.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer_cli.errors import InputError
from trainer_cli.utils.tensors import get_local_shard, is_sharded

ParameterGroup = dict[str, Any]

_DENORMAL_THRESHOLD = 1e-30
_DENORMAL_FLUSH_INTERVAL = 64
_UNSHARED_OPTIONS = ("lr", "weight_decay")  # `lr` also depends on the schedule, and vectors have no decay.
_get_gradient = operator.attrgetter("grad")
_get_dtype = operator.attrgetter("dtype")


class KernelBucket(NamedTuple):
    """The arguments of one kernel call: the parameters of a group that have a gradient, one dtype and one device."""

    parameter_indices: list[int]  # Indices into the group's `params`.
    is_kernel_ready: bool  # Whether it covers the entire group, and the fused kernel accepts its tensors unchanged.
    step_counts: Tensor  # Each parameter's `step` is a view of this, so that one addition increments them all.
    step_increment: Tensor
    tensors: list[list[Tensor]]  # The parameters, their steps, and one list for each moment.


class FusedOptimizer(torch.optim.Optimizer):
    """The base class of the built-in optimizers. A subclass names its `moments`, and implements both step methods."""

    moments: tuple[str, ...]
    is_fused = False  # Set by the `fused_optimizer` speed-up.
    update_count = 0
    state_version = 0  # Incremented when state tensors are replaced, which invalidates a captured step.
    split_group_count = 0  # If `params` was one group, the number of groups that `add_param_group` made of it.
    shared_options: Mapping[str, Any] = MappingProxyType({})  # The first group's values at the last propagation.
    _opt_called = True  # `update` bypasses `step`, so a torch scheduler would warn that `step` was not called.
    state_keys = ("update_count",)
    not_saved = ("update_count", "is_fused", "state_version", "split_group_count", "_buckets", "_bucketed_state")
    _buckets: dict[int, tuple[list[Any], list[KernelBucket]]]  # By group index: a layout signature and its buckets.
    _bucketed_state: list[Any]  # The state tensors that the buckets refer to.

    def __init__(self, params: Iterable[Any], defaults: ParameterGroup) -> None:
        self.invalidate_buckets()
        params = list(params)
        super().__init__(params, defaults)
        if sum(isinstance(group, dict) for group in params) <= 1:
            self.split_group_count = len(self.param_groups)
        if self.split_group_count > 1:
            self.shared_options = {
                name: self.param_groups[0][name] for name in defaults if name not in _UNSHARED_OPTIONS
            }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.invalidate_buckets()

    def get_extra_state(self) -> dict[str, int]:
        return {"update_count": self.update_count}

    def set_extra_state(self, state: dict[str, int]) -> None:
        self.update_count = state["update_count"]

    def add_param_group(self, param_group: ParameterGroup) -> None:
        parameters = get_group_parameters(param_group)
        existing_ids = {id(parameter) for group in self.param_groups for parameter in group["params"]}
        duplicate_count = sum(id(parameter) in existing_ids for parameter in parameters)
        if duplicate_count:
            raise InputError(
                f"add_param_group: {duplicate_count} of these parameters are in the optimizer already, which includes "
                "frozen ones. To unfreeze them, set requires_grad; for a separate learning rate, use optimizer.groups."
            )
        self.param_groups.append(self.defaults | param_group | {"params": parameters})

    def propagate_option_edits(self) -> None:
        """Copy changed options from the first group to the groups split from it that have the previous value."""
        for name, previous_value in self.shared_options.items():
            value = self.param_groups[0][name]
            if value != previous_value:
                self.shared_options = {**self.shared_options, name: value}
                for group in self.param_groups[: self.split_group_count]:
                    if group[name] == previous_value:
                        group[name] = value

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        self.update()
        return loss

    def update(self, skip_flag: Tensor | None = None) -> None:
        """Update the parameters, unless `skip_flag` is 1. The fused kernels read `skip_flag` on the device."""
        self.detect_state_edits()
        with torch.set_grad_enabled(False):  # It is faster to enter than `no_grad`.
            for index, group in enumerate(self.param_groups):
                gradients = list(map(_get_gradient, group["params"]))
                for bucket in self.get_buckets(index, gradients):
                    if self.is_fused and bucket.is_kernel_ready:
                        self._run_fused_step(group, gradients, bucket, skip_flag)
                    else:
                        self._update_general_bucket(group, bucket, gradients, skip_flag)
        self.record_update()

    def get_buckets(self, index: int, gradients: list[Any]) -> list[KernelBucket]:
        """Return the buckets of group `index`. The kernels read raw memory, so any change of layout rebuilds them."""
        parameters = self.param_groups[index]["params"]
        signature = _compute_layout_signature(parameters, gradients)
        cache_entry = self._buckets.get(index)
        if cache_entry is not None and cache_entry[0] == signature:
            return cache_entry[1]
        indices_by_type = defaultdict(list)
        for parameter_index, parameter in enumerate(parameters):
            if gradients[parameter_index] is not None:
                indices_by_type[parameter.dtype, parameter.device].append(parameter_index)
        buckets = [self._build_bucket(parameters, gradients, indices) for indices in indices_by_type.values()]
        self._buckets[index] = (signature, buckets)
        self._bucketed_state = self._list_state_values()
        return buckets

    def detect_state_edits(self) -> None:
        """Invalidate the buckets if other code has replaced any state, as a hook that resets the moments does."""
        state_values = self._list_state_values()
        is_same_length = len(state_values) == len(self._bucketed_state)
        if not (is_same_length and all(map(operator.is_, state_values, self._bucketed_state))):
            self.invalidate_buckets()

    def set_fused(self, is_fused: bool) -> None:
        self.is_fused = is_fused
        self.invalidate_buckets()

    def invalidate_buckets(self) -> None:
        self._buckets = {}
        self._bucketed_state = []
        self.state_version += 1

    def record_update(self) -> None:
        """Count an update, and periodically zero the moments on the CPU that are about to become denormal.

        They are too small to change a weight, and CPU arithmetic is very slow on values below 1e-38.
        """
        self.update_count += 1
        if self.update_count % _DENORMAL_FLUSH_INTERVAL or not self.is_fused:
            return
        for group in self.param_groups:
            if group.get("eps", 1) >= 1e-10:  # With a smaller `eps`, such moments still affect the update.
                for parameter in group["params"]:
                    self._flush_denormal_moments(parameter)

    def _flush_denormal_moments(self, parameter: Tensor) -> None:
        state = self.state.get(parameter, {})
        for name in self.moments:
            if parameter.is_cpu and name in state and state[name].dtype == torch.float32:
                moment = get_local_shard(state[name])
                torch.hardshrink(moment, _DENORMAL_THRESHOLD, out=moment)

    def _list_state_values(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self.state.values())))

    def _build_bucket(self, group_parameters: list[Tensor], gradients: list[Any], indices: list[int]) -> KernelBucket:
        parameters = [group_parameters[index] for index in indices]
        states = [self.state[parameter] for parameter in parameters]
        steps = [float(state.get("step", 0)) for state in states]
        step_counts = torch.tensor(steps, dtype=torch.float32, device=parameters[0].device if self.is_fused else "cpu")
        for parameter, state, step_count in zip(parameters, states, step_counts, strict=True):
            state["step"] = step_count
            for name in self.moments:
                _initialize_moment(state, name, parameter)
        tensors = [parameters, *([state[name] for state in states] for name in ("step", *self.moments))]
        is_kernel_ready = len(indices) == len(group_parameters) and all(
            _supports_fused_kernel(parameter) and not is_sharded(parameter) and _has_same_layout(parameter, gradient)
            for parameter, gradient in zip(group_parameters, gradients, strict=True)
        )
        return KernelBucket(indices, is_kernel_ready, step_counts, torch.ones_like(step_counts), tensors)

    def _update_general_bucket(
        self, group: ParameterGroup, bucket: KernelBucket, gradients: list[Any], skip_flag: Tensor | None
    ) -> None:
        """Update a bucket that is partial, sharded or sparse, or that the fused kernel does not support."""
        bucket = bucket._replace(tensors=[list(map(get_local_shard, tensors)) for tensors in bucket.tensors])
        parameters = bucket.tensors[0]
        gradients = [get_local_shard(gradients[index]).to_dense() for index in bucket.parameter_indices]
        has_same_layouts = all(map(_has_same_layout, parameters, gradients))
        if self.is_fused and has_same_layouts and all(map(_supports_fused_kernel, parameters)):
            self._run_fused_step(group, gradients, bucket, skip_flag)
        elif skip_flag is None or not skip_flag.item():
            self._run_functional_step(group, gradients, *bucket.tensors)

    _run_fused_step: Callable[..., None]
    _run_functional_step: Callable[..., None]


def get_group_parameters(group: ParameterGroup) -> list[Tensor]:
    """Return a group's `params` as a list. torch also accepts a single tensor or an iterator there."""
    return [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])


def _initialize_moment(state: dict[str, Any], name: str, parameter: Tensor) -> None:
    """Create the moment `name`, or convert it to the parameter's strides and dtype."""
    moment = state.get(name)
    if moment is None or moment.stride() != parameter.stride() or moment.dtype != parameter.dtype:
        state[name] = torch.zeros_like(parameter).add_(state.get(name, 0))
    elif moment.shape != parameter.shape:
        raise InputError(
            f"A parameter has changed its shape from {tuple(moment.shape)} to {tuple(parameter.shape)}. "
            "Remove its entry from optimizer.state."
        )


def _compute_layout_signature(parameters: list[Tensor], gradients: list[Any]) -> list[Any]:
    try:  # This is by far the most common case, and `map` keeps its loops out of the interpreter.
        if all(map(Tensor.is_contiguous, parameters + gradients)):
            return [*map(id, parameters), *map(_get_dtype, parameters), *map(Tensor.numel, parameters)]
    except (TypeError, RuntimeError):  # A gradient is missing or sparse.
        pass
    return [
        None
        if gradient is None
        else (id(parameter), parameter.numel(), parameter.dtype, parameter.stride(), gradient.stride())
        for parameter, gradient in zip(parameters, gradients, strict=True)
    ]


def _has_same_layout(parameter: Tensor, gradient: Tensor) -> bool:
    """Return whether `parameter` and `gradient` have the same memory layout.

    Contiguous tensors may differ in the stride of a dimension of size 1, as in a 1x1 convolution.
    """
    return parameter.stride() == gradient.stride() or (
        not gradient.is_sparse and parameter.is_contiguous() and gradient.is_contiguous()
    )


def _supports_fused_kernel(parameter: Tensor) -> bool:
    """Return whether `parameter` is dense and floating-point, with at least 32 bits on a CPU.

    The CPU kernel of SGD computes incorrect results in 16 bits.
    """
    is_dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return is_dense and parameter.is_floating_point() and (parameter.itemsize >= 4 or not parameter.is_cpu)
