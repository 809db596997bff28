"""Which operators compile, from the registries."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from tensorkiln import lower
from tensorkiln.graph.signatures import all_schemas
from tensorkiln.lower import ops
from tensorkiln.lower.ops.registry import OLDEST_OPSET

_INTRODUCTION = """\
# Operators

`tensorkiln ops --markdown` writes this page from the compiler's registry. Each operator compiles
from the opset shown to the newest. One marked *inlined* is compiled from its function body in the
specification. [Conformance](conformance.md) gives the results on the official test cases, and
[the notes on layers](layers.md) the attributes that are refused.
"""


@dataclass(frozen=True, order=True)
class Support:
    domain: str
    name: str
    since: int
    # "built-in", "function" for one that is inlined from its ONNX body, or "user".
    source: str


def supported_operators() -> list[Support]:
    introduced = _first_opsets()
    entries = [Support(*entry, "function") for entry in lower.inlined_operators()]
    for each in ops.definitions():
        since = max(each.since, introduced.get((each.domain, each.name), 1))
        entries.append(
            Support(each.domain, each.name, since, "user" if each.is_users else "built-in")
        )
    first: dict[tuple[str, str], Support] = {}
    for entry in sorted(entries):
        since = entry.since if entry.domain else max(entry.since, OLDEST_OPSET)
        first.setdefault((entry.domain, entry.name), replace(entry, since=since))
    return list(first.values())


def missing_operators() -> list[tuple[str, str]]:
    """The domain and name of each operator in the ONNX standard that does not compile."""
    supported = {(entry.domain, entry.name) for entry in supported_operators()}
    return sorted(_first_opsets().keys() - supported)


def markdown() -> str:
    lines = [_INTRODUCTION]
    absent = missing_operators()
    for domain, group in itertools.groupby(supported_operators(), lambda entry: entry.domain):
        left = [f"`{name}`" for owner, name in absent if owner == domain]
        lines += [f"## {domain or 'ai.onnx'}", ""]
        if left:
            lines += [f"Not supported: {', '.join(left)}.", ""]
        lines += ["| Operator | From opset |", "|---|--:|"]
        for entry in group:
            remark = " (inlined)" * (entry.source == "function")
            lines.append(f"| `{entry.name}`{remark} | {entry.since} |")
        lines.append("")
    return "\n".join(lines)


def _first_opsets() -> dict[tuple[str, str], int]:
    return {(schema.domain, schema.name): schema.since_version for schema in all_schemas()[::-1]}
