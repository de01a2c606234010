"""Capturing one function call as a CUDA graph, and verifying the graph against eager mode."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from trainer_cli.data.batch import Batch
from trainer_cli.errors import RunError
from trainer_cli.execution.error_summary import summarize_error
from trainer_cli.utils.randomness import fork_global_rngs

_SYNCHRONIZATION_WARNING = "called a synchronizing CUDA operation"
_MAX_RELATIVE_ERROR = 0.05  # The tolerance between a replay and eager mode, with nondeterministic kernels.


class GraphResult(NamedTuple):
    values: dict[str, Any]  # The losses and other scalars.
    gradients: list[Tensor | None]


class CaptureError(Exception):
    """The function cannot be replayed. The message completes "Disabled cuda_graph: ..."."""


class CapturedGraph:
    """A graph with static inputs and outputs. The next replay of any graph in its pool overwrites the outputs."""

    def __init__(self, function: Callable[[Batch], GraphResult], inputs: Batch, stream: Any, pool: Any) -> None:
        """Capture `function(inputs)`, which runs no kernel. The tensors of `inputs` become the static inputs."""
        self._inputs = list_device_tensors(inputs)
        self._graph = torch.cuda.CUDAGraph()
        with capture_graph(self._graph, stream, pool):
            self._result = function(inputs)

    def replay(self, inputs: Batch) -> GraphResult:
        """Run the graph on `inputs`. The result has copies of the values, and the static gradients."""
        for destination, source in zip(self._inputs, list_device_tensors(inputs), strict=True):
            destination.copy_(source)
        self._graph.replay()
        values = {
            name: value.clone() if isinstance(value, Tensor) else value for name, value in self._result.values.items()
        }
        return GraphResult(values, self._result.gradients)


def capture_verified_graph(
    function: Callable[[Batch], GraphResult],
    capture_inputs: Batch,
    test_inputs: Batch,
    state_tensors: list[Tensor],
    stream: Any,
    pool: Any,
    is_deterministic: bool,
) -> CapturedGraph:
    """Capture `function` on `capture_inputs`, and compare a replay with eager mode on `test_inputs`.

    Different inputs reveal a value captured as a constant. `state_tensors`, which are those that `function` may
    modify, and the random generators are left unchanged. Raises `CaptureError` if the function cannot be replayed.
    """
    state_device = torch.device("cuda", torch.cuda.current_device())
    try:
        with _restore_state(state_tensors, state_device):
            # Libraries allocate their workspaces for each stream, which must happen before the capture.
            stream.wait_stream(torch.cuda.current_stream())
            try:
                with torch.cuda.stream(stream), _forbid_synchronization():
                    eager_result = function(clone_tensors(test_inputs))
            finally:
                torch.cuda.current_stream().wait_stream(stream)
            expected = clone_tensors(tree_leaves(eager_result))
            del eager_result
        with _restore_state(state_tensors, state_device):
            graph = CapturedGraph(function, capture_inputs, stream, pool)
            is_equal = _compare_results(tree_leaves(graph.replay(test_inputs)), expected, is_deterministic)
    except (RuntimeError, RunError) as error:
        raise CaptureError(f"the step cannot be captured ({summarize_error(error.__cause__ or error)})") from None
    if not is_equal:
        raise CaptureError(f"the replay's loss or gradients differ from eager mode (deterministic={is_deterministic})")
    return graph


def list_device_tensors(batch: Batch) -> list[Tensor]:
    """Return the tensors of `batch` that a graph can read."""
    return [value for value in tree_leaves(batch) if isinstance(value, Tensor) and value.is_cuda]


def clone_tensors(tree: Any) -> Any:
    return tree_map_only(Tensor, Tensor.clone, tree)


def _compare_results(actual: list[Any], expected: list[Any], is_deterministic: bool) -> bool:
    if list(map(type, actual)) != list(map(type, expected)):
        return False
    error_norms = []
    expected_norms = []
    for actual_value, expected_value in zip(actual, expected, strict=True):
        if isinstance(expected_value, Tensor):
            # Under fp16 a step may overflow, in both modes.
            actual_value = actual_value.float().nan_to_num(0, 0, 0)
            expected_value = expected_value.float().nan_to_num(0, 0, 0)
            error_norms.append((actual_value - expected_value).abs().sum())
            expected_norms.append(expected_value.abs().sum())
        elif actual_value != expected_value:
            return False
    tolerance = 0 if is_deterministic else _MAX_RELATIVE_ERROR
    return bool(torch.stack(error_norms).sum() <= tolerance * torch.stack(expected_norms).sum())


@contextmanager
def _restore_state(tensors: list[Tensor], device: torch.device) -> Iterator[None]:
    backups = [tensor.detach().clone() for tensor in tensors]
    try:
        with fork_global_rngs(device=device):
            yield
    finally:
        for tensor, backup in zip(tensors, backups, strict=True):
            tensor.data.copy_(backup)


@contextmanager
def capture_graph(graph: torch.cuda.CUDAGraph, stream: Any, pool: Any) -> Iterator[None]:
    """Capture the block's kernels into `graph`. If that fails, the device stays usable."""
    # Other threads may use the device meanwhile, to save a checkpoint or to prefetch a batch.
    capture = partial(torch.cuda.graph, stream=stream, capture_error_mode="thread_local")
    with ExitStack() as stack:
        stack.enter_context(torch.cuda.stream(stream))  # After a failed capture, torch does not restore the stream.
        if gc.isenabled():  # Collecting an old graph would invalidate the capture.
            gc.disable()
            stack.callback(gc.enable)
        try:
            with capture(graph, pool):
                yield
        except Exception:
            # torch also leaves the allocator and the random generator in capture mode.
            with suppress(AttributeError, RuntimeError):
                torch._C._cuda_endAllocateToPool(stream.device.index, pool)
            with warnings.catch_warnings(action="ignore"), capture(torch.cuda.CUDAGraph()):
                pass
            raise


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Raise `CaptureError` on exit if the block has synchronized the host with the device."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
    for warning in caught_warnings:
        if _SYNCHRONIZATION_WARNING in str(warning.message):
            raise CaptureError(f"the step waits for the GPU at {warning.filename}:{warning.lineno}")
