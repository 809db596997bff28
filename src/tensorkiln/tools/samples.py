"""Seeded inputs that a model accepts: token ids within the vocabulary, masks of ones and zeros."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.codegen.emit.manifest import DimInfo, Manifest, PortInfo
from tensorkiln.dtypes import Array, is_float, type_info
from tensorkiln.graph.traits import Trait, has_trait

_RANDOM_SIZES = 3
# Up to so many combinations of sizes, every one is tried.
_FEW_SIZES = 16
# Networks that halve an image several times accept only multiples of this.
_ROUND_SIZE = 32
_SEQUENCE_LENGTH = 3
_SMALL_INTEGERS = (1, 4)
_INDEXING = frozenset({"Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"})
_LENGTH_INPUTS = {"GRU": 4, "LSTM": 4, "RNN": 4, "ReverseSequence": 1}
_WORDS = ("a", "the", "kiln", "Tensor", "")


def trial_sizes(manifest: Manifest, seed: int = 0) -> list[dict[str, int]]:
    """Values for the varying dimensions: the ends, their neighbours, round and random ones."""
    dims = [dim for dim in manifest.dims if dim.given]
    names, lows, highs = [x.name for x in dims], [x.min for x in dims], [x.max for x in dims]
    spans = [range(dim.min, dim.max + 1) for dim in dims]
    choices = [highs, lows]
    if math.prod(map(len, spans)) <= _FEW_SIZES:
        choices += map(list, itertools.product(*spans))
    else:
        for n in range(len(dims)):
            choices.append([*highs[:n], lows[n], *highs[n + 1 :]])
            choices.append([*lows[:n], highs[n], *lows[n + 1 :]])
        choices.append([min(dim.min + 1, dim.max) for dim in dims])
        choices.append([max(dim.max - 1, dim.min) for dim in dims])
        middles = [(dim.min + dim.max) // 2 // _ROUND_SIZE * _ROUND_SIZE for dim in dims]
        choices.append(list(map(max, middles, lows)))
        random = np.random.default_rng(seed)
        for _ in range(_RANDOM_SIZES):
            choices.append([int(random.integers(dim.min, _largest(dim) + 1)) for dim in dims])
    return [dict(zip(names, each, strict=True)) for each in dict.fromkeys(map(tuple, choices))]


def _largest(dim: DimInfo) -> int:
    """A state needs room to grow."""
    return (dim.min + dim.max) // 2 if dim.updated else dim.max


def sample_inputs(
    manifest: Manifest,
    graph: ir.Graph | None = None,
    sizes: Mapping[str, int] | None = None,
    seed: int | Sequence[int] = 0,
) -> dict[str, Any]:
    """A value for each input and state, at `sizes` or the largest. The graph says what suits."""
    random = np.random.default_rng(seed)
    sizes = {dim.name: _largest(dim) for dim in manifest.dims} | dict(sizes or {})
    ports = manifest.inputs + manifest.states
    shapes = {
        port.name: [size if isinstance(size, int) else sizes[size] for size in port.shape]
        for port in ports
    }
    values = {value.name: value for value in graph.inputs} if graph is not None else {}

    def tensor(port: PortInfo) -> Array:
        dtype = port.model_type.numpy
        return seeded_tensor(port.name, dtype, values.get(port.name), shapes, random)

    def value(port: PortInfo) -> Any:
        if port.container and port.container.sequence:
            return [tensor(port) for _ in range(min(port.container.max_count, _SEQUENCE_LENGTH))]
        return tensor(port)

    return {port.name: value(port) for port in ports}


def seeded_tensor(
    name: str,
    dtype: np.dtype[Any],
    value: ir.Value | None,
    shapes: Mapping[str, list[int]],
    random: np.random.Generator,
) -> Array:
    """`shapes` has those of all the inputs."""
    uses = [] if value is None else list(final_uses(value))
    return np.asarray(_draw(name, dtype, shapes[name], uses, shapes, random)).astype(dtype)


def _draw(
    name: str,
    dtype: np.dtype[Any],
    shape: list[int],
    uses: list[tuple[ir.Node, int]],
    shapes: Mapping[str, list[int]],
    random: np.random.Generator,
) -> Any:
    if dtype.hasobject:
        return random.choice(np.array([*_known_words(uses), *_WORDS], object), shape)
    if "mask" in name.lower() and shape:
        return _padding_mask(shape, random)
    if dtype.kind == "b":
        return random.integers(0, 2, shape)
    for node, position in uses:
        if node.domain == "spconv" and position == 0 and dtype.kind in "iu":
            return _clustered_sites(node, shape[0], random)
    counts = [count for use in uses if (count := _index_count(*use, shapes)) is not None]
    if counts:
        return random.integers(0, max(min(*counts, _highest(dtype) + 1), 1), shape)
    if is_float(dtype):
        normal = random.standard_normal(shape)
        return normal if float(type_info(dtype).min) < 0 else np.abs(normal)
    if any(_LENGTH_INPUTS.get(node.op_type) == position for node, position in uses):
        return np.ones(shape)
    if dtype.itemsize <= 2:
        return random.integers(type_info(dtype).min, _highest(dtype) + 1, shape)
    return random.integers(*_SMALL_INTEGERS, shape)


def _clustered_sites(node: ir.Node, count: int, random: np.random.Generator) -> Array:
    """Distinct sites for a sparse operator, in one corner so that they have neighbours."""
    attributes = node.attributes
    box = [attributes.get_int("batch_size", 1), *attributes.get_ints("input_spatial_shape", ())]
    while math.prod(box) > 6 * max(count, 1):
        box[box.index(max(box))] = (max(box) + 1) // 2
    cells = random.choice(math.prod(box), count, replace=count > math.prod(box))
    return np.stack(np.unravel_index(cells, box), 1)


def _highest(dtype: np.dtype[Any]) -> int:
    return 1 << 11 if is_float(dtype) else int(type_info(dtype).max)


def _padding_mask(shape: list[int], random: np.random.Generator) -> Array:
    """Each row keeps at least its first half."""
    lengths = random.integers((shape[-1] + 1) // 2, shape[-1] + 1, [*shape[:-1], 1])
    return np.arange(shape[-1]) < lengths


def final_uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    """Where the elements end up, past the nodes that only move, select or convert them."""
    seen, stack = {value}, [value]
    while stack:
        for node, position in stack.pop().uses():
            selects = node.op_type in ("Cast", "Concat") or (node.op_type == "Where" and position)
            if selects or (has_trait(node, Trait.MOVES) and not position):
                stack += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
            else:
                yield node, position


def _index_count(node: ir.Node, position: int, shapes: Mapping[str, list[int]]) -> int | None:
    """If the node takes this input as indices, a count that they are safe below."""
    if node.op_type == "EmbedLayerNormalization" and position < 2:
        table, axis = node.inputs[position + 2], 0
    elif node.op_type == "GatherBlockQuantized" and position == 1:
        table, axis = node.inputs[0], node.attributes.get_int("gather_axis", 0)
    elif node.op_type in _INDEXING and position == 1:
        table, axis = node.inputs[0], node.attributes.get_int("axis", 0)
    elif node.op_type.endswith("Loss") and position == 1:
        table, axis = node.inputs[0], 1
    else:
        return None
    shape = _shape_of(table, shapes)
    if not -len(shape) <= axis < len(shape):
        return 1
    return min(shape) if node.op_type.endswith("ND") else shape[axis]


def _shape_of(value: ir.Value | None, shapes: Mapping[str, list[int]]) -> list[int]:
    """Sizes that are not known count as 1."""
    if value is None:
        return []
    if value.name and value.name in shapes:
        return shapes[value.name]
    if (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return list(tensor.shape.numpy())
    if (node := value.producer()) and node.op_type in ("Cast", "DequantizeLinear", "Identity"):
        return _shape_of(node.inputs[0], shapes)
    return [size if isinstance(size, int) and size > 0 else 1 for size in value.shape or ()]


def _known_words(uses: list[tuple[ir.Node, int]]) -> Iterator[str]:
    for node, _ in uses:
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.STRINGS:
                yield from (word for word in attribute.value if isinstance(word, str))
