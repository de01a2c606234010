"""The other trainers, each set up as its docs show, with logging and a checkpoint after each epoch."""

import sys
from functools import partial
from typing import Any

import torch
from torch import nn

from scripts.bench.datasets import TensorBatchLoader, build_dataset, build_loader
from scripts.bench.measuring import (
    LEARNING_RATE,
    WEIGHT_DECAY,
    TrainingTimer,
    build_model,
    build_optimizer,
    compute_loss,
)
from scripts.bench.workloads import WORKLOADS, Workload


def build_lightning_module(network: nn.Module, uses_fused_optimizer: bool = False) -> Any:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def training_step(self, batch: Any, batch_index: int) -> Any:
            loss = compute_loss(self.network(batch[0]), batch[1])
            if not self.trainer.barebones:
                self.log("loss", loss)
            return loss

        def test_step(self, batch: Any, batch_index: int) -> None:
            outputs = self.network(batch[0])
            self.log_dict(
                {"loss": compute_loss(outputs, batch[1]), "accuracy": (outputs.argmax(1) == batch[1]).float().mean()}
            )

        def predict_step(self, batch: Any, batch_index: int) -> Any:
            return self.network(batch[0]).softmax(1).max(1)

        def configure_optimizers(self) -> Any:
            return build_optimizer(self.network, fused=uses_fused_optimizer or None)

    class AdversarialModule(Module):
        def __init__(self) -> None:
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch: Any, batch_index: int) -> None:
            optimizers = dict(zip(dict(network.named_children()), self.optimizers(), strict=True))

            def update_network(name: str, loss: torch.Tensor) -> None:
                optimizers[name].zero_grad()
                self.manual_backward(loss, inputs=list(network.get_submodule(name).parameters()))
                optimizers[name].step()

            loss = network.run_step(batch[0], update_network)
            if not self.trainer.barebones:
                self.log("loss", loss)

        def configure_optimizers(self) -> Any:
            return [build_optimizer(submodule, fused=uses_fused_optimizer or None) for submodule in network.children()]

    return AdversarialModule() if hasattr(network, "run_step") else Module()


def run_lightning(
    workload: Workload,
    run_directory: str,
    uses_channels_last: bool = False,
    is_tuned: bool = False,
    is_compiled: bool = False,
    worker_count: int = 0,
) -> None:
    import lightning
    from lightning.pytorch.callbacks import LambdaCallback
    from lightning.pytorch.loggers import CSVLogger

    timer = TrainingTimer(workload)
    network = build_model(workload)
    is_optimized = uses_channels_last or is_tuned
    if is_optimized and workload.model != "FunctionalCnn":  # Its `.view()` needs the default layout.
        network.to(memory_format=torch.channels_last)
    options = {"barebones": True} if is_tuned else {"logger": CSVLogger(run_directory)}
    trainer = lightning.Trainer(
        max_epochs=workload.epoch_count,
        accelerator="cpu",
        devices=1,
        precision="bf16-mixed" if workload.precision == "bf16" else "32-true",
        default_root_dir=run_directory,
        callbacks=[LambdaCallback(on_train_epoch_start=lambda *_: timer.start_epoch())],
        **options,
    )
    if is_tuned:
        loader = TensorBatchLoader(workload)
    else:
        loader = build_loader(workload, num_workers=worker_count, persistent_workers=worker_count > 0)
    module = build_lightning_module(
        torch.compile(network) if is_compiled else network, uses_fused_optimizer=is_optimized
    )
    trainer.fit(module, loader)
    timer.report_result(network)


def run_mmengine(workload: Workload, run_directory: str) -> None:
    from mmengine.hooks import Hook
    from mmengine.model import BaseModel
    from mmengine.runner import Runner

    timer = TrainingTimer(workload)
    network = build_model(workload)

    class Model(BaseModel):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, inputs: Any, targets: Any, mode: str) -> Any:
            return {"loss": compute_loss(self.network(inputs), targets)}

    class EpochCallback(Hook):
        def before_train_epoch(self, runner: Any) -> None:
            timer.start_epoch()

    Runner(
        Model(),
        run_directory,
        train_dataloader=build_loader(workload),
        optim_wrapper={"optimizer": build_optimizer(network)},
        train_cfg={"by_epoch": True, "max_epochs": workload.epoch_count},
        default_hooks={"logger": {"type": "LoggerHook", "interval": 50}},
        custom_hooks=[EpochCallback()],
    ).train()
    timer.report_result(network)


def run_ignite(workload: Workload, run_directory: str) -> None:
    from ignite.engine import Events, create_supervised_trainer
    from ignite.handlers import ModelCheckpoint

    timer = TrainingTimer(workload)
    network = build_model(workload)
    optimizer = build_optimizer(network)
    trainer = create_supervised_trainer(network, optimizer, compute_loss)
    trainer.add_event_handler(Events.EPOCH_STARTED, timer.start_epoch)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=50), lambda: print(trainer.state.output))
    checkpoint_objects = {"model": network, "optimizer": optimizer, "trainer": trainer}
    trainer.add_event_handler(
        Events.EPOCH_COMPLETED, ModelCheckpoint(run_directory, require_empty=False), checkpoint_objects
    )
    trainer.run(build_loader(workload), workload.epoch_count)
    timer.report_result(network)


def run_huggingface(workload: Workload, run_directory: str) -> None:
    from transformers import Trainer, TrainerCallback, TrainingArguments

    timer = TrainingTimer(workload)
    network = build_model(workload)

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, inputs: Any, labels: Any) -> Any:
            return {"loss": compute_loss(self.network(inputs), labels)}

        def state_dict(self) -> Any:  # Otherwise saving tied weights raises an error.
            return {name: tensor.clone() for name, tensor in super().state_dict().items()}

    class EpochCallback(TrainerCallback):
        def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
            timer.start_epoch()

    def collate_samples(samples: Any) -> Any:
        return dict(zip(("inputs", "labels"), torch.utils.data.default_collate(samples), strict=True))

    arguments = TrainingArguments(
        run_directory,
        per_device_train_batch_size=workload.batch_size,
        num_train_epochs=workload.epoch_count,
        learning_rate=LEARNING_RATE,
        weight_decay=WEIGHT_DECAY,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=50,
        save_strategy="epoch",
        report_to="none",
        use_cpu=True,
        remove_unused_columns=False,
    )
    Trainer(Model(), arguments, collate_samples, build_dataset(workload), callbacks=[EpochCallback()]).train()
    timer.report_result(network)


def run_plain_loop(workload: Workload, run_directory: str) -> None:
    """Run `Gan.run_step` in a PyTorch loop, with torch's fused optimizers and no logs or checkpoints."""
    timer = TrainingTimer(workload)
    network = build_model(workload)
    loader = TensorBatchLoader(workload)
    optimizers = {name: build_optimizer(submodule, fused=True) for name, submodule in network.named_children()}

    def update_network(name: str, loss: torch.Tensor) -> None:
        optimizers[name].zero_grad()
        loss.backward(inputs=optimizers[name].param_groups[0]["params"])
        optimizers[name].step()

    for _ in range(workload.epoch_count):
        timer.start_epoch()
        for inputs, _ in loader:
            network.run_step(inputs, update_network)
    timer.report_result(network)


def run_bare_loop(workload: Workload, run_directory: str) -> None:
    """Run trainer's loader and step in a loop, with its speed-ups, and no hooks, logs or checkpoints."""
    from scripts.bench.ours import build_config
    from trainer_cli import TrainerConfigHelper
    from trainer_cli.builders.runner import build_unsaved_runner

    name = next(name for name, candidate in WORKLOADS.items() if candidate is workload)
    config = TrainerConfigHelper.from_flags(build_config(name, run_directory), overrides={"hooks.timer": None}).config
    timer = TrainingTimer(workload)
    runner = build_unsaved_runner(config)
    with runner.apply_execution_plan() as run_step:
        for epoch in range(workload.epoch_count):
            timer.start_epoch()
            for batch, global_size, _ in runner.train_dataloader.read_epoch(epoch):
                run_step(batch, global_size)
        timer.report_result(runner.model)


CONTENDERS = {
    "lightning": run_lightning,
    "lightning-workers": partial(run_lightning, worker_count=2),
    "lightning-channels-last": partial(run_lightning, uses_channels_last=True),
    "lightning-tuned": partial(run_lightning, is_tuned=True),
    "lightning-compiled": partial(run_lightning, is_tuned=True, is_compiled=True),
    "mmengine": run_mmengine,
    "ignite": run_ignite,
    "huggingface": run_huggingface,
    "bare": run_bare_loop,
    "plain": run_plain_loop,
}

if __name__ == "__main__":
    contender, workload_name, output_directory = sys.argv[1:]
    CONTENDERS[contender](WORKLOADS[workload_name], output_directory)
