"""What the manual names outside its blocks exists too."""

import re

import pytest
import typer

from docs.blocks import FENCE, PAGES
from tensorkiln.cli.application import app

PROGRAM = typer.main.get_command(app)
pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))


def flags_of(*commands):
    options = (each for command in commands for each in command.params)
    return {"--help", *(flag for each in options for flag in each.opts + each.secondary_opts)}


def test_commands_and_options(page):
    every_flag = flags_of(PROGRAM, *PROGRAM.commands.values())
    for code in re.findall(r"`([^`]+)`", prose(page)):
        first, *_ = code.removeprefix("tensorkiln ").split() or [""]
        flags = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", code))
        if first in PROGRAM.commands:
            assert flags <= flags_of(PROGRAM.commands[first]), code
        elif first.startswith("--"):
            assert flags <= every_flag, code
        else:
            assert not code.startswith("tensorkiln "), code


def test_links(page):
    for file, anchor in re.findall(
        r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", re.sub("`[^`]+`", "", prose(page))
    ):
        linked = page.parent / file if file else page
        assert linked.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(linked), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
