"""Generate text with distilgpt2, compiled to C with its key-value cache as a state.

pip install 'tensorkiln[torch]' transformers
python examples/text/generate.py "The kiln was"
"""

import argparse

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import tensorkiln as tk

MODEL = "distilbert/distilgpt2"
LONGEST_CALL = 32
LONGEST_TEXT = 256


class Step(torch.nn.Module):
    """From some tokens and the cache of those before, the next token's scores and the new cache."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, ids, past):
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(past):
            cache.update(keys, values, layer)
        logits = self.network(ids, past_key_values=cache, logits_to_keep=1).logits
        return {"scores": logits[0, 0], "present": [(x.keys, x.values) for x in cache.layers]}


def examples(config):
    """Example inputs, and which of their sizes vary."""
    count = torch.export.Dim("count", min=1, max=LONGEST_CALL)
    seen = torch.export.Dim("seen", min=0, max=LONGEST_TEXT)
    cached = torch.zeros(1, config.n_head, 3, config.n_embd // config.n_head)
    args = (torch.zeros(1, 2, dtype=torch.int64), [(cached, cached)] * config.n_layer)
    return args, ({1: count}, [({2: seen}, {2: seen})] * config.n_layer)


def compile_step(network):
    args, dynamic_shapes = examples(network.config)
    states = {"present_*": "past_*"}
    return tk.compile(Step(network), args=args, dynamic_shapes=dynamic_shapes, states=states)


def continuation(step, prompt, count):
    """The most likely token, `count` times over. The compiled model keeps the cache."""
    step.reset()
    for start in range(0, len(prompt), LONGEST_CALL):
        scores = step(np.array([prompt[start : start + LONGEST_CALL]]))
    for _ in range(count):
        yield (token := int(scores.argmax()))
        scores = step(np.array([[token]]))


def main():
    parser = argparse.ArgumentParser(description="Continue a text with distilgpt2.")
    parser.add_argument("prompt")
    parser.add_argument("--tokens", type=int, default=24, help="how many to add")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    prompt = tokenizer.encode(options.prompt) or [tokenizer.bos_token_id]
    if len(prompt) + options.tokens > LONGEST_TEXT:
        parser.error(f"the cache holds {LONGEST_TEXT} tokens")
    step = compile_step(AutoModelForCausalLM.from_pretrained(MODEL))
    print(options.prompt, end="")
    for token in continuation(step, prompt, options.tokens):
        print(tokenizer.decode([token]), end="", flush=True)
    print()


if __name__ == "__main__":
    main()
