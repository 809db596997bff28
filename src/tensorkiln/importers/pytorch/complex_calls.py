"""Calling the table with complex arguments or results."""

from __future__ import annotations

from typing import Any

from torch._ops import OpOverload
from torch.utils import _pytree as pytree

from tensorkiln.importers.pytorch import tensors
from tensorkiln.importers.pytorch.aten import complexes
from tensorkiln.importers.pytorch.calls import by_name, call
from tensorkiln.importers.pytorch.registry import lookup
from tensorkiln.importers.pytorch.values import Complex, Value, refuse

# The arguments that hold elements, where others hold indices and sizes.
_DATA = {"self", "tensors", "src"}


def call_on_complex(target: OpOverload, given: Any, examples: Any, expected: Any) -> Any:
    """Complex tensors have entries of their own, and linear operators take each part in turn."""
    name, overload = target._schema.name, target._schema.overload_name
    arguments, stand_ins = by_name(target, *given), by_name(target, *examples)
    results = pytree.tree_map(tensors.real_example, expected)
    if own := lookup(name.replace("aten::", "complex::"), overload):
        return call(own, arguments, stand_ins, results)
    entry = lookup(name, overload)
    is_real = not tensors.is_complex(pytree.tree_leaves(expected)[0])
    if entry is None or name not in complexes.BY_PARTS or is_real:
        refuse("it has no translation for complex numbers")

    def part(is_imaginary: bool) -> Any:
        def of(x: Complex | Value) -> Value:
            pair = x if isinstance(x, Complex) else complexes.parts(x, x.dtype)
            return pair.imag if is_imaginary else pair.real

        data = {key: arguments[key] for key in arguments.keys() & _DATA}
        chosen = pytree.tree_map_only((Complex, Value), of, data)
        return call(entry, arguments | chosen, stand_ins, results)

    return pytree.tree_map(Complex, part(is_imaginary=False), part(is_imaginary=True))
