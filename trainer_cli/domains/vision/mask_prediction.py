"""Predicting segmentation masks at each image's original size."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from trainer_cli.checkpoint import atomic_files
from trainer_cli.data.batch import Batch
from trainer_cli.data.rows import Rows
from trainer_cli.data.sources.base import Source
from trainer_cli.domains.vision.segmentation.mask_labels import MaskLabels
from trainer_cli.domains.vision.segmentation.task import Segmentation
from trainer_cli.errors import InputError
from trainer_cli.inference.prediction.predictor import PredictionRequest, Predictor
from trainer_cli.inference.prediction.writers import Columns
from trainer_cli.manifest import format_flag
from trainer_cli.utils.log import format_count, log


class MaskPredictor(Predictor):
    """Writes a directory of PNG masks if the model was trained on mask files, and otherwise a table of arrays."""

    task: Segmentation

    def decode_batch(self, batch: Batch, outputs: Any, options: Mapping[str, Any]) -> Columns:
        if "own_size" in batch:
            return self.task.decode_at_sizes(outputs, batch["own_size"])
        return super().decode_batch(batch, outputs, options)

    def predict_for_response(self, items: Sequence[Any], options: Mapping[str, Any]) -> Columns:
        """Return each mask as a PNG file in base64, if the model was trained on mask files."""
        labels = self.model.model_context.data.spec.get_target_encoder(MaskLabels)
        if labels is None:
            return super().predict_for_response(items, options)
        if options:
            raise InputError(f"`{min(options)}` does not apply to masks.")
        files = []
        for _, mask in self._iterate_masks(self.model.encode_items(items), labels):
            file = io.BytesIO()
            mask.save(file, "PNG")
            files.append(base64.b64encode(file.getvalue()).decode())
        return {"prediction": files}

    def write_output(self, request: PredictionRequest) -> None:
        labels = self.model.model_context.data.spec.get_target_encoder(MaskLabels)
        if labels is None:
            super().write_output(request)
            return
        source = self.build_input_source(request)
        output_directory = _validate_output_directory(request.output_path)
        if request.options:
            raise InputError(f"{format_flag(min(request.options))} does not apply to a directory of masks.")
        with atomic_files.create_staging_directory(output_directory) as staging_directory:
            mask_count = self._write_masks(source, labels, staging_directory / "masks")
            atomic_files.publish_staged_path(staging_directory / "masks", output_directory)
        log.info(f"Wrote {format_count(mask_count, 'mask')} to {output_directory}.")

    def _write_masks(self, source: Source, labels: MaskLabels, directory: Path) -> int:
        mask_count = 0
        for rows in source.load_unlabelled_rows(self.model.model_context.data.spec):
            for image_name, mask in self._iterate_masks(rows, labels):
                path = (directory / image_name).with_suffix(".png")
                if path.exists():
                    raise InputError(
                        f"Two images differ only in their suffix, so both masks would be {path.name}. "
                        f"Rename {image_name}."
                    )
                path.parent.mkdir(parents=True, exist_ok=True)
                mask.save(path)
                mask_count += 1
        return mask_count

    def _iterate_masks(self, rows: Rows, labels: MaskLabels) -> Iterator[tuple[Any, Image.Image]]:
        """Yield each sample's id, and its mask at the image's original size."""
        for batch, outputs in self.model.iterate_validated_outputs(rows):
            for sample_id, logits, original_size in zip(batch["id"], outputs, batch["own_size"], strict=True):
                class_indices = self.task.predict_class_indices(logits[None, : len(labels.classes)], original_size)
                yield sample_id, labels.create_mask_image(class_indices)


def _validate_output_directory(path: Path | None) -> Path:
    if path is None or path.suffix.lower() in (".csv", ".jsonl", ".xlsx", ".npy", ".png"):
        raise InputError(f"This model predicts masks, so --output must be a directory; got {path or 'none'}.")
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(f"--output {path} already exists and is not an empty directory. Choose another --output.")
    return path
