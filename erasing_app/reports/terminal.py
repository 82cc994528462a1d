"""Formatting of scores for the terminal."""

from collections.abc import Mapping
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table


def is_percentage(name: str, is_fraction: bool = True) -> bool:
    """Return whether the score `name` is displayed in percent: it must be a fraction, and not a loss."""
    return is_fraction and not name.endswith("loss")


def format_score(name: str, value: float, is_fraction: bool = True) -> str:
    """Format `value` as a percentage, or as a plain number if it is a loss or `is_fraction` is false."""
    return f"{value:.2%}" if is_percentage(name, is_fraction) else f"{value:.4f}"


def print_scores(splits: Mapping[str, Mapping[str, float]], checkpoint: Path, are_fractions: bool = True) -> None:
    """Print a row for each split, with its `image_count`, and the `checkpoint` that was scored."""
    names = [name for name in next(iter(splits.values())) if not name.endswith("image_count")]
    table = Table("", box=box.SIMPLE_HEAD)
    for heading in (*(name.replace("_", " ") for name in names), "image_count"):
        table.add_column(heading, justify="right")
    for split, scores in splits.items():
        cells = [format_score(name, scores[name], are_fractions) for name in names]
        table.add_row(split, *cells, f"{scores['image_count']:,}")
    Console().print(table)
    print(f"Checkpoint: {checkpoint}")
    for split, scores in splits.items():
        if count := scores["excluded_image_count"]:
            print(f"Excluded from {split}: {count:,} image(s) that are training images or near-duplicates of them.")
