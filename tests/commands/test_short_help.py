import re
import subprocess
import sys

import pytest

from erasing_app.commands.short_help import COMMAND_HELP
from erasing_app.settings.overrides import SETTING_GROUPS
from erasing_app.settings.presets import list_presets


def find_flags(text):
    return set(re.findall(r"--[\w.-]*\w", text))


@pytest.mark.parametrize("command", COMMAND_HELP)
def test_help_fits_two_screens_and_matches_parser(cli, command):
    short_help = cli(command, "--help").out
    assert len(short_help.splitlines()) <= 48
    assert max(map(len, short_help.splitlines())) <= 80

    parser_flags = find_flags(cli(command, "--help-all").out)
    command_flags = {flag for flag in parser_flags if flag[2:].partition(".")[0] not in SETTING_GROUPS}
    assert "--trainer.gradient_clip_val" in parser_flags
    assert command_flags - {"--help", "--config"} <= find_flags(short_help)

    class_help = cli(command, "--data.help", "Folder").out + cli(command, "--model.help", "Classification").out
    class_flags = {flag.replace(".init_args", "") for flag in find_flags(class_help)}
    assert find_flags(short_help) - {"--data.erasing.p"} <= parser_flags | class_flags


def test_fit_help_lists_presets_and_common_flags(cli):
    words = set(re.split(r"[\s,]+", cli("fit", "-c", "mnist", "-h").out))
    assert {*list_presets(), "-c", "--data.root", "--model.arch", "--run_dir", "--overwrite"} <= words


@pytest.mark.parametrize("arguments", [["--help"], ["presets"], ["fit", "--help"]], ids=" ".join)
def test_help_and_presets_import_neither_numpy_nor_torch(arguments):
    program = (
        f"import sys; from erasing_app.cli import main; main({arguments!r}); "
        "sys.exit('numpy' in sys.modules or 'torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True).returncode == 0
