"""Streams of PyTorch modules as people write them, against the modules on whole signals."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import tensorkiln as tk
from harness import assert_same
from streams import in_blocks

pytestmark = pytest.mark.slow


class Transformer(nn.Module):
    """Rotary positions, and attention to the last 12 steps."""

    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.register_buffer("speeds", 0.3 ** torch.arange(4.0))

    def forward(self, x):
        x = x.transpose(1, 2)
        batch, length, _ = x.shape
        q, k, v = self.qkv(self.norm(x)).view(batch, length, 3, 2, 8).permute(2, 0, 3, 1, 4)
        steps = torch.arange(length)
        angles = torch.outer(steps.float(), self.speeds).repeat(1, 2)

        def turned(y):
            return y * angles.cos() + torch.cat([-y[..., 4:], y[..., :4]], -1) * angles.sin()

        mask = torch.ones(length, length, dtype=torch.bool).tril().triu(-12)
        y = functional.scaled_dot_product_attention(turned(q), turned(k), v, mask)
        return x + self.out(y.transpose(1, 2).reshape(batch, length, 16))


class MaskedScores(nn.Module):
    def forward(self, x):
        steps = torch.arange(x.shape[2])
        far = (steps[:, None] - steps).abs() > 3
        scores = (x.transpose(1, 2) @ x / 4).masked_fill(far, -torch.inf)
        return scores.softmax(-1) @ x.transpose(1, 2)


class Spotter(nn.Module):
    """A centred spectrum, and two recurrent layers."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(17, 6, 2, batch_first=True)
        self.register_buffer("window", torch.hann_window(32))

    def forward(self, x):
        spectrum = torch.stft(x[:, 0], 32, 8, window=self.window, return_complex=True)
        return self.lstm(torch.log1p(spectrum.abs()).transpose(1, 2))[0]


class Denoiser(nn.Module):
    """To a spectrum and back."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Conv1d(17, 17, 1)
        self.register_buffer("window", torch.hann_window(32))

    def forward(self, x):
        spectrum = torch.stft(x[:, 0], 32, 8, window=self.window, return_complex=True)
        return torch.istft(
            spectrum * self.gain(spectrum.abs()).sigmoid(), 32, 8, window=self.window
        )


class Frames(nn.Module):
    def forward(self, x):
        return x.unfold(2, 6, 3).square().mean(-1).cumsum(-1)


class Vocoder(nn.Sequential):
    def __init__(self):
        super().__init__(
            nn.ConvTranspose1d(16, 4, 32, 16, 8),
            nn.LeakyReLU(),
            nn.Upsample(scale_factor=8),
            nn.Conv1d(4, 4, 3, padding="same", padding_mode="replicate"),
            nn.BatchNorm1d(4),
            nn.ConvTranspose1d(4, 1, 8, 4, 2),
        )


@pytest.mark.parametrize(
    ("kind", "block"),
    [
        (Transformer, (1, 16)),
        (MaskedScores, 8),
        (Spotter, 16),
        (Denoiser, 16),
        (Frames, (1, 7)),
        (Vocoder, (1, 3)),
    ],
)
def test_blocks_join_into_the_modules_result(kind, block):
    torch.manual_seed(0)
    module, x = kind().eval(), torch.randn(1, 16, 403)
    model = tk.compile(module, args=(x,), dynamic_shapes=({2: "t"},), stream={"t": block})
    got = in_blocks(model, {model.manifest.inputs[0].name: x.numpy()}, np.random.default_rng(0))
    assert_same(got, dict.fromkeys(got, module(x).detach().numpy()))
