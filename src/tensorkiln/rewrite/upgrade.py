"""Raising a model's opset in place.

ONNX's own converter copies every weight, and refuses operators that it does not know. Most new
versions only allow more types or turn an attribute into an input; the rest have a function here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph import describe
from tensorkiln.graph.signatures import NEWEST_OPSET, Signature, as_input, plain, signature
from tensorkiln.rewrite.builder import Builder, Operand
from tensorkiln.rewrite.editor import Editor
from tensorkiln.rewrite.rule import Mismatch, require


@dataclass
class _Old:
    """A node taken apart. An adapter changes it, or returns what replaces it altogether."""

    op_type: str
    version: int
    inputs: list[Any]
    attributes: dict[str, Any]
    outputs: int


_Adapter = Callable[[Builder, _Old], Operand | None]
_ADAPTERS: list[tuple[int, tuple[str, ...], _Adapter]] = []


def _changed_in(version: int, *op_types: str) -> Callable[[_Adapter], _Adapter]:
    def register(adapter: _Adapter) -> _Adapter:
        _ADAPTERS.append((version, op_types, adapter))
        return adapter

    return register


def newest_opset(editor: Editor) -> int:
    """The model's, or that of a node which came from a local function."""
    versions = (node.version or 0 for node in editor.model.graph.all_nodes() if not node.domain)
    return max([editor.facts.opsets.get("", 0), *versions])


def raise_opset(editor: Editor, target: int) -> None:
    model, facts = editor.model, editor.facts
    imported = facts.opsets.get("", target)
    if not newest_opset(editor) <= target <= NEWEST_OPSET:
        raise ModelError(
            f"the model has opset {newest_opset(editor)}, which can only be raised, to at most "
            f"{NEWEST_OPSET}; {target} was asked for"
        )
    facts.visit_graph(model.graph)
    model.opset_imports.pop("ai.onnx", None)
    model.opset_imports[""] = facts.opsets[""] = target
    for node in list(model.graph.all_nodes()):
        source, node.version = node.version or imported, None
        old, new = signature("", node.op_type, source), signature("", node.op_type, target)
        if node.domain or not old or not new:
            continue
        if old.schema.since_version == new.schema.since_version:
            continue
        try:
            _upgrade(editor, node, source, old, new)
        except Mismatch as reason:
            raise UnsupportedError(
                f"{describe(node)} cannot be raised from opset {source} to {target}: {reason}",
                "Leave out --opset, or export the model at the newer opset.",
            ) from None
    editor.flush()


def _upgrade(editor: Editor, node: ir.Node, source: int, old: Signature, new: Signature) -> None:
    op = Builder(editor.facts, editor.facts.opsets[""])
    adapters = [
        adapter
        for version, op_types, adapter in _ADAPTERS
        if node.op_type in op_types and source < version <= op.opset
    ]
    if not adapters and all(name in new.attributes for name in node.attributes):
        return
    inputs = [value and op.operand(value) for value in node.inputs]
    parts = _Old(node.op_type, source, inputs, {}, len(node.outputs))
    for name, attribute in node.attributes.items():
        if name in old.moved and name not in new.attributes:
            dtype = inputs[0].facts.dtype if inputs[0] else None
            require(dtype or name not in ("min", "max", "value"), "its element type is not known")
            inputs += [None] * (old.moved[name] + 1 - len(inputs))
            inputs[old.moved[name]] = op.constant(as_input(attribute, dtype))
        elif name != "consumed_inputs":
            parts.attributes[name] = plain(attribute.value)

    results = next(([done] for adapter in adapters if (done := adapter(op, parts))), None)
    if results is None:
        known = signature("", parts.op_type, op.opset) or new
        for name in [name for name in parts.attributes if name not in known.attributes]:
            is_default = parts.attributes.pop(name) == old.defaults.get(name)
            require(is_default, f"the attribute {name} no longer exists")
        results = op.call(
            parts.op_type, *inputs, attributes=parts.attributes, outputs=parts.outputs
        )
    editor.insert(op.nodes, before=node)
    last = op.nodes[-1]
    last.name, last.doc_string = node.name or last.name, node.doc_string
    last.metadata_props.update(node.metadata_props)
    for value, result in zip(node.outputs, results, strict=True):
        editor.facts[result.value] = editor.facts[value]
        editor.replace(value, result.value, is_new=True)
    editor.remove(node)


@_changed_in(7, "Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Less", "Greater")
def _aligned_broadcast(op: Builder, node: _Old) -> None:
    axis = node.attributes.pop("axis", None)
    if node.attributes.pop("broadcast", 0) and axis is not None:
        left, right = (operand.shape for operand in node.inputs)
        require(left is not None and right is not None, "the ranks of its inputs are not known")
        if trailing := range(len(right), len(left) - axis % len(left)):
            node.inputs[1] = op.Unsqueeze(node.inputs[1], axes=list(trailing))


@_changed_in(7, "Gemm", "BatchNormalization", "Dropout", "RNN", "GRU", "LSTM")
def _dropped_flags(op: Builder, node: _Old) -> None:
    for name in ("broadcast", "is_test", "output_sequence"):
        node.attributes.pop(name, None)


@_changed_in(7, "PRelu")
def _slope_per_channel(op: Builder, node: _Old) -> None:
    data, slope = (operand.shape for operand in node.inputs)
    require(data is not None and slope is not None, "the ranks of its inputs are not known")
    if len(slope) == 1 and len(data) > 2:
        node.inputs[1] = op.Reshape(node.inputs[1], [-1] + [1] * (len(data) - 2))


@_changed_in(9, "Scan")
def _batched_scan(op: Builder, node: _Old) -> None:
    raise Mismatch("Scan lost its batch axis in opset 9")


@_changed_in(9, "Upsample")
def _scales_as_input(op: Builder, node: _Old) -> None:
    require(node.version >= 7, "Upsample had other attributes before opset 7")


@_changed_in(10, "Upsample")
def _upsample(op: Builder, node: _Old) -> None:
    node.op_type = "Resize"


@_changed_in(11, "Upsample", "Resize")
def _resize(op: Builder, node: _Old) -> None:
    scales = node.inputs[1]
    node.attributes["coordinate_transformation_mode"] = "asymmetric"
    if node.attributes.get("mode", "nearest") == "nearest":
        # Opset 10 rounds down where it enlarges, and up where it shrinks.
        require(scales.is_constant or node.version < 10, "its scales are not constant")
        shrinks = scales.is_constant and (scales.constant < 1).any()
        require(not shrinks or (scales.constant <= 1).all(), "it both enlarges and shrinks")
        node.attributes["nearest_mode"] = "ceil" if shrinks else "floor"
    node.inputs.insert(1, op.constant([], np.float32) if op.opset < 13 else None)


@_changed_in(11, "Scatter")
def _scatter(op: Builder, node: _Old) -> None:
    node.op_type = "ScatterElements"


@_changed_in(13, "Resize")
def _empty_scales(op: Builder, node: _Old) -> None:
    mode = node.attributes.get("coordinate_transformation_mode")
    require(mode != "tf_half_pixel_for_nn", f"the mode {mode} no longer exists")
    if len(node.inputs) > 3 and node.inputs[3] is not None:
        node.inputs[2] = None


@_changed_in(13, "Softmax", "LogSoftmax", "Hardmax")
def _flattening_softmax(op: Builder, node: _Old) -> Any:
    """These used to work on all the axes from `axis` on."""
    (x,), axis = node.inputs, node.attributes.get("axis", 1)
    if axis == -1 or (x.shape is not None and axis == len(x.shape) - 1):
        return op.call(node.op_type, x, axis=-1)
    flat = op.call(node.op_type, op.Flatten(x, axis=axis), axis=-1)
    return op.Reshape(flat, op.Shape(x), allowzero=int(op.opset >= 14))


@_changed_in(14, "BatchNormalization")
def _training_outputs(op: Builder, node: _Old) -> None:
    require(node.outputs == 1, "it is in training mode")


@_changed_in(16, "RoiAlign")
def _roi_align(op: Builder, node: _Old) -> None:
    node.attributes["coordinate_transformation_mode"] = "output_half_pixel"


@_changed_in(18, "Split")
def _equal_split(op: Builder, node: _Old) -> None:
    if not any(node.inputs[1:]):
        node.attributes["num_outputs"] = node.outputs


@_changed_in(20, "GridSample")
def _grid_sample(op: Builder, node: _Old) -> None:
    node.attributes["mode"] = node.attributes.get("mode", "bilinear").removeprefix("bi")


@_changed_in(20, "DFT")
def _default_axis(op: Builder, node: _Old) -> None:
    node.inputs += [None] * (3 - len(node.inputs))
    node.inputs[2] = node.inputs[2] or op.constant(1)


@_changed_in(21, "GroupNormalization")
def _scale_per_channel(op: Builder, node: _Old) -> None:
    """The scale and the bias used to have one element for each group."""
    channels = op.Shape(node.inputs[0], start=1, end=2)
    spread = op.Concat([1], channels / node.attributes["num_groups"], axis=0)
    for position in (1, 2):
        column = op.Unsqueeze(node.inputs[position], axes=[1])
        node.inputs[position] = op.Reshape(op.Expand(column, spread), [-1])
