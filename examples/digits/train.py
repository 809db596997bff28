"""Train a small convolutional network on scikit-learn's 8x8 digits, and write digits.onnx.

The data is the UCI set "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak. This script needs torch and scikit-learn; running the demo needs neither.
"""

import warnings
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn

TRAINING_IMAGES = 1400
EPOCHS = 40
BATCH = 50


def make_network() -> nn.Sequential:
    return nn.Sequential(
        nn.BatchNorm2d(1),
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(16, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(16 * 4 * 4, 10),
    )


def train(network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    optimizer = torch.optim.AdamW(network.parameters(), lr=5e-3)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
            optimizer.step()


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)

    network = make_network()
    train(network, images[:TRAINING_IMAGES], labels[:TRAINING_IMAGES])
    classifier = nn.Sequential(network, nn.Softmax(dim=1)).eval()
    right = classifier(images[TRAINING_IMAGES:]).argmax(1) == labels[TRAINING_IMAGES:]
    print(f"{right.sum()} of {len(right)} held-out digits are right")

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            classifier,
            (images[:1],),
            str(Path(__file__).with_name("digits.onnx")),
            input_names=["image"],
            output_names=["probabilities"],
            opset_version=17,
            dynamo=False,
        )


if __name__ == "__main__":
    main()
