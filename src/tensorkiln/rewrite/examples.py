"""Turning a pattern's example into a model."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from tensorkiln.graph import Facts, Inference, symbolic
from tensorkiln.rewrite.builder import Builder, Operand
from tensorkiln.rewrite.rule import Example

EXAMPLE_OPSET = 24


class ExampleBuilder(Builder):
    """The `op` that an example gets: a builder that can also make inputs and weights."""

    def __init__(self, opset: int = EXAMPLE_OPSET, dtype: Any = np.float32) -> None:
        imports = [onnx.helper.make_opsetid("", opset)]
        graph = ir.Graph([], [], nodes=[], opset_imports={"": opset}, name="example")
        ir_version = max(onnx.helper.find_min_ir_version_for(imports), 4)
        self.model = ir.Model(graph, ir_version=ir_version)
        self.dtype = np.dtype(dtype)
        self._random = np.random.default_rng(0)
        super().__init__(Inference(self.model), opset)

    def input(self, *shape: int | str, dtype: Any = None) -> Operand:
        element = ir.DataType.from_numpy(np.dtype(dtype or self.dtype))
        inputs = self.model.graph.inputs
        value = ir.val(f"x{len(inputs) or ''}", element, ir.Shape(shape))
        inputs.append(value)
        sizes = tuple(symbolic.named(size) if isinstance(size, str) else size for size in shape)
        self.facts[value] = Facts(element, sizes)
        return self.operand(value)

    def weight(self, *shape: int, low: float = -1.0, high: float = 1.0) -> Operand:
        return self.constant(self._random.uniform(low, high, shape), self.dtype)

    def finish(self, *results: Operand) -> ir.Model:
        graph = self.model.graph
        for node in self.nodes:
            for value in node.inputs:
                if value is not None and value.graph is None and value.const_value is not None:
                    value.name = f"c{len(graph.initializers)}"
                    graph.register_initializer(value)
            graph.append(node)
            graph.opset_imports.setdefault(node.domain, 1)
        for index, result in enumerate(results):
            value, facts = result.value, result.facts
            value.name = f"y{index or ''}"
            value.dtype = facts.dtype or ir.DataType.from_numpy(self.dtype)
            if facts.shape is not None:
                value.shape = ir.Shape(n if isinstance(n, int) else None for n in facts.shape)
            graph.outputs.append(value)
        return self.model


def example_model(
    example: Example, opset: int = EXAMPLE_OPSET, dtype: Any = np.float32, **arguments: Any
) -> ir.Model:
    op = ExampleBuilder(opset, dtype)
    results = example.build(op, **arguments)
    return op.finish(*results) if isinstance(results, tuple | list) else op.finish(results)
