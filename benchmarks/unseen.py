"""Architectures that no schedule was written for, with seeded weights."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from networks import Example, FirstOutput

# Kernel, expanded channels, output channels, squeeze-excitation, activation, stride.
_MOBILENET_V3_LARGE = (
    (3, 16, 16, False, nn.ReLU, 1),
    (3, 64, 24, False, nn.ReLU, 2),
    (3, 72, 24, False, nn.ReLU, 1),
    (5, 72, 40, True, nn.ReLU, 2),
    (5, 120, 40, True, nn.ReLU, 1),
    (5, 120, 40, True, nn.ReLU, 1),
    (3, 240, 80, False, nn.Hardswish, 2),
    (3, 200, 80, False, nn.Hardswish, 1),
    (3, 184, 80, False, nn.Hardswish, 1),
    (3, 184, 80, False, nn.Hardswish, 1),
    (3, 480, 112, True, nn.Hardswish, 1),
    (3, 672, 112, True, nn.Hardswish, 1),
    (5, 672, 160, True, nn.Hardswish, 2),
    (5, 960, 160, True, nn.Hardswish, 1),
    (5, 960, 160, True, nn.Hardswish, 1),
)


def _layer(
    inputs: int, outputs: int, kernel: int, after: type[nn.Module], stride: int = 1, groups: int = 1
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)
    nn.init.kaiming_normal_(convolution.weight)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), after())


class SqueezeExcitation(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        hidden = (channels // 4 + 7) // 8 * 8
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(channels, hidden, 1),
            nn.ReLU(),
            nn.Conv2d(hidden, channels, 1),
            nn.Hardsigmoid(),
        )

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(x)


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def mobilenet_v3() -> Example:
    torch.manual_seed(0)
    layers, channels = [_layer(3, 16, 3, nn.Hardswish, 2)], 16
    for kernel, wide, outputs, excite, after, stride in _MOBILENET_V3_LARGE:
        block = [_layer(channels, wide, 1, after)] * (wide != channels)
        block += [_layer(wide, wide, kernel, after, stride, wide)]
        block += [SqueezeExcitation(wide)] * excite + [_layer(wide, outputs, 1, nn.Identity)]
        layers.append((Residual if stride == 1 and outputs == channels else nn.Sequential)(*block))
        channels = outputs
    layers += [_layer(channels, 960, 1, nn.Hardswish), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    layers += [nn.Linear(960, 1280), nn.Hardswish(), nn.Linear(1280, 1000)]
    return nn.Sequential(*layers), torch.zeros(1, 3, 224, 224)


def convnext() -> Example:
    from transformers import ConvNextConfig, ConvNextForImageClassification

    torch.manual_seed(0)
    tiny = ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)
    return FirstOutput(ConvNextForImageClassification(tiny)), torch.zeros(1, 3, 224, 224)


def _two_layers(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(_layer(inputs, outputs, 3, nn.ReLU), _layer(outputs, outputs, 3, nn.ReLU))


class ULevel(nn.Module):
    def __init__(self, inputs: int, channels: int, below: int) -> None:
        super().__init__()
        wide = 2 * channels
        inner = ULevel(channels, wide, below - 1) if below > 1 else _two_layers(channels, wide)
        self.down = _two_layers(inputs, channels)
        self.inner = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(wide, channels, 2, 2))
        self.up = _two_layers(wide, channels)

    def forward(self, x: Tensor) -> Tensor:
        skip = self.down(x)
        return self.up(torch.cat([skip, self.inner(skip)], 1))


def unet() -> Example:
    torch.manual_seed(0)
    return nn.Sequential(ULevel(3, 32, 4), nn.Conv2d(32, 2, 1)), torch.zeros(1, 3, 256, 256)
