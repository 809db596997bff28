"""Transcribe a WAV file with Whisper tiny, as a C program.

pip install '.[torch]' transformers
python examples/transcribe/transcribe.py speech.wav

The first run exports and builds it. After that, the program that it names needs no Python.
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

import tensorkiln as tk

CHECKPOINT = "openai/whisper-tiny"


class Encode(torch.nn.Module):
    """From 30 seconds of sound to the keys and values that each layer of the decoder attends to."""

    def __init__(self, network, features):
        super().__init__()
        self.network, self.features = network, features
        self.register_buffer("window", torch.hann_window(features.n_fft))
        self.register_buffer("filters", torch.tensor(features.mel_filters.T, dtype=torch.float32))

    def forward(self, sound):
        size, hop = self.features.n_fft, self.features.hop_length
        spectrum = torch.stft(sound, size, hop, window=self.window, return_complex=True)
        power = spectrum.real[:, :-1] ** 2 + spectrum.imag[:, :-1] ** 2
        levels = (self.filters @ power).clamp(min=1e-10).log10()
        levels = (levels.maximum(levels.max() - 8) + 4) / 4
        hidden = self.network.model.encoder(levels[None]).last_hidden_state

        def by_head(x, attention):
            return x.unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)

        attentions = [layer.encoder_attn for layer in self.network.model.decoder.layers]
        heard = [(by_head(x.k_proj(hidden), x), by_head(x.v_proj(hidden), x)) for x in attentions]
        return {"next_heard": heard}


class Decode(torch.nn.Module):
    """From a token, what was heard and what was said so far, to the next token's scores."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, token, heard, said):
        own, cross = transformers.DynamicCache(), transformers.DynamicCache()
        for layer in range(len(said)):
            own.update(*said[layer], layer)
            cross.update(*heard[layer], layer)
        cache = transformers.EncoderDecoderCache(own, cross)
        # With the cache filled, the encoder's own output only has to be there.
        unread = torch.zeros(1, 1, self.network.config.d_model)
        decoded = self.network.model.decoder(
            token.view(1, 1), encoder_hidden_states=unread, past_key_values=cache
        )
        scores = self.network.proj_out(decoded.last_hidden_state[0, 0])
        return {"scores": scores, "next_said": [(x.keys, x.values) for x in own.layers]}


def compile_whisper(network, features):
    """Two entries. The pattern makes states of `heard`, which they share, and of `said`."""
    config = network.config
    layers, heads = config.decoder_layers, config.decoder_attention_heads

    def cache(length):
        shape = 1, heads, length, config.d_model // heads
        return [(torch.zeros(shape), torch.zeros(shape)) for _ in range(layers)]

    length = {2: torch.export.Dim("length", min=0, max=config.max_target_positions - 1)}
    return tk.compile(
        {"encode": Encode(network, features), "decode": Decode(network)},
        args={
            "encode": (torch.zeros(features.n_samples),),
            "decode": (torch.tensor([0]), cache(config.max_source_positions), cache(3)),
        },
        dynamic_shapes={"decode": (None, [(None, None)] * layers, [(length, length)] * layers)},
        states={"next_*": "*"},
        name="net",
    )


def vocabulary(tokenizer, settings):
    """The bytes of each token, in C, and the tokens that have a meaning of their own."""
    byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
    # A token may end in the middle of a character. Those from the end of text on are no text.
    tokens = tokenizer.convert_ids_to_tokens(range(settings.eos_token_id))
    texts = ("".join(f"\\{byte_of[letter]:o}" for letter in token) for token in tokens)
    numbers = {
        "END_OF_TEXT": settings.eos_token_id,
        "START": settings.decoder_start_token_id,
        "FIRST_LANGUAGE": min(settings.lang_to_id.values()),
        "LAST_LANGUAGE": max(settings.lang_to_id.values()),
        "TRANSCRIBE": settings.task_to_id["transcribe"],
        "NO_TIMESTAMPS": settings.no_timestamps_token_id,
    }
    arrays = {
        "int NEVER": settings.suppress_tokens,
        "int NEVER_FIRST": settings.begin_suppress_tokens,
        "char *const PIECES": [f'"{text}"' for text in texts],
    }
    lines = [f"enum {{ {name} = {number} }};" for name, number in numbers.items()]
    for declaration, items in arrays.items():
        lines += [f"static const {declaration}[] = {{", *(f"{item}," for item in items), "};"]
    return "\n".join([*lines, ""])


def build(checkpoint, program):
    network = transformers.WhisperForConditionalGeneration.from_pretrained(
        checkpoint, dtype=torch.float32
    )
    processor = transformers.WhisperProcessor.from_pretrained(checkpoint)
    model = compile_whisper(network, processor.feature_extractor)
    model.save(folder := program.parent / "net")
    words = vocabulary(processor.tokenizer, network.generation_config)
    (program.parent / "vocabulary.h").write_text(words)
    compiler = shlex.split(os.environ.get("CC", "cc"))
    flags = ["-O2", *model.manifest.cflags, "-I.", "-I.."]
    sources = [Path(__file__).resolve().with_suffix(".c"), *model.manifest.sources]
    subprocess.run([*compiler, *flags, *sources, "-lm", "-o", program], cwd=folder, check=True)


def main():
    parser = argparse.ArgumentParser(description="Transcribe speech with Whisper, in C.")
    parser.add_argument("wav", type=Path, help="a WAV file of 16-bit samples")
    parser.add_argument("--checkpoint", default=CHECKPOINT, help="a multilingual Whisper")
    parser.add_argument("--build", type=Path, default=Path("build"), help="where the C goes")
    options = parser.parse_args()
    if not options.wav.is_file():
        parser.error(f"there is no file {options.wav}")
    program = options.build.resolve() / Path(options.checkpoint).name / "transcribe"
    if not program.exists():
        print(f"Building {program}", file=sys.stderr)
        build(options.checkpoint, program)
    return subprocess.run([program, options.wav]).returncode


if __name__ == "__main__":
    sys.exit(main())
