import subprocess
import sys

import pytest

IMPORTS = "import atexit, gc, os, sys; from erasing_app.runtime.startup import import_command_module\n"


def run_python(program):
    return subprocess.run([sys.executable, "-c", IMPORTS + program], capture_output=True, text=True, check=True)


@pytest.fixture(scope="module")
def command_process():
    """A finished process that imported a command, and wrote to file descriptor 2 in its last exit handler."""
    return run_python(
        "atexit.register(os.write, 2, b'native message')\n"
        "import_command_module('erasing_app.commands.fit')\n"
        "print(gc.isenabled(), *{'scipy.signal', 'scipy.stats', 'scipy.optimize'} & set(sys.modules))\n"
        "import scipy.signal; print(*scipy.signal.convolve([1, 2], [1, 1]))"
    )


def test_import_command_module_defers_slow_scipy_modules(command_process):
    assert command_process.stdout.split() == ["True", "1", "3", "2"]


def test_import_command_module_neither_hides_nor_adds_stderr_output_at_exit(command_process):
    assert command_process.stderr == "native message"


def test_import_command_module_loads_scipy_signal_on_demand(tmp_path):
    (tmp_path / "filters.py").write_text("from scipy.signal import convolve\nfrom scipy.signal.windows import boxcar")
    process = run_python(
        f"sys.path.append({str(tmp_path)!r})\n"
        "module = import_command_module('filters')\n"
        "print(*module.convolve(module.boxcar(2), [1, 1]))"
    )
    assert process.stdout.split() == ["1.0", "2.0", "1.0"]


@pytest.mark.skipif(sys.platform != "linux", reason="on other platforms, a script needs a main guard")
def test_workers_do_not_rerun_main_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch, erasing_app\n"
        "images, labels = torch.zeros(8, 1, 4, 4, dtype=torch.uint8), torch.zeros(8, dtype=torch.int64)\n"
        "print(len(list(erasing_app.Packages(images, labels, batch_size=2, num_workers=1))))"
    )
    assert subprocess.run([sys.executable, script], capture_output=True, text=True).stdout == "4\n"


@pytest.mark.parametrize(
    ("statement", "expected_status"), [("pass", 0), ("sys.exit()", 0), ("sys.exit(143)", 143), ("1 / 0", 1)]
)
def test_skip_interpreter_teardown_keeps_status_handlers_and_buffered_output(tmp_path, statement, expected_status):
    code = f"""
import atexit, sys
from erasing_app.runtime.startup import skip_interpreter_teardown
with skip_interpreter_teardown():
    atexit.register(print, "handler", file=sys.stderr)
    file = open("unclosed.txt", "w")
    file.write("buffered")
    print("output")
    {statement}
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (expected_status, "output\n")
    assert result.stderr.endswith("handler\n")
    assert ("ZeroDivisionError" in result.stderr) == (expected_status == 1)
    assert (tmp_path / "unclosed.txt").read_text() == "buffered"
