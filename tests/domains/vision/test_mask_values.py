"""What the values of mask files mean, and how masks are aligned with their images."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import load_test_config, write_config
from PIL import Image, ImageDraw, ImageOps

from trainer_cli.domains.vision.behavior_changes import list_behavior_changes
from trainer_cli.domains.vision.segmentation.source import MaskSource
from trainer_cli.errors import InputError


def write_masks(masks, suffix="png"):
    for name in ("images", "masks"):
        Path("data", name).mkdir(parents=True)
    for index, mask in enumerate(masks):
        Image.new("L", mask.shape[1::-1], index).save(f"data/images/{index}.png")
        Image.fromarray(mask).save(f"data/masks/{index}.{suffix}")


def read_classes_and_masks(size=64, **options):
    source = MaskSource(path=Path("data"), size=size, **options)
    spec = source.fit(np.arange(len(source.files)), "classes")
    return spec.classes, source.load(spec).read_batch(torch.arange(len(source.files)))["target"].numpy()


def draw_lines(class_count=6, spacing=10):
    """Return class indices in which each class is a line of one pixel."""
    masks = np.zeros((6, 64, 64), np.uint8)
    for index, mask in enumerate(masks):
        for label in range(1, class_count):
            mask[:, spacing * label + index] = label
    return masks


@pytest.mark.parametrize(("class_count", "spacing"), [(6, 10), (16, 3)])
def test_thin_lines_in_gray_levels_are_classes(class_count, spacing):
    expected = draw_lines(class_count, spacing)
    write_masks(expected * np.uint8(255 // (class_count - 1)))
    classes, masks = read_classes_and_masks()
    assert len(classes) == class_count
    np.testing.assert_array_equal(masks, expected)


def test_adjacent_thin_lines_require_the_values_option():
    expected = draw_lines(spacing=1)
    write_masks(expected * np.uint8(51))
    with pytest.raises(InputError, match="values: classes"):
        read_classes_and_masks()
    np.testing.assert_array_equal(read_classes_and_masks(values="classes")[1], expected)
    np.testing.assert_array_equal(read_classes_and_masks(values="rounded")[1], expected > 2)


def test_thin_gray_classes_in_jpeg_are_not_rounded_to_two():
    write_masks(draw_lines() * np.uint8(51), "jpg")
    with pytest.raises(InputError, match="saved as JPEG"):
        read_classes_and_masks()


@pytest.mark.parametrize("resampling", [Image.Resampling.BOX, Image.Resampling.LANCZOS])
def test_downscaled_black_and_white_masks_have_two_classes(resampling):
    images = [Image.new("L", (128, 128)) for _ in range(4)]
    for index, image in enumerate(images):
        ImageDraw.Draw(image).ellipse((9 + index, 20, 90, 101), fill=255)
    write_masks([np.asarray(image.resize((64, 64), resampling)) for image in images])
    assert read_classes_and_masks()[0] == [0, 255]


def draw_objects(values_by_mask):
    masks = np.zeros((len(values_by_mask), 64, 64), np.uint16)
    for mask, values in zip(masks, values_by_mask, strict=True):
        for index, value in enumerate(values):
            mask[10:30, 6 * index : 6 * index + 5] = value
    return masks


@pytest.mark.parametrize(
    "values_by_mask",
    [
        [range(1, count + 1) for count in (1, 3, 2, 1)],
        [range(1, count + 1) for count in (7, 9, 4, 10)],
        [range(start, start + 5) for start in (300, 1000, 77, 20)],
    ],
)
def test_instance_masks_require_the_values_option(values_by_mask):
    instances = draw_objects(values_by_mask)
    write_masks(instances)
    with pytest.raises(InputError, match="values: instances"):
        read_classes_and_masks()
    classes, masks = read_classes_and_masks(values="instances")
    assert classes == [0, 1]
    np.testing.assert_array_equal(masks, instances > 0)


@pytest.mark.parametrize(
    "values_by_mask", [[[1], [1, 2], [1, 2], []], [[1], [1, 2], [1, 2, 3], [1, 3]], [[1, 2, 3]] * 4]
)
def test_class_masks_are_not_detected_as_instances(values_by_mask):
    expected = draw_objects(values_by_mask)
    write_masks(expected)
    np.testing.assert_array_equal(read_classes_and_masks()[1], expected)


def write_scattered_objects(get_brightness, is_numbered_from_top):
    """Write 12 images that each have three squares at random positions, with the mask values 1 to 3."""
    generator = np.random.default_rng(0)
    masks = np.zeros((12, 64, 64), np.uint8)
    for mask in masks:
        cells = generator.choice(16, 3, replace=False)
        for value, cell in enumerate(sorted(cells) if is_numbered_from_top else cells, 1):
            side_length = generator.integers(8, 15)
            mask[cell // 4 * 16 :, cell % 4 * 16 :][:side_length, :side_length] = value
    write_masks(masks)
    for index, mask in enumerate(masks):
        pixels = get_brightness(mask) + generator.integers(30, size=mask.shape)
        Image.fromarray(pixels.astype(np.uint8)).save(f"data/images/{index}.png")


@pytest.mark.parametrize("is_numbered_from_top", [False, True])
def test_instance_masks_with_equal_object_counts_require_the_values_option(is_numbered_from_top):
    write_scattered_objects(lambda mask: 200 * (mask > 0), is_numbered_from_top)
    with pytest.raises(InputError, match="values: instances"):
        read_classes_and_masks()


def test_objects_whose_appearance_depends_on_their_value_are_classes():
    write_scattered_objects(lambda mask: 70 * mask, is_numbered_from_top=False)
    assert read_classes_and_masks()[0] == [0, 1, 2, 3]


def write_oriented_pair(orientation, frame, suffix="jpg"):
    """Write an image with an EXIF orientation and a mask without one. Return the upright mask."""
    stored_mask = np.zeros((32, 48), np.uint8)
    stored_mask[2:10, 2:14] = 255
    write_masks([])
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored_mask).save(f"data/images/0.{suffix}", exif=exif)
    upright_mask = np.asarray(ImageOps.exif_transpose(Image.open(f"data/images/0.{suffix}"))) > 127
    Image.fromarray(stored_mask > 0 if frame == "stored" else upright_mask).save("data/masks/0.png")
    return upright_mask


@pytest.mark.parametrize("frame", ["stored", "upright"])
@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_aspect_ratio_aligns_mask_with_rotated_image(orientation, frame):
    expected = write_oriented_pair(orientation, frame)
    np.testing.assert_array_equal(read_classes_and_masks(expected.shape)[1][0], expected)


@pytest.mark.parametrize("frame", ["stored", "upright"])
@pytest.mark.parametrize(("orientation", "suffix"), [(2, "png"), (3, "jpg"), (3, "tif"), (4, "jpg")])
def test_flipped_image_requires_the_mask_orientation_option(orientation, suffix, frame):
    expected = write_oriented_pair(orientation, frame, suffix)
    with pytest.raises(InputError, match=f"EXIF orientation {orientation}"):
        read_classes_and_masks()
    np.testing.assert_array_equal(read_classes_and_masks(expected.shape, mask_orientation=frame)[1][0], expected)


@pytest.mark.parametrize(
    ("masks", "expected_change"),
    [
        (draw_lines() * np.uint8(51), "rounded them to two"),
        (draw_objects([[1], [1, 2], [1, 2, 3]]), "identify instances"),
        (draw_lines(), None),
    ],
)
def test_format_2_run_on_misread_masks_has_a_behavior_change(masks, expected_change):
    write_masks(masks)
    write_config(model="unet", task="segmentation", data={"train": {"type": "masks", "path": "data"}})
    changes = list_behavior_changes(2, load_test_config(), process_count=1)
    assert [expected_change in change for change in changes] == ([True] if expected_change else [])
