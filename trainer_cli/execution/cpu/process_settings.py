"""Process-wide settings that speed up a step on a CPU. They are restored when the run ends."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from trainer_cli.execution.speedup import Speedup
from trainer_cli.utils.malloc import load_glibc, set_malloc_thresholds


class SingleThread(Speedup):
    """Use one thread for an overhead-bound step, where waking more threads costs more than it saves."""

    changes_process = True

    def why_not(self) -> str | None:
        if self.plan.device != "cpu":
            return f"the device is {self.plan.device}, not cpu"
        if self.workload.train.threads:
            return f"train.threads={self.workload.train.threads} is set"
        if not self.plan.is_tiny:
            return "the step is large enough for several threads"
        return None

    def prepare(self) -> None:
        self.plan.thread_count = 1


class NativeKernels(Speedup):
    """Disable oneDNN for an overhead-bound step. Its GELU takes twice as long as torch's own on a small tensor."""

    changes_process = True

    def why_not(self) -> str | None:
        if (self.plan.device, self.plan.precision) != ("cpu", "fp32"):
            return "the step is not in fp32 on a CPU"
        if not self.plan.is_tiny:
            return "the step is large enough for oneDNN"
        if any(isinstance(module, nn.modules.conv._ConvNd | nn.RNNBase) for module in self.model.modules()):
            return "the model has convolutional or recurrent layers, which are faster on oneDNN"
        return None

    @contextmanager
    def around_run(self) -> Iterator[None]:
        was_enabled = torch.backends.mkldnn.enabled
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        try:
            yield
        finally:
            torch.backends.mkldnn.enabled = was_enabled


class KeepMemory(Speedup):
    """Make glibc retain freed memory. Otherwise each step would request its activations' pages from the kernel."""

    changes_process = True

    def why_not(self) -> str | None:
        if self.plan.device != "cpu":
            return f"the device is {self.plan.device}, not cpu"
        if not load_glibc():
            return "the C library is not glibc"
        if self.plan.process_count > 1 and self.workload.train.strategy == "fsdp":
            return "train.strategy=fsdp is meant to minimize memory"
        return None

    @contextmanager
    def around_run(self) -> Iterator[None]:
        set_malloc_thresholds(trim_bytes=2**31 - 1, mmap_bytes=2**28)
        try:
            yield
        finally:
            set_malloc_thresholds(trim_bytes=2**26, mmap_bytes=2**25)  # The maxima of glibc's dynamic thresholds.
