"""Times SmolLM2-135M beside llama.cpp and ONNX Runtime, reading a prompt and writing.

python benchmarks/language.py [--threads N ...] [--forms genai|own|int8 ...]

It needs `pip install llama-cpp-python==0.3.38`, which builds llama.cpp for this processor.
"""

from __future__ import annotations

import argparse
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import smollm
import tensorkiln as tk
from tensorkiln.tools import peers
from tensorkiln.tools.bench.timing import time_interleaved

PROMPT, DEPTHS, ROOM = 128, (128, 900), 1024
DIMS = {
    "batch_size": 1,
    "sequence_length": (1, PROMPT),
    "past_sequence_length": (0, ROOM),
    "total_sequence_length": (1, ROOM),
    "kv_cache_dim": 64,
}
OURS = ("Tensorkiln", "half")

# The scores after some tokens, which follow the first so many of those that it has seen.
Step = Callable[[np.ndarray, int], np.ndarray]


def compiled(file: Path, threads: int = 1, precision: str = "full") -> tk.Model:
    states = {"present.*": "past_key_values.*"}
    return tk.compile(file, dims=DIMS, states=states, threads=threads, precision=precision)


def ours(model: tk.Model) -> Step:
    def step(tokens: np.ndarray, seen: int) -> np.ndarray:
        return model(tokens[None], np.ones((1, seen + len(tokens)), np.int64))

    return step


def onnxruntime(file: Path, threads: int) -> Step:
    """With one buffer for each cache and its next value, as onnxruntime-genai runs it."""
    import onnxruntime as ort

    session = peers.onnxruntime_session(file, threads, optimized=True)
    binding = session.io_binding()
    shapes = {x.name: (1, x.shape[1], ROOM, DIMS["kv_cache_dim"]) for x in session.get_inputs()[2:]}
    caches = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    values = {name: ort.OrtValue.ortvalue_from_numpy(cache) for name, cache in caches.items()}
    binding.bind_output("logits")
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
        binding.bind_ortvalue_output(name.replace("past_key_values", "present"), value)

    def step(tokens: np.ndarray, seen: int, _alive: object = caches) -> np.ndarray:
        binding.bind_cpu_input("input_ids", tokens[None])
        binding.bind_cpu_input("attention_mask", np.ones((1, seen + len(tokens)), np.int64))
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return step


def llama_cpp(file: Path, threads: int, flash: bool) -> Step:
    import llama_cpp

    model = llama_cpp.Llama(
        str(file),
        n_ctx=ROOM,
        n_threads=threads,
        n_threads_batch=threads,
        flash_attn=flash,
        verbose=False,
    )

    def step(tokens: np.ndarray, seen: int) -> np.ndarray:
        model.n_tokens = seen
        model.eval(tokens.tolist())
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(model.ctx), [model.n_vocab()])

    return step


def plain_loop(size: int) -> Callable[[], object]:
    """Reads so many bytes, as fast as one thread can."""
    block = np.ones(size // 8, np.int64)
    return block.max


def print_row(name: str, count: int, calls: dict[str, Callable[[], object]]) -> dict[str, float]:
    seconds = time_interleaved(calls, seconds=4, rounds=5)
    peer = min(x for who, x in seconds.items() if who not in (*OURS, "loop"))
    rates = (f"{who} {count / x:.0f}" for who, x in seconds.items() if who != "loop")
    ratios = " and ".join(f"{peer / seconds[who]:.2f}" for who in OURS)
    print(f"{name:22} {', '.join(rates)} tokens/s: {ratios} times the faster peer", flush=True)
    return seconds


def compare(form: str, threads: int) -> None:
    file, gguf = smollm.onnx_file(form), smollm.gguf_file(smollm.FORMS[form])
    model = compiled(file, threads)
    steps = {
        "Tensorkiln": ours(model),
        "half": ours(compiled(file, threads, "half")),
        "ONNX Runtime": onnxruntime(file, threads),
        "llama.cpp": llama_cpp(gguf, threads, flash=False),
        "with flash attention": llama_cpp(gguf, threads, flash=True),
    }
    text = smollm.tokens(ROOM)

    def calls(seen: int, count: int) -> dict[str, Callable[[], object]]:
        tokens = text[seen : seen + count]
        return {name: functools.partial(step, tokens, seen) for name, step in steps.items()}

    scores = {name: call().ravel().copy() for name, call in calls(0, PROMPT).items()}
    alike = {name: np.corrcoef(x, scores["ONNX Runtime"])[0, 1] for name, x in scores.items()}
    print(f"{form}, {model.weight_bytes / 1e6:.1f} MB, {threads} thread(s). Correlation of scores:")
    print(", ".join(f"{name} {x:.4f}" for name, x in alike.items()))
    print_row(f"prompt of {PROMPT}", PROMPT, calls(0, PROMPT))
    seen = PROMPT
    for depth in DEPTHS:
        for start in range(seen, depth, PROMPT):
            for call in calls(start, min(depth - start, PROMPT)).values():
                call()
        seen = depth
        # With a tied table and a short cache, a token reads the weights once and little else.
        is_streaming = smollm.FORMS[form] == 4 and depth == DEPTHS[0]
        loop = {"loop": plain_loop(model.weight_bytes)} if is_streaming else {}
        seconds = print_row(f"writing at depth {depth}", 1, calls(depth, 1) | loop)
        if is_streaming:
            rate, share = model.weight_bytes / seconds["loop"], seconds["loop"] / seconds[OURS[0]]
            print(f"{'':22} weights come at {share:.2f} of a plain loop's {rate / 1e9:.1f} GB/s")


def time_compiling(form: str) -> None:
    """From the file to the first token, in a process of its own and with an empty cache."""
    program = f"import language as x; x.first_token({str(smollm.onnx_file(form))!r})"
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", program], cwd=Path(__file__).parent, check=True)
    print(f"{time.perf_counter() - start:.1f} s")


def first_token(file: str) -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TENSORKILN_CACHE"] = cache
        ours(compiled(Path(file)))(np.array([1]), 0)
    # Unlike `ru_maxrss`, this does not start at the parent's size.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print(f"From the file to the first token: {peak >> 10} MB, and ", end="", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Time a language model beside its peers.")
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--forms", nargs="*", choices=smollm.FORMS, default=smollm.FORMS)
    options = parser.parse_args()
    for form in options.forms:
        time_compiling(form)
        for threads in options.threads:
            compare(form, threads)


if __name__ == "__main__":
    main()
