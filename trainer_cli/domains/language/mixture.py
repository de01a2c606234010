"""The `mixture` source: several sources of tokens, sampled in given proportions."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from trainer_cli.builders.data.sources import find_source_class, resolve_source_entry
from trainer_cli.config.options import build_component
from trainer_cli.config.schema import Component, ComponentMarker, Positive, SplitChoice, TrainerConfig
from trainer_cli.data.batch import Batch
from trainer_cli.data.encoders.tokens import Tokens
from trainer_cli.data.fields import FieldSpec
from trainer_cli.data.rows import Rows
from trainer_cli.data.samplers import EpochOrder, Sampler
from trainer_cli.data.schema import DataSpec, TargetKind
from trainer_cli.data.sources.base import Source
from trainer_cli.data.splits import Population
from trainer_cli.domains.language.chat.base_source import TemplatedSource
from trainer_cli.domains.language.chat.encoder import ChatTokens
from trainer_cli.domains.language.example_rows import ExampleRows
from trainer_cli.domains.language.rewards.records import PromptProvider, PromptRecord
from trainer_cli.domains.language.text_source import TextSource
from trainer_cli.domains.language.token_cache import compute_offsets
from trainer_cli.errors import InputError
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.digests import digest_values
from trainer_cli.utils.log import log
from trainer_cli.utils.randomness import generate_permutation

SourceOption = Annotated[Component, ComponentMarker("source")]


@declare_capabilities(Capability.BUILT_IN)
class MixtureSource(Source):
    """Several `text`, `chat`, `preference` or `prompts` sources. `weights` are their proportions of training samples.

    Without `weights`, each epoch has every sample once.
    """

    path_options = ("sources.*.path",)
    supports_folds = False

    def __init__(
        self, sources: Annotated[list[SourceOption], Field(min_length=1)], weights: list[Positive] | None = None
    ) -> None:
        if weights is not None and len(weights) != len(sources):
            raise InputError(f"weights={weights} must have one value for each of the {len(sources)} sources.")
        for index, source_config in enumerate(sources):
            if not issubclass(find_source_class(source_config) or Source, TemplatedSource | TextSource):
                raise InputError(
                    f"sources.{index}.type={source_config.type} cannot be mixed. A mixture takes text, chat, "
                    "preference and prompts sources."
                )
        self.weights = weights
        self.sources: list[TemplatedSource | TextSource] = [
            build_component("source", source_config, f"sources.{index}") for index, source_config in enumerate(sources)
        ]
        self._sample_counts: list[int] = []  # They are known once `population` has been called.

    @classmethod
    def resolve_options(cls, options: Mapping[str, Any], config: TrainerConfig) -> dict[str, Any]:
        source_configs = map(Component.model_validate, options["sources"])
        return {"sources": [resolve_source_entry(entry, config).model_dump() for entry in source_configs]}

    @classmethod
    def get_file_source_config(cls, source_config: Component, spec: DataSpec) -> Component:
        """Return the first source that has a chat template, or else the first source."""
        entries = [Component.model_validate(entry) for entry in source_config.options["sources"]]
        return min(entries, key=lambda entry: not issubclass(find_source_class(entry) or Source, TemplatedSource))

    def bind_config(self, config: TrainerConfig) -> None:
        for source in self.sources:
            source.bind_config(config)

    def fingerprint(self) -> str:
        return digest_values([source.fingerprint() for source in self.sources])

    def compute_extra_fingerprints(self) -> dict[str, str]:
        return {
            f"sources.{index}.{option}": digest
            for index, source in enumerate(self.sources)
            for option, digest in source.compute_extra_fingerprints().items()
        }

    def choose_split(self, target_kind: TargetKind) -> SplitChoice:
        return SplitChoice("copies")

    def population(self, target_kind: TargetKind) -> Population:
        """Return the samples of all sources. Each source is a class, so that the split is stratified by source."""
        populations = [source.population(target_kind) for source in self.sources]
        self._sample_counts = sample_counts = [population.count for population in populations]

        def concatenate_keys(*key_functions: Callable[[], np.ndarray] | None) -> np.ndarray:
            return np.concatenate([function() for function in key_functions if function])

        return Population(
            sum(sample_counts),
            labels=lambda: np.repeat(np.arange(len(populations), dtype=np.int32), sample_counts),
            duplicate_keys=lambda: concatenate_keys(
                *(population.duplicate_keys or population.row_hashes for population in populations)
            ),
            row_hashes=lambda: concatenate_keys(*(population.row_hashes for population in populations)),
        )

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        """Return the spec of the source with the longest templated samples, or else that of the first source."""
        specs = [source.fit(np.arange(0), target_kind) for source in self.sources]
        encoders = [spec.get_target_encoder(Tokens) for spec in specs]
        main_index = max(range(len(specs)), key=lambda index: getattr(encoders[index], "max_length", 0))
        for index, encoder in enumerate(encoders):
            if difference := _find_encoder_difference(encoders[main_index], encoder):
                raise InputError(f"sources.{index} and sources.{main_index} of the mixture {difference}.")
        block_sizes = sorted({source.block_size for source in self.sources if isinstance(source, TextSource)})
        if len(block_sizes) > 1:
            raise InputError(f"The text sources of a mixture must have the same block_size; got {block_sizes}.")
        return specs[main_index]

    def get_field_specs(self, spec: DataSpec) -> dict[str, FieldSpec]:
        return min(self.sources, key=lambda source: isinstance(source, TextSource)).get_field_specs(spec)

    def load(self, spec: DataSpec) -> Rows:
        loaded_rows: list[Any] = [source.load(spec) for source in self.sources]
        for index, rows in enumerate(loaded_rows):
            if rows.collate_examples is not loaded_rows[0].collate_examples:
                raise InputError(
                    f"sources.{index} and sources.0 of the mixture have different types of samples: "
                    f"{type(rows).__name__} and {type(loaded_rows[0]).__name__}."
                )
        id_offsets = compute_offsets(np.array([int(rows.source_rows.max()) + 1 for rows in loaded_rows]))
        selections = [(rows, torch.arange(len(rows))) for rows in loaded_rows]
        names = [str(source.path) for source in self.sources]
        return MixtureRows(selections, id_offsets, lambda: self._sample_counts, self.weights, names)


def _find_encoder_difference(main_encoder: Tokens | None, encoder: Tokens | None) -> str | None:
    if getattr(encoder, "definition", None) != getattr(main_encoder, "definition", None):
        return "have different tokenizers. Set the same `tokenizer` in both"
    if isinstance(main_encoder, ChatTokens):
        if isinstance(encoder, ChatTokens) and encoder.template != main_encoder.template:
            return "have different chat templates. Set the same `template` in both"
        if main_encoder.decoder_start is not None and not isinstance(encoder, ChatTokens):
            return "cannot be combined, since an encoder-decoder model does not train on plain text"
    return None


def _split_indices(indices: Tensor, offsets: np.ndarray) -> list[Tensor]:
    """Return the `indices` between each pair of consecutive `offsets`, relative to the first of the pair."""
    bounds = itertools.pairwise(offsets.tolist())
    return [indices[(indices >= start) & (indices < stop)] - start for start, stop in bounds]


class MixtureRows(ExampleRows):
    """The selected rows of several sources, in order."""

    def __init__(
        self,
        selections: Sequence[tuple[Any, Tensor]],
        id_offsets: np.ndarray,
        get_sample_counts: Callable[[], list[int]],
        weights: list[float] | None,
        names: list[str],
    ) -> None:
        """Concatenate `selections`, each of which has a source's `ExampleRows` and indices into them.

        A row's id is its id in its source, plus that source's entry in `id_offsets`.
        """
        ids = [rows.source_rows[indices] + id_offsets[index] for index, (rows, indices) in enumerate(selections)]
        super().__init__(torch.cat(ids).numpy())
        self._selections = selections
        self._id_offsets = id_offsets
        self._get_sample_counts = get_sample_counts
        self._weights = weights
        self._names = names
        self._row_offsets = compute_offsets(np.array([len(indices) for _, indices in selections]))

    def read_example(self, index: int) -> Any:
        source_index = int(np.searchsorted(self._row_offsets, index, side="right")) - 1
        rows, indices = self._selections[source_index]
        return rows.read_example(int(indices[index - self._row_offsets[source_index]]))

    def collate_examples(self, examples: Sequence[Any]) -> Batch:  # type: ignore[override]
        return self._selections[0][0].collate_examples(examples)

    def read_prompt_records(self, indices: Tensor) -> list[PromptRecord]:
        """Return the records of the sources that have prompts."""
        records = []
        for (rows, row_indices), positions in zip(
            self._selections, _split_indices(indices, self._row_offsets), strict=True
        ):
            if isinstance(rows, PromptProvider) and len(positions):
                records += rows.read_prompt_records(row_indices[positions])
        if not records:
            raise InputError("task.generation_metrics needs prompts, but the mixture has no `chat` or `prompts` rows.")
        return records

    def select_samples(self, sample_indices: Tensor) -> tuple[Rows, Tensor]:
        source_indices = _split_indices(sample_indices, compute_offsets(np.array(self._get_sample_counts())))
        selections = [
            rows.select_samples(indices) for (rows, _), indices in zip(self._selections, source_indices, strict=True)
        ]
        selected_rows = MixtureRows(selections, self._id_offsets, self._get_sample_counts, self._weights, self._names)
        return selected_rows, torch.arange(len(selected_rows))

    def build_sampler(self) -> Sampler | None:
        return MixtureSampler(self._row_offsets, self._weights, self._names) if self._weights else None


@declare_capabilities(Capability.BUILT_IN)
class MixtureSampler(Sampler):
    """Fills each epoch with the sources' rows in proportion to `weights`.

    Each source is read as an infinite sequence of permutations that continues across epochs, so no row repeats
    before all have been used.
    """

    may_repeat = True

    def __init__(self, row_offsets: np.ndarray, weights: list[float], names: list[str]) -> None:
        self._row_offsets = row_offsets
        self._weights = weights
        self._names = names

    def bind_source(self, source: Rows, indices: Tensor, batch_size: int) -> None:
        for name, rows, sample_count in zip(
            self._names, _split_indices(indices, self._row_offsets), self._count_epoch_samples(indices), strict=True
        ):
            if not len(rows):
                raise InputError(f"{name} has no training rows. Lower data.val_fraction, or remove it from `sources`.")
            log.info(
                f"{name}: {sample_count:,} samples per epoch, {sample_count / len(rows):.3g} times its {len(rows):,}."
            )

    def get_epoch_order(self, indices: Tensor, seed: int, epoch: int) -> EpochOrder:
        sampled_indices = []
        for source_index, (rows, sample_count) in enumerate(
            zip(_split_indices(indices, self._row_offsets), self._count_epoch_samples(indices), strict=True)
        ):
            first_cycle, start = divmod(epoch * sample_count, len(rows))
            cycles = range(first_cycle, first_cycle + math.ceil((start + sample_count) / len(rows)))
            order = torch.cat(
                [generate_permutation(len(rows), seed, "mixture", source_index, cycle) for cycle in cycles]
            )
            sampled_indices.append(rows[order[start : start + sample_count]] + self._row_offsets[source_index])
        return EpochOrder(torch.cat(sampled_indices)[generate_permutation(len(indices), seed, "order", epoch)])

    def _count_epoch_samples(self, indices: Tensor) -> list[int]:
        """Return each source's number of samples per epoch. They sum to `len(indices)`, and each is at least 1."""
        ends = np.round(np.cumsum(self._weights) / sum(self._weights) * len(indices)).astype(np.int64)
        counts = np.maximum(1, np.diff(ends, prepend=0))
        while counts.sum() > len(indices):
            counts[counts.argmax()] -= 1
        return counts.tolist()
