"""Generates models of real shapes with random weights. `python -m benchmarks.inputs 1B Q4_0` prints one's path."""

import itertools
import os
import sys
from pathlib import Path

import gguf
import numpy as np

from tests.helpers.tiny import TEMPLATE, Model, NewType, Tensor, Type

FOLDER = Path(os.environ.get("GGMLC_BENCHMARK_FOLDER", Path.home() / ".cache" / "ggmlc-benchmarks"))

# Width, layers, heads, cached heads, hidden size, tied output, experts: the layer shapes of well-known models.
SHAPES = {
    "layer": (2048, 1, 32, 8, 8192, False, 0),
    "300M": (2048, 4, 32, 8, 8192, True, 0),
    "1B": (2048, 16, 32, 8, 8192, True, 0),  # Llama 3.2 1B
    "3B": (3072, 28, 24, 8, 8192, True, 0),  # Llama 3.2 3B
    "8B": (4096, 32, 32, 8, 14336, False, 0),  # Llama 3.1 8B, given its 128,256 tokens
    "7B": (4096, 32, 32, 8, 14336, False, 0),  # Mistral 7B
    "30B": (6656, 60, 52, 52, 17920, False, 0),  # LLaMA 30B
    "MoE": (2048, 8, 32, 8, 768, True, 64),
    "MoE-4": (2048, 8, 32, 8, 768, True, 4),
    "MoE-dense": (2048, 8, 32, 8, 4 * 768, True, 0),
}
_ROWS_AT_ONCE = 4096


def _tensor_type(name, layer, layers, quantisation, tied):
    """The mixtures that llama-quantize makes."""
    output = name == "output" or (name == "token_embd" and tied)
    if quantisation == "Q4_0":
        return Type.Q6_K if output else Type.Q4_0
    if quantisation != "Q4_K_M":
        return (Type.__members__ | NewType.__members__)[quantisation]
    eighth = layers // 8
    favoured = layer is not None and (layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2)
    return Type.Q6_K if output or (favoured and name.startswith(("attn_v", "ffn_down"))) else Type.Q4_K


def byte_pairs(size):
    """Every byte, then words that merges build a letter at a time."""
    tokens, merges = list(gguf.vocab.bytes_to_unicode().values()), []
    letters = "Ġetaoinsrh"
    words = ("".join(word) for length in itertools.count(2) for word in itertools.product(letters, repeat=length))
    for word in itertools.islice(words, size - len(tokens) - 3):
        tokens.append(word)
        merges.append(f"{word[:-1]} {word[-1]}")
    return [*tokens, "<|endoftext|>", "<|im_start|>", "<|im_end|>"], merges


def _tensors(shape, quantisation, vocabulary):
    width, layers, heads, cached_heads, hidden, tied, experts = SHAPES[shape]
    cached, stack, suffix = width // heads * cached_heads, [experts] if experts else [], "_exps" if experts else ""
    once = {"token_embd": [vocabulary, width], "output_norm": [width]} | (
        {} if tied else {"output": [vocabulary, width]}
    )
    each = {
        "attn_norm": [width],
        "attn_q": [width, width],
        "attn_k": [cached, width],
        "attn_v": [cached, width],
        "attn_output": [width, width],
        "ffn_norm": [width],
        f"ffn_gate{suffix}": [*stack, hidden, width],
        f"ffn_up{suffix}": [*stack, hidden, width],
        f"ffn_down{suffix}": [*stack, width, hidden],
    } | ({"ffn_gate_inp": [experts, width]} if experts else {})
    for layer in [None, *range(layers)]:
        for name, sizes in (once if layer is None else each).items():
            plain = len(sizes) == 1 or name == "ffn_gate_inp"
            kind = Type.F32 if plain else _tensor_type(name, layer, layers, quantisation, tied)
            yield f"{name}.weight" if layer is None else f"blk.{layer}.{name}.weight", sizes, kind


def _data(name, sizes, kind):
    if len(sizes) == 1:
        return np.ones(sizes, np.float32)
    rows = (min(int(np.prod(sizes[:-1])), _ROWS_AT_ONCE), sizes[-1])
    some = Tensor(rows, deviation=0.02, kind=kind).data(name)
    return np.resize(some, (*sizes[:-1], some.shape[-1]))


def model(shape, quantisation, vocabulary=49152, used_experts=4):
    width, layers, heads, cached_heads, hidden, _, experts = SHAPES[shape]
    path = FOLDER / f"{shape}-{quantisation}-{vocabulary}{f'-{used_experts}' if experts else ''}.gguf"
    if path.exists():
        return path
    FOLDER.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path.with_suffix(f".{os.getpid()}"), "llama")
    writer.add_name(path.stem)
    writer.add_file_type(getattr(gguf.LlamaFileType, f"MOSTLY_{quantisation}", gguf.LlamaFileType.GUESSED))
    writer.add_block_count(layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(cached_heads)
    writer.add_rope_dimension_count(width // heads)
    writer.add_rope_freq_base(500_000.0)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocabulary)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(used_experts)
    tokens, merges = byte_pairs(vocabulary)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([1] * (vocabulary - 3) + [3] * 3)
    writer.add_token_merges(merges)
    writer.add_bos_token_id(vocabulary - 2)
    writer.add_eos_token_id(vocabulary - 1)
    writer.add_unk_token_id(vocabulary - 3)
    writer.add_pad_token_id(vocabulary - 1)
    writer.add_chat_template(TEMPLATE)
    tensors = list(_tensors(shape, quantisation, vocabulary))
    for name, sizes, kind in tensors:
        stored = gguf.quant_shape_to_byte_shape(sizes, kind)
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), int(np.prod(stored)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in tensors:
        writer.write_tensor_data(_data(*tensor))
    writer.close()
    return writer.path.replace(path)


def adapter(shape, rank=16):
    """A LoRA adapter for every matrix of every layer."""
    tensors = {}
    for name, sizes, _ in _tensors(shape, "F16", 0):
        if name.startswith("blk.") and len(sizes) == 2:
            tensors[f"{name}.lora_a"] = Tensor((rank, sizes[1]), kind=Type.F16)
            tensors[f"{name}.lora_b"] = Tensor((sizes[0], rank), kind=Type.F16)
    keys = {"general.type": "adapter", "adapter.type": "lora"}
    return Model("llama", {}, tensors, keys).write(FOLDER / f"{shape}-lora.gguf")


if __name__ == "__main__":
    print(model(*sys.argv[1:3], *map(int, sys.argv[3:])))
