"""Compare runs on identical occluded images, and write a report.

Runs that differ only in their seed are pooled. The images are the first run's. A pretrained network, such as
resnet50.a1_in1k, needs --data.root with images of ImageNet's classes.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.fabric import Fabric
from rich.console import Console
from rich.progress import Progress

from erasing_app.engine.lightning_cli import suppress_lightning_messages
from erasing_app.engine.model_groups import SharedEvaluationData, group_runs_by_config
from erasing_app.engine.output_guard import add_overwrite_flag, create_output_guard
from erasing_app.engine.pretrained_model import open_run_or_pretrained_model
from erasing_app.errors import UserError, check_argument
from erasing_app.io.output_directories import OCCLUSION_REPORT_NAMES
from erasing_app.occlusion.evaluation import evaluate_occlusion
from erasing_app.occlusion.inputs import EvaluationSubset
from erasing_app.occlusion.protocol import DEFAULT_LEVELS, OcclusionProtocol
from erasing_app.reports.occlusion import print_summary, write_occlusion_report
from erasing_app.runtime import hardware
from erasing_app.runtime.allocator import configure_allocator
from erasing_app.settings.parser import Parser, translate_parser_errors
from erasing_app.transforms.occluders.fills import FILLS
from erasing_app.transforms.occluders.shapes import SHAPES

SPLIT_NAMES = {"test": "test", "val": "validation"}


def main(arguments: list[str]) -> None:
    suppress_lightning_messages()
    configure_allocator()
    flags = _parse_arguments(arguments)
    fabric = _create_fabric(flags.trainer)
    occluders = flags.occluders and _split_list_argument(flags.occluders)
    levels = _parse_occlusion_levels(flags.levels)
    runs = [open_run_or_pretrained_model(name, flags.trust) for name in flags.runs]
    input_paths = {"root": flags.data.root, "photos": flags.photos, "cutouts": flags.cutouts}
    create_output_guard(flags.overwrite, settings=input_paths, runs=runs).check_directory(
        flags.out, OCCLUSION_REPORT_NAMES
    )
    data = SharedEvaluationData(runs, flags.data.root, flags.split)
    samples = data.samples
    spec = runs[0].spec
    scorer, _, image_count = runs[0].task.create_occlusion_setup(samples)
    shape = (spec.channels, *spec.size)
    protocol = OcclusionProtocol.create_occlusion_protocol(
        shape, spec.mean, occluders, levels, flags.seed, flags.photos, flags.cutouts
    )
    indices = protocol.sample_indices(
        image_count, _parse_image_limit(flags.limit, protocol.get_default_image_limit(fabric.device))
    )
    subset = EvaluationSubset(samples.get_batch, indices, image_count, SPLIT_NAMES[flags.split], data.excluded_count)
    models = group_runs_by_config(runs, data, pool=not flags.separate)

    fabric.launch()  # only now, so that the other processes find all downloads and caches ready
    for model in models.values():
        for network in model.networks:
            network.to(fabric.device)
    console = Console(stderr=True, quiet=not fabric.is_global_zero)
    if data.notes and fabric.is_global_zero:
        print(data.notes)
    if len(indices) < image_count and not flags.limit:
        console.print(f"Sampling {len(indices):,} of {image_count:,} images; `--limit all` uses all.", highlight=False)
    with Progress(console=console, transient=True, disable=not console.is_terminal, refresh_per_second=2) as progress:
        progress_task = progress.add_task(
            "Measuring", total=len(indices) * (1 + len(protocol.conditions)) / fabric.world_size
        )
        result = evaluate_occlusion(
            models,
            subset,
            protocol,
            scorer,
            flags.batch_size,
            partial(progress.advance, progress_task),
            distributed=True,
        )
    if fabric.is_global_zero:
        report_path = write_occlusion_report(result, flags.out, overwrite=flags.overwrite)
        print_summary(result)
        print(f"The report is {report_path}")


def _parse_arguments(arguments: list[str]) -> Namespace:
    parser = Parser(prog="erasing-app occlusion", description=__doc__)
    add = parser.add_argument
    add("runs", nargs="*", metavar="RUN", help="Run directories, checkpoints, or timm's names of pretrained networks.")
    add("--out", type=Path, default=Path("report"), help="The directory for report.html and the CSV files.")
    add("--data.root", type=Path | None, help="The dataset directory. Default: that of the first run.")
    add("--split", choices=SPLIT_NAMES, default="test", help="Use val while you are still choosing settings.")
    choices = f"Shapes: {', '.join(SHAPES)}, cutout. Fills: {', '.join(FILLS)}; own, for cutout."
    add("--occluders", nargs="+", metavar="SHAPE-FILL", help=f"Default: ten occluders. {choices}")
    add(
        "--levels",
        nargs="+",
        default=[*map(str, DEFAULT_LEVELS)],
        metavar="FRACTION",
        help="The fractions of each image to occlude.",
    )
    add("--photos", type=Path | None, help="A directory of photographs for the fill `photo`.")
    add("--cutouts", type=Path | None, help="A directory of objects on a transparent background. Adds cutout-own.")
    add("--limit", metavar="N|all", help="The number of random images. Default: a few minutes' worth.")
    add("--seed", type=int, default=0, help="The seed of the occlusions, the image subset and the bootstrap.")
    add("--separate", action="store_true", help="Do not pool runs that differ only in their seed.")
    add(
        "--batch_size",
        "--data.batch_size",
        type=int | None,
        help="Images per forward pass. Results do not depend on it.",
    )
    add("--trust", nargs="+", default=[], metavar="CLASS", help="External classes that the runs may instantiate.")
    add("--trainer.accelerator", default="auto", help="cpu or gpu. Default: a GPU if there is one.")
    add("--trainer.devices", type=int | list[int] | str, default="auto", help="The number of devices on each node.")
    add("--trainer.num_nodes", type=int, default=1, help="The number of nodes.")
    add_overwrite_flag(parser)
    with translate_parser_errors(parser.list_flags()):
        flags = parser.parse_args(arguments)
    check_argument(
        flags.runs, "Pass one or more run directories: erasing-app occlusion runs/plain runs/robust --out report"
    )
    for key, value in list(flags.items()):
        if isinstance(value, Path):
            flags[key] = value.expanduser()
    return flags


def _split_list_argument(values: Sequence[str]) -> list[str]:
    """Return the items of a list that was typed as `a b`, `a,b` or `[a, b]`."""
    return re.findall(r"[^\s,\[\]'\"]+", " ".join(values))


def _parse_occlusion_levels(values: Sequence[str]) -> list[float]:
    try:
        return [float(value) for value in _split_list_argument(values)]
    except ValueError:
        raise UserError(
            f"--levels must be fractions such as 0.2 0.5, got {' '.join(values)!r}. Put runs first."
        ) from None


def _parse_image_limit(value: str | None, default: int) -> int | None:
    check_argument(
        value in (None, "all") or str(value).isdecimal(), f"--limit must be a number of images or all, got {value!r}."
    )
    return None if value == "all" else int(value or default)


def _create_fabric(trainer: Namespace) -> Fabric:
    settings: dict[str, Any] = trainer.as_dict()
    if trainer.devices == "auto":
        settings |= hardware.get_launcher_settings()
    try:
        fabric = Fabric(**settings)
    except Exception as error:  # Lightning raises four different exception types
        raise UserError(f"The --trainer settings do not work here: {' '.join(str(error).split())}") from error
    hardware.check_process_count(fabric.device, fabric.world_size // settings["num_nodes"])
    return fabric
