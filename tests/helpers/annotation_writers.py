"""Writers of tiny datasets for detection and re-identification, in the real layouts."""

import numpy as np
from PIL import Image

OBJECT_COLORS = {"red": (230, 20, 20), "blue": (20, 20, 230)}


def format_voc_annotation(objects, size=None, filename="another.jpg"):
    """Return VOC XML for rows of (name, xmin, ymin, xmax, ymax[, difficult]), and a size of (width, height)."""
    parts = [f"<filename>{filename}</filename>"]
    parts += [f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"] if size else []
    for name, *numbers in objects:
        box = "".join(f"<{tag}>{x}</{tag}>" for tag, x in zip(("xmin", "ymin", "xmax", "ymax"), numbers, strict=False))
        difficult = "".join(f"<difficult>{flag}</difficult>" for flag in numbers[4:])
        parts.append(f"<object><name>{name}</name>{difficult}<bndbox>{box}</bndbox></object>")
    return f"<annotation>{''.join(parts)}</annotation>"


def write_detection_sample(image_path, annotation_path, seed):
    """Write a dark image with one red or blue rectangle, and its annotation. Return its row."""
    random = np.random.default_rng(seed)
    height, width = random.integers(64, 100, 2)
    pixels = random.integers(0, 60, (height, width, 3), np.uint8)
    name = list(OBJECT_COLORS)[seed % 2]
    top, left = random.integers(0, 25, 2)
    box_height, box_width = random.integers(24, 40, 2)
    pixels[top : top + box_height, left : left + box_width] = OBJECT_COLORS[name]
    row = name, left + 1, top + 1, left + box_width, top + box_height
    for path in (image_path, annotation_path):
        path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(image_path)
    annotation_path.write_text(format_voc_annotation([row], (width, height)))
    return row


def write_detection_dataset(root, train=16, test=6):
    for seed in range(train + test):
        stem = root / ("train" if seed < train else "test") / f"{seed:02}"
        write_detection_sample(stem.with_suffix(".png"), stem.with_suffix(".xml"), seed)
    return root


REID_NAME_PATTERNS = {
    "market1501": "{identity:04}_c{camera}s1_{index:06}_01.jpg",
    "duke": "{identity:04}_c{camera}_f{index:07}.jpg",
    "cuhk03": "{identity:04}_c{camera}_{index}.png",
}


def write_reid_dataset(root, kind="market1501"):
    """Write eight training and five query identities, each with its own colors, a distractor and junk."""
    random = np.random.default_rng(0)
    records = [("bounding_box_train", identity, 1 + i % 2) for identity in range(1, 9) for i in range(4 + identity % 2)]
    records += [("query", identity, 1 + identity % 2) for identity in range(11, 16)]
    records += [("bounding_box_test", identity, camera) for identity in (-1, 0, 11, 12, 13, 14) for camera in (1, 2, 3)]
    for index, (directory, identity, camera) in enumerate(records):
        clothing_colors = np.random.default_rng(identity + 1).integers(0, 200, (2, 1, 3)).repeat(32, 0)
        pixels = (clothing_colors + random.integers(0, 56, (64, 32, 3))).astype(np.uint8)
        (root / directory).mkdir(parents=True, exist_ok=True)
        name = REID_NAME_PATTERNS[kind].format(identity=identity, camera=camera, index=index).replace("-001", "-1")
        Image.fromarray(pixels).save(root / directory / name)
    (root / "query/Thumbs.db").write_bytes(b"\0")
    return root
