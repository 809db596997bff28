"""Node counts after `optimize` and after its peers, and how its time grows with the graph.

    python benchmarks/rewriting.py counts [--peers PYTHON]
    python benchmarks/rewriting.py time

PYTHON is an interpreter that has onnxslim and onnxscript; the default is this one.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
import time
from pathlib import Path

import onnx_ir as ir

import zoo
from tensorkiln.importers import load_model
from tensorkiln.rewrite import rewrite
from tensorkiln.rewrite.examples import ExampleBuilder

PEERS = """
import sys, onnx, onnxslim, onnxscript.optimizer
for optimize in (onnxslim.slim, onnxscript.optimizer.optimize):
    print(len(optimize(onnx.load(sys.argv[1])).graph.node))
"""


def models() -> dict[Path, str]:
    """Each file of the benchmark set once, with its name."""
    found = {}
    for row in zoo.BENCHMARK_SET:
        try:
            found[row.locate()] = row.name.rsplit("-", 1)[0] if row.options else row.name
        except zoo.UnavailableError as reason:
            print(f"skipped {row.name}: {reason}", file=sys.stderr)
    return found


def print_counts(python: str) -> None:
    print("| Model | Exported | `optimize` | with `--opset 23` | onnxslim | onnxscript |")
    print("|---|--:|--:|--:|--:|--:|")
    for path, name in models().items():
        own, raised = (rewrite(load_model(path), opset=opset) for opset in (None, 23))
        peers = subprocess.run([python, "-c", PEERS, path], capture_output=True, text=True)
        theirs = peers.stdout.split()[-2:] if peers.returncode == 0 else ["failed"] * 2
        cells = [name, own.nodes_before, own.nodes_after, raised.nodes_after, *theirs]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def blocks(nodes: int) -> ir.Model:
    """A chain of blocks, each with things to fuse, fold and remove, that share an input."""
    op = ExampleBuilder()
    x = first = op.input("batch", 8)
    while len(op.nodes) < nodes:
        centred = x - op.ReduceMean(x, axes=[-1])
        x = centred / op.Sqrt(op.ReduceMean(centred**2.0, axes=[-1]) + 1e-5) * op.weight(8)
        x = op.MatMul(x, op.Transpose(op.weight(8, 8))) + op.weight(8)
        x = x * (op.Erf(x / 2**0.5) + 1) * 0.5
        x = op.Reshape(op.Identity(x), op.Shape(first)) + first
    return op.finish(x)


def seconds(model: ir.Model, for_compiler: bool = False) -> float:
    start = time.process_time()
    rewrite(model, for_compiler=for_compiler)
    return time.process_time() - start


def print_times() -> None:
    small, large = seconds(blocks(5_000)), seconds(blocks(50_000))
    print(f"5,000 nodes {small:.1f} s, 50,000 nodes {large:.1f} s: {large / small:.1f} times")
    for path, name in models().items():
        print(f"{name}, as the compiler's first stage: {seconds(load_model(path), True):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["counts", "time"])
    parser.add_argument("--peers", metavar="PYTHON", default=sys.executable)
    arguments = parser.parse_args()
    if arguments.what == "counts":
        print_counts(arguments.peers)
    else:
        print_times()
