"""The docstrings of the public transforms are their reference and their `--help` text."""

import doctest
import inspect

import pytest
from jsonargparse import ArgumentParser

from erasing_app import Flip, Generation, PadCrop, PixelDropout, PixelNoise, RandomErasing, RobustErasing
from erasing_app.transforms.geometry.crop_flip import AlternatingFlip

pytestmark = pytest.mark.parametrize(
    "transform_class",
    [RandomErasing, RobustErasing, PixelDropout, PixelNoise, PadCrop, Flip, AlternatingFlip, Generation],
)


def test_docstring_example_passes(transform_class):
    (example,) = doctest.DocTestFinder(recurse=False).find(transform_class)
    result = doctest.DocTestRunner().run(example)
    assert result.attempted > 0
    assert result.failed == 0


def test_docstring_provides_help_for_each_parameter(transform_class):
    parser = ArgumentParser()
    parser.add_class_arguments(transform_class)
    documented = {action.dest for action in parser._actions if action.help and action.help.endswith(".")}
    assert set(inspect.signature(transform_class).parameters) <= documented
