"""Time `tk.export` beside both of `torch.onnx.export`'s exporters, on whole networks."""

from __future__ import annotations

import argparse
import logging
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.export import Dim

import networks
import tensorkiln as tk


@dataclass
class Case:
    module: nn.Module
    args: tuple[Any, ...]
    dynamic_shapes: Any = None


def _pretrained(name: str, kind: str = "AutoModel") -> nn.Module:
    import transformers

    return getattr(transformers, kind).from_pretrained(name)


def _with_noise(example: networks.Example) -> Case:
    return Case(example[0], (torch.randn_like(example[1]),))


def vit() -> Case:
    network = _pretrained("google/vit-base-patch16-224", "AutoModelForImageClassification")
    return Case(networks.FirstOutput(network), (torch.randn(1, 3, 224, 224),))


class Masked(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.network(ids, attention_mask=mask)[0]


def bert() -> Case:
    ids, mask = torch.randint(1000, 9000, (1, 24)), (torch.arange(24) < 20).long()[None]
    length = {1: Dim("length", min=1, max=128)}
    return Case(Masked(_pretrained("google-bert/bert-base-uncased")), (ids, mask), [length] * 2)


def distilgpt2() -> Case:
    network = networks.Logits(_pretrained("distilbert/distilgpt2", "AutoModelForCausalLM"))
    return Case(network, (torch.randint(9000, (1, 12)),), [{1: Dim("length", min=1, max=128)}])


class Step(nn.Module):
    """From some tokens and the cache of those before, the next token's scores and the new cache."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: torch.Tensor, past: list[Any]) -> dict[str, Any]:
        from transformers import DynamicCache

        cache = DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        logits = self.network(ids, past_key_values=cache, logits_to_keep=1).logits
        return {"scores": logits[0, 0], "present": [(x.keys, x.values) for x in cache.layers]}


def with_cache(gpt2: Any) -> Case:
    config = gpt2.config
    count, seen = Dim("count", min=1, max=32), Dim("seen", min=0, max=256)
    cached = torch.zeros(1, config.n_head, 3, config.n_embd // config.n_head)
    args = (torch.zeros(1, 2, dtype=torch.int64), [(cached, cached)] * config.n_layer)
    return Case(Step(gpt2), args, ({1: count}, [({2: seen}, {2: seen})] * config.n_layer))


def distilgpt2_cached() -> Case:
    return with_cache(_pretrained("distilbert/distilgpt2", "AutoModelForCausalLM"))


def lstm() -> Case:
    network = nn.LSTM(64, 128, num_layers=2, bidirectional=True, batch_first=True)
    return Case(network, (torch.randn(2, 30, 64),), [{1: Dim("length", min=1, max=100)}])


CASES: dict[str, Callable[[], Case]] = {
    "resnet50": lambda: _with_noise(networks.resnet50()),
    "vit": vit,
    "bert": bert,
    "whisper_encoder": lambda: _with_noise(networks.whisper_encoder()),
    "distilgpt2": distilgpt2,
    "distilgpt2_cached": distilgpt2_cached,
    "lstm": lstm,
}


def _ours(case: Case, path: str) -> None:
    tk.export(case.module, case.args, dynamic_shapes=case.dynamic_shapes, path=path)


def _current(case: Case, path: str) -> None:
    torch.onnx.export(
        case.module, case.args, path, dynamic_shapes=case.dynamic_shapes, verbose=False
    )


def _torchscript(case: Case, path: str) -> None:
    torch.onnx.export(case.module, case.args, path, dynamo=False)


EXPORTERS = {"tk.export": _ours, "torch.onnx.export": _current, "dynamo=False": _torchscript}


def seconds(exporter: Callable[[Case, str], None], case: Case) -> str:
    """Processor time to a file, which other work on the machine changes little."""
    case.module.eval()
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        start = time.process_time()
        try:
            exporter(case, f"{folder}/model.onnx")
        except (RuntimeError, tk.Error):
            return "fails"
        return f"{time.process_time() - start:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    names = parser.parse_args().names or CASES
    logging.disable(logging.WARNING)
    # Imports and tables are paid for once, before the clock starts.
    for exporter in EXPORTERS.values():
        seconds(exporter, Case(nn.Linear(2, 2), (torch.zeros(1, 2),)))
    print("| Model |", " | ".join(EXPORTERS), "|")
    print("|---" * (len(EXPORTERS) + 1) + "|")
    for name in names:
        case = CASES[name]()
        print(
            f"| {name} |", " | ".join(seconds(x, case) for x in EXPORTERS.values()), "|", flush=True
        )


if __name__ == "__main__":
    main()
