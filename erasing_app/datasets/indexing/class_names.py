"""Match class names that file systems and labeling tools spell differently."""

import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from erasing_app.datasets.splits.directory_names import to_casefolded_key
from erasing_app.errors import UserError

MAX_LISTED_CLASSES = 10


def match_class_names(names: Iterable[str], known_names: Collection[str]) -> dict[str, str]:
    """Map each name to the one known name that equals it up to case and Unicode form, else to its NFC form."""
    known_by_key = defaultdict(set)
    for known_name in known_names:
        known_by_key[to_casefolded_key(known_name)].add(known_name)
    matches = {}
    for name in names:
        candidates = known_by_key[to_casefolded_key(name)]
        matches[name] = next(iter(candidates)) if len(candidates) == 1 else unicodedata.normalize("NFC", name)
    return matches


def check_known_classes(file_by_class: Mapping[str, str], class_names: Sequence[str]) -> None:
    """Raise `UserError` if a key of `file_by_class` is not one of a run's `class_names`. Its value is an example."""
    if unknown_names := sorted(file_by_class.keys() - set(class_names)):
        name = unknown_names[0]
        others = f" and {len(unknown_names) - 1:,} more" if len(unknown_names) > 1 else ""
        suffix = ", ..." if len(class_names) > MAX_LISTED_CLASSES else "."
        raise UserError(
            f"Unknown class {name!r} (in {file_by_class[name]}){others}. The run's classes are: "
            f"{', '.join(class_names[:MAX_LISTED_CLASSES])}{suffix} Rename or remove it, or check --data.root."
        )
