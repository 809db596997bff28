"""A model file with the options that it is compiled under: what every analysis starts from."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from tensorkiln import graph
from tensorkiln.compiler import compile_model
from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.graph import reference
from tensorkiln.importers import load_model, pytorch, states
from tensorkiln.importers.onnx_file import external_files
from tensorkiln.options import Observer, Options
from tensorkiln.runtime import Model
from tensorkiln.tools import budgets, calls


class Original(NamedTuple):
    """A PyTorch module with its example inputs, an exported program or a .pt2 file."""

    source: object
    args: object = None
    kwargs: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Subject:
    path: Path
    options: Options
    observer: Observer = field(default_factory=Observer)
    # What the file was exported from, if that is at hand.
    original: Original | None = None

    @cached_property
    def _model(self) -> ir.Model:
        return self.load()

    @property
    def graph(self) -> ir.Graph:
        """The model's graph with its local functions inlined. It must not be changed."""
        return self._model.graph

    @cached_property
    def own_states(self) -> dict[str, states.OwnState]:
        return states.recorded(self._model)

    @cached_property
    def pytorch_model(self) -> Original | None:
        if self.original is None and pytorch.is_pytorch(self.path.read_bytes()):
            return Original(self.path)
        return self.original

    @cached_property
    def fit(self) -> budgets.Fit:
        return budgets.fit(self.path, self.options, self.observer)

    @property
    def final_options(self) -> Options:
        """A budget can call for other options than the given ones."""
        return self.fit.options if self.options.goal.has_budget else self.options

    @cached_property
    def compiled(self) -> Model:
        if self.options.goal.has_budget:
            return self.fit.required()
        return compile_model(self.path, self.options, self.observer)

    @property
    def files(self) -> list[Path]:
        """All that the model is read from."""
        return [self.path, *external_files(self.path)]

    @property
    def input_types(self) -> dict[str, np.dtype[Any] | None]:
        return {x.name or "": x.dtype.numpy() if x.dtype else None for x in self.graph.inputs}

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return calls.call(built(self.compiled, self.observer), inputs)

    def evaluate(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        self.observer.progress("Evaluating")
        model, feeds = load_model(self.path), self.feeds(inputs)
        return reference.evaluate(model, states.first_values(model, feeds) | feeds)

    def load(self) -> ir.Model:
        model = load_model(self.path)
        graph.normalize(model)
        return model

    def completed(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, int]]:
        """Like `calls.completed`, with the first values that the file itself gives its states."""
        full, sizes = calls.completed(self.compiled.manifest, values)
        for name, state in self.own_states.items():
            if name in full and name not in values:
                full[name] = np.broadcast_to(state.first, full[name].shape).copy()
        return full, sizes

    def feeds(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The compiled model's inputs, and those that other runtimes need beside them."""
        consts = self.options.bindings.consts
        declared = {value.name: value for value in self.graph.inputs}
        typed = {name: typed_constant(x, declared.get(name)) for name, x in consts.items()}
        return {**typed, **inputs}


def typed_constant(constant: Any, value: ir.Value | None) -> Array:
    if value is None or value.dtype is None:
        return np.asarray(constant)
    try:
        array = np.asarray(constant).astype(value.dtype.numpy())
    except (TypeError, ValueError, OverflowError):
        raise ModelError(f"the constant for {value.name!r} is not of its type") from None
    single = array.size == 1 and value.shape is not None
    return array.reshape([1] * len(value.shape or ())) if single else array


def built(model: Model, observer: Observer) -> Model:
    """Run the C compiler now, rather than in the first call."""
    observer.progress("Building the C")
    _ = model.code
    return model
