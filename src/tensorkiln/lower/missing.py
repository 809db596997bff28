"""Gathering the nodes that cannot be compiled, so that one error names them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from tensorkiln.errors import Error, UnsupportedError
from tensorkiln.graph import describe
from tensorkiln.graph.naming import node_name, operator_name


class NotComputedError(Exception):
    """A value follows from a node that is refused. Lowering goes on without it."""


class RefusedNodesError(UnsupportedError):
    # Why each node is refused. There is no reason if its operator has no definition at all.
    reasons: Mapping[ir.Node, Error | None]


def grouped(reasons: Mapping[ir.Node, Error | None]) -> dict[tuple[str, str | None], list[ir.Node]]:
    """The nodes, by their operator and the text of their reason."""
    alike: dict[tuple[str, str | None], list[ir.Node]] = defaultdict(list)
    for node, reason in reasons.items():
        alike[operator_name(node), None if reason is None else str(reason)].append(node)
    return alike


def refusal(reasons: Mapping[ir.Node, Error | None]) -> UnsupportedError:
    groups = grouped(reasons)
    lines, missing = [], []
    for (operator, text), nodes in groups.items():
        named = describe(nodes[0]) + f" and {len(nodes) - 1} more" * (len(nodes) > 1)
        if text is None:
            missing.append(f"  {operator}: {named}")
        else:
            lines.append(f"{named}: {text}")
    if missing:
        lines += ["these operators are not supported:", *sorted(missing)]
    remedy = "`tensorkiln inspect` gives a remedy for each." if missing else ""
    node, reason = next(iter(reasons.items()))
    error = RefusedNodesError("\n".join(lines), remedy, node=node_name(node))
    if reason is not None and len(groups) == 1:
        error.cause, error.remedy = reason.cause, reason.remedy
    error.reasons = reasons
    return error
