"""Turning stored tensors, attributes and a caller's inputs into what operators take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.dtypes import Array, from_utf8
from tensorkiln.errors import InputError, ModelError


def as_value(value: Any) -> Any:
    """The one spelling of a value: scalars are arrays, and strings are `str` objects."""
    if value is None or isinstance(value, dict):
        return value
    if isinstance(value, list):
        return [as_value(item) for item in value]
    array = np.asarray(value)
    if array.dtype.kind in "SU" or (array.dtype == object and array.size):
        return np.array([from_utf8(item) for item in array.flat], object).reshape(array.shape)
    return array


def stored_array(tensor: ir.TensorProtocol) -> Array:
    """The elements of a stored tensor; external data stays memory-mapped."""
    try:
        array: Array = as_value(tensor.numpy())
    except (ValueError, TypeError, OSError) as error:
        raise ModelError(f"the data of the tensor {tensor.name!r} is damaged: {error}") from error
    return array


def attribute_value(attribute: ir.Attr) -> Any:
    match attribute.type:
        case ir.AttributeType.TENSOR:
            return stored_array(attribute.value)
        case ir.AttributeType.TENSORS:
            return [stored_array(tensor) for tensor in attribute.value]
        case ir.AttributeType.STRING:
            return from_utf8(attribute.value)
        case ir.AttributeType.STRINGS:
            return [from_utf8(item) for item in attribute.value]
        case ir.AttributeType.INTS | ir.AttributeType.FLOATS:
            return list(attribute.value)
    return attribute.value


def bind_inputs(graph: ir.Graph, inputs: Mapping[str, Any]) -> dict[ir.Value, Any]:
    """Match a caller's values to the graph's inputs. One that has an initializer may be omitted."""
    declared = {value.name or "": value for value in graph.inputs}
    required = [name for name, value in declared.items() if not value.is_initializer()]
    expected = f"The model's inputs are: {', '.join(required) or 'none'}."
    if not isinstance(inputs, Mapping):
        raise InputError("inputs are a dict from name to array", expected)
    if unknown := [name for name in inputs if name not in declared]:
        raise InputError(f"there is no input named {', '.join(map(repr, unknown))}", expected)
    given = {name: None for name in required if isinstance(declared[name].type, ir.OptionalType)}
    given.update(inputs)
    if missing := [name for name in required if name not in given]:
        raise InputError(f"no value was given for {', '.join(map(repr, missing))}", expected)
    return {
        declared[name]: _checked(name, value, declared[name].type, declared[name].shape)
        for name, value in given.items()
    }


def _checked(name: str, value: Any, kind: ir.TypeProtocol | None, shape: ir.Shape | None) -> Any:
    if isinstance(kind, ir.OptionalType):
        return None if value is None else _checked(name, value, kind.elem_type, shape)
    if isinstance(kind, ir.SequenceType):
        if not isinstance(value, list | tuple):
            raise InputError(f"the input {name!r} is a sequence", "Give a list of arrays.")
        return [_checked(name, item, kind.elem_type, None) for item in value]
    if kind is None or kind.dtype is None:
        return as_value(value)
    array = _typed(name, value, kind.dtype.numpy())
    if shape is not None and not _fits(array.shape, shape):
        raise InputError(f"the input {name!r} must have the shape {shape}, not {list(array.shape)}")
    return array


def _typed(name: str, value: Any, dtype: np.dtype[Any]) -> Array:
    if value is None or isinstance(value, dict):
        raise InputError(f"the input {name!r} must be an array, not {type(value).__name__}")
    try:
        array: Array = as_value(np.asarray(value))
    except (ValueError, TypeError) as error:
        raise InputError(f"the input {name!r} is not an array: {error}") from None
    # Python's numbers have no width of their own, so they take the input's if they fit it.
    if not hasattr(value, "dtype") and object not in (array.dtype, dtype):
        converted = array.astype(dtype)
        if dtype.kind not in "biu" or np.array_equal(converted, array):
            return converted
    if array.dtype != dtype:
        wanted, found = ("string" if each == np.object_ else each for each in (dtype, array.dtype))
        raise InputError(f"the input {name!r} must be {wanted}, not {found}", "Convert it first.")
    return array


def _fits(sizes: tuple[int, ...], shape: ir.Shape) -> bool:
    # Exporters write -1 for a free dimension, and reuse one name for different sizes.
    return len(sizes) == len(shape) and all(
        not isinstance(declared, int) or declared < 0 or declared == size
        for size, declared in zip(sizes, shape, strict=True)
    )
