"""Attention"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import type_info
from tensorkiln.graph import symbolic
from tensorkiln.rewrite.builder import Builder, Operand
from tensorkiln.rewrite.patterns.common import (
    FUSE,
    constant_of,
    fixed_size,
    number_of,
    require_single_precision,
    reshaped,
    shape_of,
    size_along,
)
from tensorkiln.rewrite.rule import Example, pattern, require
from tensorkiln.rewrite.terms import Term, TermBuilder

_HEADS_FIRST = (0, 2, 1, 3)
# Adding a score to a number this low leaves it as it is, so it makes no odds which is done.
_SWAMPING = -1e30
_LOWEST = float(np.finfo(np.float32).min)


def _attention_match(
    op: TermBuilder,
    q: Term,
    k: Term,
    v: Term,
    q_scale: Term,
    k_scale: Term,
    scale: Term,
    cap: Term,
    keep: Term,
    drop: Term,
    fill: Term,
    bias: Term,
    second_bias: Term,
    precision: Term,
) -> Any:
    scores = op.MatMul(op.either(q * q_scale, q), op.either(k * k_scale, k))
    scores = op.either(scores * scale, scores)
    scores = op.either(op.Tanh(scores / cap) * cap, scores)
    scores = op.either(op.Where(keep, scores, fill), op.Where(drop, fill, scores), scores)
    scores = op.either(scores + bias, scores + bias + second_bias, scores)
    weights = op.either(
        op.Softmax(scores, axis=-1),
        op.Cast(op.Softmax(op.Cast(scores, to=precision), axis=-1), to=op.any()),
    )
    return op.MatMul(op.either(op.Where(op.IsNaN(weights), 0, weights), weights), v)


def _attention_example(
    op: Any,
    heads: Any = (2,),
    scale: Any = 0.5,
    mask: Any = lambda op, scores: scores + op.input(2, 1, 1, 5),
    axis: int = -1,
    key_batch: int = 2,
) -> Any:
    q, k = op.input(2, *heads, 3, 4), op.input(key_batch, *heads, 4, 5)
    v = op.input(2, *heads, 5, 4)
    return op.MatMul(op.Softmax(mask(op, op.MatMul(q, k) * scale), axis=axis), v)


def _filled(fill: float) -> Any:
    return lambda op, scores: op.Where(op.input(2, 1, 3, 5, dtype=bool), fill, scores)


@pattern(
    _attention_match,
    priority=FUSE,
    opset=23,
    changes_arithmetic=True,
    when_compiling=False,
    example=Example(
        _attention_example,
        variants=[
            {"mask": lambda op, scores: scores},
            {"mask": lambda op, scores: op.input(5) + scores + op.weight(2, 3, 5)},
            {"mask": lambda op, scores: op.Tanh(scores / 3.0) * 3.0},
            {"mask": lambda op, scores: op.Where(np.tri(3, 5, dtype=bool), scores, -np.inf)},
            {"mask": lambda op, scores: scores + np.full((3, 1), _LOWEST) * [[0], [1], [0]]},
            {"mask": _filled(_LOWEST)},
            {"heads": (), "mask": lambda op, scores: scores + op.input(2, 1, 5)},
            {"dtype": np.float16},
        ],
        near_misses=[
            {"axis": 2},
            {"scale": -0.5},
            {"scale": np.arange(5.0)},
            {"key_batch": 1},
            {"mask": _filled(-2.0)},
            {"mask": lambda op, scores: scores + op.input(3, 1, 1, 1, 5)},
        ],
    ),
)
def attention(
    op: Builder,
    q: Operand,
    k: Operand,
    v: Operand,
    q_scale: Operand | None,
    k_scale: Operand | None,
    scale: Operand | None,
    cap: Operand | None,
    keep: Operand | None,
    drop: Operand | None,
    fill: Operand | None,
    bias: Operand | None,
    second_bias: Operand | None,
    precision: int | None,
) -> Any:
    """Attention from `softmax(scale * q @ k + mask) @ v`, with the scale anywhere, masks that are
    added or chosen by Where, and an optional soft cap. A query whose every key is masked by minus
    infinity gives zeros, where the expansion may have given NaN."""
    require_single_precision(q)
    rank = len(shape_of(q))
    require(rank in (3, 4), "the queries have neither three axes nor four")
    queries, keys, values = shape_of(q), shape_of(k, rank), shape_of(v, rank)
    require(queries[0] == keys[0] == values[0], "the batch is broadcast")
    require(keys[1:-2] == values[1:-2] and keys[1:-2] in (queries[1:-2], (1,)), "the heads differ")
    require(keys[-1] == values[-2], "there may not be as many keys as values")
    factor = math.prod(number_of(each) for each in (q_scale, k_scale, scale) if each)
    require(0 < factor < math.inf and (not cap or number_of(cap) > 0), "a scale is not positive")
    require(precision in (None, ir.DataType.FLOAT), "the softmax is not computed in float32")

    masks = [each for each in (bias, second_bias) if each]
    if fill:
        require(number_of(fill) <= _SWAMPING, "masked scores are not low enough to be added")
        choices = op.constant(0, q.dtype), op.constant(number_of(fill), q.dtype)
        masks.append(op.Where(keep, *choices) if keep else op.Where(drop, *choices[::-1]))
    mask = _fitted(op, sum(masks[1:], masks[0]), q, v) if masks else None
    heads = 1 if rank == 3 else None
    return op.Attention(
        q,
        op.Transpose(k, perm=(*range(rank - 2), rank - 1, rank - 2)),
        v,
        mask,
        scale=factor,
        softcap=cap and number_of(cap),
        softmax_precision=precision,
        q_num_heads=heads,
        kv_num_heads=heads,
    )


def _may_hold(mask: Operand, number: float) -> bool:
    sources = mask.inputs[1:] if mask.op_type == "Where" else [mask]
    return any(not each.is_constant or number in constant_of(each) for each in sources)


def _fitted(op: Builder, mask: Operand, q: Operand, v: Operand) -> Operand:
    """A mask that Attention reads as the scores' broadcasting did."""
    shape, rank = shape_of(mask), len(shape_of(q))
    require(len(shape) <= rank, "the mask has more axes than the scores")
    assert q.dtype is not None
    info = type_info(q.dtype)
    lowest = float(info.min)
    if op.portable and _may_hold(mask, lowest):
        # ONNX Runtime takes the lowest number for minus infinity, and zeroes a row of them.
        above = lowest * (1 - float(info.eps))
        mask = op.Where(op.Equal(mask, lowest), above, mask)
    if len(shape) == rank == 3:
        mask = op.Unsqueeze(mask, axes=[1])
    has_all_keys = len(shape) >= 2 and shape[-1] == shape_of(v)[-2]
    # The standard broadcasts a mask over the queries, but ONNX Runtime does not.
    if has_all_keys and (shape[-2] == shape_of(q)[-2] or not op.portable):
        return mask
    target = op.Concat(size_along(op, q, rank - 2), size_along(op, v, rank - 2), axis=0)
    expanded: Operand = op.Expand(mask, target)
    return expanded


@pattern(
    lambda op, q, k, v, factor, y, settings, mask=None: op.bind(
        y,
        op.either(
            op.Attention(q * factor, k, v, mask, attributes=settings),
            op.Attention(q, k * factor, v, mask, attributes=settings),
        ),
    ),
    priority=FUSE,
    opset=23,
    changes_arithmetic=True,
    when_compiling=False,
    example=Example(
        lambda op, factor=0.5, scale=2.0: op.Attention(
            op.input(1, 2, 3, 4) * factor, op.input(1, 2, 5, 4), op.input(1, 2, 5, 4), scale=scale
        ),
        variants=[{"scale": None}],
        near_misses=[{"factor": -0.5}, {"factor": np.arange(4.0)}],
    ),
)
def attention_scale(
    op: Builder,
    q: Operand,
    k: Operand,
    v: Operand,
    mask: Operand | None,
    factor: Operand,
    settings: dict[str, Any],
) -> Any:
    """Takes a factor of the queries or the keys into the scale of Attention."""
    require_single_precision(q)
    require(len(shape_of(q)) == len(shape_of(k)) >= len(shape_of(factor)), "the factor adds axes")
    scale = settings.get("scale")
    if scale is None:
        width = fixed_size(shape_of(q)[-1], "the size of a head")
        scale = (width / settings.get("q_num_heads", 1) if len(shape_of(q)) == 3 else width) ** -0.5
    require(0 < number_of(factor) < math.inf, "the factor is not positive")
    return op.Attention(q, k, v, mask, attributes=settings, scale=scale * number_of(factor))


def _grouped_heads_match(
    op: TermBuilder,
    q: Term,
    k: Term,
    v: Term,
    keys: Term,
    values: Term,
    settings: Term,
    mask: Any = None,
) -> Any:
    def repeated(result: Term, x: Term) -> Term:
        return op.bind(result, reshaped(op, op.Expand(reshaped(op, x), op.any())))

    return op.Attention(q, repeated(keys, k), repeated(values, v), mask, attributes=settings)


def _grouped_heads_example(op: Any, axis: int = 2) -> Any:
    def repeated() -> Any:
        copies = op.Expand(op.Unsqueeze(op.input(1, 2, 5, 4), axes=[axis]), [1, 2, 2, 5, 4])
        return op.Reshape(copies, [1, 4, 5, 4])

    return op.Attention(op.input(1, 4, 3, 4), repeated(), repeated())


@pattern(
    _grouped_heads_match,
    priority=FUSE,
    opset=23,
    when_compiling=False,
    example=Example(_grouped_heads_example, near_misses=[{"axis": 1}]),
)
def attention_grouped_heads(
    op: Builder,
    q: Operand,
    k: Operand,
    v: Operand,
    keys: Operand,
    values: Operand,
    mask: Operand | None,
    settings: dict[str, Any],
) -> Any:
    """Lets Attention share keys and values among heads, where the graph repeats them."""
    for original, result in ((k, keys), (v, values)):
        batch, heads, *rest = shape_of(original, 4)
        copies = result.inputs[0]
        count = shape_of(copies, 5)[2]
        is_repeated = (
            copies.inputs[0].shape == (batch, heads, 1, *rest)
            and copies.shape == (batch, heads, count, *rest)
            and result.shape == (batch, symbolic.multiply(heads, count), *rest)
        )
        require(is_repeated, "the copies of a head are not next to each other")
    require(shape_of(k)[1] == shape_of(v)[1], "keys and values are grouped differently")
    return op.Attention(q, k, v, mask, attributes=settings)


@pattern(
    lambda op, q, k, v, mask, settings: op.Attention(q, k, v, mask, attributes=settings),
    priority=FUSE,
    opset=23,
    changes_arithmetic=True,
    when_compiling=False,
    example=Example(
        lambda op, diagonal=0, fill=-np.inf: op.Attention(
            *(op.input(1, 2, 4, 4) for _ in "qkv"),
            op.constant(np.where(np.tri(4, 4, diagonal), 0, fill), op.dtype),
        ),
        variants=[{"fill": _LOWEST}],
        near_misses=[{"diagonal": 1}, {"fill": -5.0}],
    ),
)
def attention_causal(
    op: Builder, q: Operand, k: Operand, v: Operand, mask: Operand, settings: dict[str, Any]
) -> Any:
    """Replaces a constant triangular mask by `is_causal`."""
    length = shape_of(q)[-2]
    require(
        shape_of(mask)[-2:] == (length, length) and shape_of(k)[-2] == length, "it is not square"
    )
    entries = constant_of(mask)
    visible = np.tri(entries.shape[-1], dtype=bool)
    if entries.dtype != bool:
        entries = entries.astype(np.float64)
        require(((entries == 0) | (entries <= _SWAMPING)).all(), "the mask is a bias")
        entries = entries == 0
    require((entries == visible).all(), "the mask is not a lower triangle")
    return op.Attention(q, k, v, attributes=settings, is_causal=1)


def _heads_match(
    op: TermBuilder, q: Term, k: Term, v: Term, y: Term, settings: Term, mask: Any = None
) -> Any:
    split = [op.Transpose(reshaped(op, x), perm=_HEADS_FIRST) for x in (q, k, v)]
    attended = op.Attention(*split, mask, attributes=settings)
    return op.Transpose(op.bind(y, attended), perm=_HEADS_FIRST)


def _heads_example(op: Any, perm: Any = _HEADS_FIRST, shape: Any = (2, 2, 8)) -> Any:
    split = [op.Transpose(op.Reshape(op.input(*shape), [2, 2, 2, 4]), perm=perm) for _ in "qkv"]
    return op.Reshape(op.Transpose(op.Attention(*split), perm=_HEADS_FIRST), [2, 2, 8])


@pattern(
    _heads_match,
    priority=FUSE,
    opset=23,
    when_compiling=False,
    example=Example(_heads_example, near_misses=[{"perm": (2, 0, 1, 3)}, {"shape": (2, 4, 4)}]),
)
def attention_heads(
    op: Builder,
    q: Operand,
    k: Operand,
    v: Operand,
    y: Operand,
    mask: Operand | None,
    settings: dict[str, Any],
) -> Any:
    """Lets Attention split and join the heads itself."""
    counts = []
    for joined, split in zip((q, k, v), y.inputs, strict=False):
        batch, heads, length, width = shape_of(split, 4)
        counts.append(fixed_size(heads, "the number of heads"))
        is_joined = joined.shape == (batch, length, counts[-1] * fixed_size(width, "a head's size"))
        require(is_joined, "the Reshape does more than split the last axis")
    attended = op.Attention(
        q, k, v, mask, attributes=settings, q_num_heads=counts[0], kv_num_heads=counts[1]
    )
    return op.Reshape(attended, [0, 0, counts[0], width])
