"""Fixtures that compute the result of a slow pure function once for all tests."""

import functools
from contextlib import ExitStack
from importlib import metadata
from unittest import mock

import pytest
import torch
import typer

from trainer_cli import registry
from trainer_cli.cli import main
from trainer_cli.data.tables import schema_inference


@pytest.fixture(autouse=True, scope="session")
def shared_column_stats():
    """Compute the statistics of equal cells once. Many tests read the same table, and the query is slow to plan."""
    compute_column_stats = schema_inference.compute_column_stats
    stats_by_input = {}

    def get_column_stats(table, select, assume_simple=False):
        digest = table.query_row(f"SELECT md5(to_json(list(cell_row))) FROM ({select}) AS cell_row")
        if (digest, assume_simple) not in stats_by_input:
            stats_by_input[digest, assume_simple] = compute_column_stats(table, select, assume_simple)
        return dict(stats_by_input[digest, assume_simple])

    with mock.patch.object(schema_inference, "compute_column_stats", get_column_stats):
        yield


@pytest.fixture(autouse=True, scope="session")
def shared_distribution_index():
    """Read the file lists of the installed distributions once, instead of for each MLflow export."""
    with mock.patch.object(metadata, "packages_distributions", functools.cache(metadata.packages_distributions)):
        yield


@pytest.fixture(autouse=True, scope="session")
def shared_command_parsers():
    """Build each command's parser once, except in a test that replaces the domains' manifests."""
    build_app = main.build_app
    manifests = list(registry.MANIFESTS)

    @functools.cache
    def build_parser(*arguments):
        return typer.main.get_command(build_app(*arguments))

    def get_parser(*arguments):
        return build_parser(*arguments) if list(registry.MANIFESTS) == manifests else build_app(*arguments)

    with mock.patch.object(main, "build_app", get_parser):
        yield


@pytest.fixture(autouse=True, scope="session")
def shared_onnx_registry():
    """Build torch's table of ONNX operators once. Each export would parse their source code again."""
    export = torch.onnx.export

    @functools.cache
    def patch_registry():
        from torch.onnx._internal.exporter._registration import ONNXRegistry  # The import takes a second.

        build_registry = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
        stack.enter_context(mock.patch.object(ONNXRegistry, "from_torchlib", build_registry))

    def export_with_shared_registry(*arguments, **options):
        patch_registry()
        return export(*arguments, **options)

    with ExitStack() as stack, mock.patch.object(torch.onnx, "export", export_with_shared_registry):
        yield
