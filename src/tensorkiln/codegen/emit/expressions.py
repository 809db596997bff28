"""Expressions as C, and the small functions and vector types that they need."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from tensorkiln import te
from tensorkiln.codegen.emit import expansions, float_instructions, integer_instructions
from tensorkiln.codegen.emit.c_types import c_type, literal, short_name
from tensorkiln.codegen.emit.cursors import is_at_a_word
from tensorkiln.codegen.targets import Target
from tensorkiln.dtypes import BOOL, FLOAT32, INDEX, DType
from tensorkiln.loops.show import Names
from tensorkiln.te import Expr, Tensor, semantics
from tensorkiln.te.expr import Apply, Const, Load, Sum, Var, is_op
from tensorkiln.te.show import polynomial_text

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "raw_div": "/", "raw_rem": "%",
    "raw_shl": "<<", "raw_shr": ">>", "and": "&", "or": "|", "xor": "^",
    "lt": "<", "le": "<=", "eq": "==",
    "raw_add": "+", "raw_sub": "-", "raw_mul": "*", "raw_lt": "<", "raw_le": "<=", "raw_eq": "==",
}  # fmt: skip
_LOGICAL = {"and": "&&", "or": "||", "xor": "!="}
_WRAPPING = ("add", "sub", "mul", "raw_shl")
_LIBRARY = {"abs": "fabs", "rem": "fmod", **{name: name for name in semantics.LIBRARY}}


class Helpers(Protocol):
    """Whoever collects the definitions that go before the kernels."""

    target: Target

    def type(self, dtype: DType, lanes: int) -> str: ...

    def function(self, name: str, like: Apply, body: expansions.Expansion) -> str: ...

    def support(self, name: str) -> None: ...

    def widen(self, dtype: DType, lanes: int) -> str: ...

    def narrow(self, dtype: DType, lanes: int) -> str: ...

    def load_part(self, dtype: DType, lanes: int) -> str | None: ...

    def store_part(self, dtype: DType, lanes: int) -> str | None: ...

    def load(self, dtype: DType, lanes: int, is_at_a_word: bool) -> str | None: ...


class _Compound(str):
    """Text that needs parentheses to be an operand."""


def _operand(text: str) -> str:
    return f"({text})" if isinstance(text, _Compound) or text[0] == "-" else text


def _string_routine(node: Apply) -> str | None:
    """The function of the support code that performs an operation on strings."""
    source = node.args[0].dtype
    if node.op == "cast" and node.dtype.is_string:
        return f"string_from_{short_name(source)}"
    if not source.is_string:
        return None
    return {"cast": f"string_to_{short_name(node.dtype)}", "eq": "string_equal"}.get(
        node.op, node.op
    )


class ExpressionPrinter:
    def __init__(self, helpers: Helpers, names: Names, pointer: Callable[[Tensor], str]) -> None:
        self.helpers, self._names, self._pointer = helpers, names, pointer

    def __call__(self, expr: Expr, lanes: int = 1) -> str:
        """The C for an expression, as a vector if `lanes` asks for one."""
        if lanes > expr.lanes:
            return self._splat(expr, lanes)
        if expr.dtype.is_string:
            self.helpers.type(expr.dtype, 1)
        match expr:
            case Const():
                return literal(expr)
            case Var():
                return self._names(expr)
            case Sum():
                return _Compound(polynomial_text(expr.terms, self.operand))
            case Load():
                return f"{self._pointer(expr.tensor)}[{self(expr.args[0])}]"
            case Apply():
                return self._apply(expr)
        raise TypeError(f"{expr} should have been scheduled")

    def operand(self, expr: Expr, lanes: int = 1) -> str:
        return _operand(self(expr, lanes))

    def address(self, element: Expr) -> str:
        return f"&{self(element)}"

    def place(self, element: Expr) -> str:
        """A pointer and an index, as two arguments."""
        assert isinstance(element, Load)
        return f"{self._pointer(element.tensor)}, {self(element.args[0])}"

    def _splat(self, scalar: Expr, lanes: int) -> str:
        if scalar.dtype is BOOL:
            scalar = -te.cast(scalar, "int32")
        like = Apply("splat", [scalar], scalar.dtype, lanes)
        name = self.helpers.function(
            f"splat_{short_name(scalar.dtype, lanes)}",
            like,
            lambda x: Apply("pack", [x] * lanes, x.dtype, lanes),
        )
        return f"{name}({self(scalar)})"

    def _apply(self, node: Apply) -> str:
        if (routine := _string_routine(node)) is not None:
            return self._call_routine(routine, node)
        if integer_instructions.is_widening_load(node):
            return self._widening_load(node.args[0])
        if (by_lane := integer_instructions.dot_by_lane(node)) is not None:
            return self._call_integer_function(*by_lane)
        if (function := integer_instructions.selected(node)) is not None:
            return self._call_integer_function(node, *function)
        if (direct := expansions.safe_form(node)) is not None:
            return self(direct)
        op, args, lanes = node.op, node.args, node.lanes
        if op == "where" and args[0].lanes == 1:
            # One condition for all lanes may guard a load, so only one side may be evaluated.
            sides = (self.operand(side, lanes) for side in args[1:])
            return _Compound("{} ? {} : {}".format(self.operand(args[0]), *sides))
        if (row := float_instructions.selected(node, self.helpers.target)) is not None:
            return self._call_row(*row)
        if (body := expansions.expansion(node)) is not None:
            types = [args[0].dtype, node.dtype] if op == "cast" else [node.dtype]
            name = "_".join([op, *(short_name(dtype, lanes) for dtype in types)])
            like = Apply(op, [Var("x", arg.dtype, lanes=lanes) for arg in args], node.dtype, lanes)
            return self._call(self.helpers.function(name, like, body), args, lanes)
        if op in _LIBRARY:
            return self._call(_LIBRARY[op] + "f" * (node.dtype is FLOAT32), args)
        if op in _OPERATORS:
            return self._binary(node)
        kind = self.helpers.type(node.dtype, lanes)
        match op:
            case "neg":
                return _Compound(f"-{self.operand(args[0])}")
            case "not" if node.dtype is BOOL and lanes == 1:
                return _Compound(f"!{self.operand(args[0])}")
            case "not":
                return f"({kind})~{self.operand(args[0])}"
            case "raw_cast" if lanes > 1:
                return f"__builtin_convertvector({self(args[0])}, {kind})"
            case "bitcast" if lanes == 1:
                source = c_type(args[0].dtype)
                if source == kind:
                    return self(args[0])
                return f"((union {{ {source} from; {kind} to; }}){{{self(args[0])}}}).to"
            case "raw_cast" | "bitcast" | "raw_bitcast":
                return f"({kind}){self.operand(args[0])}"
            case "lane":
                return self._lane(node)
            case "pack" if sources := _shuffled(node):
                picks = (sources.index(x.args[0]) * lanes + x.args[1].lo for x in args)
                operands = [self(sources[0]), self(sources[-1]), *map(str, picks)]
                return f"SHUFFLE({', '.join(operands)})"
            case "pack":
                sign = "-" * (node.dtype is BOOL)
                items = [f"-(int){self.operand(x)}" if sign else self(x) for x in args]
                return f"({kind}){{{', '.join(items)}}}"
            case "load":
                return self._load(node, kind)
        raise TypeError(f"the operation {op} has no C")

    def _call(self, name: str, args: Sequence[Expr], lanes: int = 1) -> str:
        return f"{name}({', '.join(self(arg, lanes) for arg in args)})"

    def _call_integer_function(self, node: Apply, name: str, body: expansions.Expansion) -> str:
        widths = [1 if x.dtype is INDEX else node.lanes for x in node.args]
        if node.op in ("dot", "short_dot", "accumulate_short_dot"):
            widths[:2] = (x.lanes for x in node.args[:2])
        operands = [Var("x", x.dtype, lanes=n) for x, n in zip(node.args, widths, strict=True)]
        self.helpers.function(name, Apply(name, operands, node.dtype, node.lanes), body)
        return f"{name}({', '.join(map(self, node.args, widths))})"

    def _widening_load(self, load: Expr) -> str:
        first, count = load.args
        name = self.helpers.widen(load.dtype, load.lanes)
        if count.lo == load.lanes:
            return f"{name}({self.place(first)})"
        elements = ", ".join(map(self, _elements(load)))
        return f"{name}((const {c_type(load.dtype)}[]){{{elements}}}, 0)"

    def _call_row(self, node: Apply, body: expansions.Expansion) -> str:
        widths = [node.lanes] * len(node.args)
        if node.op.startswith("scalar_"):
            widths[0] = 1
        operands = [Var("x", FLOAT32, lanes=width) for width in widths]
        like = Apply(node.op, operands, node.dtype, node.lanes)
        name = self.helpers.function(f"{node.op}_{short_name(FLOAT32, node.lanes)}", like, body)
        return f"{name}({', '.join(map(self, node.args, widths))})"

    def _call_routine(self, name: str, node: Apply) -> str:
        # Printing the arguments defines the string type, which the routines need.
        call = self._call(name, node.args)
        if node.op in ("cast", "string_is_number"):
            self.helpers.type(node.dtype, 1)
            self.helpers.support("numerals")
        return call

    def _lane(self, node: Apply) -> str:
        vector, number = node.args
        text = self(vector) if isinstance(vector, Var) else f"({self(vector)})"
        element = f"{text}[{self(number)}]"
        return _Compound(f"{element} != 0") if node.dtype is BOOL else element

    def _binary(self, node: Apply) -> str:
        op, dtype, lanes = node.op, node.args[0].dtype, node.lanes
        # C itself spreads a float over a vector.
        width = 1 if dtype is FLOAT32 and any(x.lanes > 1 for x in node.args) else lanes
        a, b = (self.operand(arg, width) for arg in node.args)
        if dtype is BOOL and lanes == 1 and op in _LOGICAL:
            return _Compound(f"{a} {_LOGICAL[op]} {b}")
        symbol, kind = _OPERATORS[op], self.helpers.type(node.dtype, lanes)
        # Only unsigned arithmetic may wrap, and C turns a small scalar into an int.
        unsigned = dtype.carrier if lanes > 1 else expansions.unsigned(dtype)
        if dtype.is_integer and op in _WRAPPING and dtype is not unsigned:
            wide = self.helpers.type(unsigned, lanes)
            return f"({kind})(({wide}){a} {symbol} ({wide}){b})"
        promoted = node.dtype not in (BOOL, INDEX) and node.dtype.bits < 32
        return f"({kind})({a} {symbol} {b})" if promoted else _Compound(f"{a} {symbol} {b}")

    def _load(self, node: Apply, kind: str) -> str:
        first, count = node.args
        if count.lo == node.lanes:
            if name := self.helpers.load(node.dtype, node.lanes, is_at_a_word(first)):
                return f"{name}({self.place(first)})"
            return f"*(const {kind} *){self.address(first)}"
        if name := self.helpers.load_part(node.dtype, node.lanes):
            return f"{name}({self.address(first)}, {self(count)})"
        return self(Apply("pack", _elements(node), node.dtype, node.lanes))


def _shuffled(pack: Apply) -> list[Expr]:
    """The one or two vectors that all its lanes come from, if there are no more."""
    if pack.dtype is BOOL or not all(
        is_op(x, "lane") and isinstance(x.args[1], Const) for x in pack.args
    ):
        return []
    sources = list(dict.fromkeys(x.args[0] for x in pack.args))
    return sources if len(sources) <= 2 and all(x.lanes == pack.lanes for x in sources) else []


def _elements(load: Expr) -> list[Expr]:
    """Of a vector that is read in part, with zeros past its count."""
    first, count = load.args
    assert isinstance(first, Load)
    zero = te.const(0, load.dtype)
    return [
        te.where(count > number, Load(first.tensor, [first.args[0] + number]), zero)
        for number in range(load.lanes)
    ]
