"""Writers of tiny, learnable data sets in the real file formats."""

import gzip
import pickle
import struct
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image


def generate_learnable_images(count, shape=(1, 28, 28), classes=10, seed=0):
    """Return noisy uint8 images (N,C,H,W) and their labels. A class is a brightness and a stripe width."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(np.arange(count) % classes)
    stripes = np.arange(shape[1]) // (1 + labels[:, None] % 5) % 2
    images = (20 + 130 * labels[:, None] // classes + 70 * stripes)[:, None, :, None]
    return (images + rng.integers(0, 24, (count, *shape))).astype(np.uint8), labels


def encode_idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.astype(np.uint8).tobytes()


def write_idx(directory, train=200, test=50, gzipped=True, seed=0):
    """Write MNIST's four files, and return `directory`."""
    directory = Path(directory)
    directory.mkdir(parents=True, exist_ok=True)
    for offset, (split, count) in enumerate({"train": train, "t10k": test}.items()):
        images, labels = generate_learnable_images(count, seed=seed + offset)
        for name, array in {"images-idx3": images[:, 0], "labels-idx1": labels}.items():
            data = gzip.compress(encode_idx(array), 1, mtime=0) if gzipped else encode_idx(array)
            (directory / f"{split}-{name}-ubyte{'.gz' if gzipped else ''}").write_bytes(data)
    return directory


def write_cifar(directory, name="cifar10", train=100, test=20, binary=False, packed=False, protocol=2, seed=0):
    """Write CIFAR's batches in their usual subdirectory or archive, and return `directory`."""
    directory = Path(directory)
    classes = int(name.removeprefix("cifar"))
    batch_directory = directory / f"cifar-{classes}-batches-{'bin' if binary else 'py'}"
    batch_directory.mkdir(parents=True)
    names = [[f"data_batch_{n}" for n in range(1, 6)], ["test_batch"]] if classes == 10 else [["train"], ["test"]]
    for offset, (files, count) in enumerate(zip(names, (train, test), strict=True)):
        images, labels = generate_learnable_images(count, (3, 32, 32), classes, seed + offset)
        for file, rows in zip(files, np.array_split(np.arange(count), len(files)), strict=True):
            pixels = images[rows].reshape(len(rows), -1)
            fine = labels[rows]
            if binary:
                columns = [fine, pixels] if classes == 10 else [fine // 5, fine, pixels]
                (batch_directory / f"{file}.bin").write_bytes(np.column_stack(columns).astype(np.uint8).tobytes())
            else:
                batch = {b"data": pixels, b"labels" if classes == 10 else b"fine_labels": fine.tolist()}
                (batch_directory / file).write_bytes(pickle.dumps(batch, protocol))
    if packed:
        with tarfile.open(directory / f"cifar-{classes}-{'binary' if binary else 'python'}.tar.gz", "w:gz") as archive:
            archive.add(batch_directory, batch_directory.name)
        for file in batch_directory.iterdir():
            file.unlink()
        batch_directory.rmdir()
    return directory


def write_class_directories(directory, classes, count, shape=(3, 32, 32), extension=".png", seed=0):
    """Write `count` images in total, in one subdirectory per class, and return `directory`."""
    for index, (image, label) in enumerate(
        zip(*generate_learnable_images(count, shape, len(classes), seed), strict=True)
    ):
        path = Path(directory) / classes[label].replace("/", "_") / f"{index:04}{extension}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[0] if shape[0] == 1 else image.transpose(1, 2, 0)).save(path)
    return Path(directory)


def write_split_directories(directory, classes, train=100, test=20, shape=(3, 32, 32), seed=0):
    """Write `train|test/<class>/*.png`, and return `directory`."""
    write_class_directories(Path(directory) / "train", classes, train, shape, seed=seed)
    write_class_directories(Path(directory) / "test", classes, test, shape, seed=seed + 1)
    return Path(directory)


def write_masks(directory, count=24, classes=2, seed=0):
    """Write `images/*.png` of several sizes with one colored box each, and `masks/*.png` of class indices."""
    rng = np.random.default_rng(seed)
    directory = Path(directory)
    for part in ("images", "masks"):
        (directory / part).mkdir(parents=True)
    for index in range(count):
        height, width = rng.integers(40, 64, 2)
        top, left = rng.integers(0, 16, 2)
        label = 1 + index % (classes - 1)
        mask = np.zeros((height, width), np.uint8)
        mask[top : top + 24, left : left + 24] = label
        image = rng.integers(0, 40, (height, width, 3), np.uint8)
        image[mask > 0, label % 3] += 200
        Image.fromarray(image).save(directory / "images" / f"{index:02}.png")
        Image.fromarray(mask).save(directory / "masks" / f"{index:02}.png")
    return directory
