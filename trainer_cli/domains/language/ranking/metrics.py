"""The metrics of embedding models and rerankers. Each is a function of all rows of a split.

Among equal scores, texts are ranked in the order of their keys, so the order of the file has no effect.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from trainer_cli.domains.language.pairs.text_keys import ABSENT_KEY
from trainer_cli.utils.log import format_count

_RANKING_METRIC_NAMES = ("recall_at_1", "recall_at_10", "mrr", "ndcg_at_10")
_NDCG_CUTOFF = 10
_MAX_SIMILARITIES_PER_CHUNK = 2**24


class MetricSet(NamedTuple):
    names: tuple[str, ...]
    """Higher values are better. The last one is the main metric."""
    compute: Callable[[Tensor, Tensor, Tensor], dict[str, Any]]
    """It takes the outputs, the text keys and the targets of all rows, and returns the metrics and any details."""


def compute_retrieval_metrics(embeddings: Tensor, text_keys: Tensor, targets: Tensor) -> dict[str, Any]:
    """Rank all distinct positives and negatives for each distinct anchor, all of whose positives are relevant."""
    query_keys, values_by_query, document_count = _rank_corpus(embeddings, text_keys)
    corpus = f"{format_count(document_count, 'document')}, ranked for each of {format_count(len(query_keys), 'anchor')}"
    return _compute_means(values_by_query) | {"corpus": corpus}


def build_retrieval_scorer(embeddings: Tensor, text_keys: Tensor) -> Callable[[Tensor], dict[str, float]]:
    """Return a function from a mask over the rows to the metrics of their anchors, against the full corpus."""
    query_keys, values_by_query, _ = _rank_corpus(embeddings, text_keys)
    return lambda is_selected: _compute_means(values_by_query[torch.isin(query_keys, text_keys[is_selected, 0])])


def _rank_corpus(embeddings: Tensor, text_keys: Tensor) -> tuple[Tensor, Tensor, int]:
    """Return the distinct anchors' keys, a row of metrics for each, and the size of the corpus."""
    embeddings = functional.normalize(embeddings.float(), dim=-1)
    query_keys, queries = _select_distinct_texts(text_keys[:, 0], embeddings[:, 0])
    document_keys, documents = _select_distinct_texts(text_keys[:, 1:].flatten(), embeddings[:, 1:].flatten(0, 1))
    relevant_pairs = text_keys[:, :2].unique(dim=0).T.contiguous()
    query_indices = torch.searchsorted(query_keys, relevant_pairs[0])
    document_indices = torch.searchsorted(document_keys, relevant_pairs[1])
    chunk_size = max(1, _MAX_SIMILARITIES_PER_CHUNK // len(documents))
    rank_chunks = []
    for query_chunk, document_chunk in zip(
        query_indices.split(chunk_size), document_indices[:, None].split(chunk_size), strict=True
    ):
        similarities = queries[query_chunk] @ documents.T
        relevant_similarities = similarities.gather(1, document_chunk)
        precedes_in_tie = (similarities == relevant_similarities) & (torch.arange(len(documents)) < document_chunk)
        rank_chunks.append(1 + ((similarities > relevant_similarities) | precedes_in_tie).sum(1))
    ranks = torch.cat(rank_chunks)
    return (
        query_keys,
        _compute_query_metrics(query_indices, ranks, torch.ones(len(ranks)), len(queries)),
        len(documents),
    )


def compute_reranking_metrics(scores: Tensor, text_keys: Tensor, gains: Tensor) -> dict[str, Any]:
    """Rank the distinct passages of each query. A pair with several rows has their mean score and mean gain.

    A passage is relevant if its gain is above 0. A query with none has metrics of 0.
    """
    pair_keys, pair_indices, row_counts = text_keys.unique(dim=0, return_inverse=True, return_counts=True)
    row_values = torch.stack([scores.flatten().double(), gains.double()], 1)
    sums = row_values.new_zeros(len(pair_keys), 2).index_add(0, pair_indices, row_values)
    scores, gains = (sums / row_counts[:, None]).T
    query_keys, query_indices = pair_keys[:, 0].unique(return_inverse=True)
    ranks = _rank_within_queries(query_indices, scores)
    is_relevant = gains > 0
    values = _compute_query_metrics(query_indices[is_relevant], ranks[is_relevant], gains[is_relevant], len(query_keys))
    return _compute_means(values)


def compute_similarity_metrics(embeddings: Tensor, text_keys: Tensor, scores: Tensor) -> dict[str, Any]:
    """Return the rank correlation of each pair's cosine similarity with its score."""
    similarities = functional.cosine_similarity(embeddings[:, 0], embeddings[:, 1])
    ranks = torch.stack([_compute_mean_ranks(similarities), _compute_mean_ranks(scores)])
    return {"spearman": torch.corrcoef(ranks)[0, 1].item() if len(scores) > 1 else math.nan}


RETRIEVAL_METRICS = MetricSet(_RANKING_METRIC_NAMES, compute_retrieval_metrics)
RERANKING_METRICS = MetricSet(_RANKING_METRIC_NAMES, compute_reranking_metrics)
SIMILARITY_METRICS = MetricSet(("spearman",), compute_similarity_metrics)


def _select_distinct_texts(keys: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sorted distinct keys other than `ABSENT_KEY`, and the first embedding of each."""
    sorted_keys, order = keys.sort(stable=True)
    is_first = functional.pad(sorted_keys[1:] != sorted_keys[:-1], (1, 0), value=True) & (sorted_keys != ABSENT_KEY)
    return sorted_keys[is_first], embeddings[order[is_first]]


def _rank_within_queries(query_indices: Tensor, scores: Tensor) -> Tensor:
    """Return each row's 1-based rank by descending score among the rows of its query. Ties keep their order."""
    order = scores.argsort(descending=True, stable=True)
    sorted_queries, query_order = query_indices[order].sort(stable=True)
    ranks = torch.empty_like(order)
    ranks[order[query_order]] = 1 + torch.arange(len(order)) - torch.searchsorted(sorted_queries, sorted_queries)
    return ranks


def _compute_query_metrics(query_indices: Tensor, ranks: Tensor, gains: Tensor, query_count: int) -> Tensor:
    """Return a row of metrics for each query, given the query, the rank and the gain of each relevant text."""

    def sum_by_query(values: Tensor) -> Tensor:
        return torch.zeros(query_count, dtype=torch.float64).index_add(0, query_indices, values.double())

    def compute_dcg(text_ranks: Tensor) -> Tensor:
        return sum_by_query((text_ranks <= _NDCG_CUTOFF) * gains / (text_ranks + 1).double().log2())

    relevant_counts = sum_by_query(torch.ones_like(ranks))
    is_first_relevant = _rank_within_queries(query_indices, -ranks) == 1
    values_by_query = (
        sum_by_query(ranks <= 1) / relevant_counts,
        sum_by_query(ranks <= 10) / relevant_counts,
        sum_by_query(is_first_relevant / ranks.double()),
        compute_dcg(ranks) / compute_dcg(_rank_within_queries(query_indices, gains)),
    )
    return torch.stack(values_by_query, 1).nan_to_num()


def _compute_means(values_by_query: Tensor) -> dict[str, Any]:
    return dict(zip(_RANKING_METRIC_NAMES, values_by_query.mean(0).tolist(), strict=True))


def _compute_mean_ranks(values: Tensor) -> Tensor:
    """Return each value's rank. Equal values share the mean of their ranks."""
    _, indices, counts = values.unique(return_inverse=True, return_counts=True)
    return (counts.cumsum(0) - (counts.double() - 1) / 2)[indices]
