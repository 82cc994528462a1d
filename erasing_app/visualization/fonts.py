"""Fonts for users' text. Different texts must look different, whichever fonts are installed."""

import os
from collections.abc import Iterator
from functools import cache, lru_cache
from importlib.util import find_spec
from pathlib import Path
from zlib import crc32

# A private-use code point. Only a placeholder font, which draws one box for a whole script, has a glyph for it.
PLACEHOLDER_CODE_POINT = 0x10FFFD


@cache
def get_default_font_path() -> Path:
    """Return the path of Matplotlib's DejaVu Sans, without importing Matplotlib."""
    matplotlib = find_spec("matplotlib")
    assert matplotlib is not None
    return Path(str(matplotlib.origin)).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf"


@lru_cache(maxsize=1024)
def resolve_drawable_text_and_font(text: str) -> tuple[str, Path]:
    """Return `text` and the path of the first installed font that has all its glyphs.

    If there is no such font, return the default font, and escape the characters that it lacks as Python does.
    """
    if text.isascii() and text.isprintable():
        return text, get_default_font_path()
    for path in _iterate_font_paths():
        if all(_has_glyph(path, character) for character in text):
            return text, path
    path = get_default_font_path()
    return "".join(character if _has_glyph(path, character) else ascii(character)[1:-1] for character in text), path


def shorten_text(text: str, max_length: int) -> str:
    """Return at most `max_length` characters. A checksum replaces the middle, so different texts stay different."""
    if len(text) <= max_length:
        return text
    marker = f"…{crc32(os.fsencode(text)) % 2**16:04x}…"
    tail_length = (max_length - len(marker)) // 2
    return text[: max_length - len(marker) - tail_length] + marker + text[len(text) - tail_length :]


def format_label(text: str, max_length: int) -> str:
    """Return `text` as one drawable line of at most `max_length` characters."""
    return shorten_text(resolve_drawable_text_and_font(" ".join(text.split()))[0], max_length)


def _iterate_font_paths() -> Iterator[Path]:
    """Yield the default font first, so that most texts need no search of the system's fonts."""
    yield get_default_font_path()
    yield from _find_system_font_paths()


@cache
def _find_system_font_paths() -> list[Path]:
    from matplotlib.font_manager import findSystemFonts

    return sorted(map(Path, findSystemFonts()), key=lambda path: ("bold" in path.name.lower(), path))


def _has_glyph(path: Path, character: str) -> bool:
    return character == "\n" or (character.isprintable() and ord(character) in _read_code_points(path))


@cache
def _read_code_points(path: Path) -> frozenset[int]:
    """Return the code points that a font draws: none for a damaged, bitmap or placeholder font."""
    from matplotlib.ft2font import FT2Font

    try:
        font = FT2Font(str(path))
        code_points = frozenset(font.get_charmap())
    except (OSError, RuntimeError):
        return frozenset()
    return code_points if font.scalable and PLACEHOLDER_CODE_POINT not in code_points else frozenset()
