"""Runs and uploads on S3 servers with throttling, a missing feature or a denied permission."""

import itertools
import os
from pathlib import Path

import fsspec
import pytest
from helpers import run_training

from trainer_cli import Hook, Model
from trainer_cli.checkpoint.remote.lease import Lease
from trainer_cli.errors import InputError
from trainer_cli.storage import bucket as bucket_module
from trainer_cli.storage.bucket import Bucket


def test_failed_part_is_retried_without_restarting_the_upload(s3, monkeypatch):
    monkeypatch.setattr("s3fs.core.calculate_chunksize", lambda size, chunksize=None: 2**10)
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)
    content = os.urandom(20 * 2**10)
    Path("weights").write_bytes(content)
    part_counter = itertools.count(1)
    s3.request_failure = lambda request: (
        "partNumber" in request["QUERY_STRING"] and next(part_counter) % 10 == 0 and 503
    )
    bucket = Bucket(f"{s3.url}/run")
    bucket.upload_file(Path("weights"), "weights")
    assert next(part_counter) == 23
    assert bucket.read_bytes("weights") == content


def test_user_config_kwargs_are_kept(s3, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"config_kwargs": {"read_timeout": 120}})
    assert Bucket(s3.url)._filesystem.config_kwargs == {"read_timeout": 120, "retries": {"total_max_attempts": 1}}


def test_lease_works_without_conditional_writes(s3, monkeypatch):
    monkeypatch.setattr(bucket_module, "_WRITE_SETTLE_SECONDS", 0)
    s3.request_failure = lambda request: request.get("HTTP_IF_NONE_MATCH") and 501
    bucket = Bucket(f"{s3.url}/run")
    with Lease(bucket).acquire_lease(), pytest.raises(FileExistsError):
        bucket.create_file(".writers/00000001", b"{}")


def test_precondition_failure_without_details_raises_file_exists_error(s3):
    s3.request_failure = lambda request: request.get("HTTP_IF_NONE_MATCH") and 412
    with pytest.raises(FileExistsError):
        Bucket(f"{s3.url}/run").create_file("name", b"")


def test_policy_limited_to_the_run_prefix_is_sufficient(s3, mlp_config, switch_cache_directory):
    s3.failure = lambda method, path: path.endswith("/run") and 403
    run_training("train.num_passes=1", save_dir=f"{s3.url}/run")
    switch_cache_directory()
    Model.load(f"{s3.url}/run")


@pytest.mark.parametrize(
    ("denied_method", "permission"), [("DELETE", "s3:DeleteObject"), ("PUT", "s3:PutObject"), ("GET", "s3:ListBucket")]
)
def test_missing_permission_is_named_before_training(cli, s3, mlp_config, denied_method, permission):
    s3.failure = lambda method, path: method == denied_method and 403
    assert permission in cli("train", f"--save-dir={s3.url}/run", code=2).err
    assert not any("pass-" in path for _, path in s3.requests)


def test_gcs_permission_error_is_not_retried_and_keeps_its_message(monkeypatch):
    def deny_request(*arguments):
        raise OSError("Forbidden: b/bucket/o\nuser does not have storage.objects.create access")

    bucket = Bucket("memory://bucket/run")
    monkeypatch.setattr(bucket._filesystem, "pipe_file", deny_request)
    with pytest.raises(InputError, match=r"storage\.objects\.create"):
        bucket.call_with_retry(bucket.write_bytes, "name", b"")


class BestCheckpointWriterHook(Hook):
    observes_only = True

    def after_train(self, runner):
        runner.saver.wait_for_saves()
        Path(runner.work_dir, "best/report").mkdir()
        Path(runner.work_dir, "best/report/notes.txt").write_text("notes")


def test_file_that_a_hook_writes_into_best_is_uploaded(s3, mlp_config):
    runner = run_training("train.num_passes=2", save_dir=f"{s3.url}/run", hooks={"writer": BestCheckpointWriterHook()})
    assert s3.files.cat(f"{s3.url}/run/{runner.saver.best}/report/notes.txt") == b"notes"
