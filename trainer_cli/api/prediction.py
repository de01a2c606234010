"""The methods of `Model` that compute raw outputs and decoded predictions."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from trainer_cli.api.core import ModelCore
from trainer_cli.api.inputs import BatchRows, convert_to_batch
from trainer_cli.api.layer_callbacks import LayerCallback, register_layer_callbacks
from trainer_cli.data.batch import Batch, count_rows, map_tensors
from trainer_cli.data.encoders.base import IdentityEncoder
from trainer_cli.data.loaders.indexed import IndexedLoader
from trainer_cli.data.pipeline import Pipeline
from trainer_cli.data.tables.frames import is_frame
from trainer_cli.engine.non_finite import has_row_count
from trainer_cli.errors import InputError


class PredictionMixin(ModelCore):
    def predict(
        self, inputs: Any, before: LayerCallback | None = None, after: LayerCallback | None = None, out: Any = None
    ) -> Any:
        """Return the raw outputs for model `inputs`: tensors, arrays or DLPack objects, or a dict of them.

        `before` and `after` are called around each leaf layer. With `out`, the outputs are copied into that buffer.
        """
        model = self._loaded_model
        batch = convert_to_batch(model, {"input": inputs} if self._data.spec.has_input else inputs)
        model.record_input_specs(batch)
        row_count = count_rows(batch)
        with register_layer_callbacks(self.module, before, after):
            outputs = None
            if row_count > self.config.data.batch_size and model.state and not (before or after):
                loader = IndexedLoader(BatchRows(batch), Pipeline(), row_count)
                outputs = _concatenate_outputs(model.iterate_outputs(loader))
            if outputs is None:
                outputs = model.compute_outputs(batch)
        outputs = map_tensors(self._detach_output, outputs)
        if out is None:
            return outputs
        _copy_outputs(outputs, out if isinstance(out, Tensor) else torch.from_dlpack(out))
        return out

    def _detach_output(self, output: Tensor) -> Tensor:
        """Detach `output`, and convert it to fp32 if autocast has lowered its precision."""
        return output.detach().float() if output.dtype == self._forward_pass.autocast_dtype else output.detach()

    @property
    def has_preprocess(self) -> bool:
        """Whether `preprocess` applies any encoder or op."""
        has_encoder = any(type(encoder) is not IdentityEncoder for encoder in self._data.spec.inputs.values())
        return has_encoder or bool(self._data.pipeline.drop_training_ops().drop_debug_ops().ops)

    def preprocess(self, items: Sequence[Any]) -> Any:
        """Return the model inputs for raw `items`: dicts for a table, paths or Pillow images, strings, or arrays."""
        batch = self._data.build_rows_loader(self._loaded_model.encode_items(items)).get_first_batch(len(items))
        return batch.get("input", {key: value for key, value in batch.items() if key != "id"})

    def predict_raw(
        self, items: Any, details: bool = False, interval: float | None = None, **options: Any
    ) -> list[Any]:
        """Return a decoded prediction for each raw item, or for each row of a frame.

        With `details`, each is a dict that also has the probabilities. With `interval`, it also has `lower` and
        `upper`, and with `explain=N` the N columns of a table that contribute most. A language model takes the
        `options` of `generate`. Raises `InputError` for an unsupported option.
        """
        sized_items = _collect_items(items)
        options |= {"probabilities": details or None, "interval": interval}
        columns = self._loaded_model.predictor.predict_items(
            sized_items,
            **{name: value for name, value in options.items() if value is not None},
        )
        if details or interval or options.get("explain"):
            return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        main_column = self._loaded_model.predictor.main_column
        if main_column not in columns:
            raise InputError(
                f"The task's `decode` returns the columns {list(columns)} and no `{main_column}`. Pass details=True."
            )
        return columns[main_column]

    def embed(self, items: Any, prompt_name: str | None = None, column: str | None = None) -> np.ndarray:
        """Return a float32 array with one vector for each raw item, or for each row of a frame.

        An embedding model prepends the prompt `prompt_name` to each text. `column` selects a frame's text column. Any
        other model returns the features that its last linear layer receives. Raises `InputError` if it has none.
        """
        sized_items = _collect_items(items)
        if not len(sized_items):
            raise InputError("`items` is empty, so the size of the embeddings is unknown.")
        options = {name: value for name, value in (("prompt_name", prompt_name), ("column", column)) if value}
        model = self._loaded_model
        return model.predictor.embedder_type(model).embed_items(sized_items, options)

    def generate(
        self,
        prompt: str | list[Any],
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        seed: int | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | list[str] | None = None,
        system: str | None = None,
        num_samples: int | None = None,
    ) -> str | list[str]:
        """Return a language model's continuation of a text, or its response to a text or a list of messages.

        `temperature` defaults to 0, which decodes greedily, or to 1 with `top_k`, `top_p` or several samples. `seed`
        defaults to `train.seed`. The text ends before the first `stop` string. `system` is a system message. With
        `num_samples`, the result is a list of that many texts. For many prompts, `predict_raw` is faster.
        """
        if "max_new_tokens" not in self._loaded_model.predictor.option_names:
            raise InputError(f"`generate` requires a language model, but the task is {type(self.task).__name__}.")
        return self.predict_raw(
            [prompt],
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            seed=seed,
            top_k=top_k,
            top_p=top_p,
            stop=stop,
            system=system,
            num_samples=num_samples,
        )[0]


def _collect_items(items: Any) -> Any:
    """Return `items` as a sized collection. Raise `InputError` if it is a single item."""
    if isinstance(items, str | bytes | Mapping) or not (is_frame(items) or isinstance(items, Iterable)):
        raise InputError(f"`items` must be a list, also for a single item, but is a {type(items).__name__}.")
    return items if isinstance(items, Sized) else list(items)


def _concatenate_outputs(chunks: Iterable[tuple[Batch, Any]]) -> Any:
    """Return the outputs of all batches, or None if one is not a tensor whose first axis is the batch."""
    chunk_outputs = []
    for batch, outputs in chunks:
        if not all(leaf is None or has_row_count(leaf, count_rows(batch)) for leaf in tree_leaves(outputs)):
            return None
        chunk_outputs.append(outputs)
    return tree_map(lambda *leaves: None if leaves[0] is None else torch.cat(leaves), *chunk_outputs)


def _copy_outputs(outputs: Tensor, buffer: Tensor) -> None:
    if buffer.shape != outputs.shape or buffer.is_floating_point() != outputs.is_floating_point():
        raise InputError(
            f"`out` has the shape {tuple(buffer.shape)} and dtype {buffer.dtype}, but the outputs have the shape "
            f"{tuple(outputs.shape)} and dtype {outputs.dtype}."
        )
    buffer.copy_(outputs)
