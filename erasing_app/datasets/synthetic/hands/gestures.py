"""The combinations of raised digits that represent the numbers 0 to 5."""

import numpy as np
from numpy.typing import NDArray

CLASSES = ("0", "1", "2", "3", "4", "5")

# For each count, the probability of each combination of raised digits (Thumb, Index, Middle, Ring, Little).
COMBINATIONS: tuple[dict[str, float], ...] = (
    {"": 1.0},
    {"I": 0.84, "T": 0.1, "L": 0.06},
    {"IM": 0.66, "TI": 0.2, "IL": 0.07, "TL": 0.07},
    {"IMR": 0.42, "TIM": 0.36, "MRL": 0.14, "TIL": 0.06, "IML": 0.01, "IRL": 0.01},
    {"IMRL": 0.92, "TIMR": 0.08},
    {"TIMRL": 1.0},
)


def sample_raised_finger_flags(counts: NDArray[np.int64], rng: np.random.Generator) -> NDArray[np.bool_]:
    """Return which digits (N,5), thumb first, each hand raises to represent its value in `counts`."""
    raised = np.zeros((len(counts), 5), bool)
    for count, probabilities in enumerate(COMBINATIONS):
        patterns = np.array([[digit in combination for digit in "TIMRL"] for combination in probabilities])
        has_count = counts == count
        raised[has_count] = patterns[rng.choice(len(patterns), has_count.sum(), p=list(probabilities.values()))]
    return raised
