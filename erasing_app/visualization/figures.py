"""The style, fonts and saving of Matplotlib figures."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from erasing_app.io.files import write_file_atomically
from erasing_app.visualization.fonts import get_default_font_path, resolve_drawable_text_and_font

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextmanager
def create_figure(path: Path, width: float, height: float) -> Iterator["Figure"]:
    """Yield a figure of `width` by `height` inches, then save it to `path`. Text is not parsed as math."""
    from matplotlib import rc_context  # the import takes 0.3 s, which commands without plots avoid
    from matplotlib.figure import Figure

    style: Any = {"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False, "font.size": 9}
    with rc_context(style):
        figure = Figure((width, height), dpi=110, layout="constrained")
        yield figure
        _assign_fonts(figure)
        with write_file_atomically(path) as temporary_path:
            figure.savefig(temporary_path)


def _assign_fonts(figure: "Figure") -> None:
    """Give each text a font that has its glyphs. Drawing resets tick labels, so pass those through `format_label`."""
    from matplotlib.font_manager import FontProperties
    from matplotlib.text import Text

    for artist in figure.findobj(Text):
        text, path = resolve_drawable_text_and_font(artist.get_text())
        artist.set_text(text)
        if path != get_default_font_path():
            artist.set_fontproperties(FontProperties(fname=path, size=artist.get_fontsize()))
