"""The scalers and encoders of `ai.onnx.ml`, which prepare an estimator's features."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, FLOAT64, INT64, Array, dtype_of, utf8
from tensorkiln.loops import Procedure
from tensorkiln.lower.ops.axes import require_below, require_choice, require_rank
from tensorkiln.lower.ops.broadcasting import elementwise, require_broadcast
from tensorkiln.lower.ops.casting import converted
from tensorkiln.lower.ops.heads import resized
from tensorkiln.lower.ops.indexing import taken
from tensorkiln.lower.ops.movement import concat
from tensorkiln.lower.ops.predictions import one_of
from tensorkiln.lower.ops.reductions import length, reduced, sum_of
from tensorkiln.lower.ops.registry import ML, operator
from tensorkiln.lower.ops.searching import find
from tensorkiln.lower.ops.shapes import flatten, reshaped, unsqueezed
from tensorkiln.te import Expr, Tensor


def _per_feature(values: Any, x: Tensor, what: str) -> Tensor:
    table = te.constant(values[0] if len(values) == 1 else values, x.dtype)
    require_broadcast(table, x.shape, what)
    return table


@operator(ML, "Scaler")
def scaler(x: Tensor, *, offset: Sequence[float] = (0,), scale: Sequence[float] = (1,)) -> Tensor:
    x = x if x.dtype is FLOAT64 else converted(x, FLOAT32)
    shifts, factors = _per_feature(offset, x, "offset"), _per_feature(scale, x, "scale")
    return elementwise(lambda v, shift, by: te.cast((v - shift) * by, FLOAT32), x, shifts, factors)


@operator(ML, "Normalizer")
def normalizer(x: Tensor, *, norm: str = "MAX") -> Tensor:
    require_choice(norm, ("MAX", "L1", "L2"), "norm")
    require_rank(x, 1, "the input", or_more=True)
    x, axes = converted(x, FLOAT32), [x.rank - 1]
    sizes = {"MAX": reduced(te.max, x, axes), "L1": sum_of(abs, x, axes), "L2": length(x, axes)}
    return elementwise(lambda v, size: v / te.where(te.equal(size, 0), 1, size), x, sizes[norm])


@operator(ML, "Binarizer")
def binarizer(x: Tensor, *, threshold: float = 0.0) -> Tensor:
    real = x if x.dtype.is_float else converted(x, FLOAT64)
    return elementwise(lambda value: te.cast(value > threshold, x.dtype), real)


@operator(ML, "Imputer")
def imputer(
    x: Tensor,
    *,
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
    **attributes: Any,
) -> Tensor:
    replaced = replaced_value_float if x.dtype.is_float else replaced_value_int64

    def element(value: Expr, substitute: Expr) -> Expr:
        missing = te.isnan(value) if math.isnan(replaced) else te.equal(value, replaced)
        return te.where(missing, substitute, value)

    return elementwise(
        element, x, _per_feature(one_of(attributes, "imputed_value_"), x, "the values")
    )


@operator(ML, "ArrayFeatureExtractor")
def array_feature_extractor(x: Tensor, indices: Tensor) -> Tensor:
    require_rank(x, 1, "the input", or_more=True)
    rows, chosen = x if x.rank > 1 else unsqueezed(x, [0]), reshaped(indices, [indices.size])
    require_below(chosen, x.shape[-1], "index")
    return taken(rows, chosen, rows.rank - 1)


@operator(ML, "FeatureVectorizer")
def feature_vectorizer(*parts: Tensor, inputdimensions: Sequence[int]) -> Tensor:
    fits = len(inputdimensions) == len(parts) and min(inputdimensions) >= 0
    te.require(fits, "inputdimensions must have a size for each input")
    rows = (converted(flatten(part, axis=int(part.rank > 1)), FLOAT32) for part in parts)
    return concat(*map(resized, rows, inputdimensions), axis=1)


def _positions(x: Tensor, keys: Array) -> Tensor:
    """Where each element is among the keys, or their count. NaN is a key like any other."""
    te.require(x.dtype is dtype_of(keys.dtype), f"the keys must have the input's type, {x.dtype}")
    numbers: dict[Any, int] = {
        key if key == key else None: n for n, key in enumerate(keys.ravel().tolist())
    }
    of_nan = numbers.pop(None, keys.size)
    ascending = sorted(numbers, key=lambda key: utf8(key) if x.dtype.is_string else key)
    table = te.constant(ascending, x.dtype, "keys")
    places = te.constant([keys.size, *(numbers[key] for key in ascending)], "int32", "places")
    code = Procedure()
    positions = code.tensor(x.shape, "int32", "positions")
    with code.grid(x.shape) as i:
        place = places[find(code, table, x[i]) + 1]
        code.store(positions[i], te.where(x.dtype.is_float and te.isnan(x[i]), of_nan, place))
    return positions


def _mapped(x: Tensor, keys: Array, values: Array, defaults: Mapping[str, Any]) -> Tensor:
    te.require_equal(keys.size, values.size, "the numbers of keys and of values")
    usual = {"O": ("string", "_Unused"), "f": ("float", -0.0)}
    name, default = usual.get(values.dtype.kind, ("int64", -1))
    default = defaults.get("default_tensor", defaults.get(f"default_{name}", default))
    table = te.constant(np.append(values, np.array(default, values.dtype)), dtype_of(values.dtype))
    return elementwise(lambda position: table[position], _positions(x, keys))


@operator(ML, "CategoryMapper")
def category_mapper(x: Tensor, **attributes: Any) -> Tensor:
    pair = one_of(attributes, "cats_strings"), one_of(attributes, "cats_int64s")
    keys, values = pair if x.dtype.is_string else pair[::-1]
    return _mapped(x, keys, values, attributes)


@operator(ML, "LabelEncoder")
def numbering_encoder(x: Tensor, *, classes_strings: Sequence[str], **defaults: Any) -> Tensor:
    numbers = range(len(classes_strings))
    return category_mapper(x, cats_strings=classes_strings, cats_int64s=numbers, **defaults)


@operator(ML, "LabelEncoder", since=2)
def label_encoder(x: Tensor, **attributes: Any) -> Tensor:
    return _mapped(x, one_of(attributes, "keys_"), one_of(attributes, "values_"), attributes)


@operator(ML, "OneHotEncoder")
def one_hot_encoder(x: Tensor, *, zeros: bool = True, **attributes: Any) -> Tensor:
    categories = one_of(attributes, "cats_")
    count = len(categories)
    positions = _positions(x if x.dtype.is_string else converted(x, INT64), categories)
    if not zeros:
        message = "every value must be one of the categories"
        te.require_all(x.shape, lambda *i: positions[i] < count, message, te.Status.VALUE)
    return te.compute(
        (*x.shape, count), lambda *i: te.cast(te.equal(positions[i[:-1]], i[-1]), FLOAT32)
    )
