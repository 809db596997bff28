"""What a run of the rewriter did, and what it nearly did."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Step:
    name: str
    node: str


@dataclass(frozen=True)
class NearMatch:
    end: str
    """The node whose output would have been replaced."""
    matched: int
    """How many nodes fitted."""
    node: str
    reason: str


@dataclass
class Report:
    operators_before: Counter[str]
    operators_after: Counter[str] = field(default_factory=Counter)
    steps: list[Step] = field(default_factory=list)
    dead_nodes: int = 0
    stopped: bool = False
    """Whether `stop_after` held back a rewrite."""
    unsettled: list[str] = field(default_factory=list)
    """The patterns that were stopped because they kept rewriting their own results."""
    near_matches: list[NearMatch] = field(default_factory=list)

    @property
    def counts(self) -> Counter[str]:
        return Counter(step.name for step in self.steps)

    @property
    def nodes_before(self) -> int:
        return self.operators_before.total()

    @property
    def nodes_after(self) -> int:
        return self.operators_after.total()

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": 1,
            "nodes_before": self.nodes_before,
            "nodes_after": self.nodes_after,
            "operators_before": dict(sorted(self.operators_before.items())),
            "operators_after": dict(sorted(self.operators_after.items())),
            "counts": dict(self.counts.most_common()),
            "dead_nodes": self.dead_nodes,
            "last_step": vars(self.steps[-1]) if self.steps else None,
            "stopped": self.stopped,
            "unsettled": self.unsettled,
            "near_matches": [vars(near) for near in self.near_matches],
        }
