"""Finding which inputs of a language model's layers are large, without data.

A few channels are far larger than the others whatever the text, so random tokens show them.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array, is_float
from tensorkiln.graph.naming import dimension_name
from tensorkiln.importers import ranges
from tensorkiln.tools.data.ports import holds_numbers, shape_of
from tensorkiln.tools.quantize.graphs import callers_ports, name_of
from tensorkiln.tools.quantize.layers import layers_of
from tensorkiln.tools.samples import final_uses, seeded_tensor

_TOKENS = 128
_FEWEST_TOKENS = 16


def random_tokens(model: ir.Model) -> dict[str, Array] | None:
    """The inputs of one call with an empty cache, or None if the model looks up too few tokens."""
    inputs, _ = callers_ports(model)
    if not all(holds_numbers(value) and value.shape is not None for value in inputs):
        return None
    types = {value: value.dtype.numpy() for value in inputs if value.dtype}
    integers = [value for value in inputs if not is_float(types[value])]
    floats = [value for value in inputs if value not in integers]
    sizes, valid = dict[str, int](), ranges.recorded(model)
    # An open size of integers is the text's length. One that only floats have is a cache's.
    shapes = {name_of(value): _shape(value, _TOKENS, sizes, valid) for value in integers}
    shapes |= {name_of(value): _shape(value, 0, sizes, valid) for value in floats}
    lookups = {(layer.node, 1) for layer in layers_of(model.graph) if layer.source is None}
    ids = [value for value in integers if not lookups.isdisjoint(final_uses(value))]
    if not any(math.prod(shapes[name_of(value)]) >= _FEWEST_TOKENS for value in ids):
        return None
    random = np.random.default_rng(0)
    call = {name_of(x): seeded_tensor(name_of(x), types[x], x, shapes, random) for x in integers}
    return call | {name_of(x): np.zeros(shapes[name_of(x)], types[x]) for x in floats}


def _shape(
    value: ir.Value, length: int, sizes: dict[str, int], valid: Mapping[str, ranges.Range]
) -> list[int]:
    """With a batch of 1 and `length` for other open sizes. `sizes` keeps those that have names."""
    declared, shape = list(value.shape or ()), []
    for axis, fixed in enumerate(shape_of(value) or ()):
        size = 1 if axis == 0 and len(declared) > 1 else length
        if label := dimension_name(declared[axis]):
            least, most = valid.get(label, (0, None))
            size = sizes.setdefault(label, max(least, min(size, most or size)))
        shape.append(size if fixed is None else fixed)
    return shape
