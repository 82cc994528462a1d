import io
import json
import tarfile
from contextlib import suppress

import numpy as np
import pytest
import timm
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.io import savemat

from erasing_app.datamodules import ImageNet, recorded
from erasing_app.datasets.formats.imagenet.index import index_imagenet
from erasing_app.datasets.formats.imagenet.validation_labels import parse_imagenet_validation_labels
from erasing_app.datasets.preprocessing import read_network_input
from erasing_app.engine import Trained
from erasing_app.engine.pretrained_model import open_run_or_pretrained_model
from erasing_app.errors import UserError
from erasing_app.transforms.geometry.resized_crop import ResizedCropSampler
from tests.helpers.dataset_writers import write_class_directories
from tests.helpers.image_runs import TINY_ARGS

WNIDS = ["n01440764", "n01443537", "n01484850", "n01491361", "n01494475", "n01496331"]
LABELS = [3, 0, 5, 1, 1, 4, 2]
STEMS = [f"ILSVRC2012_val_{number:08}" for number in range(1, 8)]


@pytest.fixture
def root(tmp_path):
    """An ImageNet directory with a flat validation directory and no label file."""
    root = write_class_directories(tmp_path / "imagenet" / "train", WNIDS, 24, extension=".JPEG").parent
    (root / "val").mkdir()
    for stem in STEMS:
        Image.new("RGB", (40, 30)).save(root / "val" / f"{stem}.JPEG")
    return root


def write_devkit(root):
    """Write a devkit whose class numbers are in the reverse of the directory order."""
    order = WNIDS[::-1]
    meta = io.BytesIO()
    synsets = np.array(list(enumerate(order, 1)), [("ILSVRC2012_ID", object), ("WNID", object)])
    savemat(meta, {"synsets": synsets})
    ground_truth = "".join(f"{order.index(WNIDS[label]) + 1}\n" for label in LABELS).encode()
    with tarfile.open(root / "ILSVRC2012_devkit_t12.tar.gz", "w:gz") as archive:
        for name, data in {"meta.mat": meta.getvalue(), "ILSVRC2012_validation_ground_truth.txt": ground_truth}.items():
            member = tarfile.TarInfo(f"ILSVRC2012_devkit_t12/data/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def write_kaggle_labels(root):
    lines = [f"{stem},{WNIDS[label]} 1 2 3 4" for stem, label in zip(STEMS, LABELS, strict=True)]
    (root / "LOC_val_solution.csv").write_text("\r\n".join(["ImageId,PredictionString", *lines[::-1]]))


def write_caffe_labels(root):
    (root / "val.txt").write_text("".join(f"{stem}.JPEG {label}\n" for stem, label in zip(STEMS, LABELS, strict=True)))


@pytest.mark.parametrize("write", [write_devkit, write_kaggle_labels, write_caffe_labels])
def test_index_imagenet_reads_each_label_format(root, write):
    with pytest.raises(UserError, match="no labels"):
        index_imagenet(root)
    write(root)
    assert index_imagenet(root)[1].labels.tolist() == LABELS


@given(st.binary(max_size=60) | st.text("0123 ,\nab.", max_size=30).map(str.encode))
def test_parse_labels_raises_only_user_error(data):
    with suppress(UserError):
        assert len(parse_imagenet_validation_labels(data, "val.txt", ["a.JPEG", "b.JPEG"], dict(enumerate(WNIDS)))) == 2


@given(
    labels=st.lists(st.integers(0, 5), min_size=len(STEMS), max_size=len(STEMS)),
    order=st.permutations(range(len(STEMS))),
    template=st.sampled_from(["{stem}.JPEG {label}", "val/{stem},{wnid}", "{wnid}\t{stem}", "{label}", "{wnid}"]),
    newline=st.sampled_from(["\n", "\r\n"]),
)
def test_parse_labels_reads_valid_files(labels, order, template, newline):
    indices = order if "{stem}" in template else sorted(order)
    lines = [template.format(stem=STEMS[index], label=labels[index], wnid=WNIDS[labels[index]]) for index in indices]
    image_names = [f"{stem}.JPEG" for stem in STEMS]
    actual = parse_imagenet_validation_labels(
        newline.join(lines).encode(), "val.txt", image_names, dict(enumerate(WNIDS))
    )
    assert actual == [WNIDS[label] for label in labels]


def test_index_imagenet_detects_new_file_and_holds_out_images(root):
    write_caffe_labels(root)
    assert len(index_imagenet(root)[0].names) == 24
    (root / "train" / WNIDS[2] / "new.JPEG").touch()
    train, val, _, _ = ImageNet(root=root, val_size=5).splits
    assert (len(train), len(val), len({*train.names, *val.names})) == (20, 5, 25)
    assert all(name.startswith(WNIDS[label]) for name, label in zip(val.names, val.targets, strict=True))


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_imagenet_preset_trains_and_names_damaged_file(cli, root, tmp_path, device):
    write_devkit(root)
    command = ["fit", "-c", "imagenet", *TINY_ARGS, "--data.root", root, "--trainer.accelerator", device]
    command += ["--trainer.max_epochs", 1, "--data.package_size", 8, "--data.num_workers", 1]
    cli(*command, "--run_dir", tmp_path / "run")
    scores = json.loads((tmp_path / "run" / "summary.json").read_text())["test"]
    trained = Trained(tmp_path / "run")
    images, targets = trained.data().splits.test.get_batch(torch.arange(len(LABELS)))
    ranking = trained.task(images).argsort(1, descending=True)
    for key, count in (("error", 1), ("top5_error", 5)):
        is_correct = (ranking[:, :count] == targets[:, None]).any(1)
        assert scores[key] == pytest.approx(1 - is_correct.float().mean().item())
    damaged = next((root / "train" / WNIDS[0]).iterdir())
    damaged.write_bytes(damaged.read_bytes()[:-200])
    error = cli(*command, "--run_dir", tmp_path / "again", status=2).err
    assert error.startswith(f"erasing-app: Cannot read the image {damaged}")


def test_resized_crop_sampler_matches_torchvision_distribution():
    from torchvision.transforms import RandomResizedCrop

    torch.manual_seed(0)
    crops = ResizedCropSampler(0.08)
    sides = np.array([300, 500] * 2)
    actual = np.array(
        [crops.compute_crop_box(parameters, 300, 500) for parameters in crops.sample_parameters(2000, None)]
    )
    image = torch.empty(1, 300, 500)
    expected = np.array([RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(2000)]) / sides
    assert np.allclose(np.quantile(actual, [0.2, 0.5, 0.8], 0), np.quantile(expected, [0.2, 0.5, 0.8], 0), atol=0.04)


def test_pretrained_model_matches_timm_pipeline(tmp_path):
    name = "resnet18.a1_in1k"
    try:
        reference = timm.create_model(name, pretrained=True).eval()
    except OSError as error:
        pytest.skip(f"The weights of {name} are not cached and cannot be downloaded: {error}")
    directory = write_class_directories(tmp_path, WNIDS[1::3], 2, (3, 301, 417))
    model = open_run_or_pretrained_model(name)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(reference))
    paths = sorted(directory.glob("*/*"))
    images, labels = model.data(directory).splits.test.get_batch(torch.arange(2))
    assert labels.tolist() == [1, 4]
    assert torch.equal(images[0], read_network_input(paths[0], model.spec)[0])
    with torch.no_grad():
        expected = reference(torch.stack([transform(Image.open(path)) for path in paths]))
        assert torch.allclose(model.task(images), expected, atol=0.02)


def test_fingerprint_of_large_dataset_reads_few_files_of_each_split(tmp_path, monkeypatch):
    for split, count in (("train", 40), ("val", 20)):
        write_class_directories(tmp_path / split, ("n00000001", "n00000002"), count)
    read_counts = []
    monkeypatch.setattr(recorded, "MAX_HASHED_FILES", 30)
    monkeypatch.setattr(recorded, "FINGERPRINT_FILE_COUNT", 4)
    monkeypatch.setattr(recorded, "compute_file_digests", lambda root, names: read_counts.append(len(names)) or [])
    assert ImageNet(root=tmp_path).data_record.fingerprint
    assert read_counts == [4, 4]
