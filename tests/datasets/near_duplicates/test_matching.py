import numpy as np
import pytest
from PIL import ExifTags, Image, ImageEnhance, ImageOps

from erasing_app.datamodules import Folder
from erasing_app.datasets.indexing.inspection import inspect_image
from erasing_app.datasets.near_duplicates.matching import (
    compute_signature,
    find_near_duplicates,
    get_source_name,
    group_near_duplicates,
)
from tests.helpers.dataset_writers import generate_learnable_images


def create_scene(seed, size=(160, 120)):
    """An image with detail at several scales, like a photograph."""
    rng = np.random.default_rng(seed)
    coarse, medium, fine = (
        Image.fromarray(rng.integers(0, 256, (side, side, 3), np.uint8)).resize(size) for side in (4, 9, 30)
    )
    return Image.blend(Image.blend(coarse, medium, 0.5), fine, 0.2).point(lambda level: 2 * level - 128)


def create_square(rng, size, noise):
    pixels = rng.integers(0, noise + 1, (size, size, 3), np.uint8)
    top, left = rng.integers(0, 8, 2)
    pixels[top : top + size // 2, left : left + size // 2, rng.integers(3)] += 200
    return pixels


def compute_signatures(images):
    return [compute_signature(image if isinstance(image, Image.Image) else Image.fromarray(image)) for image in images]


def read_signature(image, path, **options):
    image.save(path, **options)
    return inspect_image(path)["signature"]


@pytest.fixture(scope="module")
def scenes():
    return [create_scene(seed) for seed in range(20)]


TRANSFORMS = {
    "resaved": lambda image: image,
    "resized": lambda image: image.resize((70, 70)),
    "enlarged": lambda image: image.resize((645, 483)),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.25),
    "gray": lambda image: image.convert("L"),
    "flipped": ImageOps.mirror,
    "rotated_90": lambda image: image.transpose(Image.Transpose.ROTATE_90),
    "transverse": lambda image: image.transpose(Image.Transpose.TRANSVERSE),
    "rotated_4": lambda image: image.rotate(4, Image.Resampling.BILINEAR),
    "cropped": lambda image: image.crop((7, 1, 158, 114)),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_matching_pairs_each_copy_with_its_original(transform, scenes, tmp_path):
    originals = compute_signatures(scenes)
    copies = [read_signature(TRANSFORMS[transform](image), tmp_path / "copy.jpg", quality=60) for image in scenes]
    groups = group_near_duplicates(originals + copies)
    assert len(set(groups)) == len(scenes)
    assert groups[: len(scenes)].tolist() == groups[len(scenes) :].tolist()
    assert find_near_duplicates(copies, originals[:10]).tolist() == [*range(10), *[-1] * 10]


@pytest.mark.parametrize(("cell_count", "side"), [(6, 64), (8, 32), (8, 64)])
def test_grouping_joins_copies_of_small_smooth_images(cell_count, side, tmp_path):
    cells = np.random.default_rng(0).integers(0, 256, (20, cell_count, cell_count, 3), np.uint8)
    signatures = []
    for image in (Image.fromarray(pixels).resize((side, side)) for pixels in cells):
        copies = [image.resize((48, 48)), *map(ImageEnhance.Brightness(image).enhance, (0.8, 1.2))]
        signatures += [compute_signature(image), *(read_signature(copy, tmp_path / "copy.jpg") for copy in copies)]
    groups = group_near_duplicates(signatures).reshape(20, 4)
    assert (groups == groups[:, :1]).all()
    assert len(np.unique(groups)) == 20


DISTINCT_IMAGES = {
    "noise": lambda rng: rng.integers(0, 256, (100, 16, 16, 3), np.uint8),
    "flat": lambda rng: [Image.new("RGB", (32, 32), (level, 0, 0)) for level in range(100)],
    "flat_with_noise": lambda rng: rng.integers(100, 120, (100, 64, 64, 3), np.uint8),
    "stripes": lambda rng: generate_learnable_images(100, (3, 36, 44), 3)[0].transpose(0, 2, 3, 1),
    "square": lambda rng: [create_square(rng, 32, 0) for _ in range(100)],
    "square_with_noise": lambda rng: [create_square(rng, 64, 40) for _ in range(100)],
    "one_pixel": lambda rng: 255 * np.eye(64, dtype=np.uint8).reshape(64, 8, 8),
}


@pytest.mark.parametrize("image_type", DISTINCT_IMAGES)
def test_grouping_joins_synthetic_images_only_if_identical(image_type):
    images = [np.asarray(image) for image in DISTINCT_IMAGES[image_type](np.random.default_rng(0))]
    images += images[:5]
    groups = group_near_duplicates(compute_signatures(images), [f"{index}.png" for index in range(len(images))])
    contents = [image.tobytes() for image in images]
    assert len(set(groups)) == len(set(contents)) == len(set(zip(groups, contents, strict=True)))


def test_grouping_separates_objects_on_a_shared_background(scenes):
    images = [scenes[0].copy() for _ in range(20)]
    for index, image in enumerate(images):
        corner = (10 + index * 7 % 5 * 30, 5 + index // 5 * 30)
        is_dark = image.convert("L").getpixel((corner[0] + 7, corner[1] + 7)) < 128
        image.paste(Image.new("RGB", (14, 14), "white" if is_dark else "black"), corner)
    assert len(set(group_near_duplicates(compute_signatures(images)))) == len(images)


def test_grouping_keeps_many_copies_of_one_image_together(scenes):
    copies = [ImageEnhance.Brightness(scenes[0]).enhance(factor) for factor in np.linspace(0.6, 1, 30)]
    assert len(set(group_near_duplicates(compute_signatures(copies)))) == 1


def test_matching_cuts_a_video_into_segments_and_finds_direct_matches_only():
    panorama = create_scene(0, (400, 120))
    signatures = compute_signatures(panorama.crop((left, 0, left + 160, 120)) for left in range(0, 240, 2))
    groups = group_near_duplicates(signatures, [f"frame_{index}.png" for index in range(len(signatures))])
    assert np.bincount(groups).max() <= 12
    assert np.mean(groups[1:] == groups[:-1]) > 0.8
    matches = find_near_duplicates(signatures[1:], signatures[:1])
    assert matches[0] == 0
    assert (matches[30:] == -1).all()


def test_matching_links_numbered_frames_with_a_moving_object(scenes):
    frames = [scenes[0].copy() for _ in range(30)]
    for index, frame in enumerate(frames):
        frame.paste(Image.new("RGB", (24, 24), "white"), (4 * index, 40))
    signatures = compute_signatures(frames)
    names = [f"{'test' if index == 15 else 'train'}/{index:04}.png" for index in range(30)]
    matches = find_near_duplicates(signatures[:15], signatures[15:16], names[:15], names[15:16])
    assert matches[[0, 13, 14]].tolist() == [-1, 0, 0]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["cat/1_jpg.rf.0a.jpg", "cat/1_jpg.rf.1b.jpg"], 1),
        (["cat/1.jpg", "cat/1_jpg.rf.1b.jpg"], 1),
        (["cat/1_jpg.rf.0a.jpg", "dog/1_jpg.rf.1b.jpg"], 2),
        (["train/cat/1_jpg.rf.0a.jpg", "test/cat/1_jpg.rf.1b.jpg"], 2),
        (["cat/1_jpg.rf.0a.jpg", "cat/2_jpg.rf.1b.jpg"], 2),
    ],
)
def test_grouping_trusts_roboflow_names_within_a_directory(names, expected, scenes):
    assert len(set(group_near_duplicates(compute_signatures(scenes[:2]), names))) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("a/x_jpg.rf.0f3.jpg", "x_jpg"),
        ("x_png.rf.0f_jpg.rf.1e.jpg", "x_png"),
        ("a.rf.0.b/x.jpg", None),
        ("x.rf.jpg", None),
    ],
)
def test_get_source_name_reads_roboflow_names(name, expected):
    assert get_source_name(name) == expected


@pytest.mark.parametrize("orientation", range(1, 9))
def test_signature_is_of_the_upright_image(orientation, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    create_scene(0, (329, 321)).save(path := tmp_path / "stored.jpg", exif=exif)
    metadata = inspect_image(path)
    upright = compute_signature(ImageOps.exif_transpose(Image.open(path)))
    assert metadata["orientation"] == orientation
    assert find_near_duplicates([metadata["signature"]], [upright]).tolist() == [0]


@pytest.mark.parametrize("size", [(1, 1), (1, 70), (400, 400)])
def test_matching_finds_a_flat_jpeg_converted_to_png(size, tmp_path):
    jpeg = read_signature(Image.new("RGB", size, "teal"), tmp_path / "a.jpg")
    png = read_signature(Image.open(tmp_path / "a.jpg"), tmp_path / "a.png")
    assert find_near_duplicates([jpeg], [png]).tolist() == [0]


def test_matching_ignores_invalid_signatures(scenes):
    [signature] = compute_signatures(scenes[:1])
    invalid = ["", "é" * len(signature), "!" * len(signature), signature[:-1]]
    assert find_near_duplicates([*invalid, signature], [*invalid, signature]).tolist() == [-1, -1, -1, -1, 4]
    assert len(set(group_near_duplicates([*invalid, "", signature, signature]))) == 6
    assert group_near_duplicates([]).size == find_near_duplicates([], [signature]).size == 0


def test_folder_keeps_copies_with_unrelated_names_in_one_split(tmp_path):
    for seed in range(40):
        (directory := tmp_path / "data" / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        for transform in ("resized", "brighter", "flipped"):
            TRANSFORMS[transform](create_scene(seed)).save(directory / f"{transform}-{seed}.jpg")
    entries = Folder(root=tmp_path / "data").index.entries
    assert len(entries) == 120
    assert len({(entry.name.rpartition("-")[2], entry.split) for entry in entries}) == 40
