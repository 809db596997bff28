"""Inputs and outputs that need unpacking or checking: packed integers and strings."""

from __future__ import annotations

from tensorkiln import te
from tensorkiln.dtypes import UINT8
from tensorkiln.loops.program import Port
from tensorkiln.lower.flow import Region
from tensorkiln.lower.ops.packing import pack_bits, unpack_bits
from tensorkiln.te import Status, Tensor, strings


def receive(region: Region, tensor: Tensor) -> tuple[Port, Tensor]:
    """The port for an input, and the tensor that the graph reads."""
    dtype, shape = tensor.dtype, tensor.shape
    if dtype.is_string:
        with region.on_behalf_of(f"the input {tensor.name!r}"):
            te.require_all(
                shape,
                lambda *i: strings.stated_length(tensor[i]) <= dtype.max_string,
                f"its strings must have at most {dtype.max_string} bytes",
                Status.CAPACITY,
            )
    if not dtype.is_packed:
        return Port(tensor.name, tensor, shape), tensor
    packed = te.placeholder([te.ceildiv(tensor.size * dtype.bits, 8)], UINT8, tensor.name)
    codes = unpack_bits(packed, 0, dtype.bits, tensor.size)
    elements = te.compute(shape, lambda *i: te.bitcast(codes[te.ravel(i, shape)], dtype))
    return Port(tensor.name, packed, shape, dtype), elements


def as_stored(result: Tensor) -> Tensor:
    """What is written to the caller's memory for an output."""
    if not result.dtype.is_packed:
        return result
    codes = te.compute(
        [result.size], lambda i: te.bitcast(result[te.unravel(i, result.shape)], UINT8)
    )
    return pack_bits(codes, 0, result.dtype.bits, UINT8)
