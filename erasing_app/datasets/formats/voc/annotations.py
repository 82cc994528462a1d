"""Parse one PASCAL VOC annotation file."""

import math
import re
import unicodedata
from pathlib import Path
from xml.etree import ElementTree

from erasing_app.datasets.indexing.inspection import FileMetadata

MAX_FILE_BYTES = 2**24
MAX_OBJECT_COUNT = 10_000
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_NUMBER = re.compile(r"[-+]?\d[\d.,eE+-]*")
"""Distinguishes CVAT's rotation attribute from a user's text attribute of that name."""
_BOOLEAN_BY_TEXT = dict.fromkeys(("", "0", "0.0", "false", "no", "unspecified"), False)
_BOOLEAN_BY_TEXT |= dict.fromkeys(("1", "1.0", "true", "yes"), True)


def inspect_annotation(path: Path) -> FileMetadata:
    """Return the "size" (or `None`) and the "objects" as [name, corners, difficult], or else the "problem"."""
    try:
        if not path.is_file() or path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is not a regular file of at most {MAX_FILE_BYTES >> 20} MiB")
        root = ElementTree.fromstring(path.read_bytes())
        if root.tag.rpartition("}")[2] != "annotation":
            raise ValueError(f"its root element is <{root.tag[:40]}>, not PASCAL VOC's <annotation>")
        # Direct children only: the <part>s of a person have boxes too.
        elements = root.findall("{*}object")
        if len(elements) > MAX_OBJECT_COUNT:
            raise ValueError(f"it has more than {MAX_OBJECT_COUNT:,} objects")
        sides = [_get_xml_element_text(root, f"size/{side}") for side in ("height", "width")]
        size = [round(_parse_number(side, "<size>")) for side in sides if side]
        return {
            "size": size if len(size) == 2 and all(size) else None,
            "objects": [*map(_parse_voc_object_element, elements)],
        }
    except (ElementTree.ParseError, ValueError, LookupError, OSError) as error:
        return {"problem": str(error)}


def _parse_voc_object_element(element: ElementTree.Element) -> list[object]:
    name = _get_xml_element_text(element, "name")
    difficult = _get_xml_element_text(element, "difficult")
    if not name:
        raise ValueError("an object has no <name>")
    if difficult.lower() not in _BOOLEAN_BY_TEXT:
        raise ValueError(f"<difficult> of {name[:40]!r} is {difficult[:20]!r}, not 0 or 1")
    corners = [
        _parse_number(_get_xml_element_text(element, f"bndbox/{tag}"), f"<{tag}> of {name[:40]!r}")
        for tag in _CORNER_TAGS
    ]
    for attribute in element.iterfind("{*}attributes/{*}attribute"):
        if _get_xml_element_text(attribute, "name") == "rotation" and _NUMBER.fullmatch(
            degrees := _get_xml_element_text(attribute, "value")
        ):
            corners = _enclose_rotated_box(corners, _parse_number(degrees, f"the rotation of {name[:40]!r}"))
    return [name, corners, _BOOLEAN_BY_TEXT[difficult.lower()]]


def _enclose_rotated_box(corners: list[float], degrees: float) -> list[float]:
    """Return the axis-aligned box around a box that CVAT has rotated about its center."""
    xmin, ymin, xmax, ymax = corners
    if not degrees or xmax < xmin or ymax < ymin:
        return corners
    width = xmax - xmin + 1
    height = ymax - ymin + 1
    cosine = abs(math.cos(math.radians(degrees)))
    sine = abs(math.sin(math.radians(degrees)))
    x_margin = (width * cosine + height * sine - width) / 2
    y_margin = (width * sine + height * cosine - height) / 2
    return [round(value, 6) for value in (xmin - x_margin, ymin - y_margin, xmax + x_margin, ymax + y_margin)]


def _get_xml_element_text(element: ElementTree.Element, path: str) -> str:
    text = element.findtext("/".join(f"{{*}}{tag}" for tag in path.split("/")), "")
    return unicodedata.normalize("NFC", " ".join(text.split()))


def _parse_number(text: str, field_description: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise ValueError(
        f"{field_description} is {repr(text[:20]) if text else 'missing'}, not a number such as 12 or 12.5"
    )
