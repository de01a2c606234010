"""Attaching the config's sampler to a training loader."""

from dataclasses import replace

from trainer_cli.builders.components import prefix_errors
from trainer_cli.builders.data.components import build_sampler
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.folds import MemberRows, MemberSampler
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.data.splits import Folds
from trainer_cli.errors import InputError


def attach_sampler(loader: IndexedLoader, config: TrainerConfig) -> IndexedLoader:
    """Return a copy of `loader` whose rows are repeated by `data.repeat` and ordered by the config's sampler."""
    sampler = build_sampler(config, loader.source)
    repeat_count = config.data.repeat
    with prefix_errors("data.sampler"):
        if repeat_count > 1:
            if sampler.has_state:
                raise InputError(f"a custom sampler defines the epoch length, so remove data.repeat={repeat_count}.")
            loader = replace(loader, rows=loader.get_row_indices().repeat(repeat_count))
            sampler.may_repeat = True
        sampler.bind_source(loader.source, loader.get_row_indices(), loader.batch_size)
    return replace(loader, sampler=sampler)


def attach_fold_samplers(loader: IndexedLoader, config: TrainerConfig, folds: Folds) -> IndexedLoader:
    """Return a copy of `loader` whose batches contain one batch for each fold model, from its training rows."""
    fold_count = len(folds.training_indices)
    samplers = [build_sampler(config, loader.source) for _ in range(fold_count)]
    with prefix_errors("data.sampler"):
        member_rows = MemberRows(loader.source, folds)
        sampler = MemberSampler(member_rows, samplers, loader.batch_size, config.data.repeat)
    row_indices = member_rows.interleave_indices(sampler.rows)
    return replace(
        loader, source=member_rows, rows=row_indices, sampler=sampler, batch_size=loader.batch_size * fold_count
    )
