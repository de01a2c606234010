"""Runs that earlier releases stored on two processes resume as in those releases. They share one launch."""

from contextlib import chdir
from pathlib import Path

from helpers import REPOSITORY_ROOT
from rank_worker import launch_ranks
from stored_runs import assert_resumed_like_format_1, assert_resumed_like_format_2, copy_stored_project

ASSERTIONS_BY_FIXTURE = {
    "format_1/fsdp": assert_resumed_like_format_1,
    "format_2/fsdp": assert_resumed_like_format_2,
    "format_2/two_processes": assert_resumed_like_format_2,
}


def test_stored_distributed_runs_resume():
    expected_by_fixture = {}
    jobs = []
    for fixture in ASSERTIONS_BY_FIXTURE:
        directory = Path(fixture).absolute()
        directory.mkdir(parents=True)
        with chdir(directory):
            expected_by_fixture[fixture] = copy_stored_project(REPOSITORY_ROOT / "tests" / fixture)
        jobs.append({"function": "run_training_job", "directory": str(directory), "options": {"settings": []}})
    results = launch_ranks(Path("launch").absolute(), 2, "shared_memory", jobs)
    assert [rank_results[0].get("error") for rank_results in results] == [None] * len(jobs)
    for fixture, assert_resumed in ASSERTIONS_BY_FIXTURE.items():
        with chdir(fixture):
            assert_resumed(expected_by_fixture[fixture])
