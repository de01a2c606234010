"""The training workloads, and each one's goal for the speed-up over the fastest peer."""

from dataclasses import dataclass, field, replace
from typing import Any

ALL_PEERS = ("lightning", "mmengine", "ignite", "huggingface")


@dataclass(frozen=True)
class Workload:
    goal: float
    model: str  # A factory in models.py.
    model_options: dict[str, Any]
    data: str  # A name in `datasets.write_data`.
    sample_count: int
    batch_size: int
    epoch_count: int
    peers: tuple[str, ...] = ALL_PEERS
    extra_contenders: tuple[str, ...] = ("lightning-tuned", "bare")  # They are reported, but the goal ignores them.
    precision: str = "fp32"
    augments: bool = False
    includes_setup: bool = False  # Whether timing starts before the data is opened, and not at the second epoch.
    overrides: dict[str, Any] = field(default_factory=dict)  # For trainer's config.


_WITH_COMPILED = ("lightning-tuned", "lightning-compiled", "bare")
_TWO_PEERS = ("lightning", "ignite")
_COMPILE = {"extra_contenders": ("lightning-tuned", "bare"), "overrides": {"train.compile": True}}
_VARIANT = {"peers": _TWO_PEERS, "extra_contenders": ("lightning-tuned", "bare")}

_TINY_MLP = Workload(3, "build_mlp", {"widths": [32, 64, 64, 2]}, "points", 64_000, 64, 4, ALL_PEERS, _WITH_COMPILED)
_MLP = Workload(3, "build_mlp", {"widths": [784, 256, 128, 10]}, "fashion", 60_000, 64, 4)
_CNN_OPTIONS = {"widths": [1, 32, 64, 128], "image_size": 28}
_CNN = Workload(2, "build_cnn", _CNN_OPTIONS, "fashion", 3840, 128, 4, extra_contenders=_WITH_COMPILED, augments=True)
_GPT_OPTIONS = {"layers": 4, "width": 128, "heads": 4, "block_size": 128}
_GPT = Workload(1.2, "Gpt", _GPT_OPTIONS, "text", 320, 16, 4, extra_contenders=_WITH_COMPILED)
_OTHER_TINY_MLP = replace(
    _TINY_MLP,
    model_options={"widths": [32, 48, 24, 24, 2], "activation": "GELU"},
    batch_size=32,
    sample_count=32_000,
    **_VARIANT,
)
_FROZEN_RESNET = Workload(8, "FrozenResNet", {}, "small_photos", 1280, 32, 10, ("lightning",), includes_setup=True)

WORKLOADS = {
    "tiny-mlp": _TINY_MLP,
    "tiny-mlp-compiled": replace(_TINY_MLP, goal=8, peers=("ignite",), **_COMPILE),
    "fashion-mlp": _MLP,
    "fashion-mlp-compiled": replace(_MLP, peers=("ignite",), **_COMPILE),
    "cnn": _CNN,
    "cnn-bf16": replace(
        _CNN, precision="bf16", peers=("lightning-channels-last",), extra_contenders=("lightning-tuned", "bare")
    ),
    "gpt": _GPT,
    "gpt-bf16": replace(
        _GPT,
        goal=2,
        precision="bf16",
        peers=("lightning",),
        extra_contenders=("lightning-tuned", "bare"),
        overrides={"model": {"type": "gpt"}},
    ),
    "photos": Workload(
        5,
        "build_photo_cnn",
        {},
        "photos",
        640,
        32,
        5,
        ("lightning", "lightning-workers"),
        ("bare",),
        includes_setup=True,
    ),
    "frozen-resnet": _FROZEN_RESNET,
    "gan": Workload(2, "Gan", {}, "fashion", 12_800, 64, 4, ("lightning",), ("lightning-tuned", "plain")),
    "other-tiny-mlp": _OTHER_TINY_MLP,
    "other-tiny-mlp-compiled": replace(_OTHER_TINY_MLP, goal=8, **_COMPILE),
    "other-mlp": replace(_MLP, model_options={"widths": [784, 400, 100, 50, 10]}, batch_size=100, **_VARIANT),
    "other-cnn": replace(
        _CNN,
        model_options={"widths": [1, 48, 96], "image_size": 28, "kernel_size": 5},
        batch_size=96,
        sample_count=1920,
        **_VARIANT,
    ),
    "tutorial-cnn": replace(
        _CNN, model="FunctionalCnn", model_options={"widths": [1, 32, 64], "image_size": 28}, **_VARIANT
    ),
    "other-gpt": replace(
        _GPT,
        model_options={"layers": 2, "width": 256, "heads": 8, "block_size": 128},
        batch_size=8,
        sample_count=160,
        **_VARIANT,
    ),
    "other-frozen-resnet": replace(_FROZEN_RESNET, data="larger_photos", sample_count=640, batch_size=64),
}
