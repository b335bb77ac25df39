"""A model for each kind of block, with the layer shapes of a well-known one and about 500 MB of random Q4_0 weights."""

from benchmarks.inputs import FOLDER, byte_pairs
from tests.helpers.families import ATTENTION, DENSE_BLOCK, in_layers
from tests.helpers.parts import attention_biases, post_norms, qk_norms, with_experts, without
from tests.helpers.tiny import Tensor, Type, bias, decoder, gain

TOKENS = 49152


def _llama():
    """Llama 3.2 1B."""
    return decoder("llama", width=2048, heads=32, cached_heads=8, hidden=8192, layers=13, tied=True)


def _gemma3():
    """Gemma 3 4B."""
    model = decoder("gemma3", width=2560, heads=8, cached_heads=4, head_size=256, hidden=10240, layers=8, tied=True)
    return model.with_keys({"attention.sliding_window": 1024}).with_tensors(qk_norms(256) | post_norms(2560))


def _starcoder2():
    """StarCoder2 3B."""
    model = decoder("starcoder2", width=3072, heads=24, cached_heads=2, hidden=12288, layers=8, tied=True)
    biased = {"attn_norm": 3072, "ffn_norm": 3072, "attn_output": 3072, "ffn_up": 12288, "ffn_down": 3072}
    tensors = {f"blk.*.{name}.bias": bias(size) for name, size in biased.items()} | {"output_norm.bias": bias(3072)}
    model = model.with_keys({"attention.layer_norm_rms_epsilon": None, "attention.layer_norm_epsilon": 1e-5})
    return model.with_tensors(tensors | attention_biases(3072, 256) | without("ffn_gate"))


def _deepseek2():
    """The attention of DeepSeek-V2-Lite."""
    model = decoder("deepseek2", width=2048, heads=16, cached_heads=1, hidden=8192, layers=11)
    sizes = {"kv_lora_rank": 512, "q_lora_rank": 0, "key_length": 576, "value_length": 512}
    sizes |= {"key_length_mla": 192, "value_length_mla": 128}
    keys = {"rope.dimension_count": 64, "leading_dense_block_count": 11, "expert_feed_forward_length": 1408}
    shapes = {"q": (3072, 2048), "kv_a_mqa": (576, 2048), "k_b": (16, 512, 128), "v_b": (16, 128, 512)}
    tensors = {f"blk.*.attn_{name}.weight": Tensor(shape) for name, shape in shapes.items()}
    model = model.with_keys(
        keys | {f"attention.{name}": size for name, size in sizes.items()} | {"expert_shared_count": 1}
    )
    return model.with_tensors(tensors | {"blk.*.attn_kv_a_norm.weight": gain(512)} | without("attn_k", "attn_v"))


def _qwen3moe():
    """Qwen3 30B-A3B, with half its experts."""
    model = decoder("qwen3moe", width=2048, heads=32, cached_heads=4, head_size=128, layers=3, tied=True)
    return with_experts(model.with_tensors(qk_norms(128)), count=64, used=8, hidden=768)


def _lfm2():
    """LFM2 1.2B."""
    convolved = [layer for layer in range(12) if layer % 3 != 2]
    model = decoder("lfm2", width=2048, heads=32, cached_heads=8, hidden=8192, layers=12, tied=True)
    shapes = {"in_proj": (6144, 2048), "out_proj": (2048, 2048)}
    tensors = {f"blk.*.shortconv.{name}.weight": Tensor(shape) for name, shape in shapes.items()}
    tensors |= {"blk.*.shortconv.conv.weight": Tensor((2048, 3))} | without(*ATTENTION, "attn_q_norm", "attn_k_norm")
    heads = [0 if layer in convolved else 8 for layer in range(12)]
    model = model.with_keys({"shortconv.l_cache": 3, "attention.head_count_kv": heads}).with_tensors(qk_norms(64))
    final = {"output_norm.weight": None, "token_embd_norm.weight": gain(2048)}
    return model.with_tensors(in_layers(convolved, tensors) | final)


def _qwen35():
    """Qwen 3.5 2B."""
    model = decoder("qwen35", width=2048, heads=8, cached_heads=2, head_size=256, hidden=6144, layers=12, tied=True)
    keys = {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.time_step_rank": 16, "ssm.inner_size": 2048}
    keys |= {"ssm.group_count": 16, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    shapes = {"attn_qkv": (6144, 2048), "attn_gate": (2048, 2048), "ssm_out": (2048, 2048), "ssm_conv1d": (6144, 4)}
    shapes |= {"ssm_beta": (16, 2048), "ssm_alpha": (16, 2048)}
    delta = {f"blk.*.{name}.weight": Tensor(shape) for name, shape in shapes.items()} | without(*ATTENTION)
    delta |= {
        "blk.*.ssm_dt.bias": bias(16),
        "blk.*.ssm_a": Tensor((16,), -0.3, 0.05),
        "blk.*.ssm_norm.weight": gain(128),
    }
    full = {"blk.*.attn_q.weight": Tensor((4096, 2048))} | qk_norms(256)
    return model.with_keys(keys | {"full_attention_interval": 4}).with_tensors(
        in_layers([layer for layer in range(12) if layer % 4 != 3], delta)
        | in_layers(range(3, 12, 4), full)
        | {"blk.*.post_attention_norm.weight": gain(2048)}
        | without("ffn_norm")
    )


def _mamba2():
    """Mamba2 1.3B."""
    keys = {"conv_kernel": 4, "inner_size": 4096, "state_size": 128, "time_step_rank": 64, "group_count": 1}
    tensors = {
        "in.weight": Tensor((8512, 2048)),
        "conv1d.weight": Tensor((4352, 4)),
        "conv1d.bias": bias(4352),
        "dt.bias": bias(64),
        "a": Tensor((64, 1), -0.4, 0.05),
        "d": Tensor((64, 1), 1.0, 0.5),
        "norm.weight": Tensor((1, 4096), 1.0, 0.3),
        "out.weight": Tensor((2048, 4096)),
    }
    model = decoder("mamba2", width=2048, layers=30, tied=True).with_keys({f"ssm.{k}": v for k, v in keys.items()})
    gone = without(*ATTENTION, *DENSE_BLOCK, "ffn_norm")
    return model.with_tensors({f"blk.*.ssm_{name}": tensor for name, tensor in tensors.items()} | gone)


FAMILIES = {
    make.__name__[1:]: make for make in (_llama, _gemma3, _starcoder2, _deepseek2, _qwen3moe, _lfm2, _qwen35, _mamba2)
}


def family(name):
    if (path := FOLDER / f"{name}-Q4_0.gguf").exists():
        return path
    model, (tokens, merges) = FAMILIES[name](), byte_pairs(TOKENS)
    tables = [table for table in ("token_embd.weight", "output.weight") if model.tensors[table]]
    model = model.with_tensors(dict.fromkeys(tables, Tensor((TOKENS, model.keys["embedding_length"]))))
    # llama-quantize leaves vectors and small kernels as floats.
    matrices = {
        name: Tensor(tensor.shape, deviation=0.02, kind=Type.Q4_0)
        for name, tensor in model.tensors.items()
        if tensor and min(tensor.shape[-2:]) >= 128 and len(tensor.shape) > 1
    }
    words = {"tokens": tokens, "merges": merges, "token_type": [1] * (TOKENS - 3) + [3] * 3}
    words |= {"bos_token_id": TOKENS - 2, "eos_token_id": TOKENS - 1}
    model = model.with_tensors(matrices).with_general({f"tokenizer.ggml.{key}": value for key, value in words.items()})
    FOLDER.mkdir(parents=True, exist_ok=True)
    return model.write(path)
