"""Chat with SmolLM2-135M-Instruct, in 4 bits, as a C program.

pip install '.[torch]' transformers
python examples/chat/chat.py "Why is the sky blue?"

The first run exports, quantizes and builds it. Without a question, it asks for one after another.
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST_CALL, LONGEST_CHAT = 128, 2048


def export(checkpoint):
    """From some tokens and the cache of those before, the next token's scores and the new cache."""
    import torch
    from transformers import AutoModelForCausalLM, DynamicCache

    import tensorkiln as tk

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.network = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32)

        def forward(self, ids, past):
            cache = DynamicCache()
            for layer, (keys, values) in enumerate(past):
                cache.update(keys, values, layer)
            logits = self.network(ids, past_key_values=cache, logits_to_keep=1).logits
            return {"scores": logits[0, 0], "present": [(x.keys, x.values) for x in cache.layers]}

    step = Step()
    config = step.network.config
    count = torch.export.Dim("count", min=1, max=LONGEST_CALL)
    seen = torch.export.Dim("seen", min=0, max=LONGEST_CHAT)
    cached = torch.zeros(1, config.num_key_value_heads, 3, config.head_dim)
    args = (torch.zeros(1, 2, dtype=torch.int64), [(cached, cached)] * config.num_hidden_layers)
    varying = ({1: count}, [({2: seen}, {2: seen})] * config.num_hidden_layers)
    return tk.export(step, args, dynamic_shapes=varying)


def vocabulary(tokenizer):
    """The bytes of each token, in C. A token may end in the middle of a character."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    texts = ("".join(f"\\{byte_of[letter]:o}" for letter in token) for token in tokens)
    pieces = "".join(f'"{text}",\n' for text in texts)
    end = f"enum {{ END_OF_TURN = {tokenizer.eos_token_id} }};\n"
    return f"{end}static const char *const PIECES[] = {{\n{pieces}}};\n"


def build(checkpoint, tokenizer, program):
    import tensorkiln as tk

    quantized = tk.quantize(export(checkpoint), weights="int4", activations="dynamic")
    model = tk.compile(quantized, name="net", states={"present_*": "past_*"}, precision="half")
    model.save(folder := program.parent / "net")
    (program.parent / "vocabulary.h").write_text(vocabulary(tokenizer))
    command = [
        *shlex.split(os.environ.get("CC", "cc")),
        "-O2",
        *model.manifest.cflags,
        "-I.",
        "-I..",
    ]
    sources = [Path(__file__).resolve().with_suffix(".c"), *model.manifest.sources]
    subprocess.run([*command, *sources, "-lm", "-o", program], cwd=folder, check=True)


def turn(tokenizer, question, is_first):
    """The tokens from the end of the last answer to the start of the next."""
    mark = "(the last answer)"
    earlier = [{"role": "user", "content": ""}, {"role": "assistant", "content": mark}]
    messages = [*([] if is_first else earlier), {"role": "user", "content": question}]
    text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return tokenizer.encode(text if is_first else text.partition(mark)[2], add_special_tokens=False)


def main():
    parser = argparse.ArgumentParser(description="Chat with a small language model, in C.")
    parser.add_argument("questions", nargs="*", help="by default, the lines of the standard input")
    parser.add_argument("--checkpoint", default=CHECKPOINT)
    parser.add_argument("--build", type=Path, default=Path("build"), help="where the C goes")
    options = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(options.checkpoint)
    program = options.build.resolve() / Path(options.checkpoint).name / "chat"
    if not program.exists():
        print(f"Building {program}", file=sys.stderr)
        build(options.checkpoint, tokenizer, program)
    if not options.questions:
        print("Ask a question on each line.", file=sys.stderr)
    with subprocess.Popen([program], stdin=subprocess.PIPE, text=True) as chat:
        for number, question in enumerate(options.questions or sys.stdin):
            if chat.poll() is not None:
                break
            tokens = turn(tokenizer, question.strip(), number == 0)
            print(len(tokens), *tokens, file=chat.stdin, flush=True)
    return chat.returncode


if __name__ == "__main__":
    sys.exit(main())
