"""The HTML page of an occlusion report."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from erasing_app.occlusion.results import OcclusionResult
from erasing_app.reports.occlusion import summary
from erasing_app.reports.templating import encode_data_url, render_html_template
from erasing_app.visualization.drawing import COLORS

DASH_PATTERNS = ("none", "7 3", "2 3", "9 3 2 3", "4 4")
"""They distinguish lines without color. Five patterns and six colors give thirty distinct styles."""
HEATMAP_COLORS = ("#00204d", "#7c7b78", "#ffea46")
"""From dark to light, so that a heatmap is also legible in grayscale."""
MAX_LISTED_CLASSES = 6
MAX_IMAGE_SIZE = 240
MAX_PNG_SIZE = 100
"""Larger RGB images are embedded as JPEG."""


class LineStyle(NamedTuple):
    """The style of a model's curves."""

    model: str
    color: str
    dash_pattern: str


class Heatmap(NamedTuple):
    """A rendered sensitivity map, with the values at the two ends of its color scale."""

    data_url: str
    min_value: float
    max_value: float


def write_occlusion_html_page(result: OcclusionResult, path: Path) -> None:
    """Write the report of `result` to `path` as one self-contained HTML file."""
    filters: dict[str, Callable[..., str]] = {
        "format_percent": summary.format_percent,
        "format_interval": summary.format_interval,
        "encode_thumbnail": _encode_thumbnail,
    }
    render_html_template(
        "occlusion/report.html",
        path,
        filters,
        result=result,
        lines=[
            LineStyle(model, COLORS[index % len(COLORS)], DASH_PATTERNS[index % len(DASH_PATTERNS)])
            for index, model in enumerate(result.models)
        ],
        labels={model: summary.format_model_label(result, model) for model in result.models},
        conclusion=summary.format_conclusion(result),
        scope=summary.format_evaluation_scope(result),
        checkpoint_lines=summary.format_checkpoint_lines(result),
        rows=summary.create_summary_rows(result),
        affected_classes={model: _find_most_affected_classes(result, model) for model in result.models},
        heatmaps={model: _render_sensitivity_map(result, model) for model in result.models},
        heatmap_colors=HEATMAP_COLORS,
    )


def _find_most_affected_classes(result: OcclusionResult, model: str) -> list[tuple[str, float, float]]:
    """Return the name, clean metric and occluded metric of the classes that degrade most."""
    clean, occluded = result.compute_class_metrics(model)
    degradation = result.scorer.sign * (occluded - clean)
    order = [index for index in np.argsort(-degradation, kind="stable") if np.isfinite(degradation[index])]
    return [(result.scorer.classes[index], clean[index], occluded[index]) for index in order[:MAX_LISTED_CLASSES]]


def _render_sensitivity_map(result: OcclusionResult, model: str) -> Heatmap:
    sensitivity = result.compute_sensitivity_map(model)
    is_finite = np.isfinite(sensitivity)
    finite_values = sensitivity[is_finite] if is_finite.any() else np.zeros(1)
    min_value = finite_values.min()
    max_value = finite_values.max()
    intensity = 255 * np.nan_to_num(sensitivity - min_value) / max(max_value - min_value, 1e-9)
    low_color, middle_color, high_color = HEATMAP_COLORS
    image = ImageOps.colorize(Image.fromarray(intensity.astype(np.uint8)), low_color, high_color, middle_color)
    image.putalpha(Image.fromarray(is_finite))
    return Heatmap(_encode_thumbnail(image), min_value, max_value)


def _encode_thumbnail(image: Image.Image) -> str:
    """Shrink `image` in place to at most `MAX_IMAGE_SIZE`, and return it as a data URL."""
    image.thumbnail((MAX_IMAGE_SIZE, MAX_IMAGE_SIZE))
    return encode_data_url(image, "jpeg" if image.mode == "RGB" and max(image.size) > MAX_PNG_SIZE else "png")
