"""The rewrites that need to see more than a pattern does, in one pass over the graph."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from tensorkiln.graph.folding import is_pure
from tensorkiln.graph.signatures import attribute_key, subgraphs, tensor_key
from tensorkiln.graph.symbolic import Dim
from tensorkiln.rewrite.applying import Applier
from tensorkiln.rewrite.builder import Builder
from tensorkiln.rewrite.constants import uniform

CLEANUPS = {
    "fold_constants": "Computes what depends only on constants and fixed sizes.",
    "constant_branch": "Replaces an If whose condition is a constant by the branch that runs.",
    "earliest_size": "Reads a size from the first tensor that has it, which frees the later ones.",
    "common_subexpression": "Keeps one of two nodes that compute the same.",
}


@dataclass(frozen=True)
class _Scope:
    """What has been computed so far, in this graph or around it."""

    nodes: ChainMap[Hashable, ir.Node] = field(default_factory=ChainMap)
    sizes: ChainMap[Dim, tuple[ir.Value, int]] = field(default_factory=ChainMap)


class Cleanup:
    """Also brings the facts up to date. `allow(name, node)` is asked before each change."""

    def __init__(self, applier: Applier, allow: Callable[[str, ir.Node], bool]) -> None:
        self._applier, self._allow = applier, allow
        self._editor, self._facts = applier.editor, applier.editor.facts

    def run(self, graph: ir.Graph, outer: _Scope | None = None) -> None:
        scope = _Scope(outer.nodes.new_child(), outer.sizes.new_child()) if outer else _Scope()
        for value in graph.inputs:
            self._note_sizes(value, scope)
        pending = list(reversed(graph))
        while pending:
            pending += reversed(self._visit(pending.pop(), scope))
        self._editor.flush()

    def remove_dead_code(self, graph: ir.Graph) -> int:
        count = 0
        for node in reversed(graph):
            if self._editor.remove_unused([node]):
                count += 1
            else:
                count += sum(map(self.remove_dead_code, subgraphs(node)))
        self._editor.drop_unused_constants(graph)
        return count

    def _visit(self, node: ir.Node, scope: _Scope) -> list[ir.Node]:
        """Return the nodes that took this one's place."""
        if (inlined := self._inline_branch(node)) is not None:
            return inlined
        for body in subgraphs(node):
            self.run(body, scope)
        self._facts.visit(node)

        def allow_folding() -> bool:
            return node.op_type == "Constant" or self._allow("fold_constants", node)

        if self._applier.fold(node, allow_folding) or self._merge(node, scope):
            return []
        if replacement := self._read_size_earlier(node, scope):
            return replacement
        scope.nodes.setdefault(self._key(node), node)
        for value in node.outputs:
            self._note_sizes(value, scope)
        return []

    def _note_sizes(self, value: ir.Value, scope: _Scope) -> None:
        for axis, size in enumerate(self._facts[value].shape or ()):
            if not isinstance(size, int) and value.name:
                scope.sizes.setdefault(size, (value, axis))

    def _key(self, node: ir.Node) -> Hashable:
        # Key Shape nodes by input and not by value, or merging would undo `_read_size_earlier`.
        if len(node.outputs) == 1 and node.op_type != "Shape":
            result = self._facts[node.outputs[0]]
            if result.content is not None and None not in result.content:
                return result
        inputs = [self._facts[value].tensor if value else None for value in node.inputs]
        return (
            node.op_identifier(),
            node.version,
            attribute_key(node),
            tuple(
                value if tensor is None else tensor_key(tensor)
                for value, tensor in zip(node.inputs, inputs, strict=True)
            ),
            tuple(bool(value.name) for value in node.outputs),
        )

    def _merge(self, node: ir.Node, scope: _Scope) -> bool:
        if any(value.is_graph_output() for value in node.outputs):
            return False
        earlier = scope.nodes.get(self._key(node))
        if earlier is None or not is_pure(node, self._facts):
            return False
        if not self._allow("common_subexpression", node):
            return False
        for old, new in zip(node.outputs, earlier.outputs, strict=True):
            self._editor.replace(old, new)
        self._editor.remove(node)
        return True

    def _read_size_earlier(self, node: ir.Node, scope: _Scope) -> list[ir.Node]:
        if node.op_type not in ("Shape", "Gather", "Slice"):
            return []
        if not (node.inputs and node.inputs[0] and node.outputs):
            return []
        reader = node if node.op_type == "Shape" else node.inputs[0].producer()
        result = self._facts[node.outputs[0]]
        if reader is None or reader.op_type != "Shape" or len(result.content or ()) != 1:
            return []
        (size,) = result.content or ()
        if size is None or size not in scope.sizes:
            return []
        source, axis = scope.sizes[size]
        if source is reader.inputs[0] or not self._allow("earliest_size", node):
            return []
        op = Builder(self._facts, self._facts.opsets[""])
        gathered = op.Gather(op.Shape(op.operand(source)), np.full(result.fixed_shape or (), axis))
        self._editor.insert(op.nodes, before=node)
        self._editor.replace(node.outputs[0], gathered.value, is_new=True)
        self._editor.remove(node)
        return op.nodes

    def _inline_branch(self, node: ir.Node) -> list[ir.Node] | None:
        if node.op_type != "If" or node.domain or not node.inputs or node.inputs[0] is None:
            return None
        condition = uniform(self._facts[node.inputs[0]].tensor)
        name = "then_branch" if condition else "else_branch"
        if condition is None or name not in node.attributes or node.graph is None:
            return None
        branch = node.attributes[name].as_graph()
        if len(branch.outputs) != len(node.outputs) or not self._allow("constant_branch", node):
            return None
        nodes, results = list(branch), list(branch.outputs)
        branch.outputs.clear()
        branch.remove(nodes)
        for key in list(branch.initializers):
            node.graph.register_initializer(branch.initializers.pop(key))
        self._editor.insert(nodes, before=node)
        for old, new in zip(node.outputs, results, strict=True):
            self._editor.replace(old, new)
        self._editor.remove(node)
        return nodes
