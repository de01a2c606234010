"""The hook that sends a run to Weights & Biases."""

import os
from typing import Any, Literal

from trainer_cli.checkpoint import atomic_files
from trainer_cli.engine.metric_logger import LogRow, get_row_metrics
from trainer_cli.engine.runner import Runner
from trainer_cli.hooks.tracker import Media, Tracker, get_entry_step, get_tracked_config, get_tracked_run_name
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.extras import import_optional


@declare_capabilities(Capability.BUILT_IN, Capability.USES_TRACKING_SERVER, Capability.REQUIRES_RUN_DIRECTORY)
class Wandb(Tracker):
    """Send the config and all logged values to Weights & Biases. `mode: offline` stores them in the run directory.

    `project` defaults to WANDB_PROJECT, or else `trainer`. The summary has the metrics of the best checkpoint.
    """

    uploads_run_data = True

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        run_name: str | None = None,
        tags: list[str] | None = None,
        mode: Literal["online", "offline"] | None = None,
    ) -> None:
        self._wandb = import_optional("wandb", "The wandb hook")
        self.project = project or os.environ.get("WANDB_PROJECT") or "trainer"
        self.entity = entity
        self.run_name = run_name or os.environ.get("WANDB_NAME")
        self.tags = tags
        self.mode = mode
        self._run: Any = None

    def connect_to_server(self, runner: Runner) -> None:
        if self._run:  # The client buffers and retries internally.
            return
        self._run = self._wandb.init(
            project=self.project,
            entity=self.entity,
            name=get_tracked_run_name(runner, self.run_name),
            tags=self.tags,
            mode=self.mode,
            id=runner.run_id,
            resume="allow",
            reinit="create_new",
            dir=runner.work_dir,
            config=get_tracked_config(runner),
            settings=self._wandb.Settings(console="off", silent=True),
        )
        # An offline run cannot query the last step of the previous process, so that is stored in a file.
        self._next_step_path = runner.work_dir / "wandb" / f"next-step-{runner.run_id}"
        if self._run.offline and self._next_step_path.exists():
            self._first_new_step = int(self._next_step_path.read_text())
        else:
            self._first_new_step = self._run.step
        self._uncommitted_step = self._first_new_step - 1

    def send_entries(self, entries: list[LogRow | Media]) -> None:
        for entry in entries:
            step = get_entry_step(entry)
            if step >= self._first_new_step:
                self._uncommitted_step = step
                self._run.log(self._convert_entry(entry), step=step)
        self._save_next_step(self._uncommitted_step)  # W&B commits a step only when a later one begins.

    def _convert_entry(self, entry: LogRow | Media) -> dict[str, Any]:
        if not isinstance(entry, Media):
            return get_row_metrics(entry)
        return {entry.name: entry.content if isinstance(entry.content, str) else self._wandb.Image(entry.content)}

    def send_summary(self, metrics: dict[str, float], step: int) -> None:
        self._run.log({}, commit=True)  # The last step would otherwise be committed later, and replace the summary.
        self._run.summary.update(metrics)

    def close(self, status: str) -> None:
        self._run.finish(exit_code=0 if status in ("finished", "paused") else 1)
        self._save_next_step(self._uncommitted_step + 1)

    def _save_next_step(self, step: int) -> None:
        atomic_files.write_text(self._next_step_path, str(max(step, self._first_new_step)))
