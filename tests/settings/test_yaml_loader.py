from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from erasing_app.errors import UserError
from erasing_app.runs.checkpoint import read_checkpoint
from erasing_app.runs.directory import RunDirectory
from erasing_app.settings.yaml_loader import read_settings

YAML_TEXT = "# résumé\nmodel:\n  lr: 1e-3\n  decay: 5.E-4\n  steps: 010\n  name: 2027-01-04\n"
YAML_TOKENS = [
    "a",
    ": ",
    "\n",
    " ",
    "- ",
    "[",
    "]",
    "{",
    "}",
    "&x ",
    "*x",
    "<<",
    "? ",
    "!!int ",
    "!!set ",
    "1e",
    "0x",
    ".",
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("yaml") / "metrics.csv"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_read_settings_accepts_any_encoding_and_newline(path, encoding, newline):
    path.write_text(YAML_TEXT, encoding, newline=newline)
    assert read_settings(path) == {"model": {"lr": 0.001, "decay": 0.0005, "steps": 10, "name": "2027-01-04"}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (YAML_TEXT.encode("cp1252"), "Save it as UTF-8"),
        (b"model:\n\tlr: 1\n", "not tabs"),
        ("model:\n  lr:\xa01\n  momentum: 0\n".encode(), "no-break spaces"),
        (b"", "contains no settings"),
        (b"a: !!python/object/apply:os.getcwd []", "constructor"),
        (b"a: &a [*a]", "nested too deeply"),
        (b"a: " + b"[" * 50_000, "cannot be read"),
        (b"#" * 2**19, "KiB"),
        ("".join(f"k{i + 1}: &{i + 1} [{f'*{i}, ' * (9 if i else 0)}1]\n" for i in range(12)).encode(), "values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_read_settings_rejects_invalid_or_oversized_file(path, content, message):
    path.write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_settings(path)


@settings(max_examples=300)
@given(
    st.binary() | st.lists(st.sampled_from([*YAML_TOKENS, "step", ","])).map(lambda tokens: "".join(tokens).encode())
)
def test_readers_return_data_or_raise_user_error_for_any_bytes(path, content):
    path.write_bytes(content)
    with suppress(UserError):
        assert isinstance(read_settings(path), dict)
    with suppress(UserError):
        assert all(isinstance(row["step"], int) for row in RunDirectory(path.parent).read_metrics())
    with pytest.raises(UserError):
        read_checkpoint(path)
