"""Differential testing: `python tests/fuzz/run.py --graphs 5000`.

Each fault is shrunk, printed and saved. `--first SEED --graphs 1` runs one graph again.
"""

import argparse
import collections
import dataclasses
import itertools
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx

sys.path.insert(0, str(Path(__file__).parents[1]))

from fuzz.graphs import PACK, Settings, generate, model_of
from fuzz.trials import judge, shrink


def describe(verdict):
    graph = verdict.graph
    settings = Settings.of(graph.seed)
    lines = [
        f"{name}: {graph.arrays[name].dtype}{list(graph.arrays[name].shape)}"
        + " constant" * (name in graph.constants)
        + (f" = {graph.arrays[name].tolist()}" if graph.arrays[name].size <= 8 else "")
        for name in graph.sources
    ]
    lines += [onnx.printer.to_text(node).strip() for node in graph.nodes]
    heading = f"seed {graph.seed}: {verdict.kind}, {settings}, dims={graph.dims}"
    heading += ", in a loop" * graph.in_a_loop
    return "\n".join([heading, *lines, verdict.detail, ""]).replace(f"g{graph.seed}_", "v")


def run_pack(seeds, options):
    verdicts = judge([generate(seed, options.without) for seed in seeds])
    for verdict in verdicts:
        if verdict.is_fault:
            small = shrink(verdict)
            print(describe(small), flush=True)
            stem = options.save / str(small.graph.seed)
            options.save.mkdir(parents=True, exist_ok=True)
            onnx.save(model_of([small.graph], Settings.of(seeds[0]).opset), f"{stem}.onnx")
            np.savez(stem, **small.graph.inputs)
        elif verdict.kind == "refused" or verdict.detail.endswith("differs"):
            print(f"seed {verdict.graph.seed}: {verdict.kind}; {verdict.detail}", flush=True)
    return [dataclasses.replace(verdict, graph=None) for verdict in verdicts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--without", nargs="*", default=[], help="operators to leave out")
    parser.add_argument("--save", type=Path, default=Path("build/fuzz"), help="where faults go")
    options = parser.parse_args()
    os.environ.setdefault("CC", "cc -Wall -Wextra -Werror")
    seeds = range(options.first, options.first + options.graphs)
    packs = [list(pack) for _, pack in itertools.groupby(seeds, lambda seed: seed // PACK)]
    counts, kernels = collections.Counter(), collections.Counter()
    with ProcessPoolExecutor(options.jobs) as pool:
        for verdicts in pool.map(run_pack, packs, itertools.repeat(options)):
            counts.update((x.kind, x.detail * (x.kind == "passed")) for x in verdicts)
            kernels.update(name for verdict in verdicts for name in verdict.schedules)
            if counts.total() % (10 * PACK) == 0:
                print(f"{counts.total()} graphs so far", file=sys.stderr, flush=True)
    for (kind, detail), count in sorted(counts.items()):
        print(f"{count:6} {kind}{detail and ', '}{detail}")
    print("kernels:", ", ".join(f"{count} {name}" for name, count in kernels.most_common()))
    return any(kind in ("wrong", "crashed") for kind, _ in counts)


if __name__ == "__main__":
    sys.exit(main())
