"""A compiled model that Python can call, whether it runs in this process or in an emulator."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping, Sequence
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np

from tensorkiln.codegen import targets
from tensorkiln.codegen.emit import Manifest, containers, encoding
from tensorkiln.dtypes import Array
from tensorkiln.errors import Bound, InputError
from tensorkiln.runtime import arguments, forks, notebook, webassembly
from tensorkiln.runtime.guest import Guest, Image
from tensorkiln.runtime.memory import Memory
from tensorkiln.runtime.outputs import MOST_REMEMBERED, Layout, Outputs
from tensorkiln.runtime.publishing import publish
from tensorkiln.runtime.snapshot import Snapshot
from tensorkiln.runtime.workspace import Library, Workspace

_MOST_CHECKS_SHOWN = 3


class Model:
    """A compiled model. Several threads may call it at once.

    Calls take turns if it has states or draws random numbers.
    """

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self._open(Snapshot(folder, manifest))

    def _open(self, files: Snapshot) -> None:
        self._files = files
        self._manifest = manifest = files.manifest
        self._dims = {dim.name: dim for dim in manifest.dims}
        self._dims_type = ctypes.c_int64 * len(manifest.dims)
        self._input_names = [port.name for port in manifest.inputs]
        self._output_names = [port.name for port in manifest.outputs]
        self._input_types = [(x.element_type.numpy, tuple(x.shape)) for x in manifest.inputs]
        self._outputs = Outputs(manifest)
        self._encodes = any(
            port.container or encoding.is_encoded(port.element_type) for port in manifest.ports
        )
        self._memory = Memory(manifest)
        self._is_random = "seed" in manifest.context
        self._has_memory = self._is_random or bool(manifest.states)
        # By the shapes and types of the inputs: the sizes as C takes them, and the outputs.
        self._earlier_calls: dict[tuple[object, ...], tuple[bytes, list[Layout]]] = {}
        self._idle: list[Workspace | Guest] = []
        self._code: Library | Image | None = None
        forks.register(self, self._memory.lock, self._idle)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has the model's files and what it remembers, and builds its own code."""
        with (memory := self._memory).lock:
            seed = memory.seed, memory.counter
            return {"files": self._files, "state": memory.written(), "seed": seed}

    def __setstate__(self, saved: Mapping[str, Any]) -> None:
        self._open(saved["files"])
        self.reset(saved["state"])
        self.seed(*saved["seed"])

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{port.name}: {port.dtype}{port.shape}" for port in ports)
            for ports in (self._manifest.inputs, self._manifest.outputs)
        )
        return f"<tensorkiln.Model {self._manifest.name}({inputs}) -> {outputs}>"

    def _repr_html_(self) -> str:
        return notebook.summary(self._manifest)

    @property
    def manifest(self) -> Manifest:
        """The interface, costs and files of the C, as its .json file states them."""
        return self._manifest

    @property
    def folder(self) -> Path:
        """The model's own copy of its files, in the cache. It must not be changed."""
        return self._files.folder

    @property
    def code(self) -> Library | Image:
        """The built code. The C compiler runs when this is first needed."""
        if self._code is None:
            here = targets.host_can_run(targets.resolve(self._manifest.target))
            self._code = (Library if here else Image)(self._files)
        return self._code

    @property
    def arena_bytes(self) -> int:
        return self._manifest.arena_bytes

    @property
    def weight_bytes(self) -> int:
        return self._manifest.weight_bytes

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the model's order."""
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError("run takes a dict from name to array; call the model to pass arrays")
        if [*inputs] == self._input_names:
            values = [*inputs.values()]
        else:
            arguments.check_names(inputs, self._manifest.inputs)
            values = [inputs[name] for name in self._input_names]
        return dict(zip(self._output_names, self._invoke(values)))  # noqa: B905

    def __call__(self, *inputs: Any) -> Any:
        """The output for inputs in the model's order, or a tuple if there are several."""
        if len(inputs) != len(self._input_names):
            raise InputError(f"the model takes the inputs {self._input_names}, not {len(inputs)}")
        outputs = self._invoke(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of each state as it is now, by the name of its input."""
        with self._memory.lock:
            return self._memory.contents()

    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        """Start the states again: from these values, or else from the model's first ones."""
        if not isinstance(state, Mapping | None):
            raise InputError("reset takes a dict from the name of a state to an array")
        with self._memory.lock:
            self._memory.reset(state or {})

    def seed(self, seed: int, counter: int = 0) -> None:
        """Start the random numbers again. A new model has the seed 0."""
        for number in (seed, counter):
            if not isinstance(number, int | np.integer) or not 0 <= number < 1 << 64:
                raise InputError(f"a seed or a counter must lie in 0..2**64-1, not {number!r}")
        with self._memory.lock:
            self._memory.seed, self._memory.counter = int(seed), int(counter)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the C, which `tensorkiln.load` also reads, and for wasm32 the built module."""
        publish(*webassembly.packaged(self.folder, self._manifest), Path(folder))

    def _invoke(self, values: Sequence[Any]) -> list[Array]:
        """Checking a call takes longer than a small model does, so one like an earlier is quick."""
        key: tuple[object, ...] = ()
        for value in values:
            if type(value) is not np.ndarray or not value.flags.carray:
                return self._invoke_checked(values)
            key += value.shape, value.dtype
        if (earlier := self._earlier_calls.get(key)) is None:
            return self._invoke_checked(values)
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self.code.workspace()
        try:
            sizes, layouts = earlier
            outputs = [*starmap(np.empty, layouts)]
            dims = self._dims_type.from_buffer_copy(sizes) if sizes else None
            if status := workspace.run(dims, [*values, *outputs]):
                raise self._failure(status)
            return outputs
        finally:
            self._idle.append(workspace)

    def _invoke_checked(self, values: Sequence[Any]) -> list[Array]:
        sizes: dict[str, int] = {}
        arrays = []
        ports = self._manifest.inputs
        for value, port, (dtype, shape) in zip(values, ports, self._input_types, strict=True):
            if port.container:
                arrays.append(containers.pack(arguments.as_tensors(value, port), port))
                continue
            ready = type(value) is np.ndarray and value.dtype == dtype and value.flags.carray
            if not ready or self._encodes:
                value = arguments.as_array(value, port)
            if value.shape != shape:
                arguments.bind_sizes(value.shape, port, self._dims, sizes)
            arrays.append(encoding.encode(value, port.element_type) if self._encodes else value)
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self.code.workspace()
        call = self._call_with_memory if self._has_memory else self._call
        try:
            outputs, sizes = call(workspace, sizes, arrays)
        finally:
            self._idle.append(workspace)
        if sizes or self._encodes:
            outputs = self._outputs.trimmed(outputs, sizes, self._encodes)
        is_repeatable = self._outputs.are_known and not (self._encodes or self._has_memory)
        if (
            is_repeatable
            and isinstance(workspace, Workspace)
            and len(self._earlier_calls) < MOST_REMEMBERED
        ):
            dims = self._dims_type(*[sizes[name] for name in self._dims])
            layouts: list[Layout] = [(x.shape, x.dtype) for x in outputs]
            key = tuple(part for x in arrays for part in (x.shape, x.dtype))
            self._earlier_calls[key] = bytes(dims), layouts
        return outputs

    def _call(
        self, workspace: Workspace | Guest, sizes: dict[str, int], arrays: list[Array]
    ) -> tuple[list[Array], dict[str, int]]:
        """Run the C. Returns the outputs, and the sizes after the call."""
        dims = self._dims_type(*[sizes.get(name, 0) for name in self._dims]) if self._dims else None
        # An emulator exchanges whole buffers.
        key = self._outputs.key(sizes) if dims and isinstance(workspace, Workspace) else None
        outputs = self._outputs.allocate(key)
        if status := workspace.run(dims, arrays + outputs):
            raise self._failure(status)
        sizes = dict(zip(self._dims, dims[:], strict=True)) if dims else sizes
        if key is not None:
            self._outputs.remember(key, sizes)
        return outputs, sizes

    def _call_with_memory(
        self, workspace: Workspace | Guest, sizes: dict[str, int], arrays: list[Array]
    ) -> tuple[list[Array], dict[str, int]]:
        memory = self._memory
        with memory.lock:
            memory.add_sizes(sizes)
            if self._is_random:
                workspace.context.seed, workspace.context.counter = memory.seed, memory.counter
            outputs, sizes = self._call(workspace, sizes, memory.buffers + arrays)
            memory.keep_sizes(sizes)
            if self._is_random:
                memory.counter = workspace.context.counter
        return outputs, sizes

    def _failure(self, status: int) -> InputError:
        error = next(error for error in self._manifest.errors if error.code == status)
        shown = error.checks[:_MOST_CHECKS_SHOWN]
        more = ["and others"] * (len(error.checks) > len(shown))
        heading = error.meaning + ". The model requires:" * bool(shown)
        cause = "\n  ".join([heading, *shown, *more])
        return InputError(cause, bounds=map(Bound, error.bounds))
