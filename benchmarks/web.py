"""The WebAssembly build beside onnxruntime-web: one thread each, taking turns in one Node.js.

Both are called through their JavaScript interfaces. The peer comes from npm, into the user's cache.
"""

from __future__ import annotations

import argparse
import json
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import tensorkiln as tk
import zoo
from tensorkiln.tools.peers import cleaned

PEER = "onnxruntime-web@1.31.1"
MODELS = ["vww_float", "ultraface_rfb_320", "vww_int8", "kws_int8"]


def install_peer() -> Path:
    """A folder in which a script can import it."""
    folder = zoo.EXPORTS / PEER
    if not (folder / "node_modules" / "onnxruntime-web").is_dir():
        folder.mkdir(parents=True, exist_ok=True)
        quietly = ["--silent", "--no-audit", "--no-fund", "--ignore-scripts"]
        subprocess.run(["npm", "install", *quietly, "--prefix", folder, PEER], check=True)
    return folder


def compare(path: Path, peer: Path, seconds: float) -> dict[str, float]:
    model = tk.compile(path, target="wasm32", name="net")
    (port,) = model.manifest.inputs
    spread = 1 if port.element_type.is_float else 40
    values = np.random.default_rng(0).standard_normal(port.shape) * spread
    with tempfile.TemporaryDirectory(dir=peer) as scratch, cleaned(path) as theirs:
        folder = Path(scratch)
        model.save(folder)
        values.clip(-128, 127).astype(port.dtype).tofile(folder / "input.bin")
        script = shutil.copy(Path(__file__).with_suffix(".mjs"), folder)
        task = {"model": str(theirs), "name": port.name, "dtype": port.dtype, "shape": port.shape}
        command = ["node", script, json.dumps(task | {"seconds": seconds})]
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout) | {"bytes": (folder / "net.wasm").stat().st_size}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each model")
    arguments = parser.parse_args()
    peer = install_peer()
    print("| Model | Tensorkiln, ms | onnxruntime-web, ms | Ratio | .wasm, KB | Difference |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in arguments.models:
        try:
            found = compare(zoo.local(f"{name}.onnx")().absolute(), peer, arguments.seconds)
        except zoo.UnavailableError as reason:
            print(f"| {name} | {reason} |")
            continue
        ours, theirs = found["ours"], found["theirs"]
        print(
            f"| {name} | {ours:.3f} | {theirs:.3f} | {theirs / ours:.2f} "
            f"| {found['bytes'] / 1000:,.0f} | {found['difference']:.2g} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
