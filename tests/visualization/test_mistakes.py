"""The captions of mistakes.png."""

import re

import numpy as np
import torch
from PIL import Image

from erasing_app.datamodules import base
from erasing_app.visualization import mistakes
from tests.helpers.runs import read_csv_rows


def test_misclassification_grid_names_classes_confidence_and_file(cli, tmp_path, monkeypatch):
    root = tmp_path / "data"
    rng = np.random.default_rng(0)
    for index in range(30):
        path = root / ("train" if index < 12 else "test") / ("plastic", "trash", "glass")[index % 3] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(path)
    grids = []
    monkeypatch.setattr(mistakes, "save_image_grid", lambda sections, *args, **kwargs: grids.extend(sections.values()))
    monkeypatch.setattr(base, "get_inference_batch_size", lambda *args: 4)
    flags = ["--model.arch=resnet-20", "--model.pretrained=false", "--data.size=16", "--data.crop=stretch"]
    flags += ["--data.val_size=0", "--data.batch_size=4", "--data.num_workers=0", "--trainer.val_check_interval=2"]
    cli("fit", "-c", "folder", *flags, "--trainer.max_steps=2", "--data.root", root, "--run_dir", tmp_path / "run")
    cli("predict", "--ckpt_path", tmp_path / "run", "--images", root / "test", "--out", tmp_path / "labels.csv")

    expected = {}
    for row in read_csv_rows(tmp_path / "labels.csv"):
        name = row["path"].removeprefix(f"{root}/")
        if (true_class := name.split("/")[1]) != row["label"]:
            expected[name] = (true_class, row["label"], float(row["confidence"]))
    [(images, captions)] = grids
    assert len(captions) == len(expected) > 0
    for image, caption in zip(images, captions, strict=True):
        *classes, percentage, name = re.fullmatch(r"true: (\w+), predicted: (\w+) \((\d+)%\)\n(.+)", caption).groups()
        assert tuple(classes) == expected[name][:2]
        assert abs(int(percentage) - 100 * expected[name][2]) < 0.51
        assert torch.equal(image.permute(1, 2, 0), torch.tensor(np.asarray(Image.open(root / name))))
