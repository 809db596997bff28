"""The function that a user calls: it checks the sizes and calls the kernels in order."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from tensorkiln.codegen.emit import convention
from tensorkiln.codegen.emit.c_types import c_type
from tensorkiln.codegen.emit.functions import INDENT, BodyPrinter
from tensorkiln.codegen.emit.interface import Interface
from tensorkiln.codegen.emit.kernels import KernelTable, comment_lines
from tensorkiln.codegen.emit.manifest import KernelInfo, PortInfo
from tensorkiln.codegen.emit.preamble import Preamble
from tensorkiln.codegen.emit.processors import processor_check
from tensorkiln.codegen.emit.rendering import render
from tensorkiln.codegen.emit.weights import WeightWriter
from tensorkiln.codegen.plan import Arena
from tensorkiln.codegen.targets import Target
from tensorkiln.graph.naming import Label
from tensorkiln.graph.traits import Trait, traits_of
from tensorkiln.loops import statements as ir
from tensorkiln.loops.buffers import Buffer, Weights
from tensorkiln.loops.sharing import without_dead_code
from tensorkiln.loops.traffic import bytes_touched
from tensorkiln.te import Tensor

_PARAMETER = "io_"


def _arguments(interface: Interface) -> Iterator[tuple[Tensor, tuple[str, str]]]:
    """Each buffer of the caller's, with the parameter that holds it and the C for its address."""
    for port in interface.program.context:
        yield port.tensor, ("context", f"(&context->{port.name})")
    for port, info in zip(interface.program.ports, interface.ports, strict=True):
        if info.in_struct:
            yield port.tensor, ("state", f"state->{info.c_name}")
            continue
        name = _PARAMETER + info.c_name
        yield port.tensor, (name, f"{name}->data" if port.container else name)
        for member, buffer in port.container.members.items() if port.container else ():
            yield buffer, (name, f"(&{name}->count)" if member == "count" else f"{name}->{member}")


def _title(nodes: Sequence[str]) -> str:
    """Views are named only if there is nothing else."""
    operators = list(dict.fromkeys(each.operator for each in nodes if isinstance(each, Label)))
    return " + ".join(
        [each for each in operators if Trait.VIEW not in traits_of(each)] or operators
    )


class EntryPrinter:
    """With `profile`, each kernel is followed by a call that records its time."""

    def __init__(
        self,
        interface: Interface,
        arena: Arena,
        preamble: Preamble,
        weights: WeightWriter,
        profile: bool,
    ) -> None:
        self.kernels = KernelTable(interface.name, preamble)
        self.calls: list[KernelInfo] = []
        self._interface, self._arena, self._weights = interface, arena, weights
        self._profile = profile
        self._prefix = f"{interface.name.upper()}_ERROR_"
        self._printer = BodyPrinter(preamble, self._pointer, self._prefix, self._call)
        self._arguments = dict(_arguments(interface))
        self._used: set[str] = set()
        self._bytes_touched = functools.cache(bytes_touched)

    def body(self) -> list[str]:
        """The lines of the function. Printing them fills `kernels`, `calls` and the weights."""
        interface, program = self._interface, self._interface.program
        block = without_dead_code(
            program.body, [*program.output_dims, *program.updated_dims.values()]
        )
        needed = ir.free_variables(block)
        head, tail = [], []
        for size, dim in zip(program.dims, interface.dims, strict=True):
            field, local = f"dims->{dim.c_name}", self._printer.text(size)
            if dim.in_struct:
                head.append(f"{field} = state->started ? state->dims.{dim.c_name} : {dim.min};")
            if dim.given:
                outside = f"{field} < {dim.min} || {field} > {dim.max}"
                head.append(f"if ({outside}) return {self._prefix}DIMS;")
                head += [f"const ptrdiff_t {local} = (ptrdiff_t){field};"] * (size in needed)
            if dim.updated or not dim.given:
                local = self._printer.text(program.updated_dims.get(size, size))
                head.append(f"ptrdiff_t {local} = 0;")
                tail.append(f"{field} = {local};")
        if convention.members(interface):
            head += self._state_opening()
            recorded = (dim.c_name for dim in convention.member_dims(interface))
            tail += [f"state->dims.{field} = dims->{field};" for field in recorded]
            tail.append("state->started = 1;")
        body = self._printer.body(block)
        if "memory" in self._used:
            head.insert(0, "unsigned char *const memory = arena;")
        if "weights" in self._used:
            head.insert(0, f"const unsigned char *const weights = {self._weights_address};")
        names = (_PARAMETER + port.c_name for port in interface.ports if not port.in_struct)
        idle = [name for name in names if name not in self._used]
        idle += ["arena"] * ("memory" not in self._used) + ["context"] * bool(interface.context)
        head += [f"(void){name};" for name in idle] + self._mark(-1)
        lines = [INDENT + line for line in head] + body
        return lines + [INDENT + line for line in (*tail, "return 0;")]

    def definitions(self, body: list[str], target: Target, stamp: bytes) -> str:
        """All the functions that the header declares. `stamp` is what the weights must end in."""
        interface = self._interface
        return render(
            "entry.c",
            interface.name,
            interface=interface,
            parameters=interface.declarations(_PARAMETER),
            arguments=[interface.name_of(x, _PARAMETER) for x in convention.parameters(interface)],
            body=body,
            started=self._members_to_start(),
            check=processor_check(target),
            is_iso_c=target.is_iso_c,
            weights=self._weights_address,
            stamp=stamp,
        )

    @property
    def _weights_address(self) -> str:
        external = "weights" in self._interface.context
        return "context->weights" if external else f"(const void *){self._interface.name}_weights"

    def _state_opening(self) -> Iterator[str]:
        """A started state must have the caller's sizes, and a fresh one takes its first values."""
        for dim in convention.member_dims(self._interface):
            if not dim.in_struct:
                differs = f"state->started && dims->{dim.c_name} != state->dims.{dim.c_name}"
                yield f"if ({differs}) return {self._prefix}DIMS;"
        for port in self._members_to_start():
            reset = f"{self._interface.name}_reset_{port.c_name}"
            yield f"if (!state->started) {reset}(state->{port.c_name});"

    def _members_to_start(self) -> list[PortInfo]:
        """A cache that starts empty is left alone, so that its pages are not touched."""
        empty = {dim.name for dim in self._interface.dims if dim.in_struct and dim.min == 0}
        members = convention.members(self._interface)
        return [port for port in members if port.first or empty.isdisjoint(port.shape)]

    def _pointer(self, buffer: Tensor) -> str:
        text = self._argument(buffer)
        return text if buffer in self._arguments else f"({text})"

    def _argument(self, buffer: Tensor) -> str:
        if buffer in self._arguments:
            parameter, text = self._arguments[buffer]
            self._used.add(parameter)
            return text
        kind = c_type(buffer.dtype)
        if isinstance(buffer, Weights):
            self._used.add("weights")
            return f"(const {kind} *)(weights + {self._weights.offset(buffer)})"
        assert isinstance(buffer, Buffer)
        self._used.add("memory")
        return f"({kind} *)(memory + {self._arena.offsets[buffer]})"

    def _call(self, statement: ir.Call) -> list[str]:
        call, kernel = self.kernels.call(statement), statement.kernel
        arguments = [*map(self._argument, call.buffers), *map(self._printer.text, kernel.sizes)]
        arguments = ["context"] * (kernel.part is not None) + arguments
        invocation = f"{call.function.name}({', '.join(arguments)})"
        lines = [f"{invocation};"]
        if call.function.can_fail:
            lines = ["{", f"{INDENT}const int status = {invocation};"]
            lines += [f"{INDENT}if (status != 0) return status;", "}"]
        nodes, strips = list(statement.nodes), statement.strips
        work, moved = kernel.operations * strips, self._bytes_touched(kernel)
        name, schedule = call.function.name, str(kernel.schedule)
        info = KernelInfo(name, schedule, nodes, work, moved, strips, _title(nodes) or schedule)
        self.calls.append(info)
        return ["", *comment_lines(", ".join(nodes)), *lines, *self._mark(len(self.calls) - 1)]

    def _mark(self, number: int) -> list[str]:
        return [f"{self._interface.name}_mark({number});"] if self._profile else []
