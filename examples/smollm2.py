"""Fetch SmolLM2-Instruct, make a quantised GGUF file of it, compile that for the NPU and ask it a question.

Most people download a GGUF file and start at `ggmlc compile`. This needs neither PyTorch nor llama.cpp.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np

from ggmlc.support.hub_library import hub


def read_safetensors(path):
    """Each bfloat16 tensor as float32. The safetensors package cannot hand bfloat16 to numpy."""
    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_size))
    header.pop("__metadata__", None)
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        stored = np.fromfile(path, np.uint8, stop - start, offset=8 + header_size + start)
        yield name, gguf.dequantize(stored, gguf.GGMLQuantizationType[entry["dtype"]]).reshape(entry["shape"])


def add_vocabulary(writer, checkpoint):
    tokenizer = json.loads((checkpoint / "tokenizer.json").read_bytes())
    ids = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"] if token["special"]}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer, quiet=True)


def write_gguf(path, size="135M", quantisation="Q8_0"):
    name = f"SmolLM2-{size}-Instruct"
    checkpoint = Path(hub.snapshot_download(f"HuggingFaceTB/{name}", allow_patterns=["*.json", "model.safetensors"]))
    config = json.loads((checkpoint / "config.json").read_bytes())
    head_size = config["hidden_size"] // config["num_attention_heads"]

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name(name)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    add_vocabulary(writer, checkpoint)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for source_name, values in read_safetensors(checkpoint / "model.safetensors"):
        if source_name.endswith(("q_proj.weight", "k_proj.weight")):
            # The checkpoint pairs the two halves of a head for rotation; GGUF's llama pairs neighbours.
            values = values.reshape(-1, 2, head_size // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        kind = gguf.GGMLQuantizationType[quantisation if values.ndim == 2 else "F32"]
        writer.add_tensor(names.get_name(source_name, [".weight"]), gguf.quantize(values, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def ggmlc(*arguments):
    print("$ ggmlc", subprocess.list2cmdline(arguments), flush=True)
    if status := subprocess.run([sys.executable, "-m", "ggmlc", *arguments]).returncode:
        sys.exit(status)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=["135M", "360M"], default="135M")
    parser.add_argument("--type", choices=["Q8_0", "Q4_0", "F16", "F32"], default="Q8_0")
    parser.add_argument("--folder", type=Path, default=Path("models"))
    arguments = parser.parse_args()

    model = arguments.folder / f"smollm2-{arguments.size}-{arguments.type}.gguf".lower()
    arguments.folder.mkdir(exist_ok=True)
    write_gguf(model, arguments.size, arguments.type)
    artefact = f"{model.with_suffix('')}-npu"
    ggmlc("compile", str(model), "--target", "npu", "-o", artefact, "--force")
    ggmlc("run", artefact, "--prompt", "What is the capital of France?", "--max-tokens", "40")


if __name__ == "__main__":
    main()
