"""Gathering the nodes that cannot be compiled, so that one error names them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from tensorkiln.errors import Error, UnsupportedError
from tensorkiln.graph import describe
from tensorkiln.graph.naming import operator_name


class NotComputedError(Exception):
    """A value follows from a node that is refused. Lowering goes on without it."""


class RefusedNodesError(UnsupportedError):
    # Why each node is refused. There is no reason if its operator has no definition at all.
    reasons: Mapping[ir.Node, Error | None]

    def __reduce__(self) -> tuple[type[UnsupportedError], tuple[object, ...]]:
        """Another process gets the message without the graph."""
        return UnsupportedError, self.args


def grouped(reasons: Mapping[ir.Node, Error | None]) -> dict[tuple[str, str | None], list[ir.Node]]:
    """The nodes, by their operator and the text of their reason."""
    alike: dict[tuple[str, str | None], list[ir.Node]] = defaultdict(list)
    for node, reason in reasons.items():
        alike[operator_name(node), None if reason is None else str(reason)].append(node)
    return alike


def refusal(reasons: Mapping[ir.Node, Error | None]) -> UnsupportedError:
    lines, missing = [], []
    for (operator, text), nodes in grouped(reasons).items():
        named = describe(nodes[0]) + f" and {len(nodes) - 1} more" * (len(nodes) > 1)
        if text is None:
            missing.append(f"  {operator}: {named}")
        else:
            lines.append(f"{named}: {text}")
    if missing:
        lines += ["these operators are not supported:", *sorted(missing)]
        lines.append("`tensorkiln inspect` gives a remedy for each.")
    error = RefusedNodesError("\n".join(lines))
    error.reasons = reasons
    return error
