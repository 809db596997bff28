"""The interface of the generated function, as the header and the manifest state it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.emit.c_types import c_type
from tensorkiln.emit.manifest import DimInfo, ErrorInfo, PortInfo
from tensorkiln.emit.text import identifiers
from tensorkiln.loops.statements import Check, statements
from tensorkiln.program import Port, Program
from tensorkiln.te import Size, Status

_MEANINGS = {
    Status.DIMS: "a size in dims is outside its range",
    Status.SHAPE: "the sizes do not fit an operator",
    Status.INDEX: "an index is out of range",
    Status.CAPACITY: "a size that the data decides is above its bound",
    Status.VALUE: "a value is not one that its operator allows",
}


@dataclass(frozen=True)
class ContextField:
    declaration: str
    meaning: str


# In the order of the struct. A build has only those that it needs.
CONTEXT_FIELDS = {
    "weights": ContextField(
        "const void *weights", "The contents of {name}.weights, aligned like the arena."
    ),
    "parallel_for": ContextField(
        "void (*parallel_for)(void *pool, void (*task)(void *closure, int part), void *closure, "
        "int parts)",
        "Calls task(closure, part) for each part below parts, on any threads, and waits for all.",
    ),
    "pool": ContextField(
        "void *pool", "Passed to parallel_for. If that is null, one thread works."
    ),
}


class Interface:
    def __init__(self, program: Program, name: str, context: Sequence[str]) -> None:
        self.program, self.name = program, name
        self.context = [field for field in CONTEXT_FIELDS if field in context]
        taken = ("arena", "context", "dims", f"{name}_dims", f"{name}_context", f"{name}_string")
        # A tensor's macros end in _SHAPE, _CAPACITY and _BYTES, as some of the model's own do.
        macros = ["error", *["weight", "string"] * any(x.dtype.is_packed for x in program.ports)]
        words = identifiers((x.name for x in program.ports), "tensor", name, [*taken, *macros])
        self.ports = [_describe(*pair) for pair in zip(program.ports, words, strict=True)]
        fields = identifiers((dim.name for dim in program.dims), "dim", name)
        self.dims = [
            DimInfo(dim.name, field, dim.lo, dim.hi, dim in program.input_dims)
            for dim, field in zip(program.dims, fields, strict=True)
        ]

    @property
    def errors(self) -> list[ErrorInfo]:
        checks = [each for each in statements(self.program.body) if isinstance(each, Check)]
        messages = dict.fromkeys((check.status, check.message) for check in checks)
        return [
            ErrorInfo(code.name, code.value, meaning, [text for x, text in messages if x is code])
            for code, meaning in _MEANINGS.items()
        ]

    def signature(self, prefix: str = "") -> str:
        """`prefix` keeps the definition's parameters apart from its other names."""
        parameters = ["void *arena"]
        parameters += [f"{self.name}_context *context"] * bool(self.context)
        parameters += [f"{self.name}_dims *dims"] * bool(self.dims)
        for port, info in zip(self.program.ports, self.ports, strict=True):
            qualifier = "const " * (port in self.program.inputs)
            kind = f"{self.name}_string" if port.dtype.is_string else c_type(port.dtype)
            parameters.append(f"{qualifier}{kind} *{prefix}{info.c_name}")
        return f"int {self.name}_run({', '.join(parameters)})"


def _describe(port: Port, c_name: str) -> PortInfo:
    shape = [size.name if isinstance(size, Size) else int(str(size)) for size in port.shape]
    capacity = math.prod(map(te.upper, port.shape)) if port.packed else port.tensor.capacity
    return PortInfo(
        port.name, c_name, port.dtype.name, list(shape), capacity, port.dtype.max_string
    )
