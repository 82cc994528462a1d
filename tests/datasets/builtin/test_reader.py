import hashlib
import pickle
import shutil
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from erasing_app.datasets.builtin import image_tree, reader
from erasing_app.datasets.builtin.cifar import parse_cifar_batch
from erasing_app.datasets.builtin.idx import read_idx
from erasing_app.datasets.builtin.reader import load_builtin_dataset
from erasing_app.datasets.builtin.registry import BUILTIN_DATASETS
from erasing_app.errors import UserError
from tests.helpers.dataset_writers import (
    encode_idx,
    generate_learnable_images,
    write_cifar,
    write_idx,
    write_split_directories,
)


def batch_equals(batch, images, labels):
    return np.array_equal(batch.images, images) and np.array_equal(batch.targets, labels)


@pytest.mark.parametrize("gzipped", [True, False])
def test_load_builtin_dataset_finds_nested_idx_files(tmp_path, gzipped):
    write_idx(tmp_path / "FashionMNIST/raw", 30, 20, gzipped)
    data = load_builtin_dataset("fashion-mnist", tmp_path)
    assert batch_equals(data.train, *generate_learnable_images(30))
    assert batch_equals(data.test, *generate_learnable_images(20, seed=1))
    assert data.classes[9] == "Ankle boot"


def test_load_builtin_dataset_reads_idx_files_in_wrapper_directories(tmp_path):
    for file in list(write_idx(tmp_path / "flat", 30, 20, gzipped=False).iterdir()):
        (tmp_path / file.name).mkdir()
        file.rename(tmp_path / file.name / file.name.replace("-idx", ".idx"))
    assert batch_equals(load_builtin_dataset("mnist", tmp_path).train, *generate_learnable_images(30))


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
@pytest.mark.parametrize(
    "format_options",
    [{}, {"protocol": 4}, {"protocol": 5}, {"packed": True}, {"binary": True}, {"binary": True, "packed": True}],
)
def test_load_builtin_dataset_reads_each_cifar_format(tmp_path, name, format_options):
    data = load_builtin_dataset(name, write_cifar(tmp_path, name, 20, 10, **format_options))
    assert batch_equals(data.train, *generate_learnable_images(20, (3, 32, 32), len(data.classes)))
    assert batch_equals(data.test, *generate_learnable_images(10, (3, 32, 32), len(data.classes), seed=1))


def test_parse_batch_reads_python_2_pickle():
    pixels = bytes(range(256)) * 12
    data = (
        b"\x80\x02}q\x01(U\x06labelsq\x02]q\x03K\x07aU\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\n"
        b"K\x00\x85U\x01b\x87R(K\x01K\x01M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNNJ\xff\xff\xff"
        b"\xffJ\xff\xff\xff\xffK\x00tb\x89T\x00\x0c\x00\x00" + pixels + b"tbu."
    )
    images, labels = parse_cifar_batch(data, Path("test_batch"), "cifar10")
    assert (images.tobytes(), labels.tolist()) == (pixels, [7])


@pytest.mark.parametrize("labels", [np.array([3, 4]), list(np.array([3, 4]))])
def test_parse_batch_reads_numpy_labels(labels):
    data = pickle.dumps({"data": np.zeros((2, 3072), np.uint8), "labels": labels})
    assert parse_cifar_batch(data, Path("test_batch"), "cifar10")[1].tolist() == [3, 4]


def test_fit_rejects_pickled_code(cli, tmp_path):
    root = write_cifar(tmp_path / "data")
    next(root.glob("*/test_batch")).write_bytes(f"cos\nmkdir\n(V{tmp_path / 'marker'}\ntR.".encode())
    error = cli("fit", "-c", "cifar10", "--data.root", root, "--run_dir", tmp_path / "run", status=2).err
    assert "'os.mkdir' is not allowed" in error
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps({"data": np.array([1], object), "labels": [1]}), "integer dtype"),
        (b"}Vdata\ncnumpy\nndarray\n(K\x01VO\nC\x08AAAAAAAAtRs.", "expected an array"),
        (b"cnumpy\nload\n.", "'numpy.load' is not allowed"),
        (b"}r\xff\xff\xff\x7f.", "exceeds the file size"),
        (b"\x96" + (2**40).to_bytes(8, "little") + b".", "not a cifar10 batch"),
        (b"})" + b"\x85" * 70_000 + b"Ns.", "at most 60,000 tuples"),
    ],
    ids=["object_array", "raw_pointer", "other_function", "memo_index", "buffer_length", "nested_tuples"],
)
def test_parse_batch_rejects_unsafe_pickle(data, message):
    with pytest.raises(UserError, match=message):
        parse_cifar_batch(data, Path("test_batch"), "cifar10")


def test_get_default_root_is_data_directory_of_checkout():
    assert reader.get_default_root("mnist") == Path(__file__).parents[3] / "data" / "mnist"


def test_load_builtin_dataset_labels_and_caches_png_tree(tmp_path, monkeypatch):
    root = write_split_directories(tmp_path / "set", BUILTIN_DATASETS["fashion-mnist"].classes, 20, 10, (1, 28, 28))
    images, labels = generate_learnable_images(20)
    order = labels.argsort(kind="stable")
    assert batch_equals(load_builtin_dataset("fashion-mnist", root).train, images[order], labels[order])
    opened_paths = []
    monkeypatch.setattr(image_tree, "open_image", lambda path, *_: opened_paths.append(path) or Image.open(path))
    load_builtin_dataset("fashion-mnist", root)
    assert len(opened_paths) == 1
    Image.new("L", (28, 28), 7).save(min(root.glob("train/T-shirt_top/*")))
    assert (load_builtin_dataset("fashion-mnist", root).train.images[0] == 7).all()


def test_load_builtin_dataset_rejects_other_datasets(tmp_path):
    write_idx(tmp_path / "both/mnist", 10, 10)
    write_idx(tmp_path / "both/fashion_mnist", 20, 10)
    write_cifar(tmp_path / "both", "cifar100")
    assert [len(load_builtin_dataset(name, tmp_path / "both").train.images) for name in ("mnist", "fashion-mnist")] == [
        10,
        20,
    ]
    with pytest.raises(UserError, match="no cifar10 under"):
        load_builtin_dataset("cifar10", tmp_path / "both")
    root = write_idx(tmp_path / "misnamed/fashion-mnist", 10, 10, gzipped=False)
    (root / "train-labels-idx1-ubyte").write_bytes(encode_idx(np.array([5, 0, 4, 1, 9, 2, 1, 3, 1, 4])))
    with pytest.raises(UserError, match="contains mnist"):
        load_builtin_dataset("fashion-mnist", root)
    write_idx(tmp_path / "two/a", 10, 10)
    write_idx(tmp_path / "two/b", 10, 10)
    with pytest.raises(UserError, match="Cannot tell which"):
        load_builtin_dataset("mnist", tmp_path / "two")


@pytest.mark.parametrize(
    ("name", "write", "file_pattern"),
    [
        ("mnist", write_idx, "train-images*"),
        ("mnist", partial(write_idx, gzipped=False), "t10k-labels*"),
        ("cifar10", write_cifar, "data_batch_3"),
        ("cifar10", partial(write_cifar, binary=True), "test_batch.bin"),
        ("cifar10", partial(write_cifar, packed=True), "*.gz"),
    ],
)
def test_load_builtin_dataset_names_truncated_and_missing_files(tmp_path, name, write, file_pattern):
    file = next(write(tmp_path).rglob(file_pattern))
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2 + 1])
    with pytest.raises(UserError, match=f"{file.name} is truncated"):
        load_builtin_dataset(name, tmp_path)
    file.unlink()
    with pytest.raises(UserError, match=file.name.split(".")[0]):
        load_builtin_dataset(name, tmp_path)


def generate_damaged_bytes(valid):
    """Return a strategy for random bytes, and for `valid` truncated or changed in its header and trailer."""

    def apply_changes(changes, length):
        data = bytearray(valid)
        for offset, byte in changes.items():
            data[offset % len(data)] = byte
        return bytes(data[:length])

    changes = st.dictionaries(st.integers(-60, 200), st.integers(0, 255), max_size=4)
    return st.binary(max_size=64) | st.builds(apply_changes, changes, st.none() | st.integers(0, len(valid)))


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(generate_damaged_bytes(encode_idx(np.ones((2, 3, 3)))))
def test_read_idx_parses_or_rejects_any_bytes(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "idx"
    path.write_bytes(data)
    try:
        pixels = read_idx(path, 3)
    except UserError:
        return
    assert pixels.tobytes() == data[16:]


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(
    generate_damaged_bytes(pickle.dumps({b"data": np.ones((1, 3072), np.uint8), b"labels": [1]}, 4)),
    st.sampled_from(["", ".bin"]),
)
def test_parse_batch_parses_or_rejects_any_bytes(data, extension):
    try:
        images, labels = parse_cifar_batch(data, Path(f"batch{extension}"), "cifar10")
    except UserError:
        return
    assert images.shape == (len(labels), 3, 32, 32)


@pytest.fixture
def mirror_directory(tmp_path, monkeypatch):
    """MNIST on a loopback server. The first mirror lacks the files, and the second has wrong checksums."""
    valid_directory = write_idx(tmp_path / "www/good", 20, 10)
    write_idx(tmp_path / "www/wrong", 10, 10, seed=5)
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "www"))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    mirrors = tuple(f"http://127.0.0.1:{server.server_port}/{name}/" for name in ("absent", "wrong", "good"))
    files = {file.name: hashlib.md5(file.read_bytes()).hexdigest() for file in valid_directory.iterdir()}
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setitem(BUILTIN_DATASETS, "mnist", BUILTIN_DATASETS["mnist"]._replace(mirrors=mirrors, files=files))
    monkeypatch.setattr(reader, "get_default_root", lambda name: tmp_path / "default")
    yield valid_directory
    server.shutdown()
    server.server_close()


def test_download_tries_each_mirror_and_runs_once(mirror_directory):
    assert batch_equals(load_builtin_dataset("mnist").train, *generate_learnable_images(20))
    shutil.rmtree(mirror_directory)
    assert batch_equals(load_builtin_dataset("mnist").train, *generate_learnable_images(20))


def test_download_leaves_no_file_on_failure_or_in_explicit_root(mirror_directory, tmp_path):
    (tmp_path / "named").mkdir()
    with pytest.raises(UserError, match="no mnist under"):
        load_builtin_dataset("mnist", tmp_path / "named")
    assert not list((tmp_path / "named").iterdir())
    shutil.rmtree(mirror_directory)
    with pytest.raises(UserError, match="wrong checksum"):
        load_builtin_dataset("mnist")
    assert not list((tmp_path / "default").glob("*ubyte*"))


def test_load_builtin_dataset_reads_real_mnist(real_data_root):
    data = load_builtin_dataset("mnist", real_data_root)
    assert (len(data.train.images), len(data.test.images)) == (60_000, 10_000)
    assert data.train.images.numpy().mean() / 255 == pytest.approx(0.1307, abs=1e-4)
