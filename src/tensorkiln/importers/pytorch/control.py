"""Higher-order operators: branches, loops, and the wrappers of autograd's modes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch import fx

from tensorkiln.importers.pytorch.tensors import as_value
from tensorkiln.importers.pytorch.values import (
    BOOL,
    INT64,
    Dims,
    Type,
    Value,
    building,
    op,
    refuse,
    reshape,
    tensor,
)

Run: TypeAlias = Callable[[fx.GraphModule, Sequence[Any]], list[Any]]


def translate(name: str, run: Run, args: Sequence[Any]) -> list[Any]:
    if name not in _OPERATORS:
        refuse("it has no translation")
    return _OPERATORS[name](run, *args)


def _flag(given: Any) -> Value:
    return reshape(tensor(given, BOOL), [])


def _loose(x: Value) -> tuple[Type, Dims]:
    return x.dtype, tuple(size if isinstance(size, int) else None for size in x.dims)


def _cond(
    run: Run, flag: Any, then: fx.GraphModule, otherwise: fx.GraphModule, operands: Sequence[Any]
) -> list[Any]:
    if not isinstance(flag, Value):
        return run(then if flag else otherwise, operands)

    def branch(module: fx.GraphModule) -> Any:
        return building.get().subgraph([], lambda: [as_value(x) for x in run(module, operands)])

    first, second = branch(then), branch(otherwise)
    return op.several("If", len(first.outputs), _flag(flag), then_branch=first, else_branch=second)


def _loop(
    trips: Any, start: Any, initial: Sequence[Value], step: Callable[..., Sequence[Value]]
) -> list[Value]:
    body = building.get().subgraph([(INT64, ()), (BOOL, ()), *map(_loose, initial)], step)
    trips = None if trips is None else tensor(trips, INT64)
    return op.several("Loop", len(body.outputs) - 1, trips, _flag(start), *initial, body=body)


def _while_loop(
    run: Run, test: fx.GraphModule, body: fx.GraphModule, carried: Any, others: Sequence[Any]
) -> list[Value]:
    def step(_trip: Value, _going: Value, *state: Value) -> list[Value]:
        following = [as_value(x) for x in run(body, [*state, *others])]
        return [_flag(run(test, [*following, *others])[0]), *following]

    initial = [as_value(x) for x in carried]
    return _loop(None, run(test, [*initial, *others])[0], initial, step)


def _scan(
    run: Run, body: fx.GraphModule, carried: Any, rows: Sequence[Value], others: Sequence[Any]
) -> list[Value]:
    def step(trip: Value, going: Value, *state: Value) -> list[Value]:
        return [going, *run(body, [*state, *(op.Gather(x, trip) for x in rows), *others])]

    return _loop(rows[0].size(0), True, carried, step)


_OPERATORS: dict[str, Callable[..., list[Any]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda run, body, rows, others: _scan(run, body, [], rows, others),
    "wrap_with_set_grad_enabled": lambda run, _enabled, body, *operands: run(body, operands),
    "wrap_with_autocast": lambda run, *args: run(args[4], args[5:]),
    "invoke_subgraph": lambda run, body, _name, *operands: run(body, operands),
}
