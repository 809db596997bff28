"""The maps that classifiers give, which neither `onnx_ir` nor C has a type for."""

from __future__ import annotations

import copy

import onnx


def without_maps(model: onnx.ModelProto) -> onnx.ModelProto:
    """A ZipMap only pairs scores with their labels, so give the tensor of scores instead."""
    if not any(map(_zips, model.graph.node)):
        return model
    model = copy.deepcopy(model)
    for node in filter(_zips, model.graph.node):
        node.domain, node.op_type = "", "Identity"
        node.ClearField("attribute")
    for value in (*model.graph.output, *model.graph.value_info):
        if value.type.sequence_type.elem_type.HasField("map_type"):
            scores = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, None])
            value.type.CopyFrom(scores)
    if all(entry.domain not in ("", "ai.onnx") for entry in model.opset_import):
        model.opset_import.add(domain="", version=13)
    return model


def _zips(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) == ("ai.onnx.ml", "ZipMap")
