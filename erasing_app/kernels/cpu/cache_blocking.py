"""Cache blocking of a convolution into *bands*: a few output rows of 16 images, whose inputs fit in the cache."""

import torch

from erasing_app.kernels.support import VECTOR_WIDTH

BAND_BYTES = 2**18
# A band also reads the rows above and below it. That overhead would dominate a smaller band.
MIN_BAND_HEIGHT = 4


def compute_band_height(batch_size: int, output_height: int, row_bytes: int) -> int:
    """Return the number of output rows per band, such that a band fits in the cache and every thread has one."""
    max_band_height = max(BAND_BYTES // (VECTOR_WIDTH * row_bytes), MIN_BAND_HEIGHT)
    band_count = max(-(-output_height // max_band_height), -(-torch.get_num_threads() * VECTOR_WIDTH // batch_size))
    return -(-output_height // band_count)
