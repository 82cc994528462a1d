"""The manual's links resolve, its commands parse and its examples run."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

import erasing_app
from erasing_app.io.output_guard import OutputGuard
from erasing_app.runs.directory import RunDirectory
from erasing_app.settings.presets import list_presets
from tests.helpers.manual import PAGES, ROOT, list_code_blocks, read_example

STORED_RUN = ROOT / "tests/fixtures/format-1"


def find_in_pages(pattern):
    """Return the distinct (page path, match) pairs of `pattern` in the manual."""
    text_by_page = {page: page.read_text(encoding="utf-8").replace("\\\n", " ") for page in PAGES}
    return sorted({(page, match) for page, text in text_by_page.items() for match in re.findall(pattern, text, re.M)})


def list_anchors(page_path):
    text = re.sub(r"```.*?```", "", page_path.read_text(encoding="utf-8"), flags=re.S)
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return [re.sub(r"[^\w-]", "", heading.lower().replace(" ", "-")) for heading in headings]


COMMANDS = sorted({command.strip() for _, command in find_in_pages(r"^ *(?:srun )?erasing-app ([a-z]+ +[^#>\n]*)")})


def test_links_resolve():
    links = find_in_pages(r"\]\((?!http)([^)#]*)#?([^)]*)\)")
    assert links
    for page, (relative_path, anchor) in links:
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), (page.name, relative_path)
        assert not anchor or anchor in list_anchors(target), (page.name, relative_path, anchor)


def test_every_page_and_image_is_linked():
    linked_paths = {(page.parent / path).resolve() for page, path in find_in_pages(r"\]\((?!http)([^)#]+)")}
    assert {path.resolve() for path in (ROOT / "docs").rglob("*.*")} <= linked_paths


def test_named_scripts_and_presets_exist():
    paths = {path for _, path in find_in_pages(r"(?:benchmarks|tests|examples)/[\w/-]+\.\w+")}
    presets = {name for _, name in find_in_pages(r"(?:-c |`(?=with(?:out)?/))([a-z][\w/-]+)(?![\w./-])")}
    assert paths
    assert presets
    assert [path for path in paths if not (ROOT / path).exists()] == []
    assert presets <= list_presets().keys()


def test_architecture_page_names_exist():
    package_directory = ROOT / "erasing_app"
    text = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    source = "\n".join(path.read_text(encoding="utf-8") for path in package_directory.rglob("*.py"))
    identifiers = set(re.findall(r"`([A-Za-z_]\w+)[`(]", text)) - {"PYTHONPATH"}
    module_paths = set(re.findall(r"`(?!tests/)(\w+/[\w/]+\.py)`", text))
    assert "compute_losses" in identifiers
    assert identifiers - set(re.findall(r"\w+", source)) == set()
    assert {path for path in module_paths if not (package_directory / path).is_file()} == set()


class ParsingFinished(BaseException):
    """Stops a command when it creates its output guard, which is after parsing and before any work."""


@pytest.fixture
def custom_modules(tmp_path, monkeypatch):
    """Make the modules of the architecture page importable."""
    (tmp_path / "mine.py").write_text(read_example("architecture.md", "class Shades"), encoding="utf-8")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")


@pytest.mark.usefixtures("custom_modules")
@pytest.mark.parametrize("command", COMMANDS)
def test_command_parses(cli, command, tmp_path, monkeypatch):
    def stop_command(*args, **kwargs):
        raise ParsingFinished

    monkeypatch.setattr(OutputGuard, "__init__", stop_command)
    monkeypatch.chdir(tmp_path)
    Path("benchmarks").symlink_to(ROOT / "benchmarks")
    name, *arguments = shlex.split(command)
    if name == "presets" or {"--print_config", "--data.help"} & set(arguments):
        assert "batch_size" in cli(name, *arguments).out
        return
    if name not in ("fit", "sweep"):
        arguments = [STORED_RUN if re.match(r"runs/|RUN|resnet50\.", argument) else argument for argument in arguments]
    if name == "test":
        arguments += ["--out", "scores.json"]
    if name == "sweep":
        arguments += ["--seeds", "1"]
    with pytest.raises(ParsingFinished):
        cli(name, *arguments)


def test_reference_has_example_for_every_public_name():
    code = "".join(list_code_blocks(ROOT / "docs/python.md"))
    assert [name for name in erasing_app.__all__ if f"{name}(" not in code] == []


def check_transforms(variables):
    images = variables["images"]
    assert 32 < (variables["erased"] != images).flatten(1).any(1).sum() < 96
    for name in ("occluded", "dropped", "noisy", "cropped", "warped"):
        assert variables[name].shape == images.shape
        assert not variables[name].equal(images)
    assert variables["flipped"].equal(images.flip(-1))
    assert variables["warped_masks"].shape == (128, 32, 32)


def check_boxes(variables):
    assert variables["image"].shape == (3, 240, 320)
    assert variables["target"]["boxes"].tolist() in ([[20, 30, 120, 200]], [[200, 30, 300, 200]])


def check_training(variables):
    assert variables["trainer"].global_step == 300


def check_occlusion_report(variables):
    assert variables["low"] < variables["value"] < variables["high"]
    assert "bars-colour" in Path("report/report.html").read_text(encoding="utf-8")


def check_trained_run(variables):
    assert variables["labels"][0] == variables["labels"][1] in variables["run"].spec.classes


REFERENCE_CHECKS = [check_transforms, check_boxes, check_training, check_occlusion_report, check_trained_run]


@pytest.mark.parametrize(
    ("code", "check_variables"),
    list(zip(list_code_blocks(ROOT / "docs/python.md"), REFERENCE_CHECKS, strict=True)),
    ids=[check.__name__.removeprefix("check_") for check in REFERENCE_CHECKS],
)
def test_reference_example_runs(code, check_variables, tmp_path, monkeypatch):
    shutil.copytree(STORED_RUN, tmp_path / "runs/mine", ignore=shutil.ignore_patterns("recorded"))
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    variables = {
        "__name__": "example",
        "images": torch.randint(256, (1000, 1, 28, 28), dtype=torch.uint8),
        "labels": torch.arange(1000) % 10,
    }
    exec(code, variables)
    check_variables(variables)


def test_readme_example_runs():
    [code] = list_code_blocks(ROOT / "README.md")
    variables = {}
    exec(code, variables)
    assert variables["images"].shape == (16, 3, 32, 32)


def test_sweep_example_passes_check(cli, tiny_mnist_root, tmp_path):
    grid_path = tmp_path / "grid.yaml"
    grid_path.write_text(read_example("sweeps.md", language="yaml"), encoding="utf-8")
    assert "12 run(s) to train" in cli("sweep", grid_path, "--data.root", tiny_mnist_root, "--check").out


@pytest.mark.usefixtures("custom_modules")
def test_data_module_example_trains(cli, tmp_path):
    [command] = [command for command in COMMANDS if "mine.Shades" in command]
    cli(*shlex.split(command), "--run_dir", tmp_path / "run")
    assert RunDirectory(tmp_path / "run").read_summary()["test"]["error"] == 0


def test_task_example_matches_its_file():
    expected = (ROOT / "examples/regression.py").read_text(encoding="utf-8")
    assert read_example("architecture.md", "class Regression") == expected
