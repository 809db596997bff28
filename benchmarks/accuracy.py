"""What quantizing costs in accuracy, beside ONNX Runtime's quantizer on the same samples.

    python benchmarks/accuracy.py [--steps] [kws|mnist|resnet18 ...]

Our models are scored as compiled C. ONNX Runtime's are scored by ONNX Runtime with its
optimisations off, because its integer kernels saturate on AVX2 with its weights. `--steps` adds
rows that each change one of our defaults.
"""

from __future__ import annotations

import argparse
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization as peer

import tensorkiln as tk
import zoo

CALIBRATION_SAMPLES = 200
STEPS: dict[str, dict[str, Any]] = {
    "int8, `--full-range`": {"full_range": True},
    "int8, `--calibration mse`": {"calibration": "mse"},
    "int8, `--calibration minmax`": {"calibration": "minmax"},
    "int8, `--calibration percentile`": {"calibration": "percentile"},
    "int8, `--calibration entropy`": {"calibration": "entropy"},
    "int8, `--activations int16`": {"activations": "int16"},
    "int8, `--granularity tensor`": {"granularity": "tensor"},
    "int4, `--rounding nearest`": {"weights": "int4", "rounding": "nearest"},
    "int4, `--rounding nearest --no-correct-bias`": {
        "weights": "int4",
        "rounding": "nearest",
        "correct_bias": False,
    },
}


@dataclass(frozen=True)
class Task:
    model: Path
    calibration: np.ndarray
    scored: np.ndarray
    labels: np.ndarray | None = None


def split(model: str, x: np.ndarray, labels: np.ndarray) -> Task:
    """Every fifth sample calibrates, since a file may be sorted by class."""
    calibrates = np.arange(len(x)) % (len(x) // CALIBRATION_SAMPLES) == 0
    x = x.astype(np.float32)
    return Task(zoo.local(model)(), x[calibrates], x[~calibrates], labels[~calibrates])


def kws() -> Task:
    clips = np.load(zoo.local("kws_1000.npz")())
    features = (clips["x"].astype(np.float32) - clips["zero_point"]) * clips["scale"]
    return split("kws_float.onnx", features, clips["y"])


def mnist() -> Task:
    digits = np.load(zoo.local("mnist_1000.npz")())
    return split("mnist_8.onnx", digits["x"] / 255, digits["y"])


def resnet18() -> Task:
    """Crops of scikit-learn's two photographs stand in for ImageNet, and have no labels."""
    return Task(zoo.exported("resnet18")(), crops(64, seed=0), crops(200, seed=1))


def crops(count: int, seed: int) -> np.ndarray:
    from PIL import Image
    from sklearn.datasets import load_sample_images

    photographs, random = load_sample_images().images, np.random.default_rng(seed)
    pictures = []
    for n in range(count):
        photograph = photographs[n % len(photographs)]
        side = random.integers(128, min(photograph.shape[:2]))
        top, left = (random.integers(size - side) for size in photograph.shape[:2])
        crop = Image.fromarray(photograph[top : top + side, left : left + side])
        pictures.append(np.asarray(crop.resize((224, 224))) / 255)
    normalized = (np.array(pictures) - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return normalized.transpose(0, 3, 1, 2).astype(np.float32)


TASKS = {task.__name__: task for task in (kws, mnist, resnet18)}


def compiled_scores(model: onnx.ModelProto | Path, x: np.ndarray) -> np.ndarray:
    compiled = tk.compile(model)
    return np.concatenate([compiled(sample[None]) for sample in x])


def peer_scores(model: onnx.ModelProto, x: np.ndarray) -> np.ndarray:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    name = session.get_inputs()[0].name
    return np.concatenate([session.run(None, {name: sample[None]})[0] for sample in x])


class Reader(peer.CalibrationDataReader):
    def __init__(self, name: str, samples: np.ndarray) -> None:
        self._feeds = ({name: sample[None]} for sample in samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def quantized_by_peer(task: Task, weights: peer.QuantType) -> onnx.ModelProto:
    """Per channel and otherwise by its defaults, from the same folded graph that we start from."""
    model = tk.optimize(task.model, opset=21)
    biases = {name for x in model.graph.node if x.op_type == "Gemm" for name in x.input[2:]}
    for tensor in model.graph.initializer:
        # It fails on a bias of the shape [1, n].
        if tensor.name in biases and tensor.dims[:-1] == [1]:
            del tensor.dims[0]
    del model.graph.value_info[:]
    reader = Reader(model.graph.input[0].name, task.calibration)
    with tempfile.TemporaryDirectory() as folder:
        source, result = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
        onnx.save(model, source)
        peer.quantize_static(source, result, reader, per_channel=True, weight_type=weights)
        return onnx.load(result)


def contenders(task: Task, steps: bool) -> Iterator[tuple[str, Callable, Callable]]:
    """A row's name, how its model is made, and how that is run."""

    def ours(**options: Any) -> Callable[[], onnx.ModelProto]:
        return lambda: tk.quantize(task.model, task.calibration, **options)

    for name, kind in (("int8", peer.QuantType.QInt8), ("int4", peer.QuantType.QInt4)):
        yield f"{name}, Tensorkiln", ours(weights=name), compiled_scores
        yield f"{name}, ONNX Runtime", lambda kind=kind: quantized_by_peer(task, kind), peer_scores
    for name, options in STEPS.items() if steps else ():
        yield name, ours(**options), compiled_scores


def print_rows(name: str, task: Task, steps: bool) -> None:
    def accuracy(scores: np.ndarray) -> str:
        return "" if task.labels is None else f"{np.mean(scores.argmax(1) == task.labels):.2%}"

    want = compiled_scores(task.model, task.scored).astype(np.float64)
    print(f"| {name} | float | {accuracy(want)} | | |", flush=True)
    for label, make, run in contenders(task, steps):
        got = run(make(), task.scored)
        agreement = np.mean(got.argmax(1) == want.argmax(1))
        sqnr = 10 * np.log10(np.square(want).sum() / np.square(got - want).sum())
        cells = (label, accuracy(got), f"{agreement:.2%}", f"{sqnr:.1f} dB")
        print("| |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", metavar="|".join(TASKS))
    parser.add_argument("--steps", action="store_true", help="also change one default at a time")
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - set(TASKS):
        parser.error(f"there is no task {unknown.pop()}")
    logging.disable(logging.WARNING)
    print("| Model | Weights, quantizer | Top-1 | Agrees with float | SQNR |")
    print("|---|---|--:|--:|--:|")
    for name in arguments.tasks or TASKS:
        try:
            print_rows(name, TASKS[name](), arguments.steps)
        except zoo.UnavailableError as reason:
            print(f"skipped {name}: {reason}", file=sys.stderr)


if __name__ == "__main__":
    main()
