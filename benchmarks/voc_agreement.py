"""Our AP against the evaluator of Padilla et al. (2021), on its 100 VOC images and a real detector's output.

    python benchmarks/voc_agreement.py CLONE_OF_rafaelpadilla/review_object_detection_metrics

That evaluator knows nothing of difficult objects, so here they count on both sides. Ours reads the images and XML
files as `fit` does, and scores on the letterboxed image; the reference gets the numbers in the files.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock
from xml.etree import ElementTree

import numpy as np
import torch

from erasing_app.datamodules import VOC
from erasing_app.datasets.preprocessing import compute_letterbox_region
from erasing_app.occlusion.scorers.detection import DetectionScorer
from erasing_app.structures import boxes


def read_detections(database: Path, stem: str) -> list[tuple[str, float, list[float]]]:
    names = (database / "voc.names").read_text().split()
    file = database / f"dets/abs_xyx2y2/{stem}.txt"
    rows = [line.split() for line in file.read_text().splitlines() if line.strip()] if file.exists() else []
    return [(names[int(label)], float(confidence), [*map(float, corners)]) for label, confidence, *corners in rows]


def compute_project_ap(database: Path) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as directory:
        for part in ("images", "gts/pascalvoc_format"):
            shutil.copytree(database / part, directory, dirs_exist_ok=True)
        data = VOC(root=Path(directory), val_size=0)
        entries = data.index.entries
        scorer = DetectionScorer(data.classes, 100)
        targets = data.create_dataset("test", entries).get_batch(torch.arange(len(entries))).targets
    targets[..., boxes.ATTRIBUTE_COLUMN] = 0
    predictions = []
    for entry in entries:
        detections = read_detections(database, Path(entry.name).stem)
        rows = torch.tensor(
            [[*box, data.classes.index(name), confidence] for name, confidence, box in detections]
        ).view(-1, 6)
        top, left, height, width = compute_letterbox_region(entry.size, data.spec)
        rows[:, :2] -= 1
        predictions.append(
            boxes.pad_boxes(
                boxes.scale_and_translate_boxes(rows, left, top, width / entry.size[1], height / entry.size[0]), 100
            )
        )
    statistics = scorer.compute_sample_statistics(torch.stack(predictions).numpy(), targets.numpy())
    print(f"{len(entries)} images, {(targets[..., boxes.LABEL_COLUMN] >= 0).sum()} objects")
    return dict(
        zip(
            data.classes, scorer.compute_average_precisions(statistics, np.ones((len(entries), 1)))[..., 0], strict=True
        )
    )


def compute_reference_ap(clone: Path, database: Path) -> dict[str, np.ndarray]:
    sys.path.insert(0, str(clone))
    sys.modules.update(dict.fromkeys(("PyQt5", "pandas"), MagicMock()))  # for its windows and tables
    from src.bounding_box import BoundingBox
    from src.evaluators.pascal_voc_evaluator import get_pascalvoc_metrics
    from src.utils.enumerators import BBFormat, BBType, MethodAveragePrecision

    targets = []
    detections = []
    corners = {"format": BBFormat.XYX2Y2}
    for xml in sorted(database.glob("gts/pascalvoc_format/*.xml")):
        for element in ElementTree.parse(xml).findall("object"):
            box = [float(element.findtext(f"bndbox/{tag}")) for tag in ("xmin", "ymin", "xmax", "ymax")]
            targets.append(BoundingBox(xml.stem, element.findtext("name"), box, **corners))
        for name, confidence, box in read_detections(database, xml.stem):
            detections.append(
                BoundingBox(xml.stem, name, box, bb_type=BBType.DETECTED, confidence=confidence, **corners)
            )
    rules = MethodAveragePrecision.ELEVEN_POINT_INTERPOLATION, MethodAveragePrecision.EVERY_POINT_INTERPOLATION
    results = [get_pascalvoc_metrics(targets, detections, 0.5, rule)["per_class"] for rule in rules]
    return {name: np.array([result[name]["AP"] for result in results]) for name in results[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clone", type=Path)
    clone = parser.parse_args().clone
    actual = compute_project_ap(clone / "data/database")
    reference = compute_reference_ap(clone, clone / "data/database")
    for name, precisions in (("ours", actual), ("reference", reference)):
        print("{}: 11-point mAP {:.6f}, all-point {:.6f}".format(name, *np.mean(list(precisions.values()), 0)))
    print(
        f"Largest difference in a class's AP: {max(abs(actual[name] - reference[name]).max() for name in actual):.1e}"
    )


if __name__ == "__main__":
    main()
