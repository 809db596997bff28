"""A user's own operators and schedules."""

from __future__ import annotations

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from tensorkiln import te
from tensorkiln.codegen.schedules import Machine
from tensorkiln.errors import Error, ModelError
from tensorkiln.graph.reference import register
from tensorkiln.loops import Builder
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import Nest, statements, tensors_written
from tensorkiln.lower import ops
from tensorkiln.lower.flow import Region
from tensorkiln.lower.model import finish
from tensorkiln.te import Size, Tensor
from tensorkiln.te.tensor import Compute, Placeholder
from tensorkiln.te.traverse import loads

Function = TypeVar("Function", bound=Callable[..., Any])
Schedule = TypeVar("Schedule", bound=Callable[[Builder, Nest, Machine], object])


def operator(
    domain: str, name: str, *, reference: Callable[..., Any] | None = None, since: int = 1
) -> Callable[[Function], Function]:
    """Define an operator by a function from tensors and keyword attributes to tensors.

    `reference` is the same function on NumPy arrays, for `evaluate` and `verify`.
    """
    domain = "" if domain == "ai.onnx" else domain

    def define(function: Function) -> Function:
        @functools.wraps(function)
        def checked(*inputs: Any, **attributes: Any) -> Any:
            with _blaming(function):
                results = function(*inputs, **attributes)
            for result in results if isinstance(results, tuple | list) else [results]:
                if not isinstance(result, Tensor):
                    kind = type(result).__name__
                    raise ModelError(f"{function.__name__} must return tensors, not {kind}")
            return results

        ops.operator(domain, name, since=since)(checked)
        if reference is not None:
            register(domain, name, _with_defaults(reference, function))
        return function

    return define


def _with_defaults(reference: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """An attribute that a node leaves out has the operator's default in the reference too."""
    try:
        accepted = inspect.signature(reference).parameters
    except ValueError:
        return reference
    defaults = {
        name: each.default
        for name, each in inspect.signature(function).parameters.items()
        if each.kind is each.KEYWORD_ONLY and each.default is not each.empty and name in accepted
    }
    return functools.partial(reference, **defaults)


def schedule(tensor: Tensor) -> Callable[[Schedule], Schedule]:
    """Let `function(code, nest, machine)` write the loops that compute a tensor.

    The nest is the tensor's own after fusion, so it includes what was inlined into it.
    """
    if not isinstance(tensor, Compute):
        raise ModelError(f"only a tensor from te.compute has loops to schedule, not {tensor}")

    def attach(function: Schedule) -> Schedule:
        def checked(code: Builder, nest: Nest, machine: Machine) -> None:
            with _blaming(function), code.collecting() as body:
                function(code, nest, machine)
            if nest.target.tensor not in tensors_written(body):
                raise ModelError(f"the schedule {function.__name__} never stores its result")
            code.add(*body)

        tensor.schedule = checked
        return function

    return attach


def program_of(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor] | Mapping[str, Tensor]
) -> Program:
    """The program that computes `outputs` from placeholders, with no graph."""
    if not all(type(tensor) is Placeholder for tensor in inputs):
        raise ModelError("each input must come from te.placeholder")
    if len({tensor.name for tensor in inputs}) < len(inputs):
        raise ModelError("two inputs have one name", "Give each its own, with name=.")
    results = list(outputs.values() if isinstance(outputs, Mapping) else outputs)
    if not results or not all(isinstance(tensor, Tensor) for tensor in results):
        raise ModelError("the outputs must be one or more tensors")
    numbered = [f"output{number}" for number in range(len(results))]
    names = outputs if isinstance(outputs, Mapping) else numbered if results[1:] else ["output"]
    named = [(name, result, ()) for name, result in zip(names, results, strict=True)]
    program = finish(Region(), inputs, named)

    expressions = [expr for each in statements(program.body) for expr in each.expressions]
    known = {port.tensor for port in program.ports}
    for load in loads(*expressions):
        if type(load.tensor) is Placeholder and load.tensor not in known:
            raise ModelError(f"the outputs read {load.tensor}, which is not among the inputs")
    for size in (size for tensor in inputs for size in tensor.shape):
        if not isinstance(size, int | Size):
            raise ModelError(f"an input's size is a number or a te.Size, not {te.as_index(size)}")
    return program


@contextmanager
def _blaming(function: Callable[..., Any]) -> Iterator[None]:
    """A mistake in a user's function is reported by its line there."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[2:]
        own = [frame for frame in frames if frame.filename == frames[0].filename]
        place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        raise ModelError(
            f"{function.__name__} failed{place}: {type(error).__name__}: {error}"
        ) from error
