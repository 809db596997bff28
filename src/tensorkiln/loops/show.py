"""The loop IR as Python-like text, for dumps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from tensorkiln.loops import statements as ir
from tensorkiln.te import Dim, as_index
from tensorkiln.te.expr import Var
from tensorkiln.te.show import show as show_expr


class Names:
    """Gives each variable a name of its own: the first `i` stays `i`, and the next is `i_1`."""

    def __init__(self) -> None:
        self._given: dict[object, str] = {}
        self._counts: Counter[str] = Counter()
        self._taken: set[str] = set()

    def of(self, thing: object, wish: str) -> str:
        while thing not in self._given:
            name = f"{wish}_{self._counts[wish]}" if self._counts[wish] else wish
            self._counts[wish] += 1
            if name not in self._taken:
                self._taken.add(name)
                self._given[thing] = name
        return self._given[thing]

    def __call__(self, variable: Var) -> str:
        return self.of(variable, variable.name)


def show(block: ir.Block) -> str:
    return "".join(f"{line}\n" for line in _lines(block, Names(), {}))


def _lines(block: ir.Block, name: Names, shown: dict[ir.Kernel, int]) -> Iterator[str]:
    def text(value: Dim) -> str:
        return show_expr(as_index(value) if isinstance(value, int) else value, name)

    def suite(header: str, body: ir.Block, names: Names = name) -> Iterator[str]:
        yield f"{header}:"
        yield from (f"    {line}" for line in _lines(body, names, shown))

    for statement in block:
        match statement:
            case ir.Let(variable, value) | ir.Assign(variable, value):
                yield f"{name(variable)} = {text(value)}"
            case ir.Store(target, value):
                yield f"{text(target)} = {text(value)}"
            case ir.Prefetch(element, ahead):
                yield f"prefetch({text(element)}, {text(ahead)})"
            case ir.Check(condition, status, message):
                yield f"check({text(condition)}, {status.name}, {message!r})"
            case ir.Break():
                yield "break"
            case ir.For(axis, body, parallel):
                kind = "parallel" if parallel else "range"
                yield from suite(f"for {name(axis)} in {kind}({text(axis.extent)})", body)
            case ir.Forever(body):
                yield from suite("while True", body)
            case ir.If(condition, then, otherwise):
                yield from suite(f"if {text(condition)}", then)
                if otherwise:
                    yield from suite("else", otherwise)
            case ir.Kernel(body, schedule, nodes):
                yield from suite(f"kernel {schedule} {list(nodes)}", body, Names())
            case ir.Call(kernel, buffers, nodes):
                is_new, number = kernel not in shown, shown.setdefault(kernel, len(shown))
                header = f"kernel {number}, {kernel.schedule} {list(nodes)}"
                if is_new:
                    yield from suite(header, kernel.body, Names())
                else:
                    yield f"{header} on {[buffer.name for buffer in buffers.values()]}"
            case ir.Nest(axes, target, value, nodes):
                local = Names()
                ranges = ", ".join(f"{local(axis)} < {text(axis.extent)}" for axis in axes)
                yield f"# {list(nodes)}"
                yield f"for {ranges}:" if axes else "once:"
                yield f"    {show_expr(target, local)} = {show_expr(value, local)}"
