"""Report a `DatasetIndex`: a terminal summary before training, and splits.csv in the run directory."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from erasing_app.datasets.indexing.index import SPLITS, DatasetIndex
from erasing_app.io.files import write_csv

MAX_SUMMARY_CLASSES = 30
MAX_LISTED_FILES = 20


def format_dataset_summary(index: DatasetIndex) -> str:
    sizes = sorted((entry.size for entry in index.entries), key=lambda size: size[0] * size[1])
    smallest, median, largest = (f"{width}x{height}" for height, width in (sizes[0], sizes[len(sizes) // 2], sizes[-1]))
    size_range = f"all {smallest}" if len(set(sizes)) == 1 else f"by area from {smallest} to {largest}, median {median}"
    lines = [f"Found {len(sizes):,} images, {size_range}.", *_format_class_table(index), *index.notes]
    return "\n".join([*map(_escape_unprintable, lines), *format_skipped_files(index.skipped)])


def write_split_manifest(index: DatasetIndex, path: Path) -> None:
    """Write each file's split and target, or `skipped` and the reason, to the CSV file `path`."""
    used = [(entry.name, entry.split, entry.label, entry.digest) for entry in index.entries]
    skipped = [(name, "skipped", reason, "") for name, reason in index.skipped.items()]
    write_csv(path, ("path", "split", "target", "digest"), used + skipped)


def _format_class_table(index: DatasetIndex) -> list[str]:
    omitted_count = len(index.classes) - MAX_SUMMARY_CLASSES
    omitted_lines = [f"  and {omitted_count:,} more classes"] if omitted_count > 0 else []
    class_names = index.classes[:MAX_SUMMARY_CLASSES]
    if not (counts := index.counts):
        return [f"Classes: {', '.join(class_names)}", *omitted_lines]
    rows = [[*SPLITS, "class"], *([*(f"{counts[name, split]:,}" for split in SPLITS), name] for name in class_names)]
    return ["".join(f"{cell:>8}" for cell in row[:-1]) + f"  {row[-1]}" for row in rows] + omitted_lines


def format_skipped_files(skipped: Mapping[str, str]) -> list[str]:
    lines_by_reason = defaultdict(list)
    for name, reason in skipped.items():
        lines_by_reason[" ".join(reason.split()[:3]).partition(":")[0]].append(f"  {name}: {reason}")
    lines = [f"Skipped {len(skipped):,} file(s):"] if skipped else []
    for reason, reason_lines in lines_by_reason.items():
        if reason == "ignored":
            lines.append(f"  {len(reason_lines):,} hidden, system or output file(s) and directories")
            continue
        limit = 3 if reason == "not an image" else MAX_LISTED_FILES
        lines += reason_lines[:limit]
        if len(reason_lines) > limit:
            lines.append(f"  and {len(reason_lines) - limit:,} more for this reason")
    return [*map(_escape_unprintable, lines)]


def _escape_unprintable(line: str) -> str:
    """Escape control characters and undecodable bytes, which file names may contain."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in line)
