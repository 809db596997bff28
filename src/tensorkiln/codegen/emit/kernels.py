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
from tensorkiln.te.expr import Var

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
    uses: list[ir.Kernel] = field(default_factory=list)

    @property
    def declaration(self) -> str:
        context = [f"{self.model}_context *context"] * bool(self.forwarded)
        listed = f",\n{INDENT}".join(context + self.parameters or ["void"])
        kind = "KERNEL PHASED" if self.uses[0].schedule.startswith("winograd") else "KERNEL"
        return f"{kind} {'int' if self.can_fail else 'void'} {self.name}(\n{INDENT}{listed})"

    @property
    def definition(self) -> str:
        first, others = self.uses[0], len(self.uses) - 1
        about = f"{first.schedule}: {', '.join(first.nodes)}"
        about += f"; and {others} more like it" * bool(others)
        if first.part is None:
            return "\n".join([*comment_lines(about), self.declaration, "{", *self.body, "}", ""])
        threaded = render("threaded.c", self.model, kernel=self, parts=first.part.extent)
        return "\n".join([*comment_lines(about), threaded])


@dataclass(frozen=True)
class Call:
    kernel: ir.Kernel
    function: Function
    buffers: list[Tensor]
    sizes: list[Var]


def comment_lines(text: str) -> list[str]:
    lines = textwrap.wrap(
        comment(text), _WIDTH, initial_indent="/* ", subsequent_indent="   ", break_on_hyphens=False
    )
    return [*lines[:-1], f"{lines[-1]} */"] if lines else []


class KernelTable:
    def __init__(self, name: str, preamble: Preamble) -> None:
        self._name, self._preamble = name, preamble
        self._functions: dict[tuple[str, ...], Function] = {}
        self.calls: list[Call] = []

    @property
    def functions(self) -> list[Function]:
        return list(self._functions.values())

    def call(self, kernel: ir.Kernel) -> Call:
        written = ir.tensors_written(kernel.body)
        pointers: dict[Tensor, str] = {}

        def pointer(buffer: Tensor) -> str:
            role = "out" if buffer in written else "w" if isinstance(buffer, Weights) else "in"
            role = "scratch" if isinstance(buffer, Scratch) else role
            return pointers.setdefault(buffer, printer.names.of(buffer, role))

        printer = BodyPrinter(self._preamble, pointer, f"{self._name.upper()}_ERROR_")
        # The template of a threaded kernel declares this name, so no other variable may take it.
        printer.names.of(kernel.part, "part")
        body = printer.body(kernel.body)
        if kernel.flushes_denormals:
            self._preamble.support("denormals")
            body.insert(0, f"{INDENT}const unsigned float_mode = flush_denormals();")
            body.append(f"{INDENT}restore_float_mode(float_mode);")
        buffers = sorted(pointers, key=lambda buffer: buffer not in written)
        sizes = [size for size in ir.free_variables(kernel.body) if size is not kernel.part]
        parameters = [
            f"{'const ' * (each not in written)}{c_type(each.dtype)} *restrict {pointers[each]}"
            for each in buffers
        ]
        parameters += [f"{c_type(size.dtype)} {printer.text(size)}" for size in sizes]
        can_fail = any(isinstance(each, ir.Check) for each in ir.statements(kernel.body))
        body += [f"{INDENT}return 0;"] * can_fail
        name = f"{self._name}_{kernel.schedule.split()[0]}_{len(self._functions)}"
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
        fresh = Function(name, parameters, body, can_fail, forwarded, self._name)
        function = self._functions.setdefault((*parameters, *body, *forwarded), fresh)
        function.uses.append(kernel)
        self.calls.append(Call(kernel, function, buffers, sizes))
        return self.calls[-1]
