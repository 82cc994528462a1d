"""The manual's pages and their code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "data/README.md", *sorted((ROOT / "docs").glob("*.md"))]


def list_code_blocks(page_path, language="python"):
    """Return the fenced `language` blocks of the page at `page_path`."""
    return re.findall(rf"```{language}\n(.*?)```", page_path.read_text(encoding="utf-8"), re.S)


def read_example(page_name, substring="", language="python"):
    """Return the only `language` block of `docs/<page_name>` that contains `substring`."""
    [block] = [block for block in list_code_blocks(ROOT / "docs" / page_name, language) if substring in block]
    return block
