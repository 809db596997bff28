"""Reading the innermost loops of a model's assembly, to see what the C compiler made of them."""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

_LABEL = re.compile(r"([.\w$]+):")
_BRANCH = re.compile(r"\s+(?:b\.?\w{0,2}|cbn?z|tbn?z|le|letp|j\w+)\s+(?:.*,\s*)?(\.L\w+)$")
_MULTIPLY_ADD = re.compile(
    r"\s+(?:fmla|smmla|\{vex\}|[su]dot|[su]ml[as]l|[su]adalp|smla|v?fma|vmla|vpdp)"
)
_STACK = re.compile(r"\b(?:sp|x29)\b|\(%rsp\)")


@dataclass(frozen=True)
class Loop:
    function: str
    lines: list[str]

    @property
    def multiply_adds(self):
        return [line for line in self.lines if _MULTIPLY_ADD.match(line)]

    @property
    def spills(self):
        return [line for line in self.lines if _STACK.search(line)]


def inner_loops(model, toolchain):
    """Each loop with multiply-adds in it, and no branch but its own."""
    with tempfile.TemporaryDirectory() as scratch:
        result = Path(scratch, "model.s")
        for source in model.manifest.sources:
            if not source.endswith("_weights.c"):
                flags = ["-O2", *model.manifest.cflags, "-S", source, "-o", str(result)]
                toolchain.run(flags, model.folder)
                yield from (x for x in _loops(result.read_text()) if x.multiply_adds)


def _loops(assembly):
    function, starts, lines = "", {}, []
    for line in assembly.splitlines():
        if label := _LABEL.match(line):
            function = function if label[1].startswith(".") else label[1]
            starts[label[1]] = len(lines)
        elif re.match(r"\s+[a-z{]", line):
            lines.append(line)
            if branch := _BRANCH.match(line):
                if branch[1] in starts:
                    yield Loop(function, lines[starts[branch[1]] :])
                starts = {}
