"""What quantizing did, and what it cost."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from tensorkiln.tools.quantize.graphs import name_of
from tensorkiln.tools.quantize.layers import Layer
from tensorkiln.tools.quantize.qdq import Plan
from tensorkiln.tools.quantize.quality import Quality


@dataclass(frozen=True)
class LayerReport:
    name: str
    op_type: str
    # Types by name. Only products and tables have weights, and a table reads no activations.
    weights: str | None
    activations: str | None
    raised: bool = False
    # The worst output's SQNR when this layer alone is quantized.
    sensitivity_db: float | None = None

    @staticmethod
    def of(node: ir.Node, plan: Plan) -> LayerReport:
        def type_of(value: ir.Value | None) -> str | None:
            if value is None:
                return None
            encoding, readers = plan.encodings.get(name_of(value)), plan.readers.get(name_of(value))
            reads_codes = readers is None or node.name in readers
            return encoding.dtype.name if encoding and reads_codes else "float"

        layer = Layer.of(node)
        weights, source = (layer.weights, layer.source) if layer else (None, node.inputs[0])
        read = "dynamic" if layer and source and plan.packs(layer) else type_of(source)
        return LayerReport(node.name or "", node.op_type, type_of(weights), read)


@dataclass(frozen=True)
class Port:
    """An integer input or output: real = (code - zero_point) * scale."""

    name: str
    dtype: str
    scale: float
    zero_point: int


@dataclass
class Report:
    weight_bytes_before: int = 0
    weight_bytes_after: int = 0
    calibration_samples: int = 0
    # The method that chose the ranges of activations.
    calibration: str | None = None
    layers: list[LayerReport] = field(default_factory=list)
    integer_ports: list[Port] = field(default_factory=list)
    quality: Quality | None = None
    # "compiled C", or "the evaluator" for a model that cannot be compiled.
    measured_with: str | None = None
    meets_floor: bool = True

    def as_json(self) -> dict[str, Any]:
        return {"format_version": 1, **dataclasses.asdict(self)}
