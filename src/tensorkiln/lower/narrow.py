"""Keeping narrow element types away from operators.

An operator sees float32 for any narrow float and 8-bit integers for the smaller ones. Its results
are rounded to the narrow type once, and one that only moves data never converts at all. A 16-bit
float goes on to the next operator unrounded, unless the difference would show.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tensorkiln import te
from tensorkiln.dtypes import DType
from tensorkiln.lower.ops.registry import Definition
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Load, is_op
from tensorkiln.te.known import is_small
from tensorkiln.te.tensor import Assembly, Compute, Constant
from tensorkiln.te.traverse import replace_loads


def call_widened(
    definition: Definition,
    schema: onnx.defs.OpSchema | None,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    context: Mapping[str, Any],
    unrounded: Mapping[Tensor, Tensor],
) -> tuple[list[Any], dict[Tensor, Tensor]]:
    """The results, and what each 16-bit one was rounded from. `unrounded` has that for inputs."""
    narrow = [x for x in inputs if isinstance(x, Tensor) and x.dtype.is_narrow]
    if not narrow or not definition.widens or _handles_containers(schema):
        return definition(inputs, attributes, context), {}
    wide = {x: unrounded[x] if x in unrounded else _converted(x, x.dtype.wide) for x in narrow}
    given = [wide.get(x, x) if isinstance(x, Tensor) else x for x in inputs]
    results = definition(given, attributes, context)
    origins, sources = {widened: original for original, widened in wide.items()}, {}
    for position, result in enumerate(results):
        dtype = _type_of_output(position, schema, inputs, attributes)
        if isinstance(result, Tensor) and dtype and dtype.is_narrow and result.dtype is dtype.wide:
            results[position] = narrowed = _narrowed(result, dtype, origins)
            rounds = isinstance(narrowed, Compute) and is_op(narrowed.body, "cast")
            if dtype.bits == 16 and (rounds or any(x in unrounded for x in narrow)):
                sources[narrowed] = result
    return results, sources


def _handles_containers(schema: onnx.defs.OpSchema | None) -> bool:
    """Control flow, sequences and optionals hand tensors on as they are."""
    formals = [*schema.inputs, *schema.outputs] if schema else []
    return any(not kind.startswith("tensor") for formal in formals for kind in formal.types) or (
        schema is not None and "body" in schema.attributes
    )


def _type_of_output(
    position: int,
    schema: onnx.defs.OpSchema | None,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
) -> DType | None:
    """That of the input which has the same type variable; without a schema, of the first float."""
    types = {number: x.dtype for number, x in enumerate(inputs) if isinstance(x, Tensor)}
    if schema is None:
        return next((dtype for dtype in types.values() if dtype.is_float), types[min(types)])
    if "dtype" in schema.attributes and "dtype" not in attributes:
        return types.get(0)

    def variable(formals: Sequence[Any], number: int) -> str:
        return str(formals[min(number, len(formals) - 1)].type_str)

    wanted = variable(schema.outputs, position)
    # Where only an input that was left out would decide, the first one does.
    optional = any(formal.type_str == wanted for formal in schema.inputs)
    sharing = (types[n] for n in types if variable(schema.inputs, n) == wanted)
    return next(sharing, types.get(0) if optional else None)


def _converted(x: Tensor, dtype: DType) -> Tensor:
    if isinstance(x, Constant) and is_small(x) and x.dtype.is_narrow:
        return Constant(x.array.astype(dtype.numpy), x.name)
    return te.compute(x.shape, lambda *i: te.cast(x[i], dtype), x.name)


def _narrowed(result: Tensor, dtype: DType, origins: Mapping[Tensor, Tensor]) -> Tensor:
    def from_origin(load: Load) -> Expr | None:
        origin = origins.get(load.tensor)
        return None if origin is None else te.cast(origin[load.args], load.dtype)

    if result in origins and origins[result].dtype is dtype:
        return origins[result]
    if isinstance(result, Assembly) and result.pieces:
        pieces = [(corner, _narrowed(piece, dtype, origins)) for corner, piece in result.pieces]
        return Assembly(result.shape, pieces, result.name)
    if isinstance(result, Compute):
        moved = te.cast(replace_loads(result.body, from_origin), dtype)
        if not is_op(moved, "cast"):
            return Compute(result.axes, moved, result.name)
    return _converted(result, dtype)
