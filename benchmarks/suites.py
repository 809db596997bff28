"""What each suite of benchmarks runs, on how many threads, and against whom."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnx.parser

import tensorkiln as tk
import zoo
from tensorkiln.tools import peers
from zoo import Row

ONNX_RUNTIME = ("onnxruntime",)
GENERAL = (*ONNX_RUNTIME, "openvino")
CONVOLUTIONAL = {"ResNet-18", "ResNet-50", "UltraFace", "super-resolution", "kws", "vww", "resnet8"}
LARGE = ("ResNet", "MiniLM", "Whisper", "UltraFace", "super")
TINY = ("kws", "vww", "resnet8", "ad")


@dataclass(frozen=True)
class Entry:
    row: Row
    peers: tuple[str, ...]
    threads: int = 1
    # None means seeded ones.
    inputs: Callable[[], dict[str, np.ndarray]] | None = None
    # As a share of the peak, for a model that magnifies rounding beyond the rule of `verify`.
    tolerance: float | None = None
    target: str = "native"
    precision: str = "full"
    # A model to time in place of the peers, with full precision.
    twin: Row | None = None


def silero_vad(file: str = "silero_vad.onnx") -> Path:
    package = importlib.util.find_spec("silero_vad")
    if package is None:
        raise zoo.UnavailableError("the silero-vad wheel is not installed")
    return Path(package.submodule_search_locations[0], "data", file)


def sentence() -> dict[str, np.ndarray]:
    return {
        "input": np.random.default_rng(0).integers(1, 100, (1, 50)),
        "input_lengths": np.array([50]),
        "scales": np.float32([0, 1, 0]),
    }


def upsampler(groups: int) -> Callable[[], Path]:
    """A vocoder's transposed convolution: 256 to 128 channels, kernel 16, stride 8, length 200."""

    def write() -> Path:
        model = onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["": 21]>
            upsample (float[1, 256, 200] x) => (float[1, 128, 1600] y) {{
                y = ConvTranspose <strides = [8], pads = [4, 4], group = {groups}> (x, w)
            }}""")
        weights = np.random.default_rng(0).standard_normal((256, 128 // groups, 16), np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        path = zoo.EXPORTS / f"upsampler-{groups}.onnx"
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model, path)
        return path

    return write


def resnet50_int8(label: str, **settings: bool) -> Callable[[], Path]:
    """Calibrated on noise, which serves for timing. ONNX Runtime is fastest with uint8."""

    def write() -> Path:
        path, source = zoo.EXPORTS / f"resnet50-int8-{label}.onnx", zoo.exported("resnet50")()
        if not path.exists():
            images = np.random.default_rng(0).standard_normal((4, 1, 3, 224, 224), np.float32)
            name = onnx.load(source).graph.input[0].name
            batches = [{name: image} for image in images]
            onnx.save(tk.quantize(source, batches, activations="uint8", **settings), path)
        return path

    return write


def in_float16(row: Row) -> Row:
    """As ONNX Runtime's converter makes it, with float32 inputs and outputs."""

    def write() -> Path:
        from onnxruntime.transformers.float16 import convert_float_to_float16
        from onnxruntime.transformers.onnx_model import OnnxModel

        path = zoo.EXPORTS / f"{row.name}-float16.onnx"
        with peers.cleaned(row.locate()) as source:
            model = OnnxModel(convert_float_to_float16(onnx.load(source), keep_io_types=True))
        model.topological_sort()
        path.parent.mkdir(parents=True, exist_ok=True)
        onnx.save(model.model, path)
        return path

    return Row(row.name, write, row.options)


def _named(*prefixes: str) -> list[Row]:
    return [row for row in zoo.BENCHMARK_SET if row.name.startswith(prefixes)]


def _against_all(row: Row, threads: int) -> Entry:
    return Entry(row, (*GENERAL, "ncnn") if row.name in CONVOLUTIONAL else GENERAL, threads)


# Its makers' variant with no If, which OpenVINO can load and ONNX Runtime runs faster.
SILERO = Row("Silero-VAD", lambda: silero_vad("silero_vad_openvino_16k.onnx"))
SILERO_WITH_BRANCHES = Row(
    "Silero-VAD-If",
    silero_vad,
    {"shapes": {"input": (1, 576), "state": (2, 1, 128)}, "consts": {"sr": 16000}},
)
PIPER = Row(
    "Piper-50",
    zoo.hub("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
    {"dims": {"batch_size": 1, "phonemes": (1, 200)}, "max_size": 2000},
)

SUITES = {
    "main": [_against_all(row, 1) for row in (*zoo.BENCHMARK_SET, SILERO)],
    "threads": [_against_all(row, 2) for row in _named(*LARGE)],
    "avx2": [Entry(row, ("openvino",), target="x86-64-v3") for row in _named(*LARGE)],
    "half": [
        Entry(row, (), precision="half", twin=row) for row in _named("ResNet", "MiniLM", "Whisper")
    ],
    "float16": [
        Entry(in_float16(row), (), twin=row) for row in _named("UltraFace", "MiniLM", "vww")
    ],
    "litert": [Entry(Row(name, zoo.local(f"{name}_int8.tflite")), ("litert",)) for name in TINY],
    "speech-and-text": [
        Entry(SILERO_WITH_BRANCHES, ONNX_RUNTIME),
        Entry(PIPER, ONNX_RUNTIME, inputs=sentence, tolerance=1e-3),
        *(Entry(Row(f"ConvTranspose-{n}", upsampler(n)), ONNX_RUNTIME) for n in (1, 4)),
        *(
            Entry(Row(f"distilgpt2-{n}", zoo.distilgpt2, {"dims": {"sequence": n}}), ONNX_RUNTIME)
            for n in (1, 64)
        ),
    ],
    "int8": [Entry(Row(name, zoo.local(f"{name}_int8.onnx")), GENERAL) for name in TINY],
    "int8-large": [
        Entry(Row("MiniLM-128", zoo.minilm_int8, zoo.SENTENCE), ONNX_RUNTIME),
        Entry(Row("ResNet-50", resnet50_int8("default")), ONNX_RUNTIME),
        Entry(Row("ResNet-50-full-range", resnet50_int8("full", full_range=True)), ONNX_RUNTIME),
    ],
    "unseen": [
        Entry(Row(name, zoo.exported(f"unseen.{name}")), ONNX_RUNTIME)
        for name in ("mobilenet_v3", "convnext", "unet")
    ],
}
