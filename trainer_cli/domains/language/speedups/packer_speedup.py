"""The base class of the speed-ups that set the forward pass's `packer`."""

from collections.abc import Iterator
from contextlib import contextmanager

from trainer_cli.execution.speedup import Speedup


class PackerSpeedup(Speedup):
    """A subclass installs its packer in `prepare`. It is removed when the run ends."""

    @contextmanager
    def around_run(self) -> Iterator[None]:
        self.prepare()
        try:
            yield
        finally:
            self.workload.forward_pass.packer = None
