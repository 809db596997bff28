"""Formulas of one 8-bit code and of nothing else, which a table of 256 results can replace."""

from __future__ import annotations

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import Array
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Const, Load, Reduce, Var, is_op
from tensorkiln.te.interpret import interpret
from tensorkiln.te.learned import data_in, is_learned, is_number
from tensorkiln.te.tensor import Compute, Constant
from tensorkiln.te.traverse import find, loads, replace, replace_loads, substitute, walk

_LONGEST_CURVE = 200


class Curves:
    def __init__(self) -> None:
        self._curves: dict[Tensor, Expr] = {}

    def note(self, tensor: Compute) -> None:
        if (curve := self.of(tensor.body)) is not None:
            self._curves[tensor] = curve

    def of(self, body: Expr) -> Expr | None:
        def written_out(load: Load) -> Expr | None:
            if not isinstance(source := load.tensor, Compute) or source not in self._curves:
                return None
            return substitute(self._curves[source], dict(zip(source.axes, load.args, strict=True)))

        curve = replace_loads(body, written_out)
        codes = _codes_in(curve)
        if len(codes) != 1 or not codes[0].dtype.is_integer or codes[0].dtype.bits != 8:
            return None
        rest = replace(curve, {codes[0]: Const(0, codes[0].dtype)})
        nodes = list(walk(curve))
        decoded = any(is_op(node, "decode") for node in nodes)
        plain = is_number(rest) and not find(Reduce, curve)
        return curve if plain and decoded and len(nodes) <= _LONGEST_CURVE else None


def table_or(arithmetic: Expr | None, curve: Expr) -> Expr:
    """A table gives the specification's own result. Arithmetic is kept only if it matches that."""
    (code,) = _codes_in(curve)
    wanted = _tabulated(curve, code)
    if is_learned(curve):
        # Arithmetic matches by chance, but two encodings are equal by design.
        if curve.dtype is code.dtype and np.array_equal(_tabulated(code, code), wanted):
            return code
    elif (
        arithmetic is not None
        and loads(arithmetic) == loads(code)
        and np.array_equal(_tabulated(arithmetic, code), wanted)
    ):
        return arithmetic
    return Constant(wanted, "table")[te.as_index(code) - int(code.dtype.lowest)]


def _codes_in(curve: Expr) -> list[Load]:
    """The loads of values, as opposed to those that only give a position."""
    found = data_in(curve)
    positions = set(loads(*(position for load in found for position in load.args)))
    return [load for load in found if load not in positions]


def _tabulated(function: Expr, code: Expr) -> Array:
    """The result for each value of the code, from the lowest on."""
    dtype = code.dtype
    variable = Var("code", dtype)
    codes = np.arange(int(dtype.lowest), int(dtype.highest) + 1).astype(dtype.numpy)
    return np.broadcast_to(interpret(replace(function, {code: variable}), {variable: codes}), 256)
