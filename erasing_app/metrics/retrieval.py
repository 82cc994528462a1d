"""Re-identification scores, under the rules of Market-1501's official script (Zheng et al. 2015).

A query is matched by the gallery images of its identity from other cameras. Those from its own camera are ignored, and
so is identity -1. Ties in distance are broken by the gallery index.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from erasing_app.errors import check_argument
from erasing_app.runtime.concurrency import map_in_threads
from erasing_app.runtime.jit import jit_compile_with_cache
from erasing_app.structures.batch import JUNK_IDENTITY

FIRST_RANK_COLUMN, TRAPEZOID_AP_COLUMN, STEP_AP_COLUMN = range(3)
"""The columns of a query's metrics: the rank of its first match or 0, its trapezoidal AP and its step-wise AP."""
CMC_RANKS = (1, 5, 10)
MAX_BLOCK_ELEMENTS = 2**24
"""The maximum number of distances in memory at a time."""
QUERY_CHUNK_SIZE = 32


def iterate_shifted_distance_blocks(queries: Tensor, gallery: Tensor) -> Iterator[Tensor]:
    """Yield blocks of rows of the squared distance matrix. Each row omits its query's squared norm."""
    squared_norms = torch.cat([chunk.square().sum(1) for chunk in gallery.split(4096)])
    for block in queries.split(max(1, MAX_BLOCK_ELEMENTS // len(gallery))):
        yield torch.addmm(squared_norms, block, gallery.T, alpha=-2)


def compute_query_retrieval_metrics(distances: np.ndarray, queries: np.ndarray, gallery: np.ndarray) -> np.ndarray:
    """Return the metrics (Q,3) for `distances` (Q,G). `queries` and `gallery` have rows (identity, camera, ...)."""
    identities, cameras = np.ascontiguousarray(gallery[:, :2].T, np.int64)
    identity_order = identities.argsort(kind="stable")
    bounds = np.stack([identities[identity_order].searchsorted(queries[:, 0], side) for side in ("left", "right")], 1)
    query_rows = np.hstack([queries[:, :2], bounds], dtype=np.int64)

    def compute_chunk(rows: slice) -> np.ndarray:
        chunk = np.ascontiguousarray(distances[rows])
        return _rank_gallery_matches(chunk, query_rows[rows], identities, cameras, identity_order)

    chunks = [slice(start, start + QUERY_CHUNK_SIZE) for start in range(0, len(queries), QUERY_CHUNK_SIZE)]
    return np.concatenate([*map_in_threads(compute_chunk, chunks, None)])


def compute_embedding_query_metrics(
    queries: Tensor, gallery: Tensor, query_ids: np.ndarray, gallery_ids: np.ndarray
) -> np.ndarray:
    """Return `compute_query_retrieval_metrics` for Euclidean distances, without storing the full distance matrix."""
    block_metrics = []
    start = 0
    for block in iterate_shifted_distance_blocks(queries, gallery):
        stop = start + len(block)
        block_metrics.append(compute_query_retrieval_metrics(block.cpu().numpy(), query_ids[start:stop], gallery_ids))
        start = stop
    return np.concatenate(block_metrics)


def compute_retrieval_scores(query_metrics: np.ndarray) -> dict[str, float]:
    """Return rank-k and mAP, averaged over the queries that have a match."""
    matched = query_metrics[query_metrics[:, FIRST_RANK_COLUMN] > 0]
    check_argument(
        len(matched), "No query has a match from another camera. Evaluate all of the queries and the gallery."
    )
    scores = {f"rank{rank}": np.mean(matched[:, FIRST_RANK_COLUMN] <= rank) for rank in CMC_RANKS}
    scores |= {"map": matched[:, TRAPEZOID_AP_COLUMN].mean(), "map_steps": matched[:, STEP_AP_COLUMN].mean()}
    return {name: float(score) for name, score in scores.items()}


@jit_compile_with_cache(nogil=True)
def _rank_gallery_matches(
    distances: np.ndarray, queries: np.ndarray, identities: np.ndarray, cameras: np.ndarray, identity_order: np.ndarray
) -> np.ndarray:
    """Sort only each query's matches, and count the negatives that precede each match in one pass."""
    metrics = np.zeros((len(queries), 3))
    candidates = np.empty(len(identities), np.uint32)
    for query_index, (identity, camera, start, stop) in enumerate(queries):
        row = distances[query_index]
        same_identity = identity_order[start:stop]
        matches = same_identity[cameras[same_identity] != camera]
        if identity == JUNK_IDENTITY or len(matches) == 0:
            continue
        matches = matches[np.argsort(row[matches], kind="mergesort")]
        match_distances = row[matches]
        max_distance = match_distances[-1]
        negative_counts = np.zeros(len(matches) + 1, np.int64)
        candidate_count = np.uint32(0)
        for index in range(len(row)):  # branchless, because the branch would often be mispredicted
            candidates[candidate_count] = index
            candidate_count += np.uint32(row[index] <= max_distance)
        for index in candidates[:candidate_count]:
            if identities[index] != identity and identities[index] != JUNK_IDENTITY:
                position = len(matches)
                while position and (row[index], index) < (match_distances[position - 1], matches[position - 1]):
                    position -= 1
                negative_counts[position] += 1
        rank = 0
        for match_index in range(len(matches)):
            rank += negative_counts[match_index] + 1
            precision = (match_index + 1) / rank
            previous_precision = match_index / (rank - 1) if rank > 1 else 1.0
            metrics[query_index, TRAPEZOID_AP_COLUMN] += (precision + previous_precision) / 2 / len(matches)
            metrics[query_index, STEP_AP_COLUMN] += precision / len(matches)
        metrics[query_index, FIRST_RANK_COLUMN] = negative_counts[0] + 1
    return metrics
