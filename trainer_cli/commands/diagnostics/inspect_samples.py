"""`trainer inspect`: printing samples after each op."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageDraw
from torch import Tensor

from trainer_cli import registry
from trainer_cli.builders.data.module import DataModule
from trainer_cli.checkpoint import atomic_files
from trainer_cli.config.schema import TrainerConfig
from trainer_cli.data.batch import Sample, extract_sample, flatten_fields
from trainer_cli.data.collate import RAW_ITEM_KEY, stack_samples
from trainer_cli.data.encoders.tokens import Tokenizer, Tokens
from trainer_cli.data.folds import MemberRows
from trainer_cli.data.pipeline import Pipeline
from trainer_cli.data.schema import DataSpec
from trainer_cli.distributed.process_group import ProcessGroup
from trainer_cli.engine.media import create_thumbnail, get_input_image
from trainer_cli.errors import InputError
from trainer_cli.utils.log import escape_unprintable
from trainer_cli.utils.randomness import generate_permutation

_CELL_SIZE = 128
_MARGIN = 8
_LINE_HEIGHT = 16


def inspect_samples(config: TrainerConfig, split: str, sample_count: int, output_path: Path | None) -> None:
    """Print random samples of `split` at each stage of the pipeline. With `output_path`, also plot them."""
    if output_path and output_path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"--output must be a .png or .jpg file; got '{output_path.name}'.")
    data = DataModule(config, ProcessGroup(torch.device("cpu")))
    data.fit_preprocessing()
    samples_by_stage = _collect_samples_by_stage(data, split, sample_count)
    formatter_paths = [path for manifest in registry.MANIFESTS for path in manifest.commands.sample_formatters]
    final_samples = list(samples_by_stage.values())[-1]
    texts = [_call_first_applicable(formatter_paths, sample, data.spec) for sample in final_samples]
    if all(texts):
        print("\n".join(texts))
    else:
        _print_stages(samples_by_stage, data.spec)
    if output_path:
        with atomic_files.replace_atomically(output_path) as temporary_path:
            _draw_grid(samples_by_stage, data.spec).save(temporary_path)
        print(f"Wrote {output_path}.")


def _call_first_applicable(function_paths: Sequence[str], *arguments: Any) -> Any:
    """Call each of `function_paths` with `arguments`, and return the first result that is not None."""
    results = (registry.load_attribute(path)(*arguments) for path in function_paths)
    return next((result for result in results if result is not None), None)


def _collect_samples_by_stage(data: DataModule, split: str, sample_count: int) -> dict[str, list[Sample]]:
    split = next(iter(data.get_split_names(split)), split)
    is_training = split == "train"
    loader = data.build_indexed_loader(split)
    if isinstance(loader.source, MemberRows):
        loader = data.build_indexed_loader("train")
    if loader.pipeline is not data.pipeline:  # A cache has replaced the decoding or the first ops.
        loader = replace(loader, source=data.sources[split if split in data.sources else "train"].load(data.spec))
    indices = generate_permutation(loader.sample_count, loader.seed, "inspect")[:sample_count].sort().values
    loader = replace(loader, rows=indices if loader.rows is None else loader.rows[indices], training=is_training)
    stages = (data.pipeline if is_training else data.pipeline.drop_training_ops()).drop_debug_ops().ops
    samples_by_stage = {}
    for op_count, heading in enumerate(["source", *(f"after {stage.name}" for stage in stages)]):
        # The batch size is 1, since shapes may differ, unless an op mixes samples.
        mixes_samples = any(getattr(stage.op, "mixes_samples", False) for stage in stages[:op_count])
        stage_loader = replace(loader, pipeline=Pipeline(stages[:op_count]), collator=stack_samples)
        batches = stage_loader.create_sequential_loader(sample_count if mixes_samples else 1)
        samples_by_stage[heading] = [
            extract_sample(batch, index) for batch in batches for index in range(len(batch["id"]))
        ]
    return samples_by_stage


def _print_stages(samples_by_stage: dict[str, list[Sample]], spec: DataSpec) -> None:
    for heading, samples in samples_by_stage.items():
        print(f"# {heading}")
        for sample in samples:
            print(f"sample {escape_unprintable(sample['id'])}")
            for key, value in flatten_fields(sample).items():
                if key.partition(".")[0] not in ("id", RAW_ITEM_KEY):
                    print(f"  {key}: {escape_unprintable(_describe_field(key, value, spec))}")


def _describe_field(key: str, value: Any, spec: DataSpec) -> str:
    if not isinstance(value, Tensor):
        return repr(value)[:200]
    if key == "target" and spec.classes and value.ndim == 0:
        return f"{value.item()} ({spec.classes[int(value)]})"
    if value.numel() <= 1:
        return str(value.tolist())
    signature = f"{str(value.dtype).removeprefix('torch.')} {tuple(value.shape)}"
    token_encoder = spec.get_target_encoder(Tokens)
    if token_encoder and token_encoder.is_text and value.ndim == 1:
        return f"{signature} {Tokenizer(token_encoder.definition).decode(value[value >= 0].tolist())[:80]!r}"
    if value.ndim == 1 and len(value) <= 24:
        return f"{signature} [{', '.join(f'{number:.3g}' for number in value.tolist())}]"
    numbers = value[~value.isnan()].double()
    if not len(numbers):
        return f"{signature} all NaN"
    summary = (
        f"{signature} from {numbers.min().item():.3g} to {numbers.max().item():.3g}, mean {numbers.mean().item():.3g}"
    )
    nan_count = value.numel() - len(numbers)
    return f"{summary}, {nan_count:,} NaN" if nan_count else summary


def _draw_grid(samples_by_stage: dict[str, list[Sample]], spec: DataSpec) -> Image.Image:
    """Return an image grid with one row per stage and one column per sample."""
    renderer_paths = [path for manifest in registry.MANIFESTS for path in manifest.commands.sample_renderers]
    column_width = _CELL_SIZE + _MARGIN
    row_height = _CELL_SIZE + _LINE_HEIGHT + _MARGIN
    header_height = _LINE_HEIGHT + _MARGIN
    grid_width = _MARGIN + column_width * len(samples_by_stage["source"])
    grid = Image.new("RGB", (grid_width, header_height + row_height * len(samples_by_stage)), "white")
    canvas = ImageDraw.Draw(grid)
    for row_index, (heading, samples) in enumerate(samples_by_stage.items()):
        top = header_height + row_index * row_height
        canvas.text((_MARGIN, top), heading, "black")
        for column_index, sample in enumerate(samples):
            left = _MARGIN + column_index * column_width
            rendering = _call_first_applicable(renderer_paths, sample)
            pixels = get_input_image(sample) if rendering is None else rendering
            if not isinstance(pixels, Tensor) or pixels.ndim not in (2, 3):
                actual = f"shape {tuple(pixels.shape)}" if isinstance(pixels, Tensor) else type(pixels).__name__
                raise InputError(
                    f"--output requires `input` to be an image tensor with 2 or 3 dimensions; got {actual}."
                )
            grid.paste(create_thumbnail(pixels, _CELL_SIZE), (left, top + _LINE_HEIGHT))
            if row_index == 0 and "target" in sample and rendering is None:
                label = escape_unprintable(_describe_field("target", sample["target"], spec))
                canvas.text((left, _MARGIN // 2), label[:22], "navy")
    return grid
