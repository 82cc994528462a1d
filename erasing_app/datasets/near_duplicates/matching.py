"""Detection of near-duplicate images: candidates from two indexes, which are then verified pair by pair."""

from collections.abc import Sequence

import numpy as np

from erasing_app.datasets.near_duplicates.file_names import (
    find_adjacent_video_frame_pairs,
    find_roboflow_duplicate_pairs,
    get_source_name,
)
from erasing_app.datasets.near_duplicates.signature_table import PerceptualSignatureTable
from erasing_app.datasets.near_duplicates.signatures import HASH_SIZE, compute_signature, is_valid_signature
from erasing_app.datasets.near_duplicates.similarity import compute_orientation_invariant_vectors

__all__ = ["compute_signature", "find_near_duplicates", "get_source_name", "group_near_duplicates"]

_NEIGHBOR_COUNT = 8
_SEARCH_TOLERANCE = 3.0
"""The `eps` of the k-d tree query. An exact search in 24 dimensions would be quadratic."""
_COARSE_FREQUENCY_COUNT = 5
_MIN_SHARED_BACKGROUND_MATCHES = 4
_MAX_COPY_ERROR = 0.25
_MAX_UNALIGNED_ERROR = 0.65
_ALIGNMENT_LIMITS = (0.3, 0.17, 0.1)
_CHAIN_FRACTION = 0.05
_CHAIN_SIZE_BOUNDS = (12, 500)
_INEXACT_DISTANCE = 1e-3
"""Added to the distance of all pairs but exact copies, so that those rank first."""


def group_near_duplicates(signatures: Sequence[str], names: Sequence[str] | None = None) -> np.ndarray:
    """Return a group index for each signature. Exact pixel copies always share a group.

    A chain of near-duplicates, such as a video, is cut at its weakest links into groups of at most 5% of the images
    (12 to 500), so two images that match may be in different groups.

    Args:
        signatures: Results of `compute_signature`. Any other string, such as "", matches nothing.
        names: The images' POSIX paths under the root, for Roboflow's source names and for frame numbers.
    """
    groups = np.arange(len(signatures))
    valid = _list_valid_indices(signatures)
    if len(valid) > 1:
        table = PerceptualSignatureTable([signatures[index] for index in valid])
        rows = np.arange(len(valid))
        valid_names = None if names is None else [names[index] for index in valid]
        groups[valid] = len(signatures) + _cluster_near_duplicate_pairs(
            table, *_find_matches(table, rows, rows, valid_names)
        )
    return np.unique(groups, return_inverse=True)[1]


def find_near_duplicates(
    signatures: Sequence[str],
    references: Sequence[str],
    names: Sequence[str] | None = None,
    reference_names: Sequence[str] | None = None,
) -> np.ndarray:
    """Return for each signature the index of the closest reference that it matches directly, or -1.

    The arguments are as in `group_near_duplicates`. Names are used only if both lists are given.
    """
    nearest = np.full(len(signatures), -1)
    queries = _list_valid_indices(signatures)
    targets = _list_valid_indices(references)
    if not queries or not targets:
        return nearest
    table = PerceptualSignatureTable(
        [signatures[index] for index in queries] + [references[index] for index in targets]
    )
    all_names = None
    if names is not None and reference_names is not None:
        all_names = [names[index] for index in queries] + [reference_names[index] for index in targets]
    query_rows, target_rows = np.split(np.arange(len(queries) + len(targets)), [len(queries)])
    pairs, distances = _find_matches(table, query_rows, target_rows, all_names)
    pairs = np.sort(pairs[np.argsort(distances, kind="stable")], axis=1)
    pairs = pairs[(pairs[:, 0] < len(queries)) & (pairs[:, 1] >= len(queries))]
    closest = pairs[np.unique(pairs[:, 0], return_index=True)[1]]
    indices = np.array(queries + targets)
    nearest[indices[closest[:, 0]]] = indices[closest[:, 1]]
    return nearest


def _list_valid_indices(signatures: Sequence[str]) -> list[int]:
    return [index for index, signature in enumerate(signatures) if is_valid_signature(signature)]


def _find_matches(
    table: PerceptualSignatureTable, queries: np.ndarray, targets: np.ndarray, names: Sequence[str] | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return matching pairs (P,2) of rows and their distances, which are 0 for exact copies only."""
    exact = _pair_rows_with_equal_keys(table.content_keys, queries, targets)
    # Each row of the pHash is a band for locality-sensitive hashing. It finds copies among images of similar layout.
    bands = table.decoded["hash"].reshape(-1, HASH_SIZE, HASH_SIZE // 8).swapaxes(0, 1)
    candidates = [
        _pair_rows_with_equal_keys(band @ 256 ** np.arange(HASH_SIZE // 8), queries, targets) for band in bands
    ]
    candidates.append(_search_neighbors(table, queries, targets))
    pairs, distances = _verify_near_duplicate_pairs(table, _deduplicate_pairs(table, np.vstack(candidates)))
    if names is not None:
        copies = find_roboflow_duplicate_pairs(table, names)
        frames = find_adjacent_video_frame_pairs(table, names)
        pairs = np.vstack([pairs, copies, frames])
        distances = np.concatenate(
            [distances, np.full(len(copies), _INEXACT_DISTANCE), table.compute_hash_distances(frames)]
        )
    return np.vstack([exact, pairs]), np.concatenate([np.zeros(len(exact)), distances + _INEXACT_DISTANCE])


def _pair_rows_with_equal_keys(keys: np.ndarray, queries: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Pair each query with the first target that has the same key."""
    _, codes = np.unique(keys, return_inverse=True)
    first_targets = np.full(len(keys), len(keys))
    np.minimum.at(first_targets, codes[targets], targets)
    matches = first_targets[codes[queries]]
    return np.column_stack([queries, matches])[(matches < len(keys)) & (matches != queries)]


def _search_neighbors(table: PerceptualSignatureTable, queries: np.ndarray, targets: np.ndarray) -> np.ndarray:
    from scipy.spatial import KDTree  # slow to import, and every command imports this module

    keys = compute_orientation_invariant_vectors(table.spectra)
    # A k-d tree cannot split equal points, and would compare all of them with every query.
    projections = (keys[targets] * np.sqrt(np.arange(2, 2 + keys.shape[1]))).sum(axis=1)
    targets = targets[np.unique(projections, return_index=True)[1]]
    ranks = range(1, 1 + min(_NEIGHBOR_COUNT, len(targets)))
    _, neighbors = KDTree(keys[targets], balanced_tree=False).query(keys[queries], ranks, eps=_SEARCH_TOLERANCE)
    return np.column_stack([np.repeat(queries, len(ranks)), targets[neighbors.ravel()]])


def _deduplicate_pairs(table: PerceptualSignatureTable, pairs: np.ndarray) -> np.ndarray:
    """Return each unordered pair once, without those of exact copies."""
    first, second = pairs[table.content_keys[pairs[:, 0]] != table.content_keys[pairs[:, 1]]].T
    row_count = len(table.decoded)
    codes, _ = np.unique(np.minimum(first, second) * row_count + np.maximum(first, second), return_counts=True)
    return np.column_stack(np.divmod(codes, row_count))


def _verify_near_duplicate_pairs(table: PerceptualSignatureTable, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs whose pixels match, and their hash distances."""
    orientations = table.find_best_matching_orientations(pairs)
    oriented_distances = table.compute_hash_distances(pairs, orientations)
    # The best orientation of a symmetric layout is arbitrary, so the identity is always tried.
    distances = np.minimum(oriented_distances, table.compute_hash_distances(pairs))
    has_graphic = table.is_graphic[pairs].any(axis=1)
    is_close = ~has_graphic & (distances <= table.hash_thresholds[pairs].max(axis=1))
    orientations[is_close & (distances < oriented_distances)] = 0
    # An enlarged pattern of a few cells has few independent bits, so its hash can be close by chance.
    is_checked = is_close & table.has_many_tones[pairs].all(axis=1)
    is_close[is_checked] = table.compute_detail_errors(pairs[is_checked], orientations[is_checked]) <= _MAX_COPY_ERROR
    coarse_distances = table.compute_hash_distances(pairs, orientations, _COARSE_FREQUENCY_COUNT)
    is_smooth_match = ~has_graphic & ~is_close & table.match_smooth_images(pairs, orientations, coarse_distances)
    deciding_distances = np.where(is_smooth_match, coarse_distances, distances)
    is_close |= is_smooth_match
    is_match = is_close.copy()

    # A small local change makes a copy, unless many images share the rest: then it is their object.
    match_counts = np.bincount(pairs[is_close].ravel(), minlength=len(table.decoded))
    is_shared = is_close & (match_counts[pairs].max(axis=1) >= _MIN_SHARED_BACKGROUND_MATCHES)
    is_match[is_shared] = table.match_foregrounds(
        pairs[is_shared], orientations[is_shared], deciding_distances[is_shared]
    )
    is_match[has_graphic] = table.match_flat_color_images(pairs[has_graphic])
    is_alignable = ~is_close & table.is_photograph[pairs].all(axis=1)
    is_match[is_alignable] = _match_by_alignment(table, pairs[is_alignable], orientations[is_alignable])
    return pairs[is_match], distances[is_match]


def _match_by_alignment(table: PerceptualSignatureTable, pairs: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Return whether each pair is one photograph before and after a small crop, shift or rotation."""
    errors = table.compute_detail_errors(pairs, orientations)
    selected = np.flatnonzero(errors <= _MAX_UNALIGNED_ERROR)
    # Alignment is the costliest step, so each image takes part with its most promising pair only.
    rows = pairs[selected].ravel()
    order = np.lexsort([np.repeat(errors[selected], 2), rows])
    selected = selected[np.unique(order[np.unique(rows[order], return_index=True)[1]] // 2)]
    aligned_errors = table.compute_aligned_detail_errors(pairs[selected], orientations[selected], _ALIGNMENT_LIMITS)
    # If alignment does not remove most of the error, the images differ in content and not in geometry.
    selected = selected[aligned_errors <= 0.6 * errors[selected]]
    is_match = np.zeros(len(pairs), bool)
    is_match[selected] = table.has_distributed_fine_detail(pairs[selected].ravel()).reshape(-1, 2).all(axis=1)
    return is_match


def _cluster_near_duplicate_pairs(
    table: PerceptualSignatureTable, pairs: np.ndarray, distances: np.ndarray
) -> np.ndarray:
    """Return the connected components of `pairs`, with long chains cut by size-limited single linkage."""
    row_count = len(table.decoded)
    components = _label_connected_components(pairs, row_count)
    max_size = np.clip(_CHAIN_FRACTION * row_count, *_CHAIN_SIZE_BOUNDS)
    members = np.flatnonzero(np.bincount(components)[components] > max_size)
    # Many copies of one image are not a chain: all of them match the component's first image.
    first_rows = np.unique(components, return_index=True)[1]
    spokes = np.column_stack([first_rows[components[members]], members])
    orientations = table.find_best_matching_orientations(spokes)
    is_copy = table.match_foregrounds(spokes, orientations, table.compute_hash_distances(spokes, orientations))
    is_chain = np.isin(components, components[members[~is_copy]])

    in_chain = np.flatnonzero(is_chain[pairs[:, 0]])
    is_kept = np.ones(len(pairs), bool)
    is_kept[in_chain] = _select_size_limited_cluster_edges(pairs[in_chain], distances[in_chain], max_size)
    return _label_connected_components(pairs[is_kept], row_count)


def _select_size_limited_cluster_edges(pairs: np.ndarray, distances: np.ndarray, max_size: float) -> np.ndarray:
    """Return which pairs Kruskal's algorithm links if no set may exceed `max_size`, except by exact copies."""
    is_linked = np.zeros(len(pairs), bool)
    if not len(pairs):
        return is_linked
    from scipy.cluster.hierarchy import DisjointSet  # slow to import, and needed only if there is a chain

    sets = DisjointSet(np.unique(pairs).tolist())
    for index in np.argsort(distances, kind="stable").tolist():
        first, second = pairs[index].tolist()
        if distances[index] == 0 or sets.subset_size(first) + sets.subset_size(second) <= max_size:
            is_linked[index] = sets.merge(first, second)
    return is_linked


def _label_connected_components(pairs: np.ndarray, row_count: int) -> np.ndarray:
    from scipy.sparse import coo_array, csgraph  # slow to import, and every command imports this module

    graph = coo_array((np.ones(len(pairs), bool), tuple(pairs.T)), shape=(row_count, row_count))
    return csgraph.connected_components(graph, directed=False)[1]
