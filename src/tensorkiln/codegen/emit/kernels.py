"""Kernels as C functions. Those that come out the same are written once."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass, field

from tensorkiln.codegen.emit.c_types import c_type
from tensorkiln.codegen.emit.functions import INDENT, BodyPrinter
from tensorkiln.codegen.emit.preamble import Preamble
from tensorkiln.codegen.emit.rendering import render
from tensorkiln.codegen.emit.text import comment
from tensorkiln.codegen.plan.memory import footprint
from tensorkiln.loops import statements as ir
from tensorkiln.loops.buffers import Scratch, Weights
from tensorkiln.te import Tensor

_WIDTH = 96


@dataclass
class Function:
    name: str
    parameters: list[str]
    body: list[str]
    can_fail: bool
    # In a threaded kernel, what each part passes to the function that does the work.
    forwarded: list[str]
    model: str
    kernel: ir.Kernel
    uses: list[ir.Call] = field(default_factory=list)

    @property
    def attributes(self) -> str:
        return "KERNEL PHASED" if self.kernel.schedule.has_phases else "KERNEL"

    @property
    def declaration(self) -> str:
        context = [f"{self.model}_context *context"] * bool(self.forwarded)
        listed = f",\n{INDENT}".join(context + self.parameters or ["void"])
        result = "int" if self.can_fail else "void"
        return f"{self.attributes} {result} {self.name}(\n{INDENT}{listed})"

    @property
    def definition(self) -> str:
        kernel, others = self.kernel, len(self.uses) - 1
        about = f"{kernel.schedule}: {', '.join(self.uses[0].nodes)}"
        about += f"; and {others} more like it" * bool(others)
        if kernel.part is None:
            return "\n".join([*comment_lines(about), self.declaration, "{", *self.body, "}", ""])
        threaded = render("threaded.c", self.model, kernel=self, parts=kernel.part.extent)
        return "\n".join([*comment_lines(about), threaded])


@dataclass(frozen=True)
class Call:
    """A call as it is printed: its function, and the buffers that it passes, in order."""

    statement: ir.Call
    function: Function
    buffers: list[Tensor]


def comment_lines(text: str) -> list[str]:
    lines = textwrap.wrap(
        comment(text), _WIDTH, initial_indent="/* ", subsequent_indent="   ", break_on_hyphens=False
    )
    return [*lines[:-1], f"{lines[-1]} */"] if lines else []


class KernelTable:
    def __init__(self, name: str, prefix: str, preamble: Preamble) -> None:
        """`name` is the model's, and `prefix` starts the name of each function."""
        self._name, self._prefix, self.preamble = name, prefix, preamble
        self._functions: dict[tuple[str, ...], Function] = {}
        self._printed: dict[ir.Kernel, tuple[Function, list[Tensor]]] = {}

    @property
    def functions(self) -> list[Function]:
        return list(self._functions.values())

    def call(self, statement: ir.Call) -> Call:
        if (kernel := statement.kernel) not in self._printed:
            self._printed[kernel] = self._print(kernel)
        function, buffers = self._printed[kernel]
        function.uses.append(statement)
        return Call(statement, function, [statement.buffers[x] for x in buffers])

    def _print(self, kernel: ir.Kernel) -> tuple[Function, list[Tensor]]:
        written, sizes = kernel.written, kernel.sizes
        pointers: dict[Tensor, str] = {}

        def pointer(buffer: Tensor) -> str:
            role = "out" if buffer in written else "w" if isinstance(buffer, Weights) else "in"
            role = "scratch" if isinstance(buffer, Scratch) else role
            return pointers.setdefault(buffer, printer.names.of(buffer, role))

        printer = BodyPrinter(self.preamble, pointer, f"{self._name.upper()}_ERROR_")
        # The template of a threaded kernel declares this name, so no other variable may take it.
        printer.names.of(kernel.part, "part")
        body = printer.body(kernel.body)
        if kernel.flushes_denormals:
            self.preamble.support("denormals")
            body.insert(0, f"{INDENT}const unsigned float_mode = flush_denormals();")
            body.append(f"{INDENT}restore_float_mode(float_mode);")
        buffers = sorted(pointers, key=lambda buffer: buffer not in written)
        parameters = [
            f"{'const ' * (each not in written)}{c_type(each.dtype)} *restrict {pointers[each]}"
            for each in buffers
        ]
        parameters += [f"{c_type(size.dtype)} {printer.text(size)}" for size in sizes]
        can_fail = bool(kernel.checks)
        body += [f"{INDENT}return 0;"] * can_fail
        name = f"{self._prefix}_{kernel.schedule.kind}_{len(self._functions)}"
        forwarded = []
        if kernel.part is not None:
            for each in buffers:
                own = (
                    f" + part * {footprint(each) // each.dtype.size}"
                    if isinstance(each, Scratch)
                    else ""
                )
                forwarded.append(pointers[each] + own)
            forwarded += map(printer.text, sizes)
        fresh = Function(name, parameters, body, can_fail, forwarded, self._name, kernel)
        return self._functions.setdefault((*parameters, *body, *forwarded), fresh), buffers
