"""Converting types, sizes and tensors between PyTorch and the graph."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir import tensor_adapters
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tensorkiln.dtypes import Array
from tensorkiln.importers.pytorch.values import (
    BOOL,
    DOUBLE,
    INT64,
    Complex,
    Dims,
    Type,
    Value,
    building,
    refuse,
    tensor,
)

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_BITS = {1: torch.uint8, 2: torch.int16}


def type_of(example: Any) -> Type:
    """The element type of a tensor, or the type that holds a Python number."""
    if isinstance(example, torch.Tensor):
        if example.layout != torch.strided or example.is_quantized:
            refuse("ONNX has no sparse or quantized tensors")
        return onnx_type(example.dtype)
    if isinstance(example, bool | torch.SymBool):
        return BOOL
    return INT64 if isinstance(example, int | torch.SymInt) else DOUBLE


def onnx_type(dtype: torch.dtype) -> Type:
    if dtype.is_complex:
        refuse("ONNX has no complex tensors. Use torch.view_as_real")
    try:
        return tensor_adapters.from_torch_dtype(dtype)
    except TypeError:
        refuse(f"ONNX has no type for {dtype}")


def dims_of(example: Any) -> Dims:
    return tuple(map(dim_of, example.shape)) if isinstance(example, torch.Tensor) else ()


def dim_of(size: int | torch.SymInt) -> int | str:
    if isinstance(size, int):
        return size
    # PyTorch replaces a size that data decides by what a later check says of it. That check must
    # see the real size.
    expression = size.node._expr
    if not free_unbacked_symbols(expression):
        expression = size.node.expr
    return int(expression) if expression.is_number else str(expression)


def to_array(given: torch.Tensor) -> Array:
    """A view of the same memory, where that is on the CPU."""
    if given.is_meta:
        refuse("a weight is on the meta device, so it has no values")
    dtype, given = np.dtype(type_of(given).numpy()), given.detach().cpu().resolve_neg()
    if dtype.isbuiltin == 1:
        return given.numpy()
    return given.view(_BITS[dtype.itemsize]).numpy().view(dtype)


def constant(given: torch.Tensor, name: str | None = None) -> Value | Complex:
    if not given.is_complex():
        return building.get().constant(to_array(given), name)
    given = given.resolve_conj()
    real, imag = (to_array(part) for part in (given.real, given.imag))
    return Complex(building.get().constant(real, name), building.get().constant(imag, name))


def is_complex(example: Any) -> bool:
    return isinstance(example, complex) or (torch.is_tensor(example) and example.is_complex())


def real_example(example: Any) -> Any:
    """A stand-in for either part of a complex tensor."""
    return example.real if is_complex(example) else example


def from_array(array: Array) -> torch.Tensor:
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    dtype = tensor_adapters.to_torch_dtype(ir.DataType.from_numpy(array.dtype))
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def as_value(result: Any) -> Value:
    """What a graph returns, which may be a Python number, as a tensor."""
    if isinstance(result, Complex):
        refuse("ONNX has no complex tensors, so a graph cannot return one. Use torch.view_as_real")
    return result if isinstance(result, Value) else tensor(result, type_of(result))
