"""The fenced blocks of the manual, and the words after their language that say how to test them."""

import importlib.util
import re
import shutil
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

FENCE = re.compile(r"^( *)```([^\n]*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
_ONLY_SHOWN = ("", "text", "json", "mermaid")


@dataclass(frozen=True)
class Block:
    line: int
    language: str
    text: str
    # It runs under `make test-slow` alone.
    slow: bool = False
    # Programs or Python modules, with commas between, without which it is left out.
    needs: str = ""
    # The exit status of a shell block.
    status: str = "0"
    # It is saved under this name, for a later block to use.
    file: str = ""
    # It is passed to the function of this name in the page's setup.
    check: str = ""
    # Why no test can run it.
    skip: str = ""

    @property
    def is_tested(self):
        return not self.skip and bool(self.file or self.check or self.language not in _ONLY_SHOWN)

    @property
    def lacking(self):
        wanted = filter(None, self.needs.split(","))
        return [name for name in wanted if not (shutil.which(name) or _is_module(name))]


def blocks_of(page):
    content, blocks = page.read_text(encoding="utf-8"), []
    for match in FENCE.finditer(content):
        language, *words = match[2].split() or [""]
        settings = {key: value or True for key, _, value in (x.partition("=") for x in words)}
        line = content.count("\n", 0, match.start()) + 1
        blocks.append(Block(line, language, textwrap.dedent(match[3]), **settings))
    return blocks


def _is_module(name):
    return name.isidentifier() and importlib.util.find_spec(name) is not None
