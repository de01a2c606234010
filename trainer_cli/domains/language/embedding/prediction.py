"""Predicting and embedding with an embedding model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from trainer_cli.data.batch import Batch
from trainer_cli.data.rows import Rows
from trainer_cli.data.sources.base import Source
from trainer_cli.domains.language.pairs.source import PairSource
from trainer_cli.domains.language.pairs.unlabelled import UnlabelledReader
from trainer_cli.inference.prediction.embedder import Embedder
from trainer_cli.inference.prediction.predictor import Predictor


class SingleTextEmbedder(Embedder):
    """Embeds single texts, with the model's own outputs."""

    option_names = ("column", "prompt_name")

    def encode_items(self, items: Sequence[Any], options: Mapping[str, Any]) -> Rows:
        return self._build_reader(self.model.get_item_source(), options).build_item_rows(items)

    def iterate_source_rows(self, source: Source, options: Mapping[str, Any]) -> Iterator[Rows]:
        return self._build_reader(source, options).iterate_file_rows()

    def iterate_embeddings(self, rows: Rows) -> Iterator[tuple[Batch, Tensor]]:
        return self.model.iterate_validated_outputs(rows)

    def _build_reader(self, source: Source, options: Mapping[str, Any]) -> UnlabelledReader:
        assert isinstance(source, PairSource)
        reader = source.build_unlabelled_reader(self.model.model_context.data.spec)
        read_options = replace(reader.read_options, header=None)  # The training file's columns do not apply.
        return replace(reader, read_options=read_options, reads_single_texts=True, **options)


class EmbeddingPredictor(Predictor):
    """Predicts the embedding of a text, or the cosine similarity of a pair."""

    option_names = ()
    embedder_type = SingleTextEmbedder
