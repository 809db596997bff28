"""The patterns described for people, with their examples before and after."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from tensorkiln.graph import constant_array
from tensorkiln.graph.signatures import plain
from tensorkiln.rewrite.cleanup import CLEANUPS
from tensorkiln.rewrite.driver import check_names, rewrite
from tensorkiln.rewrite.examples import example_model
from tensorkiln.rewrite.library import FAMILIES, patterns_in
from tensorkiln.rewrite.rule import Pattern

_INTRODUCTION = """\
# Patterns

`tensorkiln patterns --markdown` writes this page from the examples with which the patterns are
tested. [Rewriting](rewriting.md) says how to use them and how to add one. A pattern that *changes
arithmetic* may round differently, by more than the order of a sum, and `--exact` leaves it out.
"""


def entries(patterns: Sequence[Pattern], name: str | None = None) -> list[dict[str, Any]]:
    """One entry for each pattern and cleanup, or just the named one with its example."""
    found = [
        {
            "name": pattern.name,
            "summary": pattern.summary,
            "opset": pattern.opset,
            "priority": pattern.priority,
            "changes_arithmetic": pattern.changes_arithmetic,
        }
        for pattern in patterns
    ]
    found += [
        {"name": key, "summary": text, "opset": 1, "priority": None, "changes_arithmetic": False}
        for key, text in CLEANUPS.items()
    ]
    if name is None:
        return found
    check_names([name], [*(pattern.name for pattern in patterns), *CLEANUPS])
    entry = next(entry for entry in found if entry["name"] == name)
    for pattern in patterns:
        if pattern.name == name and pattern.example:
            entry["example"] = {side: _listing(graph) for side, graph in _sides(pattern).items()}
    return [entry]


def markdown() -> str:
    blocks = [_INTRODUCTION.rstrip()]
    for family in FAMILIES:
        blocks.append(f"## {family.__doc__}")
        for pattern in patterns_in(family):
            notes = [f"Needs opset {pattern.opset}."] * (pattern.opset > Pattern.opset)
            notes += ["Changes arithmetic."] * pattern.changes_arithmetic
            blocks += [f"### `{pattern.name}`", " ".join([pattern.summary, *notes])]
            lines = [line for item in _sides(pattern).items() for line in _flowchart(*item)]
            blocks.append(
                "\n".join(["```mermaid", "flowchart LR", *lines, "before ==> after", "```"])
            )
    return "\n\n".join(blocks) + "\n"


def _sides(pattern: Pattern) -> dict[str, ir.Graph]:
    assert pattern.example is not None
    before, after = example_model(pattern.example), example_model(pattern.example)
    rewrite(after, [pattern])
    return {"before": before.graph, "after": after.graph}


def _listing(graph: ir.Graph) -> list[str]:
    names = {value: value.name or "" for value in (*graph.inputs, *graph.outputs)}
    lines = [f"{value.name}: {value.shape}" for value in graph.inputs]
    for index, node in enumerate(graph):
        results = [
            names.setdefault(each, f"t{index}" + "'" * i) for i, each in enumerate(node.outputs)
        ]
        lines.append(f"{', '.join(results)} = {_call(node, names)}")
    return lines


def _flowchart(title: str, graph: ir.Graph) -> list[str]:
    boxes = {value: f"{title[0]}{value.name}" for value in graph.inputs}
    lines = [f'{box}(["{value.name} {value.shape}"])' for value, box in boxes.items()]
    for index, node in enumerate(graph):
        box = f"{title[0]}{index}"
        sources = " & ".join(dict.fromkeys(boxes[each] for each in node.inputs if each in boxes))
        lines.append(f'{sources}{" --> " * bool(sources)}{box}["{_call(node, {})}"]')
        boxes.update(dict.fromkeys(node.outputs, box))
    return [f"subgraph {title}", *(f"  {line}" for line in ["direction TB", *lines]), "end"]


def _call(node: ir.Node, names: dict[ir.Value, str]) -> str:
    arguments = [_operand(value, names) for value in node.inputs]
    for name, attribute in node.attributes.items():
        is_type = name == "to"
        setting = ir.DataType(attribute.value).name.lower() if is_type else plain(attribute.value)
        arguments.append(f"{name}={_text(setting)}")
    return node.op_type if set(arguments) == {"·"} else f"{node.op_type}({', '.join(arguments)})"


def _operand(value: ir.Value | None, names: dict[ir.Value, str]) -> str:
    if value is None:
        return "none"
    if value.const_value is None:
        return names.get(value, "·")
    array = constant_array(value.const_value)
    is_short = array.size <= (8 if array.dtype.kind == "i" else 1)
    return _text(plain(array)) if is_short else f"const{list(array.shape)}"


def _text(setting: Any) -> str:
    if isinstance(setting, tuple):
        return f"[{', '.join(map(_text, setting))}]"
    return f"{setting:.5g}" if isinstance(setting, float) else str(setting)
