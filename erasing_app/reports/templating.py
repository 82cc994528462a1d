"""Rendering of self-contained HTML pages, with no scripts and no external resources."""

import base64
import io
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from erasing_app.io.files import write_file_atomically


def render_html_template(
    template: str, path: Path, filters: Mapping[str, Callable[..., Any]], /, **values: Any
) -> None:
    """Render `template` with `values` to `path`. Text in `values` is HTML-escaped."""
    environment = Environment(
        loader=PackageLoader(__name__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(filters)
    with write_file_atomically(path) as temporary_path:
        temporary_path.write_text(environment.get_template(template).render(values), encoding="utf-8", errors="replace")


def encode_data_url(image: Image.Image, image_format: str = "png") -> str:
    """Return `image` as a base64 data URL."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, compress_level=3, quality=85)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"
