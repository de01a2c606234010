"""The in-memory counterpart of a run's `best` checkpoint."""

import torch
from torch import Tensor, nn

from trainer_cli.checkpoint.base_weights import find_frozen_base_names
from trainer_cli.checkpoint.weights import get_model_weights
from trainer_cli.engine.runner import Runner
from trainer_cli.hooks.checkpoint import CheckpointHook
from trainer_cli.hooks.monitoring import MonitoringHook
from trainer_cli.state.slots import write_contents
from trainer_cli.tasks.base import Task, get_all_parameters, get_task_buffers
from trainer_cli.tasks.metrics.postprocessing import PostprocessingParameters
from trainer_cli.utils.capabilities import Capability, declare_capabilities


@declare_capabilities(Capability.BUILT_IN)
class BestWeightsHook(MonitoringHook):
    """Copies the weights, postprocessing and validation metrics of the step that `checkpoint_hook` would mark best."""

    priority = "VERY_LOW"
    observes_only = True
    runs_in_provisional_validation = True

    def __init__(self, checkpoint_hook: CheckpointHook) -> None:
        super().__init__("", None)
        self._checkpoint_hook = checkpoint_hook
        self.step = 0
        self.weights: dict[str, Tensor] = {}
        self._task_weights: dict[str, Tensor] = {}
        self.postprocessing: PostprocessingParameters | None = None
        self.validation_metrics: dict[str, float] = {}

    def check_run(self, runner: Runner) -> None:
        if runner.val_dataloader or not self._checkpoint_hook.monitor.startswith("val/"):
            self._checkpoint_hook.check_run(runner)
            self.monitor = self._checkpoint_hook.monitor
            self.mode = self._checkpoint_hook.mode

    def on_metric(self, runner: Runner, improved: bool) -> None:
        if not improved:
            return
        weights = get_model_weights(runner.model) | runner.get_evaluation_weights()
        base_names = find_frozen_base_names(runner.model, weights)
        self.weights = {
            name: weight.detach().to("cpu", copy=True) for name, weight in weights.items() if name not in base_names
        }
        self._task_weights = {
            name: weight.detach().to("cpu", copy=True)
            for name, weight in _get_task_weights(runner.model, runner.task).items()
        }
        self.step = runner.iter
        self._record_validation(runner)

    @torch.no_grad()
    def restore_task_weights(self, model: nn.Module, task: Task) -> None:
        """Write the best step's values into the parameters and buffers of `task`."""
        for name, weight in _get_task_weights(model, task).items():
            if name in self._task_weights:
                write_contents(weight, self._task_weights[name])

    def after_val(self, runner: Runner) -> None:
        super().after_val(runner)
        self._record_validation(runner)  # A training metric is monitored before its step is validated.

    def _record_validation(self, runner: Runner) -> None:
        if self.weights and self.step == runner.iter and "val" in runner.evaluation_results:
            self.postprocessing = runner.evaluation_results["val"].postprocessing
            self.validation_metrics = {name: value for name, value in runner.metrics.items() if name.startswith("val/")}


def _get_task_weights(model: nn.Module, task: Task) -> dict[str, Tensor]:
    """Return the parameters and buffers of `task` that `model` does not share."""
    model_ids = set(map(id, (*model.parameters(), *model.buffers())))
    weights: dict[str, Tensor] = {**get_all_parameters(model, task), **get_task_buffers(task)}
    return {name: weight for name, weight in weights.items() if id(weight) not in model_ids}
