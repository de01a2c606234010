"""Computing one vector for each sample, for `trainer embed` and `Model.embed`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from trainer_cli.data.batch import Batch, count_rows
from trainer_cli.data.rows import Rows
from trainer_cli.data.sources.base import Source
from trainer_cli.errors import InputError
from trainer_cli.execution import allowlist
from trainer_cli.inference.loaded_model import LoadedModel
from trainer_cli.manifest import format_flag
from trainer_cli.models.ensemble import Ensemble
from trainer_cli.models.output_layer import find_output_layer


class Embedder:
    """Returns the features that a model's last linear layer receives. `Predictor.embedder_type` selects a subclass."""

    option_names: ClassVar[tuple[str, ...]] = ()
    """The options that this embedder accepts. Any other is an error."""

    def __init__(self, model: LoadedModel) -> None:
        self.model = model

    def embed_items(self, items: Sequence[Any], options: Mapping[str, Any]) -> np.ndarray:
        """Return a float32 array with one row for each of the raw `items`, of which there must be at least one."""
        self.check_options(options)
        with self.model.lock:
            batches = self.iterate_embeddings(self.encode_items(items, options))
            return np.concatenate([convert_to_array(embeddings) for _, embeddings in batches])

    def check_options(self, names: Iterable[str]) -> None:
        """Raise `InputError` if one of `names` is not in `option_names`."""
        for name in names:
            if name not in self.option_names:
                task_name = self.model.model_context.config.task.type
                raise InputError(f"{format_flag(name)} applies to task.type=embedding; the model has {task_name}.")

    def encode_items(self, items: Sequence[Any], options: Mapping[str, Any]) -> Rows:
        """Return the samples for raw in-memory items."""
        return self.model.encode_items(items)

    def iterate_source_rows(self, source: Source, options: Mapping[str, Any]) -> Iterator[Rows]:
        """Yield the samples of `source`, in chunks."""
        return source.load_unlabelled_rows(self.model.model_context.data.spec)

    def iterate_embeddings(self, rows: Rows) -> Iterator[tuple[Batch, Tensor]]:
        """Yield each batch of `rows` with its embeddings. Raise `InputError` if the model has no such features."""
        module = self.model.model_context.forward_pass.model
        output_layer = find_output_layer(module)
        if isinstance(module, Ensemble) or output_layer is None:
            raise _build_unsupported_model_error(module)
        head = output_layer[1]
        features: list[Tensor] = []

        def record_features(inputs: Tensor) -> Tensor:
            features[:] = [inputs]
            return head._call_impl(inputs)

        with allowlist.override_calls({head: record_features}):
            for batch, outputs in self.model.iterate_validated_outputs(rows):
                row_count = count_rows(batch)
                is_head = isinstance(outputs, Tensor) and outputs.numel() == row_count * head.out_features
                if not (is_head and features and features[0].shape == (row_count, head.in_features)):
                    raise _build_unsupported_model_error(module)
                yield batch, features.pop()


def convert_to_array(embeddings: Tensor) -> np.ndarray:
    return embeddings.detach().float().cpu().numpy()


def _build_unsupported_model_error(module: nn.Module) -> InputError:
    return InputError(
        "Embeddings require task.type=embedding, or one model whose last nn.Linear computes its outputs from one "
        f"vector for each sample, without data.folds. The model is a {type(module).__name__}."
    )
