"""The confusion matrix plot."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from erasing_app.visualization.figures import create_figure
from erasing_app.visualization.fonts import format_label

MAX_ANNOTATED_CLASSES = 20
"""Up to this class count, each cell shows its sample count."""
MAX_PLOTTED_CLASSES = 100
CONFUSED_CLASS_COUNT = 40
"""The number of plotted classes if there are more than `MAX_PLOTTED_CLASSES`."""
Indices = NDArray[np.int64]


def select_confusion_matrix_classes(labels: Indices, predictions: Indices, class_count: int) -> Indices:
    """Return the sorted indices of the classes to plot: all, or those in the most frequent confusions."""
    if class_count <= MAX_PLOTTED_CLASSES:
        return np.arange(class_count)
    pairs, counts = np.unique(np.stack([labels, predictions], 1), axis=0, return_counts=True)
    ranked_pairs = pairs[np.lexsort((-counts, pairs[:, 0] == pairs[:, 1]))]
    return np.sort(list(dict.fromkeys(ranked_pairs.ravel().tolist()))[:CONFUSED_CLASS_COUNT])


def plot_confusion_matrix(labels: Indices, predictions: Indices, classes: Sequence[str], path: Path) -> None:
    """Plot true against predicted classes, shaded by the square root of the fraction so that rare errors show."""
    selected = select_confusion_matrix_classes(labels, predictions, len(classes))
    is_plotted = np.isin(labels, selected) & np.isin(predictions, selected)
    counts = np.zeros((len(selected), len(selected)), np.int64)
    np.add.at(counts, tuple(selected.searchsorted(indices[is_plotted]) for indices in (labels, predictions)), 1)
    intensity = np.sqrt(counts / np.bincount(labels, minlength=len(classes))[selected, None].clip(min=1))
    title = "Confusion matrix on the test images"
    if len(selected) < len(classes):
        title += f"\nthe {len(selected)} most confused of {len(classes):,} classes"
    names = [format_label(classes[index], 24) for index in selected]
    figure_size = min(3.5 + 0.28 * len(selected), 13)
    with create_figure(path, figure_size, figure_size) as figure:
        axes = figure.subplots()
        axes.imshow(intensity, cmap="Blues", vmin=0, vmax=1)
        axes.set(xlabel="predicted class", ylabel="true class")
        figure.suptitle(title)
        font_size = 9 if len(selected) <= 40 else 6
        axes.set_xticks(range(len(names)), names, rotation=90 if max(map(len, names)) > 3 else 0, size=font_size)
        axes.set_yticks(range(len(names)), names, size=font_size)
        if len(selected) <= MAX_ANNOTATED_CLASSES:
            for row, column in np.argwhere(counts):
                color = "white" if intensity[row, column] > 0.6 else "black"
                axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=color, size=8)
