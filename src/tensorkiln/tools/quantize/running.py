"""Running a graph over samples, as compiled C or by the evaluator."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import onnx_ir as ir

from tensorkiln import rewrite
from tensorkiln.codegen.schedules import Machine
from tensorkiln.compiler import compile_model
from tensorkiln.errors import ModelError, ToolchainError, UnsupportedError
from tensorkiln.graph import reference
from tensorkiln.importers import states
from tensorkiln.lower.bindings import Bindings
from tensorkiln.options import Observer, Options
from tensorkiln.tools.data.samples import Samples
from tensorkiln.tools.quantize.graphs import callers_ports, name_of, values_by_name
from tensorkiln.tools.subject import built

# From each call's inputs to its results. A model's own states go from call to call, and start each
# pass at their first values.
Run: TypeAlias = Callable[[Iterable[Mapping[str, Any]]], Iterator[dict[str, Any]]]
_Call: TypeAlias = Callable[[Mapping[str, Any]], dict[str, Any]]


@dataclass
class Runner:
    observer: Observer
    max_size: int | None = None
    # Whether the last model could not be compiled.
    fell_back: bool = False

    def compiled(self, model: ir.Model, samples: Samples, keep: Sequence[str] | None = None) -> Run:
        """A run that gives the outputs, or else the tensors in `keep`.

        What cannot be compiled can still be quantized, so the evaluator stands in.
        """
        exposed = _exposed(model, keep)
        if not exposed.graph.outputs:
            return _in_turn(lambda inputs: {}, model, keep)
        bindings = Bindings(shapes=samples.extents, max_size=self.max_size)
        options = Options("model", Machine.of(), bindings)
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                rewrite.save(exposed, path := Path(folder) / "model.onnx")
                call = built(compile_model(path, options, Observer()), Observer()).run
        except (ModelError, UnsupportedError, ToolchainError) as error:
            if not self.fell_back:
                self.observer.note(f"the evaluator runs the model, as compiling failed: {error}")
            self.fell_back = True
            return evaluated(model, keep)
        self.fell_back = False
        return _in_turn(call, model, keep)


def evaluated(model: ir.Model, keep: Sequence[str] | None = None) -> Run:
    return _in_turn(functools.partial(reference.evaluate, _exposed(model, keep)), model, keep)


def _exposed(model: ir.Model, keep: Sequence[str] | None) -> ir.Model:
    """A copy whose states are plain inputs and outputs, and whose other outputs are `keep`."""
    sources = [state.source for state in states.recorded(model).values()]
    model = model.clone()
    states.forget(model)
    if keep is not None:
        values = values_by_name(model.graph)
        computed = [name for name in keep if not values[name].is_graph_input()]
        model.graph.outputs[:] = [values[name] for name in dict.fromkeys([*computed, *sources])]
    return model


def _in_turn(call: _Call, model: ir.Model, keep: Sequence[str] | None) -> Run:
    own = states.recorded(model)
    wanted = [name_of(value) for value in callers_ports(model)[1]] if keep is None else keep

    def run(samples: Iterable[Mapping[str, Any]]) -> Iterator[dict[str, Any]]:
        carried = None
        for inputs in samples:
            if carried is None:
                carried = states.first_values(model, inputs)
            tensors = {**inputs, **carried}
            tensors |= call(tensors)
            carried = {name: tensors[state.source] for name, state in own.items()}
            yield {name: tensors[name] for name in wanted}

    return run
