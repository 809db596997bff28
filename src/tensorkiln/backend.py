"""The ONNX backend interface: `prepare(model).run(inputs)`.

It always runs compiled C. An input becomes a constant only when the compiler asks for its values,
because they decide a rank, axes or an unbounded size; other values then make another build.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from tensorkiln import api
from tensorkiln.errors import InputError, UnsupportedError
from tensorkiln.flow.region import DEFAULT_MAX_SEQUENCE
from tensorkiln.frontends import ModelSource, load_model
from tensorkiln.loops.builder import Result
from tensorkiln.loops.statements import tensors_read
from tensorkiln.runtime import Model
from tensorkiln.te import Dim, Expr, Size, Tensor
from tensorkiln.te.checks import UnboundedSizeError
from tensorkiln.te.known import SMALL, NotConstantError
from tensorkiln.te.tensor import Assembly, Compute, Placeholder
from tensorkiln.te.traverse import loads

# For a size that is neither bounded nor decided by a few numbers. `prepare` takes another.
_MAX_SIZE = 1024


class PreparedModel(base.BackendRep):
    """`constants` names the inputs whose values have been needed at compile time."""

    def __init__(self, model: ModelSource, options: Mapping[str, Any]) -> None:
        graph = load_model(model).graph
        self._source, self._options = model, dict(options)
        self._inputs = [value.name or "" for value in graph.inputs if value.const_value is None]
        self._ranks = {value.name: len(value.shape or ()) for value in graph.inputs}
        self._outputs = [value.name or "" for value in graph.outputs]
        self._results = base.namedtupledict("Outputs", self._outputs)
        self._builds: dict[object, Model] = {}
        self.constants: list[str] = []

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, for inputs in the model's order or by name."""
        values = self._by_name(inputs)
        model = self._build(values)
        outputs = model.run({name: values[name] for name in values if name not in self.constants})
        return self._results(*(outputs[name] for name in self._outputs))

    def _by_name(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            given = inputs if isinstance(inputs, list | tuple) else [inputs]
            if len(given) != len(self._inputs):
                raise InputError(f"the model takes the inputs {self._inputs}, not {len(given)}")
            inputs = dict(zip(self._inputs, given, strict=True))
        if set(inputs) != set(self._inputs):
            raise InputError(f"the model takes the inputs {self._inputs}, not {list(inputs)}")
        return {name: _plain(inputs[name]) for name in self._inputs}

    def _build(self, values: Mapping[str, Any]) -> Model:
        arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        while True:
            consts = {name: values[name] for name in self.constants}
            shapes: dict[str, Any] = {name: array.shape for name, array in arrays.items()}
            lists = {name: value for name, value in values.items() if name not in arrays}
            shapes |= {name: _ranges(value, self._ranks[name]) for name, value in lists.items()}
            longest = max([DEFAULT_MAX_SEQUENCE, *(len(value or ()) for value in lists.values())])
            key = repr((shapes, longest, [np.asarray(value).tolist() for value in consts.values()]))
            try:
                if key not in self._builds:
                    found = {"shapes": shapes, "consts": consts, "max_sequence": longest}
                    options: dict[str, Any] = found | self._options
                    self._builds[key] = api.compile(self._source, **options)
                return self._builds[key]
            except NotConstantError as error:
                needed = _deciders(error.tensor.shape, arrays) or _deciders([error.tensor], arrays)
                if not needed:
                    raise
                self.constants += needed
            except UnboundedSizeError as error:
                needed = _deciders([error.size], arrays)
                if needed and all(_is_shape_like(arrays[name]) for name in needed):
                    self.constants += needed
                elif self._options.get("max_size") is None:
                    self._options["max_size"] = _MAX_SIZE
                else:
                    raise


def _plain(value: Any) -> Any:
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return np.asarray(value) if isinstance(value, np.generic) else value


def _ranges(tensors: Sequence[Any] | None, rank: int) -> list[tuple[int, int]]:
    """The sizes of a sequence's tensors, along each axis."""
    columns = zip(*(np.shape(tensor) for tensor in tensors or ()), strict=False)
    return [(min(sizes), max(sizes)) for sizes in columns] if tensors else [(1, 1)] * rank


def _is_shape_like(array: Any) -> bool:
    return bool(array.ndim <= 1 and array.size <= SMALL)


def _deciders(roots: Iterable[Tensor | Dim], inputs: Mapping[str, Any]) -> list[str]:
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
