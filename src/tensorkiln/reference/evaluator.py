"""Running a graph, or one node of it, with NumPy."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir
from onnx.reference import ReferenceEvaluator


def evaluate(
    model: ir.Model, inputs: Mapping[str, Any], keep: Sequence[str] = ()
) -> dict[str, Any]:
    """The model's outputs by name, in its order, and then the inner values in `keep`."""
    names = [*(value.name or "" for value in model.graph.outputs), *keep]
    results = ReferenceEvaluator(ir.to_proto(model)).run(names, dict(inputs))
    return dict(zip(names, results, strict=True))


def evaluate_node(node: ir.Node, opsets: Mapping[str, int], inputs: Sequence[Any]) -> list[Any]:
    """The node's outputs for one value, or None, at each of its inputs."""
    feeds = {
        value.name or "": array for value, array in zip(node.inputs, inputs, strict=True) if value
    }
    return list(ReferenceEvaluator(ir.to_proto(node), opsets=dict(opsets)).run(None, feeds))
