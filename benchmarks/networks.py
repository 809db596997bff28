"""PyTorch networks of the benchmark set, and their export to ONNX."""

from __future__ import annotations

import importlib
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

Example = tuple[nn.Module, Tensor]


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride != 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(hidden)) + self.downsample(x)).relu()


class ResNet18(nn.Module):
    """Named as timm names it, so that timm's weights load without timm."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(ResidualBlock(64, 64, 1), ResidualBlock(64, 64, 1))
        self.layer2 = nn.Sequential(ResidualBlock(64, 128, 2), ResidualBlock(128, 128, 1))
        self.layer3 = nn.Sequential(ResidualBlock(128, 256, 2), ResidualBlock(256, 256, 1))
        self.layer4 = nn.Sequential(ResidualBlock(256, 512, 2), ResidualBlock(512, 512, 1))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))


class FirstOutput(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, x: Tensor) -> Tensor:
        return self.network(x)[0]


def resnet18() -> Example:
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    network = ResNet18()
    network.load_state_dict(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    return network, torch.zeros(1, 3, 224, 224)


def resnet50() -> Example:
    from transformers import ResNetForImageClassification

    network = ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    return FirstOutput(network), torch.zeros(1, 3, 224, 224)


def whisper_encoder() -> Example:
    from transformers import WhisperModel

    network = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    return FirstOutput(network), torch.zeros(1, 80, 3000)


class Logits(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: Tensor) -> Tensor:
        return self.network(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits


def distilgpt2() -> Example:
    from transformers import GPT2LMHeadModel

    network = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")
    return Logits(network), torch.arange(8).reshape(1, 8)


VARYING_AXES = {"distilgpt2": {"input": {1: "sequence"}, "output": {1: "sequence"}}}


def export(name: str, path: Path) -> None:
    """`name` is a function of this module, or "module.function"."""
    module, _, function = name.rpartition(".")
    network, example = getattr(importlib.import_module(module or __name__), function)()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (example,),
            str(partial),
            input_names=["input"],
            output_names=["output"],
            dynamic_axes=VARYING_AXES.get(name),
            opset_version=17,
            dynamo=False,
        )
    partial.replace(path)
