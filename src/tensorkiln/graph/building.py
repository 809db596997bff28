"""Making ONNX nodes, constants and graphs, under names that do not clash."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tensorkiln.dtypes import Array
from tensorkiln.graph.normalize import is_used, remove_dead_nodes
from tensorkiln.graph.signatures import NEWEST_OPSET, signature

# Where `onnx_ir` keeps a value's entry in the graph's `quantization_annotation`.
ANNOTATION = "quant_parameter_tensor_names"


def values_of(graph: ir.Graph) -> Iterator[ir.Value]:
    """The values that this graph defines, without those of its subgraphs."""
    yield from (*graph.inputs, *graph.initializers.values())
    yield from (value for node in graph for value in node.outputs)


class Names:
    """Hands out names that no value and no node of a model has yet."""

    def __init__(self, graph: ir.Graph | None = None, *, first_suffix: int = 1) -> None:
        self._taken: set[str | None] = set()
        self._suffixes: dict[str, Iterator[int]] = defaultdict(lambda: count(first_suffix))
        for each in () if graph is None else (graph, *graph.subgraphs()):
            self._taken.update(item.name for item in (*values_of(each), *each))

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}_{next(self._suffixes[wanted])}"
        self._taken.add(name)
        return name


def make_constant(array: Array | np.generic, name: str | None = None) -> ir.Value:
    """A constant that belongs to no graph yet."""
    tensor = ir.Tensor(np.asarray(array), name=name)
    return ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)


def make_node(
    op_type: str,
    inputs: Iterable[ir.Value | None],
    attributes: Mapping[str, Any] | None = None,
    outputs: int = 1,
    *,
    domain: str = "",
    opset: int = NEWEST_OPSET,
) -> ir.Node:
    """A node that has no names and belongs to no graph yet.

    Attributes take the types that the schema declares. Those that are None are left out, and so
    are absent inputs at the end.
    """
    operands = list(inputs)
    while operands and operands[-1] is None:
        operands.pop()
    known = signature(domain, op_type, opset)
    converted = [
        _attribute(name, setting, known.attributes.get(name) if known else None)
        for name, setting in (attributes or {}).items()
        if setting is not None
    ]
    return ir.Node(domain, op_type, operands, converted, num_outputs=outputs)


def _attribute(name: str, setting: Any, kind: ir.AttributeType | None) -> ir.Attr:
    if isinstance(setting, np.ndarray) and kind in (ir.AttributeType.TENSOR, None):
        return ir.AttrTensor(name, ir.Tensor(setting))
    if isinstance(setting, np.ndarray | np.generic):
        setting = setting.tolist()
    if kind == ir.AttributeType.FLOAT:
        setting = float(np.float32(setting))
    elif kind == ir.AttributeType.INTS:
        setting = [int(each) for each in setting]
    elif kind == ir.AttributeType.INT or isinstance(setting, int):
        setting = int(setting)
    return ir.convenience.convert_attribute(name, setting, kind)


class GraphBuilder:
    """Appends nodes to a graph. Constants go into the main graph, which all subgraphs can read."""

    def __init__(
        self, opset: int, graph: ir.Graph | None = None, names: Names | None = None
    ) -> None:
        """Start a main graph, or continue the one that is given."""
        self.opset = opset
        self.names = names or Names(graph)
        self.graph = ir.Graph([], [], nodes=[], name="main") if graph is None else graph
        self.main = self.graph
        self._shared: dict[Hashable, ir.Value] = {}

    def subgraph(self, name: str = "body") -> GraphBuilder:
        """A builder for a branch or a loop's body, with this one's names and constants."""
        inner = GraphBuilder(self.opset, names=self.names)
        inner.main, inner._shared = self.main, self._shared
        inner.graph.name = self.names.fresh(name)
        return inner

    def value(
        self,
        name: str,
        dtype: ir.DataType | None = None,
        shape: Sequence[int | str | None] | None = None,
    ) -> ir.Value:
        """A value that no node computes, to become an input."""
        return ir.val(self.names.fresh(name), dtype, None if shape is None else ir.Shape(shape))

    def constant(
        self, array: Array | np.generic, name: str = "constant", *, shared: bool = False
    ) -> ir.Value:
        """Equal constants that are `shared` are stored once, under the first one's name."""
        key = None
        if shared:
            key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
            if key in self._shared:
                return self._shared[key]
        value = make_constant(array, self.names.fresh(name))
        self.main.register_initializer(value)
        if shared:
            self._shared[key] = value
        return value

    def node(
        self,
        op_type: str,
        inputs: Iterable[ir.Value | None],
        attributes: Mapping[str, Any] | None = None,
        outputs: int = 1,
        *,
        name: str | None = None,
        domain: str = "",
        version: int = 1,
        before: ir.Node | None = None,
    ) -> ir.Node:
        """Add a node, named like its first output. `version` is that of a new domain."""
        opset = self.main.opset_imports.setdefault(domain, version) if domain else self.opset
        node = make_node(op_type, inputs, attributes, outputs, domain=domain, opset=opset)
        node.name = self.names.fresh(name or op_type)
        for index, value in enumerate(node.outputs):
            value.name = self.names.fresh(node.name) if index else node.name
        if before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(before, node)
        return node

    def finish(self, inputs: Iterable[ir.Value], outputs: Iterable[ir.Value]) -> ir.Graph:
        """Give the graph its ports, and drop the nodes that no output needs."""
        self.graph.inputs.extend(inputs)
        self.graph.outputs.extend(outputs)
        remove_dead_nodes(self.graph)
        return self.graph

    def model(self, metadata: Mapping[str, str] | None = None) -> ir.Model:
        """A model of the finished main graph, at the oldest IR version that has its opset."""
        remove_unused_constants(self.main)
        self.main.opset_imports[""] = self.opset
        needed = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", self.opset)])
        return ir.Model(
            self.main,
            ir_version=needed,
            producer_name="tensorkiln",
            metadata_props=dict(metadata or {}),
        )


def remove_unused_constants(graph: ir.Graph) -> list[ir.Value]:
    """Returns them. A scale or zero point that a port's annotation names counts as used."""
    ports = (*graph.inputs, *graph.outputs)
    annotated = {name for port in ports for name in port.meta.get(ANNOTATION, {}).values()}
    unused = [
        value
        for name, value in graph.initializers.items()
        if not (is_used(value) or value.is_graph_input() or name in annotated)
    ]
    for value in unused:
        del graph.initializers[value.name]  # type: ignore[arg-type]
    return unused
