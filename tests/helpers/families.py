"""Tiny models of the architectures beyond Llama, Qwen and Gemma. Each setting of their blocks shows in the logits."""

from dataclasses import replace

from tests.helpers.parts import (
    WINDOW,
    YARN,
    attention_biases,
    divisors,
    post_norms,
    qk_norms,
    qwen35,
    with_experts,
    without,
)
from tests.helpers.tiny import VOCABULARY, Tensor, bias, decoder, gain

SCALES = {"embedding_scale": 6.0, "residual_scale": 0.4, "attention.scale": 0.6, "logit_scale": 3.0}
SIGMOID = {"expert_gating_func": 2}
WEIGHTS = {"expert_weights_norm": True, "expert_weights_scale": 2.5}
SECTIONS = {"rope.dimension_sections": [1, 1, 0, 6]}
STILL_PAIRS = {"rope.dimension_sections": [3, 0, 1, 0]}
FUSED_GATE = {"blk.*.ffn_up.weight": Tensor((192, 64))} | without("ffn_gate")
FUSED_QKV = {"blk.*.attn_qkv.weight": Tensor((128, 64))} | without("attn_q", "attn_k", "attn_v")
SECOND_NORM = {"blk.*.post_attention_norm.weight": gain(64)} | without("ffn_norm")
ATTENTION, DENSE_BLOCK = ("attn_q", "attn_k", "attn_v", "attn_output"), ("ffn_gate", "ffn_up", "ffn_down")


def in_layers(layers, tensors):
    return {name.replace("*", str(layer)): tensor for name, tensor in tensors.items() for layer in layers}


def shared(model, layers=(0, 1), gate=True):
    matrices = {"up": (96, 64), "down": (64, 96)} | ({"gate": (96, 64)} if gate else {})
    tensors = {f"blk.*.ffn_{name}_shexp.weight": Tensor(shape) for name, shape in matrices.items()}
    keys = {"expert_shared_count": 1, "expert_shared_feed_forward_length": 96}
    return model.with_keys(keys, feature=False).with_tensors(in_layers(layers, tensors))


def routed(model, layers=(1,), count=8, keys=None):
    """With experts, a bias on their choice and a shared expert in these layers. The others stay dense."""
    mixture = with_experts(model, count=count)
    dense = {f"blk.{layer}." for layer in range(model.keys["block_count"]) if layer not in layers}
    kept = {name: model.tensors.get(name) for name in mixture.tensors if name.startswith(tuple(dense))}
    mixture = mixture.with_tensors(kept, feature=False)
    mixture = mixture.with_keys({"leading_dense_block_count": layers[0]}, feature=False).with_keys(keys or {})
    return mixture.with_tensors(in_layers(layers, {"blk.*.exp_probs_b.bias": Tensor((count,), 0.0, 0.4)}))


def layer_normed(name, *, gated=False, biases=True, norms=("attn_norm", "ffn_norm"), **sizes):
    model = decoder(name, **sizes).with_keys({"attention.layer_norm_rms_epsilon": None}, feature=False)
    model = model.with_keys({"attention.layer_norm_epsilon": 1e-5}).with_tensors(without("ffn_norm"), feature=False)
    # A mean in the stream, for the norm to take away.
    tensors = {f"blk.*.{norm}.weight": gain(64) for norm in norms} | {
        "token_embd.weight": Tensor((VOCABULARY, 64), 0.3)
    }
    model = model.with_tensors(tensors | ({} if gated else without("ffn_gate")), feature=False)
    return model.with_tensors(
        {f"blk.*.{norm}.bias": bias(64) for norm in norms} | {"output_norm.bias": bias(64)} if biases else {}
    )


def all_biased(model, fused=False):
    tensors = {"blk.*.attn_output.bias": bias(64), "blk.*.ffn_up.bias": bias(96), "blk.*.ffn_down.bias": bias(64)}
    if not fused:
        return model.with_tensors(tensors | attention_biases(cached=64))
    model = model.with_tensors(FUSED_QKV | {"blk.*.attn_qkv.weight": Tensor((192, 64))}, feature=False)
    return model.with_tensors(tensors | {"blk.*.attn_qkv.bias": bias(192)})


def head_norms(queries=4, keys=2):
    return {
        "blk.*.attn_q_norm.weight": Tensor((queries, 16), 1, 0.5),
        "blk.*.attn_k_norm.weight": Tensor((keys, 16), 1, 0.5),
    }


def mamba_layers(model, layers, groups=2):
    channels = 128 + 2 * groups * 8
    keys = {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 8, "ssm.time_step_rank": 4}
    tensors = {
        "blk.*.ssm_in.weight": Tensor((128 + channels + 4, 64)),
        "blk.*.ssm_conv1d.weight": Tensor((channels, 4)),
        "blk.*.ssm_conv1d.bias": bias(channels),
        "blk.*.ssm_dt.bias": bias(4),
        "blk.*.ssm_a": Tensor((4, 1), -0.4, 0.1),
        "blk.*.ssm_d": Tensor((4, 1), 1.0, 0.5),
        "blk.*.ssm_norm.weight": Tensor((groups, 128 // groups), 1.0, 0.3),
        "blk.*.ssm_out.weight": Tensor((64, 128)),
    }
    return model.with_keys(keys | {"ssm.group_count": groups}).with_tensors(in_layers(layers, tensors))


def hybrid(model, others):
    """Without attention in these layers."""
    heads = [0 if layer in others else 2 for layer in range(model.keys["block_count"])]
    gone = in_layers(others, without(*ATTENTION, "attn_q_norm", "attn_k_norm", "attn_gate"))
    return model.with_keys({"attention.head_count_kv": heads}).with_tensors(gone, feature=False)


def lfm(name, layers=2):
    model = hybrid(decoder(name, layers=layers, tied=True).with_tensors(qk_norms(16), feature=False), [0])
    tensors = {"in_proj": (192, 64), "conv": (64, 3), "out_proj": (64, 64)}
    model = model.with_tensors({f"blk.0.shortconv.{name}.weight": Tensor(shape) for name, shape in tensors.items()})
    final = {} if name == "lfm3" else {"output_norm.weight": None, "token_embd_norm.weight": gain(64)}
    return model.with_keys({"shortconv.l_cache": 3}).with_tensors(final)


def lfm3():
    keys = WINDOW | {"attention.sliding_window_pattern": [False, True, False], "rope.freq_base_swa": 5.0}
    gates = in_layers([1, 2], {"blk.*.attn_gate.weight": Tensor((4, 64), deviation=0.4)})
    return (
        lfm("lfm3", layers=3)
        .with_keys(keys | {"rope.scaling.factor": 4.0})
        .with_tensors(post_norms() | gates | divisors("rope_freqs", 8, 6))
    )


def nemotron_h(name):
    model = hybrid(decoder(name, layers=3), [0, 2]).with_keys({"attention.layer_norm_epsilon": 1e-5}, feature=False)
    model = model.with_tensors(without("ffn_norm", "ffn_gate") | in_layers([0, 1], without(*DENSE_BLOCK)), False)
    return mamba_layers(model.with_keys({"feed_forward_length": [0, 0, 96]}), [0])


def nemotron_h_moe():
    model = shared(routed(nemotron_h("nemotron_h_moe"), [2], keys=WEIGHTS), [2], gate=False)
    latent = {"latent_down": (32, 64), "latent_up": (64, 32), "up_exps": (8, 96, 32), "down_exps": (8, 32, 96)}
    tensors = {f"blk.2.ffn_{name}.weight": Tensor(shape) for name, shape in latent.items()} | without("ffn_gate_exps")
    return model.with_keys({"moe_latent_size": 32}, feature=False).with_tensors(tensors)


def latent(name, legacy=False, compressed_queries=True):
    """Four heads, whose keys have 16 plain and 8 rotated elements. The latent has 24."""
    tensors = {"blk.*.attn_kv_a_mqa.weight": Tensor((32, 64)), "blk.*.attn_kv_a_norm.weight": gain(24)}
    tensors |= {"blk.*.attn_output.weight": Tensor((64, 48))} | without("attn_q", "attn_k", "attn_v")
    keys = {"attention.kv_lora_rank": 24, "rope.dimension_count": 8, "attention.q_lora_rank": 40 * compressed_queries}
    if compressed_queries:
        tensors |= {"blk.*.attn_q_a.weight": Tensor((40, 64)), "blk.*.attn_q_a_norm.weight": gain(40)}
    tensors |= (
        {"blk.*.attn_q_b.weight": Tensor((96, 40))} if compressed_queries else {"blk.*.attn_q.weight": Tensor((96, 64))}
    )
    if legacy:
        keys |= {"attention.head_count_kv": 4, "attention.key_length": 24, "attention.value_length": 12}
        tensors |= {"blk.*.attn_kv_b.weight": Tensor((4 * 28, 24))}
    else:
        keys |= {"attention.head_count_kv": 1, "attention.key_length": 32, "attention.value_length": 24}
        keys |= {"attention.key_length_mla": 24, "attention.value_length_mla": 12}
        tensors |= {"blk.*.attn_k_b.weight": Tensor((4, 24, 16)), "blk.*.attn_v_b.weight": Tensor((4, 12, 24))}
    keys |= {"leading_dense_block_count": 2, "expert_feed_forward_length": 96, "expert_shared_count": 1}
    return decoder(name).with_keys(keys, feature=False).with_tensors(tensors, feature=False)


def deep(model):
    """llama.cpp knows some models by their depth. Small outputs keep so many layers from amplifying its rounding."""
    return model.with_tensors({"blk.*.post_ffw_norm.weight": Tensor((64,), 0.05, 0)}, feature=False)


def exaone4(**sizes):
    norms = qk_norms(16) | post_norms() | without("attn_norm", "ffn_norm")
    return decoder("exaone4", **sizes).with_tensors(norms | {"token_embd.weight": Tensor((VOCABULARY, 64), 0, 1)})


def muse_glimmer():
    gates = {"blk.*.attn_gate.weight": Tensor((64, 64), deviation=0.4)}
    keys = WINDOW | {"logit_scale": 3.0, "final_logit_softcapping": 2.0, "rope.freq_base_swa": 5.0}
    model = decoder("muse-glimmer", layers=4).with_keys(keys).with_keys({"rope.scaling.factor": 4.0}, feature=False)
    # Outputs this small show the epsilon of the norm after them.
    model = model.with_tensors({"blk.*.ffn_down.weight": Tensor((64, 96), deviation=1e-4)}, feature=False)
    return model.with_tensors(qk_norms(16) | post_norms() | gates)


def qwen3next(legacy=False):
    model = replace(shared_qwen(qwen35()), architecture="qwen3next", features=())
    tensors = without("ssm_beta", "ssm_alpha") | {"blk.*.ssm_ba.weight": Tensor((8, 64), deviation=0.3)}
    if legacy:
        tensors |= without("attn_qkv", "attn_gate") | {"blk.*.ssm_in.weight": Tensor((192, 64))}
    return model.with_tensors(in_layers([0, 2], tensors))


def shared_qwen(model):
    layers = range(model.keys["block_count"])
    return shared(with_experts(model), layers).with_tensors({"blk.*.ffn_gate_inp_shexp.weight": Tensor((64,))})


def gpt2():
    model = all_biased(layer_normed("gpt2", cached_heads=4, tied=True), fused=True)
    return model.with_tensors({"position_embd.weight": Tensor((4096, 64), deviation=0.3)})


LOG_MULTIPLIER = {"rope.scaling.yarn_log_multiplier": 0.3}
GROUPS = {"expert_group_count": 4, "expert_group_used_count": 1}

# One model for each block that no earlier architecture has. These run on every target.
DENSE = {
    "gpt2": gpt2(),
    "nemotron": layer_normed("nemotron").with_keys({"rope.dimension_count": 8}),
    "stablelm": layer_normed("stablelm", gated=True, norms=["attn_norm"]).with_tensors(head_norms()),
    "hunyuan-dense": decoder("hunyuan-dense").with_tensors(qk_norms(16)).with_keys({"rope.scaling.alpha": 1000.0}),
    "muse-glimmer": muse_glimmer(),
    "deepseek2-dense": latent("deepseek2").with_keys(YARN | LOG_MULTIPLIER),
}
MIXTURES = {
    "bailingmoe2": shared(
        routed(decoder("bailingmoe2").with_tensors(FUSED_QKV | qk_norms(16)), keys=SIGMOID | WEIGHTS | GROUPS), [1]
    )
}
RECURRENT = {
    "lfm3": lfm3(),
    "mamba2": mamba_layers(decoder("mamba2").with_tensors(without(*ATTENTION, *DENSE_BLOCK, "ffn_norm")), [0, 1]),
    "nemotron_h_moe": nemotron_h_moe(),
}

# Other arrangements of those blocks.
OTHERS = {
    **{name: decoder(name) for name in ("internlm2", "xverse", "ernie4_5")},
    "chatglm": decoder("chatglm").with_tensors(FUSED_QKV | FUSED_GATE).with_keys({"rope.dimension_count": 8}),
    "exaone": decoder("exaone").with_tensors(divisors("rope_freqs", 8, 6)),
    "arcee": decoder("arcee").with_tensors(without("ffn_gate")),
    "seed_oss": decoder("seed_oss").with_tensors(SECOND_NORM | attention_biases()),
    "exaone4": exaone4(),
    "exaone4-32b-depth": deep(exaone4(layers=64, hidden=8)).with_keys(WINDOW),
    "minicpm": decoder("minicpm"),
    "minicpm-scales": decoder("minicpm").with_keys({k: v for k, v in SCALES.items() if k != "attention.scale"}),
    "granitemoe": shared(with_experts(decoder("granitemoe").with_keys(SCALES))).with_keys(
        {"rope.scaling.finetuned": False}, feature=False
    ),
    "granitehybrid": mamba_layers(hybrid(decoder("granitehybrid").with_keys(SCALES), [0]), [0], groups=1),
    "qwen3vlmoe": with_experts(decoder("qwen3vlmoe").with_tensors(qk_norms(16))).with_keys(
        {"rope.dimension_sections": [3, 0, 1, 0]}
    ),
    "qwen35moe": shared_qwen(replace(qwen35(), architecture="qwen35moe", features=())).with_keys(STILL_PAIRS),
    "qwen35-still-pairs": qwen35().with_keys(STILL_PAIRS),
    "qwen3next": qwen3next(),
    "qwen3next-legacy": qwen3next(legacy=True),
    "glm4": decoder("glm4").with_tensors(FUSED_GATE | post_norms()).with_keys({"rope.dimension_count": 8}),
    "glm4-vision": decoder("glm4").with_tensors(FUSED_GATE | post_norms()).with_keys(SECTIONS),
    "glm4moe": shared(routed(decoder("glm4moe").with_tensors(SECOND_NORM | qk_norms(16)), keys=WEIGHTS), [1]),
    "glm4moe-air": shared(routed(decoder("glm4moe").with_tensors(SECOND_NORM), keys=WEIGHTS), [1]),
    "olmoe": with_experts(decoder("olmoe", cached_heads=4).with_tensors(qk_norms(64)), count=8),
    "mellum": with_experts(decoder("mellum", layers=4).with_tensors(qk_norms(16)), count=8)
    .with_keys(WINDOW | SIGMOID | {"expert_weights_norm": False, "rope.freq_base_swa": 5.0})
    .with_keys(YARN, feature=False),
    "ernie4_5-moe": shared(routed(decoder("ernie4_5-moe"), keys={"interleave_moe_layer_step": 2}), [1]),
    "minimax-m2": routed(decoder("minimax-m2").with_tensors(qk_norms(64, 32)), [0, 1], keys=SIGMOID),
    "deepseek2": shared(routed(latent("deepseek2"), keys=SIGMOID | WEIGHTS), [1]),
    "deepseek2-legacy": shared(routed(latent("deepseek2", legacy=True, compressed_queries=False)), [1]).with_keys(YARN),
    "mistral4": shared(routed(latent("mistral4")), [1])
    .with_keys(YARN | LOG_MULTIPLIER)
    .with_keys({"attention.temperature_scale": 0.5, "attention.temperature_length": 4}),
    "lfm2": lfm("lfm2").with_keys(WINDOW),
    "lfm2moe": routed(lfm("lfm2moe"), keys=SIGMOID),
    "falcon-h1": mamba_layers(decoder("falcon-h1"), [0, 1]).with_tensors(
        {"blk.*.ffn_norm": gain(64)} | without("ffn_norm")
    ),
    "nemotron_h": nemotron_h("nemotron_h"),
    "starcoder2": all_biased(layer_normed("starcoder2", cached_heads=4)),
    "orion": layer_normed("orion", gated=True, cached_heads=4),
    "phi2": all_biased(layer_normed("phi2", norms=["attn_norm"], cached_heads=4))
    .with_tensors({"output.bias": bias(VOCABULARY)})
    .with_keys({"rope.dimension_count": 8}),
    "gptneox": all_biased(layer_normed("gptneox", cached_heads=4), fused=True).with_keys(
        {"use_parallel_residual": True}
    ),
    "falcon": layer_normed("falcon", norms=["attn_norm"]).with_tensors(FUSED_QKV),
    "falcon-40b": layer_normed("falcon", norms=["attn_norm", "attn_norm_2"]).with_tensors(FUSED_QKV),
    "stablelm-3b": layer_normed("stablelm", gated=True).with_tensors(attention_biases()),
    "command-r": layer_normed("command-r", gated=True, biases=False, norms=["attn_norm"], tied=True).with_keys(
        {"logit_scale": 0.25}
    ),
    "command-r-plus-depth": layer_normed(
        "command-r", gated=True, biases=False, norms=["attn_norm"], tied=True, layers=64, hidden=8
    ).with_tensors(head_norms()),
    "cohere2": layer_normed("cohere2", gated=True, biases=False, norms=["attn_norm"], tied=True, layers=4).with_keys(
        WINDOW | {"logit_scale": 0.25}
    ),
}
