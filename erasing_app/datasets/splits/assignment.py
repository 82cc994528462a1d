"""Assign a new run's images to splits, so that no held-out image is a copy of a training image."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from erasing_app.datasets.images import compute_pixel_digest
from erasing_app.datasets.indexing.index import SPLITS, DatasetIndex, IndexEntry
from erasing_app.datasets.near_duplicates.matching import group_near_duplicates
from erasing_app.datasets.record import RecordedImage, find_duplicate_reference_indices
from erasing_app.errors import UserError, check_argument

_POSITION_DIGITS = 12
"""The leading hexadecimal digits of a digest that select the split."""
_GROUPING_REMEDY = "If the images are distinct and only look alike, set --data.group_near_duplicates false."


def create_missing_splits_without_leaks(
    index: DatasetIndex,
    sizes: Mapping[str, float],
    stratified: bool,
    use_signatures: bool = True,
    earlier_training_images: Sequence[RecordedImage] = (),
) -> None:
    """Take the missing splits from the training images, and exclude images that would leak between splits.

    Args:
        index: The index, with the splits of the user's layout. It is modified in place.
        sizes: For "val" and "test", a fraction of the training images or an approximate count. 0 omits the split.
        stratified: Whether `IndexEntry.label` is a class name. Each class then gets an image in each new split.
        use_signatures: Whether near-duplicates count as copies. Identical files always do.
        earlier_training_images: The images that trained the initial weights. They are never held out.
    """
    if stratified:
        _exclude_conflicting_labels(index)
    use_validation_as_test(index)
    check_argument(index.get_entries("train"), "All images are in validation or test directories. Add training images.")
    copies = find_duplicate_reference_indices(
        [entry.to_recorded_image(use_signatures) for entry in index.entries], earlier_training_images
    )
    seen_names = {entry.name for entry, copy in zip(index.entries, copies, strict=True) if copy >= 0}
    seen_held_out = [entry for entry in index.entries if entry.split != "train" and entry.name in seen_names]
    has_test_split = bool(index.get_entries("test"))
    index.exclude({entry.name: "held out, but it trained the run in --model.weights" for entry in seen_held_out})
    check_argument(
        index.get_entries("test") or not has_test_split,
        "The run in --model.weights was trained on every test image. Add new test images.",
    )
    _exclude_leaked_copies(index, use_signatures)
    _check_training_images(index, stratified)

    training_count = len(index.get_entries("train"))
    fractions = {
        split: sizes[split] / training_count if sizes[split] >= 1 else sizes[split]
        for split in ("test", "val")
        if sizes[split] and not index.get_entries(split)
    }
    if fractions:
        flags = " and ".join(f"--data.{split}_size" for split in fractions)
        check_argument(sum(fractions.values()) < 1, f"No images are left to train on. Lower {flags}.")
        _hold_out_missing_splits(index, fractions, stratified, use_signatures, seen_names)
        # A group's size is bounded, so two similar images can still be in different groups.
        _exclude_leaked_copies(index, use_signatures)
        _check_training_images(index, stratified)
        index.notes.append(f"Held out by content hash, since the layout has none: {' and '.join(fractions)}.")
    if seen_names:
        index.notes.append(f"{len(seen_names):,} image(s) trained the run in --model.weights, and are not held out.")


def use_validation_as_test(index: DatasetIndex) -> None:
    """Make the validation split the test split if the layout has no test split."""
    if index.get_entries("val") and not index.get_entries("test"):
        index.entries = [entry._replace(split="test") if entry.split == "val" else entry for entry in index.entries]
        index.notes.append("There is no test directory, so the validation directory is the test split.")


def _exclude_conflicting_labels(index: DatasetIndex) -> None:
    """Exclude images that have identical pixels but different labels."""

    def compute_exact_duplicate_key(entry: IndexEntry) -> str:
        return compute_pixel_digest(index.root / entry.name) if index.root else entry.digest

    reasons = {}
    for candidates in _find_label_conflicts(index.entries, lambda entry: entry.content_key):
        for entries in _find_label_conflicts(candidates, compute_exact_duplicate_key):
            for entry in entries:
                other = next(other for other in entries if other.label != entry.label)
                reasons[entry.name] = f"conflicting labels: identical to {other.name}"
    index.exclude(reasons)


def _find_label_conflicts(
    entries: Sequence[IndexEntry], get_key: Callable[[IndexEntry], str]
) -> list[list[IndexEntry]]:
    """Group `entries` by `get_key`, and return the groups that have more than one label."""
    entries_by_key = defaultdict(list)
    for entry in entries:
        entries_by_key[get_key(entry)].append(entry)
    return [group for group in entries_by_key.values() if any(entry.label != group[0].label for entry in group)]


def _exclude_leaked_copies(index: DatasetIndex, use_signatures: bool) -> None:
    """Exclude training copies of held-out images, then validation copies of test images."""
    for split, held_out_splits in (("train", ("val", "test")), ("val", ("test",))):
        entries = index.get_entries(split)
        held_out = [
            entry.to_recorded_image(use_signatures) for entry in index.entries if entry.split in held_out_splits
        ]
        copies = find_duplicate_reference_indices(
            [entry.to_recorded_image(use_signatures) for entry in entries], held_out
        )
        index.exclude(
            {
                entry.name: f"excluded from {split}: a duplicate or near-duplicate of {held_out[copy].name}"
                for entry, copy in zip(entries, copies.tolist(), strict=True)
                if copy >= 0
            }
        )


def _check_training_images(index: DatasetIndex, stratified: bool) -> None:
    trained_labels = {entry.label for entry in index.get_entries("train")}
    untrained = [label for label in index.classes if label not in trained_labels] if stratified else []
    if trained_labels and not untrained:
        return
    subject = f"The class {untrained[0]!r}" if untrained else "The dataset"
    for entry in index.excluded:
        if entry.split == "train" and (not untrained or entry.label == untrained[0]):
            reason = index.skipped[entry.name]
            remedy = _GROUPING_REMEDY if "near-duplicate" in reason else "Remove one of each pair."
            raise UserError(f"{subject} has no training image left ({entry.name}: {reason}). {remedy}")
    held_out = next((entry.name for entry in index.entries if untrained and entry.label == untrained[0]), None)
    example = f", only held-out ones such as {held_out}" if held_out else ""
    raise UserError(f"{subject} has no training images{example}. Add training images, or remove the class.")


def _hold_out_missing_splits(
    index: DatasetIndex,
    fractions: Mapping[str, float],
    stratified: bool,
    use_signatures: bool,
    seen_names: Collection[str],
) -> None:
    entries = index.get_entries("train")
    key_by_digest = _map_digests_to_duplicate_groups(entries, use_signatures)
    group_sizes = Counter(key_by_digest.values())
    seen_keys = {key_by_digest[entry.digest] for entry in entries if entry.name in seen_names}
    split_by_key = {}
    for key, size in group_sizes.items():
        split = _select_split_by_hash(key, fractions)
        exceeds_split = size > 1 and size > fractions.get(split, 1) * len(key_by_digest)
        split_by_key[key] = "train" if key in seen_keys or exceeds_split else split

    entries_by_stratum = defaultdict(list)
    for entry in entries:
        entries_by_stratum[f"The class {entry.label!r}" if stratified else "The dataset"].append(entry)
    keys_by_stratum = {
        subject: {key_by_digest[entry.digest] for entry in members} for subject, members in entries_by_stratum.items()
    }
    for keys in keys_by_stratum.values():
        _fill_empty_splits(keys, seen_keys, split_by_key, ("train", *fractions))
    for subject, keys in keys_by_stratum.items():
        filled = {split_by_key[key] for key in keys}
        empty = [split for split in SPLITS if split in ("train", *fractions) and split not in filled]
        # A class that the initial weights were trained on in full stays in training.
        if empty and not keys & seen_keys:
            image_count = len({entry.digest for entry in entries_by_stratum[subject]})
            grouping = f" in {len(keys)} group(s) of near-duplicates" if len(keys) < image_count else ""
            remedy = _GROUPING_REMEDY if grouping else "Add images."
            raise UserError(
                f"{subject} is too small: it has {image_count} distinct readable image(s){grouping}, "
                f"which leaves none for {' or '.join(empty)}. {remedy}"
            )
    for split in fractions:
        check_argument(
            split in split_by_key.values(),
            f"The run in --model.weights was trained on too many of these images to leave a {split} split. Add images.",
        )

    index.entries = [
        entry._replace(split=split_by_key[key_by_digest[entry.digest]]) if entry.split == "train" else entry
        for entry in index.entries
    ]
    if grouped_sizes := [size for size in group_sizes.values() if size > 1]:
        index.notes.append(
            f"{sum(grouped_sizes):,} images form {len(grouped_sizes):,} group(s) of near-duplicates, the largest of "
            f"{max(grouped_sizes):,}. Each group is in one split."
        )


def _map_digests_to_duplicate_groups(entries: Sequence[IndexEntry], use_signatures: bool) -> dict[str, str]:
    """Map each digest to the digest that represents its group of near-duplicates."""
    if not use_signatures:
        return {entry.digest: entry.digest for entry in entries}
    unique_entries = sorted({entry.digest: entry for entry in entries}.values(), key=_get_representative_rank)
    signatures = [entry.metadata["signature"] for entry in unique_entries]
    groups = group_near_duplicates(signatures, names=[entry.name for entry in unique_entries]).tolist()
    key_by_group: dict[int, str] = {}
    return {
        entry.digest: key_by_group.setdefault(group, entry.digest)
        for entry, group in zip(unique_entries, groups, strict=True)
    }


def _get_representative_rank(entry: IndexEntry) -> str:
    # The smallest digest of a group would be biased towards the test split, so other digits rank the members.
    return entry.digest[_POSITION_DIGITS:]


def _select_split_by_hash(key: str, fractions: Mapping[str, float]) -> str:
    # Test is taken from one end and validation from the other, so changing one fraction does not move the other split.
    position = int(key[:_POSITION_DIGITS], 16) / 16**_POSITION_DIGITS
    if position < fractions.get("test", 0):
        return "test"
    return "val" if 1 - position <= fractions.get("val", 0) else "train"


def _fill_empty_splits(
    keys: set[str], fixed_keys: set[str], split_by_key: dict[str, str], splits: Sequence[str]
) -> None:
    """Give each split that got none of `keys` the key nearest to its range. `fixed_keys` stay in training."""
    for split in splits:
        members = {name: [key for key in keys if split_by_key[key] == name] for name in SPLITS}
        if members[split]:
            continue
        donors = [members["train"], *sorted(members.values(), key=len, reverse=True)]
        movable = next(filter(None, (set(donor) - fixed_keys for donor in donors if len(donor) > 1)), None)
        if movable:
            split_by_key[max(movable) if split == "val" else min(movable)] = split
