"""What a user would write in place of each command: our presets' networks from timm's and torchvision's stock parts.

    python benchmarks/stock.py TASK COMMAND DATA RUN [--steps N] [--images DIR]

It shares no code with the package, and does only what the result needs: it validates nothing and writes no page.
"""

import argparse
import csv
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset
from torchvision import models, ops, tv_tensors, utils
from torchvision.transforms import v2

MOBILENET = "mobilenetv3_large_100.ra_in1k"
RESNET = "resnet18.tv_in1k"
FLOAT_CONVERSIONS = [
    v2.ToImage(),
    v2.ToDtype(torch.float32, True),
    v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
]
LEVELS = (0.2, 0.5)


class ClassificationScript:
    """Classification. The other tasks override what differs."""

    batch_size = 32
    test_batch_size = 32
    directories = ("train", "test")
    training_transforms = (v2.RandomResizedCrop(224, (0.5, 1)),)
    evaluation_transforms = (v2.Resize(256, Image.BICUBIC), v2.CenterCrop(224))
    frozen = ("conv_stem", "bn1", "blocks.0", "blocks.1", "blocks.2")

    def build_network(self, pretrained: bool) -> nn.Module:
        return self.freeze_layers(timm.create_model(MOBILENET, pretrained, num_classes=10))

    def freeze_layers(self, network: nn.Module) -> nn.Module:
        for name, layer in network.named_modules():
            if name.startswith(self.frozen):
                layer.requires_grad_(False).eval()
        return network

    def read_target(self, file: Path, image: Image.Image) -> Any:
        return int(file.parent.name)

    def list_files(self, directory: Path) -> list[Path]:
        return sorted(file for file in directory.rglob("*.*") if file.suffix != ".xml" and "_mask" not in file.name)

    def compute_loss(self, network: nn.Module, images: tuple[Tensor, ...], targets: tuple[Any, ...]) -> Tensor:
        return F.cross_entropy(network(torch.stack(images)), torch.utils.data.default_collate(targets))

    def predict_batch(self, network: nn.Module, images: tuple[Tensor, ...]) -> Any:
        return network(torch.stack(images)).argmax(1)

    def compute_score(self, network: nn.Module, root: Path, level: float = 0.0) -> float:
        predictions, targets = self.predict_directory(network, root / "test", level)
        return (torch.stack(predictions) == torch.utils.data.default_collate(targets)).float().mean().item()

    def write_predictions(self, network: nn.Module, directory: Path, root: Path, out: Path) -> None:
        with (out / "labels.csv").open("w") as file:
            csv.writer(file).writerows(
                zip(self.list_files(directory), self.predict_directory(network, directory, None)[0], strict=True)
            )

    @torch.inference_mode()
    def predict_directory(
        self, network: nn.Module, directory: Path, level: float | None
    ) -> tuple[list[Any], list[Any]]:
        """Return the predictions at occlusion `level`, and the targets unless `level` is None."""
        occluders = [v2.RandomErasing(1, (level, level), value="random")] if level else []
        predictions = []
        all_targets = []
        for images, targets in self.create_loader(
            directory, [*self.evaluation_transforms, *FLOAT_CONVERSIONS, *occluders], False, level is not None
        ):
            predictions += self.predict_batch(network.eval(), images)
            all_targets += targets
        return predictions, all_targets

    def create_loader(self, directory: Path, steps: list[Any], training: bool, labeled: bool = True) -> DataLoader:
        data = ImageDataset(self, self.list_files(directory), v2.Compose(steps), labeled)
        return DataLoader(
            data, self.batch_size if training else self.test_batch_size, training, collate_fn=collate_samples
        )

    def iterate_batches(self, root: Path) -> Any:
        steps = [
            *self.training_transforms,
            v2.RandomHorizontalFlip(),
            *FLOAT_CONVERSIONS,
            v2.RandomErasing(value="random"),
        ]
        return chain.from_iterable(repeat(self.create_loader(root / self.directories[0], steps, True)))


class ImageDataset(Dataset):
    def __init__(self, script: ClassificationScript, files: list[Path], transform: v2.Compose, labeled: bool) -> None:
        self.script = script
        self.files = files
        self.transform = transform
        self.labeled = labeled

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        image = Image.open(self.files[index]).convert("RGB")
        return self.transform(image, self.script.read_target(self.files[index], image) if self.labeled else 0)


def collate_samples(samples: list[tuple[Tensor, Any]]) -> tuple[tuple[Any, ...], ...]:
    return tuple(zip(*samples, strict=True))


class SegmentationModel(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Conv2d(48, 2, 1)
        counts = encoder.feature_info.channels()[:0:-1]
        self.lateral_convs = nn.ModuleList(ops.Conv2dNormActivation(count, 48, 1) for count in counts)
        self.output_convs = nn.ModuleList(ops.Conv2dNormActivation(48, 48) for _ in counts[1:])

    def forward(self, images: Tensor) -> Tensor:
        x, *finer = (
            side(features) for side, features in zip(self.lateral_convs, self.encoder(images)[::-1], strict=False)
        )
        for blend, detail in zip(self.output_convs, finer, strict=True):
            x = blend(detail + F.interpolate(x, detail.shape[2:], mode="bilinear"))
        return F.interpolate(self.head(x), images.shape[2:], mode="bilinear")


class SegmentationScript(ClassificationScript):
    batch_size = 8
    test_batch_size = 8
    frozen = ClassificationScript.frozen[:4]
    training_transforms = (v2.RandomResizedCrop(288, (0.4, 1)),)
    evaluation_transforms = (v2.Resize((288, 288)),)

    def build_network(self, pretrained: bool) -> nn.Module:
        return SegmentationModel(self.freeze_layers(timm.create_model(MOBILENET, pretrained, features_only=True)))

    def read_target(self, file: Path, image: Image.Image) -> Tensor:
        return tv_tensors.Mask(np.array(Image.open(file.with_stem(f"{file.stem}_mask"))) > 0, dtype=torch.int64)

    def write_predictions(self, network: nn.Module, directory: Path, root: Path, out: Path) -> None:
        for file, mask in zip(
            self.list_files(directory), self.predict_directory(network, directory, None)[0], strict=True
        ):
            Image.fromarray(255 * mask.byte().numpy()).resize(Image.open(file).size, Image.NEAREST).save(
                out / file.name
            )


class DetectionScript(ClassificationScript):
    batch_size = 4
    test_batch_size = 1
    training_transforms = ()
    evaluation_transforms = ()
    frozen = ("conv1", "bn1", "layer1")

    def build_network(self, pretrained: bool) -> nn.Module:
        detection = models.detection
        body = self.freeze_layers(timm.create_model(RESNET, pretrained))
        stages = {f"layer{index}": str(index) for index in (2, 3, 4)}
        backbone = detection.backbone_utils.BackboneWithFPN(body.eval(), stages, [128, 256, 512], 96)
        backbone.fpn.extra_blocks = None
        sizes = ((16, 32, 48), (64, 96, 128), (192, 256, 384))
        return detection.FasterRCNN(
            backbone, min_size=288, max_size=448, image_mean=[0] * 3, image_std=[1] * 3,
            rpn_anchor_generator=detection.rpn.AnchorGenerator(sizes, ((0.5, 1, 2),) * 3),
            rpn_pre_nms_top_n_train=600, rpn_pre_nms_top_n_test=300,
            rpn_post_nms_top_n_train=300, rpn_post_nms_top_n_test=150, box_batch_size_per_image=64,
            box_roi_pool=ops.MultiScaleRoIAlign(list(stages.values()), 7, 2),
            box_head=detection.faster_rcnn.TwoMLPHead(96 * 49, 512),
            box_predictor=detection.faster_rcnn.FastRCNNPredictor(512, 2),
        )  # fmt: skip

    def read_target(self, file: Path, image: Image.Image) -> Tensor:
        rows = [
            [float(side.text) for side in box] for box in ElementTree.parse(file.with_suffix(".xml")).iter("bndbox")
        ]
        return tv_tensors.BoundingBoxes(rows, format="XYXY", canvas_size=image.size[::-1])

    def compute_loss(self, network: nn.Module, images: tuple[Tensor, ...], targets: tuple[Any, ...]) -> Tensor:
        all_targets = [{"boxes": boxes, "labels": torch.ones(len(boxes), dtype=torch.int64)} for boxes in targets]
        return sum(network(images, all_targets).values())

    def predict_batch(self, network: nn.Module, images: tuple[Tensor, ...]) -> Any:
        return network(images)

    def compute_score(self, network: nn.Module, root: Path, level: float = 0.0) -> float:
        matches = []
        total = 0
        for prediction, target_boxes in zip(*self.predict_directory(network, root / "test", level), strict=True):
            matched = set()
            total = total + len(target_boxes)
            for confidence, overlaps in zip(
                prediction["scores"].tolist(), ops.box_iou(prediction["boxes"], target_boxes), strict=True
            ):
                matches.append((-confidence, hit := overlaps.max() > 0.5 and int(overlaps.argmax()) not in matched))
                matched |= {int(overlaps.argmax())} if hit else set()
        hits = np.array([bool(hit) for _, hit in sorted(matches)])
        return float((hits * hits.cumsum() / np.arange(1, len(hits) + 1)).sum() / total)


class ReIDModel(nn.Module):
    def __init__(self, body: Any) -> None:
        super().__init__()
        body.layer4[0].conv1.stride = body.layer4[0].downsample[0].stride = (1, 1)
        self.body = body
        self.neck = nn.BatchNorm1d(512)
        self.classifier = nn.Linear(512, 1502, bias=False)

    def forward(self, images: Tensor) -> Tensor:
        return F.normalize(self.neck(self.body(images) + self.body(images.flip(3))))


class ReIDScript(ClassificationScript):
    batch_size = 64
    test_batch_size = 64
    directories = ("bounding_box_train", "query")
    frozen = ("conv1", "bn1")
    training_transforms = (v2.Resize((128, 64)), v2.RandomCrop((128, 64), 4))
    evaluation_transforms = (v2.Resize((128, 64)),)
    gallery: tuple[list[Any], list[Any]] | None = None

    def build_network(self, pretrained: bool) -> nn.Module:
        return ReIDModel(self.freeze_layers(timm.create_model(RESNET, pretrained, num_classes=0)))

    def read_target(self, file: Path, image: Image.Image) -> tuple[int, int]:
        return int(file.name[:4]), int(file.name[6])

    def compute_loss(self, network: nn.Module, images: tuple[Tensor, ...], targets: tuple[Any, ...]) -> Tensor:
        pooled = network.body(torch.stack(images))
        identities = torch.tensor(targets)[:, 0]
        distances = torch.cdist(pooled, pooled)
        same = identities[:, None] == identities
        triplet = ((distances * same).amax(1) - distances.masked_fill(same, 1e9).amin(1) + 0.3).relu().mean()
        return triplet + F.cross_entropy(network.classifier(network.neck(pooled)), identities)

    def predict_batch(self, network: nn.Module, images: tuple[Tensor, ...]) -> Any:
        return network(torch.stack(images))

    def rank_gallery(
        self, network: nn.Module, directory: Path, root: Path, level: float
    ) -> tuple[np.ndarray, list[Any]]:
        self.gallery = self.gallery or self.predict_directory(network, root / "bounding_box_test", 0.0)
        queries, targets = self.predict_directory(network, directory, level)
        return torch.cdist(torch.stack(queries), torch.stack(self.gallery[0])).argsort(1).numpy(), targets

    def compute_score(self, network: nn.Module, root: Path, level: float = 0.0) -> float:
        orders, targets = self.rank_gallery(network, root / "query", root, level)
        identities, cameras = np.array(self.gallery[1]).T
        precisions = []
        for order, (identity, camera) in zip(orders, targets, strict=True):
            hits = (identities[order] == identity)[(identities[order] != identity) | (cameras[order] != camera)]
            precisions.append((hits * hits.cumsum() / np.arange(1, len(hits) + 1)).sum() / max(1, hits.sum()))
        return float(np.mean(precisions))

    def write_predictions(self, network: nn.Module, directory: Path, root: Path, out: Path) -> None:
        np.savetxt(out / "matches.csv", self.rank_gallery(network, directory, root, 0.0)[0][:, :10], "%d", ",")


SCRIPTS = {"labels": ClassificationScript, "masks": SegmentationScript, "boxes": DetectionScript, "people": ReIDScript}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=SCRIPTS)
    parser.add_argument("command", choices=["fit", "test", "predict", "occlusion", "preview", "export"])
    parser.add_argument("root", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--images", type=Path)
    args = parser.parse_args()
    script = SCRIPTS[args.task]()
    weights = args.run / "weights.pt"
    args.run.mkdir(exist_ok=True)
    torch.manual_seed(0)
    if args.command == "preview":
        images = islice(chain.from_iterable(images for images, _ in script.iterate_batches(args.root)), 16)
        utils.save_image([v2.Resize((224, 224))(image) for image in images], args.run / "grid.png", normalize=True)
        return
    network = script.build_network(pretrained=args.command == "fit")
    if args.command == "fit":
        optimizer = torch.optim.AdamW(network.parameters(), 3e-4)
        for images, targets in islice(script.iterate_batches(args.root), args.steps):
            optimizer.zero_grad()
            script.compute_loss(network, images, targets).backward()
            optimizer.step()
        torch.save(network.state_dict(), weights)
    else:
        network.load_state_dict(torch.load(weights))
    if args.command == "predict":
        script.write_predictions(network, args.images, args.root, args.run)
    elif args.command == "export":
        example = torch.stack(next(script.iterate_batches(args.root))[0][:2])
        shapes = [{0: torch.export.Dim.DYNAMIC}]
        torch.onnx.export(network.eval(), (example,), args.run / "model.onnx", dynamo=True, dynamic_shapes=shapes)
    else:
        print(
            [
                script.compute_score(network, args.root, level)
                for level in ((0, *LEVELS) if args.command == "occlusion" else (0,))
            ]
        )


if __name__ == "__main__":
    main()
