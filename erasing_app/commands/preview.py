"""Save an image grid of the first training samples, exactly as the network receives them.

With --ckpt_path, show the hardest and the easiest samples of a package for that run's model instead.
"""

import math
from itertools import chain, islice, repeat
from pathlib import Path

from lightning.pytorch.cli import LightningArgumentParser

from erasing_app.callbacks.selection import compute_sample_losses
from erasing_app.engine import ErasingAppCLI
from erasing_app.engine.output_guard import add_overwrite_flag, create_output_guard
from erasing_app.engine.run_arguments import add_run_flags, parse_run_arguments
from erasing_app.errors import check_argument
from erasing_app.io.files import prepare_output_file
from erasing_app.io.manifest import record_outputs
from erasing_app.settings.command_line import split_options
from erasing_app.structures.batch import concatenate_batches
from erasing_app.visualization.batches import GridSections, create_image_grid_sections
from erasing_app.visualization.image_grid import save_image_grid

MAX_SAMPLE_COUNT = 1024


def main(arguments: list[str]) -> None:
    run = None
    if any(option.flag == "--ckpt_path" for option in split_options(arguments)):
        cli, run = parse_run_arguments("preview", __doc__, arguments, _add_command_flags)
    else:
        cli = ErasingAppCLI("preview", __doc__, arguments, _add_run_and_command_flags)
    output_path = cli.config.out.expanduser()
    count = cli.config.count
    check_argument(
        output_path.suffix.lower() in (".png", ".jpg", ".jpeg", ".webp"),
        f"--out {output_path} must end in .png, .jpg or .webp.",
    )
    check_argument(
        count is None or 1 <= count <= MAX_SAMPLE_COUNT, f"--count must be in [1, {MAX_SAMPLE_COUNT}], got {count}."
    )
    create_output_guard(cli.config.overwrite, arguments, cli.settings, [run] if run else []).check_file(output_path)
    cli.instantiate_components(run.bind_datamodule if run else None)
    if run:
        run.load_weights_into(cli.model)
    print(cli.datamodule.format_summary(), flush=True)
    column_count, row_count = (4, 4) if cli.datamodule.spec.shorter else (8, 6)  # detection samples are larger
    count = count or column_count * row_count
    sections = _create_easy_and_hard_sample_grids(cli, count) if run else _create_sample_preview_section(cli, count)
    with record_outputs(output_path.parent):
        save_image_grid(sections, prepare_output_file(output_path), column_count)
    print(f"Wrote {output_path}")


def _create_sample_preview_section(cli: ErasingAppCLI, count: int) -> GridSections:
    datamodule = cli.datamodule
    loader = datamodule.create_package_loader()
    batches = list(islice(chain.from_iterable(repeat(loader)), math.ceil(count / datamodule.batch_size)))
    samples = concatenate_batches(batches).select_samples(slice(count))
    loader.close()
    heading = f"The first {count} training samples" + (", before selection" if cli.selection else "")
    target_type = datamodule.splits.train.target_type
    return create_image_grid_sections(heading, samples, datamodule.spec.classes, [""] * count, target_type)


def _create_easy_and_hard_sample_grids(cli: ErasingAppCLI, count: int) -> GridSections:
    package = cli.datamodule.create_package_loader().create_package_dataset()[0]
    losses, order = compute_sample_losses(cli.model, package).sort(descending=True)
    section_size = max(1, min(count, len(order)) // 2)
    target_type = cli.datamodule.splits.train.target_type
    sections: GridSections = {}
    for label, indices in (("hardest", slice(section_size)), ("easiest", slice(-section_size, None))):
        heading = f"The {section_size} {label} of a package of {len(order)}"
        captions = [f"loss {loss:.3g}" for loss in losses[indices]]
        samples = package.select_samples(order[indices])
        sections |= create_image_grid_sections(heading, samples, cli.model.spec.classes, captions, target_type)
    return sections


def _add_command_flags(parser: LightningArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("preview.png"), help="The image file to write.")
    parser.add_argument("--count", type=int | None, help="The number of samples. Default: 48, or 16 with boxes.")
    add_overwrite_flag(parser)


def _add_run_and_command_flags(parser: LightningArgumentParser) -> None:
    add_run_flags(parser)
    _add_command_flags(parser)
