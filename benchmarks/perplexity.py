"""The perplexity of SmolLM2-135M-Instruct in 4 bits, beside llama.cpp's Q4_0 on the same tokens.

    python benchmarks/perplexity.py TEXT --calibration OTHER_TEXT [--tokens 20480] [ROW ...]

The text is cut into windows, and each token but a window's first is scored. Our models run as
compiled C, which rounds their activations to int8. The float model and Q4_0 run in PyTorch, with
float activations. Q4_0's weights come from the quantizers of the `gguf` package.
"""

from __future__ import annotations

import argparse
import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import gguf
import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorkiln as tk

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = 512
CALIBRATION_TOKENS = 4096
# Whether each has data, and the type of the tied table.
OURS = {
    "no-data": (False, "int8"),
    "data": (True, "int8"),
    "no-data-small": (False, "int4"),
    "data-small": (True, "int4"),
}
ROWS = ["float", "Q4_0", *OURS]

Scorer = Callable[[np.ndarray], np.ndarray]


class Scores(torch.nn.Module):
    """For each token of a window, the scores of the next."""

    def __init__(self) -> None:
        super().__init__()
        self.network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.network(ids, use_cache=False).logits[0]


def windows(text: Path, tokens: int) -> np.ndarray:
    ids = AutoTokenizer.from_pretrained(MODEL).encode(text.read_text("utf-8"), verbose=False)
    if len(ids) < tokens:
        raise SystemExit(f"{text} has {len(ids)} tokens, and {tokens} are needed")
    return np.array(ids[: tokens // WINDOW * WINDOW], np.int64).reshape(-1, 1, WINDOW)


def perplexity(scorer: Scorer, text: np.ndarray) -> float:
    losses = [
        torch.nn.functional.cross_entropy(torch.tensor(scorer(ids)[:-1]), torch.tensor(ids[0, 1:]))
        for ids in text
    ]
    return math.exp(np.mean(losses, dtype=float))


def in_pytorch(q4_0: bool) -> tuple[Scorer, int]:
    """A Q4_0 file keeps a tied table in Q8_0, and norms in float32. Its tensors' bytes count."""
    module, size = Scores().requires_grad_(False), 0
    table = module.network.get_input_embeddings().weight
    for weights in module.parameters():
        stored = weights.numpy()
        if q4_0 and weights.ndim == 2:
            kind = gguf.GGMLQuantizationType["Q8_0" if weights is table else "Q4_0"]
            stored = gguf.quantize(stored, kind)
            weights.copy_(torch.from_numpy(gguf.dequantize(stored, kind)))
        size += stored.nbytes
    return lambda ids: module(torch.from_numpy(ids)).numpy(), size


def compiled(exported: Path, data: np.ndarray | None, table: str) -> tuple[Scorer, int]:
    if not exported.exists():
        tk.export(Scores(), (torch.zeros(1, WINDOW, dtype=torch.int64),), path=exported)
    model = tk.compile(tk.quantize(exported, data, "int4", "dynamic", embeddings=table))
    return model, model.weight_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description="Perplexity in 4 bits, beside Q4_0.")
    parser.add_argument("text", type=Path)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}")
    parser.add_argument("--calibration", type=Path, required=True, help="another text")
    parser.add_argument("--tokens", type=int, default=20480)
    options = parser.parse_intermixed_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"there is no row {unknown.pop()}")
    text = windows(options.text, options.tokens)
    calibration = windows(options.calibration, CALIBRATION_TOKENS)
    print("| Weights | Bytes | Perplexity |\n|---|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for row in options.rows or ROWS:
            if row in OURS:
                has_data, table = OURS[row]
                exported = Path(folder, "float.onnx")
                scorer, size = compiled(exported, calibration if has_data else None, table)
            else:
                scorer, size = in_pytorch(row == "Q4_0")
            print(f"| {row} | {size:,} | {perplexity(scorer, text):.2f} |", flush=True)


if __name__ == "__main__":
    main()
