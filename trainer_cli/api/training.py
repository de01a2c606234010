"""The methods of `Model` that train and evaluate, with the same runner as the commands."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from trainer_cli import registry
from trainer_cli.api import inputs
from trainer_cli.api.best_weights import BestWeightsHook
from trainer_cli.api.core import ModelCore
from trainer_cli.api.layer_callbacks import LayerCallback, register_layer_callbacks
from trainer_cli.api.named_tensors import replace_weights
from trainer_cli.builders import components
from trainer_cli.builders.data.module import DataModule
from trainer_cli.builders.initial_weights import has_different_columns
from trainer_cli.builders.lazy_layers import initialize_lazy_layers
from trainer_cli.builders.model import ModelContext, build_initial_model
from trainer_cli.builders.refit import Refit, check_refit_support, disable_model_selection
from trainer_cli.builders.resume.start_point import StartPoint
from trainer_cli.builders.runner import build_evaluation_runner, build_training_runner
from trainer_cli.config.schema import Component
from trainer_cli.config.validation import replace_data_settings, replace_train_settings
from trainer_cli.data.batch import Batch, count_rows
from trainer_cli.data.loaders.base import Loader
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.data.loaders.stream import StreamLoader
from trainer_cli.data.sources.base import Source
from trainer_cli.engine.dispatch import CallbackDispatcher, HookDispatcher
from trainer_cli.engine.evaluation import Evaluator
from trainer_cli.engine.forward import ForwardPass
from trainer_cli.engine.hook import Hook
from trainer_cli.engine.modes import find_batch_norms
from trainer_cli.errors import InputError, RunError, format_truncated_list
from trainer_cli.hooks.checkpoint import CheckpointHook
from trainer_cli.inference.held_out import ensure_postprocessing, select_model_for_split
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.tasks.base import get_all_parameters
from trainer_cli.utils.capabilities import Capability, has_capability
from trainer_cli.utils.log import log


class TrainingMixin(ModelCore):
    def run_step(self, batch: Any, before: LayerCallback | None = None, after: LayerCallback | None = None) -> float:
        """Return the loss on `(input, target)` or a dict, and update the weights if `training` is set.

        Raises `RunError`, without an update, if the training loss is not finite.
        """
        batch = inputs.convert_to_batch(self._loaded_model, batch)
        self._loaded_model.record_input_specs(batch)
        with register_layer_callbacks(self.module, before, after):
            return self._run_training_step(batch) if self.training else self._compute_evaluation_loss(batch)

    def _compute_evaluation_loss(self, batch: Batch) -> float:
        evaluator = Evaluator(self._forward_pass, list(self.config.get_optimizer_configs()))
        with self._forward_pass.use_evaluation_mode():
            return evaluator.compute_losses(batch)[0]["loss"].item()

    def _run_training_step(self, batch: Batch) -> float:
        step = self._step
        allows_non_finite = step.skip_non_finite
        step.skip_non_finite = True  # A non-finite gradient must not reach the weights.
        try:
            with self._use_training_weights():
                loss = step(batch, count_rows(batch))["loss"].item()
        finally:
            step.skip_non_finite = allows_non_finite
        self._forward_pass.context.step += 1
        self._discard_postprocessing()
        if not (allows_non_finite or math.isfinite(loss)):
            raise RunError(
                f"The loss is {loss}, so the weights were not updated. Check the batch and the learning rate."
            )
        return loss

    def train(
        self,
        passes: int | None = None,
        data: Any = None,
        hooks: Iterable[Hook] = (),
        val: Any = None,
        batch_size: int | None = None,
    ) -> dict[str, float]:
        """Train for `passes` more epochs on `data`, validating on `val`, and return the final metrics.

        Each argument defaults to the config's value. `hooks` run in addition to the config's. No file is written.
        The weights and validation metrics of the step that `hooks.checkpoint` selects as `best` are then restored,
        unless a hook's `after_train` writes weights.
        With `train.refit`, the first call on the config's data then builds a new module, and trains it on all rows.
        """
        if passes is not None and (not isinstance(passes, int) or passes < 1):
            actual = passes if isinstance(passes, int | float) else f"a {type(passes).__name__}"
            raise InputError(f"`passes` must be a positive integer, but is {actual}. The data is the second argument.")
        hooks = list(hooks)
        start_point = self._start_point if data is None and val is None else None
        if self.config.train.refit and not (start_point or self._data.is_refit):
            log.warning(
                "train.refit=true is not applied. It needs an untrained model from Model.from_config, "
                "and neither `data` nor `val`."
            )
        refit = self._train_phase(passes, data, hooks, val, batch_size, will_refit=bool(start_point))
        if start_point and refit:
            self._train_refit(refit, start_point, hooks, batch_size)
        return self.metrics

    def _train_refit(self, refit: Refit, start_point: StartPoint, hooks: list[Hook], batch_size: int | None) -> None:
        """Replace the validated model with a new one, and train that on all rows."""
        validated_model = self._loaded_model
        validation_metrics = {name: value for name, value in self.metrics.items() if name.startswith("val/")}
        validated_wrappers = vars(self).pop("_optimizer_wrappers")
        self._reset_step()
        context = build_initial_model(refit.build_data(self.config, self._forward_pass.group), start_point)
        self._loaded_model = LoadedModel(context, context.track_inference_state())
        self._completed_epoch_count = 0
        for name, wrapper in self._optimizer_wrappers.items():  # The caller may have changed the learning rate.
            wrapper.set_options(validated_wrappers[name].get_options())
        self._train_phase(None, None, hooks, None, batch_size, refit=refit)
        self._loaded_model.validated_model = validated_model
        self.metrics |= validation_metrics

    def _train_phase(
        self,
        passes: int | None,
        data: Any,
        hooks: list[Hook],
        val: Any,
        batch_size: int | None,
        will_refit: bool = False,
        refit: Refit | None = None,
    ) -> Refit | None:
        """Train, and restore the best weights. With `will_refit`, return the description of the next phase."""
        data_seed = self.config.train.seed + self._completed_epoch_count * 2**32
        loaders = self._build_training_loaders(data, val, batch_size, data_seed)
        duration = {"num_passes": passes, "num_steps": None, "max_steps": None} if passes else {}
        run_seed = data_seed + self._completed_epoch_count
        config = replace_train_settings(self.config, **duration, start_pass=0, seed=run_seed)
        initialize_lazy_layers(self._forward_pass, loaders["train"], self.config.train.seed)
        all_hooks = self._build_configured_hooks() | _index_hooks_by_name(hooks)
        best_hook = self._build_best_weights_hook()
        if self._data.is_refit and "val" not in loaders:
            all_hooks = disable_model_selection(all_hooks)
        elif best_hook:
            all_hooks["checkpoint"] = best_hook
        callbacks = CallbackDispatcher(components.build_callbacks(self.config, self._data.pipeline.get_ops_by_name()))
        self._discard_postprocessing()
        try:
            runner = build_training_runner(
                config, self._step, loaders, HookDispatcher(all_hooks), callbacks, refit=refit
            )
            if will_refit:
                check_refit_support(runner, self._loaded_model.model_context, _index_hooks_by_name(hooks))
            with self._use_training_weights():
                self.metrics = runner.train()
            self._flush_virtual_batch()
        finally:
            for wrapper in self._optimizer_wrappers.values():
                wrapper.remove_schedule()
            self._forward_pass.modes.train(self.training)
        self._completed_epoch_count += runner.epoch
        self._forward_pass.context.postprocessing = runner.postprocessing
        replace_weights(self.module, runner.get_evaluation_weights())
        if runner.has_final_weights:
            best_hook = None
        if best_hook and best_hook.weights:
            replace_weights(self.module, best_hook.weights)
            best_hook.restore_task_weights(self.module, self.task)
            self._forward_pass.context.postprocessing = best_hook.postprocessing
            self.metrics |= best_hook.validation_metrics
        if not will_refit:
            return None
        step = best_hook.step if best_hook and best_hook.weights else runner.iter
        return Refit.from_runner(
            runner, step, self._data.validation_split.method, self._forward_pass.context.postprocessing
        )

    def _build_best_weights_hook(self) -> BestWeightsHook | None:
        """Return the replacement for the config's checkpoint hook, or None if that is disabled."""
        for name, hook_config in self.config.hooks.items():
            if hook_config and registry.resolve_component("hook", hook_config.type) is CheckpointHook:
                return BestWeightsHook(components.build_component("hook", hook_config, f"hooks.{name}"))
        return None

    def _build_training_loaders(self, data: Any, val: Any, batch_size: int | None, seed: int) -> dict[str, Loader]:
        loader = self._build_loader(data, "train", batch_size)
        if isinstance(loader, IndexedLoader | StreamLoader):
            loader = self._data.to_training_loader(replace(loader, seed=seed))
        loaders = {"train": loader}
        if val is not None:
            loaders["val"] = self._build_loader(val, "val", batch_size)
        elif data is None:
            for split in self._data.get_split_names("val"):
                loaders[split] = self._build_loader(None, split, batch_size)
        return loaders

    def _build_configured_hooks(self) -> dict[str, Hook]:
        """Build the config's hooks, except those that need a run directory."""
        excluded_types = [
            hook_config.type
            for hook_config in self.config.hooks.values()
            if hook_config
            and has_capability(registry.resolve_component("hook", hook_config.type), Capability.REQUIRES_RUN_DIRECTORY)
        ]
        return components.build_hooks(self.config, is_main=True, excluded_types=excluded_types)

    def evaluate(self, data: Any = None, hooks: Iterable[Hook] = (), batch_size: int | None = None) -> dict[str, float]:
        """Return the loss and metrics on `data`: by default the config's test split, or else its validation split."""
        if data is None and self._data.get_split_names("test"):
            data = "test"
        is_validation_split = data is None or (isinstance(data, str) and data == "val")
        selected_model = select_model_for_split(self._loaded_model, "val" if is_validation_split else "test")
        if selected_model is not self._loaded_model:
            self.metrics = (
                type(self).__new__(type(self))._set_loaded_model(selected_model).evaluate("val", hooks, batch_size)
            )
            return self.metrics
        if is_validation_split:
            splits = self._data.get_split_names("val") or ["val"]
            loaders = {split: self._build_loader(None, split, batch_size) for split in splits}
        else:
            loaders = {"val": self._build_loader(data, "val", batch_size)}
            ensure_postprocessing(self._loaded_model)
        hook_dispatcher = HookDispatcher(_index_hooks_by_name(hooks))
        runner = build_evaluation_runner(self.config, self._forward_pass, loaders, hook_dispatcher, is_validation_split)
        self.metrics = runner.evaluate("val").metrics
        return self.metrics

    def setup_virtual_batch(self, multiplier: int, lr: float | None = None, momentum: float | None = None) -> None:
        """Update once every `multiplier` steps, with the mean gradient. `momentum` is that of batch norm."""
        if multiplier < 1:
            raise InputError(f"multiplier={multiplier} must be at least 1.")
        self._reset_step()
        self._virtual_batch_multiplier = multiplier
        if lr is not None:
            self._first_optimizer_wrapper.set_options({"lr": lr})
        if momentum is not None:
            for layer in find_batch_norms(self.module):
                layer.momentum = momentum

    def _build_loader(self, data: Any, split: str, batch_size: int | None) -> Loader:
        """Return a loader over `data`, or over the config's `split` if `data` is None."""
        model = self._loaded_model
        if inputs.is_prebatched(model, data):
            if self._data.pipeline.drop_debug_ops().ops:
                log.warning(
                    f"`data` is a {type(data).__name__} of batches, so it is used as model input: "
                    "data.ops are not applied."
                )
            prebatched_loader = inputs.PrebatchedLoader(model, data)
            model.record_input_specs(prebatched_loader.get_first_batch())
            return prebatched_loader
        if data is None or (isinstance(data, str) and data in ("train", "val", "test", *self._data.split_names)):
            loader = self._data.build_evaluation_loader(data or split, split == "train")
        else:
            source_config = inputs.resolve_source_config(model, data)
            if source_config and not (model.state or self._data.spec.targets):
                self._fit_preprocessing(source_config)
            rows = inputs.load_labelled_rows(model, source_config or data)
            loader = self._data.build_source_loader(rows) if isinstance(rows, Source) else model.build_rows_loader(rows)
        if not self._data.spec.tensors:
            model.record_input_specs(loader.get_first_batch(1))
        return replace(loader, batch_size=batch_size or loader.batch_size)

    def _fit_preprocessing(self, source_config: Component) -> None:
        """Fit the class labels and other missing preprocessing on `source_config`, for a module without a config."""
        forward_pass = self._forward_pass
        inherited_preprocessing = self._loaded_model.model_context.get_preprocessing()
        config = replace_data_settings(
            self.config, train=source_config, val=None, val_fraction=None, folds=None, test=None
        )
        data = DataModule(config, forward_pass.group)
        data.float_dtype = self._data.float_dtype
        data.fit_preprocessing(inherited_preprocessing)
        if has_different_columns(inherited_preprocessing.spec, data.spec):
            raise InputError(
                f"The table has different columns ({format_truncated_list(data.spec.get_used_columns())}) than the "
                f"backbone was trained on ({format_truncated_list(inherited_preprocessing.spec.get_used_columns())})."
            )
        task = forward_pass.task
        task_has_parameters = len(get_all_parameters(self.module, task)) > len(list(self.module.parameters()))
        if not (self._has_custom_task or task_has_parameters):
            task = components.build_task(data.config, data.spec)  # A task keeps the spec that it was built with.
            components.move_task_to_device(task, self.device)
        self._reset_step()
        new_forward_pass = ForwardPass(forward_pass.modes, task, forward_pass.group, forward_pass.precision)
        self._loaded_model.model_context = ModelContext(data, new_forward_pass)


def _index_hooks_by_name(hooks: Iterable[Hook]) -> dict[str, Hook]:
    return {f"{index} ({type(hook).__name__})": hook for index, hook in enumerate(hooks)}
