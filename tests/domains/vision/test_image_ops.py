import itertools

import pytest
import torch
from helpers import build_image_loader, concatenate_batches
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from trainer_cli.data.fields import FieldSpec
from trainer_cli.data.pipeline import Pipeline
from trainer_cli.domains.vision.ops.geometry import CenterCrop, RandomCrop, RandomFlip, RandomResizedCrop, Resize
from trainer_cli.domains.vision.ops.pixels import ColorJitter, RandomErasing
from trainer_cli.errors import InputError

RANDOM_OPS = [RandomCrop(5, 2), RandomFlip(), RandomResizedCrop(4), ColorJitter(), RandomErasing()]


def apply_op(op, sample_count, batch_size=None, epoch=0):
    """Return the results of `op` for one epoch, and its inputs."""
    loader, images = build_image_loader([op], sample_count, batch_size or sample_count)
    return concatenate_batches(loader.iterate_batches(epoch)), images


@given(st.sampled_from(RANDOM_OPS), st.integers(1, 9))
def test_random_values_do_not_depend_on_the_batch_size(op, batch_size):
    torch.testing.assert_close(apply_op(op, 20, batch_size, epoch=1)[0], apply_op(op, 20, epoch=1)[0])


@pytest.mark.parametrize("op", RANDOM_OPS)
def test_random_values_differ_between_epochs(op):
    assert not apply_op(op, 20, epoch=1)[0].equal(apply_op(op, 20, epoch=2)[0])


def test_random_crop_returns_windows_at_every_offset():
    crops, images = apply_op(RandomCrop((6, 7), 1), 200)
    offsets = set()
    for crop, padded_image in zip(crops, functional.pad(images, [1] * 4), strict=True):
        (offset,) = [
            (top, left)
            for top, left in itertools.product(range(3), repeat=2)
            if crop.equal(padded_image[:, top : top + 6, left : left + 7])
        ]
        offsets.add(offset)
    assert len(offsets) == 9


def test_random_flip_mirrors_about_half_of_the_images():
    results, images = apply_op(RandomFlip(), 200)
    is_flipped = (results != images).flatten(1).any(1)
    assert 70 < is_flipped.sum() < 130
    assert results[is_flipped].equal(images[is_flipped].flip(3))


@pytest.mark.parametrize(
    "op", [RandomResizedCrop((6, 7), (1, 1), (7 / 6, 7 / 6)), ColorJitter(0, 0, 0), RandomErasing(p=0)]
)
def test_op_with_neutral_options_is_the_identity(op):
    torch.testing.assert_close(*apply_op(op, 4))


def test_center_crop_returns_the_central_window():
    crops, images = apply_op(CenterCrop((2, 3)), 4)
    assert crops.equal(images[:, :, 2:4, 2:5])


def test_random_erasing_of_the_full_area_fills_every_pixel():
    results, _ = apply_op(RandomErasing(1, (1, 1), (7 / 6, 7 / 6), value=9), 4)
    assert results.eq(9).all()


def test_field_declared_as_a_mask_is_not_interpolated():
    op = Resize(5, keys=["input", "regions"])
    batch = {"input": torch.rand(1, 1, 2, 2), "regions": torch.tensor([[[0.0, 1.0], [1.0, 0.0]]])}
    assert len(op(batch)["regions"].unique()) > 2
    Pipeline.from_ops([("resize", op, False)]).set_field_specs({"regions": FieldSpec(role="mask")})
    assert op(batch)["regions"].unique().tolist() == [0, 1]


def test_crop_of_fields_with_different_sizes_is_an_error():
    batch = {"input": torch.rand(1, 1, 8, 8), "target": torch.zeros(1, 6, 6, dtype=torch.int64)}
    with pytest.raises(InputError, match=r"`input` \(8x8\) and `target` \(6x6\) differ in size"):
        CenterCrop(4, keys=["input", "target"])(batch)
