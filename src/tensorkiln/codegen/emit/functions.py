"""Statements as the body of a C function."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tensorkiln import te
from tensorkiln.codegen.emit.cursors import Cursor, Move, Point, with_cursors
from tensorkiln.codegen.emit.expressions import ExpressionPrinter, Helpers
from tensorkiln.codegen.emit.text import comment, identifier
from tensorkiln.loops import statements as ir
from tensorkiln.loops.sharing import share_each, without_division
from tensorkiln.loops.show import Names
from tensorkiln.loops.statements import element_of
from tensorkiln.loops.vectorize import lane
from tensorkiln.te import Expr, Size, Tensor
from tensorkiln.te.expr import Load, Var, is_op

INDENT = "    "


class CNames(Names):
    def __call__(self, variable: Var) -> str:
        prefix = "size_" if isinstance(variable, Size) else ""
        return self.of(variable, prefix + identifier(variable.name))


class BodyPrinter:
    """`pointer` gives the C for a buffer, and `call` the lines that run a kernel."""

    def __init__(
        self,
        helpers: Helpers,
        pointer: Callable[[Tensor], str],
        error_prefix: str = "",
        call: Callable[[ir.Call], list[str]] | None = None,
    ) -> None:
        self.names = CNames()
        self.text = ExpressionPrinter(helpers, self.names, self._pointer)
        self._buffer = pointer
        self._helpers, self._error_prefix, self._call = helpers, error_prefix, call

    def body(self, block: ir.Block) -> list[str]:
        block, core = share_each(block), self._helpers.target.core
        if not core.divides:
            block = without_division(block)
        # A function that calls kernels has no loops that matter.
        if core.reach and not self._call:
            block = with_cursors(block, core.reach)
        return list(self._indented(block))

    def _pointer(self, tensor: Tensor) -> str:
        if isinstance(tensor, Cursor):
            return self.names.of(tensor, f"at_{self._buffer(tensor.buffer)}")
        return self._buffer(tensor)

    def _indented(self, block: ir.Block) -> Iterator[str]:
        for statement in block:
            yield from (INDENT + line if line else line for line in self._lines(statement))

    def _braces(self, header: str, block: ir.Block) -> Iterator[str]:
        yield f"{header} {{".lstrip()
        yield from self._indented(block)
        yield "}"

    def _lines(self, statement: ir.Statement) -> Iterator[str]:
        text = self.text
        match statement:
            case ir.Let(variable, value, mutable):
                kind = "const " * (not mutable) + self._helpers.type(variable.dtype, variable.lanes)
                yield f"{kind} {text(variable)} = {text(value, variable.lanes)};"
            case ir.Assign(variable, value):
                yield f"{text(variable)} = {text(value, variable.lanes)};"
            case ir.Store(target, value):
                yield from self._store(target, value)
            case Point(cursor, offset):
                self._helpers.support("cursors")
                kind = "const " * (not cursor.writes) + self._helpers.type(cursor.dtype, 1)
                place = f"{self._buffer(cursor.buffer)} + {text.operand(offset)}"
                yield f"{kind} *{self._pointer(cursor)} = {_hidden(cursor, place)};"
            case Move(cursor, distance):
                place = f"{self._pointer(cursor)} + {text.operand(distance)}"
                yield f"{self._pointer(cursor)} = {_hidden(cursor, place)};"
            case ir.Prefetch(element, ahead):
                self._helpers.support("prefetch")
                yield f"prefetch({text.address(element)}, {text(ahead * element.dtype.size)});"
            case ir.Check(condition, status, message):
                code = f"{self._error_prefix}{status.name}"
                yield f"if ({text(~condition)}) return {code}; /* {comment(message)} */"
            case ir.Break():
                yield "break;"
            case ir.For(axis, body):
                if statement.unroll > 1:
                    yield f"#pragma GCC unroll {statement.unroll}"
                i, extent = text(axis), text.operand(te.as_index(axis.extent))
                once = axis.extent == 1 and not _mentions(body, axis)
                header = "" if once else f"for (ptrdiff_t {i} = 0; {i} < {extent}; {i}++)"
                yield from self._braces(header, body)
            case ir.Forever(body):
                yield from self._braces("for (;;)", body)
            case ir.If(condition, then, otherwise):
                yield from self._braces(f"if ({text(condition)})", then)
                yield from self._braces("else", otherwise) if otherwise else ()
            case ir.Call() if self._call:
                yield from self._call(statement)
            case _:
                raise TypeError(f"{type(statement).__name__} should have been scheduled")

    def _store(self, target: Expr, value: Expr) -> Iterator[str]:
        text, lanes = self.text, target.lanes
        if isinstance(target, Load):
            yield f"{text(target)} = {text(value)};"
            return
        first, count = target.args
        kind = self._helpers.type(target.dtype, lanes)
        if is_op(value, "saturate") and value.lanes == lanes:
            narrow, wide = self._helpers.narrow(target.dtype, lanes), text(value.args[0])
            if count.lo == lanes:
                yield f"{narrow}({text.place(first)}, {wide});"
            else:
                whole = (
                    f"{narrow}(({self._helpers.type(target.dtype, 1)}[{lanes}]){{0}}, 0, {wide})"
                )
                yield f"memcpy({text.address(first)}, {whole}, {text(count * target.dtype.size)});"
        elif count.lo == lanes:
            yield f"*({kind} *){text.address(first)} = {text(value, lanes)};"
        elif masked := self._helpers.store_part(target.dtype, lanes):
            yield f"{masked}({text.address(first)}, {text(value, lanes)}, {text(count)});"
        elif count.lo == count.hi and lanes == target.dtype.size == 4:
            # To copy from a sum, gcc for Arm would keep it on the stack all through its loop.
            last = Var("last", target.dtype, lanes=lanes)
            places = (Load(element_of(target).tensor, [first.args[0] + n]) for n in range(count.lo))
            writes = (ir.Store(place, lane(last, n)) for n, place in enumerate(places))
            yield from self._braces("", (ir.Let(last, value), *writes))
        else:
            size = text(count * target.dtype.size)
            # gcc 12 crashes on a compound literal whose vector it can fold to a constant.
            name = text(Var("whole", target.dtype, lanes=lanes))
            yield f"const {kind} {name} = {text(value, lanes)};"
            yield f"memcpy({text.address(first)}, &{name}, {size});"


def _hidden(cursor: Cursor, place: str) -> str:
    return f"set_{'word_' * cursor.is_aligned}cursor({place})"


def _mentions(block: ir.Block, axis: Var) -> bool:
    """Whether the block needs its loop, to have the variable or to break out of."""
    return axis in ir.free_variables(block) or any(
        isinstance(statement, ir.Break) for statement in ir.statements(block)
    )
