"""Streaming a whole model: its inputs, checks and outputs, and the program for one call."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping

import numpy as np
import onnx_ir as ir

from tensorkiln import te
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph.naming import describe, dimension_name, node_name
from tensorkiln.loops.builder import Result
from tensorkiln.loops.program import Port, Program
from tensorkiln.loops.statements import Assign, Check, For, If, Nest, tensors_written
from tensorkiln.lower.bindings import Bindings, size_of
from tensorkiln.lower.flow import Region
from tensorkiln.lower.flow.region import Scope
from tensorkiln.lower.model import finish
from tensorkiln.lower.ops.reductions import reduced
from tensorkiln.lower.streaming.blocks import Blocks
from tensorkiln.lower.streaming.clock import Clock
from tensorkiln.lower.streaming.memory import Members, Plan, plan_memory
from tensorkiln.lower.streaming.positions import NotStreamableError, Rhythm
from tensorkiln.lower.streaming.signals import Dependence, Signals
from tensorkiln.lower.streaming.stages import Stage, Stages
from tensorkiln.lower.streaming.timing import Timing
from tensorkiln.lower.streaming.whole import is_about, lengths, lower_whole
from tensorkiln.stream import Stream, StreamOutput
from tensorkiln.te import Axis, Dim, Size, Tensor
from tensorkiln.te.checks import LARGEST_SIZE
from tensorkiln.te.expr import Load, Reduce
from tensorkiln.te.tensor import Compute


def streamed(
    model: ir.Model,
    bindings: Bindings,
    note: Callable[[str], None],
    exact: bool = False,
    entry: str = "",
) -> Program:
    """Like `lower`, for one block. Its states are named for its `entry`, so that none is shared."""
    dimension, block = _block(model.graph, bindings)
    whole = lower_whole(model, bindings, dimension, note, exact)
    length = _length(whole, dimension)
    nodes = {str(describe(node)): node_name(node) for node in model.graph.all_nodes()}
    dependence = Dependence(whole, length, nodes)
    program = _first_that_streams(whole, dependence, block, f"{entry}_" if entry else "")
    assert program.stream
    if (multiple := program.stream.multiple) > 1:
        rest = program.stream.remainder
        note(f"a signal's length must leave {rest} when it is divided by {multiple}")
    for name, output in program.stream.outputs.items():
        if output.delay:
            note(f"the model looks ahead, so {name!r} has a delay of {output.delay}")
    return program


def _first_that_streams(whole: Program, dependence: Dependence, block: Dim, prefix: str) -> Program:
    *others, last = (Signals(dependence, each) for each in lengths(whole, dependence.length))
    for signals in others:
        with contextlib.suppress(NotStreamableError):
            return _Stream(whole, signals, block, prefix).program()
    return _Stream(whole, last, block, prefix).program()


def _block(graph: ir.Graph, bindings: Bindings) -> tuple[str, Dim]:
    if not isinstance(bindings.stream, Mapping) or len(bindings.stream) != 1:
        raise ModelError("a stream has one time dimension", "Give it as in --stream t=64.")
    ((dimension, extent),) = bindings.stream.items()
    block = size_of(dimension, extent)
    if te.lower(block) < 1:
        raise ModelError(f"a block of {dimension} must have at least 1 step")
    if dimension in bindings.dims:
        raise ModelError(f"{dimension} is streamed, so it cannot be given a size as well")
    # A size that varies and has no name goes by its place, as it does in messages.
    for value in graph.inputs:
        shape = list(value.shape or ())
        for axis, size in enumerate(shape):
            is_open = size < 0 if isinstance(size, int) else not dimension_name(size)
            if is_open and dimension == f"{value.name}_dim{axis}":
                value.shape = ir.Shape([*shape[:axis], dimension, *shape[axis + 1 :]])
    return dimension, block


def _length(whole: Program, dimension: str) -> Size:
    if whole.states:
        raise UnsupportedError(
            f"a model with states cannot be streamed, and this one has {whole.states[0].name!r}",
            "It takes blocks already: compile it with --dim in place of --stream.",
        )
    if others := [size.name for size in whole.input_dims if size.name != dimension]:
        raise UnsupportedError(
            f"only the time dimension of a stream may vary, and {others[0]} does",
            "Give it one size.",
        )
    for port in (*whole.inputs, *whole.outputs):
        if port.container or port.packed or port.dtype.is_string:
            raise UnsupportedError(f"a stream takes and gives plain numbers, unlike {port.name!r}")
    for port in whole.inputs:
        if sum(isinstance(size, Size) for size in port.shape) > 1:
            raise UnsupportedError(
                f"the input {port.name!r} has {dimension} twice, so it cannot come in blocks",
                "If it is a mask, let the model compute it from the positions.",
            )
    if whole.context:
        raise UnsupportedError("a model that draws random numbers cannot be streamed")
    if not whole.input_dims:
        raise ModelError(f"{dimension} is a dimension only of inputs that are made constant")
    return whole.input_dims[0]


class _Stream:
    def __init__(self, whole: Program, signals: Signals, block: Dim, prefix: str) -> None:
        self._whole, self._signals, self._block = whole, signals, block
        self._dependence, self._stages = signals.dependence, Stages(signals)
        self._region = Region()
        self._members = Members(prefix, [port.name for port in whole.ports])
        self._outputs = {
            port.name: self._output(port)
            for port in whole.outputs
            if self._dependence.varies(port.tensor)
        }
        if not self._outputs:
            raise ModelError(f"no output depends on {self._dependence.length.name}")
        length = self._dependence.length
        checks = (x for x in whole.body if isinstance(x, Check) and not is_about(x, length))
        self._checks = {x: self._checked(x) for x in checks if not self._dependence.is_timeless(x)}

    def _result(self, port: Port) -> Tensor:
        for nest in self._whole.body:
            if isinstance(nest, Nest) and nest.target.tensor is port.tensor:
                return Compute(nest.axes, nest.value, port.name)
        return te.full(port.tensor.shape, 0, port.dtype)

    def _output(self, port: Port) -> Stage:
        result = self._result(port)
        origin, own = self._signals.origin(result), f"the output {port.name!r}"
        return self._stages.bounded(result, 0, self._dependence.labels.get(origin, own))

    def _checked(self, check: Check) -> Stage:
        """What must hold of all steps is checked for those of each block."""
        valid = check.condition.tensor if isinstance(check.condition, Load) else None
        total = valid.body if isinstance(valid, Compute) else None
        if valid is None or not isinstance(total, Reduce) or total.op != "and":
            raise NotStreamableError(f"only the whole signal can pass the check of {check.message}")
        each = Compute(total.axes, total.body, valid.name)
        return self._stages.bounded(each, True, self._dependence.labels.get(valid, ""))

    def program(self) -> Program:
        region, order = self._region, self._stages.order
        grain = self._block if isinstance(self._block, int) else 1
        timing = Timing(self._signals, order, [*self._outputs.values()], grain)
        grain = math.gcd(grain, timing.period)
        clock = Clock(self._members, timing.period, timing.reach, self._block, grain)
        fastest = max(progress.rate.numerator for progress in timing.progress.values())
        if 2 * clock.horizon * fastest > LARGEST_SIZE:
            raise UnsupportedError("a call's steps would not fit 32 bits", "Use smaller blocks.")
        plan = plan_memory(self._members, self._signals, order, timing, self._block)
        inputs = self._inputs()

        self._write_timeless_work()
        moment = clock.present(region)
        self._write_run_up(plan, clock)
        blocks = Blocks(region, plan, moment, order)
        made = blocks.write({port.tensor: tensor for port, tensor in inputs.items()})
        for check, stage in self._checks.items():
            (each,) = map(made.__getitem__, stage.results)
            valid = reduced(te.all, each, range(each.rank))[[0] * each.rank]
            region.add(dataclasses.replace(check, condition=region.value(valid)))
        results = {port.name: self._result(port) for port in self._whole.outputs}
        results |= {name: made[next(iter(x.results))] for name, x in self._outputs.items()}
        outputs = [(name, result, ()) for name, result in results.items()]
        program = finish(region, [*inputs.values()], outputs, self._members.ports)
        blocks.commit()
        clock.advance(region, moment)
        stream = self._description(timing, clock)
        floating = self._whole.float_nodes
        return dataclasses.replace(program, body=region.block, stream=stream, float_nodes=floating)

    def _inputs(self) -> dict[Port, Tensor]:
        def block_of(whole: Tensor) -> Tensor:
            shape = [self._block if isinstance(size, Size) else size for size in whole.shape]
            return te.placeholder(shape, whole.dtype, whole.name)

        timed = self._dependence.inputs
        return {
            x: block_of(x.tensor) if x.tensor in timed else x.tensor for x in self._whole.inputs
        }

    def _write_timeless_work(self) -> None:
        """What depends on no signal is done as in the whole model, but for writing outputs."""
        outputs, sizes = {port.tensor for port in self._whole.outputs}, self._whole.output_dims
        for statement in filter(self._dependence.is_timeless, self._whole.body):
            written = tensors_written([statement])
            reports = isinstance(statement, Assign) and statement.variable in sizes
            if outputs.isdisjoint(written) and not reports:
                self._region.add(statement)
                made = (x.procedure if isinstance(x, Result) else x for x in written)
                self._region.scope.written.update(made)

    def _write_run_up(self, plan: Plan, clock: Clock) -> None:
        """The first call computes the steps that a model makes of its padding alone."""
        timing, region = plan.timing, self._region
        early = (x for x in self._stages.order if timing.progress[x].after(0) > 0)
        if not (stages := [stage for stage in early if stage not in timing.prefix]):
            return
        start = min(int(timing.progress[stage].time_of(np.array(0))) for stage in stages) - 1
        rounds = Axis("round", -(start // te.upper(self._block)))
        with region.inside(Scope()) as scope:
            done = region.define("round", rounds, 0, rounds.hi)
            blocks = Blocks(region, plan, clock.earlier(region, rounds.extent - done), stages)
            blocks.write({})
            blocks.commit()
        region.add(If(te.equal(clock.position[()], 0), (For(rounds, tuple(scope.statements)),)))

    def _description(self, timing: Timing, clock: Clock) -> Stream:
        length = self._signals.length

        def output(stage: Stage) -> StreamOutput:
            progress, size = timing.progress[stage], te.as_index(stage.time.extent - 1)
            rhythm = Rhythm.of([size], length.speed)
            growth, (start, _) = int(progress.rate * rhythm.period), rhythm.samples
            steps = range(start, start + rhythm.period, length.multiple)
            sizes = [length.size_at(size, n) - start // rhythm.period * growth for n in steps]
            p, q = progress.rate.as_integer_ratio()
            (axis,) = stage.results.values()
            return StreamOutput(axis, -progress.after(0), sizes, growth, [p, q], -progress.lag % q)

        return Stream(
            length.count.name,
            length.multiple,
            length.remainder,
            clock.horizon,
            clock.position.name,
            clock.end.name,
            {x.name: self._signals.time_axes(x)[0] for x in self._dependence.inputs},
            {name: output(stage) for name, stage in self._outputs.items()},
        )
