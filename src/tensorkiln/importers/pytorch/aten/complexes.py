"""Complex tensors, each a pair of real values, as ONNX has no arithmetic on them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tensorkiln.importers.pytorch.aten.arithmetic import atan2, hypot
from tensorkiln.importers.pytorch.calls import Result
from tensorkiln.importers.pytorch.registry import aten
from tensorkiln.importers.pytorch.values import (
    Complex,
    Number,
    Type,
    Value,
    concat,
    expand,
    full,
    op,
    tensor,
    unsqueeze,
)

# What these do to a complex tensor, they do to each of its parts.
BY_PARTS = frozenset(
    f"aten::{name}"
    for names in (
        "alias clone contiguous detach lift_fresh_copy resolve_conj resolve_neg copy neg",
        "view _unsafe_view reshape flatten unflatten squeeze unsqueeze expand repeat",
        "permute transpose t mT slice narrow select flip roll cat stack index index_select",
        "split split_with_sizes chunk unbind slice_scatter select_scatter",
        "to _to_copy type_as zeros zeros_like new_zeros sum mean cumsum",
    )
    for name in names.split()
)


def parts(x: Complex | Number | complex, dtype: Type) -> Complex:
    """Any tensor or number as a complex one."""
    real, imag = (x, full(x.shape, 0, dtype)) if isinstance(x, Value) else (x.real, x.imag)
    return Complex(tensor(real, dtype), tensor(imag, dtype))


@aten("complex::view_as_complex")
def view_as_complex(x: Value) -> Complex:
    return Complex(op.Gather(x, 0, axis=-1), op.Gather(x, 1, axis=-1))


@aten("complex::view_as_real")
def view_as_real(x: Complex) -> Value:
    return concat([unsqueeze(x.real, -1), unsqueeze(x.imag, -1)], -1)


@aten("complex::real")
def real_part(x: Complex) -> Value:
    return x.real


@aten("complex::imag")
def imaginary_part(x: Complex) -> Value:
    return x.imag


@aten("complex::complex")
def of_parts(real: Value, imag: Value) -> Complex:
    sizes = (real + imag).shape
    return Complex(expand(real, sizes), expand(imag, sizes))


@aten("complex::polar")
def polar(abs: Value, angle: Value) -> Complex:
    return Complex(abs * op.Cos(angle), abs * op.Sin(angle))


@aten("complex::abs")
def magnitude(x: Complex) -> Value:
    return hypot(x.real, x.imag)


@aten("complex::angle")
def phase(x: Complex) -> Value:
    return atan2(x.imag, x.real)


@aten("complex::conj", "complex::_conj", "complex::conj_physical")
def conjugate(x: Complex) -> Complex:
    return Complex(x.real, -x.imag)


@aten("complex::exp")
def exp(x: Complex) -> Complex:
    return polar(op.Exp(x.real), x.imag)


@aten("complex::add")
def add(x: Any, other: Any, alpha: complex, result: Result) -> Complex:
    a = parts(x, result.dtype)
    b = parts(other, result.dtype) if alpha == 1 else mul(other, alpha, result)
    return Complex(a.real + b.real, a.imag + b.imag)


@aten("complex::sub")
def sub(x: Any, other: Any, alpha: complex, result: Result) -> Complex:
    return add(x, other, -alpha, result)


def _product(multiply: Callable[[Value, Value], Value], x: Any, other: Any, dtype: Type) -> Complex:
    a, b = parts(x, dtype), parts(other, dtype)
    if not isinstance(other, Complex | complex):
        return Complex(multiply(a.real, b.real), multiply(a.imag, b.real))
    if not isinstance(x, Complex | complex):
        return Complex(multiply(a.real, b.real), multiply(a.real, b.imag))
    return Complex(
        multiply(a.real, b.real) - multiply(a.imag, b.imag),
        multiply(a.real, b.imag) + multiply(a.imag, b.real),
    )


@aten("complex::mul")
def mul(x: Any, other: Any, result: Result) -> Complex:
    return _product(op.Mul, x, other, result.dtype)


@aten("complex::matmul")
def matmul(x: Any, other: Any, result: Result) -> Complex:
    return _product(op.MatMul, x, other, result.dtype)


@aten("complex::div.Tensor", "complex::div.Scalar")
def div(x: Any, other: Any, result: Result) -> Complex:
    top, bottom = parts(x, result.dtype), parts(other, result.dtype)
    if not isinstance(other, Complex | complex):
        return Complex(top.real / bottom.real, top.imag / bottom.real)
    size = magnitude(bottom)
    turned = mul(top, Complex(bottom.real / size, -bottom.imag / size), result)
    return Complex(turned.real / size, turned.imag / size)
