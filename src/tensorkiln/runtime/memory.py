"""What a model remembers between calls: its states, their sizes, and its random counter."""

from __future__ import annotations

import threading
from collections.abc import Mapping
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
        self._names = [x for port in manifest.states for x in port.shape if isinstance(x, str)]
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

        self._sizes, self._given = sizes, set(given)
        self._was_called = False
        self._tensors = {x.name: manifest.first_value(x) for x in convention.pairs(manifest)}
        # What a call is passed, in the order of its parameters.
        self.buffers = list(self._tensors.values())
        # Unless one of its members is given, the struct stays fresh and the C starts it.
        self._fresh = not any(ports[name].in_struct for name in given)
        if convention.members(manifest):
            self.buffers.insert(0, self._new_struct())
        for name, array in given.items():
            corner(self._tensors[name], array.shape)[...] = array

    def contents(self) -> dict[str, Array]:
        return {port.name: self._value(port).copy() for port in self._manifest.states}

    def written(self) -> dict[str, Array]:
        """What `reset` needs to restore these contents, with the open sizes left open."""
        values = self.contents()
        return values if self._was_called else {name: values[name] for name in self._given}

    def add_sizes(self, sizes: dict[str, int]) -> None:
        """Add the states' sizes to the inputs'. A size that is still open takes its minimum."""
        for name, size in self._sizes.items():
            if sizes.setdefault(name, size) != size:
                raise InputError(
                    f"{name} is {sizes[name]} in the inputs, but {size} in the model's state",
                    "Call reset() to start again.",
                )
        for name in self._names:
            sizes.setdefault(name, self._dims[name].min)
        if not self._fresh and not self._was_called:
            recorded = convention.member_dims(self._manifest)
            self._struct["dims"] = [sizes[dim.name] for dim in recorded]

    def keep_sizes(self, sizes: Mapping[str, int]) -> None:
        """Note a call that has succeeded."""
        self._sizes = {name: sizes[name] for name in self._names}
        self._fresh, self._was_called = False, True

    def _new_struct(self) -> Array:
        manifest = self._manifest
        layout = convention.state_struct(manifest)
        struct = aligned_bytes(layout.itemsize, manifest.arena_align)
        self._struct = struct.view(layout).reshape(())
        self._struct["started"] = not self._fresh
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
