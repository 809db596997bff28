"""The states that a model declares itself, as its importer recorded them in the metadata.

In the graph, such a state is an input, and its next value an output.
"""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.graph.naming import dimension_name

_KEY = "tensorkiln.states"
_FORMAT_VERSION = 1


@dataclass(frozen=True)
class OwnState:
    # The output that is its next value.
    source: str
    # Its value before the first call. A scalar stands for every element.
    first: Array


def as_metadata(states: Mapping[str, OwnState]) -> dict[str, str]:
    """The entries that declare these states, each named after its input."""
    stored = {
        name: {"next": state.source, "first": _encoded(state.first)}
        for name, state in states.items()
    }
    text = json.dumps({"format_version": _FORMAT_VERSION, "states": stored})
    return {_KEY: text} if states else {}


def recorded(model: ir.Model) -> dict[str, OwnState]:
    if _KEY not in model.metadata_props:
        return {}
    try:
        stored = json.loads(model.metadata_props[_KEY])
        if stored["format_version"] != _FORMAT_VERSION:
            raise ValueError
        return {
            name: OwnState(str(state["next"]), _decoded(state["first"]))
            for name, state in stored["states"].items()
        }
    except (ValueError, TypeError, KeyError, AttributeError, DecodeError):
        raise ModelError(
            f"the model's metadata {_KEY!r} is damaged or from a newer Tensorkiln",
            "Export it again.",
        ) from None


def first_values(model: ir.Model, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """The states before the first call. A size that varies is the inputs' of its name, or 1."""
    declared = {value.name: value.shape or () for value in model.graph.inputs}
    sizes = {
        dimension_name(label): size
        for name, array in inputs.items()
        for label, size in zip(declared.get(name, ()), getattr(array, "shape", ()), strict=False)
    }
    values = {}
    for name, state in recorded(model).items():
        if name in declared:
            shape = [
                x if isinstance(x, int) else sizes.get(dimension_name(x) or "", 1)
                for x in declared[name]
            ]
            values[name] = np.broadcast_arrays(state.first, np.empty(shape, bool))[0].copy()
    return values


def forget(model: ir.Model) -> None:
    """Leave the states as plain inputs and outputs."""
    model.metadata_props.pop(_KEY, None)


def _encoded(array: Array) -> str:
    # A large cache that starts out uniform should not make the file large.
    element = array.reshape(-1)[:1]
    if array.size and array.tobytes() == element.tobytes() * array.size:
        array = element.reshape(())
    return base64.b64encode(numpy_helper.from_array(array).SerializeToString()).decode()


def _decoded(text: str) -> Array:
    tensor = onnx.TensorProto.FromString(base64.b64decode(text, validate=True))
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError
    return numpy_helper.to_array(tensor)
