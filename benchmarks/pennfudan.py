"""Write the Penn-Fudan pedestrians as a directory of images with VOC XML files, for `fit -c voc-fast` and `-c voc`.

python benchmarks/pennfudan.py PennFudanPed DIR
"""

import argparse
import re
import shutil
from pathlib import Path

BOX = re.compile(r"Bounding box for object .* : \((\d+), (\d+)\) - \((\d+), (\d+)\)")
OBJECT = (
    "<object><name>person</name>"
    "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>\n"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="the directory with PNGImages and Annotation")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    for annotation_path in sorted(args.source.glob("Annotation/*.txt")):
        objects = "".join(OBJECT.format(*corners) for corners in BOX.findall(annotation_path.read_text()))
        (args.out / f"{annotation_path.stem}.xml").write_text(f"<annotation>\n{objects}</annotation>\n")
        shutil.copy(args.source / "PNGImages" / f"{annotation_path.stem}.png", args.out)


if __name__ == "__main__":
    main()
