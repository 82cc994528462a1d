"""Export of a trained task as a standalone ONNX model or `torch.export` program."""

import json
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn
from torch.export import Dim, ExportedProgram
from torch.nn.functional import interpolate

from erasing_app.datasets.intensity import format_intensity_ranges
from erasing_app.errors import RunAbortedError, check_argument
from erasing_app.io.files import partial_paths, prepare_output_file, write_file_atomically
from erasing_app.kernels import disable_cpu_kernels
from erasing_app.structures.spec import Spec
from erasing_app.tasks.base import Task

ONNX_OPSET = 18
"""The opset of onnxscript's operator library. The export thus needs no version conversion."""
TOLERANCE = 1e-3
MIN_MATCHING_FRACTION = 0.99

MAX_EMBEDDED_BYTES = 1536 * 2**20
"""ONNX weights above this size go to the file NAME.onnx.data, since a protobuf message is limited to 2 GB."""

InferenceFunction = Callable[[Tensor], Sequence[Tensor]]


def export_task(task: Task, path: Path) -> float:
    """Write `task` to `path` if the exported model reproduces its outputs, and return their maximum difference."""
    check_argument(task.exportable, f"{type(task).__name__} models cannot be exported yet. Use `erasing-app predict`.")
    check_argument(path.suffix.lower() in WRITERS, f"--out {path} must end in .onnx, or in .pt2 for torch.export.")
    write_model = WRITERS[path.suffix.lower()]
    if write_model is _write_onnx:
        _check_onnx_packages()
    prepare_output_file(path)
    images = _create_export_check_images(task.spec)
    with disable_cpu_kernels(), torch.no_grad():
        expected = task.get_export_outputs(task.run_inference(images))
    with (
        disable_cpu_kernels(),
        _stage_export_files(path) as staged_path,
        _silence_exporter_logs(),
        warnings.catch_warnings(action="ignore"),
    ):
        # Traced with two images, since the exporter would treat a batch size of 1 as a constant.
        program = torch.export.export(_ExportedModel(task), (images[:2].clone(),), dynamic_shapes=[{0: Dim.DYNAMIC}])
        run_model = write_model(program, list(expected), create_export_metadata(task.spec), staged_path)
        batch_outputs = [run_model(batch) for batch in images.split([1, len(images) - 1])]
        actual = dict(zip(expected, map(torch.cat, zip(*batch_outputs, strict=True)), strict=True))
        return max(_verify_exported_output(name, expected[name], actual[name]) for name in expected)


def _check_onnx_packages() -> None:
    for package in ("onnx", "onnxscript", "onnxruntime"):
        check_argument(
            find_spec(package), f"ONNX needs the package {package}. In the checkout, run: pip install '.[export]'"
        )


def create_export_metadata(spec: Spec) -> dict[str, object]:
    """Return the class names and the preprocessing that an exported model needs."""
    height, width = spec.size
    return {
        "classes": list(spec.classes),
        "channels": spec.channels,
        "size": [height, width],
        "crop": spec.crop,
        "crop_mode": spec.crop_mode,
        "border_color": list(spec.border_color),
        "resize": f"{_describe_resize(spec)} (width x height). Use bicubic interpolation with antialiasing.",
        "intensity_ranges": {sample_type: [low, high] for sample_type, low, high in spec.intensity_ranges or ()},
        "intensity": _describe_intensity_scaling(spec),
        "input": f"uint8 (batch, {spec.channels}, {height}, {width}) in {'grey' if spec.channels == 1 else 'RGB'}",
    }


def _describe_resize(spec: Spec) -> str:
    """Return the resize rule. Exported files store this text, so its wording is fixed."""
    height, width = spec.size
    size = f"{width}x{height}"
    if not spec.crop:
        return f"Resize the whole picture to {size}"
    scaled_size = f"{int(width / spec.crop)}x{int(height / spec.crop)}"
    scaling = {
        "center": f"Scale the picture until it just covers {scaled_size}",
        "squash": f"Resize the whole image to {scaled_size}",
        "border": f"Scale the image until it just fits in {scaled_size}, pad all sides with RGB {spec.border_color}",
    }
    return f"{scaling[spec.crop_mode]}, then take the central {size}"


def _describe_intensity_scaling(spec: Spec) -> str:
    if not spec.intensity_ranges:
        return ""
    ranges = format_intensity_ranges(spec.intensity_ranges)
    return f"Before resizing an image with more than 8 bits per sample, map {ranges} linearly to 0..255 and clip."


@contextmanager
def _stage_export_files(path: Path) -> Iterator[Path]:
    """Yield a path with the name of `path` in a temporary directory, whose files then move next to `path`.

    An ONNX model refers to its data file by name, so both are written under their final names.
    """
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory(".partial", ".", path.parent)))
        partial_paths.add(directory)
        stack.callback(partial_paths.discard, directory)
        yield directory / path.name
        for staged_path in sorted(directory.iterdir()):
            staged_path.replace(stack.enter_context(write_file_atomically(path.with_name(staged_path.name))))


@contextmanager
def _silence_exporter_logs() -> Iterator[None]:
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


class _ExportedModel(nn.Module):
    """The forward pass and the export outputs of `task`, without Lightning and without gradients."""

    def __init__(self, task: Task) -> None:
        super().__init__()
        self.network = task.network.requires_grad_(False)
        self.compute_outputs = task.forward
        self.get_export_outputs = task.get_export_outputs
        self.eval()

    def forward(self, images: Tensor) -> Tensor | tuple[Tensor, ...]:
        outputs = tuple(self.get_export_outputs(self.compute_outputs(images)).values())
        return outputs if len(outputs) > 1 else outputs[0]


def _write_onnx(
    program: ExportedProgram, output_names: list[str], metadata: dict[str, object], path: Path
) -> InferenceFunction:
    import onnxruntime
    from onnxscript.ir import Shape

    onnx_program = torch.onnx.export(
        program, input_names=["images"], output_names=output_names, opset_version=ONNX_OPSET, dynamo=True, verbose=False
    )
    assert onnx_program is not None
    graph = onnx_program.model.graph
    for value in (*graph.inputs, *graph.outputs):
        value.shape = Shape(["batch", *list(value.shape or ())[1:]])
    for node in graph.all_nodes():
        node.metadata_props.clear()  # They contain stack traces with local paths.
    onnx_program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    weights = [value.const_value for value in graph.initializers.values()]
    weight_bytes = sum(weight.nbytes for weight in weights if weight is not None)
    onnx_program.save(path, external_data=weight_bytes > MAX_EMBEDDED_BYTES)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: [torch.from_numpy(output) for output in session.run(None, {"images": images.numpy()})]


def _write_torch_export_program(
    program: ExportedProgram, output_names: list[str], metadata: dict[str, object], path: Path
) -> InferenceFunction:
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    # PyTorch warns about every extension but a lower-case .pt2, and reports a full disk as a failed assertion.
    content = BytesIO()
    torch.export.save(program, content, extra_files={"metadata.json": json.dumps(metadata | {"outputs": output_names})})
    path.write_bytes(content.getbuffer())
    model = torch.export.load(BytesIO(path.read_bytes())).module()
    return lambda images: model(images) if len(output_names) > 1 else [model(images)]


WRITERS = {".onnx": _write_onnx, ".pt2": _write_torch_export_program}


def _create_export_check_images(spec: Spec) -> Tensor:
    """Return random images of several spatial frequencies. White noise alone gives nearly constant outputs."""
    generator = torch.Generator().manual_seed(0)
    noise_images = (torch.rand(1, spec.channels, side, side, generator=generator) for side in (2, 4, 8, 16, 32, 64))
    return torch.cat([interpolate(image, spec.size, mode="bilinear") * 255 for image in noise_images]).byte()


def _verify_exported_output(name: str, expected: Tensor, actual: Tensor) -> float:
    """Return the maximum difference of the output `name`, or raise a `RunAbortedError` if it is too large."""
    if expected.is_floating_point():
        difference = (expected - actual).abs().max().item()
        is_close = difference <= TOLERANCE * max(1, expected.abs().max().item())
    else:  # A pixel on the border between two classes may get either label.
        difference = 0.0
        is_close = (expected == actual).float().mean().item() >= MIN_MATCHING_FRACTION
    if not is_close:
        raise RunAbortedError(
            f"The exported model's {name} differ from the run's, so nothing was written. Try the other format."
        )
    return difference
