import errno
import os

import numpy as np
import pytest
import torch

from erasing_app.datamodules import Folder
from erasing_app.datasets.indexing.inspection import inspect_files, inspect_image
from erasing_app.errors import UserError
from erasing_app.io.cache import get_or_create_cache_file
from erasing_app.io.image_cache import DecodedImageCache
from erasing_app.runtime import process_pool
from tests.helpers.dataset_writers import write_class_directories

CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "wrong_type": lambda content: b"[1]",
    "binary": lambda content: b"\xff" * len(content),
}


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("ERASING_APP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("images"), ("a", "b"), 20, (3, 16, 16))


@pytest.fixture(scope="module")
def names(root):
    return sorted(path.relative_to(root).as_posix() for path in root.rglob("*.png"))


def corrupt_files(directory, pattern, corruption):
    paths = list(directory.rglob(pattern))
    assert paths
    for path in paths:
        modified = path.stat().st_mtime_ns + 10**9
        path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
        os.utime(path, ns=(modified, modified))


@pytest.mark.parametrize("pattern", ["*.json", "*.*"])
@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_folder_rebuilds_a_damaged_cache(corruption, pattern, root, cache_directory):
    expected = Folder(root=root).index.entries
    corrupt_files(cache_directory, pattern, corruption)
    assert Folder(root=root).index.entries == expected


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_get_or_create_cache_file_rewrites_a_damaged_array(corruption, cache_directory):
    arguments = (("array",), "1", ".npy", lambda path: np.save(path, np.arange(99)))
    get_or_create_cache_file(*arguments)
    corrupt_files(cache_directory, "*.npy", corruption)
    assert np.load(get_or_create_cache_file(*arguments)).tolist() == list(range(99))


def test_get_or_create_cache_file_reads_an_entry_whose_lock_is_unusable(cache_directory):
    path = get_or_create_cache_file(("text",), "1", ".txt", lambda path: path.write_text("first"))
    for lock in [*cache_directory.rglob("*.lock"), path.with_name(f"{path.name.partition('-')[0]}.lock")]:
        if not lock.is_dir():
            lock.unlink(missing_ok=True)
            lock.mkdir()
    assert (
        get_or_create_cache_file(("text",), "1", ".txt", lambda path: path.write_text("second")).read_text() == "first"
    )


def test_unwritable_cache_is_bypassed_or_named(root, names, cache_directory, caplog):
    cache_directory.touch()
    assert len(Folder(root=root).index.entries) == len(names)
    assert "ERASING_APP_CACHE" in caplog.text
    files = [str(root / names[0])]
    assert (
        DecodedImageCache(("subject",), [files]).get_or_decode_image(files, lambda: np.ones((2, 2, 1), np.uint8)).sum()
        == 4
    )
    with pytest.raises(UserError, match="ERASING_APP_CACHE"):
        get_or_create_cache_file(("text",), "1", ".txt", lambda path: path.write_text("content"))


def test_inspect_files_retries_a_failed_read(root, names):
    errors = [OSError(errno.EIO, "Input/output error")]

    def measure_file(path):
        if errors:
            raise errors.pop()
        return {"byte_count": path.stat().st_size}

    assert inspect_files(root, names[:1], measure_file) == {names[0]: {"problem": "Input/output error"}}
    assert inspect_files(root, names[:1], measure_file) == {names[0]: {"byte_count": (root / names[0]).stat().st_size}}


def test_inspect_files_inspects_each_file_once_across_subsets(root, names):
    inspected = []

    def record_call(path):
        inspected.append(path)
        return {}

    for subset in (names[:8], names[8:], names[:8], names):
        assert list(inspect_files(root, subset, record_call)) == subset
    assert len(inspected) == len(names)


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_inspect_files_in_processes_matches_serial_results(root, names, monkeypatch):
    monkeypatch.setattr(process_pool, "MIN_PROCESS_ITEM_COUNT", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    random_state = torch.get_rng_state()
    assert inspect_files(root, names, inspect_image) == {name: inspect_image(root / name) for name in names}
    assert torch.equal(torch.get_rng_state(), random_state)

    def reject_file(path):
        raise UserError("Rejected.")

    with pytest.raises(UserError, match=r"^Rejected\.$"):
        inspect_files(root, names, reject_file)
