"""Detection of code that unintentionally mixes a batch's samples, such as broadcasting (N, 1) against (N,)."""

import traceback
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from trainer_cli.utils.user_code import is_user_file

_ATTENTION_FUNCTION = "multi_head_attention_forward"
_SEQUENCE_FUNCTIONS = ("lstm", "gru", "rnn_tanh", "rnn_relu", _ATTENTION_FUNCTION)


class BroadcastDetector(TorchFunctionMode):
    """Records each operation that pairs all `row_count` rows of two tensors, of which only one requires gradients.

    It also records a recurrent or attention layer whose sequence axis has that length, as without `batch_first`,
    and a softmax over the rows of a matrix that is not square.
    Explicit pairwise code has the shapes (N, 1) and (1, N), and is not recorded.
    """

    def __init__(self, row_count: int) -> None:
        super().__init__()
        self._row_count = row_count
        self.descriptions: dict[str, str] = {}  # By the location in user code.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        function_name = getattr(function, "__name__", "")
        operands = [value for value in (*args, *(kwargs or {}).values()) if isinstance(value, Tensor)][:2]
        if len(operands) == 2 and isinstance(result, Tensor) and operands[0].requires_grad != operands[1].requires_grad:
            self._record_broadcast(function_name, operands, result)
        if function_name in _SEQUENCE_FUNCTIONS and args[0].ndim == 3:
            is_batch_first = function_name != _ATTENTION_FUNCTION and args[-1]  # Attention has transposed its input.
            if not is_batch_first and args[0].shape[0] == self._row_count != args[0].shape[1]:
                self._record_description(
                    f"passes the shape {tuple(args[0].shape)} to a layer that reads the first axis as time, which "
                    "mixes the samples. Construct it with `batch_first=True`, or transpose its input."
                )
        if function_name in ("softmax", "log_softmax") and operands:
            self._record_softmax(operands[0], args[1] if len(args) > 1 else (kwargs or {}).get("dim"))
        return result

    def _record_softmax(self, logits: Tensor, dimension: int | None) -> None:
        if logits.ndim != 2 or logits.is_nested or dimension not in (0, -2):
            return
        if len(logits) == self._row_count and logits.shape[1] not in (1, self._row_count):
            self._record_description(
                f"applies a softmax to the shape {tuple(logits.shape)} along the batch axis, which mixes the samples. "
                "Pass `dim=1`. If that is intended, set `mixes_samples = True` on the task."
            )

    def _record_description(self, description: str) -> None:
        user_frames = [frame for frame in traceback.extract_stack() if is_user_file(frame.filename)]
        if user_frames:
            self.descriptions[f"{user_frames[-1].filename}, line {user_frames[-1].lineno}"] = description

    def _record_broadcast(self, function_name: str, operands: list[Tensor], result: Tensor) -> None:
        if abs(operands[0].ndim - operands[1].ndim) != 1 or any(operand.is_nested for operand in operands):
            return
        lower_rank_shape, higher_rank_shape = sorted((tuple(operand.shape) for operand in operands), key=len)
        row_count = self._row_count
        if lower_rank_shape[:1] != (row_count,) or higher_rank_shape != (row_count, 1, *lower_rank_shape[1:]):
            return
        broadcast_shape = (row_count, *lower_rank_shape)
        if result.shape != broadcast_shape and not function_name.endswith("_loss"):  # A loss function also reduces.
            return
        self._record_description(
            f"broadcasts the shapes {higher_rank_shape} and {lower_rank_shape} to {broadcast_shape}, which pairs "
            "each sample with every other. Make the shapes equal, as with `.squeeze(1)`. If that is intended, "
            "index the second with `[None]`."
        )
