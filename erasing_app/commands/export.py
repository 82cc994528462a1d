"""Write a trained model as ONNX (.onnx) or as a torch.export program (.pt2), and check it against the original.

The file takes uint8 pixels in batches of any size. Its metadata contains the class names and the resize rule.
"""

from argparse import ArgumentParser
from pathlib import Path

from erasing_app.engine.export import create_export_metadata, export_task
from erasing_app.engine.output_guard import add_overwrite_flag, create_output_guard
from erasing_app.engine.pretrained_model import open_run_or_pretrained_model
from erasing_app.engine.run_arguments import add_run_flags
from erasing_app.errors import check_argument
from erasing_app.io.manifest import record_outputs


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("erasing-app export", description=__doc__, allow_abbrev=False)
    add_run_flags(parser)
    parser.add_argument("--out", type=Path, default=Path("model.onnx"), help="The file to write: .onnx or .pt2.")
    add_overwrite_flag(parser)
    flags = parser.parse_args(arguments)
    check_argument(
        flags.ckpt_path, "`export` needs a trained model. Add --ckpt_path with the run directory that `fit` wrote."
    )
    trained = open_run_or_pretrained_model(flags.ckpt_path, flags.trust)
    output_path = flags.out.expanduser()
    guard = create_output_guard(flags.overwrite, runs=[trained])
    guard.check_file(output_path)
    data_path = output_path.with_name(f"{output_path.name}.data")  # the weights of a large ONNX model
    if output_path.suffix.lower() == ".onnx":
        guard.check_file(data_path)
    previous_data_inode = _get_inode(data_path)
    with record_outputs(output_path.parent):
        max_difference = export_task(trained.task, output_path)
    metadata = create_export_metadata(trained.task.spec)
    megabytes = output_path.stat().st_size / 1e6
    print(
        f"Wrote {output_path} ({megabytes:.1f} MB). Its outputs match the run's within {max_difference:.0e}.\n"
        f"It takes {metadata['input']}. {metadata['resize']} {metadata['intensity']}".rstrip()
    )
    if _get_inode(data_path) != previous_data_inode:
        print(f"The weights are in {data_path}, which must stay in the same directory as {output_path.name}.")


def _get_inode(path: Path) -> int | None:
    return path.stat().st_ino if path.exists() else None
