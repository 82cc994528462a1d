import csv
import json
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from erasing_app import Generation
from erasing_app.datamodules import Hands
from erasing_app.datasets.fingerprint import compute_file_digests
from erasing_app.engine.trained_run import Trained
from erasing_app.errors import UserError

TINY_ARGS = [
    "--data.per_class",
    "10",
    "--data.test_per_class",
    "4",
    "--data.val_size",
    "12",
    "--data.package_size",
    "40",
]
QUIET_ARGS = ["--trainer.enable_progress_bar", "false", "--trainer.accelerator", "cpu"]


def run_fit(cli, preset, run, *flags, steps=4):
    step_args = (
        "--trainer.max_steps",
        steps,
        "--trainer.val_check_interval",
        steps,
        "--trainer.check_val_every_n_epoch=null",
    )
    result = cli("fit", "-c", preset, *TINY_ARGS, *QUIET_ARGS, *step_args, *flags, "--run_dir", run)
    return result.out, json.loads((run / "summary.json").read_text())["test"]


def write_cutouts(directory, count=7):
    """Write discs as RGBA, and bars as an image with a mask. The red value identifies each file."""
    for name in ("bar", "disc"):
        (directory / name).mkdir(parents=True)
    for index in range(count):
        disc = Image.new("RGBA", (50, 50))
        ImageDraw.Draw(disc).ellipse((5, 5, 45, 45), (100 + index, 220, 0, 255))
        disc.save(directory / "disc" / f"{index}.png")
        Image.new("RGB", (60, 50), (200 + index, 220, 0)).save(directory / "bar" / f"{index}.png")
        mask = Image.new("L", (60, 50))
        mask.paste(255, (20, 0, 32, 50))
        mask.save(directory / "bar" / f"{index}_mask.png")
    return directory


def write_backgrounds(directory, count=7):
    """Write constant images. The blue value identifies each file."""
    directory.mkdir()
    for index in range(count):
        Image.new("RGB", (90, 70), (0, 0, 10 + 10 * index)).save(directory / f"{index}.png")
    return directory


@pytest.fixture(scope="module")
def source_directories(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    return {
        "cutouts": write_cutouts(directory / "cutouts"),
        "backgrounds": write_backgrounds(directory / "backgrounds"),
    }


def get_full_batch(samples, seed=0):
    return samples.get_batch(torch.arange(len(samples)), None, torch.Generator().manual_seed(seed))


def test_hands_preset_reports_test_error_and_ignores_root(cli, tmp_path):
    output, scores = run_fit(cli, "hands", tmp_path / "run", "--data.root", tmp_path / "missing")
    assert "60 training, 12 validation and 24 test images, 40x40, 6 classes" in output
    trained = Trained(tmp_path / "run")
    images, labels = get_full_batch(trained.data().splits.test)
    assert scores["error"] == pytest.approx((trained.task(images).argmax(1) != labels).float().mean().item(), abs=1e-4)
    assert not (tmp_path / "missing").exists()


@pytest.mark.parametrize("preset", ["hands", "hands-segmentation"])
def test_paper_presets_keep_hidden_units_active(cli, tmp_path, preset):
    run_fit(cli, preset, tmp_path, "-c", "without/selection", "--model.hold=0.9", steps=200)
    run = Trained(tmp_path)
    hidden = run.task.network[1][:5](run.task.network[0](get_full_batch(run.data().splits.test).images))
    assert (hidden.std(0) > 0.02).float().mean() > 0.3


def test_fast_preset_predicts_images_of_any_aspect_ratio(cli, tmp_path):
    run_fit(cli, "hands-fast", tmp_path / "run", "--data.batch_size", 16, steps=2)
    trained = Trained(tmp_path / "run")
    assert trained.spec.crop is None
    (tmp_path / "new").mkdir()
    inputs = []
    for size, value in (((160, 90), 20), ((30, 70), 230)):
        Image.new("RGB", size, (value,) * 3).save(tmp_path / "new" / f"{size[0]}.png")
        inputs.append(torch.full((trained.spec.channels, *trained.spec.size), value, dtype=torch.uint8))
    cli("predict", "--ckpt_path", tmp_path / "run", "--images", tmp_path / "new", "--out", tmp_path / "labels.csv")
    rows = list(csv.DictReader((tmp_path / "labels.csv").read_text("utf-8-sig").splitlines()))
    confidences, labels = trained.task.probabilities(trained.task(torch.stack(inputs))).max(1)
    assert [int(row["label"]) for row in rows] == labels.tolist()
    assert [float(row["confidence"]) for row in rows] == pytest.approx(confidences.tolist(), abs=1e-4)


def test_segmentation_preset_reports_scores_of_predicted_masks(cli, tmp_path):
    _, scores = run_fit(cli, "hands-segmentation", tmp_path, steps=20)
    trained = Trained(tmp_path)
    images, masks = get_full_batch(trained.data().splits.test)
    predicted = (trained.task(images)[:, 0] > 0).numpy()
    target = masks.numpy() == 1
    true_positive_count = (predicted & target).sum()
    expected = (
        true_positive_count / predicted.sum(),
        true_positive_count / target.sum(),
        2 * true_positive_count / (predicted.sum() + target.sum()),
        true_positive_count / (predicted | target).sum(),
    )
    assert [scores[name] for name in ("precision", "recall", "f1", "iou")] == pytest.approx(expected, abs=1e-3)
    assert (tmp_path / "masks.png").exists()


def test_classifier_learns_custom_cutouts(cli, source_directories, tmp_path):
    data_args = "--data.cutouts", source_directories["cutouts"], "--data.backgrounds", source_directories["backgrounds"]
    output, scores = run_fit(cli, "hands", tmp_path, *data_args, steps=60)
    assert "14 cutouts" in output
    assert Trained(tmp_path).spec.classes == ("bar", "disc")
    assert scores["error"] == 0


def test_unet_learns_masks_of_custom_cutouts(cli, source_directories, tmp_path):
    data_args = (
        "--data.cutouts",
        source_directories["cutouts"] / "disc",
        "--data.backgrounds",
        source_directories["backgrounds"],
        "--data.size",
        16,
    )
    model_args = "--model.arch=unet", "--model.loss=cross-entropy", "--model.optimizer=adamw", "--model.lr=0.03"
    _, scores = run_fit(
        cli, "hands-segmentation", tmp_path, *data_args, *model_args, "-c", "without/selection", steps=30
    )
    assert scores["iou"] > 0.85


def test_hands_assigns_each_file_to_exactly_one_split(source_directories):
    splits = Hands(**source_directories, grey=False, per_class=40, test_per_class=5).splits
    images = [get_full_batch(split).images for split in splits[:3]]
    for channel, position, file_count in ((0, 20, 14), (2, 0, 7)):
        colors = [set(part[:, channel, position, position].tolist()) for part in images]
        assert sum(map(len, colors)) == len(set.union(*colors)) == file_count


def test_hands_keeps_near_duplicate_cutouts_in_one_split(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(8):
        texture = Image.fromarray(rng.integers(200, size=(6, 6), dtype=np.uint8))
        texture = texture.resize((64, 64), Image.Resampling.BICUBIC)
        for variant_index, variant in enumerate(
            [texture, texture.point(lambda value: value + 5), texture.resize((57, 57))]
        ):
            cutout = ImageOps.expand(variant.convert("RGBA"), 1)
            cutout.save(tmp_path / f"{index}-{variant_index}.png")
    datamodule = Hands(cutouts=tmp_path, masks=True, per_class=1, test_per_class=1, val_size=1)
    assert "near-duplicates" not in datamodule.format_summary()
    paths = sorted(tmp_path.iterdir())
    digests = compute_file_digests(tmp_path, [path.name for path in paths])
    source_by_digest = {digest: path.name[0] for digest, path in zip(digests, paths, strict=True)}
    for keys in datamodule.conventions["cutouts_splits"].values():
        assert set(Counter(source_by_digest[digest] for digest, _ in keys).values()) == {3}


def test_hands_warns_if_near_duplicates_cannot_be_separated(source_directories):
    summary = Hands(cutouts=source_directories["cutouts"], per_class=1, test_per_class=1).format_summary()
    assert "the 7 cutout(s) of disc form only 1 group(s) of near-duplicates" in summary


def test_hands_requires_flag_to_reuse_files(tmp_path):
    settings = {"cutouts": write_cutouts(tmp_path / "one", count=1), "per_class": 4, "test_per_class": 2}
    with pytest.raises(UserError, match=r"only 1 distinct cutout\(s\) of bar.*--data\.reuse_files"):
        Hands(**settings).format_summary()
    assert len(Hands(**settings, reuse_files=True).splits.test) == 4


def test_hands_splits_are_disjoint_and_generation_changes_only_training_backgrounds():
    options = {"masks": True, "per_class": 5, "test_per_class": 5, "val_size": 30}
    without_generation = Hands(**options).splits
    with_generation = Hands(**options, generation=Generation()).splits
    assert len(torch.cat([get_full_batch(split).targets for split in without_generation[:3]]).unique(dim=0)) == 90
    assert torch.equal(
        get_full_batch(without_generation.train, 0).images, get_full_batch(without_generation.train, 1).images
    )
    assert not torch.equal(
        get_full_batch(with_generation.train, 0).images, get_full_batch(with_generation.train, 1).images
    )
    assert torch.equal(get_full_batch(without_generation.train).targets, get_full_batch(with_generation.train).targets)
    assert torch.equal(get_full_batch(without_generation.test).images, get_full_batch(with_generation.test).images)


def test_hands_spec_does_not_advance_global_rng():
    before = torch.get_rng_state()
    assert Hands(per_class=2, test_per_class=1, generation=Generation()).spec.channels == 1
    assert torch.equal(torch.get_rng_state(), before)


def test_stretched_makes_hands_narrower():
    def measure_median_width(stretched):
        masks = get_full_batch(
            Hands(masks=True, per_class=30, test_per_class=1, stretched=stretched).splits.train
        ).targets
        return np.median(masks.any(1).sum(1))

    assert measure_median_width(1.0) < 0.9 * measure_median_width(0.0)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data.cutouts", "missing"], "is not a directory"),
        (["--data.backgrounds", "missing"], "does not exist"),
        (["--data.cutouts", "{cutouts}/disc"], "only one class"),
        (["--data.fill", "[0.9, 0.5]"], "--data.fill"),
    ],
)
def test_hands_rejects_invalid_settings_before_training(cli, source_directories, tmp_path, flags, message):
    flags = [flag.format(**source_directories) for flag in flags]
    assert message in cli("fit", "-c", "hands", *TINY_ARGS, *flags, "--run_dir", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()
