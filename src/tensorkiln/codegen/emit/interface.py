"""The interface of the generated functions, as the header and the manifest state it."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tensorkiln import te
from tensorkiln.codegen.emit import convention
from tensorkiln.codegen.emit.c_types import c_type
from tensorkiln.codegen.emit.convention import Parameter, Role
from tensorkiln.codegen.emit.manifest import ENCODING, ContainerInfo, DimInfo, ErrorInfo, PortInfo
from tensorkiln.codegen.emit.sharing import check_shared_states
from tensorkiln.codegen.emit.text import identifiers
from tensorkiln.dtypes import FLOAT32
from tensorkiln.loops import statements as ir
from tensorkiln.loops.program import Port, Program
from tensorkiln.te import Expr, Size, Status
from tensorkiln.te.expr import Var

_MEANINGS = {
    Status.DIMS: "a size in dims is outside its range, or is not the state's",
    Status.SHAPE: "the sizes do not fit an operator",
    Status.INDEX: "an index is out of range",
    Status.CAPACITY: "a size that the data decides is above its bound",
    Status.VALUE: "a value is not one that its operator allows",
    Status.CPU: "this processor cannot run the build",
    Status.WEIGHTS: "the weights are not those of this build",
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
    "seed": ContextField("uint64_t seed", "Chooses the random numbers."),
    "counter": ContextField(
        "uint64_t counter",
        "Each call advances it. Equal seeds and counters give equal numbers.",
    ),
}


class Interface:
    """What the functions of a build share. A build without entries has one, whose name is empty."""

    inputs = outputs = ()

    def __init__(
        self, programs: Mapping[str, Program], name: str, context: Sequence[str], replaceable: bool
    ) -> None:
        """If the weights are `replaceable`, they start with `encodings`."""
        self.name, self.whole = name, self
        self.encodings, self._replaceable = b"", replaceable
        every = programs.values()
        wanted = [*context, *(port.name for program in every for port in program.context)]
        self.context = [field for field in CONTEXT_FIELDS if field in wanted]
        states = {port.name: port for program in every for port in program.states}
        taken = ["arena", "context", "dims", f"{name}_dims", f"{name}_context", f"{name}_string"]
        taken += ["started", f"{name}_state"] * any(port.in_struct for port in states.values())
        taken += [f"{name}_{entry}_dims" for entry in programs if entry]
        # An entry called "reset" and a state called "run" would both give net_reset_run.
        taken += ["run"] * ("reset" in programs)
        # A tensor's macros end in _SHAPE, _CAPACITY and _BYTES, as some of the model's own do.
        packs = any(port.dtype.is_packed for program in every for port in program.ports)
        taken += ["error", *["weight", "string"] * packs]
        state_words = _named(states, "tensor", name, taken)
        taken += state_words.values()
        fields = _named((dim.name for program in every for dim in program.dims), "dim", name)
        changing = {dim.name for program in every for dim in program.updated_dims}

        self.functions: list[Signature] = []
        stems = list(state_words.values())
        for entry, program in programs.items():
            # Macros join the entry's name and the port's, and other names may give the same.
            start = f"{entry}_".upper()
            clashes = [stem[len(start) :] for stem in stems if stem.upper().startswith(start)]
            names = [port.name for port in (*program.inputs, *program.outputs)]
            words = identifiers(names, "tensor", name, [*taken, *clashes])
            stems += [start + word for word in words]
            words = [state_words[port.name] for port in program.states] + words
            dims = [_describe_dim(x, fields[x.name], program, changing) for x in program.dims]
            self.functions.append(Signature(self, entry, program, words, dims))
        check_shared_states({function.entry: function for function in self.functions})
        self.states = list({x.name: x for each in self.functions for x in each.states}.values())
        self.dims = _dims_of_states(self.functions)

    def placed(self, port: PortInfo) -> PortInfo:
        if not self._replaceable or port.scale is None:
            return port
        start = len(self.encodings)
        self.encodings += ENCODING.pack(port.scale, port.zero_point)
        return replace(port, encoding_at=start)

    def may_be_open(self, dim: DimInfo) -> bool:
        """Whether an entry can start the state and leave this size of it for another to fix."""
        recorded = (convention.member_dims(x) for x in self.functions if convention.members(x))
        return any(all(dim.name != each.name for each in dims) for dims in recorded)

    def element_type(self, port: PortInfo) -> str:
        return f"{self.name}_string" if port.max_string else c_type(port.element_type)


class Signature:
    """The interface of one function. `words` has the C name of each of the program's ports."""

    def __init__(
        self, whole: Interface, entry: str, program: Program, words: list[str], dims: list[DimInfo]
    ) -> None:
        self.whole, self.entry, self.program, self.dims = whole, entry, program, dims
        self.name, self.context = whole.name, whole.context
        self.prefix = f"{self.name}_{entry}" if entry else self.name
        scales = program.quantization
        self.ports = [
            whole.placed(_describe(port, word, scales.get(port.name) or scales.get(port.source)))
            for port, word in zip(program.ports, words, strict=True)
        ]
        described = iter(self.ports)
        self.states, self.inputs, self.outputs = (
            [next(described) for _ in ports]
            for ports in (program.states, program.inputs, program.outputs)
        )

    def declarations(self, prefix: str = "") -> str:
        """The parameter list. `prefix` keeps the ports apart from a definition's other names."""
        parameters = convention.parameters(self)
        return ", ".join(self._type(each) + self.name_of(each, prefix) for each in parameters)

    def arguments(self, prefix: str = "") -> str:
        return ", ".join(self.name_of(each, prefix) for each in convention.parameters(self))

    def name_of(self, parameter: Parameter, prefix: str = "") -> str:
        if parameter.port:
            return prefix + parameter.port.c_name
        clashes = any(prefix + port.c_name == parameter.role for port in self.ports)
        return parameter.role + "_" * clashes

    def _type(self, parameter: Parameter) -> str:
        if (port := parameter.port) is None:
            owner = self.prefix if parameter.role is Role.DIMS else self.name
            return "void *" if parameter.role is Role.ARENA else f"{owner}_{parameter.role} *"
        qualifier = "const " * (parameter.role is Role.INPUT)
        struct = f"struct {self.prefix}_{port.c_name}_value"
        return f"{qualifier}{struct if port.container else self.whole.element_type(port)} *"


def errors_of(programs: Iterable[Program]) -> list[ErrorInfo]:
    checks = [check for program in programs for check in ir.checks(program.body)]
    messages = dict.fromkeys((check.status, check.message) for check in checks)
    bounds = sorted({(check.status, check.bound.value) for check in checks if check.bound})
    return [
        ErrorInfo(
            code.name,
            code.value,
            meaning,
            [text for x, text in messages if x is code],
            [option for x, option in bounds if x is code],
        )
        for code, meaning in _MEANINGS.items()
    ]


def _named(
    names: Iterable[str], fallback: str, model: str, taken: Iterable[str] = ()
) -> dict[str, str]:
    distinct = list(dict.fromkeys(names))
    return dict(zip(distinct, identifiers(distinct, fallback, model, taken), strict=True))


def _describe_dim(dim: Size, field: str, program: Program, changing: set[str]) -> DimInfo:
    """`changing` names the sizes of states that a call of any entry changes."""
    passed = [port for port in (*program.states, *program.inputs) if not port.in_struct]
    is_callers = any(dim in port.shape for port in passed)
    given, updated = dim in program.input_dims, dim in program.updated_dims
    in_struct = given and dim.name in changing and not is_callers
    derived = _is_derived(dim, program)
    return DimInfo(dim.name, field, dim.lo, dim.hi, given, updated, in_struct, derived)


def _dims_of_states(functions: Sequence[Signature]) -> list[DimInfo]:
    merged: dict[str, DimInfo] = {}
    for function in functions:
        names = {size for port in function.states for size in port.shape}
        for dim in (dim for dim in function.dims if dim.name in names):
            other = merged.get(dim.name, dim)
            updated, in_struct = dim.updated or other.updated, dim.in_struct and other.in_struct
            merged[dim.name] = replace(dim, updated=updated, in_struct=in_struct)
    return list(merged.values())


def _is_derived(dim: Size, program: Program) -> bool:
    def follows(size: Expr) -> bool:
        if not isinstance(size, Size):
            return (
                not isinstance(size, Var) and not size.reads_memory and all(map(follows, size.free))
            )
        return size in program.input_dims if size.definition is None else follows(size.definition)

    values = [x.value for x in program.body if isinstance(x, ir.Assign) and x.variable is dim]
    return len(values) == 1 and follows(values[0])


def _describe(port: Port, c_name: str, quantization: tuple[float, int] | None) -> PortInfo:
    shape = [size.name if isinstance(size, Size) else te.upper(size) for size in port.shape]
    capacity = math.prod(map(te.upper, port.shape)) if port.packed else port.tensor.capacity
    container = None
    if held := port.container:
        limits = held.max_count, list(held.min_shape)
        container = ContainerInfo(held.optional, held.sequence, *limits, list(held.members))
    name, max_string = port.dtype.name, port.dtype.max_string
    fields = port.name, c_name, name, list(shape), capacity, max_string, container, port.source
    scale, zero_point = quantization or (None, None)
    first = _first_value(port, zero_point or 0) if port.source else ""
    stands_for = FLOAT32.name * port.is_cache
    return PortInfo(*fields, scale, zero_point, first, port.in_struct, stands_for=stands_for)


def _first_value(state: Port, zero_point: int) -> str:
    """The model's own, or else what stands for zero. Equal elements are stated once."""
    first = np.array(zero_point).astype(state.dtype.numpy) if state.first is None else state.first
    content = first.tobytes()
    if not any(content) or not state.tensor.capacity:
        return ""
    if first.ndim:
        content = np.broadcast_to(first, tuple(map(te.upper, state.shape))).tobytes()
    return base64.b64encode(content).decode()
