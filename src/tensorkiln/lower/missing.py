"""Gathering the nodes that cannot be compiled, so that one error names them all."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import onnx_ir as ir

from tensorkiln.errors import Error, UnsupportedError
from tensorkiln.graph import describe


class NotComputedError(Exception):
    """A value follows from a node that is refused. Lowering goes on without it."""


class RefusedNodesError(UnsupportedError):
    # Why each node is refused. There is no reason if its operator has no definition at all.
    reasons: Mapping[ir.Node, Error | None]

    def __reduce__(self) -> tuple[type[UnsupportedError], tuple[object, ...]]:
        """Another process gets the message without the graph."""
        return UnsupportedError, self.args


def refusal(reasons: Mapping[ir.Node, Error | None]) -> UnsupportedError:
    alike: dict[tuple[str, str | None], list[ir.Node]] = defaultdict(list)
    for node, reason in reasons.items():
        alike[
            f"{node.domain}.{node.op_type}".lstrip("."), None if reason is None else str(reason)
        ].append(node)
    lines, missing = [], []
    for (operator, text), nodes in alike.items():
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
