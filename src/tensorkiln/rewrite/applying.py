"""Applying one pattern at one node, or saying why it does not apply."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from tensorkiln.errors import Error, ModelError
from tensorkiln.graph import describe, fold
from tensorkiln.rewrite import guards
from tensorkiln.rewrite.builder import Builder, Operand
from tensorkiln.rewrite.editor import Editor
from tensorkiln.rewrite.matcher import Match, Matcher, Observer
from tensorkiln.rewrite.report import NearMatch
from tensorkiln.rewrite.rule import Mismatch, Pattern, require
from tensorkiln.rewrite.terms import Variable


@dataclass(frozen=True)
class Proposal:
    """A replacement that has passed every check, and waits to be committed or discarded."""

    match: Match
    builder: Builder
    results: Sequence[ir.Value]
    position: ir.Node


@dataclass(frozen=True)
class Applier:
    editor: Editor
    exact: bool
    for_compiler: bool

    def propose(
        self, pattern: Pattern, node: ir.Node, observer: Observer | None = None
    ) -> Proposal | None:
        assert node.graph is not None
        facts = self.editor.facts
        matcher = Matcher(node.graph, facts, self.exact, observer)
        for match in matcher.matches(pattern.outputs, node):
            opset = facts.opsets.get("", 1)
            if self.for_compiler:
                opset = max(opset, pattern.opset, *(n.version or 0 for n in match.nodes))
            builder = Builder(facts, opset, portable=not self.for_compiler)
            try:
                return self._check(pattern, match, builder)
            except Mismatch as mismatch:
                builder.discard()
                if observer:
                    observer(match, node, str(mismatch))
        return None

    def _check(self, pattern: Pattern, match: Match, builder: Builder) -> Proposal:
        bound = {t.name: found for t, found in match.bound.items() if isinstance(t, Variable)}

        def run(function: Callable[..., Any], names: Sequence[str], *first: Builder) -> Any:
            arguments = {name: _wrapped(bound.get(name), builder) for name in names}
            try:
                return function(*first, **arguments)
            except (Mismatch, Error):
                raise
            except Exception as error:
                raise ModelError(
                    f"the pattern {pattern.name!r} failed at {describe(match.nodes[0])} with "
                    f"{type(error).__name__}: {error}",
                    f"Correct it, or add --skip {pattern.name}.",
                ) from error

        if pattern.when:
            require(run(pattern.when, pattern.when_parameters), "the condition does not hold")
        guards.check_enclosed(match, pattern.shares)
        guards.check_numbers(match, self.editor.facts)
        if pattern.rescales:
            guards.check_rounding_unseen(match, self.editor.facts)
        needed = pattern.opset
        require(builder.opset >= needed, f"the pattern needs opset {needed}. Add --opset {needed}.")
        built = run(pattern.replace, pattern.replace_parameters, builder)
        operands = built if isinstance(built, tuple | list) else (built,)
        if len(operands) != len(match.outputs) or not all(isinstance(o, Operand) for o in operands):
            raise ModelError(
                f"the replacement of the pattern {pattern.name!r} must return one value for each "
                f"of the match's {len(match.outputs)}"
            )
        results = [operand.value for operand in operands]
        guards.check_progress(match, results)
        for old, new in zip(match.outputs, results, strict=True):
            guards.check_same_type(match, old, new, self.editor.facts)
        position = guards.insertion_point(match, builder.nodes, results, self.editor)
        return Proposal(match, builder, results, position)

    def commit(self, proposal: Proposal) -> list[ir.Node]:
        """Make the change, and return the nodes that it adds."""
        editor, facts, match = self.editor, self.editor.facts, proposal.match
        nodes = proposal.builder.nodes
        editor.insert(nodes, before=proposal.position)
        for old, new in zip(match.outputs, proposal.results, strict=True):
            source, successor = old.producer(), new.producer()
            if source is not None and successor is not None and successor in nodes:
                successor.metadata_props.update(source.metadata_props)
                successor.doc_string = source.doc_string
                if source.name and successor.name and new is proposal.results[-1]:
                    successor.name = source.name
                # Later nodes know the result's sizes by the old symbols.
                if facts[old].shape is not None:
                    dtype = facts[old].dtype or facts[new].dtype
                    facts[new] = replace(facts[new], dtype=dtype, shape=facts[old].shape)
            editor.replace(old, new, is_new=successor in nodes)
        touched = sorted({*match.nodes, *nodes}, key=editor.places.__getitem__, reverse=True)
        editor.remove_unused(touched)
        for node in nodes:
            if editor.is_alive(node):
                facts.visit(node)
                self.fold(node)
        return nodes

    def fold(self, node: ir.Node, allow: Callable[[], bool] = lambda: True) -> bool:
        """Replace a node by constants if it can be."""
        is_alias = node.op_type in ("Identity", "Constant")
        if is_alias and node.outputs and node.outputs[0].is_graph_output():
            return False
        tensors = fold(node, self.editor.facts, defer=self.for_compiler)
        if tensors is None or not allow():
            return False
        for value, tensor in zip(node.outputs, tensors, strict=True):
            self.editor.replace_by_constant(value, tensor)
        self.editor.remove(node)
        return True

    def explain(self, pattern: Pattern, node: ir.Node) -> NearMatch | None:
        """The dead end at which most of the pattern had matched."""
        dead_ends: list[tuple[tuple[int, int, int], NearMatch]] = []

        def observe(match: Match, culprit: ir.Node | None, reason: str) -> None:
            if match.nodes:
                matched = len(set(match.nodes))
                where = describe(culprit or match.nodes[-1])
                progress = (len(match.outputs), matched, len(match.bound))
                dead_ends.append((progress, NearMatch(describe(node), matched, where, reason)))

        if proposal := self.propose(pattern, node, observe):
            proposal.builder.discard()
            reason = "it matches, but was skipped or stopped"
            return NearMatch(describe(node), len(set(proposal.match.nodes)), describe(node), reason)
        return max(dead_ends, key=lambda entry: entry[0])[1] if dead_ends else None


def _wrapped(found: Any, builder: Builder) -> Any:
    if isinstance(found, list):
        return [_wrapped(element, builder) for element in found]
    return Operand(found, builder) if isinstance(found, ir.Value) else found
