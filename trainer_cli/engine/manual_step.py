"""The step of a task that overrides `training_step` and calls its optimizers explicitly."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

from torch import Tensor

from trainer_cli.config.schema import TrainConfig
from trainer_cli.data.batch import Batch
from trainer_cli.engine.forward import ForwardPass, ReportedValues, split_losses
from trainer_cli.engine.split_gradients import defer_gradient_hooks
from trainer_cli.engine.step import Step, StepOutputs
from trainer_cli.errors import InputError, format_suggestion, format_truncated_list
from trainer_cli.optim.optimizer_wrapper import OptimizerWrapper
from trainer_cli.utils.autograd import is_reentrant_checkpoint_node, iterate_graph_nodes
from trainer_cli.utils.capabilities import Capability, declare_capabilities

LossOrFunction = Tensor | Callable[[], Tensor]


class OptimizerHandle:
    """The interface that `training_step` receives for each optimizer. This base class performs no update."""

    def __init__(self, name: str, wrapper: OptimizerWrapper | None = None) -> None:
        self.name = name
        self._needs_closure = bool(wrapper and wrapper.needs_closure)

    def update(self, loss: LossOrFunction, retain_graph: bool = False) -> Tensor:
        """Zero this optimizer's gradients, backpropagate, clip and step. Return the detached loss.

        For an optimizer that needs a closure, such as LBFGS, `loss` must be a function that computes the loss.
        Set `retain_graph` if a later loss shares nodes of its graph.
        """
        return self._evaluate_loss(loss).detach()

    def __getattr__(self, name: str) -> Any:
        if name in ("optimizer", "step", "zero_grad"):
            raise InputError(
                f"optimizers['{self.name}'].{name} is not available. Call optimizers['{self.name}'].update(loss), "
                "which also clips, checks for NaN and reduces gradients over the processes."
            )
        raise AttributeError(
            f"optimizers['{self.name}'] has no attribute `{name}`, only `update`. Set its learning rate in the config."
        )

    def _evaluate_loss(self, loss: LossOrFunction) -> Tensor:
        if callable(loss):
            return loss()
        if self._needs_closure:
            raise InputError(
                f"The optimizer '{self.name}' needs a closure, but `update` received a tensor. "
                "Pass a function that computes the loss."
            )
        return loss


class OptimizerHandles(dict[str, OptimizerHandle]):
    """The `optimizers` argument of `training_step`. An unknown name raises `InputError`."""

    def __missing__(self, name: str) -> OptimizerHandle:
        raise InputError(
            f"The task uses optimizers['{name}'], which the config does not define. {format_suggestion(name, self)}"
        )


def compute_losses_without_update(
    forward_pass: ForwardPass, batch: Batch, optimizers: OptimizerHandles
) -> ReportedValues:
    """Run the task's `training_step` with handles that update nothing, and return the values that it reports."""
    with forward_pass.autocast():
        loss, reported_values = split_losses(forward_pass.task.training_step(forward_pass.model, batch, optimizers))
    return reported_values | {"loss": loss.detach()}


class _UpdatingHandle(OptimizerHandle):
    def __init__(self, name: str, step: "ManualStep") -> None:
        super().__init__(name, step.optimizer_wrappers[name])
        self._step = step

    def update(self, loss: LossOrFunction, retain_graph: bool = False) -> Tensor:
        step = self._step

        def compute_gradients() -> Tensor:
            with step.autocast(), step.forward_pass.enter_wrappers() if callable(loss) else nullcontext():
                local_loss = self._evaluate_loss(loss)
            return step.backward(self.name, local_loss, retain_graph)

        with step.suspend_forward_context():
            global_loss = compute_gradients()
            closure = None
            if callable(loss) and step.optimizer_wrappers[self.name].takes_closure:
                closure = step.build_closure(self.name, global_loss, compute_gradients)
            is_skipped = step.update(self.name, global_loss, closure)
        if is_skipped is not None:
            step.skipped = is_skipped if step.skipped is None else step.skipped | is_skipped
        return global_loss


@declare_capabilities(Capability.BUILT_IN)
class ManualStep(Step):
    """Calls the task's `training_step`. Each `update` reduces its optimizer's gradients by an explicit all-reduce."""

    def __init__(
        self, forward_pass: ForwardPass, optimizer_wrappers: Mapping[str, OptimizerWrapper], train_config: TrainConfig
    ) -> None:
        super().__init__(forward_pass, optimizer_wrappers, train_config)
        self.skipped: Tensor | None = None  # Whether any update of the current step was skipped.
        self._handles = OptimizerHandles({name: _UpdatingHandle(name, self) for name in optimizer_wrappers})
        self._loss_fraction: Tensor | None = None  # This rank's fraction of the global loss, if distributed.
        self._is_reentrant_by_optimizer: dict[str, bool] = {}
        self._has_reduced_gradients = False  # In the current step.

    def run_step(self, batch: Batch, global_size: int) -> StepOutputs:
        self.skipped = None
        self._has_reduced_gradients = False
        weight = self.task.weight(batch)
        if self.data_parallel:
            local_weight = weight * bool(self.get_partition(global_size).row_count)
            fractions, weight = self.compute_loss_fractions([local_weight], batch, global_size)
            self._loss_fraction = fractions[0]
        with self.autocast(), ExitStack() as self._forward_wrappers:
            self._forward_wrappers.enter_context(self.forward_pass.enter_wrappers())
            loss, outputs = split_losses(self.task.training_step(self.model, batch, self._handles))
        if not self._has_reduced_gradients:
            self._check_no_local_update()
        outputs["loss"] = loss.detach()
        if self._loss_fraction is not None:
            outputs = self.reduce_reported_values([outputs], [self._loss_fraction])
        outputs["weight"] = weight
        if self.skipped is not None:
            outputs["skipped"] = self.skipped
        return outputs

    def _check_no_local_update(self) -> None:
        """Raise `InputError` if a step that called no `update` has changed the weights differently on each rank."""
        if self.replica_check and (parameters := self.replica_check.find_diverged_parameters()):
            raise InputError(
                f"The `training_step` of {type(self.task).__name__} changed {format_truncated_list(parameters)} "
                "without an optimizer's `update`, so each process would train on only its own rows. Call "
                "`optimizers[name].update(loss)`, all-reduce the gradients in your code, or use one process."
            )

    def backward(self, name: str, loss: Tensor, retain_graph: bool) -> Tensor:
        """Compute the gradients of the optimizer `name`, and return the loss of the global batch."""
        wrapper = self.optimizer_wrappers[name]
        wrapper.zero_gradients()
        scaled_loss = loss
        if self._loss_fraction is not None:
            scaled_loss = scaled_loss * (self._loss_fraction * self.group.size)
        if self.loss_scalers:
            scaled_loss = scaled_loss * self.loss_scalers[name].value
        inputs = None
        # The other optimizers' gradients would be discarded, but reentrant checkpointing does not support `inputs`.
        if len(self.optimizer_wrappers) > 1 and not self._uses_reentrant_checkpointing(name, loss):
            inputs = [parameter for parameter in wrapper.parameters if parameter.requires_grad]
        if self.data_parallel is None or self._loss_fraction is None:
            scaled_loss.backward(retain_graph=retain_graph, inputs=inputs)
            return loss.detach()
        self._has_reduced_gradients = True
        with defer_gradient_hooks(wrapper.parameters):
            scaled_loss.backward(retain_graph=retain_graph, inputs=inputs)
            self.data_parallel.all_reduce_gradients(wrapper.parameters)
        return self.reduce_reported_values([{"loss": loss.detach()}], [self._loss_fraction])["loss"]

    def _uses_reentrant_checkpointing(self, name: str, loss: Tensor) -> bool:
        if name not in self._is_reentrant_by_optimizer:
            self._is_reentrant_by_optimizer[name] = any(map(is_reentrant_checkpoint_node, iterate_graph_nodes(loss)))
        return self._is_reentrant_by_optimizer[name]

    def autocast(self) -> AbstractContextManager[Any]:
        """Return the run's autocast context without its cache, which would be stale after an update."""
        return self.forward_pass.autocast(cache_enabled=False)

    @contextmanager
    def suspend_forward_context(self) -> Iterator[None]:
        """Exit autocast and the forward wrappers for an update. The code between two updates is one forward pass."""
        self._forward_wrappers.close()
        with self.forward_pass.autocast(enabled=False):
            yield
        self._forward_wrappers.enter_context(self.forward_pass.enter_wrappers())
