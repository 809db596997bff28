"""Every command and snippet in the README and docs/ runs.

A page's blocks run from top to bottom in one folder, which starts with a copy of examples/. Shell
blocks stop at their first failure, and Python blocks share a namespace that has `tk` and `np`.
What the page takes for granted is made by setups/PAGE.py, which runs first in that folder and
namespace. `Block` lists the words that may follow a block's language.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from docs.blocks import PAGES, ROOT, blocks_of
from docs.fragments import shell


def cases():
    for page in PAGES:
        blocks = [block for block in blocks_of(page) if block.is_tested]
        if quick := [block for block in blocks if not block.slow]:
            yield pytest.param(page, quick, id=page.stem)
        if quick != blocks:
            yield pytest.param(page, blocks, id=f"{page.stem}-whole", marks=pytest.mark.slow)


@pytest.mark.usefixtures("own_operators")
@pytest.mark.parametrize(("page", "blocks"), list(cases()))
def test_a_pages_blocks_run(page, blocks, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    names = {"__name__": page.stem, "tk": tk, "np": np}
    setup = Path(__file__).with_name("setups") / f"{page.stem.lower().replace('-', '_')}.py"
    runnable = [block for block in blocks if not block.lacking]
    if runnable and setup.exists():
        exec(compile(setup.read_text(encoding="utf-8"), setup, "exec"), names)
    for block in runnable:
        try:
            run(block, page, names)
        except Exception as error:
            error.add_note(f"in the block at {page.relative_to(ROOT)}:{block.line}")
            raise
    if lacking := sorted({name for block in blocks for name in block.lacking}):
        pytest.skip(f"some blocks need {', '.join(lacking)}")


def run(block, page, names):
    if block.file:
        Path(block.file).parent.mkdir(parents=True, exist_ok=True)
        Path(block.file).write_text(block.text, encoding="utf-8")
    elif block.check:
        names[block.check](block.text)
    elif block.language == "sh":
        shell(block.text, int(block.status))
    elif block.language == "python":
        exec(compile("\n" * block.line + block.text, page, "exec"), names)
    else:
        raise AssertionError(f"a {block.language} block needs file=, check= or skip=")
