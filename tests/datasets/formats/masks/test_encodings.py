"""A class map that is written in any mask encoding decodes to the same classes, or is rejected."""

import io
import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage

from erasing_app.datasets.formats.masks.encoding import MaskEncoding
from erasing_app.datasets.formats.masks.inference import MaskOptions, infer_mask_encoding
from erasing_app.datasets.formats.masks.inspection import inspect_mask
from erasing_app.datasets.formats.masks.reading import VOC_PALETTE, unpack_colors
from erasing_app.errors import UserError
from erasing_app.structures.batch import IGNORE_INDEX

SIDE = 48
SEED_COUNT = 4
COLORS = np.array(
    [(0, 0, 0), (220, 20, 60), (255, 255, 255), (0, 130, 200), (60, 180, 75), (255, 225, 25), (128, 64, 128)], np.uint8
)
VOC_COLORS = unpack_colors(VOC_PALETTE).astype(np.uint8)


def create_class_maps(rng, class_count, scale=1):
    """Return five maps of ellipses and rectangles. Each class is in some maps and absent from others."""
    class_maps = []
    for index in range(5):
        image = Image.new("L", (SIDE * scale, SIDE * scale))
        draw = ImageDraw.Draw(image)
        labels = {index % (class_count - 1) + 1, class_count - 1 - index % 2, int(rng.integers(1, class_count))}
        for label, corner in zip(labels - {0}, rng.permutation([(2, 2), (24, 3), (3, 24), (22, 22)]), strict=False):
            start = corner + rng.uniform(0, 3, 2)
            box = (np.concatenate([start, start + rng.uniform(15, 22, 2)]) * scale).tolist()
            (draw.ellipse if rng.random() < 0.6 else draw.rectangle)(box, label)
        class_maps.append(np.array(image))
    class_maps[-1][class_maps[-1] == 1] = class_count - 1
    class_maps[-1][: 12 * scale, -12 * scale :] = class_count - 1
    return class_maps


def to_grays(class_map, class_count):
    return Image.fromarray(np.linspace(0, 255, class_count).astype(np.uint8)[class_map])


def to_colors(class_map, class_count=None):
    return Image.fromarray(COLORS[class_map])


def to_palette(class_map, colors=VOC_COLORS):
    image = Image.fromarray(class_map.astype(np.uint8))
    image.putpalette(colors.tobytes())
    return image


def to_shuffled_palette(class_map, class_count):
    order = np.random.default_rng(class_map.sum()).permutation(len(COLORS))
    return to_palette(np.argsort(order)[class_map], COLORS[order])


def to_layer(image, class_map, opacity):
    image.putalpha(Image.fromarray(np.where(class_map > 0, opacity, 0).astype(np.uint8)))
    return image


def to_smallest_mode(class_map, class_count):
    return to_colors(class_map) if class_map.sum() % 2 else to_shuffled_palette(class_map, class_count)


def compress(image, quality):
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return Image.open(buffer)


def downsample(image, resample=Image.Resampling.BOX):
    return image.resize((SIDE, SIDE), resample)


# The file extension, the function of (class map, class count), and the options of `Image.save`.
EXACT_ENCODINGS = {
    "indices": ("png", lambda labels, _: Image.fromarray(labels), {}),
    "indices_from_1": ("png", lambda labels, _: Image.fromarray(labels + 1), {}),
    "indices_rgb": ("png", lambda labels, _: Image.fromarray(labels).convert("RGB"), {}),
    "indices_red_channel": ("png", lambda labels, _: Image.fromarray(np.dstack([labels, labels * 0, labels * 0])), {}),
    "indices_16_bit": ("png", lambda labels, _: Image.fromarray(labels.astype(np.uint16)), {}),
    "indices_int32": ("tif", lambda labels, _: Image.fromarray(labels.astype(np.int32)), {}),
    "indices_float": ("tif", lambda labels, _: Image.fromarray(labels.astype(np.float32)), {}),
    "indices_gif": ("gif", lambda labels, _: Image.fromarray(labels), {}),
    "grays": ("png", to_grays, {}),
    "grays_16_bit": ("png", lambda labels, _: Image.fromarray(labels.astype(np.uint16) * 10000), {}),
    "grays_gif": ("gif", to_grays, {}),
    "grays_layer": ("png", lambda labels, count: to_layer(to_grays(labels, count), labels, 255), {}),
    "colors": ("png", to_colors, {}),
    "colors_bmp": ("bmp", to_colors, {}),
    "colors_gif": ("gif", to_colors, {}),
    "colors_webp": ("webp", to_colors, {"lossless": True}),
    "colors_near": ("png", lambda labels, _: Image.fromarray(np.dstack([labels + 200, labels * 0, labels * 0])), {}),
    "colors_translucent": ("png", lambda labels, _: to_layer(to_colors(labels), labels, 102), {}),
    "colors_opacities": ("png", lambda labels, _: to_layer(to_colors(labels), labels, 255 - labels % 2 * 153), {}),
    "palette_voc": ("png", lambda labels, _: to_palette(labels), {}),
    "palette_voc_gif": ("gif", lambda labels, _: to_palette(labels), {}),
    "palette_transparent": ("png", lambda labels, _: to_palette(labels), {"transparency": 0}),
    "palette_black": ("png", lambda labels, _: to_palette(labels, VOC_COLORS * 0), {}),
    "palette_adaptive": ("png", lambda labels, _: to_colors(labels).convert("P", palette=Image.Palette.ADAPTIVE), {}),
    "palette_shuffled": ("png", to_shuffled_palette, {}),
    "palette_and_colors": ("png", to_smallest_mode, {}),
    "palette_and_indices": (
        "png",
        lambda labels, _: to_palette(labels) if labels.sum() % 2 else Image.fromarray(labels),
        {},
    ),
}
LOSSY_ENCODINGS = {
    "grays_jpeg_95": ("jpg", to_grays, {"quality": 95}),
    "grays_jpeg_75": ("jpg", to_grays, {"quality": 75}),
    "grays_webp": ("webp", to_grays, {"quality": 80}),
    "grays_jpeg_in_png": ("png", lambda labels, count: compress(to_grays(labels, count), 90), {}),
    "grays_blurred": ("png", lambda labels, count: to_grays(labels, count).filter(ImageFilter.GaussianBlur(1)), {}),
    "colors_jpeg_95": ("jpg", to_colors, {"quality": 95}),
    "colors_jpeg_75": ("jpg", to_colors, {"quality": 75}),
    "colors_webp_lossy": ("webp", to_colors, {"quality": 80}),
    "colors_jpeg_in_png": ("png", lambda labels, _: compress(to_colors(labels), 90), {}),
}
# These are drawn at four times the size.
ANTIALIASED_ENCODINGS = {
    "grays_antialiased": ("png", lambda labels, count: downsample(to_grays(labels, count)), {}),
    "colors_antialiased": ("png", lambda labels, _: downsample(to_colors(labels)), {}),
    "colors_antialiased_gif": ("gif", lambda labels, _: downsample(to_colors(labels)), {}),
    "colors_lanczos": ("png", lambda labels, _: downsample(to_colors(labels), Image.Resampling.LANCZOS), {}),
    "layer_antialiased": ("png", lambda labels, _: downsample(to_layer(to_colors(labels), labels, 102)), {}),
}
ENCODINGS = EXACT_ENCODINGS | LOSSY_ENCODINGS | ANTIALIASED_ENCODINGS


def decode_masks(directory, images, extension="png", save_options=None, **options):
    """Save `images`, infer their encoding, and decode them with the encoding after a JSON round trip."""
    paths = [directory / f"{index}.{extension}" for index in range(len(images))]
    for path, image in zip(paths, images, strict=True):
        (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(path, **save_options or {})
    masks = json.loads(json.dumps({path.name: inspect_mask(path) for path in paths}))
    encoding = MaskEncoding.from_json(
        json.loads(json.dumps(infer_mask_encoding(masks, MaskOptions(**options)).to_json()))
    )
    blended_names = encoding.check_masks(masks)
    return encoding, np.stack([encoding.read_class_index_mask(path, path.name in blended_names) for path in paths])


def check_round_trip(directory, encoding_name, seed):
    """Assert that a random data set decodes to its classes. Return False if it is rejected."""
    extension, encode, save_options = ENCODINGS[encoding_name]
    class_count = (2, 3, 5, 7)[seed % 4]
    scale = 4 if encoding_name in ANTIALIASED_ENCODINGS else 1
    class_maps = create_class_maps(np.random.default_rng(seed), class_count, scale)
    try:
        encoding, actual = decode_masks(
            directory, [encode(class_map, class_count) for class_map in class_maps], extension, save_options
        )
    except UserError:
        return False
    expected = np.stack(class_maps)[:, scale // 2 :: scale, scale // 2 :: scale]
    labels = np.unique(expected)
    label_indices = np.zeros(class_count, int)
    label_indices[labels] = [np.bincount(actual[expected == label]).argmax() for label in labels]
    assert label_indices[0] == 0
    assert len(set(label_indices[labels])) == len(labels) == len(np.unique(actual))
    assert len(encoding.classes) in (len(labels), class_count)
    is_wrong = actual != label_indices[expected]
    if encoding_name in EXACT_ENCODINGS:
        assert not is_wrong.any()
    else:
        is_edge = ndimage.maximum_filter(expected, (1, 5, 5)) != ndimage.minimum_filter(expected, (1, 5, 5))
        assert is_wrong.mean() < 0.03
        assert is_wrong[~is_edge].mean() < 0.002
    return True


@pytest.mark.parametrize("encoding_name", ENCODINGS)
def test_encoding_round_trips_random_class_maps(tmp_path, encoding_name):
    decoded_count = sum(check_round_trip(tmp_path, encoding_name, seed) for seed in range(SEED_COUNT))
    assert decoded_count >= SEED_COUNT - 1


@pytest.mark.parametrize(("seed", "is_decoded"), [(7, True), (39, True), (23, False), (167, False), (339, False)])
def test_infer_encoding_decodes_or_rejects_small_jpeg_objects(tmp_path, seed, is_decoded):
    """These seeds have a class without a uniform region: its edge resembles a class, or its color a blend."""
    assert check_round_trip(tmp_path, "colors_jpeg_75", seed) == is_decoded


def create_stripes(values, dtype=np.uint8, background_width=24):
    """Return a mask with a wide stripe of `values[0]` and a stripe of four columns for each other value."""
    widths = [background_width] + [4] * (len(values) - 1)
    return np.repeat(np.array([values] * 16, dtype), widths, axis=1)


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        ([*range(81), 255], {}, [*range(81), IGNORE_INDEX]),
        ([*range(150), 255], {}, [*range(150), IGNORE_INDEX]),
        (np.linspace(0, 255, 10).astype(int).tolist(), {}, range(10)),
        (np.linspace(0, 255, 20).astype(int).tolist(), {}, range(20)),
        ([0, 1, 44, 150, 255], {}, [0, 1, 2, 3, IGNORE_INDEX]),
        ([0, 50, 255], {}, [0, 1, 2]),
        ([0, 1, 255], {}, [0, 1, IGNORE_INDEX]),
        ([0, 1, 255], {"ignore": "none"}, [0, 1, 2]),
        ([0, 1, 3], {}, [0, 1, 3]),
        ([2, 1, 3], {}, [1, 0, 2]),
        ([0, 128, 255], {"ignore": 128}, [0, IGNORE_INDEX, 1]),
        ([0, 1, 2, 255], {"classes": ["background", "object"]}, [0, 1, 1, IGNORE_INDEX]),
        ([0, 253, 254, 255], {}, [0, 1, 2, 3]),
    ],
)
def test_infer_encoding_maps_gray_values(tmp_path, values, options, expected):
    _, actual = decode_masks(tmp_path, [create_stripes(values)], **options)
    assert np.array_equal(actual[0], create_stripes(list(expected)))


@pytest.mark.parametrize(("extension", "mode"), [("png", "P"), ("gif", "P"), ("png", "RGB")])
def test_infer_encoding_ignores_voc_border(tmp_path, extension, mode):
    class_maps = [create_stripes([0, 255, label]) for label in (1, 2)]
    _, actual = decode_masks(tmp_path, [to_palette(labels).convert(mode) for labels in class_maps], extension)
    assert np.array_equal(actual == IGNORE_INDEX, np.stack(class_maps) == 255)
    assert {actual[0, 0, 0], actual[0, 0, -1], actual[1, 0, -1]} == {0, 1, 2}


def test_infer_encoding_merges_binary_spellings(tmp_path):
    expected = create_stripes([0, 1])
    images = [expected, expected * 255, expected > 0, expected.astype(np.uint16) * 65535]
    encoding, actual = decode_masks(tmp_path, images)
    assert encoding.classes == ("background", "foreground")
    assert (actual == expected).all()


@pytest.mark.parametrize("is_antialiased", [False, True])
def test_infer_encoding_keeps_rare_class_with_near_color(tmp_path, is_antialiased):
    class_maps = create_class_maps(np.random.default_rng(0), 2, scale=4)
    resample = Image.Resampling.BOX if is_antialiased else Image.Resampling.NEAREST
    images = [np.array(downsample(to_colors(labels), resample)) for labels in class_maps]
    images[0][-2:, :2] = COLORS[1] + 1
    encoding, actual = decode_masks(tmp_path, images)
    assert encoding.classes == ("0", "#dc143c", "#dd153d")
    assert (actual[0, -2:, :2] == 2).all()
    assert (actual == 2).sum() == 4


def test_infer_encoding_keeps_thin_border_class(tmp_path):
    expected = np.pad(np.pad(np.full((10, 10), 2, np.uint8), 1, constant_values=1), 10)
    _, actual = decode_masks(tmp_path, [to_grays(expected, 3)])
    assert np.array_equal(actual[0], expected)


def test_infer_encoding_keeps_evenly_spaced_thin_classes(tmp_path):
    expected = np.zeros((64, 64), np.uint8)
    expected[:, 20:29] = np.arange(1, 10)
    assert np.array_equal(decode_masks(tmp_path, [to_grays(expected, 10)])[1][0], expected)


def test_infer_encoding_finds_thin_lines_in_jpeg(tmp_path):
    expected = np.eye(SIDE, dtype=np.uint8)
    encoding, actual = decode_masks(tmp_path, [expected * 255], "jpg")
    assert len(encoding.classes) == 2
    assert np.array_equal(actual[0], expected)


@pytest.mark.parametrize("class_count", [3, 40, 150])
def test_infer_encoding_keeps_every_value_of_noise(tmp_path, class_count):
    expected = np.random.default_rng(0).integers(0, class_count, (2, SIDE, SIDE), np.uint8)
    assert np.array_equal(decode_masks(tmp_path, list(expected))[1], expected)


@pytest.mark.parametrize(
    ("images", "extension", "message"),
    [
        ([create_stripes(range(count)) for count in (2, 3, 4)], "png", "instance numbers.*--data.classes"),
        ([create_stripes([0, 5, 80, 255])], "png", "--data.ignore none"),
        ([np.repeat([[0, 1, 2, 255]] * 32, 32, 1).astype(np.uint8)], "jpg", "lossy compression"),
        ([to_colors(create_stripes([0, 1, 1, 1, 3, 3])).convert("P")], "png", "dithered"),
        ([create_stripes([0, 0.5], np.float32)], "tif", "not integers"),
        ([to_palette(create_stripes([0, 1]), colors) for colors in (COLORS, VOC_COLORS)], "png", "--data.palette"),
    ],
)
def test_infer_encoding_rejects_ambiguous_masks(tmp_path, images, extension, message):
    with pytest.raises(UserError, match=message):
        decode_masks(tmp_path, images, extension)
