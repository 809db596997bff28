"""Nodes that do nothing"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import type_info
from tensorkiln.rewrite.builder import Builder, Operand
from tensorkiln.rewrite.constants import FLOATS
from tensorkiln.rewrite.patterns.common import TIDY, reshaped, shape_of, slice_bounds, sliced
from tensorkiln.rewrite.rule import Example, pattern, require

_TYPES = ir.DataType


@pattern(
    lambda op, x: op.either(op.Identity(x), op.Concat(x, axis=op.any()), op.Sum(x)),
    priority=TIDY,
    example=Example(
        lambda op, copy="Identity": op.Relu(op.call(copy, op.input(2, 3))),
        variants=[{"copy": "Sum"}],
        near_misses=[{"copy": "Abs"}],
    ),
)
def identity(op: Builder, x: Operand) -> Any:
    """Removes Identity, and Concat or Sum of one input."""
    return x


@pattern(
    lambda op, x, training: op.Dropout(x, op.any(), training_mode=training, seed=op.any()),
    priority=TIDY,
    example=Example(
        lambda op, training=False: op.Relu(op.Dropout(op.input(2, 3), 0.5, training, seed=1)),
        near_misses=[{"training": True}],
    ),
)
def dropout(op: Builder, x: Operand, training: Any) -> Any:
    """Removes Dropout outside training, unless its mask is used."""
    require(not np.any(training), "it is in training mode")
    return x


@pattern(
    lambda op, x: op.either(x * 1, op.Div(x, 1), x**1, x - 0, op.And(x, True), op.Or(x, False)),
    priority=TIDY,
    example=Example(
        lambda op, by="Mul", number=1.0: op.Relu(op.call(by, op.input(2, 3), number)),
        variants=[{"by": "Div"}, {"by": "Pow"}, {"by": "Sub", "number": 0.0}],
        near_misses=[{"number": 1.0000001}, {"number": np.ones((4, 1, 1))}, {"by": "Sub"}],
    ),
)
def neutral_operand(op: Builder, x: Operand) -> Any:
    """Removes `x * 1`, `x / 1`, `x ** 1`, `x - 0`, `x and true` and `x or false`."""
    return x


@pattern(
    lambda op, x: x + 0,
    priority=TIDY,
    changes_arithmetic=True,
    rescales=True,
    example=Example(
        lambda op, zero=0.0: op.Relu(zero + op.input(2, 3)),
        variants=[{"zero": np.zeros(3)}],
        near_misses=[{"zero": 1e-30}, {"zero": np.zeros((4, 1, 1))}],
    ),
)
def added_zero(op: Builder, x: Operand) -> Any:
    """Removes `x + 0`, whose only effect is to turn -0 into 0."""
    return x


@pattern(
    lambda op, x: op.either(op.Neg(op.Neg(x)), op.Not(op.Not(x))),
    priority=TIDY,
    shares=True,
    example=Example(
        lambda op, inner="Neg": op.Relu(-op.call(inner, op.input(2, 3))),
        near_misses=[{"inner": "Abs"}],
    ),
)
def double_negation(op: Builder, x: Operand) -> Any:
    """Removes two Neg or two Not in a row."""
    return x


@pattern(
    lambda op, x: op.either(op.Where(True, x, op.any()), op.Where(False, op.any(), x)),
    priority=TIDY,
    example=Example(
        lambda op, condition=True, rows=2: op.Relu(
            op.Where(condition, op.input(rows, 3), op.input(2, 3))
        ),
        variants=[{"condition": False}],
        near_misses=[{"condition": [True, False, True]}, {"rows": 1}],
    ),
)
def constant_condition(op: Builder, x: Operand) -> Any:
    """Removes a Where that always chooses the same side."""
    return x


@pattern(
    lambda op, x, y: op.bind(
        y,
        op.either(
            reshaped(op, x),
            op.Expand(x, op.any()),
            op.Tile(x, op.any()),
            sliced(op, x),
            op.Pad(x, 0, op.any(), op.any(), mode=op.any()),
        ),
    ),
    priority=TIDY,
    example=Example(
        lambda op, move=lambda op, x: op.Reshape(x, [-1, 3]): op.Relu(move(op, op.input("n", 3))),
        variants=[
            {"move": lambda op, x: op.Expand(x, [1, 3])},
            {"move": lambda op, x: op.Tile(x, [1, 1])},
            {"move": lambda op, x: op.Slice(x, [0], [2**63 - 1], [0])},
            {"move": lambda op, x: op.Pad(x, [0, 0, 0, 0])},
        ],
        near_misses=[
            {"move": lambda op, x: op.Reshape(x, [3, -1])},
            {"move": lambda op, x: op.Slice(x, [0], [2], [0])},
            {"move": lambda op, x: op.Slice(x, [-1], [-9], [1], [-1])},
            {"move": lambda op, x: op.Pad(x, [0, 1, 0, -1])},
        ],
    ),
)
def unchanged_shape(op: Builder, x: Operand, y: Operand) -> Any:
    """Removes a Reshape, Flatten, Squeeze, Expand, Tile, Slice or Pad that changes nothing."""
    require(shape_of(x) == shape_of(y), "the shape changes")
    if y.op_type == "Slice":
        require(all(step > 0 for *_, step in slice_bounds(y).values()), "it runs backwards")
    return x


@pattern(
    lambda op, x, perm: op.Transpose(x, perm=perm),
    priority=TIDY,
    example=Example(
        lambda op, perm=(0, 1): op.Relu(op.Transpose(op.input(3, 3), perm=perm)),
        near_misses=[{"perm": (1, 0)}, {"perm": None}],
    ),
)
def unchanged_order(op: Builder, x: Operand, perm: tuple[int, ...] | None) -> Any:
    """Removes a Transpose that leaves every axis in its place."""
    require(perm is not None and perm == tuple(range(len(perm))), "it moves axes")
    return x


@pattern(
    lambda op, x, to: op.Cast(x, to=to, attributes=op.any()),
    priority=TIDY,
    example=Example(
        lambda op, to=None: op.Abs(op.Cast(x := op.input(2, 3), to=to or x.facts.dtype)),
        near_misses=[{"to": _TYPES.INT32}],
    ),
)
def unchanged_type(op: Builder, x: Operand, to: int) -> Any:
    """Removes a Cast to the type that a value has already."""
    # A saturating cast between equal 8-bit types still clamps infinities.
    require(x.facts.dtype == to and not _TYPES(to).name.startswith("FLOAT8"), "the type changes")
    require(not _TYPES(to).name.startswith("FLOAT6"), "no Identity could stand in for it")
    return x


@pattern(
    lambda op, x, like, settings: op.CastLike(x, like, attributes=settings),
    priority=TIDY,
    example=Example(
        lambda op, cast=lambda op, x, like: op.CastLike(x, like): cast(
            op, op.input(2, 3), op.input(1, dtype=np.int32)
        ),
        near_misses=[{"cast": lambda op, x, like: op.Cast(x, to=_TYPES.INT32)}],
    ),
)
def cast_like(op: Builder, x: Operand, like: Operand, settings: dict[str, Any]) -> Any:
    """Turns CastLike into Cast, which can be folded or removed."""
    require(like.facts.dtype, "the type to cast to is not known")
    return op.Cast(x, to=like.facts.dtype, attributes=settings)


@pattern(
    lambda op, x, between, to: op.Cast(op.Cast(x, to=between), to=to),
    priority=TIDY,
    shares=True,
    example=Example(
        lambda op, start=np.int16, between=_TYPES.INT64: op.Cast(
            op.Cast(op.input(2, 3, dtype=start), to=between), to=_TYPES.FLOAT
        ),
        variants=[{"start": np.float16, "between": _TYPES.DOUBLE}, {"start": np.bool_}],
        near_misses=[
            {"between": _TYPES.UINT32},
            {"between": _TYPES.FLOAT16},
            {"start": np.float32, "between": _TYPES.FLOAT16},
            {"start": np.float32, "between": _TYPES.INT64},
            {"start": np.int64, "between": _TYPES.DOUBLE},
        ],
    ),
)
def cast_chain(op: Builder, x: Operand, between: int, to: int) -> Any:
    """Skips a Cast that loses nothing, if another follows it."""
    source = x.facts.dtype
    require(source and _is_lossless(source, _TYPES(between)), "the first cast may lose something")
    require(to != _TYPES.STRING, "how a number is written depends on its type")
    return op.Cast(x, to=to)


def _is_lossless(source: ir.DataType, target: ir.DataType) -> bool:
    if not (target in FLOATS or target.is_integer()):
        return False
    if source == _TYPES.BOOL:
        return True
    if source in FLOATS and target in FLOATS:
        narrow, wide = (type_info(dtype.numpy()) for dtype in (source, target))
        return bool(narrow.nmant <= wide.nmant and narrow.maxexp <= wide.maxexp)
    if source.is_integer() and target in FLOATS:
        return bool(source.bitwidth <= type_info(target.numpy()).nmant + 1)
    return bool(source.is_integer() and target.min <= source.min and source.max <= target.max)
