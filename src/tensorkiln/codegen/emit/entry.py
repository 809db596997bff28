"""The body of a function that a user calls: it checks the sizes and calls the kernels in order."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from tensorkiln.codegen.emit import convention
from tensorkiln.codegen.emit.c_types import c_type
from tensorkiln.codegen.emit.functions import INDENT, BodyPrinter
from tensorkiln.codegen.emit.interface import Signature
from tensorkiln.codegen.emit.kernels import Call, KernelTable, comment_lines
from tensorkiln.codegen.emit.manifest import DimInfo, KernelInfo
from tensorkiln.codegen.emit.weights import WeightWriter
from tensorkiln.codegen.plan import Arena
from tensorkiln.graph.naming import Label
from tensorkiln.graph.traits import Trait, traits_of
from tensorkiln.loops import statements as ir
from tensorkiln.loops.buffers import Buffer, Weights
from tensorkiln.loops.sharing import without_dead_code
from tensorkiln.loops.traffic import bytes_touched
from tensorkiln.te import Tensor

PARAMETER = "io_"


def _arguments(interface: Signature) -> Iterator[tuple[Tensor, tuple[str, str]]]:
    """Each buffer of the caller's, with the parameter that holds it and the C for its address."""
    for port in interface.program.context:
        yield port.tensor, ("context", f"(&context->{port.name})")
    for port, info in zip(interface.program.ports, interface.ports, strict=True):
        if info.in_struct:
            yield port.tensor, ("state", f"state->{info.c_name}")
            continue
        name = PARAMETER + info.c_name
        yield port.tensor, (name, f"{name}->data" if port.container else name)
        for member, buffer in port.container.members.items() if port.container else ():
            yield buffer, (name, f"(&{name}->count)" if member == "count" else f"{name}->{member}")


def weights_address(interface: Signature) -> str:
    external = "weights" in interface.context
    return "context->weights" if external else f"(const void *){interface.name}_weights"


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
        interface: Signature,
        arena: Arena,
        kernels: KernelTable,
        weights: WeightWriter,
        profile: bool,
    ) -> None:
        self.calls: list[Call] = []
        self.described: list[KernelInfo] = []
        self._kernels = kernels
        self._interface, self._arena, self._weights = interface, arena, weights
        self._profile = profile
        self._prefix = f"{interface.name.upper()}_ERROR_"
        self._printer = BodyPrinter(kernels.preamble, self._pointer, self._prefix, self._call)
        self._arguments = dict(_arguments(interface))
        self._used: set[str] = set()
        self._bytes_touched = functools.cache(bytes_touched)

    def body(self) -> list[str]:
        """The lines of the function. Printing them fills `calls`, the kernels and the weights."""
        interface, program = self._interface, self._interface.program
        block = without_dead_code(
            program.body, [*program.output_dims, *program.updated_dims.values()]
        )
        needed = ir.free_variables(block)
        head, tail = [], []
        for size, dim in zip(program.dims, interface.dims, strict=True):
            field, local = f"dims->{dim.c_name}", self._printer.text(size)
            if dim.in_struct:
                kept = f"state->dims.{dim.c_name}"
                head.append(f"{field} = {self._is_fixed(dim)} ? {kept} : {dim.min};")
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
            head.insert(0, f"const unsigned char *const weights = {weights_address(interface)};")
        names = (PARAMETER + port.c_name for port in interface.ports if not port.in_struct)
        idle = [name for name in names if name not in self._used]
        idle += ["arena"] * ("memory" not in self._used) + ["context"] * bool(interface.context)
        head += [f"(void){name};" for name in idle] + self._mark(-1)
        lines = [INDENT + line for line in head] + body
        return lines + [INDENT + line for line in (*tail, "return 0;")]

    def _state_opening(self) -> Iterator[str]:
        """A started state must have the caller's sizes, and a fresh one takes its first values."""
        for dim in convention.member_dims(self._interface):
            if not dim.in_struct:
                differs = f"dims->{dim.c_name} != state->dims.{dim.c_name}"
                yield f"if ({self._is_fixed(dim)} && {differs}) return {self._prefix}DIMS;"
        yield f"if (!state->started) {self._interface.name}_start_state(state);"

    def _is_fixed(self, dim: DimInfo) -> str:
        is_set = f" && state->dims.{dim.c_name} != {convention.OPEN}"
        return "state->started" + is_set * self._interface.whole.may_be_open(dim)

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
        call, kernel = self._kernels.call(statement), statement.kernel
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
        self.calls.append(call)
        self.described.append(info)
        return ["", *comment_lines(", ".join(nodes)), *lines, *self._mark(len(self.calls) - 1)]

    def _mark(self, number: int) -> list[str]:
        return [f"{self._interface.name}_mark({number});"] if self._profile else []
