import numpy as np
import pytest
import torch
from PIL import Image

from trainer_cli.data.images import scale_to_unit_range
from trainer_cli.domains.vision.encoders.images import ImageEncoder
from trainer_cli.errors import InputError


def decode_image(path):
    return ImageEncoder(size=None, fit="crop").transform(path)


@pytest.mark.parametrize("variant", ["gray", "palette", "rgba", "cmyk", "16-bit", "rotated"])
def test_image_mode_decodes_to_its_upright_rgb_equivalent(variant):
    rgb = Image.fromarray(np.random.default_rng(0).integers(0, 256, (6, 8, 3), np.uint8))
    exif = Image.Exif()
    exif[0x0112] = 6
    image, expected, save_options = {
        "gray": (rgb.convert("L"), rgb.convert("L"), {}),
        "palette": (rgb.quantize(16), rgb.quantize(16), {}),
        "rgba": (rgb.convert("RGBA"), rgb, {}),
        "cmyk": (rgb.convert("CMYK"), rgb, {"format": "TIFF"}),
        "16-bit": (Image.fromarray(np.asarray(rgb.convert("L")).astype(np.uint16) * 257), rgb.convert("L"), {}),
        "rotated": (rgb.transpose(Image.Transpose.ROTATE_90), rgb, {"exif": exif}),
    }[variant]
    image.save("image.PNG", **save_options)
    pixels = scale_to_unit_range(torch.from_numpy(decode_image("image.PNG")))
    np.testing.assert_allclose(pixels * 255, np.asarray(expected.convert("RGB")).transpose(2, 0, 1), atol=1e-3)


def test_corrupt_exif_data_is_ignored():
    Image.new("RGB", (4, 3), "red").save("a.png", exif=b"Exif\0\0not a TIFF header")
    assert decode_image("a.png")[:, 0, 0].tolist() == [255, 0, 0]


def test_tiff_with_several_equal_pages_is_an_error():
    Image.new("L", (4, 4)).save("stack.tif", save_all=True, append_images=[Image.new("L", (4, 4), 9)])
    with pytest.raises(InputError, match="2 pages"):
        decode_image("stack.tif")


@pytest.mark.parametrize(("mode", "suffix"), [("RGBA", "tif"), ("RGBX", "tif"), ("RGBA", "png")])
def test_fourth_band_of_measurements_is_an_error(mode, suffix):
    bands = np.random.default_rng(0).integers(20, 200, (8, 8, 4), np.uint8)
    Image.frombytes(mode, (8, 8), bands.tobytes()).save(f"aerial.{suffix}")
    with pytest.raises(InputError, match=r"aerial.*band.*type: arrays"):
        decode_image(f"aerial.{suffix}")


@pytest.mark.parametrize("suffix", ["tif", "png"])
def test_alpha_with_soft_edge_is_composited_over_white(suffix):
    pixels = np.zeros((1, 8, 4), np.uint8)
    pixels[..., 3] = [0, 0, 50, 100, 200, 255, 255, 255]
    Image.fromarray(pixels).save(f"logo.{suffix}")
    np.testing.assert_array_equal(decode_image(f"logo.{suffix}")[0], 255 - pixels[..., 3])
