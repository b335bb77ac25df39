"""What several tiny models share."""

import numpy as np

from tests.helpers.tiny import Tensor, bias, decoder, gain

WINDOW = {"attention.sliding_window": 5}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 8.0, "rope.scaling.original_context_length": 32}


def without(*names):
    return {f"blk.*.{name}.weight": None for name in names}


def attention_biases(queries=64, cached=32):
    return {"blk.*.attn_q.bias": bias(queries), "blk.*.attn_k.bias": bias(cached), "blk.*.attn_v.bias": bias(cached)}


def qk_norms(queries, keys=None):
    return {"blk.*.attn_q_norm.weight": gain(queries), "blk.*.attn_k_norm.weight": gain(keys or queries)}


def post_norms(width=64):
    return {"blk.*.post_attention_norm.weight": gain(width), "blk.*.post_ffw_norm.weight": gain(width)}


def divisors(name, pairs, largest):
    return {f"{name}.weight": Tensor((pairs,), values=np.linspace(largest, 1.5, pairs))}


def with_experts(model, count=4, used=2, hidden=96):
    width = model.keys["embedding_length"]
    tensors = {
        "blk.*.ffn_gate_inp.weight": Tensor((count, width)),
        "blk.*.ffn_gate_exps.weight": Tensor((count, hidden, width)),
        "blk.*.ffn_up_exps.weight": Tensor((count, hidden, width)),
        "blk.*.ffn_down_exps.weight": Tensor((count, width, hidden)),
    }
    keys = {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": hidden}
    return model.with_keys(keys, feature=False).with_tensors(tensors | without("ffn_gate", "ffn_up", "ffn_down"), False)


def qwen35(key_heads=2):
    keys = {"ssm.conv_kernel": 4, "ssm.state_size": 16, "ssm.time_step_rank": 4, "ssm.inner_size": 64}
    keys |= {"ssm.group_count": key_heads, "rope.dimension_count": 16, "rope.dimension_sections": [3, 3, 2, 0]}
    model = decoder("qwen35", head_size=32, layers=4).with_keys(keys | {"full_attention_interval": 2})
    tensors = {"blk.*.post_attention_norm.weight": gain(64)} | without("ffn_norm")
    channels = 64 + 32 * key_heads
    for layer in (0, 2):
        recurrent = {
            "attn_qkv.weight": Tensor((channels, 64)),
            "attn_gate.weight": Tensor((64, 64)),
            "ssm_conv1d.weight": Tensor((channels, 4)),
            "ssm_dt.bias": bias(4),
            "ssm_a": Tensor((4,), -0.3, 0.05),
            "ssm_beta.weight": Tensor((4, 64)),
            "ssm_alpha.weight": Tensor((4, 64)),
            "ssm_norm.weight": gain(16),
            "ssm_out.weight": Tensor((64, 64)),
            **{f"attn_{name}.weight": None for name in ("q", "k", "v", "output")},
        }
        full = {"attn_q.weight": Tensor((256, 64)), "attn_q_norm.weight": gain(32), "attn_k_norm.weight": gain(32)}
        tensors |= {f"blk.{layer}.{name}": tensor for name, tensor in recurrent.items()}
        tensors |= {f"blk.{layer + 1}.{name}": tensor for name, tensor in full.items()}
    return model.with_tensors(tensors, feature=False)
