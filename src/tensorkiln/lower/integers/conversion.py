"""Rewriting the tensors that operators define, so that they compute in integers.

Each float tensor that is a sum of scaled integers gets that form on record. A sum of products of
such values is then computed in integers, and quantizing one needs no floating point. The float
tensors that nothing reads any more are dropped by the planner.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Iterable

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, INT32, INT64
from tensorkiln.lower.integers import sums, tables
from tensorkiln.lower.integers.affine import ONE, Affine, Term
from tensorkiln.lower.integers.curves import Curves, table_or
from tensorkiln.lower.integers.forms import Forms
from tensorkiln.lower.integers.hoisting import quantized_earlier
from tensorkiln.lower.integers.requantize import requantized
from tensorkiln.lower.ops.softmax import Softmax
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Const, Load, Reduce, is_op
from tensorkiln.te.tensor import Assembly, Compute
from tensorkiln.te.traverse import find, loads, replace, replace_loads, rewrite, unguarded, walk


class Integers:
    """With `exact`, sums are still integers, but every rounding is the specification's own."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        self._seen: set[Tensor] = set()
        self._forms, self._curves = Forms(), Curves()

    def is_dequantized(self, tensor: Tensor) -> bool:
        return self._forms.is_dequantized(tensor)

    def convert(self, tensors: Iterable[Tensor]) -> None:
        """Give these, and the new tensors that they read, formulas that mean the same."""
        for tensor in tensors:
            if tensor in self._seen:
                continue
            self._seen.add(tensor)
            if isinstance(tensor, Assembly):
                self.convert(piece for _, piece in tensor.pieces)
                self._forms.note_assembly(tensor)
            elif isinstance(tensor, Compute):
                self.convert(load.tensor for load in loads(tensor.body))
                self._convert(tensor)

    def _convert(self, tensor: Compute) -> None:
        if any(is_op(node, "encode") for node in walk(tensor.body)):
            tensor.body = self._quantized(tensor)
        elif isinstance(tensor, Softmax):
            self._forms.note_softmax(tensor)
        elif tensor.dtype in (FLOAT32, INT32, INT64):
            self._convert_sums(tensor)
            self._forms.record(tensor, self._forms.of(tensor.body))
            self._curves.note(tensor)
        tensor.body = replace_loads(tensor.body, self._from_codes)

    def _from_codes(self, load: Load) -> Expr | None:
        """Each reader widens codes for itself, so that nothing stores them in 32 bits."""
        term = self._forms.term(load) if load.dtype is INT32 else None
        return term.steps if term and term.code.dtype is not INT32 else None

    def _convert_sums(self, tensor: Compute) -> None:
        always = unguarded(tensor.body)
        for total in find(Reduce, tensor.body):
            own = all(axis in tensor.axes for axis in tables.axes_of(total))
            if not own or total not in always or total.op != "add":
                continue
            if not isinstance(total.initial, Const) or total.initial:
                continue
            if (terms := self._summed(total)) is None:
                tensor.body = replace(tensor.body, {total: self._summed_by_blocks(total)})
                continue
            if total.dtype is INT32:
                tensor.body = replace(tensor.body, {total: terms[0].code})
                continue
            stored = [
                dataclasses.replace(x, code=Compute(tensor.axes, x.code, "total")[tensor.axes])
                for x in terms
            ]
            if total.dtype is INT64:
                parts = (te.cast(x.code, INT64) * te.cast(x.scale, INT64) for x in stored)
                tensor.body = replace(tensor.body, {total: functools.reduce(operator.add, parts)})
                continue
            tensor.body = replace(tensor.body, {total: Affine(tuple(stored)).value})
            for term in stored:
                if isinstance(term.code, Load):
                    self._seen.add(term.code.tensor)
                    steps = dataclasses.replace(term, scale=ONE)
                    self._forms.record(term.code.tensor, Affine((steps,)))

    def _summed(self, total: Reduce) -> list[Term] | None:
        if factors := self._factors(total):
            return sums.sum_of_products(*factors, total.axes, wraps=total.dtype is INT32)
        term = self._forms.term(total.body)
        summed = term and sums.sum_of(term, total.axes)
        return [summed] if summed else None

    def _summed_by_blocks(self, total: Reduce) -> Expr:
        factors = self._factors(total) if total.dtype is FLOAT32 else None
        summed = None if factors is None else sums.sum_by_blocks(*factors, total.axes)
        return total if summed is None else summed

    def _factors(self, total: Reduce) -> tuple[Term, Term] | None:
        a, b = map(self._forms.term, total.body.args) if is_op(total.body, "mul") else (None, None)
        return (a, b) if a and b else None

    def _quantized(self, tensor: Compute) -> Expr:
        body = tensor.body
        if (earlier := quantized_earlier(body, self._curves, self.convert)) is not None:
            return earlier
        result = body if self._exact else rewrite(body, self._in_fixed_point)
        if (curve := self._curves.of(body)) is None:
            return result
        return table_or(None if result is body else result, curve)

    def _in_fixed_point(self, node: Expr) -> Expr | None:
        form = self._forms.of(node.args[0]) if is_op(node, "encode") else None
        return requantized(form, node.args[1]) if form else None
