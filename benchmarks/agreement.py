"""The agreement of our evaluation of a pretrained network with timm's own pipeline.

python benchmarks/agreement.py PHOTOS    # ImageNet's validation set, or a directory of <WordNet id>_*.JPEG
"""

import argparse
from pathlib import Path

import timm
import torch
from PIL import Image

from erasing_app.engine.pretrained_model import open_run_or_pretrained_model
from erasing_app.runtime.allocator import configure_allocator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--arch", default="resnet50.a1_in1k")
    options = parser.parse_args()
    configure_allocator()
    pretrained = open_run_or_pretrained_model(options.arch)
    timm_model = timm.create_model(options.arch, pretrained=True).eval().to(memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(timm_model))
    dataset = pretrained.data(options.photos).splits.test
    label_batches = []
    with torch.inference_mode():
        for indices in torch.arange(len(dataset)).split(8):
            images, labels = dataset.get_batch(indices)
            files = [dataset.root / dataset.names[index] for index in indices.tolist()]
            reference = timm_model(torch.stack([transform(Image.open(file).convert("RGB")) for file in files]))
            label_batches.append(
                torch.stack([pretrained.task.run_inference(images).argmax(1), reference.argmax(1), labels])
            )
    predicted, expected, targets = torch.cat(label_batches, 1)
    print(f"The same prediction for {(predicted == expected).sum():,} of {len(targets):,} images.")
    print(f"Correct: ours {(predicted == targets).sum():,}, timm's {(expected == targets).sum():,}.")


if __name__ == "__main__":
    main()
