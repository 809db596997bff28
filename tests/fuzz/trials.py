"""Compiling graphs in a process of their own, and judging what comes out."""

import dataclasses
import faulthandler
import functools
import multiprocessing
import os
import re
import signal
import subprocess
import tempfile
import traceback
from pathlib import Path

import tensorkiln as tk
from fuzz.draft import is_close, peak, tolerance
from fuzz.graphs import Graph, Settings, model_of, smaller
from harness import onnx_runtime, run_testbench
from tensorkiln.codegen.plan import goals
from tensorkiln.codegen.plan.layout import lay_out
from tensorkiln.codegen.plan.ram import Effort, save_ram, stages
from tensorkiln.codegen.plan.ram.partition import _Planner
from tensorkiln.codegen.schedules import Machine, parallel
from tensorkiln.codegen.schedules.choices import Choices

_SECONDS_OF_CPU = 120


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`kind` is passed, refused, wrong or crashed."""

    graph: Graph
    kind: str
    detail: str = ""
    schedules: tuple = ()

    @property
    def is_fault(self):
        return self.kind in ("wrong", "crashed")


def judge(graphs):
    """A verdict on each graph. They are built together, and apart only if that fails."""
    outcome = _isolated(graphs)
    if outcome is None or isinstance(outcome, tuple):
        kind, detail = outcome or ("crashed", "the process was killed by a signal")
        if len(graphs) == 1:
            return [Verdict(graphs[0], kind, detail)]
        suspects = re.findall(r"g(\d+)_\w+", detail)
        named = [graph for graph in graphs if str(graph.seed) in suspects][:1]
        first = named or graphs[: len(graphs) // 2]
        verdicts = judge(first) + judge([x for x in graphs if all(x is not y for y in first)])
        if all(verdict.kind == "passed" for verdict in verdicts):
            verdicts[0] = Verdict(first[0], "crashed", f"only together with others: {detail}")
        return verdicts
    return [Verdict(graph, *found) for graph, found in zip(graphs, outcome, strict=True)]


def shrink(verdict):
    for graph in smaller(verdict.graph):
        if (found := judge([graph])[0]).kind == verdict.kind:
            return shrink(found)
    return verdict


def _isolated(graphs):
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=lambda: sender.send(_guarded(graphs)))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        return None
    finally:
        process.join()


def _guarded(graphs):
    faulthandler.disable()
    signal.setitimer(signal.ITIMER_VIRTUAL, _SECONDS_OF_CPU)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TENSORKILN_CACHE"] = folder
        try:
            return _compare(graphs, Path(folder))
        except tk.UnsupportedError as error:
            return "refused", str(error)
        except subprocess.CalledProcessError as error:
            return "crashed", (error.stderr + re.sub(".*: ok\n", "", error.stdout))[:1500]
        except Exception as error:
            return "crashed", "".join(traceback.format_exception(error, limit=-4))


def _contrary(machine_for, *arguments, **keywords):
    machine = machine_for(*arguments, **keywords)
    target = dataclasses.replace(machine.target, level1_bytes=512, level2_bytes=16384)
    return dataclasses.replace(machine, target=target, choices=Choices(rank=1))


def _longest_chains(planner, limit):
    parts, stop = [], len(planner._layers)
    while stop:
        spans = [span for span in planner._spans_until(stop) if planner.chain(span, False)]
        parts.insert(0, (spans[-1], True) if spans else (range(stop - 1, stop), False))
        stop = parts[0][0].start
    return parts


def _in_strips(fused, machine, goal):
    machine = dataclasses.replace(machine, frugal=True)
    yield goals.Attempt(save_ram(lay_out(fused, machine), Effort(1, 8, 0), 1 << 40), machine)


def _compare(graphs, folder):
    settings = Settings.of(graphs[0].seed)
    inputs = {name: array for graph in graphs for name, array in graph.inputs.items()}
    # The process is this trial's own, so nothing needs to be put back.
    parallel._LEAST_WORK = 0
    if settings.contrary:
        Machine.of = functools.partial(_contrary, Machine.of)
    if settings.strips:
        stages._STEPS_IN_A_PIXEL, _Planner.cheapest = 1, _longest_chains
        goals._attempts = _in_strips
    compiled = tk.compile(
        model_of(graphs, settings.opset),
        dims={name: bounds for graph in graphs for name, bounds in graph.dims.items()},
        target=settings.target,
        threads=settings.threads,
        exact=settings.exact,
    )
    if settings.sanitize:
        want = {name: graph.arrays[name] for graph in graphs for name in graph.outputs}
        limits = {name: tolerance(array) for name, array in want.items()}
        limits |= {name: peak(each) for graph in graphs for name, each in graph.limits.items()}
        run_testbench(compiled, inputs, want, folder / "bench", limits)
        return [("passed", "under sanitizers", _schedules(compiled, graph)) for graph in graphs]
    got = compiled.run(inputs)
    return [(*_against_oracles(x, got, settings.opset), _schedules(compiled, x)) for x in graphs]


def _schedules(compiled, graph):
    kernels = (x for x in compiled._manifest.kernels if f"g{graph.seed}_" in str(x.nodes))
    return tuple(kernel.schedule.split()[0] for kernel in kernels)


def _against_oracles(graph, got, opset):
    """The evaluator decides. ONNX Runtime lacks some types, and has faults that are known."""
    for name in graph.outputs:
        if not is_close(got[name], want := graph.arrays[name], limits=graph.limits.get(name)):
            detail = f"{name} is {got[name].shape} {got[name].ravel()[:8]}, not {want.shape} "
            return "wrong", f"{detail}{want.ravel()[:8]}; {_second_opinion(graph, got, opset)}"
    return "passed", _second_opinion(graph, got, opset)


def _second_opinion(graph, got, opset):
    if any(array.size == 0 for array in graph.arrays.values()):
        return "ONNX Runtime was not asked"
    try:
        theirs = onnx_runtime(model_of([graph], opset), graph.inputs)
    except Exception:
        return "ONNX Runtime refuses"
    same = all(is_close(got[name], theirs[name]) for name in theirs)
    return "ONNX Runtime agrees" if same else "ONNX Runtime differs"
