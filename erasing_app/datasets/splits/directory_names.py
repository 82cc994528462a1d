"""Decide which directories of a user's dataset are splits, for class directories, masks and VOC alike."""

import json
import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal, NamedTuple

from erasing_app.errors import UserError

SplitOverrides = Mapping[str, Literal["train", "val", "test", "none"]]
"""The value of `--data.split_directories`: the split of each directory, by its name or its path under the root."""

MAX_LISTED_DIRECTORIES = 20
_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training", "trainval"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "validating", "eval", "evaluation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "tests", "holdout", "heldout"), "test"),
}
_CONTEXTUAL_WORDS = {"validate", "validating", "evaluation", "dev", "tests"}
"""Words that are too common to name a split unless a sibling names another split."""
_SPLIT_BY_ALIAS = {
    **dict.fromkeys(("tr", "trn", "treino", "treinamento", "entrenamiento", "训练", "训练集", "訓練", "学習"), "train"),
    **dict.fromkeys(("va", "vld", "validação", "validacao", "validación", "validacion", "验证", "验证集"), "val"),
    **dict.fromkeys(("te", "ts", "tst", "teste", "prueba", "测试", "测试集", "測試", "テスト"), "test"),
}
"""Abbreviations and translations, which name splits only in pairs."""
_GENERIC_WORD = (
    "(?:set|subset|data|dataset|split|image|img|photo|picture|pic|frame|file|folder|dir|sample|input"
    "|mask|label|annotation|annot|ann|gt|ground|truth|groundtruth|seg|segmentation|xml|voc)s?"
)
_SPLIT_WORD = re.compile(f"(?:{_GENERIC_WORD})?({'|'.join(_SPLIT_BY_WORD)})({_GENERIC_WORD})?")
_UNLABELED_WORD = re.compile(r"pred|predict|predictions?|inference|unlabell?ed|unknown|unsorted")


class SplitName(NamedTuple):
    """A name that contains a split word, as `test_track` does.

    Attributes:
        split: "train", "val" or "test".
        qualifiers: The words that are neither the split word nor generic, such as ("track",).
        is_definite: Whether the name alone denotes a split, as `Testing`, `testset` and `val2017` do.
    """

    split: str
    qualifiers: tuple[str, ...]
    is_definite: bool


@dataclass
class Directory:
    """A node of the tree of directories that contain data files. `path` is "" for the root, else it ends with "/"."""

    name: str = ""
    path: str = ""
    children: dict[str, "Directory"] = field(default_factory=dict)
    file_names: list[str] = field(default_factory=list)
    split: str | None = None
    """The split that this directory, or the nearest split directory above it, denotes."""
    is_split: bool = False

    def list_descendants(self) -> list["Directory"]:
        """Return this directory and all below it, parents first."""
        directories = [self]
        for directory in directories:
            directories.extend(directory.children.values())
        return directories


class _DirectoryRole(Enum):
    SPLIT = auto()
    DATA = auto()
    AMBIGUOUS = auto()


def to_casefolded_key(name: str) -> str:
    """Return a key that is equal for names that differ only in letter case or Unicode form."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name).casefold())


def split_words(name: str) -> list[str]:
    """Split a name into lowercase words and numbers, at punctuation and at camel case boundaries."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def parse_split_name(name: str) -> SplitName | None:
    """Parse the name of a directory or a list file. Return `None` unless it mentions exactly one split."""
    words = split_words(name)
    matches = [match for word in words if (match := _SPLIT_WORD.fullmatch(word))]
    splits = {_SPLIT_BY_WORD[match[1]] for match in matches}
    if splits == {"train", "val"}:
        splits = {"train"}
    if len(splits) != 1:
        return None
    others = [word for word in words if not _SPLIT_WORD.fullmatch(word) and not re.fullmatch(_GENERIC_WORD, word)]
    qualifiers = tuple(word for word in others if not word.isdigit())
    has_only_years = all(re.fullmatch(r"(19|20)\d\d", word) for word in others)
    return SplitName(splits.pop(), qualifiers, has_only_years and matches[0][0] not in _CONTEXTUAL_WORDS)


def _parse_sibling_names(names: Collection[str]) -> dict[str, SplitName]:
    """Parse the names that mention a split, including pairs such as mytrain and mytest, or DUTS-TR and DUTS-TE."""
    parsed = {name: split_name for name in names if (split_name := parse_split_name(name))}
    possible = {}
    for name in names:
        expanded = " ".join(_SPLIT_BY_ALIAS.get(word, word) for word in split_words(unicodedata.normalize("NFC", name)))
        separated = re.sub("(train(?:ing)?|test(?:ing)?|val(?:idation|id)?)", r" \1 ", expanded)
        if split_name := parsed.get(name) or parse_split_name(separated):
            possible[name] = split_name
    splits_by_qualifiers = _group_splits_by_name_qualifier(possible.values())
    paired = {
        name: split_name
        for name, split_name in possible.items()
        if len(splits_by_qualifiers[split_name.qualifiers]) > 1
    }
    # Among many other names, tr and te are more likely codes.
    return parsed | paired if len(names) - len(parsed | paired) <= 1 else parsed


def _group_splits_by_name_qualifier(split_names: Iterable[SplitName]) -> dict[tuple[str, ...], set[str]]:
    splits_by_qualifiers = defaultdict(set)
    for split_name in split_names:
        splits_by_qualifiers[split_name.qualifiers].add(split_name.split)
    return splits_by_qualifiers


def is_unlabeled_directory_name(name: str) -> bool:
    """Return whether `name` is conventional for a directory of images without labels, as `seg_pred` is."""
    return any(map(_UNLABELED_WORD.fullmatch, split_words(name)))


def is_generic_directory_name(name: str) -> bool:
    """Return whether `name` says nothing about the content, as `images` and `data` do."""
    return bool(re.fullmatch(_GENERIC_WORD, name.lower()))


def find_split_directories(
    file_names: Iterable[str],
    overrides: SplitOverrides | None = None,
    *,
    is_recorded: bool = False,
    class_names: Collection[str] | None = None,
) -> Directory:
    """Build the directory tree of `file_names`, with the split of each directory.

    Args:
        file_names: Paths under the root, separated by "/".
        overrides: The user's decisions. They name directories, so they have no effect on another dataset. For the
            same reason "none" does not apply to a directory that can only be a split.
        is_recorded: Whether a run's record supplies the splits, so that ambiguity is not an error.
        class_names: `None` if annotation files give the targets. If directories do, the classes of the stored run,
            which is empty for a new run.

    Raises:
        UserError: If a directory may be a split or data, and `overrides` does not decide.
    """
    root = _build_directory_tree(file_names)
    decisions = {to_casefolded_key(name.strip("/")): split for name, split in (overrides or {}).items()}
    class_keys = None if class_names is None else set(map(to_casefolded_key, class_names))
    ambiguous: dict[str, str] = {}
    for parent in root.list_descendants():
        siblings = _SiblingDirectories(parent, class_keys)
        for child in parent.children.values():
            role = siblings.classify_subdirectory(child)
            decision = decisions.get(to_casefolded_key(child.path[:-1]), decisions.get(to_casefolded_key(child.name)))
            child.split = parent.split
            if decision not in (None, "none"):
                child.split = decision
                child.is_split = True
            elif role is _DirectoryRole.SPLIT or (
                role is _DirectoryRole.AMBIGUOUS and decision is None and is_recorded
            ):
                child.split = siblings.parsed[child.name].split
                child.is_split = True
            elif role is _DirectoryRole.AMBIGUOUS and decision is None:
                ambiguous[child.path] = siblings.parsed[child.name].split
    if ambiguous:
        raise _create_ambiguity_error(ambiguous, "ordinary data" if class_names is None else "a class")
    return root


def _build_directory_tree(file_names: Iterable[str]) -> Directory:
    names_by_directory = defaultdict(list)
    for name in file_names:
        names_by_directory[name.rpartition("/")[0]].append(name)
    root = Directory()
    for path, names in names_by_directory.items():
        directory = root
        for part in filter(None, path.split("/")):
            if part not in directory.children:
                directory.children[part] = Directory(part, f"{directory.path}{part}/")
            directory = directory.children[part]
        directory.file_names = names
    return root


class _SiblingDirectories:
    """The subdirectories of `parent`, which are the evidence for each other's roles."""

    def __init__(self, parent: Directory, class_keys: set[str] | None) -> None:
        self.parent = parent
        self.class_keys = class_keys
        self.keys = set(map(to_casefolded_key, parent.children))
        self.parsed = _parse_sibling_names(parent.children)
        self.other_names = [
            name for name in parent.children if name not in self.parsed and not is_unlabeled_directory_name(name)
        ]
        self.splits_by_qualifiers = _group_splits_by_name_qualifier(self.parsed.values())

    def classify_subdirectory(self, child: Directory) -> _DirectoryRole:
        parsed = self.parsed.get(child.name)
        if parsed is None:
            return _DirectoryRole.DATA
        has_counterpart = len(self.splits_by_qualifiers[parsed.qualifiers]) > 1
        if self.parent.split:
            return self._classify_nested_split_directory(child, parsed, has_counterpart)
        if has_counterpart and parsed.qualifiers and len(self.other_names) > 1:
            # test_track and train_track among other sites.
            return _DirectoryRole.AMBIGUOUS
        if not has_counterpart and _contains_splits(child):
            return _DirectoryRole.DATA
        if self.class_keys is not None:
            return self._classify_directory_among_classes(child, parsed, has_counterpart)
        if has_counterpart or parsed.is_definite:
            return _DirectoryRole.SPLIT
        # Data is training data by default, and a directory that contains everything separates nothing.
        is_wrapper = len(self.parent.children) == 1 and not self.parent.path and not self.parent.file_names
        return _DirectoryRole.DATA if parsed.split == "train" or is_wrapper else _DirectoryRole.AMBIGUOUS

    def _classify_nested_split_directory(
        self, child: Directory, parsed: SplitName, has_counterpart: bool
    ) -> _DirectoryRole:
        """Only a training directory is divided further, as in train/{train,val}. test/train is a class."""
        if self.parent.split != "train":
            return _DirectoryRole.DATA
        if has_counterpart and not self.other_names:
            return _DirectoryRole.SPLIT
        if parsed.split == "train" or not parsed.is_definite:
            return _DirectoryRole.DATA
        if not self.keys.isdisjoint(map(to_casefolded_key, child.children)):
            return _DirectoryRole.SPLIT
        return _DirectoryRole.AMBIGUOUS if self.class_keys is None else _DirectoryRole.DATA

    def _classify_directory_among_classes(
        self, child: Directory, parsed: SplitName, has_counterpart: bool
    ) -> _DirectoryRole:
        content = _skip_wrapper_directories(child)
        content_keys = set(map(to_casefolded_key, content.children))
        if self.class_keys:
            is_class = to_casefolded_key(child.name) in self.class_keys
            if is_class and not content_keys & self.class_keys:
                return _DirectoryRole.DATA
            if not is_class and parsed.is_definite:
                return _DirectoryRole.SPLIT
        if has_counterpart:
            has_class_siblings = len(self.other_names) > 1 and not any(
                self.parent.children[name].children for name in self.parsed
            )
            return _DirectoryRole.AMBIGUOUS if has_class_siblings else _DirectoryRole.SPLIT
        if not parsed.is_definite:
            if not self.other_names and content_keys & self._get_definite_content_keys():
                return _DirectoryRole.SPLIT
            may_hold_classes = len(content_keys) > 1 or content_keys & self.keys
            return (
                _DirectoryRole.AMBIGUOUS if may_hold_classes and len(self.parent.children) > 1 else _DirectoryRole.DATA
            )
        is_plain_word = child.name.lower() in ("train", "training", "valid")
        if is_plain_word and not content_keys and len(self.parent.children) > 1:
            return (
                _DirectoryRole.DATA if parsed.split == "train" or "invalid" in self.keys else _DirectoryRole.AMBIGUOUS
            )
        if not self.other_names or (parsed.split != "train" and content_keys & self._get_sibling_class_keys()):
            return _DirectoryRole.SPLIT
        return (
            _DirectoryRole.DATA
            if parsed.split == "train" and is_plain_word and len(content_keys) < 2
            else _DirectoryRole.AMBIGUOUS
        )

    def _get_sibling_class_keys(self) -> set[str]:
        """Return the classes of cat/ and dog/, or of images/{cat,dog}, if those are the only data."""
        if len(self.other_names) > 1:
            return self.keys
        return self.keys | set(
            map(to_casefolded_key, _skip_wrapper_directories(self.parent.children[self.other_names[0]]).children)
        )

    def _get_definite_content_keys(self) -> set[str]:
        definite = [self.parent.children[name] for name, parsed in self.parsed.items() if parsed.is_definite]
        return {
            to_casefolded_key(name) for directory in definite for name in _skip_wrapper_directories(directory).children
        }


def _skip_wrapper_directories(directory: Directory) -> Directory:
    """Descend through directories that contain nothing but one directory of directories."""
    while len(directory.children) == 1 and not directory.file_names:
        (child,) = directory.children.values()
        if not child.children:
            break
        directory = child
    return directory


def _contains_splits(directory: Directory) -> bool:
    names = filter(None, map(parse_split_name, _skip_wrapper_directories(directory).children))
    return len({name.split for name in names if name.is_definite}) > 1


def _create_ambiguity_error(split_by_path: Mapping[str, str], alternative: str) -> UserError:
    split_by_name = {path[:-1].rpartition("/")[2]: split for path, split in split_by_path.items()}
    listed = dict(list(split_by_name.items())[:MAX_LISTED_DIRECTORIES])
    paths = ", ".join(list(split_by_path)[:MAX_LISTED_DIRECTORIES])
    return UserError(
        f"Cannot tell whether each of these directories is a split or {alternative}: {paths}\n"
        f"  If a split: {format_split_overrides_flag(listed)}\n"
        f"  If {alternative}: {format_split_overrides_flag(dict.fromkeys(listed, 'none'))}"
    )


def format_split_overrides_flag(overrides: Mapping[str, str]) -> str:
    """Format `overrides` as an argument that can be pasted into a shell."""
    return f"--data.split_directories {shlex.quote(json.dumps(dict(overrides), ensure_ascii=False))}"
