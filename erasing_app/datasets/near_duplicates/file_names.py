"""Pairs of images that their file names relate: Roboflow's copies of one source, and neighbouring video frames."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from erasing_app.datasets.near_duplicates.signature_table import MAX_HASH_DISTANCE, PerceptualSignatureTable

_ROBOFLOW_NAME = re.compile(r"(.+?)\.rf\.[0-9a-z]+[._]", re.IGNORECASE)
_NUMBERED_NAME = re.compile(r"(.*\D|)(\d{1,18})(\D*)", re.DOTALL)
_SPLIT_DIRECTORY = re.compile(r"(?<![^/])(train(ing)?|val(id(ation)?)?|test(ing)?)/", re.IGNORECASE)
_MAX_COPY_COUNT = 64
"""A source name with more files than this, such as "image_jpg", belongs to several sources."""
_ALIGNMENT_LIMITS = (1.0, 1.0, 1.0, 0.35)
_MIN_SEQUENCE_LENGTH = 6
_MAX_FRAME_GAP = 4


def get_source_name(name: str) -> str | None:
    """Return "x_jpg" for Roboflow's "directory/x_jpg.rf.HASH.jpg", and `None` for other names."""
    match = _ROBOFLOW_NAME.match(name.rpartition("/")[2]) if ".rf." in name else None
    return match[1] if match else None


def find_roboflow_duplicate_pairs(table: PerceptualSignatureTable, names: Sequence[str]) -> np.ndarray:
    """Return the pairs (P,2) of rows that are copies of one source image."""
    if not any(map(get_source_name, names)):
        return np.zeros((0, 2), np.int64)
    directories = [name[: name.rfind("/") + 1] for name in names]
    rows_by_source = defaultdict(list)
    for row, (name, directory) in enumerate(zip(names, directories, strict=True)):
        source = get_source_name(name) or name.removeprefix(directory).replace(".", "_")
        rows_by_source[_SPLIT_DIRECTORY.sub("", directory), source].append(row)
    candidates = [
        pair
        for rows in rows_by_source.values()
        if len(rows) <= _MAX_COPY_COUNT and any(get_source_name(names[row]) for row in rows)
        for pair in combinations(rows, 2)
    ]
    pairs = np.array(candidates, np.int64).reshape(-1, 2)
    is_across_splits = np.array([directories[first] != directories[second] for first, second in candidates], bool)
    # Numbering may restart in each split. If most of these pairs look alike it does not, and the names are trusted.
    across = pairs[is_across_splits]
    errors = table.compute_aligned_detail_errors(
        across, table.find_best_matching_orientations(across), _ALIGNMENT_LIMITS
    )
    is_similar = (errors <= _ALIGNMENT_LIMITS[-1]) & table.is_photograph[across].all(axis=1)
    return pairs if 2 * is_similar.sum() > len(across) else pairs[~is_across_splits]


def find_adjacent_video_frame_pairs(table: PerceptualSignatureTable, names: Sequence[str]) -> np.ndarray:
    """Return the pairs (P,2) of rows that are neighbouring frames of a video.

    Numbered files are a video if consecutive ones are much more alike than distant ones.
    """
    frames_by_pattern = defaultdict(list)
    for row in np.flatnonzero(~table.is_graphic).tolist():
        directory, _, file_name = names[row].rpartition("/")
        if match := _NUMBERED_NAME.fullmatch(get_source_name(file_name) or file_name):
            frames_by_pattern[directory, match[1], match[3]].append((int(match[2]), row))
    sequences = defaultdict(list)
    for (directory, *pattern), frames in frames_by_pattern.items():
        sequences[_SPLIT_DIRECTORY.sub("", f"{directory}/"), *pattern].extend(frames)
    matches = [np.zeros((0, 2), np.int64)]
    for frames in sequences.values():
        if len(frames) < _MIN_SEQUENCE_LENGTH:
            continue
        rows = np.array(sorted(frames))[:, 1]
        nearby = [np.column_stack([rows[:-gap], rows[gap:]]) for gap in range(1, _MAX_FRAME_GAP + 1)]
        distant = np.column_stack([rows, np.roll(rows, len(rows) // 2)])
        if np.median(table.compute_hash_distances(nearby[0])) < 0.6 * np.median(table.compute_hash_distances(distant)):
            matches.extend(pairs[table.compute_hash_distances(pairs) <= MAX_HASH_DISTANCE] for pairs in nearby)
    return np.vstack(matches)
