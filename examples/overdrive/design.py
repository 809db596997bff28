"""A guitar effect made of ordinary layers, written for whole signals. It saves overdrive.onnx."""

from pathlib import Path

import torch
from torch.nn import functional

import tensorkiln as tk

OVERSAMPLING, REACH, GAIN = 4, 8, 12
ECHOES, ECHO_SAMPLES = [0.1, 0.25, 0.6], 6000


class Overdrive(torch.nn.Module):
    def __init__(self):
        super().__init__()
        places = torch.arange(-REACH * OVERSAMPLING, REACH * OVERSAMPLING + 1) / OVERSAMPLING
        lowpass = torch.sinc(places) * torch.hann_window(len(places), periodic=False)
        self.register_buffer("lowpass", lowpass[None, None])
        self.register_buffer("echoes", torch.tensor([[ECHOES]]))

    def forward(self, dry):
        # Clipping makes overtones, which would alias at the signal's own rate.
        window = {"stride": OVERSAMPLING, "padding": REACH * OVERSAMPLING}
        clipped = torch.tanh(GAIN * functional.conv_transpose1d(dry, self.lowpass, **window))
        driven = functional.conv1d(clipped, self.lowpass / OVERSAMPLING, **window)
        # The padding at the end lets the echoes ring out.
        ring = ECHO_SAMPLES * (len(ECHOES) - 1)
        return functional.conv1d(driven, self.echoes, padding=ring, dilation=ECHO_SAMPLES)


if __name__ == "__main__":
    file = Path(__file__).with_name("overdrive.onnx")
    example, varying = (torch.zeros(1, 1, 100),), ({2: "t"},)
    tk.export(Overdrive(), example, dynamic_shapes=varying, output_names=["wet"], path=file)
