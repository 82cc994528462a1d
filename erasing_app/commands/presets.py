"""List the presets and sweeps, or print one to edit: `erasing-app presets cifar10 > custom.yaml`."""

from argparse import ArgumentParser

from erasing_app.errors import create_unknown_name_error
from erasing_app.settings.presets import is_override_preset, list_presets, list_sweeps, read_preset_description


def main(arguments: list[str]) -> None:
    parser = ArgumentParser("erasing-app presets", description=__doc__, allow_abbrev=False)
    parser.add_argument("name", nargs="?", help="The preset to print.")
    name = parser.parse_args(arguments).name
    paths = list_presets() | list_sweeps()
    if name in paths:
        print(paths[name].read_text(encoding="utf-8"), end="")
    elif name:
        raise create_unknown_name_error("preset", name, paths)
    else:
        width = max(map(len, paths))
        groups = {
            "Presets (fit -c NAME)": [name for name in list_presets() if not is_override_preset(name)],
            "\nOverride presets (fit -c PRESET -c NAME)": filter(is_override_preset, list_presets()),
            "\nSweeps for the papers' tables and figures (sweep NAME)": list_sweeps(),
        }
        for title, names in groups.items():
            print(title, *(f"  {name:<{width}}  {read_preset_description(paths[name])}" for name in names), sep="\n")
