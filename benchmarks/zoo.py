"""The models that the benchmarks run, and where each one comes from.

Small files are read from the folder that ``TENSORKILN_MODELS`` names. The others are downloaded
from Hugging Face, exported from PyTorch if they need it, and kept in the user's cache.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs

MODELS = Path(os.environ.get("TENSORKILN_MODELS", Path(__file__).parents[2] / "shared" / "models"))
EXPORTS = platformdirs.user_cache_path("tensorkiln-benchmarks")


class UnavailableError(Exception):
    """The model cannot be had on this machine."""


@dataclass(frozen=True)
class Row:
    name: str
    locate: Callable[[], Path]
    options: dict[str, Any] = field(default_factory=dict)


def local(file: str) -> Callable[[], Path]:
    def locate() -> Path:
        if not (MODELS / file).exists():
            raise UnavailableError(f"{file} is not in the folder that TENSORKILN_MODELS names")
        return MODELS / file

    return locate


def hub(repository: str, file: str) -> Callable[[], Path]:
    def locate() -> Path:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(repository, file))
        except OSError as error:
            raise UnavailableError(f"{repository} could not be downloaded") from error

    return locate


def exported(network: str) -> Callable[[], Path]:
    def locate() -> Path:
        path = EXPORTS / f"{network}.onnx"
        if not path.exists():
            try:
                import networks

                networks.export(network, path)
            except ImportError as error:
                raise UnavailableError(f"exporting {network} needs {error.name}") from error
            except OSError as error:
                raise UnavailableError(f"the weights of {network} could not be had") from error
        return path

    return locate


minilm = hub("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
minilm_int8 = hub("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
SENTENCE = {"dims": {"batch_size": 1, "sequence_length": 128}}
distilgpt2 = exported("distilgpt2")

BENCHMARK_SET = (
    Row("ResNet-18", exported("resnet18")),
    Row("ResNet-50", exported("resnet50")),
    Row("MiniLM-128", minilm, SENTENCE),
    Row("MiniLM-16", minilm, {"dims": {"batch_size": 1, "sequence_length": 16}}),
    Row("Whisper-encoder", exported("whisper_encoder")),
    Row("UltraFace", local("ultraface_rfb_320.onnx")),
    Row("super-resolution", local("super_resolution.onnx")),
    Row("kws", local("kws_float.onnx")),
    Row("vww", local("vww_float.onnx")),
    Row("resnet8", local("resnet8_float.onnx")),
    Row("ad", local("ad_float.onnx")),
)
