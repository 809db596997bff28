"""Following dequantized values through the tensors that operators define.

Each float tensor that is a sum of scaled integers gets that form on record. A sum of products of
such values is then computed in integers, and quantizing one needs no floating point. The float
tensors that nothing reads any more are dropped by the planner.
"""

from __future__ import annotations

import dataclasses
import math
import operator
import re
from collections.abc import Callable, Iterable

import numpy as np
import onnx_ir as ir

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, INT32
from tensorkiln.lower.integers import sums, tables
from tensorkiln.lower.integers.affine import ONE, Affine, Term
from tensorkiln.lower.integers.requantize import requantized
from tensorkiln.lower.integers.softmax import softmax
from tensorkiln.ops.normalization import Softmax
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Apply, Const, Load, Reduce, Var, is_op
from tensorkiln.te.interpret import interpret
from tensorkiln.te.tensor import Assembly, Compute, position_on
from tensorkiln.te.traverse import (
    find,
    loads,
    replace,
    replace_loads,
    rewrite,
    substitute,
    unguarded,
    walk,
)

_LONGEST_CURVE, _FEW_ELEMENTS = 200, 4096
_QUANTIZED = re.compile("Q[A-Z]|.*([Qq]uantize|Integer|NBits)")


def is_quantized(graph: ir.Graph) -> bool:
    return any(_QUANTIZED.match(node.op_type) for node in graph.all_nodes())


class Integers:
    """With `exact`, sums are still integers, but every rounding is the specification's own."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._seen: set[Tensor] = set()
        # Each is written in terms of the tensor's own axes.
        self._forms: dict[Tensor, Affine] = {}
        # Formulas of one 8-bit code and of nothing else.
        self._curves: dict[Tensor, Expr] = {}
        self._assemblies: dict[Tensor, tuple[Term, Tensor]] = {}

    def is_dequantized(self, tensor: Tensor) -> bool:
        return tensor in self._forms and bool(self._forms[tensor].terms)

    def convert(self, tensors: Iterable[Tensor]) -> None:
        """Give these, and the new tensors that they read, formulas that mean the same."""
        for tensor in tensors:
            if tensor in self._seen:
                continue
            self._seen.add(tensor)
            if isinstance(tensor, Assembly):
                self.convert(piece for _, piece in tensor.pieces)
                self._note_assembly(tensor)
            elif isinstance(tensor, Compute):
                self.convert(load.tensor for load in loads(tensor.body))
                self._convert(tensor)

    def _convert(self, tensor: Compute) -> None:
        if any(is_op(node, "encode") for node in walk(tensor.body)):
            tensor.body = self._quantized(tensor)
        elif isinstance(tensor, Softmax):
            self._note_softmax(tensor)
        elif tensor.dtype in (FLOAT32, INT32):
            self._convert_sums(tensor)
            if tensor not in self._forms and (form := self._form(tensor.body)) is not None:
                self._forms[tensor] = form
            if (curve := self._curve(tensor.body)) is not None:
                self._curves[tensor] = curve

    # Forms

    def _form(self, expr: Expr) -> Affine | None:
        if is_op(expr, "decode"):
            return self._form(expr.args[0]) or Affine((Term.of(expr.args[0]),))
        if isinstance(expr, Load):
            return self._form_of_load(expr)
        if expr.dtype is INT32:
            term = Term.of(expr)
            return None if term.code is expr else Affine((term,))
        if expr.dtype is not FLOAT32 or not isinstance(expr, Apply | Const):
            return None
        if tables.is_known(expr) and not any(is_op(node, "decode") for node in walk(expr)):
            return Affine(offset=expr)
        return self._form_of_arithmetic(expr) if len(expr.args) == 2 else None

    def _form_of_load(self, load: Load) -> Affine | None:
        tensor = load.tensor
        if tensor in self._assemblies:
            term, codes = self._assemblies[tensor]
            return Affine((dataclasses.replace(term, code=codes[load.args]),))
        if isinstance(tensor, Compute) and tensor in self._forms:
            position = dict(zip(tensor.axes, load.args, strict=True))
            return self._forms[tensor].map(lambda part: substitute(part, position))
        return Affine(offset=load) if load.dtype is FLOAT32 and tables.is_known(load) else None

    def _form_of_arithmetic(self, expr: Expr) -> Affine | None:
        x, y = expr.args
        a, b = self._form(x), self._form(y)
        if is_op(expr, "larger", "smaller") and isinstance(x, Const) and b and b.terms:
            return b.clamped(lo=x.value) if is_op(expr, "larger") else b.clamped(hi=x.value)
        if is_op(expr, "sub"):
            b = b and b.scaled(operator.mul, -ONE)
        if is_op(expr, "add", "sub"):
            return a and b and a.plus(b)
        if is_op(expr, "mul") and a and b and a.terms and b.terms:
            return a.times(b)
        if is_op(expr, "mul") and not (a and a.terms):
            a, b, y = b, a, x
        # A factor that only the run knows may be a scale too, as in dynamic quantization.
        if is_op(expr, "mul", "div") and a and (b or (a.only_term and not y.free)):
            op = operator.mul if is_op(expr, "mul") else operator.truediv
            return a.scaled(op, b.value if b else y)
        return None

    def _term(self, expr: Expr) -> Term | None:
        form = self._form(expr)
        return form.only_term if form else None

    def _note_assembly(self, whole: Assembly) -> None:
        """Pieces with one encoding are laid side by side as codes. Zeros become its zero point."""
        encoding: Term | None = None
        codes: dict[Tensor, Tensor] = {}
        for _, piece in whole.pieces:
            if isinstance(piece, Compute) and isinstance(piece.body, Const) and not piece.body:
                continue
            axes = [te.Axis("i", size) for size in piece.shape]
            term = self._term(Load(piece, axes))
            if term is None or not (term.scale.free | term.zero.free).isdisjoint(axes):
                return
            encoding = encoding or term
            if _encoding(term) != _encoding(encoding):
                return
            codes[piece] = _tensor_of(term.code, axes, piece.name)
            encoding = max(encoding, term, key=lambda each: each.bound)
        if encoding is not None:
            zero, dtype = encoding.zero, encoding.code.dtype
            pieces = [
                (corner, codes.get(piece) or te.full(piece.shape, zero, dtype))
                for corner, piece in whole.pieces
            ]
            self._assemblies[whole] = encoding, Assembly(whole.shape, pieces, whole.name)

    def _note_softmax(self, tensor: Softmax) -> None:
        term = self._term(Load(tensor.scores, tensor.axes))
        if term is None or term.code.dtype.bits != 8 or not term.zero.free.isdisjoint(tensor.axes):
            return
        if isinstance(term.scale, Const) and 0 < term.scale.value < math.inf:
            codes = _tensor_of(term.code, tensor.axes, tensor.scores.name)
            share = softmax(codes, term.scale.value, tensor.along, tensor.axes)
            self._forms[tensor] = Affine((share,))

    # Sums

    def _convert_sums(self, tensor: Compute) -> None:
        always = unguarded(tensor.body)
        for total in find(Reduce, tensor.body):
            own = all(axis in tensor.axes for axis in tables.axes_of(total))
            terms = self._summed(total) if own and total in always else None
            if terms is None:
                continue
            if total.dtype is INT32:
                tensor.body = replace(tensor.body, {total: terms[0].code})
                continue
            stored = [
                dataclasses.replace(x, code=Compute(tensor.axes, x.code, "total")[tensor.axes])
                for x in terms
            ]
            tensor.body = replace(tensor.body, {total: Affine(tuple(stored)).value})
            for term in stored:
                if isinstance(term.code, Load):
                    self._seen.add(term.code.tensor)
                    self._forms[term.code.tensor] = Affine((dataclasses.replace(term, scale=ONE),))

    def _summed(self, total: Reduce) -> list[Term] | None:
        if total.op != "add" or not isinstance(total.initial, Const) or total.initial:
            return None
        if is_op(total.body, "mul") and all(factors := list(map(self._term, total.body.args))):
            a, b = filter(None, factors)
            return sums.sum_of_products(a, b, total.axes, wraps=total.dtype is INT32)
        term = self._term(total.body) if total.dtype is FLOAT32 else None
        summed = term and sums.sum_of(term, total.axes)
        return [summed] if summed else None

    # Quantizing

    def _quantized(self, tensor: Compute) -> Expr:
        body = tensor.body
        if (earlier := self._quantized_earlier(body)) is not None:
            return earlier
        result = body if self._exact else rewrite(body, self._in_fixed_point)
        curve = self._curve(body)
        if curve is None:
            return result
        # Of one code, a table gives the specification's own result. Arithmetic must match it.
        (code,) = _codes_in(curve)
        wanted = _tabulated(curve, code)
        is_arithmetic = result is not body and loads(result) == loads(code)
        if is_arithmetic and np.array_equal(_tabulated(result, code), wanted):
            return result
        return tables.function_of(code, wanted, "table")

    def _in_fixed_point(self, node: Expr) -> Expr | None:
        form = self._form(node.args[0]) if is_op(node, "encode") else None
        return requantized(form, node.args[1]) if form else None

    def _quantized_earlier(self, body: Expr) -> Expr | None:
        """Quantizing keeps order, so it can go before whatever only chooses among elements."""
        read = loads(body)
        if len(read) != 1 or read[0].dtype is not FLOAT32 or not _is_rising(body, read[0]):
            return None
        (load,) = read
        if not replace(body, {load: Var("x", FLOAT32)}).free.isdisjoint(load.free):
            return None
        source = load.tensor

        def codes_of(element: Expr) -> Expr:
            if not isinstance(element, Load):
                return replace(body, {load: element})
            return converted(element.tensor)[element.args]

        def converted(real: Tensor) -> Tensor:
            codes = te.compute(real.shape, lambda *i: replace(body, {load: real[i]}), real.name)
            self.convert([codes])
            return codes

        if isinstance(source, Assembly):
            pieces = [(corner, converted(piece)) for corner, piece in source.pieces]
            return Assembly(source.shape, pieces, source.name)[load.args] if pieces else None
        if not isinstance(source, Compute) or self._curve(body) is not None:
            return None
        inner = loads(source.body)
        if len(inner) == 1 and source.body is not inner[0] and _is_rising(source.body, inner[0]):
            return self._quantized_earlier(replace(body, {load: source.at(load.args)}))
        # A few rows that are picked from a large table are better quantized afterwards.
        reads = source.capacity * math.prod(te.upper(x.count) for x in find(Reduce, source.body))
        if any(each.tensor.capacity > 2 * reads + _FEW_ELEMENTS for each in inner):
            return None
        chosen = _choice(source.body, codes_of)
        return None if chosen is None else Compute(source.axes, chosen, source.name)[load.args]

    def _curve(self, body: Expr) -> Expr | None:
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
        plain = isinstance(rest, Const) and not find(Reduce, curve)
        return curve if plain and decoded and len(nodes) <= _LONGEST_CURVE else None


def _encoding(term: Term) -> tuple[object, ...]:
    return term.scale, term.zero, term.code.dtype


def _tensor_of(element: Expr, axes: Iterable[te.Axis], name: str) -> Tensor:
    """The tensor that is read, if it is read whole, so that its producer can be placed."""
    view = Compute(list(axes), element, name)
    in_order = element.args == tuple(map(position_on, view.axes))
    if isinstance(element, Load) and in_order and element.tensor.shape == view.shape:
        return element.tensor
    return view


def _codes_in(curve: Expr) -> list[Load]:
    """The loads of values, as opposed to those that only give a position."""
    found = loads(curve)
    positions = set(loads(*(position for load in found for position in load.args)))
    return [load for load in found if load not in positions]


def _tabulated(function: Expr, code: Expr) -> np.ndarray:
    variable, codes = Var("code", code.dtype), tables.all_codes(code.dtype)
    return np.broadcast_to(interpret(replace(function, {code: variable}), {variable: codes}), 256)


def _is_rising(body: Expr, argument: Expr) -> bool:
    """Whether it only clamps, scales by a positive number, and rounds."""
    while body is not argument:
        varying = [arg for arg in body.args if not isinstance(arg, Const)]
        if is_op(body, "mul", "div"):
            fits = isinstance(factor := body.args[1], Const) and factor.value > 0
        else:
            fits = is_op(body, "larger", "smaller", "encode", "saturate")
        if not fits or len(varying) != 1:
            return False
        (body,) = varying
    return True


def _choice(body: Expr, change: Callable[[Expr], Expr]) -> Expr | None:
    """If the body only chooses among elements and constants: the same choice, of changed ones."""
    if isinstance(body, Load) or tables.is_known(body):
        return change(body)
    if is_op(body, "where"):
        yes, no = (_choice(side, change) for side in body.args[1:])
        return None if yes is None or no is None else te.where(body.args[0], yes, no)
    if isinstance(body, Reduce) and body.op in ("min", "max"):
        each = _choice(body.body, change)
        return None if each is None else Reduce(body.op, each, change(body.initial), body.axes)
    return None
