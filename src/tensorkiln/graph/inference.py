"""Types, shapes and computed sizes, node by node.

Only the graph's inputs and constants are believed: files often carry stale `value_info`.
ONNX's own inference does most of the work. It sees one node at a time and never a weight.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from tensorkiln import limits
from tensorkiln.graph import symbolic
from tensorkiln.graph.facts import SIZE_TYPES, Content, Facts
from tensorkiln.graph.naming import dimension_name
from tensorkiln.graph.shape_rules import CONTENTS, SHAPES, Site, rule_for
from tensorkiln.graph.signatures import (
    TINY,
    Signature,
    as_input,
    attribute_key,
    imported_opsets,
    is_tiny,
    signature,
    signature_of,
    subgraphs,
    tensor_key,
)
from tensorkiln.graph.symbolic import Dim
from tensorkiln.graph.traits import Trait, has_trait

# A type as ONNX's inference sees it, with each symbolic size replaced by a label.
_Sketch: TypeAlias = tuple[ir.DataType | None, tuple[int | str, ...] | None]
_Partial: TypeAlias = tuple[ir.DataType | None, Content | None]


class Inference:
    """The facts of every value, kept up to date by visiting nodes in an order that can run."""

    def __init__(self, model: ir.Model) -> None:
        self.opsets = imported_opsets(model)
        # What folding may still make.
        self.allowance = limits.Allowance(limits.MADE_CONSTANTS.most)
        self._facts = {value: _declared(value) for value in model.graph.inputs}
        self._visited_with: dict[ir.Node, list[Facts | None]] = {}
        self._answers: dict[Hashable, list[_Sketch] | str] = {}

    def __getitem__(self, value: ir.Value) -> Facts:
        if value not in self._facts:
            if value.is_graph_input():
                # A loop may change the shape of what it carries, whatever its body declares.
                self._facts[value] = Facts(_declared(value).dtype)
            elif value.const_value is not None:
                self._facts[value] = Facts.of_constant(value.const_value)
        return self._facts.get(value) or Facts()

    def __setitem__(self, value: ir.Value, facts: Facts) -> None:
        self._facts[value] = facts

    def forget(self, value: ir.Value) -> None:
        self._facts.pop(value, None)

    def visit_graph(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs(node):
                self.visit_graph(body)
            self.visit(node)

    def visit(self, node: ir.Node) -> str | None:
        """Infer a node's outputs, after its subgraphs'. Return ONNX's complaint, if it has one."""
        inputs = [None if value is None else self[value] for value in node.inputs]
        bodies = subgraphs(node)
        if not bodies and self._visited_with.get(node) == inputs:
            return None
        self._visited_with[node] = inputs
        known = signature_of(node, self.opsets)
        answer: Sequence[_Partial] | str = ()
        if known and bodies:
            answer = self._control_flow(node, bodies)
        elif known:
            answer = self._ask_onnx(node, known, inputs)
        complaint = answer if isinstance(answer, str) else None
        results = [] if isinstance(answer, str) else list(answer)
        results += [(None, None)] * (len(node.outputs) - len(results))
        site = None
        if known and results and complaint is None and node.domain == "":
            site = Site(node, self._in_newest_order(node, known, inputs))
            shape = rule(site) if (rule := rule_for(node, SHAPES)) else None
            results[0] = results[0][0], results[0][1] if shape is None else shape
        for value, (dtype, shape) in zip(node.outputs, results, strict=False):
            self._facts[value] = Facts(dtype, _with_symbols(value, shape))
        if site and (rule := rule_for(node, CONTENTS)):
            output = node.outputs[0]
            self._facts[output] = _with_content(self[output], rule(site))
        return complaint

    def _control_flow(self, node: ir.Node, bodies: list[ir.Graph]) -> list[_Partial]:
        results = [[self[value] for value in body.outputs] for body in bodies]
        if node.op_type == "If" and len(bodies) == 2:
            return [_either(*pair) for pair in zip(*results, strict=False)]
        if node.op_type in ("Loop", "Scan"):
            return [(facts.dtype, None) for facts in results[0][node.op_type == "Loop" :]]
        return []

    @staticmethod
    def _in_newest_order(
        node: ir.Node, known: Signature, inputs: list[Facts | None]
    ) -> list[Facts | None]:
        ordered = list(inputs)
        for name, position in known.moved.items():
            if name in node.attributes:
                ordered += [None] * (position + 1 - len(ordered))
                array = as_input(node.attributes[name], None)
                ordered[position] = Facts.of_constant(ir.Tensor(array))
        return ordered

    def _ask_onnx(
        self, node: ir.Node, known: Signature, inputs: list[Facts | None]
    ) -> list[_Partial] | str:
        if node.op_type == "Constant":
            tensor = constant_of(node)
            return [(tensor.dtype, Facts.of_constant(tensor).shape)] if tensor is not None else []
        bound = {
            known.input_type(position): facts.dtype
            for position, facts in enumerate(inputs)
            if facts and facts.dtype
        }
        labels: dict[Dim, str] = {}
        sketches: list[_Sketch | None] = []
        for position, facts in enumerate(inputs):
            dtype = (facts.dtype or bound.get(known.input_type(position))) if facts else None
            if facts and not dtype:
                cast = node.attributes.get("to") if node.op_type == "Cast" else None
                is_type = cast is not None and cast.value in ir.DataType.__members__.values()
                return [(ir.DataType(cast.value), facts.shape)] if cast and is_type else []
            sketches.append((dtype, _labelled(facts, labels)) if facts else None)
        data = {
            position: facts.tensor
            for position, facts in enumerate(inputs)
            if facts and facts.tensor is not None and is_tiny(facts.tensor)
            if not has_trait(node, Trait.BROADCASTS)
        }
        question = (
            id(known),
            attribute_key(node),
            tuple(sketches),
            tuple((position, tensor_key(tensor)) for position, tensor in data.items()),
            len(node.outputs),
        )
        if question not in self._answers:
            self._answers[question] = _infer_with_onnx(node, known, sketches, data)
        answer = self._answers[question]
        if isinstance(answer, str):
            return answer
        if labels and node.op_type == "Attention":
            # ONNX leaves a symbolic past out of the lengths of the other outputs.
            answer = [answer[0], *((dtype, None) for dtype, _ in answer[1:])]
        return [(dtype, _unlabelled(shape, labels)) for dtype, shape in answer]


def infer(model: ir.Model) -> Inference:
    inference = Inference(model)
    inference.visit_graph(model.graph)
    return inference


def constant_of(node: ir.Node) -> ir.TensorProtocol | None:
    """The dense tensor in a Constant node."""
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.TENSOR:
            return attribute.as_tensor()
        if name.startswith(("value_int", "value_float")):
            return ir.Tensor(np.array(attribute.value, np.int64 if "int" in name else np.float32))
    return None


def _declared(value: ir.Value) -> Facts:
    if not isinstance(value.type, ir.TensorType):
        return Facts()
    if value.shape is None:
        return Facts(value.dtype)
    return Facts(value.dtype, _with_symbols(value, tuple(map(_declared_size, value.shape))))


def _declared_size(size: int | ir.SymbolicDim) -> Dim | None:
    if isinstance(size, int):
        return size if size >= 0 else None
    name = dimension_name(size)
    return symbolic.named(name) if name else None


def _with_symbols(value: ir.Value, shape: Content | None) -> symbolic.Shape | None:
    if shape is None:
        return None
    return tuple(
        symbolic.unknown(value, axis) if size is None else size for axis, size in enumerate(shape)
    )


def _with_content(facts: Facts, content: Content | None) -> Facts:
    shape = facts.fixed_shape
    if content is None or shape is None or facts.dtype not in SIZE_TYPES:
        return facts
    if len(content) != math.prod(shape) or len(content) > TINY:
        return facts
    limit = 2**63 if facts.dtype == ir.DataType.INT64 else 2**31
    wrapped = [isinstance(size, int) and not -limit <= size < limit for size in content]
    return facts if any(wrapped) else replace(facts, content=content)


def _either(first: Facts, second: Facts) -> _Partial:
    dtype = first.dtype or second.dtype
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return dtype, None
    pairs = zip(first.shape, second.shape, strict=True)
    return dtype, tuple(left if left == right else None for left, right in pairs)


def _labelled(facts: Facts, labels: dict[Dim, str]) -> tuple[int | str, ...] | None:
    if facts.shape is None:
        return None
    return tuple(
        size if isinstance(size, int) else labels.setdefault(size, f"size{len(labels)}")
        for size in facts.shape
    )


def _unlabelled(shape: tuple[int | str, ...] | None, labels: dict[Dim, str]) -> Content | None:
    if shape is None:
        return None
    sizes = {label: size for size, label in labels.items()}
    # Some of ONNX's rules read a symbolic size as 0.
    return tuple(
        sizes.get(size) if isinstance(size, str) else size if size or not labels else None
        for size in shape
    )


def _infer_with_onnx(
    node: ir.Node,
    known: Signature,
    sketches: list[_Sketch | None],
    data: dict[int, ir.TensorProtocol],
) -> list[_Sketch] | str:
    names = [f"input{position}" if sketch else "" for position, sketch in enumerate(sketches)]
    outputs = [f"output{position}" for position in range(len(node.outputs))]
    proto = onnx.NodeProto(op_type=node.op_type, domain=node.domain, input=names, output=outputs)
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    types = {
        name: onnx.helper.make_tensor_type_proto(sketch[0] or 0, sketch[1])
        for name, sketch in zip(names, sketches, strict=True)
        if sketch
    }
    tensors = {
        names[position]: onnx.numpy_helper.from_array(tensor.numpy())
        for position, tensor in data.items()
    }
    if "ceil_mode" in node.attributes and node.domain == "":
        # Older versions count a last window that starts in the padding; no runtime does.
        known = signature("", node.op_type, 22) or known
    imports = [onnx.helper.make_opsetid(node.domain, known.schema.since_version)]
    try:
        inferred = onnx.shape_inference.infer_node_outputs(
            known.schema, proto, types, tensors, opset_imports=imports
        )
    except (
        onnx.shape_inference.InferenceError,
        onnx.checker.ValidationError,
        ValueError,
        IndexError,
        RuntimeError,
    ) as error:
        return str(error).splitlines()[0]
    return [_sketch(inferred.get(name, onnx.TypeProto()).tensor_type) for name in outputs]


def _sketch(tensor_type: onnx.TypeProto.Tensor) -> _Sketch:
    dtype = ir.DataType(tensor_type.elem_type) if tensor_type.elem_type else None
    if not tensor_type.HasField("shape"):
        return dtype, None
    return dtype, tuple(
        size.dim_value if size.HasField("dim_value") and size.dim_value >= 0 else size.dim_param
        for size in tensor_type.shape.dim
    )
