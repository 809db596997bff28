"""What a model's file says, which is known whether it compiles or not."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from tensorkiln.graph.inference import constant_of
from tensorkiln.graph.naming import operator_name
from tensorkiln.lower.containers import unwrapped


@dataclass(frozen=True)
class Source:
    file: str
    producer: str
    opsets: dict[str, int]
    nodes: int
    # The count of each operator, the most frequent first.
    operators: dict[str, int]
    # The count of stored elements of each type.
    parameters: dict[str, int]
    parameter_bytes: int

    @classmethod
    def of(cls, path: Path, model: ir.Model) -> Source:
        operators = Counter(map(operator_name, model.graph.all_nodes()))
        parameters, size = Counter[str](), 0
        for tensor in _stored_tensors(model):
            parameters[type_name(tensor.dtype)] += tensor.size
            size += 0 if tensor.dtype == ir.DataType.STRING else tensor.nbytes
        return cls(
            file=path.name,
            producer=f"{model.producer_name or ''} {model.producer_version or ''}".strip(),
            opsets={
                domain or "ai.onnx": version for domain, version in model.opset_imports.items()
            },
            nodes=operators.total(),
            operators=dict(operators.most_common()),
            parameters=dict(parameters.most_common()),
            parameter_bytes=size,
        )


@dataclass(frozen=True)
class Argument:
    """An input, output or state. A size is a number or a name, and a shape may be unknown."""

    name: str
    dtype: str
    shape: list[int | str] | None
    # Such as "sequence of", for what is not a plain tensor.
    container: str = ""

    @classmethod
    def declared(cls, value: ir.Value) -> Argument:
        optional, sequence, held = unwrapped(value.type)
        container = " ".join(["optional"] * optional + ["sequence of"] * sequence)
        sizes = [x if isinstance(x, int) else str(x.value or "?") for x in value.shape or ()]
        shape = None if value.shape is None else sizes
        return cls(value.name or "", type_name(held.dtype if held else None), shape, container)

    @property
    def type(self) -> str:
        shape = "" if self.shape is None else f"[{', '.join(map(str, self.shape))}]"
        return f"{self.container} {self.dtype}{shape}".lstrip()


def type_name(dtype: ir.DataType | None) -> str:
    if not dtype:
        return "unknown"
    return {"FLOAT": "float32", "DOUBLE": "float64"}.get(dtype.name, dtype.name.lower())


def _stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    for graph in model.graphs():
        stored = [value.const_value for value in graph.initializers.values()]
        stored += [constant_of(node) for node in graph if operator_name(node) == "Constant"]
        yield from (tensor for tensor in stored if tensor is not None)
