"""The accumulated error at each quantizer of any QDQ model, against its float model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln import rewrite
from tensorkiln.importers import ModelSource, load_model
from tensorkiln.options import Observer
from tensorkiln.tools.data.conversion import Conversion
from tensorkiln.tools.data.reading import Data
from tensorkiln.tools.quantize.graphs import (
    builder_of,
    callers_ports,
    name_of,
    operand,
    samples_for,
    values_by_name,
)
from tensorkiln.tools.quantize.quality import Noise
from tensorkiln.tools.quantize.running import Runner


@dataclass(frozen=True)
class LayerNoise:
    # The node of the float model that computes the tensor.
    layer: str
    op_type: str
    tensor: str
    sqnr_db: float
    cosine: float


def layer_noise(
    float_model: ModelSource,
    quantized_model: ModelSource,
    data: Data,
    observer: Observer | None = None,
    conversion: Conversion | None = None,
) -> list[LayerNoise]:
    """A row for each quantized tensor and each output that the float model has by name too.

    Equalization rescales the tensors between layers. For those rows to mean something, give the
    float model that `--write-float` saves.
    """
    runner = Runner(observer or Observer())
    exact, rounded = load_model(float_model), load_model(quantized_model)
    for model in (exact, rounded):
        rewrite.rewrite(model, (), skip=rewrite.CLEANUPS)
    _with_float_ports(rounded)
    known = {name: x.producer() for name, x in values_by_name(exact.graph).items()}
    twins = dict(_twins(rounded.graph, known))
    nodes = {name: node for name, node in known.items() if node and name in twins}
    if not nodes:
        return []
    samples = samples_for(exact, data, runner.observer.note, conversion)
    want = runner.compiled(exact, samples, list(nodes))
    got = runner.compiled(rounded, samples, list(dict.fromkeys(twins[name] for name in nodes)))
    noises = {name: Noise() for name in nodes}
    for wanted, results in zip(want(samples), got(samples), strict=True):
        for name, noise in noises.items():
            noise.add(wanted[name], results[twins[name]])
    return [
        LayerNoise(node.name or name, node.op_type, name, noises[name].sqnr_db, noises[name].cosine)
        for name, node in nodes.items()
    ]


def _twins(quantized: ir.Graph, known: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """A float tensor's name, and the name of what stands for it."""
    for value in quantized.outputs:
        if value.dtype in (None, ir.DataType.FLOAT):
            yield name_of(value), name_of(value)
    for node in quantized:
        codes = operand(node, 0) if node.op_type == "DequantizeLinear" else None
        quantizer = codes.producer() if codes is not None else None
        if codes and quantizer and quantizer.op_type == "QuantizeLinear" and quantizer.inputs[0]:
            names = map(name_of, (node.outputs[0], codes, quantizer.inputs[0]))
            if name := next((name for name in names if name in known), None):
                yield name, name_of(node.outputs[0])


def _with_float_ports(model: ir.Model) -> None:
    """Put the quantizers back that integer inputs and outputs leave to the caller."""
    body, builder = model.graph, builder_of(model)
    inputs, outputs = callers_ports(model)
    for value in inputs:
        readers = value.consumers()
        if readers and all(node.op_type == "DequantizeLinear" for node in readers):
            quantizer = builder.node("QuantizeLinear", [value, *readers[0].inputs[1:]])
            for node in readers:
                node.replace_input_with(0, quantizer.outputs[0])
            value.dtype = ir.DataType.FLOAT
    for position, value in enumerate(body.outputs):
        if value in outputs and (last := value.producer()) and last.op_type == "QuantizeLinear":
            real = builder.node("DequantizeLinear", [value, *last.inputs[1:]])
            body.outputs[position] = real.outputs[0]
    body.sort()
