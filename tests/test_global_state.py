"""The Python interface leaves the state of the process as it was."""

import os
import subprocess
import sys
from pathlib import Path

FORMAT_1_RUN = Path(__file__).parent / "fixtures/format-1"
PROGRAM = """
import logging, os, random, signal, sys, warnings

# Import these first: the state that they change is outside this test's scope.
import jsonargparse._common, lightning.pytorch.cli, numba, numpy, timm, torch, torchvision.transforms.v2
import matplotlib.figure, scipy.stats
from PIL import Image, ImageFile


def get_state():
    loggers = logging.root.manager.loggerDict
    return {
        "warning filters": list(warnings.filters),
        "Pillow": (Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES),
        "loggers": {name: logger.level for name, logger in loggers.items() if getattr(logger, "level", 0)},
        "root logger": (logging.root.level, list(logging.root.handlers)),
        "Trainer": {name: str(hint) for name, hint in lightning.Trainer.__init__.__annotations__.items()},
        "jsonargparse": str([jsonargparse._common.subclasses_enabled_types, jsonargparse._common.parsing_settings]),
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "torch RNG": hash(torch.get_rng_state().numpy().tobytes()),
        "other RNGs": hash((random.getstate(), numpy.random.get_state()[1].tobytes())),
        "torch": (torch.get_num_threads(), torch.is_grad_enabled(), torch.get_default_dtype()),
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
    }


def print_changes(step):
    for name, value in get_state().items():
        if value != state[name]:
            added = [item for item in value if item not in state[name]] if isinstance(value, list | dict) else ""
            print(step, "changed", name, added)
            state[name] = value


state = get_state()
import erasing_app

for name in erasing_app.__all__:
    getattr(erasing_app, name)
    print_changes(name)
run = erasing_app.Trained(sys.argv[1])
assert run.task.spec == run.spec
run.erasing_transform
print_changes("opening a run")
dataset = [(torch.zeros(run.spec.channels, *run.spec.size), 0)] * 2
result = erasing_app.measure_occlusion(run.task, dataset, occluders=["rectangle-noise"], levels=[0.2])
print_changes("measuring")
erasing_app.write_occlusion_report(result, sys.argv[2])
print_changes("reporting")
"""


def test_public_interface_changes_no_global_state(tmp_path):
    command = [sys.executable, "-c", PROGRAM, FORMAT_1_RUN, tmp_path / "report"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (0, ""), process.stderr


def test_random_erasing_needs_no_writable_numba_cache(tmp_path):
    (tmp_path / "file").touch()
    environment = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": f"{tmp_path}/file/x"}
    program = (
        "from erasing_app import RandomErasing; from erasing_app.transforms.erasing import rectangle_sampler; "
        "print(rectangle_sampler._sample_rectangles.stats.cache_path, "
        "RandomErasing(1).rectangle_sampler.sample_rectangles(1, 16, 16, 0).any())"
    )
    process = subprocess.run([sys.executable, "-c", program], env=os.environ | environment, capture_output=True)
    assert process.stdout.split() == [b"None", b"True"], process.stderr


def test_numba_cache_is_requested_in_one_module():
    package = Path(__file__).parents[1] / "erasing_app"
    assert [path.name for path in package.rglob("*.py") if " cache=True" in path.read_text().replace("(", " ")] == [
        "jit.py"
    ]
