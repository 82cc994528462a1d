"""The rules that decide from two signatures whether their images are near-duplicates.

The thresholds come from the calibration part of benchmarks/near_duplicates.py.
"""

from collections.abc import Callable, Sequence

import numpy as np

from erasing_app.datasets.near_duplicates import similarity
from erasing_app.datasets.near_duplicates.signatures import (
    ENTROPY_SCALE,
    FEW_COLORS,
    HASH_SIZE,
    LOSSY,
    MAX_LEVEL,
    decode_signatures,
    get_gray_levels,
)

MAX_HASH_DISTANCE = 0.24
"""Distinct photographs differ in about 0.45 of their pHash bits, and copies in less than 0.15."""
_MAX_SHARED_BACKGROUND_DISTANCE = 0.13
_MAX_PEAK_RATIO = 6.0
_MAX_SMOOTH_DISTANCE = 0.2
_MAX_SMOOTH_DETAIL_ERROR = 0.14
_MIN_SMOOTH_CORRELATION = 0.98
_MAX_GRAPHIC_ENTROPY = 1.6
_MIN_PHOTOGRAPH_ENTROPY = 5.8
_MIN_PHOTOGRAPH_SIDE = 64
_MIN_DETAIL_COVERAGE = 0.3
_CHUNK_SIZE = 1024


class PerceptualSignatureTable:
    """Decoded signatures. Methods take `pairs`, an integer array (P,2) of row indices, and return P values."""

    def __init__(self, signatures: Sequence[str]) -> None:
        self.decoded = decode_signatures(signatures)
        self.spectra = _map_chunks(similarity.compute_thumbnail_dct_spectra, self.decoded)
        self.details = _map_chunks(
            lambda chunk: similarity.compute_thumbnail_laplacians(similarity.flatten_thumbnails(chunk)), self.decoded
        )
        self.hashes = _map_chunks(similarity.pack_perceptual_hashes, self.decoded)
        # Equal for exact pixel copies. The 32-bit checksum alone would collide in a large dataset.
        sizes = self.decoded["width"].astype(np.uint64) << 16 | self.decoded["height"]
        self.content_keys = (sizes << 32 | self.decoded["checksum"]) ^ np.bitwise_xor.reduce(self.hashes[:, 0], axis=1)
        self.shorter_sides = np.minimum(self.decoded["width"], self.decoded["height"]).astype(np.int64)
        self.value_ranges = self.decoded["maximum"].astype(np.float32) - self.decoded["minimum"]
        entropies = self.decoded["entropy"] / ENTROPY_SCALE
        self.is_graphic = (entropies < _MAX_GRAPHIC_ENTROPY) | (self.decoded["flags"] & FEW_COLORS > 0)
        self.has_many_tones = ~self.is_graphic & (entropies >= _MIN_PHOTOGRAPH_ENTROPY)
        self.is_photograph = self.has_many_tones & (self.shorter_sides >= _MIN_PHOTOGRAPH_SIDE)
        # If a few gray levels dominate, as with one shape on a plain background, distinct images have closer hashes.
        redundancies = np.log2(self.value_ranges + 1) - entropies
        self.hash_thresholds = np.clip(0.3 - 0.06 * redundancies, 0.08, MAX_HASH_DISTANCE)

    def find_best_matching_orientations(self, pairs: np.ndarray) -> np.ndarray:
        """Return the flip or rotation of the second image that correlates best with the first."""

        def process(chunk: np.ndarray) -> np.ndarray:
            return similarity.correlate_orientations(*self.spectra[chunk.T]).argmax(axis=1)

        return _map_chunks(process, pairs)

    def compute_hash_distances(
        self, pairs: np.ndarray, orientations: np.ndarray | int = 0, frequency_count: int = HASH_SIZE
    ) -> np.ndarray:
        """Return the fraction of pHash bits that differ, among the lowest `frequency_count` of each axis."""

        def process(chunk: np.ndarray, chunk_orientations: np.ndarray) -> np.ndarray:
            first, second = self.hashes[chunk.T]
            sides = self.shorter_sides[chunk.T].min(axis=0, initial=frequency_count)
            return similarity.compute_hash_distances(first, second, chunk_orientations, sides)

        return _map_chunks(process, pairs, np.broadcast_to(orientations, len(pairs)))

    def match_flat_color_images(self, pairs: np.ndarray) -> np.ndarray:
        """Return whether two flat-colored images are one image in another size or format.

        Color, position and orientation are all that such images consist of, so none of them may differ.
        """

        def process(chunk: np.ndarray) -> np.ndarray:
            first, second = self.decoded[chunk.T]
            is_same_size = (first["width"] == second["width"]) & (first["height"] == second["height"])
            is_converted = (first["flags"] ^ second["flags"]) & LOSSY > 0
            has_contrast = self.value_ranges[chunk.T].min(axis=0) >= 16
            return (
                np.where(is_same_size, is_converted, has_contrast)
                & (np.abs(first["color"].astype(np.int16) - second["color"]).max(axis=1) <= 1)
                & (np.abs(get_gray_levels(first) - get_gray_levels(second)).max(axis=(1, 2)) <= 6)
            )

        return _map_chunks(process, pairs)

    def match_smooth_images(self, pairs: np.ndarray, orientations: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Return whether images match by their thumbnails and the `distances` of their low-frequency pHash bits.

        In a blurred or enlarged image the other bits are rounding noise.
        """

        def process(chunk: np.ndarray, chunk_orientations: np.ndarray) -> np.ndarray:
            first, second = (
                rows - rows.mean(axis=1, keepdims=True) for rows in self._get_thumbnails(chunk, chunk_orientations)
            )
            norms = np.sqrt(np.vecdot(first, first) * np.vecdot(second, second))
            return (
                (np.vecdot(first, second) >= _MIN_SMOOTH_CORRELATION * norms)
                & (similarity.compute_detail_errors(first, second) <= _MAX_SMOOTH_DETAIL_ERROR)
                & self.has_distributed_fine_detail(chunk[:, 0])
            )

        is_match = (distances <= _MAX_SMOOTH_DISTANCE) & self.has_many_tones[pairs].any(axis=1)
        is_match[is_match.copy()] = _map_chunks(process, pairs[is_match], orientations[is_match])
        return is_match

    def match_foregrounds(self, pairs: np.ndarray, orientations: np.ndarray, distances: np.ndarray) -> np.ndarray:
        """Return whether images with close hashes differ by a global change only, and not by an object."""

        def process(chunk: np.ndarray, chunk_orientations: np.ndarray) -> np.ndarray:
            first, second = self._get_thumbnails(chunk, chunk_orientations)
            # Clipped highlights can be predicted from the unclipped image only, so both directions are fitted.
            residuals = np.abs(
                [similarity.compute_tone_residuals(*order) for order in ((first, second), (second, first))]
            )
            # Rounding leaves residuals of one thumbnail level, or of one gray level if that is larger.
            steps = np.maximum(1, MAX_LEVEL / (self.value_ranges[chunk.T] + 1))
            limits = np.maximum(1.7 * steps, _MAX_PEAK_RATIO * np.quantile(residuals, 0.75, axis=2))
            return (residuals.max(axis=2) <= limits).any(axis=0)

        return _map_chunks(process, pairs, orientations) & (distances <= _MAX_SHARED_BACKGROUND_DISTANCE)

    def compute_detail_errors(self, pairs: np.ndarray, orientations: np.ndarray) -> np.ndarray:
        """Return one minus the correlation of the thumbnails' fine detail."""

        def process(chunk: np.ndarray, chunk_orientations: np.ndarray) -> np.ndarray:
            first, second = self.details[chunk.T]
            return 1 - np.vecdot(first, similarity.orient_thumbnail_laplacians(second, chunk_orientations))

        return _map_chunks(process, pairs, orientations)

    def compute_aligned_detail_errors(
        self, pairs: np.ndarray, orientations: np.ndarray, error_limits: Sequence[float]
    ) -> np.ndarray:
        """Return `compute_detail_errors` after compensating a small crop, shift or rotation. See `align_thumbnails`."""

        def process(chunk: np.ndarray, chunk_orientations: np.ndarray) -> np.ndarray:
            return similarity.align_thumbnails(*self._get_thumbnails(chunk, chunk_orientations), error_limits)

        return _map_chunks(process, pairs, orientations)

    def has_distributed_fine_detail(self, rows: np.ndarray) -> np.ndarray:
        """Return whether each of `rows` has enough detail that its thumbnail cannot match by chance."""

        def process(chunk: np.ndarray) -> np.ndarray:
            return similarity.compute_detail_coverage(similarity.flatten_thumbnails(self.decoded[chunk]))

        return _map_chunks(process, rows) >= _MIN_DETAIL_COVERAGE

    def _get_thumbnails(self, pairs: np.ndarray, orientations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        second = similarity.orient_thumbnails(self.decoded["thumbnail"][pairs[:, 1]], orientations)
        return similarity.flatten_thumbnails(self.decoded[pairs[:, 0]]), second


def _map_chunks(function: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
    """Apply `function` to slices of `arrays`, which bounds the memory of its intermediate results."""
    starts = range(0, max(1, len(arrays[0])), _CHUNK_SIZE)
    return np.concatenate([function(*(array[start : start + _CHUNK_SIZE] for array in arrays)) for start in starts])
