"""What each suite of benchmarks runs, on how many threads, and against whom."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import zoo
from zoo import Row

ONNX_RUNTIME = ("onnxruntime",)
GENERAL = (*ONNX_RUNTIME, "openvino")
CONVOLUTIONAL = {"ResNet-18", "ResNet-50", "UltraFace", "super-resolution", "kws", "vww", "resnet8"}
LARGE = ("ResNet", "MiniLM", "Whisper", "UltraFace", "super")


@dataclass(frozen=True)
class Entry:
    row: Row
    peers: tuple[str, ...]
    threads: int = 1
    # None means seeded ones.
    inputs: Callable[[], dict[str, np.ndarray]] | None = None


def silero_vad() -> Path:
    package = importlib.util.find_spec("silero_vad")
    if package is None:
        raise zoo.UnavailableError("the silero-vad wheel is not installed")
    return Path(package.submodule_search_locations[0], "data", "silero_vad.onnx")


def sentence() -> dict[str, np.ndarray]:
    return {
        "input": np.random.default_rng(0).integers(1, 100, (1, 50)),
        "input_lengths": np.array([50]),
        "scales": np.float32([0, 1, 0]),
    }


def _against_all(row: Row, threads: int) -> Entry:
    return Entry(row, (*GENERAL, "ncnn") if row.name in CONVOLUTIONAL else GENERAL, threads)


SILERO = Row(
    "Silero-VAD",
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
    "threads": [_against_all(row, 2) for row in zoo.BENCHMARK_SET if row.name.startswith(LARGE)],
    "speech-and-text": [
        Entry(PIPER, ONNX_RUNTIME, inputs=sentence),
        *(
            Entry(Row(f"distilgpt2-{n}", zoo.distilgpt2, {"dims": {"sequence": n}}), ONNX_RUNTIME)
            for n in (1, 64)
        ),
    ],
    "unseen": [
        Entry(Row(name, zoo.exported(f"unseen.{name}")), ONNX_RUNTIME)
        for name in ("mobilenet_v3", "convnext", "unet")
    ],
}
