"""A random graph as it grows. Each node is evaluated at once, so the next one sees real shapes."""

import dataclasses
import functools
import random

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from tensorkiln import Error
from tensorkiln.graph import reference

# Both sides of 4, 8 and 16 lanes, and of the register tiles.
SIZES = (1, 1, 2, 2, 3, 3, 4, 5, 6, 7, 8, 9, 12, 15, 16, 17, 24, 31, 32, 33, 40, 65)
MOST_ELEMENTS = 40_000
_LARGEST_VALUE = 1e6


class UnfitError(Exception):
    """The step does not suit these values, so another is drawn."""


def need(condition):
    if not condition:
        raise UnfitError


def is_float(array):
    return array.dtype.kind == "f"


def peak(array):
    return float(np.abs(array[np.isfinite(array)]).max(initial=0))


def tolerance(want):
    """The rule of `tensorkiln verify`."""
    return 1e-4 * peak(want) + 1e-6 if is_float(want) else 0


def is_close(got, want, share=1.0, limits=None):
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    if not is_float(want):
        return np.array_equal(got, want)
    limits = share * tolerance(want) if limits is None else np.nan_to_num(limits, posinf=0)
    return bool(np.isclose(got, want, 0, limits, equal_nan=True).all())


@dataclasses.dataclass(eq=False)
class Value:
    """`shadows` are what it would be if each earlier rounding had erred a little, either way.

    A node whose shadows stray is ill-conditioned: no two right implementations need agree on it.
    """

    name: str
    array: np.ndarray
    shadows: tuple

    def __getattr__(self, name):
        return getattr(self.array, name)


@functools.cache
def _schema(op, opset):
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None


class Draft:
    def __init__(self, seed, opset, finite, without=()):
        self.random, self.arrays = random.Random(seed), np.random.default_rng(seed)
        self.prefix, self.opset, self.finite, self.without = f"g{seed}_", opset, finite, without
        self.seed, self.nodes, self.values, self.constants = seed, [], {}, set()

    def chance(self, probability):
        return self.random.random() < probability

    def pick(self, *choices):
        return self.random.choice(choices)

    def between(self, lo, hi):
        need(lo <= hi)
        return self.random.randint(lo, hi)

    def size(self, most=SIZES[-1]):
        return self.pick(*(size for size in SIZES if size <= max(most, 1)))

    def shape(self, rank, room=3000):
        sizes = []
        for _ in range(rank):
            sizes.append(self.size(room))
            room //= sizes[-1]
        self.random.shuffle(sizes)
        return sizes

    def signed(self, axis, rank):
        return axis - rank if self.chance(0.4) else axis

    def axis(self, x):
        return self.signed(self.between(0, x.ndim - 1), x.ndim)

    def axes(self, rank, least=1):
        chosen = self.random.sample(range(rank), self.between(least, rank))
        return [self.signed(axis, rank) for axis in chosen]

    def given(self, array, constant=0.5):
        """An input of the graph, or with the probability `constant` an initializer."""
        array = np.asarray(array)
        value = self._value(array, (array, array))
        if self.chance(constant):
            self.constants.add(value.name)
        return value

    def data(self, shape, dtype=np.float32, constant=0.5, scale=1.0):
        need(np.prod(shape) <= 4 * MOST_ELEMENTS)
        kind = np.dtype(dtype).kind
        if kind == "f":
            array = self.arrays.standard_normal(shape) * scale
        else:
            array = self.arrays.integers(-20 * (kind == "i"), 2 if kind == "b" else 21, shape)
        return self.given(np.asarray(array).astype(dtype), constant)

    def apply(self, op, *inputs, outputs=1, error=0.0, **named):
        """Add a node. Keywords become inputs or attributes, as this opset has them, or are dropped.

        `error` is the operator's rounding error, relative to the largest value in or out.
        """
        schema = _schema(op, self.opset)
        need(schema is not None and not schema.deprecated and op not in self.without)
        operands = list(inputs)
        for formal in schema.inputs[len(inputs) :]:
            operand = named.get(formal.name)
            plain = operand is not None and not isinstance(operand, Value)
            operands.append(self.given(_as_array(operand), constant=1) if plain else operand)
        while operands and operands[-1] is None:
            operands.pop()
        attributes = {
            name: value.array.tolist() if isinstance(value, Value) else value
            for name, value in named.items()
            if name in schema.attributes and value is not None
        }
        need(not any(isinstance(value, list) and not value for value in attributes.values()))
        names = [f"{self.prefix}{len(self.values) + number}" for number in range(outputs)]
        sources = ["" if x is None else x.name for x in operands]
        node = helper.make_node(op, sources, names, **attributes)
        results = self._evaluate(node, schema, operands, error)
        self.nodes.append(node)
        values = [self._value(array, tuple(shadows)) for array, *shadows in results]
        return values[0] if outputs == 1 else values

    def _value(self, array, shadows):
        value = Value(f"{self.prefix}{len(self.values)}", array, shadows)
        self.values[value.name] = value
        return value

    def _evaluate(self, node, schema, operands, error):
        present = [x for x in operands if x is not None]
        types = {x.name: type_of(x.array) for x in present}
        parsed = ir.node(
            node.op_type,
            [ir.Value(name=name) if name else None for name in node.input],
            {each.name: ir.serde.deserialize_attribute(each) for each in node.attribute},
            outputs=[ir.Value(name=name) for name in node.output],
        )

        def run(select):
            arrays = [None if x is None else select(x) for x in operands]
            return list(map(np.asarray, reference.evaluate_node(parsed, {"": self.opset}, arrays)))

        try:
            onnx.shape_inference.infer_node_outputs(schema, node, types)
            results = low = high = run(lambda x: x.array)
            need(all(self._is_tame(result) for result in results))
            if any(x.shadows[0] is not x.array for x in present):
                low, high = run(lambda x: x.shadows[0]), run(lambda x: x.shadows[1])
        except (Error, onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            raise UnfitError from None
        triples = []
        for result, *shadows in zip(results, low, high, strict=True):
            if error and is_float(result):
                scale = max(peak(result), peak(present[0].array)) * error
                noise = self.arrays.choice([-scale, scale], result.shape).astype(result.dtype)
                need(all(shadow.shape == result.shape for shadow in shadows))
                shadows = [np.asarray(shadows[0] - noise), np.asarray(shadows[1] + noise)]
            need(all(is_close(shadow, result, share=0.6) for shadow in shadows))
            triples.append((result, *shadows))
        return triples

    def _is_tame(self, array):
        if array.size > MOST_ELEMENTS or array.ndim > 6:
            return False
        if not is_float(array):
            return True
        return peak(array) < _LARGEST_VALUE and (not self.finite or np.isfinite(array).all())


def type_of(array, shape=None):
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_type_proto(element, array.shape if shape is None else shape)


def _as_array(operand):
    return np.array(operand, np.int64) if isinstance(operand, list | int) else operand
