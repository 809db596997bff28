"""What a model remembers between calls: its states, their sizes, and its random counter."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.emit.encoding import corner
from tensorkiln.codegen.emit.manifest import PortInfo
from tensorkiln.dtypes import Array
from tensorkiln.errors import InputError
from tensorkiln.runtime import arguments


class Memory:
    """Whoever reads or changes it holds `lock`."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._dims = {dim.name: dim for dim in manifest.dims}
        self._names = [x for port in manifest.states for x in port.shape if isinstance(x, str)]
        self.lock = threading.Lock()
        self.seed = self.counter = 0
        self.reset({})

    def reset(self, values: Mapping[str, Any]) -> None:
        """A state that is not given is zeros. Its sizes are open until the next call."""
        ports, sizes = self._manifest.states, dict[str, int]()
        names = [port.name for port in ports]
        if unknown := [name for name in values if name not in names]:
            has = ", ".join(map(repr, names)) or "none; compile it with states="
            raise InputError(f"there is no state {unknown[0]!r}. The model has {has}.")
        buffers = [np.zeros(self._manifest.largest_shape(x), x.element_type.numpy) for x in ports]
        for port, buffer in zip(ports, buffers, strict=True):
            if port.name in values:
                array = arguments.as_array(values[port.name], port)
                arguments.bind_sizes(array.shape, port, self._dims, sizes)
                self._corner(buffer, port, sizes)[...] = array
        self.buffers, self._sizes = buffers, sizes

    def contents(self) -> dict[str, Array]:
        pairs = zip(self._manifest.states, self.buffers, strict=True)
        return {port.name: self._corner(x, port, self._sizes).copy() for port, x in pairs}

    def add_sizes(self, sizes: dict[str, int]) -> None:
        """Complete the inputs' sizes with those of the states. One that is open is the least."""
        for name, size in self._sizes.items():
            if sizes.setdefault(name, size) != size:
                raise InputError(
                    f"{name} is {sizes[name]} in the inputs, but {size} in the model's state. "
                    "Call reset() to start again."
                )
        for name in self._names:
            sizes.setdefault(name, self._dims[name].min)

    def keep_sizes(self, sizes: Mapping[str, int]) -> None:
        self._sizes = {name: sizes[name] for name in self._names}

    def _corner(self, buffer: Array, port: PortInfo, sizes: Mapping[str, int]) -> Array:
        shape = [n if isinstance(n, int) else sizes.get(n, self._dims[n].min) for n in port.shape]
        return corner(buffer, shape)
