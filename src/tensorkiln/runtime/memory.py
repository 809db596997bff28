"""What a model remembers between calls: its states, their sizes, and its random counter."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tensorkiln.codegen.emit import Manifest, convention
from tensorkiln.codegen.emit.encoding import corner
from tensorkiln.codegen.emit.manifest import PortInfo
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime import arguments
from tensorkiln.runtime.workspace import aligned_bytes


class Memory:
    """Whoever reads or changes it holds `lock`."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._dims = {dim.name: dim for dim in manifest.dims}
        self._functions = {function.entry: function for function in manifest.functions}
        # By entry: the names of its states, and of their varying sizes.
        self._states = {x: [port.name for port in f.states] for x, f in self._functions.items()}
        self._names = {
            entry: [x for port in function.states for x in port.shape if isinstance(x, str)]
            for entry, function in self._functions.items()
        }
        self._with_struct = {x for x, each in self._functions.items() if convention.members(each)}
        self._recorded = [dim.name for dim in convention.member_dims(manifest)]
        self.lock = threading.RLock()
        self.seed = self.counter = 0
        self.reset({})

    def reset(self, values: Mapping[str, Any]) -> None:
        """A state that is not given takes its first value. Sizes are open until the next call."""
        manifest, sizes = self._manifest, dict[str, int]()
        ports = {port.name: port for port in manifest.states}
        if unknown := [name for name in values if name not in ports]:
            has = ", ".join(map(repr, ports)) or "none; compile it with states="
            raise InputError(f"there is no state {unknown[0]!r}", f"The model has {has}.")
        given = {name: arguments.as_array(value, ports[name]) for name, value in values.items()}
        for name, array in given.items():
            arguments.bind_sizes(array.shape, ports[name], self._dims, sizes)

        self._sizes, self._written = sizes, set(given)
        self._tensors = {x.name: manifest.first_value(x) for x in convention.pairs(manifest)}
        # Unless one of its members is given, the struct stays fresh and the C starts it.
        self._fresh = not any(ports[name].in_struct for name in given)
        struct = [self._new_struct()] if self._with_struct else []
        # What each entry is passed, in the order of its parameters.
        self.buffers = {
            entry: struct * (entry in self._with_struct)
            + [self._tensors[port.name] for port in convention.pairs(function)]
            for entry, function in self._functions.items()
        }
        for name, array in given.items():
            corner(self._tensors[name], array.shape)[...] = array

    def contents(self, states: Iterable[PortInfo]) -> dict[str, Array]:
        return {port.name: self._value(port).astype(port.model_type.numpy, "C") for port in states}

    def written(self, without: Collection[str] = ()) -> dict[str, Array]:
        """What `reset` needs to restore these contents, with the open sizes left open."""
        names = self._written.difference(without)
        return self.contents(port for port in self._manifest.states if port.name in names)

    def add_sizes(self, entry: str, sizes: dict[str, int]) -> None:
        """Add the states' sizes to the inputs'. A size that is still open takes its minimum."""
        for name in self._names[entry]:
            if (size := self._sizes.get(name)) is None:
                size = sizes.setdefault(name, self._dims[name].min)
                if name in self._recorded and not self._fresh:
                    self._struct["dims"][self._recorded.index(name)] = size
            elif sizes.setdefault(name, size) != size:
                raise InputError(
                    f"{name} is {sizes[name]} in the inputs, but {size} in the model's state",
                    "Call reset() to start again.",
                )

    def keep_sizes(self, entry: str, sizes: Mapping[str, int]) -> None:
        """Note a call that has succeeded."""
        for name in self._names[entry]:
            self._sizes[name] = sizes[name]
        self._written.update(self._states[entry])
        self._fresh &= entry not in self._with_struct

    def _new_struct(self) -> Array:
        manifest = self._manifest
        layout = convention.state_struct(manifest)
        struct = aligned_bytes(layout.itemsize, manifest.arena_align)
        self._struct = struct.view(layout).reshape(())
        self._struct["started"] = not self._fresh
        if not self._fresh:
            self._struct["dims"] = [self._sizes.get(x, convention.OPEN) for x in self._recorded]
        for port in convention.members(manifest):
            tensor = self._struct[port.c_name][: port.capacity]
            self._tensors[port.name] = tensor.reshape(manifest.largest_shape(port))
            if port.first and not self._fresh:
                self._tensors[port.name][...] = manifest.first_value(port)
        return struct

    def _value(self, port: PortInfo) -> Array:
        unwritten = port.in_struct and self._fresh
        tensor = self._manifest.first_value(port) if unwritten else self._tensors[port.name]
        sizes = {name: dim.min for name, dim in self._dims.items()} | self._sizes
        return corner(tensor, [n if isinstance(n, int) else sizes[n] for n in port.shape])
