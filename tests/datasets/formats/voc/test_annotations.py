import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from erasing_app.datamodules import VOC
from erasing_app.errors import UserError
from erasing_app.structures.boxes import select_ground_truth_boxes
from tests.helpers.annotation_writers import format_voc_annotation, write_detection_dataset, write_detection_sample


def create_datamodule(root, **settings):
    return VOC(root=root, **{"shorter": 64, "size": 96, "val_size": 0} | settings)


@pytest.fixture(scope="module")
def voc_root(tmp_path_factory):
    return write_detection_dataset(tmp_path_factory.mktemp("scenes"))


def assert_boxes_match_pixels(batch):
    for image, boxes in zip(*batch, strict=True):
        for *corners, label, _ in select_ground_truth_boxes(boxes).tolist():
            rows, columns = (image[0 if label else 2] > 140).nonzero().T
            pixel_bounds = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
            assert corners == pytest.approx([int(x) for x in pixel_bounds], abs=1)


@given(st.integers(0, 2**31), st.integers(40, 150), st.integers(60, 160), st.sampled_from([0.3, 1.0]))
def test_voc_boxes_follow_crops_resizes_and_flips(voc_root, seed, shorter, size, crop):
    data = create_datamodule(
        voc_root, shorter=shorter, size=size, smallest_crop=crop, flip=True, batch_size=4, package_size=4
    )
    data.seed = seed
    assert_boxes_match_pixels(next(iter(data.create_package_loader())))


@pytest.mark.parametrize(
    ("image_template", "xml"),
    [
        ("{split}/{n}.png", "{split}/{n}.xml"),
        ("export/v1/{split}/images/{n}.PNG", "export/v1/{split}/labels/{n}.XML"),
        ("images/{split}/{n}.png", "annotations/{split}/{n}.png.xml"),
        ("{split}/{n}.png", "Annotations/{n}.xml"),
    ],
)
def test_voc_reads_directory_layouts(tmp_path, image_template, xml):
    for number in range(6):
        write_detection_sample(
            *(
                tmp_path / template.format(split="train" if number < 4 else "test", n=number)
                for template in (image_template, xml)
            ),
            number,
        )
    train, _, test, classes = create_datamodule(tmp_path).splits
    assert (len(train), len(test), classes) == (4, 2, ("blue", "red"))
    assert_boxes_match_pixels(test.get_batch(torch.arange(2)))


def test_voc_reads_official_layout(tmp_path):
    names_by_list = {
        "a/VOCdevkit/VOC2007/trainval": "123",
        "b/VOCdevkit/VOC2007/test": "45",
        "VOCdevkit/VOC2012/trainval": "67",
    }
    for list_path, names in names_by_list.items():
        directory = (tmp_path / list_path).parent
        subset = list_path.rpartition("/")[2]
        for name in names:
            write_detection_sample(
                directory / f"JPEGImages/{name}.jpg", directory / f"Annotations/{name}.xml", int(name)
            )
            write_detection_sample(directory / f"SegmentationClass/{name}.png", tmp_path / "other.xml", 9)
        (directory / "ImageSets/Main").mkdir(parents=True)
        (directory / f"ImageSets/Main/{subset}.txt").write_text("\r\n".join(names) + "\r\n\r\n")
    assert [len(create_datamodule(tmp_path, years=years).splits.train) for years in ([2007], [2007, 2012])] == [3, 5]
    assert [entry.name[-5] for entry in create_datamodule(tmp_path).index.get_entries("test")] == ["4", "5"]
    with pytest.raises(UserError, match=r"lacks VOC2007/ImageSets/Main/test\.txt"):
        _ = create_datamodule(tmp_path / "a").splits


def index_annotation(tmp_path, xml, encoding="utf-8"):
    write_detection_dataset(tmp_path, 2, 1)
    Image.new("RGB", (100, 50)).save(tmp_path / "train/x.png")
    (tmp_path / "train/x.xml").write_text(xml, encoding)
    data = create_datamodule(tmp_path)
    return data.format_summary(), data._annotations[1].get("train/x.png")


PART_XML = "<part><name>hand</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>"
VALID_XML = format_voc_annotation([("café", 11, 6, 50, 25)])


@pytest.mark.parametrize(
    ("xml", "encoding"),
    [
        (VALID_XML, "utf-8-sig"),
        (VALID_XML, "utf-16"),
        ('<?xml version="1.0" encoding="ISO-8859-1"?>' + VALID_XML, "latin-1"),
        (VALID_XML.replace("<annotation>", '<annotation xmlns="urn:x">'), "utf-8"),
        (VALID_XML.replace("<name>", PART_XML + "<name>"), "utf-8"),
        (format_voc_annotation([("\n cafe\u0301 ", " 11.0", "6.000", "5e1", "25\n", "Unspecified")], (0, 0)), "utf-8"),
        (format_voc_annotation([("café", 11, 6, 50, 25, "false")], ("100.0", 50)), "utf-8"),
    ],
)
def test_voc_reads_xml_variants(tmp_path, xml, encoding):
    assert index_annotation(tmp_path, xml, encoding)[1] == [("café", (0.1, 0.1, 0.5, 0.5), False)]


def test_preview_reports_untrained_classes_and_unpaired_images(cli, tmp_path):
    index_annotation(tmp_path, format_voc_annotation([("pink", 11, 6, 50, 25, 1)]))
    write_detection_sample(tmp_path / "train/lone.png", tmp_path / "lone.txt", 7)
    flags = ["--model.arch=test_resnet", "--data.val_size=0", "--data.root", tmp_path, "--out", tmp_path / "p.png"]
    output = cli("preview", "-c", "voc-fast", *flags, "--count", 2).out
    assert all(message in output for message in ("will be 0: pink.", "lone.png: an image with no"))


def test_voc_keeps_image_without_objects(tmp_path):
    assert index_annotation(tmp_path, format_voc_annotation([]))[1] == []


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (
            format_voc_annotation([("cat", 10, 5, 9, 25)]),
            "a box is empty, as its corners are swapped: 'cat' from (10, 5)",
        ),
        (format_voc_annotation([("cat", 0.1, 0.1, 0.5, 0.5)]), "a box is empty"),
        (format_voc_annotation([("cat", 120, 5, 150, 25)]), "a box is outside its image: 'cat' from (120, 5)"),
        (
            format_voc_annotation([("cat", 1, 5, 50, 25)], (200, 100)),
            "its size is wrong: 200x100, and the image is 100x50",
        ),
        (format_voc_annotation([("cat", "1,5", 5, 50, 25)]), "unreadable: <xmin> of 'cat' is '1,5'"),
        (format_voc_annotation([("cat", 1, 5, "nan", 25)]), "unreadable: <xmax> of 'cat' is 'nan'"),
        (VALID_XML[:-9], "unreadable: unclosed token"),
    ],
)
def test_voc_skips_and_names_invalid_annotations(tmp_path, xml, message):
    description, objects = index_annotation(tmp_path, xml)
    assert f"train/x.xml: {message}" in description
    assert objects is None


def test_voc_clips_and_names_out_of_bounds_box(tmp_path):
    description, objects = index_annotation(tmp_path, format_voc_annotation([("cat", -8, 6, 130, 25, 1)]))
    assert "train/x.xml: 'cat' from (-8, 6) to (130, 25)" in description
    assert objects == [("cat", (0, 0.1, 1, 0.5), True)]


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_voc_rotates_stored_boxes_with_image(tmp_path, orientation):
    write_detection_dataset(tmp_path, 2, 0)
    write_detection_sample(path := tmp_path / "test/x.png", tmp_path / "test/x.xml", 4)
    exif = Image.Exif()
    pixels = np.array(Image.open(path))
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(path, exif=exif)
    assert_boxes_match_pixels(create_datamodule(tmp_path).splits.test.get_batch(torch.arange(1)))


@pytest.mark.parametrize(
    ("label", "message"),
    [("labels/a.txt", "YOLO labels, which are not supported yet"), ("instances.json", "COCO"), ("x.md", "an XML file")],
)
def test_fit_names_unsupported_annotation_formats(cli, tmp_path, label, message):
    write_detection_sample(tmp_path / "images/a.jpg", tmp_path / label, 0)
    assert message in cli("fit", "-c", "voc-fast", "--data.root", tmp_path, "--run_dir", tmp_path / "r", status=2).err
