"""Sparse constants, written out in full, as the graph class has no place for them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import numpy_helper

from tensorkiln.errors import ModelError

# What one protobuf message can hold.
_LARGEST_BYTES = (1 << 31) - 1


def densified(model: onnx.ModelProto) -> onnx.ModelProto:
    """The model itself if it has no sparse tensor, and else a copy."""
    graphs = _graphs(model.graph)
    if not any(graph.sparse_initializer or any(_sparse_values(graph)) for graph in graphs):
        return model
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


def _dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name = sparse.values.name
    try:
        values, indices = map(numpy_helper.to_array, (sparse.values, sparse.indices))
        if np.prod(sparse.dims, dtype=float) * values.itemsize > _LARGEST_BYTES:
            raise ValueError("it is above 2 GB when written out")
        array = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
        flat = indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), array.shape)
        array.reshape(-1)[flat] = values
    except (ValueError, TypeError, IndexError) as error:
        raise ModelError(f"the sparse tensor {name!r} cannot be read: {error}") from None
    return numpy_helper.from_array(array, name)
