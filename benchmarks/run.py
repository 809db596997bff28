"""Times Tensorkiln beside its peers, and writes a table, JSON and a chart.

python benchmarks/run.py [--suite NAME] [ROW ...]
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import platform
import statistics
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np

import tensorkiln as tk
import zoo
from suites import SUITES, Entry
from tensorkiln.codegen.schedules import Machine
from tensorkiln.lower import Bindings
from tensorkiln.options import Observer, Options
from tensorkiln.tools import peers
from tensorkiln.tools.bench.benchmark import OURS, benchmark
from tensorkiln.tools.bench.timing import time_interleaved
from tensorkiln.tools.samples import sample_inputs
from tensorkiln.tools.subject import Subject, built
from tensorkiln.tools.verify.verification import verify

TWIN = "float32"


@dataclass(frozen=True)
class Result:
    suite: str
    row: str
    milliseconds: dict[str, float]
    # The fastest peer's time over ours.
    ratio: float
    verified: bool
    problems: dict[str, str]
    compile_seconds: float
    reload_seconds: float
    arena_bytes: int
    weight_bytes: int
    # Against the twin, if there is one: the relative RMS error, and the share of its weights.
    twin: tuple[float, float] | None


def is_right(subject: Subject, inputs: dict[str, np.ndarray] | None, limit: float | None) -> bool:
    if limit is None:
        return verify(subject, inputs, "onnxruntime").passed
    got, want = subject.run(inputs), peers.make_peer("onnxruntime", subject.path, inputs)()
    return all(np.abs(got[name] - x).max() <= limit * np.abs(x).max() for name, x in want.items())


def beside_twin(
    subject: Subject, twin: zoo.Row, seconds: float
) -> tuple[dict[str, float], tuple[float, float]]:
    models = {OURS: subject.compiled, TWIN: tk.compile(twin.locate(), **twin.options)}
    inputs = sample_inputs(subject.compiled.manifest, subject.graph)
    calls = {name: functools.partial(model.run, inputs) for name, model in models.items()}
    got, want = (np.concatenate(list(call().values()), axis=None) for call in calls.values())
    error = float(np.linalg.norm(got - want) / np.linalg.norm(want))
    share = models[OURS].weight_bytes / models[TWIN].weight_bytes
    return time_interleaved(calls, seconds), (error, share)


def measure(suite: str, entry: Entry, seconds: float) -> Result:
    path = entry.row.locate()
    machine = Machine.of(entry.target, entry.threads, precision=entry.precision)
    options = Options("net", machine, Bindings(**entry.row.options))
    waits = []
    for _ in ("compile", "reload"):
        start = time.perf_counter()
        subject = Subject(path, options)
        built(subject.compiled, Observer())
        waits.append(time.perf_counter() - start)
    inputs = entry.inputs() if entry.inputs else None
    against = [name for name in entry.peers if peers.is_installed(name)]
    timings, twin = [], None
    if entry.twin:
        medians, twin = beside_twin(subject, entry.twin, seconds)
    else:
        timings = benchmark(subject, inputs, against, seconds=seconds).timings
        medians = {each.runtime: each.seconds for each in timings if each.seconds}
    times = {name: median * 1e3 for name, median in medians.items()}
    return Result(
        suite,
        entry.row.name,
        times,
        min(taken for name, taken in times.items() if name != OURS) / times[OURS],
        is_right(subject, inputs, entry.tolerance),
        {each.runtime: each.problem for each in timings if each.problem},
        *waits,
        subject.compiled.arena_bytes,
        subject.compiled.weight_bytes,
        twin,
    )


def print_row(result: Result, rivals: list[str]) -> None:
    times = (result.milliseconds.get(name) for name in (OURS, *rivals))
    cells = [result.row, *(f"{taken:.3g}" if taken else "" for taken in times)]
    cells += [
        f"{result.ratio:.2f}",
        f"{result.compile_seconds:.1f}",
        f"{result.reload_seconds:.2f}",
    ]
    cells += [f"{result.arena_bytes / 1e6:.3g}", "yes" if result.verified else "NO"]
    if result.twin:
        cells.append("error {:.1e}, weights {:.2f}".format(*result.twin))
    print(
        f"| {' | '.join(cells)} |", *(f"{a}: {b}" for a, b in result.problems.items()), flush=True
    )


def run_suite(suite: str, rows: list[str], seconds: float) -> list[Result]:
    rivals = list(dict.fromkeys(x for each in SUITES[suite] for x in each.peers or [TWIN]))
    columns = ["ms", *rivals, "ratio", "compile s", "reload s", "arena MB", "verified"]
    print(f"\n| {suite} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    results = []
    for entry in SUITES[suite]:
        if not rows or entry.row.name in rows:
            try:
                results.append(measure(suite, entry, seconds))
                print_row(results[-1], rivals)
            except zoo.UnavailableError as reason:
                print(f"| {entry.row.name} | skipped: {reason} |")
    if results:
        mean = statistics.geometric_mean(result.ratio for result in results)
        print(f"\nGeometric mean against the fastest peer: {mean:.2f}")
    return results


def draw(results: list[Result], path: Path) -> None:
    from matplotlib import rcParams
    from matplotlib.figure import Figure

    rcParams["svg.fonttype"] = "none"
    figure = Figure(figsize=(8, 0.42 * len(results) + 1.2), layout="constrained")
    axes = figure.subplots()
    rivals = dict.fromkeys(name for x in results for name in x.milliseconds if name != OURS)
    for number, peer in enumerate(rivals):
        rows = [(y, x.milliseconds) for y, x in enumerate(results) if peer in x.milliseconds]
        places = [y + (number - (len(rivals) - 1) / 2) * 0.28 for y, _ in rows]
        bars = axes.barh(places, [x[peer] / x[OURS] for _, x in rows], 0.26, label=peer)
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(results)), [result.row for result in results])
    axes.invert_yaxis()
    axes.set_xlabel("How many times as fast as the peer Tensorkiln is")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path, metadata={"Date": None})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW")
    parser.add_argument("--suite", choices=[*SUITES, "all"], default="main")
    parser.add_argument("--seconds", type=float, default=8.0, help="of timing, for each row")
    parser.add_argument("--output", type=Path, default=Path("build/bench"))
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    if arguments.suite == "avx2":
        # OpenVINO reads this once, so the suite needs a process of its own.
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
    everything = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TENSORKILN_CACHE"] = cache
        together = [name for name in SUITES if name != "avx2"]
        for suite in together if arguments.suite == "all" else [arguments.suite]:
            results = run_suite(suite, arguments.rows, arguments.seconds)
            document = {"machine": platform.machine(), "results": list(map(asdict, results))}
            (arguments.output / f"{suite}.json").write_text(json.dumps(document, indent=2) + "\n")
            if results:
                draw(results, arguments.output / f"{suite}.svg")
            everything += results
    return not all(result.verified for result in everything)


if __name__ == "__main__":
    try:
        raise SystemExit(main())
    except tk.Error as error:
        raise SystemExit(f"error: {error}") from None
