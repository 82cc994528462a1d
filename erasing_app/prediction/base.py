"""The base class of prediction writers, which lists the inputs and validates the output paths."""

import os
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from erasing_app.errors import check_argument
from erasing_app.io.directories import IGNORED, has_image_extension, list_images
from erasing_app.io.files import prepare_output_file, write_csv
from erasing_app.io.manifest import record_outputs
from erasing_app.io.output_guard import OutputGuard, create_output_directory


class PredictionOptions(NamedTuple):
    """The flags of `predict` under their own names, and the `guard` that checks the outputs."""

    images: Sequence[Path]
    out: Path | None
    top_k: int | None = None
    min_confidence: float | None = None
    gallery: Sequence[Path] | None = None
    draw: Path | None = None
    guard: OutputGuard | None = None


def write_prediction_csv(path: Path, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    """Write a CSV file, and record it in its directory's manifest of outputs."""
    with record_outputs(path.parent):
        write_csv(prepare_output_file(path), header, rows)


class PredictionWriter(ABC):
    """Lists the input images and writes their predictions. The constructor raises `UserError` for invalid options."""

    supported_options: ClassVar[tuple[str, ...]] = ("top_k",)
    """The optional fields of `PredictionOptions` that this writer supports."""
    image_directory: Path | None = None

    def __init__(self, options: PredictionOptions) -> None:
        for name, value in options._asdict().items():
            is_supported = name in ("images", "out", "guard", *self.supported_options)
            check_argument(is_supported or value is None, f"--{name} does not apply to this model's task. Omit it.")
        self.guard = options.guard or OutputGuard()
        self.skipped_files: dict[Path, str] = {}
        self.image_paths = self.list_inputs(options.images)

    def list_inputs(self, sources: Sequence[Path]) -> list[Path]:
        """List the images in `sources`, each once, and add the other files to `skipped_files`."""
        paths: list[Path] = []
        for source in sources:
            image_paths, skipped_files = list_images(source)
            paths += image_paths
            self.skipped_files |= skipped_files
        return list(dict.fromkeys(paths))

    def describe_skipped_files(self) -> list[str]:
        """Return a line for each reason, with the count and the first paths. Hidden files and outputs are omitted."""
        paths_by_reason = defaultdict(list)
        for path, reason in self.skipped_files.items():
            if not reason.startswith(IGNORED):
                paths_by_reason[reason].append(str(path))
        return [
            f"Skipped {len(paths):,} file(s) ({reason}): {', '.join(paths[:3])}{', ...' if len(paths) > 3 else ''}"
            for reason, paths in paths_by_reason.items()
        ]

    def resolve_output_csv_path(
        self, options: PredictionOptions, default_name: str, gallery_paths: Sequence[Path] = ()
    ) -> Path:
        """Return the validated path of the CSV file to write: `options.out`, or else `default_name`."""
        path = options.out or Path(default_name)
        is_misnamed = has_image_extension(path.name) or path.suffix.lower() in (".ckpt", ".xml")
        check_argument(not is_misnamed, f"--out names a CSV file, got {path}. Use a name that ends in .csv.")
        check_argument(path != options.draw, f"--out and --draw are both {path}. Name a file and a directory.")
        self.guard.add_inputs([*self.image_paths, *gallery_paths])
        self.guard.check_file(path)
        return path

    def plan_output_image_paths(
        self,
        options: PredictionOptions,
        output_directory: Path,
        flag: str,
        extension: str,
        gallery_paths: list[Path] | None = None,
    ) -> list[Path]:
        """Return a validated path in `output_directory`, the value of `flag`, for each of `image_paths`.

        Outputs of an earlier call in that directory are removed from `image_paths` and `gallery_paths`, in place.
        """
        check_argument(
            output_directory.suffix.lower() not in (".csv", ".png", ".jpg"),
            f"{flag} {output_directory} must be a directory.",
        )
        resolved_directory = output_directory.resolve()
        sources = (*options.images, *(options.gallery or ()))
        reads_directory = any(source.resolve().is_relative_to(resolved_directory) for source in sources)

        def is_earlier_output(path: Path) -> bool:
            return path.resolve().is_relative_to(resolved_directory) and bool(self.guard.get_recorded_digests(path))

        for paths in (self.image_paths, gallery_paths or []):
            if not reads_directory and resolved_directory.exists():
                paths[:] = [path for path in paths if not is_earlier_output(path)]
            self.guard.add_inputs(paths)
        names = _create_output_names(options.images, self.image_paths, extension)
        self.guard.check_image_directory(output_directory, names, flag)
        self.image_directory = output_directory
        return [output_directory / name for name in names]

    def create_directories(self) -> None:
        """Create the directory of the output images. Call it after every output has been validated."""
        if self.image_directory:
            create_output_directory(self.image_directory, "predictions")

    @contextmanager
    def record_output_image(self, path: Path) -> Iterator[Path]:
        """Create the parent of a path from `plan_output_image_paths`, and record the file written in this context."""
        assert self.image_directory is not None
        with record_outputs(self.image_directory):
            yield prepare_output_file(path)

    @abstractmethod
    def process_prediction(self, index: int, original_size: tuple[int, int], outputs: Tensor, /) -> Any:
        """Process the `outputs` for `image_paths[index]`, on any rank. `write_results` receives the return value.

        `original_size` is the height and width of the image in its file.
        """

    @abstractmethod
    def write_results(self, predictions: Mapping[int, Any]) -> str:
        """Write the `predictions` of all ranks, keyed by image index, on rank 0. Return a summary for the terminal."""


def _create_output_names(sources: Sequence[Path], image_paths: Sequence[Path], extension: str) -> list[Path]:
    """Return each image's path relative to the common directory of `sources`, with `extension`.

    Names that would collide, such as `a.jpg` and `a.png`, keep their original extension before it.
    """
    directories = [source if source.is_dir() else source.parent for source in sources]
    common_directory = os.path.commonpath([os.path.abspath(path) for path in directories])  # noqa: PTH100 (keeps links)
    names = [Path(os.path.relpath(path, common_directory)) for path in image_paths]
    use_counts = Counter(str(variant).casefold() for name in names for variant in (name.with_suffix(""), name))

    def create_name(name: Path) -> Path:
        stem = name.with_suffix("")
        return Path(f"{name if use_counts[str(stem).casefold()] > 1 else stem}{extension}")

    return [create_name(name) for name in names]
