"""The hook that writes TensorBoard event files."""

import io
import os
import re
import time
from typing import Any

from trainer_cli.engine.hook import Hook
from trainer_cli.engine.metric_logger import LogRow, get_row_metrics
from trainer_cli.engine.runner import Runner
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.extras import import_optional


@declare_capabilities(Capability.BUILT_IN, Capability.REQUIRES_RUN_DIRECTORY)
class TensorBoard(Hook):
    """Write all logged values, images and texts to tensorboard/ in the run directory."""

    observes_only = True
    main_process_only = True

    def __init__(self) -> None:
        self._event_proto = import_optional("tensorboard.compat.proto.event_pb2", "The tensorboard hook")
        self._checkpoint_file_sizes: dict[str, int] = {}
        self._file_sizes_before_provisional: dict[str, int] | None = None
        self._writer: Any = None

    def before_train(self, runner: Runner) -> None:
        self._directory = runner.work_dir / "tensorboard"
        self._directory.mkdir(exist_ok=True)
        if runner.has_steps_left:
            self._truncate_to_checkpoint()
        record_writer = import_optional("tensorboard.summary.writer.record_writer", "The tensorboard hook")
        event_path = self._directory / f"events.out.tfevents.{time.time_ns()}.trainer"
        self._writer = record_writer.RecordWriter(event_path.open("wb", buffering=0))
        self._write_event(file_version="brain.Event:2")
        # A running TensorBoard has already loaded the steps after the checkpoint, and a START event purges them.
        # Its newer loader ignores the first START event of a run, so one is written on every start.
        first_step = runner.iter + 1 if runner.iter else 0
        self._write_event(step=first_step, session_log={"status": self._event_proto.SessionLog.START})
        runner.journal.listeners.append(self._write_row)
        runner.journal.media_listeners.append(self._write_media)

    def after_run(self, runner: Runner) -> None:
        if self._writer:
            self._writer.close()

    def _truncate_to_checkpoint(self) -> None:
        for path in self._directory.glob("events.out.tfevents.*.trainer"):
            if path.name in self._checkpoint_file_sizes:
                os.truncate(path, min(self._checkpoint_file_sizes[path.name], path.stat().st_size))
            else:
                path.unlink()

    def _write_row(self, row: LogRow) -> None:
        if row.get("provisional"):
            self._file_sizes_before_provisional = self.state_dict()
        values = [{"tag": name, "simple_value": value} for name, value in get_row_metrics(row).items()]
        self._write_event(step=row["step"], summary={"value": values})

    def _write_media(self, name: str, content: Any, step: int) -> None:
        value: dict[str, Any] = {"tag": name}
        if isinstance(content, str):
            # TensorBoard renders text as Markdown, which shows indented lines verbatim.
            indented_text = re.sub(r"(?m)^", "    ", content.replace("\r", "\n"))
            value["metadata"] = {"plugin_data": {"plugin_name": "text"}}
            value["tensor"] = {"dtype": "DT_STRING", "string_val": [indented_text.encode()]}
        else:
            png = io.BytesIO()
            content.save(png, "PNG")
            value["image"] = {"height": content.height, "width": content.width, "encoded_image_string": png.getvalue()}
        self._write_event(step=step, summary={"value": [value]})

    def _write_event(self, **fields: Any) -> None:
        self._writer.write(self._event_proto.Event(wall_time=time.time(), **fields).SerializeToString())

    def state_dict(self) -> dict[str, int]:
        """Return the size of each event file, excluding the events of a provisional validation."""
        if self._file_sizes_before_provisional:
            return self._file_sizes_before_provisional
        return {path.name: path.stat().st_size for path in self._directory.iterdir()}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._checkpoint_file_sizes = state
