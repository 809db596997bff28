"""Comparing a quantized model layer by layer.

A value near a tie may round either way, and later layers magnify that step without limit. So the
oracle starts each layer from the compiled code's own quantized tensors, and the two must then be
within one step everywhere.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln import builds
from tensorkiln.compiler import Observer
from tensorkiln.graph.traits import Trait, has_trait
from tensorkiln.rewrite import to_proto
from tensorkiln.tools import calls
from tensorkiln.tools.subject import Subject
from tensorkiln.tools.verify.comparison import Difference, Precision, compare_all
from tensorkiln.tools.verify.oracles import make_oracle
from tensorkiln.tools.verify.precision import precisions

RULE = "one step in each layer"


def by_layer(
    subject: Subject, oracle: str, inputs: Mapping[str, Any], got: Mapping[str, Any]
) -> list[Difference] | None:
    """The differences of the outputs and of the layers that fail; None if nothing is quantized."""
    model, known = subject.load(), precisions(subject.graph)
    layers = [
        value
        for node in model.graph
        for value in node.outputs
        if has_trait(node, Trait.QUANTIZES) and value.name in known and value.uses()
    ]
    if not layers:
        return None
    subject.observer.progress("Comparing layer by layer")
    model.graph.outputs.extend(value for value in layers if not value.is_graph_output())
    inner = calls.call(builds.generate(to_proto(model), subject.options, Observer()), inputs)
    given = _cut(model.graph, layers, inner)
    usual = all(array.dtype.isbuiltin == 1 for array in given.values())
    runner = make_oracle(oracle if usual and oracle != "litert" else "reference", to_proto(model))
    want = runner.run(subject.feeds(inputs) | given)

    strict = {name: _without_noise(precision) for name, precision in known.items()}
    differences = compare_all({**inner, **got}, want, strict)
    return [
        dataclasses.replace(each, rule=RULE)
        for each in differences
        if each.name in got or not each.passed
    ]


def _cut(graph: ir.Graph, values: Sequence[ir.Value], arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Let the readers of each value read a new input instead, and give those inputs."""
    feeds = {}
    for value in values:
        array = np.asarray(arrays[value.name or ""])
        name = f"{value.name} as compiled"
        stand_in = ir.val(name, ir.DataType.from_numpy(array.dtype), ir.Shape(array.shape))
        for node, position in list(value.uses()):
            node.replace_input_with(position, stand_in)
        graph.inputs.append(stand_in)
        feeds[name] = array
    return feeds


def _without_noise(precision: Precision) -> Precision:
    return dataclasses.replace(precision, quantized=False)
