"""Measures of similarity between pairs of decoded signatures. Functions of two arrays compare row by row."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from erasing_app.datasets.near_duplicates.signatures import HASH_SIZE, THUMBNAIL_SIZE

_COORDINATES = ((np.arange(THUMBNAIL_SIZE) + 0.5) * 2 / THUMBNAIL_SIZE - 1).astype(np.float32)
_ROWS, _COLUMNS = (axis.ravel() for axis in np.meshgrid(_COORDINATES, _COORDINATES, indexing="ij"))
_AFFINE_BASIS = np.stack([_COLUMNS, _ROWS, np.ones_like(_ROWS)], axis=1)
_BASIS_PRODUCTS = (_AFFINE_BASIS[:, :, None] * _AFFINE_BASIS[:, None]).reshape(-1, 9)
_WINDOW = np.clip(1.15 - _ROWS**2 - _COLUMNS**2, 0, 1)
"""Pixel weights that ignore the corners, which a rotation fills with a constant."""
_FREQUENCIES = np.arange(HASH_SIZE)
_DCT = np.cos(np.pi / 2 * np.arange(THUMBNAIL_SIZE, dtype=np.float32)[:, None] * (_COORDINATES + 1))
_KEY_SIZE = 5
_MAX_DISPLACEMENT = 0.5

ORIENTATION_COUNT = 8
"""Bit 0 of an orientation flips the columns, bit 1 flips the rows, and bit 2 then transposes."""


def _apply_flip_or_rotation(arrays: np.ndarray, orientation: int) -> np.ndarray:
    flipped = arrays[..., :: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]
    return flipped.swapaxes(-1, -2) if orientation & 4 else flipped


def _pack_bits(bits: np.ndarray) -> np.ndarray:
    return np.packbits(bits.reshape(-1, HASH_SIZE**2), axis=1).view(np.uint64)


def _get_dct_sign_flip_masks(size: int) -> np.ndarray:
    """Return (4,size,size) with 1 for the DCT coefficients that each combination of flips negates."""
    rows, columns = np.indices((size, size), np.uint8) % 2
    return np.stack([np.zeros_like(rows), columns, rows, rows ^ columns])


def _apply_laplacian(rows: np.ndarray) -> np.ndarray:
    """Filter thumbnails (N,144), and drop their border."""
    images = rows.reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    neighbours = images[:, :-2, 1:-1] + images[:, 2:, 1:-1] + images[:, 1:-1, :-2] + images[:, 1:-1, 2:]
    return (4 * images[:, 1:-1, 1:-1] - neighbours).reshape(-1, (THUMBNAIL_SIZE - 2) ** 2)


# As a matrix product, the filter is several times faster than as slices of such small arrays.
_LAPLACIAN = _apply_laplacian(np.eye(THUMBNAIL_SIZE**2, dtype=np.float32))
_WINDOWED_LAPLACIAN = _LAPLACIAN * _WINDOW.reshape(THUMBNAIL_SIZE, -1)[1:-1, 1:-1].ravel()
_HASH_FLIP_MASKS = _pack_bits(_get_dct_sign_flip_masks(HASH_SIZE))
_HASH_RESOLUTION_MASKS = _pack_bits(np.maximum.outer(_FREQUENCIES, _FREQUENCIES) <= _FREQUENCIES[:, None, None])


def compute_thumbnail_dct_spectra(decoded: np.ndarray) -> np.ndarray:
    """Return the lowest DCT coefficients (N,5,5) of the windowed thumbnails, partly whitened, with unit norm."""
    windowed = (_standardize(flatten_thumbnails(decoded)) * _WINDOW).reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    spectra = _DCT[:_KEY_SIZE] @ windowed @ _DCT[:_KEY_SIZE].T
    spectra *= np.sqrt(np.hypot(*np.indices((_KEY_SIZE, _KEY_SIZE))))
    return spectra / (np.linalg.norm(spectra, axis=(1, 2), keepdims=True) + 1e-6)


def compute_orientation_invariant_vectors(spectra: np.ndarray) -> np.ndarray:
    """Return vectors that are invariant to flips and rotations by 90 degrees, for the nearest-neighbour index."""
    rows, columns = np.triu_indices(_KEY_SIZE, 1)
    # A flip negates the coefficients of odd frequencies only, and a transposition swaps the two triangles.
    is_even = (np.indices((_KEY_SIZE, _KEY_SIZE)) % 2 == 0).all(axis=0)
    values = np.where(is_even, spectra, np.abs(spectra))
    upper = values[:, rows, columns]
    lower = values[:, columns, rows]
    diagonal = np.diagonal(values, axis1=1, axis2=2)[:, 1:]
    return np.hstack([np.maximum(upper, lower), np.minimum(upper, lower), diagonal])


def correlate_orientations(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the correlation (N,8) of the spectra `first` with the spectra `second` in each orientation."""
    signs = _get_dct_sign_flip_masks(_KEY_SIZE).reshape(4, -1).T * np.float32(-2) + 1
    products = (first * second, first.swapaxes(1, 2) * second)
    return np.hstack([product.reshape(-1, _KEY_SIZE**2) @ signs for product in products])


def pack_perceptual_hashes(decoded: np.ndarray) -> np.ndarray:
    """Return each pHash and its transpose as 64-bit words (N,2,9)."""
    bits = np.unpackbits(decoded["hash"], axis=1).reshape(-1, HASH_SIZE, HASH_SIZE)
    return np.stack([_pack_bits(bits), _pack_bits(bits.swapaxes(1, 2))], axis=1)


def compute_hash_distances(
    first: np.ndarray, second: np.ndarray, orientations: np.ndarray, shorter_sides: np.ndarray
) -> np.ndarray:
    """Return the fraction of differing bits in results of `pack_perceptual_hashes`, `second` in `orientations`.

    Only the frequencies that an image with `shorter_sides` pixels resolves are compared.
    """
    is_transposed = orientations >> 2
    flips = _HASH_FLIP_MASKS[orientations & 3]
    differences = first[np.arange(len(first)), is_transposed] ^ second[:, 0] ^ flips
    limits = np.clip(shorter_sides, 1, HASH_SIZE)
    return np.bitwise_count(differences & _HASH_RESOLUTION_MASKS[limits - 1]).sum(axis=1) / limits**2


def orient_thumbnails(thumbnails: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Return thumbnails (N,12,12), each in its orientation, as float32 rows (N,144)."""
    return _orient_flattened_images(thumbnails, THUMBNAIL_SIZE, orientations).astype(np.float32)


def compute_tone_residuals(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the part (N,144) of thumbnails `first` that no cubic tone curve applied to `second` explains."""
    values = (second - second.mean(axis=1, keepdims=True)) / (second.std(axis=1, keepdims=True) + 1e-3)
    powers = np.stack([np.ones_like(values), values, values * values, values * values * values], axis=2)
    transposed = powers.swapaxes(1, 2)
    coefficients = np.linalg.solve(transposed @ powers + 0.01 * np.eye(4), transposed @ first[..., None])
    return first - (powers @ coefficients)[..., 0]


def align_thumbnails(first: np.ndarray, second: np.ndarray, error_limits: Sequence[float]) -> np.ndarray:
    """Register thumbnails `second` (N,144) to `first` by an affine transform, with the Lucas-Kanade method.

    Args:
        first: The targets.
        second: The thumbnails to warp.
        error_limits: For each iteration, the result of `compute_detail_errors` above which a pair is abandoned.

    Returns:
        `compute_detail_errors` after the last iteration, or 1 for pairs that were abandoned.
    """
    errors = np.ones(len(first), np.float32)
    active = np.arange(len(first))
    target = _standardize(first)
    warped = _standardize(second)
    displacement = np.zeros((len(first), 2, 3), np.float32)
    for limit in error_limits:
        displacement += _estimate_displacement(target, warped)
        grid = (displacement.reshape(-1, 3) @ _AFFINE_BASIS.T).reshape(-1, 2, 1, THUMBNAIL_SIZE**2)
        grid += _AFFINE_BASIS.T[:2, None]
        source = torch.from_numpy(second[active].reshape(-1, 1, THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        sampled = F.grid_sample(source, torch.from_numpy(grid).permute(0, 2, 3, 1), "bicubic", "border", False)
        warped = _standardize(sampled.numpy()[:, 0, 0])
        step_errors = compute_detail_errors(target, warped)
        is_kept = (step_errors <= limit) & (np.abs(displacement).max(axis=(1, 2)) <= _MAX_DISPLACEMENT)
        errors[active] = np.where(is_kept, step_errors, 1)
        active = active[is_kept]
        target = target[is_kept]
        warped = warped[is_kept]
        displacement = displacement[is_kept]
    return errors


def _estimate_displacement(target: np.ndarray, warped: np.ndarray) -> np.ndarray:
    """Solve the normal equations of one Gauss-Newton step for the affine parameters (N,2,3)."""
    images = (target + warped).reshape(-1, THUMBNAIL_SIZE, THUMBNAIL_SIZE)
    gradients = [
        gradient.reshape(target.shape) * _WINDOW for gradient in np.gradient(images, 4 / THUMBNAIL_SIZE, axis=(2, 1))
    ]
    normal = np.block(
        [[((row * column) @ _BASIS_PRODUCTS).reshape(-1, 3, 3) for column in gradients] for row in gradients]
    )
    residuals = (target - warped) * _WINDOW
    right_side = np.hstack([(gradient * residuals) @ _AFFINE_BASIS for gradient in gradients])
    return np.linalg.solve(normal + np.eye(6), right_side[..., None]).reshape(-1, 2, 3)


def compute_detail_coverage(thumbnails: np.ndarray) -> np.ndarray:
    """Return how evenly fine detail is spread over thumbnails (N,144): near 0 for one object on a plain background."""
    detail = np.abs(thumbnails @ _LAPLACIAN)
    return np.median(detail, axis=1) / (np.sqrt((detail**2).mean(axis=1)) + 1e-3)


def compute_detail_errors(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return one minus the correlation of the fine detail in thumbnails (N,144)."""
    return 1 - np.vecdot(compute_thumbnail_laplacians(first), compute_thumbnail_laplacians(second))


def compute_thumbnail_laplacians(thumbnails: np.ndarray) -> np.ndarray:
    """Return the windowed Laplacian (N,100) of thumbnails (N,144), with unit norm."""
    details = thumbnails @ _WINDOWED_LAPLACIAN
    return details / (np.sqrt(np.vecdot(details, details))[:, None] + 1e-3)


def orient_thumbnail_laplacians(details: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Return results of `compute_thumbnail_laplacians`, each in its orientation."""
    return _orient_flattened_images(details, THUMBNAIL_SIZE - 2, orientations)


def _orient_flattened_images(rows: np.ndarray, side: int, orientations: np.ndarray) -> np.ndarray:
    images = rows.reshape(-1, side, side)
    oriented = np.empty_like(images)
    for orientation in range(ORIENTATION_COUNT):
        selected = orientations == orientation
        oriented[selected] = _apply_flip_or_rotation(images[selected], orientation)
    return oriented.reshape(-1, side**2)


def flatten_thumbnails(decoded: np.ndarray) -> np.ndarray:
    """Return the thumbnails of decoded signatures as float32 rows (N,144)."""
    return decoded["thumbnail"].reshape(-1, THUMBNAIL_SIZE**2).astype(np.float32)


def _standardize(rows: np.ndarray) -> np.ndarray:
    weights = _WINDOW / _WINDOW.sum()
    centered = rows - (rows @ weights)[:, None]
    return centered / (np.sqrt(centered**2 @ weights)[:, None] + 1e-3)
