"""Conditions on sizes, as PyTorch's SymPy formulas: on many sizes at once, and as ONNX nodes."""

from __future__ import annotations

import ast
import functools
import math
import operator
import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter

from tensorkiln.dtypes import Array
from tensorkiln.importers.pytorch.aten import arithmetic, logic
from tensorkiln.importers.pytorch.failures import Line
from tensorkiln.importers.pytorch.values import BOOL, DOUBLE, INT64, Value, op, refuse, tensor

_LONGEST_TEXT = 120


@dataclass(frozen=True)
class Condition:
    formula: sympy.Basic
    # The line of the user's code that asked, if it is known.
    line: Line | None = field(default=None, compare=False)

    @property
    def text(self) -> str:
        return textwrap.shorten(PythonPrinter().doprint(self.formula), _LONGEST_TEXT)

    def __str__(self) -> str:
        return f"{self.text}, at {self.line}" if self.line else self.text


@dataclass(frozen=True)
class _Function:
    on_arrays: Callable[..., Any]
    on_values: Callable[..., Value]


def _both(function: Callable[..., Any]) -> _Function:
    return _Function(function, function)


def _rounding(on_arrays: Callable[..., Any], on_values: Callable[..., Value]) -> _Function:
    return _Function(lambda x: on_arrays(x).astype(np.int64), lambda x: on_values(x).to(INT64))


_FUNCTIONS = {
    name: function
    for names, function in {
        "Add": _both(operator.add),
        "Mul": _both(operator.mul),
        "Pow PowByNatural FloatPow": _Function(np.power, op.Pow),
        "FloorDiv CleanDiv": _Function(np.floor_divide, arithmetic.floor_divide),
        "Mod PythonMod": _Function(np.mod, arithmetic.remainder),
        "IntTrueDiv FloatTrueDiv": _Function(np.divide, lambda a, b: a.to(DOUBLE) / b),
        "Max": _Function(np.maximum, op.Max),
        "Min": _Function(np.minimum, op.Min),
        "Abs": _Function(np.abs, op.Abs),
        "OpaqueUnaryFn_sqrt": _Function(np.sqrt, lambda x: op.Sqrt(x.to(DOUBLE))),
        "ToFloat": _Function(np.float64, lambda x: x.to(DOUBLE)),
        "TruncToFloat": _Function(np.trunc, arithmetic.trunc),
        "TruncToInt": _rounding(np.trunc, lambda x: x),
        "FloorToInt floor": _rounding(np.floor, arithmetic.floor),
        "CeilToInt ceiling": _rounding(np.ceil, arithmetic.ceil),
        "RoundToInt": _rounding(np.round, arithmetic.round_to_even),
        "Identity": _both(lambda x: x),
        "Equality": _Function(np.equal, op.Equal),
        "Unequality": _Function(np.not_equal, logic.not_equal),
        "StrictLessThan": _both(operator.lt),
        "LessThan": _both(operator.le),
        "StrictGreaterThan": _both(operator.gt),
        "GreaterThan": _both(operator.ge),
        "And": _both(operator.and_),
        "Or": _both(operator.or_),
        "Not": _both(operator.invert),
    }.items()
    for name in names.split()
}


def _function(formula: sympy.Basic) -> _Function:
    return _FUNCTIONS.get(type(formula).__name__) or refuse(f"{formula} has no translation")


def _number(formula: sympy.Basic) -> Array:
    if formula in (sympy.true, sympy.false):
        return np.asarray(bool(formula))
    return np.asarray(int(formula), np.int64) if formula.is_Integer else np.asarray(float(formula))


def _applied(function: Callable[..., Any], operands: list[Any]) -> Any:
    return function(*operands) if len(operands) == 1 else functools.reduce(function, operands)


def evaluate(formula: sympy.Basic, sizes: Mapping[sympy.Symbol, Array]) -> Array:
    if not formula.args:
        return sizes[formula] if formula.is_Symbol else _number(formula)
    operands = [evaluate(each, sizes) for each in formula.args]
    # A divisor is 0 only at sizes that an earlier guard has ruled out.
    with np.errstate(all="ignore"):
        return np.asarray(_applied(_function(formula).on_arrays, operands))


def as_nodes(formula: sympy.Basic, sizes: Mapping[sympy.Symbol, Value]) -> Value:
    if not formula.args:
        return sizes[formula] if formula.is_Symbol else tensor(_number(formula))
    operands = [as_nodes(each, sizes) for each in formula.args]
    dtype = next(each for each in (DOUBLE, INT64, BOOL) if each in {x.dtype for x in operands})
    operands = [x.to(dtype) for x in operands]
    function = _function(formula).on_values
    if function in (arithmetic.floor_divide, arithmetic.remainder) and formula.args[1].free_symbols:
        # All conditions are computed, also where an earlier one has found the divisor to be 0.
        operands[1] = op.Where(op.Equal(operands[1], 0), 1, operands[1])
    result: Value = _applied(function, operands)
    return result


_PYTHON: dict[Any, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
    ast.Not: torch.sym_not,
    "abs": abs,
    "round": round,
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "math.trunc": math.trunc,
    **dict.fromkeys(["max", "torch.sym_max"], torch.sym_max),
    **dict.fromkeys(["min", "torch.sym_min"], torch.sym_min),
    **dict.fromkeys(["float", "torch.sym_float"], torch.sym_float),
    **dict.fromkeys(["math.sqrt", "torch._sym_sqrt"], torch.sym_sqrt),
}


def parse(code: str, arguments: Mapping[str, Any]) -> Condition:
    """A guard that a program holds as Python text, such as `L['x'].size()[1] % 4 == 0`."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name("L"):
                return arguments
            case ast.Subscript(container, key):
                return value(container)[value(key)]
            case ast.Call(ast.Attribute(owner, "size" | "stride" | "storage_offset" as name), []):
                return getattr(value(owner), name)()
            case ast.Call(function, operands):
                return _applied(_PYTHON[ast.unparse(function)], [*map(value, operands)])
            case ast.Attribute(owner, name) if not name.startswith("_"):
                return getattr(value(owner), name)
            case ast.BinOp(left, kind, right) | ast.Compare(left, [kind], [right]):
                return _PYTHON[type(kind)](value(left), value(right))
            case ast.BoolOp(kind, operands):
                return _applied(_PYTHON[type(kind)], [*map(value, operands)])
            case ast.UnaryOp(kind, operand):
                return _PYTHON[type(kind)](value(operand))
        raise KeyError(ast.unparse(node))

    try:
        return Condition(formula_of(value(ast.parse(code, mode="eval").body)))
    except (SyntaxError, LookupError, AttributeError, TypeError):
        refuse(f"the program holds only if {code}, and that cannot be checked. Compile the module.")


def formula_of(number: Any) -> sympy.Basic:
    return number.node.expr if hasattr(number, "node") else sympy.sympify(number)
