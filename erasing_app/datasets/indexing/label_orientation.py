"""Whether masks and boxes refer to an image's stored pixels or to the image after its EXIF orientation is applied."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from erasing_app.errors import UserError

LabelOrientation = Literal["stored", "upright"]

CONVENTION_KEY = "label_orientation"


class ImageAndLabelGeometry(NamedTuple):
    """The properties of one image and its label that show which pixels the label refers to.

    Attributes:
        orientation: The image's EXIF orientation, 1 to 8. Pass 1 if the label needs no transposition in any case.
        image_size: The upright height and width of the image.
        label_size: The height and width of the mask or in the annotation file, or `None` if it gives none.
    """

    orientation: int
    image_size: Sequence[int]
    label_size: Sequence[int] | None


def find_labels_needing_exif_transpose(
    geometries: Mapping[str, ImageAndLabelGeometry],
    requested: LabelOrientation | None,
    conventions: dict[str, Any],
    *,
    is_run_data: bool,
) -> set[str]:
    """Return the names of the images whose labels refer to the stored pixels and must be transposed to be upright.

    The label size decides for a non-square image with orientation 5 to 8. Every other image with an orientation above 1
    is ambiguous and follows the first available of: `requested`, the convention recorded for the run's own data, the
    convention of the unambiguous images and, if there are none, the convention recorded for other data.

    Args:
        geometries: The geometry of every image in the dataset, by image name.
        requested: The value of `--data.label_orientation`.
        conventions: The data module's conventions. The decision, or `None` if there is none, is added in a new run.
        is_run_data: Whether the images are those that a stored run was trained on.

    Raises:
        UserError: If an image is ambiguous and no convention is available.
    """
    oriented = {name: _infer_orientation(geometry) for name, geometry in geometries.items() if geometry.orientation > 1}
    ambiguous_names = [name for name, inferred in oriented.items() if inferred is None]
    observed = {inferred for inferred in oriented.values() if inferred}
    recorded = conventions.get(CONVENTION_KEY)
    # A stored run passes its own flag on to other data, where it has the rank of the recorded convention.
    convention = None if requested == recorded else requested
    if convention is None and is_run_data and (recorded or CONVENTION_KEY not in conventions):
        # Format 1 runs record no convention and were trained with upright labels on every ambiguous image.
        convention = recorded or "upright"
    if convention is None and len(observed) == 1:
        (convention,) = observed
    if convention is None and (requested or not observed):
        convention = recorded
    if convention is None and ambiguous_names:
        example = ambiguous_names[0]
        cause = "the other images use both conventions" if observed else "no other image shows the convention"
        raise UserError(
            f"{len(ambiguous_names):,} image(s) have an EXIF orientation that their labels may or may not follow, such "
            f"as {example} (orientation {geometries[example].orientation}), and {cause}. Set "
            "--data.label_orientation upright if the labels were drawn on the images as a photo viewer shows them, or "
            "--data.label_orientation stored if the labeling tool ignored EXIF."
        )
    conventions.setdefault(CONVENTION_KEY, convention)
    return {name for name, inferred in oriented.items() if (inferred or convention) == "stored"}


def _infer_orientation(geometry: ImageAndLabelGeometry) -> LabelOrientation | None:
    """Return the convention that the label size implies, or `None` if it fits both or neither."""
    height, width = geometry.image_size
    if geometry.orientation < 5 or height == width or geometry.label_size is None:
        return None
    conventions: dict[tuple[int, ...], LabelOrientation] = {(height, width): "upright", (width, height): "stored"}
    return conventions.get(tuple(geometry.label_size))
