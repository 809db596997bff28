"""What fine-tuning under simulated quantization wins back on scikit-learn's 8x8 digits.

The data is the UCI set "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak.
"""

from __future__ import annotations

import argparse
import copy

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import tensorkiln as tk
from tensorkiln.nn import simulate

TRAINING_IMAGES, BATCH = 1000, 50
SETTINGS = {
    "int4 weights, a scale per channel": {"weights": "int4"},
    "int4 weights, a scale per tensor": {"weights": "int4", "granularity": "tensor"},
    "int4 weights and activations": {"weights": "int4", "activations": "int4"},
}


def make_network() -> nn.Module:
    """Small, so that four bits cost it something."""
    return nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10)),
    )


def train(
    network: nn.Module, images: torch.Tensor, labels: torch.Tensor, epochs: int, rate: float
) -> nn.Module:
    optimizer = torch.optim.Adam(network.train().parameters(), rate)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    for _ in range(epochs):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()
        decay.step()
    return network.eval()


def measure(seed: int, settings: dict[str, dict[str, str]]) -> dict[str, list[float]]:
    """Percentages: right in float, calibrated, fine-tuned and as C; and where C agrees."""
    torch.manual_seed(seed)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    known, held_out = torch.randperm(len(images)).tensor_split([TRAINING_IMAGES])
    training, test = (images[known], labels[known]), images[held_out]

    def answers(network: nn.Module) -> np.ndarray:
        return network(test).argmax(1).numpy()

    network, rows = train(make_network(), *training, epochs=30, rate=1e-2), {}
    for name, options in settings.items():
        calibrated = simulate(network, images[known].split(BATCH), **options)
        tuned = train(copy.deepcopy(calibrated), *training, epochs=10, rate=2e-3)
        in_c = tk.compile(tuned, args=(test,))(test.numpy()).argmax(1)
        stages = [*map(answers, (network, calibrated, tuned)), in_c]
        matches = [each == labels[held_out].numpy() for each in stages] + [in_c == answers(tuned)]
        rows[name] = [100 * each.mean() for each in matches]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    torch.set_num_threads(1)
    runs = [measure(seed, SETTINGS) for seed in range(parser.parse_args().seeds)]
    print("| Setting | Float | Calibrated | Fine-tuned | As C | Least gain | Least agreement |")
    print("|---|---|---|---|---|---|---|")
    for name in SETTINGS:
        rows = np.array([run[name] for run in runs])
        cells = [*rows[:, :4].mean(0), (rows[:, 2] - rows[:, 1]).min(), rows[:, 4].min()]
        print(f"| {name} | {' | '.join(f'{cell:.1f}' for cell in cells)} |")


if __name__ == "__main__":
    main()
