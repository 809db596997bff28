"""The standard WaveNet of NeuralAmpModeler as a stream, beside NeuralAmpModelerCore.

The network is plain PyTorch, written for whole signals, with seeded weights. Both sides are timed
in a C loop over blocks of 64 samples, on one thread and with exact tanh.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn

import tensorkiln as tk
from tensorkiln.runtime.toolchain import find_toolchain

BLOCK, BLOCKS = 64, 1500
DILATIONS = [1 << n for n in range(10)]
HEAD_SCALE = 0.02
# For each stack of layers: the channels of its input, its own, and those of its head.
STACKS = [(1, 16, 8), (16, 8, 1)]

LOOP = f"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "net.h"

static _Alignas(NET_ARENA_ALIGN) unsigned char arena[NET_ARENA_BYTES];
static _Alignas(NET_ARENA_ALIGN) net_state state;
static float x[{BLOCKS * BLOCK}], y[{BLOCK}];

int main(void)
{{
    for (int i = 0; i < {BLOCKS * BLOCK}; i++) x[i] = (float)rand() / (float)RAND_MAX - 0.5f;
    struct timespec start, end;
    int status = net_run(arena, &state, x, y);
    timespec_get(&start, TIME_UTC);
    for (int i = 0; i < {BLOCKS}; i++) status |= net_run(arena, &state, x + i * {BLOCK}, y);
    timespec_get(&end, TIME_UTC);
    printf("%fms\\n", (end.tv_sec - start.tv_sec) * 1e3 + (end.tv_nsec - start.tv_nsec) / 1e6);
    return status;
}}
"""


class Layer(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(channels, channels, 3, dilation=dilation)
        self.mix = nn.Conv1d(1, channels, 1, bias=False)
        self.out = nn.Conv1d(channels, channels, 1)

    def forward(self, x, sound):
        z = self.conv(x)
        length = z.shape[2]
        z = torch.tanh(z + self.mix(sound)[:, :, -length:])
        return x[:, :, -length:] + self.out(z), z


class Stack(nn.Module):
    def __init__(self, inputs: int, channels: int, head: int) -> None:
        super().__init__()
        self.first = nn.Conv1d(inputs, channels, 1, bias=False)
        self.layers = nn.ModuleList(Layer(channels, dilation) for dilation in DILATIONS)
        self.head = nn.Conv1d(channels, head, 1, bias=head == 1)

    def forward(self, x, sound, total):
        x = self.first(x)
        length = x.shape[2] - 2 * sum(DILATIONS)
        for layer in self.layers:
            x, z = layer(x, sound)
            total = (
                z[:, :, -length:] if total is None else total[:, :, -length:] + z[:, :, -length:]
            )
        return x, self.head(total)


class WaveNet(nn.Module):
    """Silence goes ahead of the sound, and no convolution pads."""

    def __init__(self) -> None:
        super().__init__()
        self.stacks = nn.ModuleList(Stack(*sizes) for sizes in STACKS)

    def forward(self, sound):
        x = sound = nn.functional.pad(sound, (2 * sum(DILATIONS) * len(STACKS), 0))
        total = None
        for stack in self.stacks:
            x, total = stack(x, sound, total)
        return HEAD_SCALE * total


def nam_file(network: WaveNet) -> str:
    """The same network as NeuralAmpModeler stores it."""
    shared = {"condition_size": 1, "kernel_size": 3, "dilations": DILATIONS}
    shared |= {"activation": "Tanh", "gated": False}
    layers = [
        {"input_size": inputs, "channels": channels, "head_size": head, "head_bias": head == 1}
        | shared
        for inputs, channels, head in STACKS
    ]
    weights = [*nn.utils.parameters_to_vector(network.parameters()).tolist(), HEAD_SCALE]
    config = {"layers": layers, "head": None, "head_scale": HEAD_SCALE}
    head = {"version": "0.5.0", "architecture": "WaveNet"}
    return json.dumps(head | {"config": config, "weights": weights})


def microseconds(command: list[str | Path]) -> float:
    """Each program ends by printing the milliseconds of all its blocks."""
    printed = subprocess.check_output(command, text=True)
    return float(re.findall(r"([\d.]+)ms", printed)[-1]) * 1000 / BLOCKS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path, help="NeuralAmpModelerCore's program benchmodel")
    parser.add_argument("--target", default="native")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()

    torch.manual_seed(0)
    network, sound = WaveNet().eval(), torch.randn(1, 1, 20_000) / 4
    model = tk.compile(
        network,
        args=(sound,),
        dynamic_shapes=({2: "t"},),
        stream={"t": BLOCK},
        target=options.target,
        name="net",
    )
    want = network(sound).detach().numpy()
    error = np.abs(model.flush(sound.numpy()) - want).max() / np.abs(want).max()
    print(f"delay {model.manifest.stream.delay}, largest error {error:.1e} of PyTorch's peak")

    with tempfile.TemporaryDirectory() as scratch:
        model.save(folder := Path(scratch))
        (folder / "loop.c").write_text(LOOP)
        find_toolchain().build(folder, model.manifest, folder / "loop", (), "loop.c")
        commands: dict[str, list[str | Path]] = {"Tensorkiln": [folder / "loop"]}
        if options.peer:
            (stored := folder / "wavenet.nam").write_text(nam_file(network))
            commands["NeuralAmpModelerCore"] = [options.peer, "--no-fast-tanh", stored]
        rounds = [[*map(microseconds, commands.values())] for _ in range(options.rounds)]
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    for name, time in zip(commands, times, strict=True):
        print(f"{name:21} {time:6.1f} µs a block, {time / times[0]:.2f} times ours")


if __name__ == "__main__":
    main()
