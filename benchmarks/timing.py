"""Every command as a whole process, start-up included, beside the script that a user would write (stock.py, usual.py).

    python benchmarks/timing.py --imagenette DIR --pennfudan DIR --market DIR --fashion DIR [--only labels predict]

Each task gets a small and a large subset of its data. In each pass a command runs once, with a cache that holds only
what the commands before it left there. Compiled kernels and downloaded weights are there already. Each side's quickest
pass counts.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

BENCHMARKS_DIRECTORY = Path(__file__).parent
APP = ["-m", "erasing_app"]
STOCK = [BENCHMARKS_DIRECTORY / "stock.py"]
USUAL = [BENCHMARKS_DIRECTORY / "usual.py"]
PRESETS = {"labels": "folder", "masks": "folder-segmentation", "boxes": "voc-fast", "people": "market1501-fast"}
STEPS = {"labels": (3, 60), "masks": (3, 60), "boxes": (3, 25), "people": (3, 20)}
GRID = "base: -c fashion-mnist --trainer.max_steps 30\nseeds: 2\ngrid:\n  --model.lr: [0.05, 0.1]\n"
ERASE = "import torch; from {} import RandomErasing as E; e, x = E({}), torch.rand(128, 3, 32, 32); {}"
Arguments = list[object]


class Comparison(NamedTuple):
    task: str
    command: str
    size: str
    ours: Arguments
    reference_commands: list[Arguments]


def link_files(files: Iterable[Path], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for file in files:
        (directory / file.name).symlink_to(file.absolute())


def create_data_subset(task: str, large: bool, args: argparse.Namespace, root: Path) -> Path:
    """Link a subset of the task's data into `root`. Return the directory of its test images or queries."""
    if task == "labels":
        for source, split in (("train", "train"), ("val", "test")):
            for index, directory in enumerate(sorted((args.imagenette / source).iterdir())):
                link_files(sorted(directory.iterdir())[: 100 if large else 5], root / split / str(index))
    elif task == "people":
        for split in ("bounding_box_train", "bounding_box_test", "query"):
            files = sorted(next(args.market.rglob(split)).glob("0*.jpg"))
            link_files((file for file in files if 0 < int(file.name[:4]) < (100 if large else 12)), root / split)
        return root / "query"
    else:
        source = root.with_name(f"{root.name}-source")
        time_python(BENCHMARKS_DIRECTORY / "pennfudan.py", args.pennfudan, source)
        images = sorted(source.glob("*.png"))
        for split, split_files in (
            ("train", images[::4]),
            ("test", [file for file in images if file not in images[::4]]),
        ):
            for file in split_files[: None if large else 10]:
                mask = args.pennfudan / "PedMasks" / f"{file.stem}_mask.png"
                link_files([file, mask if task == "masks" else file.with_suffix(".xml")], root / split)
    return root / "test"


def create_task_comparisons(task: str, large: bool, args: argparse.Namespace, scratch: Path) -> Iterator[Comparison]:
    root, run, stock, prediction_inputs = (
        scratch / f"{task}-{large}-{name}" for name in ("data", "run", "stock", "inputs")
    )
    tested = create_data_subset(task, large, args, root).rglob("*.*")
    images = sorted(file for file in tested if file.suffix != ".xml" and "_mask" not in file.name)
    link_files(images[: None if large else 1], prediction_inputs)
    steps = STEPS[task][large]
    count = f"{len(images):,} images"

    def compare(command: str, size: str, *ours: object) -> Comparison:
        reference_commands = [*STOCK, task, command, root, stock, "--steps", steps, "--images", prediction_inputs]
        return Comparison(task, command, size, [*APP, command, *ours], [reference_commands])

    config_args = ("-c", PRESETS[task], "--data.root", root)
    if task == "masks":
        config_args += ("--data.classes", "[background, person]")
    checkpoint_args = ("--ckpt_path", run)
    length_args = "--trainer.max_steps", steps, "--trainer.limit_val_batches", 0
    yield compare("fit", f"{steps} steps, {count}", *config_args, *length_args, "--run_dir", run)
    yield compare("test", count, *checkpoint_args)
    gallery = ["--gallery", root / "bounding_box_test"] if task == "people" else []
    yield compare(
        "predict",
        count if large else "1 image",
        *checkpoint_args,
        "--images",
        prediction_inputs,
        *gallery,
        "--out",
        run / "out",
    )
    if large:
        occlusion_args = "--occluders", "rectangle-noise", "--levels", 0.2, 0.5, "--limit", "all"
        yield compare("occlusion", f"{count}, 3 views", run, *occlusion_args, "--out", run / "report")
    else:
        yield compare("preview", "16 samples", *config_args, "--count", 16, "--out", run / "grid.png")
        if task != "boxes":
            yield compare("export", "ONNX", *checkpoint_args, "--out", run / "model.onnx")


def create_other_comparisons(fashion: Path, scratch: Path) -> Iterator[Comparison]:
    for steps in (20, 469):
        ours = [*APP, "fit", "-c", "fashion-mnist", "--data.root", fashion, "--trainer.max_steps", steps]
        reference_commands = [*USUAL, "--root", fashion, "--steps", steps]
        yield Comparison(
            "fashion", "fit", f"{steps} steps", [*ours, "--run_dir", scratch / f"fashion-{steps}"], [reference_commands]
        )
    (grid := scratch / "grid.yaml").write_text(GRID)
    ours = [*APP, "sweep", grid, "--data.root", fashion, "--out", scratch / "sweep"]
    yield Comparison("fashion", "sweep", "4 runs of 30 steps", ours, [[*USUAL, "--root", fashion, "--steps", 30]] * 4)
    for batches in (1, 2000):
        ours = ERASE.format("erasing_app", "placement='fit'", f"[e(x).shape for _ in range({batches})]")
        loop = f"[torch.stack([*map(e, x)]).shape for _ in range({batches})]"
        reference_commands = ERASE.format("torchvision.transforms.v2", "scale=(0.02, 0.4), value='random'", loop)
        yield Comparison(
            "python", "RandomErasing", f"{batches:,} x 128 images", ["-c", ours], [["-c", reference_commands]]
        )
    yield Comparison("start-up", "presets", "against a script's --help", [*APP, "presets"], [[*STOCK, "--help"]])
    yield Comparison(
        "start-up", "predict", "--help: the imports alone", [*APP, "predict", "--help"], [[*STOCK, "--help"]]
    )


def time_python(*arguments: object) -> float:
    """Run Python with `arguments`, and return the elapsed seconds."""
    start = time.perf_counter()
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if process.returncode:
        sys.exit(f"{arguments} failed:\n{process.stderr}")
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("imagenette", "pennfudan", "market", "fashion"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--only", nargs="+", default=[], help="tasks, commands, small or large; fit runs regardless")
    parser.add_argument("--passes", type=int, default=2)
    args = parser.parse_args()
    best: dict[str, tuple[float, float]] = {}
    for comparison in (comparison for _ in range(args.passes) for comparison in create_comparisons(args)):
        name = f"{comparison.task} | `{comparison.command}` | {comparison.size}"
        seconds = time_python(*comparison.ours)
        reference_seconds = sum(time_python(*arguments) for arguments in comparison.reference_commands)
        print(f"{name}: {seconds:.1f} s against {reference_seconds:.1f} s", file=sys.stderr)
        before = best.get(name, (seconds, reference_seconds))
        best[name] = min(seconds, before[0]), min(reference_seconds, before[1])
    print("| task | command | input | ours, s | otherwise, s | ratio |\n|---|---|---|--:|--:|--:|")
    for name, (seconds, reference_seconds) in best.items():
        print(f"| {name} | {seconds:.1f} | {reference_seconds:.1f} | {reference_seconds / seconds:.1f}x |")


def create_comparisons(args: argparse.Namespace) -> Iterator[Comparison]:
    """Yield one pass over the selected comparisons, which share a temporary directory."""
    selected = set(args.only)
    tasks = selected & {*PRESETS, "fashion", "python", "start-up"}
    sizes = [large for large, name in enumerate(("small", "large")) if name in selected] or (0, 1)
    commands = selected - tasks - {"small", "large"}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["ERASING_APP_CACHE"] = f"{scratch}/cache"
        subsets = product((task for task in PRESETS if task in tasks or not tasks), sizes)
        groups = [create_task_comparisons(task, bool(large), args, Path(scratch)) for task, large in subsets]
        for comparison in (
            comparison
            for group in (*groups, create_other_comparisons(args.fashion, Path(scratch)))
            for comparison in group
        ):
            if (comparison.task in tasks or not tasks) and (comparison.command in {*commands, "fit"} or not commands):
                yield comparison


if __name__ == "__main__":
    main()
