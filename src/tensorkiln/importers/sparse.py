"""Sparse constants, written out in full, as the graph class has no place for them."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from tensorkiln import limits
from tensorkiln.errors import ModelError


def densified(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself if it has no sparse tensor, and else a copy."""
    found = [tensor for graph in _graphs(model.graph) for tensor in _sparse_tensors(graph)]
    if not found:
        return model
    # Pruning keeps one weight in a hundred at the very least.
    excess = sum(_dense_bytes(tensor) - 100 * tensor.ByteSize() for tensor in found)
    limits.MADE_CONSTANTS.check(excess, "written out, the sparse tensors would add over")
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for graph in _graphs(copy.graph):
        graph.initializer.extend(map(_dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        for attribute in _sparse_values(graph):
            attribute.CopyFrom(onnx.helper.make_attribute("value", _dense(attribute.sparse_tensor)))
    return copy


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from _graphs(attribute.g)


def _sparse_values(graph: onnx.GraphProto) -> Iterator[onnx.AttributeProto]:
    constants = (node for node in graph.node if node.op_type == "Constant")
    return (each for node in constants for each in node.attribute if each.name == "sparse_value")


def _sparse_tensors(graph: onnx.GraphProto) -> list[onnx.SparseTensorProto]:
    return [*graph.sparse_initializer, *(each.sparse_tensor for each in _sparse_values(graph))]


def _dense_bytes(sparse: onnx.SparseTensorProto) -> int:
    limits.check_shape(sparse.dims, f"the sparse tensor {sparse.values.name!r}")
    if onnx.TensorProto.EXTERNAL in (sparse.values.data_location, sparse.indices.data_location):
        raise ModelError(
            f"the sparse tensor {sparse.values.name!r} must be in the model's own file"
        )
    dtype = onnx.helper.tensor_dtype_to_np_dtype(sparse.values.data_type)
    return math.prod(sparse.dims) * int(dtype.itemsize)


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    try:
        values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
        array = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)
        array.reshape(-1)[flat] = values
    except (ValueError, TypeError, IndexError) as error:
        raise ModelError(f"the sparse tensor {name!r} cannot be read: {error}") from None
    return numpy_helper.from_array(array, name)
