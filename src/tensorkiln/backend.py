"""The ONNX backend interface: `prepare(model).run(inputs)`.

It always runs compiled C. An input becomes a constant only when the compiler asks for its values,
because they decide a rank, axes or an unbounded size; other values then make another build.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.backend import base

from tensorkiln import api
from tensorkiln.errors import Bound, Error, InputError, UnsupportedError
from tensorkiln.importers import ModelSource, load_model
from tensorkiln.loops.builder import Result
from tensorkiln.loops.statements import tensors_read
from tensorkiln.lower.bindings import Extent
from tensorkiln.lower.missing import RefusedNodesError
from tensorkiln.runtime import Model
from tensorkiln.te import Dim, Expr, Size, Tensor
from tensorkiln.te.checks import UnboundedSizeError
from tensorkiln.te.known import NotConstantError
from tensorkiln.te.tensor import SMALL, Assembly, Compute, Placeholder
from tensorkiln.te.traverse import loads
from tensorkiln.tools import calls

# A bound that the caller does not give grows until the run fits.
_FIRST_BOUNDS = {Bound.SIZE: 16, Bound.SEQUENCE: 64, Bound.STRING: 256}
_GROWTH = 4
_LARGEST_BOUND = 1 << 24


class PreparedModel(base.BackendRep):
    """`constants` names the inputs whose values have been needed at compile time."""

    def __init__(self, model: ModelSource, options: Mapping[str, Any]) -> None:
        graph = load_model(model).graph
        self._source, self._options = model, dict(options)
        self._inputs = [value.name or "" for value in graph.inputs if value.const_value is None]
        self._tensors = {x.name for x in graph.inputs if isinstance(x.type, ir.TensorType)}
        self._ranks = {value.name: len(value.shape or ()) for value in graph.inputs}
        self._outputs = [value.name or "" for value in graph.outputs]
        self._results = base.namedtupledict("Outputs", self._outputs)
        self._builds: dict[object, Model] = {}
        self._bounds: dict[str, int] = {}
        self.constants: list[str] = []

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, for inputs in the model's order or by name."""
        values, bounds = self._by_name(inputs), dict(self._bounds)
        while True:
            try:
                data = {name: values[name] for name in values if name not in self.constants}
                outputs = calls.call(self._build(values), data)
                return self._results(*(outputs[name] for name in self._outputs))
            except Error as error:
                if not self._adapt(error, values):
                    self._bounds = bounds
                    raise

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(self._inputs):
                raise InputError(f"the model takes the inputs {self._inputs}, not {len(given)}")
            inputs = dict(zip(self._inputs, given, strict=True))
        if set(inputs) != set(self._inputs):
            raise InputError(f"the model takes the inputs {self._inputs}, not {list(inputs)}")
        return {name: _plain(inputs[name], name in self._tensors) for name in self._inputs}

    def _build(self, values: Mapping[str, Any]) -> Model:
        shapes = {name: _shape(value, self._ranks[name]) for name, value in values.items()}
        consts = {name: values[name] for name in self.constants}
        key = repr((shapes, self._bounds, [value.tolist() for value in consts.values()]))
        if key not in self._builds:
            options = {"shapes": shapes, "consts": consts, **self._bounds, **self._options}
            self._builds[key] = api.compile(self._source, **options)
        return self._builds[key]

    def _adapt(self, error: Error, values: Mapping[str, Any]) -> bool:
        """Bind inputs or raise a bound, if that avoids the error. Return whether to try again."""
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        if isinstance(error, RefusedNodesError):
            return any(self._adapt(each, values) for each in error.reasons.values() if each)
        if isinstance(error, NotConstantError):
            needed = _inputs_behind(error.tensor.shape, arrays) or _inputs_behind(
                [error.tensor], arrays
            )
            self.constants += needed
            return bool(needed)
        if isinstance(error, UnboundedSizeError):
            needed = _inputs_behind([error.size], arrays)
            # If every input were constant, the result would be folded and no C would run.
            leaves_data = len(self.constants) + len(needed) < len(values)
            if needed and leaves_data and all(_is_shape_like(arrays[name]) for name in needed):
                self.constants += needed
                return True
        grown = {
            bound.value: self._bounds.get(bound.value, 0) * _GROWTH or _FIRST_BOUNDS[bound]
            for bound in error.bounds
            if bound.value not in self._options
        }
        if not grown:
            return False
        # A status does not say which of its checks failed, so the lowest bound grows first.
        option = min(grown, key=grown.__getitem__)
        self._bounds[option] = grown[option]
        return grown[option] <= _LARGEST_BOUND


def _plain(value: Any, is_tensor: bool) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list | tuple) and not is_tensor:
        return [_plain(item, True) for item in value]
    return None if value is None else np.asarray(value)


def _shape(value: Any, rank: int) -> Sequence[Extent]:
    """For a sequence, the range of its tensors' sizes along each axis."""
    if not isinstance(value, list | tuple | None):
        return list(np.shape(value))
    columns = zip(*map(np.shape, value or ()), strict=False)
    return [(min(sizes), max(sizes)) for sizes in columns] if value else [1] * rank


def _is_shape_like(array: Any) -> bool:
    return bool(array.ndim <= 1 and array.size <= SMALL)


def _inputs_behind(roots: Iterable[Tensor | Dim], inputs: Mapping[str, Any]) -> list[str]:
    """The inputs whose elements these tensors and sizes are computed from."""
    seen: dict[Tensor | Dim, None] = {}
    stack = list(roots)
    while stack:
        if (item := stack.pop()) not in seen:
            seen[item] = None
            stack.extend(_sources(item))
    names = {item.name for item in seen if type(item) is Placeholder}
    return [name for name in inputs if name in names]


def _sources(item: Tensor | Dim) -> Iterator[Tensor | Dim]:
    if isinstance(item, Size):
        yield 0 if item.definition is None else item.definition
    elif isinstance(item, Expr):
        yield from (load.tensor for load in loads(item))
        yield from (variable for variable in item.free if isinstance(variable, Size))
    elif isinstance(item, Compute):
        yield item.body
    elif isinstance(item, Assembly):
        yield from (piece for _, piece in item.pieces)
    elif isinstance(item, Result):
        yield from tensors_read(item.procedure.block)


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: ModelSource, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Keywords go to `tensorkiln.compile`, which runs when the inputs are known."""
        if not cls.supports_device(device):
            raise UnsupportedError(f"the only device is CPU, not {device}")
        # ONNX's test runner passes its tolerances along.
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return PreparedModel(model, options)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Run one node on arrays. `opset_version` defaults to the newest."""
        names = [name for name in node.input if name]
        if len(inputs) != len(names):
            raise InputError(f"the node takes the inputs {names}, not {len(inputs)}")
        arrays = dict(zip(names, map(np.asarray, inputs), strict=True))
        declared = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in arrays.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        newest = 1 if node.domain else onnx.defs.onnx_opset_version()
        opset = onnx.helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        graph = onnx.helper.make_graph([node], "node", declared, results)
        model = onnx.helper.make_model(graph, opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"


# The module is the backend, as it is for other runtimes.
is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
