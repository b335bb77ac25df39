"""The tiny models that llama.cpp's own `test-llama-archs` writes, one or two for each of its architectures."""

import gguf
import numpy as np


def cleaned(source, destination):
    """With all its keys. Its random output scales are dropped, and its norms' gains moved from about 0 to about 1."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(destination, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture" and field.contents() != []:
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for tensor in reader.tensors:
        if tensor.name.endswith((".scale", ".input_scale")) and "ffn_gate_inp" not in tensor.name:
            continue
        is_gain = "norm" in tensor.name and not tensor.name.endswith(".bias")
        # Gemma 4 does not scale its scores. With unit queries it would amplify ggml's rounding of GELU 1,000 times.
        is_gain &= not (writer.arch == "gemma4" and "attn_q_norm" in tensor.name)
        writer.add_tensor(tensor.name, np.array(tensor.data) + np.float32(is_gain))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return destination
