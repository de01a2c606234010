"""Running the forward and backward pass of a training step without any side effects."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from torch import Tensor

from trainer_cli.data.batch import Batch, count_rows, find_unsplittable_reason, map_tensors, select_rows
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.manual_step import (
    LossOrFunction,
    OptimizerHandle,
    OptimizerHandles,
    compute_losses_without_update,
)
from trainer_cli.engine.step import Step
from trainer_cli.execution import allowlist
from trainer_cli.state.snapshot import rollback_changes
from trainer_cli.tasks.base import get_all_parameters, has_manual_step
from trainer_cli.utils.randomness import fork_global_rngs
from trainer_cli.utils.tensors import is_sharded


@contextmanager
def discard_side_effects(forward_pass: ForwardPass, seed: int = 0) -> Iterator[None]:
    """Undo the block's changes to the model, the task and all random generators."""
    parameters = get_all_parameters(forward_pass.model, forward_pass.task).values()
    # Under FSDP a model's code gets gathered copies of its parameters, and cannot write to the shards.
    keeps_parameters = allowlist.is_pure_forward_pass(forward_pass) or all(map(is_sharded, parameters))
    roots = {"model": forward_pass.model, "task": forward_pass.task}
    reference = forward_pass.context.reference
    with (
        rollback_changes(roots, keep_parameters=keeps_parameters),
        fork_global_rngs(seed, forward_pass.group.device),
        reference.freeze_cache() if reference else nullcontext(),
    ):
        was_dry_run = forward_pass.context.is_dry_run
        forward_pass.context.is_dry_run = True
        try:
            yield
        finally:
            forward_pass.context.is_dry_run = was_dry_run


def limit_rows(batch: Batch, max_rows: int | None) -> Batch:
    """Return the first `max_rows` rows of `batch`, or all of it if there is no limit or it cannot be split."""
    if not max_rows or find_unsplittable_reason(batch, count_rows(batch)):
        return batch
    return select_rows(batch, slice(max_rows))


def run_trial_step(step: Step, batch: Batch) -> None:
    """Run the forward and backward pass on `batch`, with no update. All processes must call it together."""
    forward_pass = step.forward_pass
    try:
        with discard_side_effects(forward_pass):
            forward_pass.train()
            batch = map_tensors(Tensor.clone, batch)
            if has_manual_step(forward_pass.task):
                handles = OptimizerHandles({name: _BackwardOnlyHandle(name) for name in step.optimizer_wrappers})
                compute_losses_without_update(forward_pass, batch, handles)
            else:
                loss, _, _ = forward_pass.compute_losses(batch, needs_outputs=False)
                loss.backward()
    finally:
        step.zero_gradients()


class _BackwardOnlyHandle(OptimizerHandle):
    def update(self, loss: LossOrFunction, retain_graph: bool = False) -> Tensor:
        value = loss() if callable(loss) else loss
        value.backward(retain_graph=True)
        return value.detach()
