"""Calling built code from Python: its arguments, its results and what it remembers.

A wheel carries this module and those that it imports, so none of them imports the compiler.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from itertools import starmap
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from tensorkiln.codegen.emit import Manifest, containers, encoding
from tensorkiln.dtypes import Array
from tensorkiln.errors import Bound, InputError
from tensorkiln.runtime import arguments, forks, streams
from tensorkiln.runtime.bound import BoundCall, can_be_bound
from tensorkiln.runtime.memory import Memory
from tensorkiln.runtime.outputs import MOST_REMEMBERED, Layout, Outputs
from tensorkiln.runtime.workspace import Library, Workspace

if TYPE_CHECKING:
    from tensorkiln.runtime.guest import Guest, Image

_MOST_CHECKS_SHOWN = 3


class Caller:
    """Several threads may call it at once. They take turns if it has states or random numbers."""

    # Without it, Python would iterate by indexing with numbers.
    __iter__ = None

    def __init__(self, manifest: Manifest, code: Callable[[], Library | Image]) -> None:
        """`code` is asked whenever a call needs a new workspace."""
        self._code = code
        self._memory = Memory(manifest)
        self._idle: list[Workspace | Guest] = []
        self._describe(manifest)
        self._entries = {x.entry: self._entry(x) for x in manifest.functions if x.entry}

    def _entry(self, manifest: Manifest) -> Self:
        """It shares the code, the memory and the workspaces."""
        entry = object.__new__(type(self))
        vars(entry).update(vars(self), _entries={})
        entry._describe(manifest)
        return entry

    def _describe(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._dims = {dim.name: dim for dim in manifest.dims}
        self._dims_type = ctypes.c_int64 * len(manifest.dims)
        self._input_names = [port.name for port in manifest.inputs]
        self._output_names = [port.name for port in manifest.outputs]
        self._input_types = [(x.element_type.numpy, tuple(x.shape)) for x in manifest.inputs]
        self._outputs = Outputs(manifest)
        self._encodes = any(
            port.container or encoding.is_encoded(port.element_type) for port in manifest.ports
        )
        self._is_random = "seed" in manifest.context
        self._has_memory = self._is_random or bool(manifest.states)
        # By the shapes and types of the inputs: the sizes as C takes them, and the outputs.
        self._earlier_calls: dict[tuple[object, ...], tuple[bytes, list[Layout]]] = {}
        self._can_be_bound = can_be_bound(manifest)
        self._bound_calls: dict[Workspace | Guest, BoundCall] = {}
        forks.register(self, self._memory.lock, self._idle)

    def __getitem__(self, name: str) -> Self:
        """An entry point, which is called like a model and shares its states with the others."""
        if name not in self._entries:
            has = ", ".join(map(repr, self._entries)) or "none; call the model itself"
            raise InputError(f"there is no entry {name!r}", f"The model has {has}.")
        return cast(Self, self._entries[name])

    @property
    def entries(self) -> list[str]:
        """The names of the entry points. A model that is called itself has none."""
        return list(self._entries)

    @property
    def manifest(self) -> Manifest:
        """The interface, costs and files of the C, as its .json file states them."""
        return self._manifest

    @property
    def code(self) -> Library | Image:
        """The built code. The C compiler runs when this is first needed."""
        return self._code()

    @property
    def arena_bytes(self) -> int:
        return self._manifest.arena_bytes

    @property
    def weight_bytes(self) -> int:
        return self._manifest.weight_bytes

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the model's order."""
        if self._bound_calls and type(inputs) is dict and (outputs := self._run_bound(inputs)):
            return outputs
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            raise InputError("run takes a dict from name to array; call the model to pass arrays")
        if self._entries:
            raise self._has_entries()
        if [*inputs] == self._input_names:
            values = [*inputs.values()]
        else:
            arguments.check_names(inputs, self._manifest.inputs)
            values = [inputs[name] for name in self._input_names]
        return dict(zip(self._output_names, self._invoke(values)))  # noqa: B905

    def __call__(self, *inputs: Any) -> Any:
        """The output for inputs in the model's order, or a tuple if there are several."""
        if self._entries:
            raise self._has_entries()
        if len(inputs) != len(self._input_names):
            raise InputError(f"the model takes the inputs {self._input_names}, not {len(inputs)}")
        named = None
        if self._bound_calls:
            named = self._run_bound(dict(zip(self._input_names, inputs)))  # noqa: B905
        outputs = [*named.values()] if named else self._invoke(inputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    @property
    def state(self) -> dict[str, Array]:
        """A copy of each state as it is now, by the name of its input."""
        with self._memory.lock:
            return self._memory.contents(self._manifest.states)

    def reset(self, state: Mapping[str, Any] | None = None) -> None:
        """Start the states again: from these values, or else from the model's first ones.

        An entry leaves alone the states that it does not have.
        """
        if not isinstance(state, Mapping | None):
            raise InputError("reset takes a dict from the name of a state to an array")
        with self._memory.lock:
            own = [port.name for port in self._manifest.states]
            self._memory.reset({**self._memory.written(without=own), **(state or {})})

    def flush(self, *inputs: Any) -> Any:
        """End a stream with these inputs, of any length or none, and start a new one.

        Returns all of the output that is still to come, or a tuple if there are several.
        """
        if len(inputs) not in (0, len(self._input_names)):
            raise InputError(f"the model takes the inputs {self._input_names}, not {len(inputs)}")
        with self._memory.lock:
            outputs = streams.flush(self, dict(zip(self._input_names, inputs, strict=False)))
            self.reset()
        return outputs[self._output_names[0]] if len(outputs) == 1 else tuple(outputs.values())

    def seed(self, seed: int, counter: int = 0) -> None:
        """Start the random numbers again. A new model has the seed 0."""
        for number in (seed, counter):
            if not isinstance(number, int | np.integer) or not 0 <= number < 1 << 64:
                raise InputError(f"a seed or a counter must lie in 0..2**64-1, not {number!r}")
        with self._memory.lock:
            self._memory.seed, self._memory.counter = int(seed), int(counter)

    def _run_bound(self, inputs: Mapping[str, Any]) -> dict[str, Array] | None:
        try:
            workspace = self._idle.pop()
        except IndexError:
            return None
        try:
            call = self._bound_calls.get(workspace)
            return call.run(inputs) if call else None
        finally:
            self._idle.append(workspace)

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
            if status := workspace.run(dims, [*values, *outputs], self._manifest.entry):
                raise self._failure(status, {})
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
        if not is_repeatable or not isinstance(workspace, Workspace):
            return outputs
        if self._can_be_bound:
            if workspace not in self._bound_calls:
                self._bound_calls[workspace] = BoundCall(self._manifest, workspace)
        elif len(self._earlier_calls) < MOST_REMEMBERED:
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
        if status := workspace.run(dims, arrays + outputs, self._manifest.entry):
            raise self._failure(status, sizes)
        sizes = dict(zip(self._dims, dims[:], strict=True)) if dims else sizes
        if key is not None:
            self._outputs.remember(key, sizes)
        return outputs, sizes

    def _call_with_memory(
        self, workspace: Workspace | Guest, sizes: dict[str, int], arrays: list[Array]
    ) -> tuple[list[Array], dict[str, int]]:
        memory, entry = self._memory, self._manifest.entry
        with memory.lock:
            memory.add_sizes(entry, sizes)
            if self._is_random:
                workspace.context.seed, workspace.context.counter = memory.seed, memory.counter
            outputs, sizes = self._call(workspace, sizes, memory.buffers[entry] + arrays)
            memory.keep_sizes(entry, sizes)
            if self._is_random:
                memory.counter = workspace.context.counter
        return outputs, sizes

    def _has_entries(self) -> InputError:
        return InputError(
            f"the model has the entries {', '.join(self._entries)}",
            f"Call one of them, as in model[{self.entries[0]!r}](x).",
        )

    def _failure(self, status: int, sizes: Mapping[str, int]) -> InputError:
        """`sizes` are those before the call."""
        error = next(error for error in self._manifest.errors if error.code == status)
        shown = error.checks[:_MOST_CHECKS_SHOWN]
        more = ["and others"] * (len(error.checks) > len(shown))
        heading = error.meaning + ". The model requires:" * bool(shown)
        cause = "\n  ".join([heading, *shown, *more])
        growing = [x for x in self._manifest.dims if x.updated and error.name == "CAPACITY"]
        fill = ", ".join(f"{x.name} is {sizes[x.name]} of at most {x.max}" for x in growing)
        remedy = f"The cache may be full: {fill}. Call reset(), or compile with a wider range."
        return InputError(cause, remedy * bool(growing), bounds=map(Bound, error.bounds))
