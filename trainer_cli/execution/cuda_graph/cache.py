"""One CUDA graph for each signature of a step's inputs, in one memory pool.

A replay is bitwise identical to eager mode. Replays may therefore begin or end at any step, and a resumed run need not
repeat those choices.
"""

import operator
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from trainer_cli.data.batch import Batch
from trainer_cli.engine.step import Step
from trainer_cli.execution import allowlist
from trainer_cli.execution.cuda_graph.capture import (
    CapturedGraph,
    CaptureError,
    GraphResult,
    capture_verified_graph,
    clone_tensors,
    list_device_tensors,
)
from trainer_cli.state.snapshot import Snapshot
from trainer_cli.tasks.base import get_all_parameters
from trainer_cli.utils.log import log

if TYPE_CHECKING:
    from trainer_cli.execution.cuda_graph.guards import Guards

_WARMUP_CALL_COUNT = 2  # Eager calls before a capture, in which libraries and optimizers allocate their state.
_MAX_SIGNATURE_COUNT = 48  # Inputs with additional signatures run eagerly.
_MAX_INVALIDATION_COUNT = 8
_get_training_flag = operator.attrgetter("training")
_get_requires_grad = operator.attrgetter("requires_grad")


class GraphCache:
    """Replays a function as a CUDA graph while the replay is equivalent to executing its Python code.

    A signature's first call runs eagerly, and its inputs are stored. A later call captures a graph with the stored
    inputs, and verifies it with the current ones. User code is limited to one signature, and is guarded at every call.
    """

    def __init__(self, step: Step, is_pure: bool, is_deterministic: bool, updates_parameters: bool) -> None:
        self.replay_count = 0
        self.disabled_reason: str | None = None
        self.graphs: dict[Hashable, CapturedGraph] = {}
        self._step = step
        self._is_pure = is_pure
        self._is_deterministic = is_deterministic
        self._updates_parameters = updates_parameters
        self._stream = torch.cuda.Stream()
        self._pool: Any = None
        self._settings: list[Any] = []
        self._call_counts: Counter[Hashable] = Counter()
        self._first_inputs: dict[Hashable, Batch] = {}
        self._state_tensors: list[Tensor] | None = None
        self._invalidation_count = 0
        self._guards: Guards | None = None
        self._guarded_signature: Hashable = None
        self._mode_switch_count = -1

    def replay_graph(
        self, function: Callable[[Batch], GraphResult], inputs: Batch, constants: Hashable, settings: list[Any]
    ) -> GraphResult | None:
        """Return `function(inputs)` from a graph, or None if the caller must run eagerly.

        `inputs["batch"]` is the task's batch. `constants` are the other arguments, which select a graph as the shapes
        do. A change of `settings` discards all graphs.
        """
        if self.disabled_reason:
            return None
        try:
            self._invalidate_if_changed(settings)
            graph = self._get_graph(function, inputs, (constants, _compute_signature(inputs)))
        except CaptureError as error:
            self.disable_replay(str(error))
            return None
        if graph is None:
            return None
        self.replay_count += 1
        return graph.replay(inputs)

    def disable_replay(self, reason: str) -> None:
        """Run eagerly from now on, and log `reason`."""
        self.disabled_reason = reason
        self.release_graphs()
        log.info(f"Disabled cuda_graph: {reason}. Continuing without it.")

    def release_graphs(self) -> None:
        """Free the graphs and their memory pool."""
        self.graphs = {}
        self._first_inputs = {}
        self._call_counts = Counter()
        self._pool = None
        self._state_tensors = None
        self._guards = None
        self._guarded_signature = None

    def _invalidate_if_changed(self, settings: list[Any]) -> None:
        forward_pass = self._step.forward_pass
        if self._mode_switch_count != forward_pass.mode_switch_count:
            self._mode_switch_count = forward_pass.mode_switch_count
            self._modules = list(forward_pass.model.modules())
            self._buffer_tables = [module._buffers for module in self._modules if module._buffers]
            self._parameters = list(get_all_parameters(forward_pass.model, forward_pass.task).values())
            self._hook_detector = allowlist.HookDetector(forward_pass.model)
        if self._is_pure and self._hook_detector.has_hooks():
            raise CaptureError(
                f"a module of {type(forward_pass.model).__name__} has a hook, which a replay would not call"
            )
        if allowlist.has_global_hooks() or allowlist.has_gradient_hooks(self._parameters):
            raise CaptureError("there is a global module hook or a gradient hook, which a replay would not call")
        settings = [
            *settings,
            list(map(Tensor.data_ptr, self._parameters)),
            list(map(_get_requires_grad, self._parameters)),
            list(map(_get_training_flag, self._modules)),
            [buffer.data_ptr() for table in self._buffer_tables for buffer in table.values() if buffer is not None],
        ]
        if settings == self._settings:
            return
        self._settings = settings
        self._invalidation_count += bool(self.graphs)
        self.release_graphs()
        if self._invalidation_count == _MAX_INVALIDATION_COUNT:
            raise CaptureError(f"the model or the optimizer was reconfigured {_MAX_INVALIDATION_COUNT} times")

    def _get_graph(
        self, function: Callable[[Batch], GraphResult], inputs: Batch, signature: Hashable
    ) -> CapturedGraph | None:
        if self._is_pure and signature in self.graphs:
            return self.graphs[signature]
        if signature not in self._call_counts:
            if len(self._call_counts) < _MAX_SIGNATURE_COUNT and self._guarded_signature is None:
                self._call_counts[signature] = 1
                self._first_inputs[signature] = clone_tensors(inputs)
            return None
        self._call_counts[signature] += 1
        if self._call_counts.total() <= _WARMUP_CALL_COUNT:
            return None
        if not self._is_pure and not self._check_guards(inputs["batch"], signature):
            return None
        if signature not in self.graphs:
            self.graphs[signature] = self._capture_graph(function, self._first_inputs.pop(signature), inputs)
        return self.graphs[signature]

    def _check_guards(self, batch: Batch, signature: Hashable) -> bool:
        """Return whether the guards allow a replay on `batch`. Raise `CaptureError` if the code is not replayable."""
        guards = self._guards
        if guards is None:
            from trainer_cli.execution.cuda_graph.guards import Guards  # This loads the compiler, which is slow.

            self._guarded_signature = signature
            self._guards = Guards(self._step)
            self._guards.check_batch(batch)
            return False  # One more eager step shows whether the code changes any Python state.
        if signature != self._guarded_signature:
            return False
        guards.check_batch(batch)
        if signature not in self.graphs:
            guards.check_no_changes()
        return True

    def _capture_graph(
        self, function: Callable[[Batch], GraphResult], first_inputs: Batch, inputs: Batch
    ) -> CapturedGraph:
        for value in tree_leaves(inputs):
            if not isinstance(value, Tensor | str | int | float | None):
                raise CaptureError(f"the batch contains a {type(value).__name__}, which cannot be copied into a graph")
        if self._state_tensors is None:
            self._state_tensors = self._find_state_tensors()
        # The graphs need the memory of a second step, and the verification a copy of the state.
        transient_bytes = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        required_bytes = transient_bytes + 2 * sum(tensor.nbytes for tensor in self._state_tensors)
        if self._pool is None:
            if required_bytes > torch.cuda.mem_get_info()[0]:
                raise CaptureError(f"the graphs need {required_bytes / 1e9:.1f} GB of free GPU memory")
            self._pool = torch.cuda.graph_pool_handle()
        return capture_verified_graph(
            function, first_inputs, inputs, self._state_tensors, self._stream, self._pool, self._is_deterministic
        )

    def _find_state_tensors(self) -> list[Tensor]:
        """Return the tensors that a call may modify."""
        step = self._step
        roots: dict[str, Any] = {}
        tensors: list[Any] = list(step.model.buffers())
        if not self._is_pure:
            roots |= {"model": step.model, "task": step.task}
        if self._updates_parameters:
            tensors += [parameter for parameter in step.parameters if parameter.requires_grad]
            roots["loss_scalers"] = [scaler.state_dict() for scaler in step.loss_scalers.values()]
            roots["state"] = [list(wrapper.optimizer.state.values()) for wrapper in step.optimizer_wrappers.values()]
        tensors += Snapshot(roots).objects.values()
        # An expanded view cannot be written to, so it cannot have changed either.
        writable_tensors = (tensor for tensor in tensors if isinstance(tensor, Tensor) and 0 not in tensor.stride())
        return list({id(tensor): tensor for tensor in writable_tensors}.values())


def _compute_signature(inputs: Batch) -> Hashable:
    layouts = [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in list_device_tensors(inputs)]
    return (*inputs["batch"], *layouts)
