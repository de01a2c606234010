"""The `pairs` source: pairs, triplets and scored pairs of texts, in any table format."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from trainer_cli.config.schema import Count, SplitChoice, TrainerConfig
from trainer_cli.data.encoders.base import Encoder
from trainer_cli.data.encoders.targets import NumberTarget
from trainer_cli.data.item_formats import ItemFormat
from trainer_cli.data.rows import Rows
from trainer_cli.data.schema import DataSpec, TargetKind, TensorSpec
from trainer_cli.data.sources.base import Source, list_op_columns
from trainer_cli.data.sources.paths import find_table_files
from trainer_cli.data.splits import Population
from trainer_cli.data.tables.layout import ReadOptions, normalize_name
from trainer_cli.data.tables.raw_table import RawTable
from trainer_cli.domains.language.embedding.tokens import (
    DOCUMENT_PROMPT,
    QUERY_PROMPT,
    EmbeddingTokens,
    get_embedding_tokens,
)
from trainer_cli.domains.language.feedback_columns import find_negative_feedback
from trainer_cli.domains.language.model_tokenizer import ModelTokenizer
from trainer_cli.domains.language.pairs import columns as pair_columns
from trainer_cli.domains.language.pairs.columns import PairColumns
from trainer_cli.domains.language.pairs.rows import TokenizedRows, build_reranker_rows
from trainer_cli.domains.language.pairs.table import PairTable, read_column, read_pair_table
from trainer_cli.domains.language.pairs.text_keys import TEXT_KEYS_FIELD, compute_text_keys
from trainer_cli.domains.language.pairs.unlabelled import UnlabelledReader
from trainer_cli.errors import InputError
from trainer_cli.utils.arrays import find_connected_rows
from trainer_cli.utils.capabilities import Capability, declare_capabilities
from trainer_cli.utils.digests import digest_files, hash_strings
from trainer_cli.utils.log import format_count, log

_MAX_HELD_OUT_GROUP_FRACTION = 0.1  # A larger group of connected rows is always trained on.
_MAX_CONNECTED_FRACTION = 0.5  # Negatives or scored passages that connect more rows than this do not link them.


@declare_capabilities(Capability.BUILT_IN)
class PairSource(Source):
    """Texts that belong together, for `embedding` or `reranking`. Columns with conventional names are detected.

    `positive` and `negative` may contain lists. `ignore` names the columns that must not be detected, and `header`
    those of a file that has none. For an embedding model, `tokenizer`, `max_length` and `prompts` are the model's by
    default.
    """

    path_options = ("path",)
    file_options = ("separator",)
    supports_folds = False

    def __init__(
        self,
        path: Path,
        anchor: str | None = None,
        positive: str | None = None,
        negative: str | list[str] | None = None,
        score: str | None = None,
        max_negatives: Count = 16,
        max_length: Count | None = None,
        prompts: dict[str, str] | None = None,
        tokenizer: str | None = None,
        revision: str | None = None,
        keep: list[str] | None = None,
        ignore: list[str] | None = None,
        header: list[str] | None = None,
        quote: bool | None = None,
        sheet: str | None = None,
        separator: str | None = None,
        encoding: str = "utf-8",
    ) -> None:
        self.path = path
        self.columns = PairColumns(anchor, positive, [negative] if isinstance(negative, str) else negative or [], score)
        self.max_negatives = max_negatives
        self.max_length = max_length
        self.prompts = prompts
        self.tokenizer = tokenizer
        self.revision = revision
        self.keep = keep or []
        self.ignore = ignore or []
        self.read_options = ReadOptions(encoding, separator, header, sheet, self.columns.list_names(), quote=quote)

    @classmethod
    def resolve_options(cls, options: Mapping[str, Any], config: TrainerConfig) -> dict[str, Any]:
        """Download the data, and default to the columns of a `tokenize` op."""
        resolved_options = super().resolve_options(options, config)
        for role, name in zip(("anchor", "positive"), list_op_columns(config), strict=False):
            resolved_options[role] = resolved_options.get(role) or name
        return resolved_options

    def bind_config(self, config: TrainerConfig) -> None:
        model_tokenizer = ModelTokenizer.from_encoder_config(config)
        if self.tokenizer is None:
            self.tokenizer = model_tokenizer.name
            self.revision = model_tokenizer.revision

    def fingerprint(self) -> str:
        return digest_files(find_table_files(self.path))

    def open_table(self, max_rows: int | None = None) -> closing[RawTable]:
        table = RawTable(str(self.path), nested=True, max_rows=max_rows)
        return closing(table.read_files(find_table_files(self.path), self.read_options))

    @cached_property
    def pairs(self) -> PairTable:
        """The labelled samples. The first access reads the files, and `load` releases them."""
        with self.open_table() as table:
            columns = pair_columns.detect_pair_columns(table.column_names, self.columns, self.ignore)
            pair_columns.validate_pair_columns(columns, table.column_names, table.name)
            listed_names = set(map(normalize_name, (*columns.list_names(), *self.keep, *self.ignore)))
            pairs = read_pair_table(table, columns, self.max_negatives)
            pairs.unused_columns = [name for name in table.column_names if normalize_name(name) not in listed_names]
            if not columns.score and (feedback := find_negative_feedback(table, pairs.unused_columns, has_pairs=True)):
                name, value = feedback
                raise InputError(
                    f"{table.name} has rows whose `{name}` is '{value}', but they would be trained on as matching "
                    f"pairs. Set the source's `score: {name}`, with numbers or true and false, or `ignore: [{name}]`. "
                    f"For `init`, add {shlex.quote(f'score={name}')} or {shlex.quote(f'ignore=[{name}]')}."
                )
            pairs.kept_columns = {name: self._read_sample_values(table, name, pairs) for name in self.keep}
        if pairs.unused_columns:
            log.info(f"{self.path}: unused columns: {', '.join(pairs.unused_columns)}.")
        if columns.score and not self.columns.score:
            _check_scores_are_ordered(pairs, str(self.path))
        return pairs

    @staticmethod
    def _read_sample_values(table: RawTable, name: str, pairs: PairTable) -> list[str]:
        values = read_column(table, name)
        return [values[row] for row in pairs.row_ids]

    def population(self, target_kind: TargetKind) -> Population:
        """Return the samples to split. Those that share a text, or for a reranker a query, stay in one split."""
        pairs = self.pairs
        linking_keys = pairs.text_keys[:, :1] if target_kind == "numbers" else pairs.text_keys
        groups = find_connected_rows(linking_keys)
        if linking_keys.shape[1] > 1 and np.bincount(groups).max() > _MAX_CONNECTED_FRACTION * len(groups):
            pairs.has_connecting_negatives = linking_keys.shape[1] > 2
            pairs.has_connecting_passages = pairs.scores is not None and pairs.columns.has_query
            linking_keys = linking_keys[:, : 1 if pairs.has_connecting_passages else 2]
            groups = find_connected_rows(linking_keys)

        def find_groups(column: str) -> np.ndarray:
            with self.open_table() as table:
                column_keys = compute_text_keys(self._read_sample_values(table, column, pairs))
            return find_connected_rows(np.column_stack([linking_keys, column_keys - 1]))  # Text keys are odd.

        # A splitter never holds out the only group of a class.
        largest_group = np.bincount(groups).argmax()
        is_in_largest_group = groups == largest_group
        has_large_group = is_in_largest_group.sum() > max(1, _MAX_HELD_OUT_GROUP_FRACTION * len(groups))
        return Population(
            len(groups),
            labels=(lambda: is_in_largest_group) if has_large_group else None,
            groups=find_groups,
            duplicate_keys=lambda: groups,
            row_hashes=lambda: hash_strings(map(str, pairs.text_keys[:, :2].tolist())),
        )

    def choose_split(self, target_kind: TargetKind) -> SplitChoice:
        return SplitChoice("copies")

    def fit(self, training_rows: np.ndarray, target_kind: TargetKind) -> DataSpec:
        pairs = self.pairs
        if pairs.has_connecting_negatives and len(training_rows) < len(pairs.texts):
            log.info(
                f"{self.path}: most rows are connected through shared negatives, so they are split by their anchors "
                "and positives. Each negative is then used in only one split."
            )
        if pairs.has_connecting_passages and len(training_rows) < len(pairs.texts):
            log.info(
                f"{self.path}: most rows are connected through shared passages, so they are split by their queries. "
                "A passage may then be in both splits."
            )
        if target_kind == "numbers":
            return self._fit_reranker_targets(training_rows)
        if target_kind != "raw":
            raise InputError(
                f"data.train.type=pairs requires task.type=embedding or reranking, but the task expects {target_kind}."
            )
        if self.tokenizer is None:
            raise InputError("The pairs source requires `tokenizer` unless model.type=huggingface; got tokenizer=null.")
        encoder = EmbeddingTokens.from_pretrained(self.tokenizer, self.revision, self.max_length, self.prompts)
        targets: dict[str, Encoder] = {}
        if pairs.scores is None or pairs.columns.has_query or self.prompts:
            anchor, *document_names = map(normalize_name, replace(pairs.columns, score=None).list_names())
            column_prompts = {anchor: QUERY_PROMPT} | dict.fromkeys(document_names, DOCUMENT_PROMPT)
            encoder = encoder.model_copy(update={"column_prompts": column_prompts})
        if pairs.scores is not None:
            targets = {"score": self._fit_scores(pairs.scores[training_rows])}
        # The model takes a batch of single texts, although a training sample has several.
        input_names = ["input_ids", "attention_mask", *([] if encoder.pools_prompt else ["pooling_mask"])]
        tensors = [TensorSpec(name=name, shape=(None, None), dtype="int64") for name in input_names]
        return DataSpec(inputs={"text": encoder}, targets=targets, tensors=tensors)

    def _fit_reranker_targets(self, training_rows: np.ndarray) -> DataSpec:
        pairs = self.pairs
        if self.max_length or self.prompts:
            raise InputError(
                f"The source's max_length={self.max_length} and prompts={self.prompts} apply to an embedding model. "
                "For a reranker, remove them, and set `max_length` in the `tokenize` op."
            )
        if pairs.scores is None and pairs.text_keys.shape[1] == 2:
            raise InputError(
                f"{self.path} has only matching pairs, but a reranker needs irrelevant passages too. Name a column of "
                "them in the source's `negative`, or a column of labels in `score`, or train task.type=embedding."
            )
        scores = np.array([0.0, 1.0]) if pairs.scores is None else pairs.scores[training_rows]
        return DataSpec(targets={"score": self._fit_scores(scores)})

    def _fit_scores(self, scores: np.ndarray) -> NumberTarget:
        if scores.min() == scores.max():
            name = self.pairs.columns.score
            raise InputError(
                f"{self.path}: every training row has {name}={scores[0]:g}, so there is no order to learn. "
                f"If all pairs match, set the source's `score: null` and `ignore: [{name}]`."
            )
        return NumberTarget.fit(scores, is_scaled=False)

    def load(self, spec: DataSpec) -> Rows:
        pairs = self.pairs
        del self.pairs
        encoder = get_embedding_tokens(spec)
        if encoder is None:
            if pairs.scores is None and pairs.text_keys.shape[1] == 2:
                raise InputError(f"{self.path} has neither negatives nor scores, which a reranker's metrics require.")
            return build_reranker_rows(pairs)
        fields = {"id": pairs.row_ids, TEXT_KEYS_FIELD: pairs.text_keys}
        if (pairs.scores is not None) != bool(spec.targets):
            raise InputError(
                f"{self.path} has {'no scores' if spec.targets else f'scores in {pairs.columns.score!r}'}, but the "
                f"model is trained on pairs {'with' if spec.targets else 'without'} scores."
            )
        if pairs.scores is not None:
            fields["target"] = pairs.scores
        rows = TokenizedRows(fields, pairs.kept_columns, pairs.texts, encoder, encoder.pair_prompt_names)
        lengths = rows.get_text_lengths()
        if truncated_count := int((lengths >= encoder.max_length).sum()):
            log.info(
                f"{self.path}: {truncated_count:,} of {format_count(len(lengths), 'text')} reach "
                f"max_length={encoder.max_length} tokens, and are truncated there."
            )
        return rows

    def build_unlabelled_reader(self, spec: DataSpec) -> UnlabelledReader:
        """Return the reader of the texts or pairs to predict on."""
        label_names = [*self.columns.negatives, *filter(None, [self.columns.score])]
        read_options = replace(self.read_options, expected=(), optional=label_names)
        return UnlabelledReader(self.path, read_options, self.columns, self.keep, get_embedding_tokens(spec))

    def load_unlabelled_rows(self, spec: DataSpec) -> Iterator[Rows]:
        return self.build_unlabelled_reader(spec).iterate_file_rows()

    def from_items(self, items: Sequence[Any], spec: DataSpec) -> Rows:
        return self.build_unlabelled_reader(spec).build_item_rows(items)

    def get_item_format(self, spec: DataSpec) -> ItemFormat:
        return self.build_unlabelled_reader(spec).get_item_format()


def _check_scores_are_ordered(pairs: PairTable, table_name: str) -> None:
    """Raise `InputError` if a detected score column may have classes, such as entailment, neutral and contradiction."""
    name = pairs.columns.score or ""
    is_ambiguous = pair_columns.simplify_name(name) in pair_columns.AMBIGUOUS_SCORE_NAMES
    values = np.unique(np.asarray(pairs.scores))
    if is_ambiguous and not pairs.columns.has_query and len(values) > 2 and (values == values.round()).all():
        raise InputError(
            f"{table_name}: the column '{name}' has {len(values)} integer values, which may be classes. If a higher "
            f"value means more similar texts, set the source's `score: {name}`, or for `init`, score={name}."
        )
