"""A decode step as a CUDA graph that is verified against eager execution."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from trainer_cli.domains.language.generation.decode_state import DecodeState
from trainer_cli.execution.cuda_graph.capture import capture_graph

# Advances a `DecodeState` by one token, and returns the logits that the token was sampled from.
DecodeStep = Callable[[], Tensor]

_LOGIT_TOLERANCE_IN_EPSILONS = 4
_MIN_LOGIT_TOLERANCE = 1e-3  # Covers TF32, whose precision is that of fp16.


class GraphMismatchError(RuntimeError):
    """A replayed step differs from the eager step."""


@functools.cache
def _get_capture_stream(device: torch.device) -> "torch.cuda.Stream":
    """Return one stream per device, since cuBLAS keeps a workspace for each stream that it has run on."""
    return torch.cuda.Stream(device)


def capture_step(run_step: DecodeStep, device: torch.device) -> DecodeStep:
    """Run the step once as a warm-up, capture it, and return a function that replays it."""
    stream = _get_capture_stream(device)
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream):
            run_step()
        with capture_graph(graph, stream, torch.cuda.graph_pool_handle()):
            logits = run_step()
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)

    def replay_step() -> Tensor:
        graph.replay()
        return logits

    return replay_step


def build_verified_graph(run_step: DecodeStep, state: DecodeState) -> DecodeStep:
    """Return a graphed equivalent of `run_step`, which must advance `state`. It may be advanced by up to two steps.

    The graph is compared with eager execution on the step after the warm-up, so a stale input would be detected.
    Raises `RuntimeError` if the capture fails or the results differ. `state` then contains eager results only.
    """
    replay_step = capture_step(run_step, state.positions.device)
    initial_state = state.clone()
    try:
        replayed_logits = replay_step().clone()
        replayed_state = state.clone()
    finally:
        state.copy_from(initial_state)
    expected_logits = run_step()
    difference = check_replayed_logits(replayed_logits, expected_logits)
    if not difference and not all(map(torch.equal, replayed_state, state)):
        raise GraphMismatchError(f"its sampled tokens differ from eager mode, for row_count={state.row_count}")
    return replay_step


def check_replayed_logits(replayed_logits: Tensor, expected_logits: Tensor) -> float:
    """Return the largest difference. Raises `GraphMismatchError` if it is more than rounding explains."""
    relative_tolerance = _LOGIT_TOLERANCE_IN_EPSILONS * torch.finfo(expected_logits.dtype).eps
    tolerance = max(relative_tolerance, _MIN_LOGIT_TOLERANCE) * expected_logits.abs().max().item()
    difference = (replayed_logits.float() - expected_logits.float()).abs().max().item()
    if not difference <= tolerance:
        raise GraphMismatchError(f"its logits differ from eager mode by {difference:.3g} (tolerance {tolerance:.3g})")
    return difference
