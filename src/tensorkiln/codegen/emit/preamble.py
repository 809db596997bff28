"""What the kernels have in common: vector types, small functions and fixed support code."""

from __future__ import annotations

from collections.abc import Iterable
from importlib import resources

from tensorkiln.codegen.emit.c_types import c_type
from tensorkiln.codegen.emit.expansions import Expansion
from tensorkiln.codegen.emit.functions import INDENT, BodyPrinter
from tensorkiln.codegen.targets import Instruction, Target
from tensorkiln.dtypes import BOOL, INT32, DType
from tensorkiln.loops.sharing import share
from tensorkiln.loops.statements import Let
from tensorkiln.te.expr import Apply, Var


def support_text(file: str) -> str:
    return resources.files(__package__).joinpath("support", file).read_text(encoding="utf-8")


class Preamble:
    """Collects each definition when it is first asked for, after those that it uses."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._includes: set[str] = set()
        # Whether gcc has to read a header of intrinsics.
        self.reads_headers = False
        self._types: dict[str, str] = {}
        self._functions: dict[str, str] = {}

    @property
    def text(self) -> str:
        types = "".join(self._types[name] for name in sorted(self._types))
        parts = [self._guard, "".join(sorted(self._includes)), types, *self._functions.values()]
        return "\n".join(filter(None, parts))

    @property
    def _guard(self) -> str:
        """Without the target's flags, vectors would be emulated at a fraction of the speed."""
        target = self.target
        missing = " || ".join(f"!defined({macro})" for macro in target.macros)
        remedy = f"Build it with {' '.join(target.flags)}, or compile the model for another target."
        condition = f"({missing}) && !defined($NAME_EMULATE_TARGET)"
        return (
            missing
            and f'#if {condition}\n#error "This code is for {target.name}. {remedy}"\n#endif\n'
        )

    def type(self, dtype: DType, lanes: int) -> str:
        name = c_type(dtype, lanes)
        if dtype.is_string:
            self._types[name] = f"#define STRING_BYTES {dtype.max_string}\n"
            self.support("strings")
        elif lanes > 1:
            element = INT32 if dtype is BOOL else dtype
            layout = f"vector_size({lanes * element.size}), aligned({element.size})"
            self._types[name] = f"typedef {c_type(element)} {name} __attribute__(({layout}));\n"
        return name

    def support(self, name: str) -> None:
        """Include the file `support/<name>.h`, in which `$name` and `$NAME` are the model's."""
        if name not in self._functions:
            self._functions[name] = support_text(f"{name}.h")

    def include(self, instruction: Instruction) -> None:
        if header := instruction.header:
            self._includes.add(f"#if {instruction.condition}\n#include <{header}>\n#endif\n")

    def function(self, name: str, like: Apply, body: Expansion) -> str:
        if name not in self._functions:
            self._functions[name] = self._define(name, like, body)
        return name

    def _define(self, name: str, like: Apply, body: Expansion) -> str:
        letters = "x" if len(like.args) == 1 else "abcdef"
        parameters = [
            Var(letter, arg.dtype, lanes=arg.lanes)
            for letter, arg in zip(letters, like.args, strict=False)
        ]
        printer = BodyPrinter(self, str)
        listed = ", ".join(f"{self.type(p.dtype, p.lanes)} {printer.text(p)}" for p in parameters)
        *steps, last = share([Let(Var("result", like.dtype), body(*parameters))])
        lines = printer.body(tuple(steps))
        lines.append(f"{INDENT}return {printer.text(last.expressions[0], like.lanes)};")
        lines = self._preferring(name, map(printer.text, parameters), lines)
        return _function(f"{self.type(like.dtype, like.lanes)} {name}({listed})", lines)

    def widen(self, dtype: DType, lanes: int) -> str:
        """The function that reads small integers into 32-bit lanes."""
        small, wide = self.type(dtype, lanes), self.type(INT32, lanes)
        if (name := f"widen_{small}") not in self._functions:
            plain = f"{INDENT}return __builtin_convertvector(*(const {small} *)p, {wide});"
            signature = f"{wide} {name}(const {c_type(dtype)} *p)"
            self._functions[name] = _function(signature, self._preferring(name, "p", [plain]))
        return name

    def narrow(self, dtype: DType, lanes: int) -> str:
        """The function that writes 32-bit lanes as small integers, and returns where."""
        small, element = self.type(dtype, lanes), c_type(dtype)
        if (name := f"narrow_{small}") not in self._functions:
            value = Apply("saturate", [Var("x", INT32, lanes=lanes)], dtype, lanes)
            plain = f"{INDENT}*({small} *)p = {BodyPrinter(self, str).text(value)};"
            lines = [*self._preferring(name, "px", [plain], ""), f"{INDENT}return p;"]
            signature = f"{element} *{name}({element} *p, {self.type(INT32, lanes)} x)"
            self._functions[name] = _function(signature, lines)
        return name

    def load_part(self, dtype: DType, lanes: int) -> str | None:
        """The function that reads the first lanes of a vector, if the target has masked loads."""
        vector = self.type(dtype, lanes)
        if (name := f"load_part_{vector}") not in self.target.instructions:
            return None
        if name not in self._functions:
            self.type(INT32, lanes)
            plain = [f"{vector} x = {{0}};", "memcpy(&x, p, n * sizeof *p);", "return x;"]
            lines = self._preferring(name, "pn", [INDENT + line for line in plain])
            signature = f"{vector} {name}(const {c_type(dtype)} *p, ptrdiff_t n)"
            self._functions[name] = _function(signature, lines)
        return name

    def _preferring(
        self, row: str, operands: Iterable[str], plain: list[str], verb: str = "return "
    ) -> list[str]:
        """The target's instruction, if it has one, and the plain lines for other compilers."""
        lines: list[str] = []
        names, instruction = list(operands), self.target.instructions.get(row)
        self.reads_headers |= bool(instruction and instruction.header)
        while instruction is not None:
            self.include(instruction)
            lines.append(f"#{'elif' if lines else 'if'} {instruction.condition}")
            lines.append(f"{INDENT}{verb}{instruction.call.format(*names)};")
            instruction = instruction.otherwise
        return [*lines, "#else", *plain, "#endif"] if lines else plain


def _function(signature: str, lines: list[str]) -> str:
    return "\n".join([f"INLINE {signature}", "{", *lines, "}", ""])
