"""The base class of tasks whose loss is a function of the log-probabilities of completion tokens."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from trainer_cli.data.batch import Batch, count_rows
from trainer_cli.data.schema import DataSpec
from trainer_cli.domains.language.models import families, router_loss
from trainer_cli.domains.language.speedups.chunked_cross_entropy import compute_target_log_probabilities
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.micro_batches import BatchPartition, split_batch
from trainer_cli.engine.reference_model import ReferenceModel
from trainer_cli.errors import InputError
from trainer_cli.tasks.base import DRY_RUN_ROW_COUNT, Losses, Task
from trainer_cli.tasks.model_call import call_model, extract_logits

if TYPE_CHECKING:
    from trainer_cli.inference.loaded_model import LoadedModel
    from trainer_cli.inference.prediction.predictor import Predictor

# The padded tokens of one forward pass without gradients. Without a packer, each token has a row of logits.
_MAX_PACKED_TOKEN_COUNT = 16_384
_MAX_UNPACKED_TOKEN_COUNT = 2_048
_DRY_RUN_TOKEN_COUNT = 16


class CompletionTask(Task):
    """A subclass implements `compute_objective`, for batches like those of `build_completion_batch`.

    The model runs without dropout, so that its log-probabilities are comparable with the reference's.

    Attributes:
        temperature: The divisor of the logits.
    """

    target_kind = "tokens"
    disables_dropout = True
    metrics_need_full_outputs = False
    temperature = 1.0

    def __init__(self, data_spec: DataSpec) -> None:
        self.spec = data_spec

    @property
    def reference(self) -> ReferenceModel:
        """The model with the weights that the run started from. It requires `uses_reference`."""
        assert self._context.reference
        return self._context.reference

    def compute_objective(self, log_probabilities: Tensor, batch: Batch) -> Losses:
        """Return the loss. `log_probabilities` has the shape of `batch["target"]`, and is 0 where that is ignored.

        A CUDA graph may capture this method. `batch` then has only tensors, and those with the shape of the target
        have another amount of padding.
        """
        raise NotImplementedError

    def forward(self, model: nn.Module, batch: Batch) -> Tensor:
        """Return each target's log-probability, from the logits of the padded batch. `chunked_loss` replaces this.

        For a batch without a target, as in generation, return the logits.
        """
        if "target" not in batch:
            return extract_logits(call_model(model, batch))
        inputs = batch["input"].flatten(0, -2)
        targets = batch["target"].flatten(0, -2)
        if router_loss.has_router_loss(model):
            inputs = router_loss.add_padding_mask(inputs, targets)
        logits = extract_logits(call_model(model, {"input": inputs}))
        if not isinstance(logits, Tensor) or logits.shape[:-1] != targets.shape:
            actual = tuple(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise InputError(
                f"{type(self).__name__} needs logits of shape (samples, positions, vocabulary size), but the model "
                f"returned {actual}."
            )
        values = compute_target_log_probabilities(logits.flatten(0, 1), targets.flatten(), self.temperature)
        return attach_router_loss(values.view_as(batch["target"]), router_loss.compute_router_loss(model, logits))

    def loss(self, outputs: Tensor, batch: Batch) -> Losses:
        losses = self.compute_objective(outputs, batch)
        auxiliary_loss = getattr(outputs, "router_loss", None)
        if auxiliary_loss is None:
            return losses
        if isinstance(losses, Tensor):
            return losses + auxiliary_loss
        return {**losses, "loss": losses["loss"] + auxiliary_loss}

    @torch.no_grad()
    def compute_log_probabilities(self, batch: Batch) -> Tensor:
        """Return the log-probabilities of `batch["target"]` without gradients, for use in `prepare_batch`.

        It uses the run's speed-ups, on a limited number of tokens at a time. All ranks must call it together.
        """
        forward_pass = self._context.forward_pass
        assert forward_pass
        targets = batch["target"]
        row_count = count_rows(targets)
        max_token_count = _MAX_PACKED_TOKEN_COUNT if forward_pass.packer else _MAX_UNPACKED_TOKEN_COUNT
        local_chunk_count = min(row_count, math.ceil(targets.numel() / max_token_count))
        chunk_count = forward_pass.group.all_reduce_max([local_chunk_count])[0]  # A sharded model needs every rank.
        partition = BatchPartition(0, row_count, row_count, row_count)
        chunks = split_batch({"input": batch["input"], "target": targets}, partition, chunk_count)
        return torch.cat([_compute_outputs(forward_pass, chunk.batch)[: chunk.row_count] for chunk in chunks])

    def shorten_dry_run_batch(self, model: nn.Module, batch: Batch) -> Batch:
        """Return fewer rows and tokens for a model from transformers, whose steps never allocate all logits."""
        if not (families.is_transformers_model(model) and isinstance(batch.get("target"), Tensor)):
            return batch
        return {
            name: value[:DRY_RUN_ROW_COUNT, ..., -_DRY_RUN_TOKEN_COUNT:]
            if is_token_field(value, batch)
            else value[:DRY_RUN_ROW_COUNT]
            for name, value in batch.items()
        }

    def build_predictor(self, model: "LoadedModel") -> "Predictor":
        from trainer_cli.domains.language.text_prediction import TextPredictor

        return TextPredictor(model)


def is_token_field(value: Any, batch: Batch) -> bool:
    """Return whether the field `value` of `batch` has one element for each token."""
    return isinstance(value, Tensor) and value.shape == batch["target"].shape


def resize_token_axis(values: Tensor, length: int, padding_value: int = 0) -> Tensor:
    """Return `values` padded or truncated on the right to `length` tokens."""
    return nn.functional.pad(values, (0, length - values.shape[-1]), value=padding_value)


def attach_router_loss(outputs: Tensor, auxiliary_loss: Tensor | None) -> Tensor:
    """Return `outputs`, with the router loss of a mixture of experts as an attribute that `loss` adds."""
    if auxiliary_loss is not None:
        vars(outputs)["router_loss"] = auxiliary_loss
    return outputs


def _compute_outputs(forward_pass: ForwardPass, batch: Batch) -> Tensor:
    packer: Any = forward_pass.packer
    packed_batch = packer and packer.pack_batch(batch)
    outputs = packer.compute_outputs(packed_batch) if packed_batch else None
    if outputs is None:
        return forward_pass.compute_outputs(batch)
    return resize_token_axis(outputs, batch["target"].shape[-1])
