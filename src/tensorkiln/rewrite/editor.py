"""Changing a graph in time that does not depend on its size."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from tensorkiln.graph import Inference, Names, constant_array, is_used
from tensorkiln.graph.building import make_node, remove_unused_constants, values_of
from tensorkiln.graph.signatures import is_tiny, subgraphs
from tensorkiln.rewrite.builder import detach

_REPLACEMENT = "replacement"


class Editor:
    """Keeps names unique, the outputs' names as they are, and the nodes in a runnable order."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.facts = Inference(model)
        # A new node's place extends that of the node it replaces, so places compare as nodes do.
        self.places: dict[ir.Node, tuple[int, ...]] = {}
        self._fresh = Names(model.graph).fresh
        self._node_names: set[str | None] = set()
        self._removed: dict[ir.Node, None] = {}
        self._make_names_unique()
        for index, node in enumerate(model.graph.all_nodes()):
            self.places[node] = (index,)
            self._node_names.add(node.name)

    def is_alive(self, node: ir.Node) -> bool:
        return node.graph is not None and node not in self._removed

    def insert(self, nodes: Sequence[ir.Node], before: ir.Node) -> None:
        """Add nodes and their loose constants, named after the node that they replace."""
        graph = before.graph
        assert graph is not None
        stem = next((value.name for value in before.outputs if value.name), before.op_type)
        for index, node in enumerate(nodes):
            self.places[node] = (*self.places[before], index)
            if node.name is None or node.name in self._node_names:
                node.name = self._fresh(f"{before.name or stem}_{node.op_type}")
            self._node_names.add(node.name)
            for value in node.inputs:
                if value is not None:
                    self.adopt(value, graph, f"{stem}_constant")
            for value in node.outputs:
                if value.name is None:
                    value.name = self._fresh(f"{stem}_{node.op_type}")
            if node.domain not in self.facts.opsets:
                self.model.opset_imports[node.domain] = self.facts.opsets[node.domain] = 1
        graph.insert_before(before, nodes)

    def adopt(self, value: ir.Value, graph: ir.Graph, stem: str) -> None:
        if value.graph is None and value.const_value is not None:
            value.name = self._fresh(stem)
            graph.register_initializer(value)

    def replace_by_constant(self, old: ir.Value, tensor: ir.TensorProtocol) -> None:
        graph = old.graph
        if graph is None or not is_used(old):
            return
        name = self._fresh(f"{old.name}_constant") if old.is_graph_output() else old.name
        new = ir.Value(name=name, const_value=_renameable(tensor))
        graph.register_initializer(new)
        self.replace(old, new)

    def replace(self, old: ir.Value, new: ir.Value, *, is_new: bool = False) -> None:
        """Make all users of a node's output use another value. A new one takes over its name."""
        producer, graph = old.producer(), old.graph
        assert producer is not None and graph is not None
        self.adopt(new, graph, f"{old.name}_constant")
        for user, index in old.uses():
            user.replace_input_with(index, new)
        if old.is_graph_output() and not can_become_output(new, graph):
            identity = _copy_of(new, self.facts[old].dtype)
            self.insert([identity], before=producer)
            self.facts.visit(identity)
            new = identity.outputs[0]
        old.meta[_REPLACEMENT] = new
        if old.is_graph_output() or (is_new and not new.is_graph_output()):
            new.name, new.type, new.shape = old.name, old.type, old.shape
            new.doc_string = old.doc_string
            new.metadata_props.update(old.metadata_props)
        if old.is_graph_output():
            for index, output in enumerate(graph.outputs):
                if output is old:
                    graph.outputs[index] = new

    def remove(self, node: ir.Node) -> None:
        """The node stops using its inputs at once, and leaves its graph at the next `flush`."""
        detach(node)
        for body in subgraphs(node):
            for inner in body.all_nodes():
                detach(inner)
        self._removed[node] = None

    def remove_unused(self, nodes: Iterable[ir.Node]) -> int:
        """Remove those nodes that nothing uses. Users must come before what they use."""
        count = 0
        for node in nodes:
            if self.is_alive(node) and not any(map(is_used, node.outputs)):
                self.remove(node)
                count += 1
        return count

    def flush(self) -> None:
        by_graph = defaultdict(list)
        for node in self._removed:
            by_graph[node.graph].append(node)
        for graph, nodes in by_graph.items():
            if graph is not None:
                graph.remove(nodes)
        self._removed.clear()

    def drop_unused_constants(self, graph: ir.Graph) -> None:
        for value in remove_unused_constants(graph):
            self.facts.forget(value)

    def _make_names_unique(self) -> None:
        """Sibling subgraphs may reuse a name, which would clash once a value moves."""
        values = dict.fromkeys(x for graph in self.model.graphs() for x in values_of(graph))
        owners = {value.name: value for value in reversed(values) if value.name}
        for value in values:
            if value.name and owners[value.name] is not value:
                if value.const_value is not None:
                    value.const_value = _renameable(value.const_value)
                value.name = self._fresh(value.name)


def successor(value: ir.Value) -> ir.Value:
    """The value that has taken this one's place, or else itself."""
    while _REPLACEMENT in value.meta:
        value = value.meta[_REPLACEMENT]
    return value


def can_become_output(value: ir.Value, graph: ir.Graph | None) -> bool:
    """An output needs a name of its own, and a node of its own graph to compute it."""
    producer = value.producer()
    return producer is not None and producer.graph is graph and not value.is_graph_output()


def _copy_of(value: ir.Value, dtype: ir.DataType | None) -> ir.Node:
    """Identity does not take the 6-bit floats."""
    if dtype is not None and dtype.name.startswith("FLOAT6"):
        return make_node("Cast", [value], {"to": dtype})
    return make_node("Identity", [value])


def _renameable(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    """Naming a tensor would write through to the caller's `ModelProto`."""
    if not isinstance(tensor, ir.TensorProtoTensor):
        return tensor
    if is_tiny(tensor):
        return ir.Tensor(constant_array(tensor), tensor.dtype)
    return ir.TensorProtoTensor(copy.copy(tensor.raw))
