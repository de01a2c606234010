import math

from helpers import build_image_loader, concatenate_batches
from hypothesis import given
from hypothesis import strategies as st

from trainer_cli.data.loaders.indexed import Placement
from trainer_cli.data.ops.mixup import Mixup
from trainer_cli.data.samplers import ShuffleSampler
from trainer_cli.domains.vision.ops.geometry import RandomFlip


def read_shuffled_epoch(sample_count, batch_size, epoch, **options):
    ops = [RandomFlip(), Mixup()]
    loader, _ = build_image_loader(ops, sample_count, batch_size, sampler=ShuffleSampler(), **options)
    return list(loader.iterate_batches(epoch))


def has_local_rows(global_size, rank, world_size):
    return math.ceil(global_size * rank / world_size) < math.ceil(global_size * (rank + 1) / world_size)


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 4), st.integers(0, 3))
def test_ranks_partition_each_batch_without_loss_or_repetition(sample_count, batch_size, world_size, epoch):
    global_batches = read_shuffled_epoch(sample_count, batch_size, epoch)
    batches_by_rank = [
        read_shuffled_epoch(sample_count, batch_size, epoch, placement=Placement(rank=rank, world_size=world_size))
        for rank in range(world_size)
    ]
    assert sorted(concatenate_batches(global_batches, "id").tolist()) == list(range(sample_count))
    for global_batch, *local_batches in zip(global_batches, *batches_by_rank, strict=True):
        global_size = len(global_batch["id"])
        real_batches = [
            batch for rank, batch in enumerate(local_batches) if has_local_rows(global_size, rank, world_size)
        ]
        assert concatenate_batches(real_batches).equal(global_batch["input"])


def test_adjacent_seeds_and_epochs_have_distinct_orders():
    orders = {
        tuple(concatenate_batches(read_shuffled_epoch(30, 30, epoch, seed=seed), "id").tolist())
        for seed in (0, 1)
        for epoch in (0, 1)
    }
    assert len(orders) == 4
