import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_resumes_exactly, load_test_config, run_training, write_config
from PIL import Image
from sklearn.metrics import f1_score, jaccard_score

from trainer_cli.domains.vision.segmentation.source import MaskSource
from trainer_cli.errors import InputError

IMAGE_COUNT = 20


def write_boxes(directory, mask_format):
    """Write images with one bright box each. Return the masks as class indices, with -100 for ignored pixels."""
    generator = np.random.default_rng(0)
    masks = np.zeros((IMAGE_COUNT, 24, 24), np.int64)
    for name in ("images", "masks"):
        Path(directory, name).mkdir(parents=True)
    for index, mask in enumerate(masks):
        top, left = generator.integers(1, 12, 2)
        mask[top : top + 10, left : left + 11] = 1
        pixels = mask * 150 + generator.integers(0, 90, mask.shape)
        Image.fromarray(pixels.astype(np.uint8)).save(f"{directory}/images/{index:02}.png")
        mask[0] = -100 if mask_format == "ignore" else 0
        values = mask * 255 if mask_format == "0/255" else np.where(mask < 0, 255, mask)
        mask_image = Image.fromarray(values.astype(np.uint8))
        if mask_format == "palette":
            mask_image.putpalette([0, 0, 0, 200, 30, 90])
        mask_image.save(f"{directory}/masks/{index:02}_mask.png")
    return masks


def rewrite_masks(create_image, suffix="png"):
    """Replace each mask in `cells` with `create_image(is_foreground, index)`."""
    for index, file in enumerate(sorted(Path("cells/masks").iterdir())):
        image = create_image(np.array(Image.open(file)) > 0, index)
        file.unlink()
        image.save(file.with_suffix(f".{suffix}"))


def read_classes_and_masks(**options):
    source = MaskSource(path=Path("cells"), size=24, **options)
    spec = source.fit(np.arange(IMAGE_COUNT), "classes")
    return spec.classes, source.load(spec).read_batch(torch.arange(IMAGE_COUNT))["target"].numpy()


@pytest.mark.parametrize("mask_format", ["0/255", "palette", "ignore"])
def test_metrics_equal_those_of_the_predicted_mask_files(cli, mask_format):
    masks = write_boxes("cells", mask_format)
    cli("init", "cells")
    cli("train", "--num-passes=2", "data.repeat=10", "model.channels=[8, 8]", "optimizer.lr=0.03")
    metrics = cli("eval", "--input=cells", "--json", "model.channels=[8, 8]").json
    cli("predict", "--init-model-path=runs/cells", "--input=cells/images", "--output=out")
    predictions = np.stack([np.asarray(Image.open(file)) for file in sorted(Path("out").glob("*.png"))]) > 0
    is_counted = masks >= 0
    assert metrics["iou"] == pytest.approx(jaccard_score(masks[is_counted], predictions[is_counted]))
    assert metrics["dice"] == pytest.approx(f1_score(masks[is_counted], predictions[is_counted]))
    assert metrics["iou"] > 0.8


@pytest.fixture
def split_config(cli):
    write_boxes("data/train", "palette")
    shutil.copytree("data/train", "data/val")
    cli("init", "data")


@pytest.fixture
def trained_run(cli, shared_directory):
    def train_model():
        write_boxes("cells", "palette")
        cli("init", "cells")
        run_training("train.num_passes=1", "model.channels=[4, 4]", save_dir="run")

    shared_directory("segmentation_run", train_model)
    return "--init-model-path=run"


def test_run_with_split_directories_resumes_exactly(split_config):
    runner = assert_resumes_exactly("train.num_passes=2", "model.channels=[4, 4]", stops=(2,))
    assert "val" in runner.config.data.get_sources()


def test_inspect_draws_the_masks(cli, split_config):
    cli("inspect", "--output=grid.png")
    assert np.ptp(np.asarray(Image.open("grid.png").convert("RGB")), axis=2).any()  # Only the overlays have color.


def test_missing_mask_error_names_the_image(cli, split_config):
    Path("data/train/masks/03_mask.png").unlink()
    assert "no mask for 03.png" in cli("train", code=2).err


@pytest.mark.slow
def test_report_embeds_the_overlays(cli, trained_run):
    cli("report", "run", "--output=report.html")
    assert "data:image/png" in Path("report.html").read_text()


def test_predicted_mask_has_the_size_of_its_image(cli, trained_run):
    Image.new("L", (50, 31)).save("wide.jpg")
    cli("predict", trained_run, "--input=wide.jpg", "--output=out")
    assert Image.open("out/wide.png").size == (50, 31)


@pytest.mark.slow
def test_model_exports_to_onnx(cli, trained_run):
    cli("export", trained_run, "--output=model.onnx")
    assert Path("model.onnx").exists()


def test_255_in_mask_arrays_is_ignored():
    masks = np.random.default_rng(0).choice([0, 1, 2, 255], (12, 8, 8)).astype(np.uint8)
    np.savez("masks.npz", input=np.random.default_rng(1).random((12, 1, 8, 8), np.float32), target=masks)
    write_config(
        train={"save_dir": "run", "num_passes": 1},
        data={"train": {"type": "arrays", "path": "masks.npz"}, "val_fraction": 0.25},
        task="segmentation",
        model={"type": "unet", "channels": [4, 4]},
    )
    runner = run_training()
    batch = next(iter(runner.val_dataloader))
    logits = runner.model.eval()(batch["input"])
    expected = torch.nn.functional.cross_entropy(logits, torch.from_numpy(masks[batch["id"]]).long(), ignore_index=255)
    assert runner.task.spec.classes == [0, 1, 2]
    assert runner.task.criterion(logits, batch["target"]) == expected


def create_mask_with_alternating_palette(mask, index):
    image = Image.fromarray((mask != index % 2).astype(np.uint8))
    image.putpalette([200, 0, 0, 0, 0, 0] if index % 2 else [0, 0, 0, 200, 0, 0])
    return image


@pytest.mark.parametrize(
    ("create_image", "suffix"),
    [
        (create_mask_with_alternating_palette, "png"),
        (lambda mask, _: Image.fromarray(np.dstack([0 * mask] * 3 + [255 * mask]).astype(np.uint8)), "png"),
        (lambda mask, _: Image.fromarray(np.uint8(255) * mask), "jpg"),
        (lambda mask, _: Image.fromarray(np.uint8(255) * mask).resize((67, 67), Image.Resampling.BILINEAR), "png"),
    ],
    ids=["palettes", "transparent", "jpeg", "resized"],
)
def test_masks_from_image_editors_decode_to_two_classes(create_image, suffix):
    expected = write_boxes("cells", "0/255")
    rewrite_masks(create_image, suffix)
    classes, masks = read_classes_and_masks()
    assert len(classes) == 2
    assert (masks == expected).all()


def test_many_gray_levels_are_classes_although_most_pixels_are_background():
    write_boxes("cells", "0/255")
    levels = np.linspace(0, 255, 10).astype(np.uint8)
    rewrite_masks(lambda mask, index: Image.fromarray(np.pad(levels[1 + index % 9] * mask, 20)))
    assert read_classes_and_masks()[0] == levels.tolist()


def test_ambiguous_255_requires_the_ignore_option():
    write_boxes("cells", "0/255")
    rewrite_masks(lambda mask, index: Image.fromarray(np.uint8(255 if index else 1) * mask))
    with pytest.raises(InputError, match="If 255 is the foreground"):
        read_classes_and_masks()
    assert read_classes_and_masks(ignore=255)[0] == [0, 1]


@pytest.fixture
def unconventional_directories():
    write_boxes("cells", "0/255")
    Path("cells/images").rename("cells/input")
    Path("cells/masks").rename("cells/output")


def test_init_detects_masks_by_content_and_accepts_source_options(cli, unconventional_directories):
    assert "masks of 2 classes" in cli("init", "cells", "size=16").out
    assert load_test_config().data.train.options["size"] == 16


def test_init_requires_options_if_two_directories_contain_masks(cli, unconventional_directories):
    shutil.copytree("cells/output", "cells/other")
    assert "images=DIRECTORY" in cli("init", "cells", code=2).err
    cli("init", "cells", "images=cells/input", "masks=cells/other")
    assert load_test_config().data.train.options["masks"].endswith("other")


def test_random_geometric_op_without_keys_is_an_error(cli, split_config):
    assert "keys: [input, target]" in cli("train", "data.ops=[random_flip]", code=2).err
