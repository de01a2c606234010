"""A model in evaluation mode, with its batch size and speed-ups selected."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer_cli.builders import dry_run, planning
from trainer_cli.builders.model import ModelContext
from trainer_cli.data.batch import Batch
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.engine.forward import ForwardPass, is_missing_gradient_error
from trainer_cli.execution import allowlist
from trainer_cli.execution.selection import select_speedups
from trainer_cli.execution.speedup import Workload

_OVERHEAD_BOUND_BATCH_SIZE = 2048
_MLP_BATCH_SIZE = 256
_MAX_MLP_INPUT_COUNT = 4096


@dataclass(frozen=True)
class InferenceSession:
    """Runs a model that `open_session` has prepared."""

    forward_pass: ForwardPass
    batch_size: int

    def compute_outputs(self, batch: Batch) -> Any:
        """Return the model's raw outputs. Gradients are enabled only for a model that differentiates internally."""
        try:
            with torch.set_grad_enabled(self.forward_pass.needs_gradients):
                return self.forward_pass.compute_outputs(batch)
        except RuntimeError as error:
            if self.forward_pass.needs_gradients or not is_missing_gradient_error(error):
                raise
        self.forward_pass.needs_gradients = True
        return self.compute_outputs(batch)


@contextmanager
def open_session(context: ModelContext, sample_loader: IndexedLoader | None = None) -> Iterator[InferenceSession]:
    """Put the model in evaluation mode until the block ends.

    With `sample_loader`, also select the batch size and apply the speed-ups that suit its first batch.
    """
    # The gradient mode belongs to a thread, so it is set for each forward pass and not for the session.
    is_grad_enabled = torch.is_grad_enabled()
    with context.forward_pass.use_evaluation_mode(), torch.set_grad_enabled(is_grad_enabled), ExitStack() as stack:
        session = InferenceSession(context.forward_pass, get_inference_batch_size(context))
        if sample_loader is not None:
            session = _optimize_session(session, context, sample_loader, stack)
        yield session


def get_inference_batch_size(context: ModelContext) -> int:
    """Return `train.micro_batch_size` if it is an integer, and otherwise `data.batch_size`."""
    micro_batch_size = context.config.train.micro_batch_size
    return micro_batch_size if isinstance(micro_batch_size, int) else context.config.data.batch_size


def _optimize_session(
    session: InferenceSession, context: ModelContext, loader: IndexedLoader, stack: ExitStack
) -> InferenceSession:
    config = context.config
    forward_pass = context.forward_pass
    first_batch = replace(loader, batch_size=session.batch_size).get_first_batch()
    dry_run_result = dry_run.dry_run_inference(forward_pass, first_batch, session.compute_outputs)
    plan = planning.build_plan(config, forward_pass, dry_run_result, session.batch_size)
    has_micro_batch_size = isinstance(config.train.micro_batch_size, int)
    if plan.is_tiny and allowlist.is_allowlisted_model(forward_pass.model):
        session = replace(session, batch_size=_OVERHEAD_BOUND_BATCH_SIZE)
    elif not has_micro_batch_size and _is_small_mlp(forward_pass.model, loader.get_first_batch(1)):
        session = replace(session, batch_size=max(session.batch_size, _MLP_BATCH_SIZE))
    for speedup in select_speedups(Workload(config.train, forward_pass, plan, {}), may_change_process=False):
        stack.enter_context(speedup.enter_run_context())
    return session


def _is_small_mlp(model: nn.Module, sample: Batch) -> bool:
    """Return whether `model` is an allowlisted MLP and `sample` has at most `_MAX_MLP_INPUT_COUNT` input values."""
    inputs = sample.get("input")
    if not isinstance(inputs, Tensor) or inputs.numel() > _MAX_MLP_INPUT_COUNT:
        return False
    layers = (module for module in model.modules() if module._parameters)
    return allowlist.is_allowlisted_model(model) and all(type(layer) is nn.Linear for layer in layers)
