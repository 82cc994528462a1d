"""Apply a stored run's data record to a directory: its own data, or other data on which it is scored."""

from collections import Counter

from erasing_app.datasets.indexing.index import SPLITS, DatasetIndex
from erasing_app.datasets.record import EXCLUDED, INHERITED, DataRecord, match_recorded_images
from erasing_app.datasets.splits.assignment import use_validation_as_test


def restore_splits(index: DatasetIndex, record: DataRecord, is_recorded_root: bool) -> bool:
    """Give each image its recorded split, if `index` is the run's own data. Return whether it is.

    It is if most of the recorded test images are present, and either `is_recorded_root` or the directory is a copy:
    it has recorded training images, and no image that the record lacks.
    """
    recorded = [image for image in record.images if image.split != INHERITED]
    matches = match_recorded_images([entry.to_recorded_image() for entry in index.entries], recorded)
    expected_counts = Counter(image.split for image in recorded)
    present_counts = Counter(recorded[position].split for position in matches.values())
    recorded_digests = {image.digest for image in recorded}
    new_entries = [
        entry
        for position, entry in enumerate(index.entries)
        if position not in matches and entry.digest not in recorded_digests
    ]
    is_copy = present_counts["train"] > 0 and not new_entries
    if 2 * present_counts["test"] <= expected_counts["test"] or not (is_recorded_root or is_copy):
        return False

    entries = index.entries
    index.exclude(
        {
            entry.name: "not in the run's data record"
            for position, entry in enumerate(entries)
            if position not in matches
        }
    )
    # The recorded order, since the order of training samples is a permutation of it.
    index.entries = [
        entries[position]._replace(split=recorded[matches[position]].split)
        for position in sorted(matches, key=matches.__getitem__)
    ]
    index.exclude({entry.name: "excluded when the run started" for entry in index.get_entries(EXCLUDED)})
    if new_entries:
        index.changes.append(
            f"{len(new_entries):,} image(s) were added or replaced after the run started, and are unused."
        )
    for split in SPLITS:
        if missing_count := expected_counts[split] - present_counts[split]:
            index.changes.append(
                f"{missing_count:,} of {expected_counts[split]:,} recorded {split} images are missing."
            )
    return True


def select_scored_splits(index: DatasetIndex) -> None:
    """Make the test split of other data its own test or validation split if it has one, else every image."""
    use_validation_as_test(index)
    if not index.get_entries("test"):
        index.entries = [entry._replace(split="test") for entry in index.entries]
