"""Times Tensorkiln beside its peers, and writes a table, JSON and a chart.

python benchmarks/run.py [--suite main|threads|speech-and-text|int8|int8-large|unseen|all] [ROW ...]
"""

from __future__ import annotations

import argparse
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
from tensorkiln.tools.subject import Subject, built
from tensorkiln.tools.verify.verification import verify

PEERS = ("onnxruntime", "openvino", "ncnn")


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


def is_right(subject: Subject, inputs: dict[str, np.ndarray] | None, limit: float | None) -> bool:
    if limit is None:
        return verify(subject, inputs, "onnxruntime").passed
    got, want = subject.run(inputs), peers.make_peer("onnxruntime", subject.path, inputs)()
    return all(np.abs(got[name] - x).max() <= limit * np.abs(x).max() for name, x in want.items())


def measure(suite: str, entry: Entry, seconds: float) -> Result:
    path, machine = entry.row.locate(), Machine.of("native", entry.threads, exact=False)
    options = Options("net", machine, Bindings(**entry.row.options))
    waits = []
    for _ in ("compile", "reload"):
        start = time.perf_counter()
        subject = Subject(path, options)
        built(subject.compiled, Observer())
        waits.append(time.perf_counter() - start)
    inputs = entry.inputs() if entry.inputs else None
    against = [name for name in entry.peers if peers.is_installed(name)]
    timings = benchmark(subject, inputs, against, seconds=seconds).timings
    times = {each.runtime: each.seconds * 1e3 for each in timings if each.seconds}
    return Result(
        suite,
        entry.row.name,
        times,
        min(taken for name, taken in times.items() if name != OURS) / times[OURS],
        is_right(subject, inputs, entry.tolerance),
        {each.runtime: each.problem for each in timings if each.problem},
        *waits,
        subject.compiled.arena_bytes,
    )


def print_row(result: Result) -> None:
    times = (result.milliseconds.get(name) for name in (OURS, *PEERS))
    cells = [result.row, *(f"{taken:.3g}" if taken else "" for taken in times)]
    cells += [
        f"{result.ratio:.2f}",
        f"{result.compile_seconds:.1f}",
        f"{result.reload_seconds:.2f}",
    ]
    cells += [f"{result.arena_bytes / 1e6:.3g}", "yes" if result.verified else "NO"]
    print(
        f"| {' | '.join(cells)} |", *(f"{a}: {b}" for a, b in result.problems.items()), flush=True
    )


def run_suite(suite: str, rows: list[str], seconds: float) -> list[Result]:
    columns = ["ms", *PEERS, "ratio", "compile s", "reload s", "arena MB", "verified"]
    print(f"\n| {suite} | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    results = []
    for entry in SUITES[suite]:
        if not rows or entry.row.name in rows:
            try:
                results.append(measure(suite, entry, seconds))
                print_row(results[-1])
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
    for number, peer in enumerate(PEERS):
        rows = [(y, x.milliseconds) for y, x in enumerate(results) if peer in x.milliseconds]
        places = [y + (number - 1) * 0.28 for y, _ in rows]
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
    everything = []
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TENSORKILN_CACHE"] = cache
        for suite in SUITES if arguments.suite == "all" else [arguments.suite]:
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
