"""What `--inputs` holds: the arrays of one call, or samples for many."""

from __future__ import annotations

import dataclasses
import fnmatch
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from tensorkiln.codegen.emit import Manifest
from tensorkiln.errors import InputError
from tensorkiln.importers import states
from tensorkiln.lower.bindings import Bindings
from tensorkiln.tools.archives import read_inputs
from tensorkiln.tools.data.conversion import Conversion
from tensorkiln.tools.data.ports import bound_shape, fits, holds_numbers, shape_of
from tensorkiln.tools.data.reading import is_numpy
from tensorkiln.tools.data.samples import Samples


@dataclasses.dataclass(frozen=True)
class Signature:
    """The inputs of a function, at the sizes that it is compiled for."""

    inputs: Sequence[ir.Value]
    # Names of inputs that samples need not hold.
    states: Collection[str] = ()
    constants: Collection[str] = ()

    @staticmethod
    def of_model(model: ir.Model, bindings: Bindings) -> Signature:
        names = [value.name or "" for value in model.graph.inputs]
        paired = [x for each in bindings.states.values() for x in fnmatch.filter(names, each)]
        sized = dataclasses.replace(bindings, dims={**bindings.dims, **bindings.stream})
        inputs = [
            ir.Value(name=x.name, type=x.type, shape=bound_shape(x, sized))
            for x in model.graph.inputs
        ]
        constants = [*bindings.consts, *model.graph.initializers]
        return Signature(inputs, [*paired, *states.recorded(model)], constants)

    @staticmethod
    def of_manifest(manifest: Manifest) -> Signature:
        inputs = []
        for port in manifest.inputs + manifest.states:
            tensor = ir.TensorType(ir.DataType(port.model_type.onnx))
            kind = ir.SequenceType(tensor) if port.container else tensor
            inputs.append(ir.Value(name=port.name, type=kind, shape=ir.Shape(port.shape)))
        return Signature(inputs, [port.name for port in manifest.states])

    @property
    def sampled(self) -> list[ir.Value]:
        return [x for x in self.inputs if x.name not in (*self.states, *self.constants)]


def read_calls(
    path: Path,
    signatures: Sequence[Signature],
    conversion: Conversion,
    note: Callable[[str], None],
) -> list[dict[str, Any]]:
    """Arrays by name that fit the inputs are one call, and are passed on as they are."""
    if is_numpy(path) and not path.is_dir() and conversion == Conversion():
        inputs = [value for each in signatures for value in each.inputs]
        arrays = read_inputs(
            path, {x.name or "": x.dtype.numpy() if x.dtype else None for x in inputs}
        )
        if len(signatures) > 1 or not _are_samples(arrays, signatures[0]):
            return [arrays]
    if len(signatures) > 1:
        raise InputError(f"{path} holds samples, which are for one entry", "Name it with --entry.")
    (signature,) = signatures
    in_order = bool(signature.states)
    return list(Samples(path, signature.sampled, note, conversion, in_order=in_order))


def _are_samples(arrays: Mapping[str, Any], signature: Signature) -> bool:
    sampled = {value.name or "": value for value in signature.sampled}
    if not all(map(holds_numbers, sampled.values())):
        return False
    if not arrays.keys() <= {value.name for value in signature.inputs}:
        return len(sampled) == 1 and {name.lower() for name in arrays} <= {"x", "y", "arr_0"}
    shapes = {name: shape_of(value) for name, value in sampled.items()}
    return arrays.keys() == sampled.keys() and any(
        shape is not None and not fits(arrays[name].shape, shape) for name, shape in shapes.items()
    )


def joined_results(
    execute: Callable[[Mapping[str, Any]], dict[str, Any]],
    calls: Iterable[Mapping[str, Any]],
    sources: Mapping[str, str],
) -> dict[str, Any]:
    """The outputs of all the calls. `sources` names the output that each state comes from."""
    results, carried = [], dict[str, Any]()
    for call in calls:
        results.append(execute({**call, **carried}))
        carried = {name: results[-1][source] for name, source in sources.items()}
    return {
        name: last
        if len(results) == 1 or name in sources.values()
        else _joined([each[name] for each in results])
        for name, last in results[-1].items()
    }


def _joined(parts: list[Any]) -> Any:
    """Along a new first axis, or the one of size 1. Unlike shapes stay a sequence."""
    if not all(isinstance(x, np.ndarray) and x.shape == parts[0].shape for x in parts):
        return parts
    return np.concatenate(parts) if parts[0].shape[:1] == (1,) else np.stack(parts)
