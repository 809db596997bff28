"""What `forward` leaves in a module's attributes, which `torch.export` would forget.

A tensor that a call reads and then replaces is a state, and is traced as a buffer. Any other change
must make no difference to the next call.
"""

from __future__ import annotations

import copy
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from tensorkiln.errors import UnsupportedError

# PyTorch's own bookkeeping, which changes because tracing swaps the weights.
_IGNORED = {*vars(torch.nn.Module()), "_flat_weights", "_flat_weight_refs"}
_DEEPEST = 6
# Starts the name of a buffer that stands in for an attribute.
_STAND_IN = "_tensorkiln_state_"


def state_name(buffer: str) -> str:
    return buffer.removeprefix(_STAND_IN)


@dataclass(frozen=True)
class _Slot:
    value: Any
    assign: Callable[[Any], None]


class _Snapshot:
    """Every value that can be reached from a module's attributes, by its path."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.slots: dict[str, _Slot] = {}
        self._containers: dict[int, tuple[Any, Any]] = {}
        for path, module in root.named_modules():
            for members in (vars(module), module._buffers):
                self._attributes(f"{path}." if path else "", members, 0)

    def _remember(self, container: Any) -> bool:
        is_new = id(container) not in self._containers
        self._containers.setdefault(id(container), (container, copy.copy(container)))
        return is_new

    def _attributes(self, prefix: str, members: dict[str, Any], depth: int) -> None:
        if self._remember(members):
            for name in members.keys() - _IGNORED:
                if not name.startswith(_STAND_IN):
                    self._member(f"{prefix}{name}", members, name, depth)

    def _member(self, path: str, container: Any, key: Any, depth: int) -> None:
        self._visit(path, lambda: container[key], lambda x: container.__setitem__(key, x), depth)

    def _visit(
        self, path: str, read: Callable[[], Any], assign: Callable[[Any], None], depth: int
    ) -> None:
        value = read()
        if depth == _DEEPEST:
            return
        if isinstance(value, tuple):
            for index in range(len(value)):
                self._visit(f"{path}[{index}]", *_item(read, assign, index), depth + 1)
        elif isinstance(value, dict | list | deque):
            keys = value if isinstance(value, dict) else range(len(value))
            for key in keys if self._remember(value) else ():
                self._member(f"{path}[{key!r}]", value, key, depth + 1)
        elif _is_record(value):
            self._attributes(f"{path}.", vars(value), depth + 1)
        else:
            self.slots[path] = _Slot(value, assign)

    def changes(self, later: _Snapshot) -> set[str]:
        kept = self.slots.keys() & later.slots.keys()
        differing = {x for x in kept if not _is_same(self.slots[x].value, later.slots[x].value)}
        return differing | (self.slots.keys() ^ later.slots.keys())

    def restore(self) -> None:
        for container, before in self._containers.values():
            if len(container) != len(before) or any(
                now is not then for now, then in zip(_items(container), _items(before), strict=True)
            ):
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(before)


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _item(
    read: Callable[[], Any], assign: Callable[[Any], None], index: int
) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """Reading and replacing one item of a tuple."""

    def replace(item: Any) -> None:
        old = read()
        assign(getattr(old, "_make", type(old))([*old[:index], item, *old[index + 1 :]]))

    return lambda: read()[index], replace


def _is_record(value: object) -> bool:
    """An object of the user's, such as a cache, rather than a logger, a function or a tensor."""
    is_library = type(value).__module__.partition(".")[0] in {*sys.stdlib_module_names, "torch"}
    if isinstance(value, torch.nn.Module | torch.Tensor | type) or not hasattr(value, "__dict__"):
        return False
    return isinstance(value, SimpleNamespace) or not is_library


def _is_same(old: object, new: object) -> bool:
    is_plain = isinstance(old, int | float | str | torch.SymInt | torch.dtype | torch.device)
    return old is new or (is_plain and repr(old) == repr(new))


class Attributes:
    """Watches the traces of one module, and keeps the module as it was."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._first = {path: slot.value for path, slot in _Snapshot(module).slots.items()}
        self._buffers = dict(module.named_buffers(remove_duplicate=False))
        self._states: list[str] = []
        # What the last trace changed, other than the states.
        self.changed: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Buffers are put back before a trace ends, so hooks look at them."""
        before, inner, changed = _Snapshot(self._module), [], set()

        def enter(module: torch.nn.Module, _args: Any) -> None:
            inner.append(_Snapshot(module))

        def leave(module: torch.nn.Module, _args: Any, _result: Any) -> None:
            changed.update(inner.pop().changes(_Snapshot(module)))

        try:
            with (
                self._module.register_forward_pre_hook(enter, prepend=True),
                self._module.register_forward_hook(leave),
            ):
                yield
            self.changed = (changed | before.changes(_Snapshot(self._module))) - {*self._states}
        finally:
            before.restore()

    def find_states(self, program: ExportedProgram, written: set[str]) -> bool:
        """Whether the trace shows new states. `written` names the inputs changed in place."""
        stored = {**program.state_dict, **program.constants}
        nodes = program.graph.find_nodes(op="placeholder")
        read = [
            (spec, stored[spec.target])
            for node, spec in zip(nodes, program.graph_signature.input_specs, strict=True)
            if node.users and spec.target and isinstance(stored.get(spec.target), torch.Tensor)
        ]
        # An attribute may share a parameter's memory without being read, as under spectral_norm.
        found = [
            path
            for path, first in sorted(self._first.items())
            if isinstance(first, torch.Tensor) and path not in self._states
            for spec, tensor in read
            if spec.kind
            == (InputKind.BUFFER if path in self._buffers else InputKind.CONSTANT_TENSOR)
            if (path in self.changed or spec.target in written) and tensor.is_set_to(first)
        ]
        self._states += dict.fromkeys(found)
        if found and isinstance(self._module, torch.fx.GraphModule):
            self.refuse(found)
        return bool(found)

    @contextmanager
    def states_as_buffers(self) -> Iterator[None]:
        names = {
            path: _STAND_IN + re.sub(r"\W+", "_", path).strip("_")
            for path in self._states
            if path not in self._buffers
        }
        homes: dict[str, Any] = {}

        def read(module: torch.nn.Module, _args: Any) -> None:
            # The call gets copies, so that a result that is the old state stays so.
            slots = _Snapshot(module).slots
            for path in self._states:
                homes[path] = module._buffers[names[path]] if path in names else slots[path].value
                slots[path].assign(homes[path].clone())

        def write(module: torch.nn.Module, _args: Any, _result: Any) -> None:
            slots = _Snapshot(module).slots
            for path, home in homes.items():
                new = slots[path].value if path in slots else None
                if not torch.is_tensor(new) or (new.dtype, new.shape) != (home.dtype, home.shape):
                    raise UnsupportedError(
                        f"`self.{path}` is a state, and `forward` changes its shape or its type",
                        "Pass it in and return it instead, and pair the two with states=.",
                    )
                home.copy_(new)

        with ExitStack() as stack:
            for path, name in names.items():
                self._module.register_buffer(name, self._first[path].detach().clone())
                stack.callback(delattr, self._module, name)
            if self._states:
                stack.enter_context(self._module.register_forward_pre_hook(read, prepend=True))
                stack.enter_context(self._module.register_forward_hook(write))
            yield

    @contextmanager
    def after_a_call(self) -> Iterator[None]:
        """Within this, a trace is of the second call, and the first has other inputs."""
        between: list[_Snapshot] = []

        def call_first(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
            slots = _Snapshot(module).slots
            kept = {path: slots[path].value for path in {*self._buffers, *self._states}}
            for path, value in kept.items():
                slots[path].assign(value.clone())
            args, kwargs = pytree.tree_map_only(torch.Tensor, lambda x: x.flip([]), (args, kwargs))
            module.forward(*args, **kwargs)
            slots = _Snapshot(module).slots
            for path in kept.keys() - self.changed:
                slots[path].assign(kept[path])
            between.append(_Snapshot(module))

        def compare(module: torch.nn.Module, _args: Any, _result: Any) -> None:
            first, second = between[0], _Snapshot(module)
            moving = [
                path
                for path in first.changes(second)
                if not all(_is_tensor(each, path) for each in (first, second))
            ]
            if moving:
                self.refuse(moving)

        with (
            self._module.register_forward_pre_hook(call_first, with_kwargs=True),
            self._module.register_forward_hook(compare),
        ):
            yield

    def refuse(self, paths: list[str]) -> NoReturn:
        names = ", ".join(f"`self.{path}`" for path in sorted(paths))
        raise UnsupportedError(
            f"`forward` changes {names}, so one call may depend on the one before",
            "Keep a state in a tensor that has its first value before the first call.",
        )


def _is_tensor(snapshot: _Snapshot, path: str) -> bool:
    return path in snapshot.slots and isinstance(snapshot.slots[path].value, torch.Tensor)
