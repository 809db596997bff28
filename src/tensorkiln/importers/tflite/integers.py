"""Integer tensors of the graph with Python's operators, and TensorFlow Lite's fixed point.

What is computed from NumPy arrays alone is computed at once, so a function of these serves both to
fill a table and to write nodes.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx_ir import DataType, Value

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.graph import reference
from tensorkiln.graph.building import make_constant, make_node
from tensorkiln.importers.tflite.file import Tensor
from tensorkiln.importers.tflite.graph import CLAMPS, OPSET, RELU, Graph, Order, ints

DOMAIN = "tensorkiln"
# The largest int32. With 31 bits after the point, it stands for 1.
ONE = 2**31 - 1

Number: TypeAlias = "Integers | Array | int"


@dataclass(frozen=True, eq=False)
class Integers:
    g: Graph
    value: Value | Array
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, g: Graph, values: ArrayLike, dtype: DTypeLike = np.int32) -> Integers:
        return cls(g, np.asarray(values).astype(dtype), np.dtype(dtype))

    @property
    def array(self) -> Array:
        assert not isinstance(self.value, Value)
        return self.value

    @property
    def in_graph(self) -> Value:
        return self.g.value_of(self.value)

    def op(
        self, kind: str, *others: Number | None, to: DTypeLike | None = None, **attributes: Any
    ) -> Integers:
        """A node that gives this type, or the type `to`. A bare number has this type too."""
        return self._node(kind, [self, *others], to or self.dtype, attributes)

    def own_op(
        self, kind: str, *others: Number | None, to: DTypeLike | None = None, **attributes: Any
    ) -> Integers:
        """Likewise, of `lower.ops.fixed_point`. No schema says what type its attributes have."""
        plain = {name: np.asarray(setting).tolist() for name, setting in attributes.items()}
        return self._node(kind, [self, *others], to or self.dtype, plain, DOMAIN)

    def _node(
        self,
        kind: str,
        operands: list[Number | None],
        dtype: DTypeLike,
        attributes: dict[str, Any],
        domain: str = "",
    ) -> Integers:
        def plain(x: Number | None) -> Value | Array | None:
            if isinstance(x, Integers):
                return x.value
            return np.array(x, self.dtype) if isinstance(x, int) else x

        inputs = list(map(plain, operands))
        arrays = [x for x in inputs if not isinstance(x, Value)]
        if len(arrays) < len(inputs):
            result = self.g.op(kind, *inputs, domain=domain, **attributes)
            return Integers(self.g, result, np.dtype(dtype))
        constants = (None if x is None else make_constant(x) for x in arrays)
        node = make_node(kind, constants, attributes, domain=domain, opset=OPSET)
        (array,) = reference.evaluate_node(node, {"": OPSET}, arrays[: len(node.inputs)])
        return Integers.of(self.g, array, dtype)

    def __add__(self, other: Number) -> Integers:
        return self if _is(other, 0) else self.op("Add", other)

    def __sub__(self, other: Number) -> Integers:
        return self if _is(other, 0) else self.op("Sub", other)

    def __rsub__(self, other: int) -> Integers:
        return self._node("Sub", [other, self], self.dtype, {})

    def __mul__(self, other: Number) -> Integers:
        return self if _is(other, 1) else self.op("Mul", other)

    def __truediv__(self, other: Number) -> Integers:
        """It truncates, as in C."""
        return self.op("Div", other)

    def __neg__(self) -> Integers:
        return 0 - self

    def __abs__(self) -> Integers:
        return self.maximum(-self)

    def __and__(self, other: Number) -> Integers:
        return self.op("BitwiseAnd", other)

    def __lshift__(self, count: Number) -> Integers:
        return self._shift(count, "LEFT")

    def __rshift__(self, count: Number) -> Integers:
        return self._shift(count, "RIGHT")

    def __lt__(self, other: int) -> Integers:
        return self.op("Less", other, to=bool)

    def __gt__(self, other: int) -> Integers:
        return self.op("Greater", other, to=bool)

    def _shift(self, count: Number, direction: str) -> Integers:
        count = count.cast(self.dtype) if isinstance(count, Integers) else count
        return self if _is(count, 0) else self.own_op("Shift", count, direction=direction)

    def shifted_to_nearest(self, count: Number) -> Integers:
        """An int32 divided by a power of two, with ties away from zero."""
        return self._shift(count, "NEAREST")

    def shifted_up(self, count: int) -> Integers:
        """An int32 multiplied by a power of two. It saturates."""
        return (self.cast(np.int64) << count).clamped(-ONE - 1, ONE).cast(np.int32)

    def unless(self, condition: Integers, other: Number) -> Integers:
        """Not a Where, whose sides share no values in C: long formulas would grow exponentially."""
        return self - (self - other) * condition.cast(self.dtype)

    def minimum(self, other: Number) -> Integers:
        return self.op("Min", other)

    def maximum(self, other: Number) -> Integers:
        return self.op("Max", other)

    def clamped(self, low: int, high: int) -> Integers:
        return self.maximum(low).minimum(high)

    def cast(self, dtype: DTypeLike) -> Integers:
        if dtype == self.dtype:
            return self
        return self._node("Cast", [self], dtype, {"to": DataType.from_numpy(np.dtype(dtype))})

    def centered(self, zero_point: Array | int = 0) -> Integers:
        """As int32. Unlike a cast, it leaves constant codes in their narrow type."""
        return self.own_op("Center", zero_point, to=np.int32)

    def bit_length(self) -> Integers:
        return self.own_op("BitLength", to=np.int32)

    def row_sums(self) -> Integers:
        return self.op("ReduceSum", ints(-1))

    def reshaped(self, *shape: int) -> Integers:
        return self.op("Reshape", ints(*shape))

    def part(self, start: int, stop: int, axis: int = 1) -> Integers:
        return self.op("Slice", ints(start), ints(stop), ints(axis))

    def joined(self, *others: Integers, axis: int = 1) -> Integers:
        return self.op("Concat", *others, axis=axis)

    def look_up(self, table: Integers, *origin: Integers, first: int = 0) -> Integers:
        return table.own_op("Lookup", self, *origin, first=first)

    def times(self, fraction: Number) -> Integers:
        """The product with a number that has 31 bits after the point, with ties upwards."""
        return self.own_op("Requantize", 0, fraction, 0)

    def scaled(self, factor: Factor) -> Integers:
        return self.requantized(factor, np.zeros((), np.int32))

    def requantized(self, factor: Factor | None, zero: Array, *limits: int) -> Integers:
        """`zero + self * factor` in the type of `zero`, above one limit and below a second."""
        ends = (np.array(limit, np.int32) for limit in limits)
        if factor is None or (self.dtype == np.int32 and factor.is_one):
            return self.own_op("Requantize", zero, None, None, *ends, to=zero.dtype)
        operands = zero, factor.multiplier, factor.shift, *ends
        return self.own_op("Requantize", *operands, to=zero.dtype, roundings=factor.roundings)


def _is(number: Number, value: int) -> bool:
    return isinstance(number, int) and number == value


@dataclass(frozen=True)
class Factor:
    """`multiplier * 2**(shift - 31)`, and how often a product with it is rounded."""

    multiplier: Integers | Array
    shift: Integers | Array
    roundings: int = 2

    @classmethod
    def of(cls, real: ArrayLike, roundings: int = 2) -> Factor:
        """The nearest one whose multiplier has 31 bits."""
        if not (np.abs(real) < (2**31 if roundings == 2 else 2**13)).all():
            raise ModelError("its scales are out of range")
        fraction, exponent = np.frexp(np.asarray(real, np.float64))
        multiplier = nearest(fraction * 2**31)
        carries = multiplier == 2**31
        multiplier, shift = np.where(carries, 2**30, multiplier), exponent + carries
        # Too small a factor gives 0. So does the least one, which looks like its neighbours.
        vanishes = (shift < -31) | (multiplier == 0)
        least = (2**30, -31) if roundings == 2 else (0, -1)
        pair = np.where(vanishes, least[0], multiplier), np.where(vanishes, least[1], shift)
        return cls(pair[0].astype(np.int32), pair[1].astype(np.int32), roundings)

    @property
    def numbers(self) -> tuple[int, int]:
        """Of a factor that is a constant scalar."""
        assert isinstance(self.multiplier, np.ndarray) and isinstance(self.shift, np.ndarray)
        return self.multiplier.item(), self.shift.item()

    @property
    def is_one(self) -> bool:
        is_scalar = all(
            isinstance(x, np.ndarray) and not x.ndim for x in (self.multiplier, self.shift)
        )
        return is_scalar and self.numbers == (2**30, 1)


def nearest(x: ArrayLike) -> Array:
    """Ties go away from zero. The result is a float64."""
    wide = np.asarray(x, np.float64)
    return np.asarray(np.trunc(wide + np.copysign(0.5, wide)))


def scale_of(tensor: Tensor) -> float:
    assert tensor.quantization is not None
    return tensor.quantization.scale[0]


def zero_of(tensor: Tensor) -> int:
    return tensor.quantization.zero_point[0] if tensor.quantization else 0


def codes_of(g: Graph, tensor: Tensor, order: Order | None = None) -> Integers:
    return Integers(g, g.stored(tensor, order or g.order), tensor.dtype)


def steps_of(g: Graph, tensor: Tensor, order: Order | None = None) -> Integers:
    return codes_of(g, tensor, order).centered(tensor.code(zero_of(tensor)))


def encoded(
    g: Graph, steps: Integers, factor: Factor | None = None, activation: int = 0
) -> Integers:
    """The codes of the operator's result, after its fused activation."""
    y = g.result
    activation = activation or g.operator.options.get("fused_activation_function", 0)
    ends = {RELU: (0.0,), **CLAMPS}.get(activation, ())
    limits = np.iinfo(y.dtype)
    codes = np.clip(
        nearest(np.array(ends, np.float32) / scale_of(y)) + zero_of(y), limits.min, limits.max
    )
    return steps.requantized(factor, y.code(zero_of(y)), *map(int, codes))
