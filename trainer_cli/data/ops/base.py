"""The base classes of ops."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from trainer_cli.config.schema import Count
from trainer_cli.data.batch import Batch, Sample, get_field, replace_field
from trainer_cli.data.fields import FieldSpecs, resolve_field_spec
from trainer_cli.errors import InputError
from trainer_cli.utils.randomness import SampleRng

Size = Count | tuple[Count, Count]


class BatchOp:
    """An op on a full batch, on the device. It is called as `op(batch)`, or as `op(batch, rng)` if it is `random`.

    Any other callable in `data.ops` receives single samples.
    """

    random = False  # Whether it draws values for each sample from a `SampleRng`. It then runs in training only.
    mixes_samples = False  # Whether a sample's result depends on the other samples of the batch.
    sets_size = False  # Whether its output has one size for inputs of any size.
    fitted: tuple[str, ...] = ()  # The attributes that `fit` sets if they are None.

    __call__: Callable[..., Batch]

    def fit(self, batches: Iterable[Batch]) -> None:
        """Set the `fitted` attributes from training `batches`."""


class KeyedOp(BatchOp):
    """An op on the field at `key`, or on each field in `keys` with the same random values."""

    key: str
    keys: list[str] | None = None
    field_specs: FieldSpecs = {}  # The source's, from `Pipeline.set_field_specs`.
    not_saved = ("field_specs",)

    def set_keys(self, key: str, keys: list[str] | None) -> None:
        if keys and key != "input":
            raise InputError(f"key={key} cannot be combined with keys={keys}. Specify only one of them.")
        self.key = keys[0] if keys else key
        if keys:
            self.keys = keys

    def iterate_tensors(self, batch: Batch) -> Iterator[tuple[str, Tensor, bool]]:
        """Yield each key, its tensor, and whether that is a mask, whose values must not be interpolated."""
        for key in self.keys or [self.key]:
            values = get_field(batch, key)
            if not isinstance(values, Tensor):
                raise InputError(
                    f"`{key}` is a {type(values).__name__}, not one tensor. If the samples differ in shape, "
                    "equalize it first: with an op such as resize, or for images with the source's `size`."
                )
            yield key, values, self._is_mask(key, values)

    def _is_mask(self, key: str, values: Tensor) -> bool:
        role = resolve_field_spec(key, self.field_specs).role
        if role == "mask":
            return True
        if not values.is_floating_point():
            is_paired_with_first_key = bool(self.keys) and key != self.key
            return role == "target" or is_paired_with_first_key
        return role == "target" and bool((values == values.round()).all())  # For example, a mask of 0.0 and 1.0.


class ImageOp(KeyedOp):
    """An op on images, which its methods receive with the shape (samples, channels, height, width)."""

    moves_pixels = False  # If set, a mask gets the same geometric transform. Otherwise a mask is unchanged.
    needs_equal_sizes = False  # Whether all fields in `keys` must have the same height and width.

    def transform_images(self, images: Tensor, *rng: Any) -> Tensor:
        """Return the transformed `images`. A `random` op also receives the batch's `SampleRng`."""
        raise NotImplementedError

    def transform_masks(self, masks: Tensor, *rng: Any) -> Tensor:
        """Return the transformed `masks`. Override it if `transform_images` interpolates."""
        return self.transform_images(masks, *rng) if self.moves_pixels else masks

    def __call__(self, batch: Batch, rng: SampleRng | None = None) -> Batch:
        rng_arguments = () if rng is None else (rng,)
        sizes = {}
        for key, images, is_mask in self.iterate_tensors(batch):
            if images.ndim not in (3, 4):
                raise InputError(
                    "the op requires images of shape (channels, height, width) or (height, width), "
                    f"but `{key}` has the shape {tuple(images.shape[1:])}."
                )
            validate_channels_first(images.shape[1:])
            sizes[key] = tuple(images.shape[-2:])
            if rng is not None:
                rng.reset_counter()
            transform = self.transform_masks if is_mask else self.transform_images
            if images.ndim == 4:
                result = transform(images, *rng_arguments)
            else:
                result = transform(images[:, None], *rng_arguments)[:, 0]
            batch = replace_field(batch, key, result)
        if self.needs_equal_sizes and len(set(sizes.values())) > 1:
            size_list = " and ".join(f"`{key}` ({height}x{width})" for key, (height, width) in sizes.items())
            raise InputError(f"{size_list} differ in size, so one crop cannot apply to all. Resize them first.")
        return batch


class FunctionOp:
    """A user's function as an op. Its options are attributes, so that a callback can change them."""

    def __init__(self, function: Callable[..., Sample], options: dict[str, Any]) -> None:
        vars(self).update(vars(function) | options, _function=function, _options=list(options))

    def __call__(self, sample: Sample) -> Sample:
        attributes = vars(self)
        return attributes["_function"](sample, **{name: attributes[name] for name in attributes["_options"]})


def get_height_and_width(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def validate_channels_first(shape: tuple[int, ...]) -> None:
    """Raise `InputError` if the `shape` of one image appears to be (height, width, channels)."""
    if len(shape) == 3 and shape[2] in (1, 3, 4) and min(shape[:2]) > 4:
        raise InputError(
            f"images of shape {tuple(shape)} appear to be (height, width, channels), but channels must come first. "
            "For the `arrays` source, set `channels_last: true` to transpose them."
        )
