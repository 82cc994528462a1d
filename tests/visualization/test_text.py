"""Class names and file names in drawings and plots."""

import numpy as np
import pytest
import torch
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from erasing_app.visualization import fonts
from erasing_app.visualization.confusion_matrix import plot_confusion_matrix, select_confusion_matrix_classes
from erasing_app.visualization.drawing import draw_boxes
from erasing_app.visualization.figures import create_figure
from erasing_app.visualization.image_grid import save_image_grid


def render_boxes(name, path):
    draw_boxes(Image.new("RGB", (240, 60)), np.array([[5, 20, 50, 50, 0, 0]], np.float32), [name]).save(path)


def render_grid(name, path):
    save_image_grid({"heading": (torch.zeros(1, 3, 8, 8, dtype=torch.uint8), [name])}, path)


def render_confusion(name, path):
    plot_confusion_matrix(np.array([0, 1]), np.array([0, 1]), [name, "other"], path)


def render_title(name, path):
    with create_figure(path, 12, 1) as figure:
        figure.suptitle(name)


@pytest.mark.filterwarnings("error:Glyph")
@pytest.mark.parametrize("render", [render_boxes, render_grid, render_confusion, render_title])
@pytest.mark.parametrize("template", ["{}", "塑料" * 5 + "{}" + "瓶子" * 5], ids=["short", "long"])
def test_drawings_distinguish_chinese_names(render, template, tmp_path):
    render(template.format("狗"), tmp_path / "dog.png")
    render(template.format("猫"), tmp_path / "cat.png")
    assert Image.open(tmp_path / "dog.png").tobytes() != Image.open(tmp_path / "cat.png").tobytes()


@pytest.fixture
def installed_font(tmp_path, monkeypatch):
    """The only system fonts are a damaged file and a font that has one character."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((500, 900))
    pen.lineTo((900, 0))
    pen.closePath()
    glyphs = {".notdef": TTGlyphPen(None).glyph(), "dog": pen.glyph()}
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap({ord("狗"): "dog"})
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.save(tmp_path / "dog.ttf")
    (tmp_path / "damaged.ttf").write_bytes(b"not a font")
    monkeypatch.setattr(fonts, "_find_system_font_paths", lambda: [tmp_path / "damaged.ttf", tmp_path / "dog.ttf"])
    fonts.resolve_drawable_text_and_font.cache_clear()
    yield tmp_path / "dog.ttf"
    fonts.resolve_drawable_text_and_font.cache_clear()


def test_resolve_text_uses_installed_font_or_escapes(installed_font):
    assert fonts.resolve_drawable_text_and_font("狗") == ("狗", installed_font)
    assert fonts.resolve_drawable_text_and_font("кот") == ("кот", fonts.get_default_font_path())
    assert fonts.resolve_drawable_text_and_font("кот 猫\udcff") == ("кот \\u732b\\udcff", fonts.get_default_font_path())


@given(st.text(max_size=80), st.integers(8, 40))
def test_format_label_returns_one_short_printable_line(text, max_length):
    label = fonts.format_label(text, max_length)
    assert len(label) <= max_length
    assert label.isprintable()


def test_select_classes_keeps_most_frequent_confusions():
    labels = np.concatenate([np.arange(10_000), [9_000] * 3])
    predictions = np.concatenate([np.arange(10_000), [7_000] * 3])
    selected = select_confusion_matrix_classes(labels, predictions, 10_000)
    assert len(selected) == 40
    assert {7_000, 9_000} <= set(selected)
