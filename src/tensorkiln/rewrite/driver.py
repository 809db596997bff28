"""Applying patterns until none fires."""

from __future__ import annotations

import difflib
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence

import onnx
import onnx_ir as ir

from tensorkiln.errors import ModelError
from tensorkiln.graph import describe, normalize
from tensorkiln.graph.signatures import signature_of
from tensorkiln.rewrite.applying import Applier
from tensorkiln.rewrite.cleanup import CLEANUPS, Cleanup
from tensorkiln.rewrite.editor import Editor
from tensorkiln.rewrite.library import BUILT_IN
from tensorkiln.rewrite.report import NearMatch, Report, Step
from tensorkiln.rewrite.rule import Pattern
from tensorkiln.rewrite.upgrade import newest_opset, raise_opset

# Each rewrite removes a node and adds only nodes of a later generation, so this ends any run.
_MOST_GENERATIONS = 8
# Real models settle in three or four. The bound keeps the time linear for all others.
_MOST_ROUNDS = 16


def rewrite(
    model: ir.Model,
    patterns: Iterable[Pattern] | None = None,
    opset: int | None = None,
    only: Collection[str] = (),
    skip: Collection[str] = (),
    stop_after: int | None = None,
    explain: str | None = None,
    *,
    exact: bool = False,
    for_compiler: bool = False,
) -> Report:
    """Rewrite a model in place, with the built-in patterns unless others are given.

    `opset` raises the model's. `only` chooses patterns by name; `skip` leaves out patterns and
    cleanups. `explain` names a pattern whose near matches the report should list. `exact` leaves
    out all that changes arithmetic by more than the order of a sum.

    With `for_compiler` the result is no longer standard ONNX: patterns fire whatever the model's
    opset, each new node has its own in `node.version`, and weights are neither read nor copied
    (those that change become `ir.LazyTensor`s).
    """
    available = _by_name(BUILT_IN if patterns is None else patterns)
    check_names([*only, *skip], [*available, *CLEANUPS])
    check_names([explain] if explain else [], list(available))
    if stop_after is not None and stop_after < 0:
        raise ModelError(f"--stop-after takes a number of rewrites, not {stop_after}")
    chosen = [
        pattern
        for name, pattern in available.items()
        if name not in skip and (name in only or not only)
        if not (exact and pattern.changes_arithmetic)
    ]

    report = Report(_count_operators(model))
    normalize(model)
    editor = Editor(model)
    if opset is None and any(node.version for node in model.graph.all_nodes()):
        opset = newest_opset(editor)
    if opset is not None:
        raise_opset(editor, opset)
    run = _Run(Applier(editor, exact, for_compiler), report, skip, stop_after)
    run.settle(chosen)
    if explain:
        report.near_matches = run.near_matches(available[explain])
    _drop_stale_annotations(editor)
    # Before version 4 every initializer had to be an input too.
    imports = [onnx.helper.make_opsetid(*entry) for entry in editor.facts.opsets.items()]
    needed = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True) if opset else 4
    model.ir_version = max(model.ir_version, needed, 4)
    report.operators_after = _count_operators(model)
    return report


class _Run:
    def __init__(
        self, applier: Applier, report: Report, skip: Collection[str], stop_after: int | None
    ) -> None:
        self._applier, self._editor, self._report = applier, applier.editor, report
        self._skip, self._stop_after = skip, stop_after
        self._generations: Counter[ir.Node] = Counter()

    def settle(self, patterns: Sequence[Pattern]) -> None:
        model, report = self._editor.model, self._report
        cleanup = Cleanup(self._applier, self._allow)
        ranked = sorted(patterns, key=lambda pattern: -pattern.priority)
        tiers = [list(tier) for _, tier in itertools.groupby(ranked, lambda p: p.priority)]

        def clean() -> None:
            cleanup.run(model.graph)
            report.dead_nodes += cleanup.remove_dead_code(model.graph)
            self._editor.flush()

        clean()
        for _ in range(_MOST_ROUNDS):
            before = len(report.steps)
            for tier in tiers:
                start = len(report.steps)
                for graph in list(model.graphs()):
                    self._sweep(graph, tier)
                if len(report.steps) > start:
                    clean()
            if len(report.steps) == before:
                break

    def _sweep(self, graph: ir.Graph, patterns: Sequence[Pattern]) -> None:
        present = {node.op_type for node in graph}
        by_root = defaultdict(list)
        for pattern in patterns:
            for op_type in pattern.outputs[0].roots:
                by_root[op_type].append(pattern)
        pending = list(reversed(graph))
        while pending and not self._report.stopped:
            node = pending.pop()
            for pattern in by_root.get(node.op_type, ()):
                if self._editor.is_alive(node) and pattern.outputs[0].needs <= present:
                    added = self._apply(pattern, node)
                    present.update(new.op_type for new in added)
                    pending += reversed(added)
        self._editor.flush()

    def _apply(self, pattern: Pattern, node: ir.Node) -> list[ir.Node]:
        proposal = self._applier.propose(pattern, node)
        if proposal is None:
            return []
        generation = self._generations[node] + 1
        if generation > _MOST_GENERATIONS and pattern.name not in self._report.unsettled:
            self._report.unsettled.append(pattern.name)
        if generation > _MOST_GENERATIONS or not self._allow(pattern.name, node):
            proposal.builder.discard()
            return []
        added = self._applier.commit(proposal)
        for new in added:
            self._generations[new] = generation
        return added

    def _allow(self, name: str, node: ir.Node) -> bool:
        if name in self._skip:
            return False
        if len(self._report.steps) == self._stop_after:
            self._report.stopped = True
            return False
        self._report.steps.append(Step(name, describe(node)))
        return True

    def near_matches(self, pattern: Pattern) -> list[NearMatch]:
        """The failed matches in the finished graph that got at least half as far as the best."""
        found = [
            near
            for node in list(self._editor.model.graph.all_nodes())
            if node.op_type in pattern.outputs[0].roots
            if (near := self._applier.explain(pattern, node))
        ]
        best = max((near.matched for near in found), default=0)
        nearest = [near for near in found if 2 * near.matched > best]
        return sorted(nearest, key=lambda near: -near.matched)


def _by_name(patterns: Iterable[Pattern]) -> dict[str, Pattern]:
    named: dict[str, Pattern] = {}
    for pattern in [patterns] if isinstance(patterns, Pattern | str) else patterns:
        if not isinstance(pattern, Pattern):
            raise ModelError(f"patterns must be Pattern objects, not {type(pattern).__name__}")
        if named.setdefault(pattern.name, pattern) is not pattern or pattern.name in CLEANUPS:
            raise ModelError(f"two patterns are named {pattern.name!r}", "Rename one.")
    return named


def check_names(names: Iterable[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "`tensorkiln patterns` lists them."
            raise ModelError(f"there is no pattern named {name!r}", hint)


def _count_operators(model: ir.Model) -> Counter[str]:
    return Counter(node.op_type for node in model.graph.all_nodes())


def _drop_stale_annotations(editor: Editor) -> None:
    """Forget each declared inner shape or type that contradicts the inferred one."""
    for node in editor.model.graph.all_nodes():
        if signature_of(node, editor.facts.opsets) is None:
            continue
        for value in node.outputs:
            facts = editor.facts[value]
            if value.is_graph_output():
                continue
            if facts.dtype and value.dtype not in (None, facts.dtype):
                value.type = value.shape = None
            if value.shape is not None and facts.shape is not None:
                agree = len(value.shape) == len(facts.shape) and all(
                    declared == size or not isinstance(declared, int)
                    for declared, size in zip(value.shape, facts.shape, strict=True)
                )
                value.shape = value.shape if agree else None
