"""Gathering the operators that cannot be compiled, so that one error names them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import onnx_ir as ir

from tensorkiln.errors import UnsupportedError
from tensorkiln.graph import describe


class NotComputedError(Exception):
    """A value follows from an operator that is missing. Lowering goes on without it."""


def refusal(nodes: Iterable[ir.Node]) -> UnsupportedError:
    by_name: dict[str, list[ir.Node]] = defaultdict(list)
    for node in nodes:
        by_name[f"{node.domain}.{node.op_type}".lstrip(".")].append(node)
    lines = [
        f"  {name}: {describe(found[0])}" + (f" and {len(found) - 1} more" * (len(found) > 1))
        for name, found in sorted(by_name.items())
    ]
    return UnsupportedError(
        "\n".join(["these operators are not supported:", *lines])
        + "\n`tensorkiln ops` lists those that are."
    )
