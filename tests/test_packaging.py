import os
import shutil
import subprocess
import sys
import sysconfig
import tomllib
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_pyproject_lists_every_package_directory():
    listed_names = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"][
        "packages"
    ]
    code_packages = {path.parent.relative_to(ROOT).parts for path in ROOT.glob("erasing_app/**/*.py")}
    preset_packages = {("erasing_app", *path.parent.relative_to(ROOT).parts) for path in ROOT.glob("configs/**/*.yaml")}
    assert set(listed_names) == {".".join(parts) for parts in code_packages | preset_packages}


def test_wheel_contains_every_file_and_finds_presets(tmp_path):
    source = tmp_path / "source"
    site = tmp_path / "site"
    for directory in ("erasing_app", "configs"):
        shutil.copytree(ROOT / directory, source / directory, ignore=shutil.ignore_patterns("__pycache__"))
    files = {path.relative_to(source).as_posix() for path in source.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", source], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.replace("erasing_app/configs", "configs") for name in wheel.namelist()} >= files
        wheel.extractall(site)
    # With -S no .pth file is read, so the editable install cannot substitute for the wheel.
    command = [sys.executable, "-S", "-m", "erasing_app", "presets"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), sysconfig.get_path("purelib")])}
    listed_names = subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
    assert all(name in listed_names for name in ("hands-fast", "with/robust", "erasing/table1"))
