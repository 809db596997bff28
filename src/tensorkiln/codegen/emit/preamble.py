"""What the kernels have in common: vector types, small functions and fixed support code."""

from __future__ import annotations

import re
from collections.abc import Iterable
from importlib import resources

from tensorkiln.codegen.emit.c_types import c_type, short_name
from tensorkiln.codegen.emit.expansions import Expansion
from tensorkiln.codegen.emit.functions import INDENT, BodyPrinter
from tensorkiln.codegen.targets import Instruction, Target
from tensorkiln.dtypes import ALL, BOOL, INT32, DType
from tensorkiln.loops.sharing import share
from tensorkiln.loops.statements import Let
from tensorkiln.te.expr import Apply, Var

_VECTOR_TYPE = re.compile(r"\b([fiu]\d+)x(\d+)\b")
_ELEMENTS = {short_name(dtype): dtype for dtype in ALL.values()}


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
        plain = f"return __builtin_convertvector(*(const {small} *)(p + i), {wide});"
        parameters = {"p": f"const {c_type(dtype)} *", "i": "ptrdiff_t"}
        return self._access(wide, f"widen_{small}", parameters, [plain])

    def narrow(self, dtype: DType, lanes: int) -> str:
        """The function that writes 32-bit lanes as small integers, and returns `p`."""
        small, pointer = self.type(dtype, lanes), f"{c_type(dtype)} *"
        value = Apply("saturate", [Var("x", INT32, lanes=lanes)], dtype, lanes)
        plain = f"*({small} *)(p + i) = {BodyPrinter(self, str).text(value)};"
        parameters = {"p": pointer, "i": "ptrdiff_t", "x": self.type(INT32, lanes)}
        return self._access(pointer, f"narrow_{small}", parameters, [plain], returns="p")

    def load_part(self, dtype: DType, lanes: int) -> str | None:
        """The function that reads the first lanes of a vector, if the target has masked loads."""
        vector = self.type(dtype, lanes)
        if (name := f"load_part_{vector}") not in self.target.instructions:
            return None
        plain = [f"{vector} x = {{0}};", "memcpy(&x, p, n * sizeof *p);", "return x;"]
        return self._access(
            vector, name, {"p": f"const {c_type(dtype)} *", "n": "ptrdiff_t"}, plain
        )

    def store_part(self, dtype: DType, lanes: int) -> str | None:
        """Likewise for writing them. It returns `p`."""
        vector, pointer = self.type(dtype, lanes), f"{c_type(dtype)} *"
        if (name := f"store_part_{vector}") not in self.target.instructions:
            return None
        parameters = {"p": pointer, "x": vector, "n": "ptrdiff_t"}
        return self._access(pointer, name, parameters, ["memcpy(p, &x, n * sizeof *p);"], "p")

    def load(self, dtype: DType, lanes: int, is_at_a_word: bool) -> str | None:
        """The function that reads a whole vector, if the target does better than a compiler."""
        vector = self.type(dtype, lanes)
        rows = [f"load_words_{vector}"] * is_at_a_word + [f"load_{vector}"]
        if (name := next((row for row in rows if row in self.target.instructions), None)) is None:
            return None
        parameters = {"p": f"const {c_type(dtype)} *", "i": "ptrdiff_t"}
        return self._access(vector, name, parameters, [f"return *(const {vector} *)(p + i);"])

    def _access(
        self, kind: str, name: str, parameters: dict[str, str], plain: list[str], returns: str = ""
    ) -> str:
        """Define a function of an address. It gives its instruction's value, or `returns`."""
        if name not in self._functions:
            indented = [INDENT + line for line in plain]
            # An instruction gets the address as one operand, but may name `p` and `i` itself.
            operands = [
                "(p + i)" if x == "p" and "i" in parameters else x for x in parameters if x != "i"
            ]
            lines = self._preferring(name, operands, indented, "" if returns else "return ")
            lines += [f"{INDENT}return {returns};"] * bool(returns)
            listed = ", ".join(f"{of} {parameter}" for parameter, of in parameters.items())
            signature = f"{kind} {name}({listed})".replace("* ", "*")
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
            for element, lanes in _VECTOR_TYPE.findall(instruction.call):
                self.type(_ELEMENTS[element], int(lanes))
            lines.append(f"#{'elif' if lines else 'if'} {instruction.condition}")
            lines.append(f"{INDENT}{verb}{instruction.call.format(*names)};")
            instruction = instruction.otherwise
        return [*lines, "#else", *plain, "#endif"] if lines else plain


def _function(signature: str, lines: list[str]) -> str:
    return "\n".join([f"INLINE {signature}", "{", *lines, "}", ""])
