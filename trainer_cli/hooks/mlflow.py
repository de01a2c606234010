"""The hook that sends a run to MLflow."""

import logging
import os
import re
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any, Literal
from urllib.parse import urlparse

from trainer_cli import registry
from trainer_cli.checkpoint.names import format_step_checkpoint_name
from trainer_cli.checkpoint.reader import Checkpoint
from trainer_cli.config.components import list_components_recursively
from trainer_cli.engine.metric_logger import LogRow, get_row_metrics
from trainer_cli.engine.runner import Runner
from trainer_cli.errors import InputError
from trainer_cli.hooks.tracker import Media, Tracker, get_tracked_config, get_tracked_run_name
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.extras import import_optional
from trainer_cli.utils.log import log
from trainer_cli.utils.system import open_sqlite_url

_MLFLOW_STATUS = {"finished": "FINISHED", "paused": "KILLED"}
_MAX_PARAMETER_LENGTH = 500
_MAX_KEY_LENGTH = 240  # MLflow accepts 250 characters, including the digest suffix.
_MODEL_NAME = "model"
_MAX_AUTO_MODEL_BYTES = 10**9
_EXPORT_FUNCTION = "inference.export.mlflow.exporter:export_checkpoint"  # It is in a higher layer than hooks.


@declare_capabilities(Capability.BUILT_IN, Capability.USES_TRACKING_SERVER, Capability.REQUIRES_RUN_DIRECTORY)
class Mlflow(Tracker):
    """Send the config and all logged values to MLflow: to `tracking_uri`, or to mlflow.db in the run directory.

    `tracking_uri` defaults to MLFLOW_TRACKING_URI, and `experiment` to MLFLOW_EXPERIMENT_NAME or else `trainer`.
    The metrics of the best checkpoint are sent as `best/val/...` and `best/test/...`. With `log_model`, a
    finished run also logs its model, as `trainer export --format mlflow` writes it. `auto` skips a model above
    1 GB, and one that would take your code or files to a server.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        experiment: str | None = None,
        run_name: str | None = None,
        log_model: bool | Literal["auto"] = "auto",
    ) -> None:
        self._mlflow = import_optional("mlflow", "The mlflow hook")
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        self.tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        self.experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME") or "trainer"
        self.run_name = run_name
        self.log_model = log_model
        self._exit_stack = ExitStack()

    def before_train(self, runner: Runner) -> None:
        try:
            self._client = (
                self._mlflow.MlflowClient(self.tracking_uri) if self.tracking_uri else self._open_database(runner)
            )
        except self._mlflow.MlflowException as error:
            raise InputError(f"hooks.mlflow: {error.message.splitlines()[0]}") from None
        if self.log_model == "auto" and self.tracking_uri and not _find_skip_reason(runner, is_remote=True):
            log.info("MLflow will also receive the final model. To prevent that, set the hook's log_model=false.")
        super().before_train(runner)

    def _open_database(self, runner: Runner) -> Any:
        """Return a client of the run's mlflow.db. If its schema is incompatible, archive and recreate it."""
        path = runner.work_dir / "mlflow.db"
        try:
            return self._mlflow.MlflowClient(self._exit_stack.enter_context(open_sqlite_url(path)))
        except self._mlflow.MlflowException as error:
            if "database schema" not in error.message:
                raise
        archived_path = path.rename(path.with_name(f"mlflow-{time.strftime('%Y%m%d-%H%M%S')}.db"))
        log.info(f"Renamed {path} to {archived_path.name}, because it has another MLflow version's schema.")
        return self._mlflow.MlflowClient(self._exit_stack.enter_context(open_sqlite_url(path)))

    def after_run(self, runner: Runner) -> None:
        with self._exit_stack:
            super().after_run(runner)
            is_final_phase = runner.status == "finished" and not runner.train_next_phase
            if self.log_model and is_final_phase and not self._get_backlog_marker_path(runner).exists():
                self._send_final_model(runner)

    def _send_final_model(self, runner: Runner) -> None:
        """Log the best checkpoint. If the upload fails or is interrupted, the next `trainer train` repeats it."""
        checkpoint = runner.saver and runner.saver.open_best_checkpoint()
        if not checkpoint:
            return
        marker_path = self._get_backlog_marker_path(runner)
        marker_path.touch()
        try:
            self._log_checkpoint(runner, checkpoint)
        except InputError as error:
            log.warning(f"The model was not logged to MLflow: {error}")
        except Exception as error:  # The client's network errors have no common base class.
            cause = str(error).partition("\n")[0][:200]
            log.warning(f"Logging the model to MLflow failed: {cause}. Run the same command to try again.")
            return
        marker_path.unlink()

    def _log_checkpoint(self, runner: Runner, checkpoint: Checkpoint) -> None:
        client = self._client
        run = client.get_run(self._run_id)
        digest = checkpoint.manifest.compute_content_digest()
        if run.data.tags.get("trainer_model") == digest:
            return
        is_remote = urlparse(run.info.artifact_uri).scheme not in ("", "file")
        if self.log_model == "auto" and (reason := _find_skip_reason(runner, is_remote)):
            log.info(f"The model was not logged to MLflow, because {reason}. To log it, set the hook's log_model=true.")
            return
        with tempfile.TemporaryDirectory() as directory:
            registry.load_attribute(_EXPORT_FUNCTION)(checkpoint, Path(directory))
            model_id = client.create_logged_model(run.info.experiment_id, _MODEL_NAME, self._run_id).model_id
            client.log_model_artifacts(model_id, directory)
        client.finalize_logged_model(model_id, "READY")
        client.log_outputs(self._run_id, [self._mlflow.entities.LoggedModelOutput(model_id, checkpoint.manifest.step)])
        client.set_tag(self._run_id, "trainer_model", digest)
        log.info(f"Logged the model to MLflow as models:/{model_id}.")

    def connect_to_server(self, runner: Runner) -> None:
        client = self._client
        experiment_id = self._get_or_create_experiment(runner)
        runs = client.search_runs([experiment_id], f"tags.trainer_run = '{runner.run_id}'")
        if runs:
            run = runs[0]
        else:
            run_name = get_tracked_run_name(runner, self.run_name)
            run = client.create_run(experiment_id, tags={"trainer_run": runner.run_id}, run_name=run_name)
        self._run_id = run.info.run_id
        client.update_run(self._run_id, "RUNNING")
        if not run.data.params:
            parameters = [
                self._mlflow.entities.Param(_sanitize_key(key), str(value)[:_MAX_PARAMETER_LENGTH])
                for key, value in get_tracked_config(runner).items()
            ]
            client.log_batch(self._run_id, params=parameters)
        # MLflow cannot delete values. A resumed run reproduces the steps that it already has, so those are skipped.
        self._stored_metrics = {
            (metric.key, metric.step)
            for key in run.data.metrics
            for metric in client.get_metric_history(self._run_id, key)
        }

    def _get_or_create_experiment(self, runner: Runner) -> str:
        experiment = self._client.get_experiment_by_name(self.experiment)
        if experiment:
            return experiment.experiment_id
        artifact_location = None if self.tracking_uri else (runner.work_dir / "mlflow-artifacts").as_uri()
        return self._client.create_experiment(self.experiment, artifact_location)

    def send_entries(self, entries: list[LogRow | Media]) -> None:
        values: dict[tuple[str, int], float] = {}
        for entry in entries:
            if isinstance(entry, Media):
                self._send_media(entry)
                continue
            for name, value in get_row_metrics(entry).items():
                values[_sanitize_key(name), entry["step"]] = value
        self._send_new_values(values)

    def send_summary(self, metrics: dict[str, float], step: int) -> None:
        self._send_new_values({(_sanitize_key(f"best/{name}"), step): value for name, value in metrics.items()})

    def _send_new_values(self, values: dict[tuple[str, int], float]) -> None:
        timestamp = int(time.time() * 1000)
        new_metrics = [
            self._mlflow.entities.Metric(key, value, timestamp, step)
            for (key, step), value in values.items()
            if (key, step) not in self._stored_metrics
        ]
        self._client.log_batch(self._run_id, metrics=new_metrics)

    def _send_media(self, media: Media) -> None:
        path = PurePosixPath(re.sub(r"[^\w -]", "_", media.name), format_step_checkpoint_name(media.step))
        if isinstance(media.content, str):
            self._client.log_text(self._run_id, media.content, f"{path}.txt")
        else:
            self._client.log_image(self._run_id, media.content, artifact_file=f"{path}.png")

    def close(self, status: str) -> None:
        self._client.set_terminated(self._run_id, _MLFLOW_STATUS.get(status, "FAILED"))


def _find_skip_reason(runner: Runner, is_remote: bool) -> str | None:
    """Return why `log_model: auto` does not log the model, or None. `is_remote` describes the artifact store."""
    byte_count = sum(parameter.nbytes for parameter in runner.model.parameters())
    if byte_count > _MAX_AUTO_MODEL_BYTES:
        return f"it has {byte_count:,} bytes, and the limit of log_model=auto is {_MAX_AUTO_MODEL_BYTES:,}"
    components = list_components_recursively(runner.config.to_dict())
    if is_remote and (runner.config.imports or not all(component.is_built_in for component in components)):
        return "it would upload your code, and any files that its options name"
    return None


def _sanitize_key(name: str) -> str:
    """Return `name` if MLflow accepts it, and otherwise a valid key that a digest keeps distinct from all others."""
    # MLflow also rejects a key that differs from its normalized form as a path.
    key = re.sub(r"[^\w./ -]|^[./]|/$|(?<=/)[./]", "_", name[:_MAX_KEY_LENGTH])
    return key if key == name else f"{key}-{digest_values(name)[:8]}"
