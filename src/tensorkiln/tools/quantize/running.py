"""Running a graph over samples, as compiled C or by the evaluator."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import onnx_ir as ir

from tensorkiln import builds, rewrite
from tensorkiln.compiler import Observer, Options
from tensorkiln.errors import ModelError, ToolchainError, UnsupportedError
from tensorkiln.graph import reference
from tensorkiln.lower import Bindings
from tensorkiln.tools.quantize.graphs import values_by_name
from tensorkiln.tools.quantize.samples import Samples
from tensorkiln.tools.subject import built

Run: TypeAlias = Callable[[Mapping[str, Any]], dict[str, Any]]


@dataclass
class Runner:
    observer: Observer
    max_size: int | None = None
    # Whether the last model could not be compiled.
    fell_back: bool = False

    def compiled(self, model: ir.Model, samples: Samples, keep: Sequence[str] | None = None) -> Run:
        """A function from a call's inputs to the outputs, or to the tensors in `keep`.

        What cannot be compiled can still be quantized, so the evaluator stands in.
        """
        if keep is not None:
            model = model.clone()
            values = values_by_name(model.graph)
            model.graph.outputs[:] = [values[name] for name in keep]
        bindings = Bindings(shapes=samples.extents, max_size=self.max_size)
        options = Options("model", builds.machine_for("native", 1, False), bindings)
        try:
            with tempfile.TemporaryDirectory() as folder:
                rewrite.save(model, path := Path(folder) / "model.onnx")
                run = built(builds.generate(path, options, Observer()), Observer()).run
        except (ModelError, UnsupportedError, ToolchainError) as error:
            if not self.fell_back:
                self.observer.note(f"the evaluator runs the model, as compiling failed: {error}")
            self.fell_back = True
            return evaluated(model)
        self.fell_back = False
        return run


def evaluated(model: ir.Model) -> Run:
    return lambda inputs: reference.evaluate(model, inputs)
