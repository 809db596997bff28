"""SmolLM2-135M-Instruct in the files that its peers' own tools write, kept in the user's cache."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx

import tensorkiln as tk
from zoo import EXPORTS

CHECKPOINT = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The bits of each form: onnxruntime-genai's 4-bit export, and its float one as `quantize` and as
# ONNX Runtime quantize it.
FORMS = {"genai": 4, "own": 4, "int8": 8}
_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}


def tokens(count: int) -> np.ndarray:
    """Of the project's own manual."""
    from tokenizers import Tokenizer

    text = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text(encoding="utf-8")
    return np.array(Tokenizer.from_pretrained(CHECKPOINT).encode(text).ids[:count])


def onnx_file(form: str) -> Path:
    if form == "genai":
        return _exported("int4")
    if (file := EXPORTS / f"smollm-{form}.onnx").exists():
        return file
    if form == "own":
        onnx.save(tk.quantize(_exported("fp32"), weights="int4", activations="dynamic"), file)
    else:
        from onnxruntime.quantization import quantize_dynamic

        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(_exported("fp32"), file, ["MatMul"], extra_options=options)
    return file


def _exported(precision: str) -> Path:
    folder = EXPORTS / f"smollm-{precision}"
    if not (folder / "model.onnx").exists():
        command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", CHECKPOINT]
        command += ["-p", precision, "-e", "cpu", "-o", str(folder), "-c", str(EXPORTS / "hub")]
        command += ["--extra_options", "prune_lm_head=true", "hf_token=false"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return folder / "model.onnx"


def gguf_file(bits: int) -> Path:
    """Q4_0 or Q8_0. In both, llama.cpp keeps a tied embedding of this width in Q8_0."""
    if not (file := EXPORTS / f"smollm-q{bits}_0.gguf").exists():
        _write_gguf(draft := file.with_suffix(".draft"), f"Q{bits}_0")
        draft.rename(file)
    return file


def _write_gguf(file: Path, kind: str) -> None:
    import gguf
    from transformers import AutoModelForCausalLM

    network = AutoModelForCausalLM.from_pretrained(CHECKPOINT, dtype="float32")
    config, writer = network.config, gguf.GGUFWriter(file, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")

    def add(name: str, source: str, kind: str = kind) -> None:
        weight = network.model.get_submodule(source).weight.detach().numpy()
        if name.endswith(("attn_q", "attn_k")):
            # llama.cpp turns neighbouring features, and transformers the two halves of a head.
            halves = weight.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        stored = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        writer.add_tensor(f"{name}.weight", gguf.quantize(weight, stored), raw_dtype=stored)

    add("token_embd", "embed_tokens", "Q8_0")
    add("output_norm", "norm")
    for layer in range(config.num_hidden_layers):
        for source, name in _NAMES.items():
            add(f"blk.{layer}.{name}", f"layers.{layer}.{source}")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
