"""How the time and the memory of `tensorkiln compile` grow with a model.

    python benchmarks/scale.py [layers] [weights] [huge]

Each model is compiled by a process of its own with an empty cache. Time is that process's CPU
time, and memory its peak resident size, which counts the pages of mapped files.
"""

from __future__ import annotations

import multiprocessing
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

MB = 10**6


def save(path: Path, nodes: list[onnx.NodeProto], shape: list[int], weights: list) -> None:
    x = helper.make_tensor_value_info("x0", TensorProto.FLOAT, shape)
    y = onnx.ValueInfoProto(name=nodes[-1].output[0])
    graph = helper.make_graph(nodes, "scale", [x], [y], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]), path)


def deep(path: Path, layers: int) -> None:
    """Residual layers, each a product, a Relu and an Add."""
    random, nodes, weights = np.random.default_rng(0), [], []
    for n in range(layers):
        values = random.standard_normal((8, 8), np.float32) / 100
        weights.append(numpy_helper.from_array(values, f"w{n}"))
        nodes += [
            helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"c{n}"]),
            helper.make_node("Relu", [f"c{n}"], [f"r{n}"]),
            helper.make_node("Add", [f"r{n}", f"x{n}"], [f"x{n + 1}"]),
        ]
    save(path, nodes, [1, 8], weights)


def heavy(path: Path, size: int, layers: int = 10, external: bool = True) -> None:
    """Dense layers whose weights come to about `size` bytes."""
    width = round((size / 4 / layers) ** 0.5)
    random, nodes, weights = np.random.default_rng(0), [], []
    with path.with_name("weights.data").open("wb") as file:
        for n in range(layers):
            tensor = TensorProto(name=f"w{n}", data_type=TensorProto.FLOAT, dims=[width, width])
            values = random.random((width, width), np.float32)
            if external:
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value="weights.data")
                tensor.external_data.add(key="offset", value=str(file.tell()))
                values.tofile(file)
            else:
                tensor.raw_data = values.tobytes()
            weights.append(tensor)
            nodes += [
                helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"h{n}"]),
                helper.make_node("Tanh", [f"h{n}"], [f"x{n + 1}"]),
            ]
    save(path, nodes, [4, width], weights)


SUITES: dict[str, dict[str, Callable[[Path], None]]] = {
    "layers": {f"{n:,} layers": partial(deep, layers=n) for n in (500, 5000)},
    "weights": {
        f"{n:,} MB {place}": partial(heavy, size=n * MB, external=place == "external")
        for place in ("in the file", "external")
        for n in (100, 1000)
    },
    "huge": {
        "2,200 MB external": partial(heavy, size=2200 * MB),
        "2,200 MB in one tensor": partial(heavy, size=2200 * MB, layers=1),
    },
}


def cost(write: Callable[[Path], None]) -> tuple[float, int]:
    """The seconds and the bytes."""
    with tempfile.TemporaryDirectory() as folder:
        # A child's peak starts from its parent's, so the parent must never hold a model.
        writer = multiprocessing.Process(target=write, args=[Path(folder, "net.onnx")])
        writer.start()
        writer.join()
        command = [sys.executable, "-m", "tensorkiln", "compile", "net.onnx", "-o", "out"]
        environment = os.environ | {"TENSORKILN_CACHE": "cache"}
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the model did not compile")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


if __name__ == "__main__":
    print("| Model | Seconds | Memory, MB |\n|---|--:|--:|")
    for suite in sys.argv[1:] or SUITES:
        for name, write in SUITES[suite].items():
            seconds, size = cost(write)
            print(f"| {name} | {seconds:.1f} | {size / MB:,.0f} |", flush=True)
