"""The base presets, override presets and sweeps that are installed with the package."""

from importlib import import_module
from pathlib import Path

from erasing_app.errors import UserError, create_unknown_name_error

CONFIG_EXTENSIONS = (".yaml", ".yml", ".json")

_PRESET_DIRECTORY = Path(str(import_module("erasing_app.configs").__file__)).parent


def list_presets() -> dict[str, Path]:
    """Return the path of each preset by name, base presets before override presets."""
    return {name: path for name, path in _find_yaml_files(_PRESET_DIRECTORY).items() if not name.startswith("sweeps/")}


def list_sweeps() -> dict[str, Path]:
    """Return the path of each built-in sweep by name."""
    return _find_yaml_files(_PRESET_DIRECTORY / "sweeps")


def _find_yaml_files(directory: Path) -> dict[str, Path]:
    paths = {path.relative_to(directory).with_suffix("").as_posix(): path for path in directory.rglob("*.yaml")}
    return {name: paths[name] for name in sorted(paths, key=lambda name: (is_override_preset(name), name))}


def is_override_preset(name: str) -> bool:
    return "/" in name


def read_preset_description(path: Path) -> str:
    """Return the comment on the first line of the preset at `path`."""
    return path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")


def find_config_file(name: str) -> Path:
    """Return the path for `--config NAME`: that of the preset `name`, or else the file `name`."""
    presets = list_presets()
    if name in presets:
        return presets[name]
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        raise UserError(f"--config {name} is a directory. Pass a YAML file, such as a run's config.yaml, or a preset.")
    if path.suffix in CONFIG_EXTENSIONS:
        raise UserError(f"There is no file {name}. Check the path, or see `erasing-app presets`.")
    raise create_unknown_name_error("preset", name, presets)
