"""The tiny models whose logits llama.cpp has recorded: every architecture, rotary form and type."""

from pathlib import Path

import gguf
import numpy as np

from tests.helpers import families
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
from tests.helpers.tiny import VOCABULARY, Model, NewType, Tensor, Type, bias, decoder, gain, seeded

TOKENS = seeded("tokens").randint(0, VOCABULARY - 4, 24).tolist()
STEPS = [9, 1, 1, 1, 1, 11]  # a prompt, single tokens and a later run of several: all longer than the windows
COLUMNS = 32  # of the logits that are recorded
RECORDING = Path(__file__).parents[1] / "data" / "llama_cpp_logits.npz"
TOLERANCE = 5e-3  # ggml looks GELU up in float16, which alone explains 1e-3


def recorded(name):
    with np.load(RECORDING) as logits:
        return logits[name]


def relative_error(actual, expected):
    """The worst over the positions."""
    difference = actual[..., : expected.shape[-1]] - expected
    return float((np.linalg.norm(difference, axis=-1) / np.linalg.norm(expected, axis=-1)).max())


def phi3(rotated=16):
    fused = {"blk.*.attn_qkv.weight": Tensor((128, 64)), "blk.*.ffn_up.weight": Tensor((192, 64))}
    model = decoder("phi3").with_tensors(fused | without("attn_q", "attn_k", "attn_v", "ffn_gate"), feature=False)
    return model.with_keys({"rope.dimension_count": rotated}, feature=rotated != 16).with_keys(WINDOW, feature=False)


def longrope(original):
    factors = divisors("rope_factors_long", 8, 9) | divisors("rope_factors_short", 8, 2)
    model = phi3().with_tensors(factors, feature=False).with_keys({"rope.scaling.attn_factor": 1.3})
    return model.with_keys({"rope.scaling.original_context_length": original}, feature=original < 4096)


def gemma(name, **sizes):
    return decoder(name, **{"head_size": 32, "tied": True} | sizes).with_tensors(
        {} if name == "gemma" else post_norms()
    )


def gemma2():
    return gemma("gemma2").with_keys(WINDOW | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0})


def gemma3(layers=6):
    keys = WINDOW | {"rope.freq_base": 50.0, "rope.scaling.type": "linear", "rope.scaling.factor": 4.0}
    model = gemma("gemma3", layers=layers).with_tensors(qk_norms(32))
    return model.with_keys(keys, feature=False).with_keys({"rope.scaling.factor": 4.0} | WINDOW)


def gemma4(embedded=16, shared=2, local_base=100.0):
    keys = {
        "attention.sliding_window_pattern": [True, False, True, False],
        "attention.key_length_swa": 16,
        **({"rope.freq_base_swa": local_base} if local_base else {}),
        "embedding_length_per_layer_input": embedded,
        "final_logit_softcapping": 2.0,
    }
    model = gemma("gemma4", layers=4).with_keys(WINDOW | keys)
    model = model.with_keys({"attention.value_length_swa": 16, "rope.dimension_count_swa": 16}, feature=False)
    model = model.with_keys({"attention.shared_kv_layers": shared}, feature=bool(shared))
    tensors = {"rope_freqs.weight": Tensor((16,), values=[1.0] * 2 + [1e30] * 14)}
    tensors["blk.*.layer_output_scale.weight"] = Tensor((1,), 0.5, 0.1)
    sized = {}
    for layer, size in enumerate([16, 32, 16, 32]):
        sized |= {
            f"blk.{layer}.attn_q.weight": Tensor((4 * size, 64)),
            f"blk.{layer}.attn_k.weight": Tensor((2 * size, 64)),
            f"blk.{layer}.attn_v.weight": Tensor((2 * size, 64)) if shared or size == 16 else None,
            f"blk.{layer}.attn_output.weight": Tensor((64, 4 * size)),
            f"blk.{layer}.attn_q_norm.weight": Tensor((size,), 0.3, 0.05),
            f"blk.{layer}.attn_k_norm.weight": gain(size),
        }
    if embedded:
        sized |= {
            "per_layer_token_embd.weight": Tensor((VOCABULARY, 4 * embedded)),
            "per_layer_model_proj.weight": Tensor((4 * embedded, 64)),
            "per_layer_proj_norm.weight": gain(embedded),
            "blk.*.inp_gate.weight": Tensor((embedded, 64)),
            "blk.*.proj.weight": Tensor((64, embedded)),
            "blk.*.post_norm.weight": gain(64),
        }
    return model.with_tensors(tensors).with_tensors(sized, feature=False)


def gemma4_moe():
    tensors = {
        "blk.*.ffn_gate_inp.weight": Tensor((4, 64), deviation=1.0),
        "blk.*.ffn_gate_inp.scale": gain(64),
        "blk.*.ffn_gate_up_exps.weight": Tensor((4, 64, 64)),
        "blk.*.ffn_down_exps.weight": Tensor((4, 64, 32)),
        "blk.*.ffn_down_exps.scale": Tensor((4,), 1.0, 0.6),
        **{f"blk.*.{name}.weight": gain(64) for name in ("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")},
    }
    keys = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
    return gemma4(embedded=0, shared=0).with_keys(keys, feature=False).with_tensors(tensors)


def olmo2(layers=2):
    norms = qk_norms(64, 32) | post_norms() | without("attn_norm", "ffn_norm")
    return decoder("olmo2", layers=layers).with_tensors(norms | {"token_embd.weight": Tensor((VOCABULARY, 64), 0, 1)})


def qwen2moe():
    shared = {
        "blk.*.ffn_gate_inp_shexp.weight": Tensor((64,)),
        "blk.*.ffn_gate_shexp.weight": Tensor((32, 64)),
        "blk.*.ffn_up_shexp.weight": Tensor((32, 64)),
        "blk.*.ffn_down_shexp.weight": Tensor((64, 32)),
    }
    model = with_experts(decoder("qwen2moe"), count=8).with_keys({"expert_shared_feed_forward_length": 32}, False)
    return model.with_tensors(attention_biases() | shared)


def gpt_oss():
    tensors = attention_biases() | {
        "blk.*.attn_output.bias": bias(64),
        "blk.*.attn_sinks.weight": Tensor((4,), 2.0, 1.0),
        "blk.*.post_attention_norm.weight": Tensor((64,), 4.0, 0.5),  # large enough to reach the clamps
        "blk.*.ffn_gate_inp.bias": Tensor((4,), 0.0, 3.0),
        "blk.*.ffn_gate_exps.bias": Tensor((4, 96), 0.0, 2.0),
        "blk.*.ffn_up_exps.bias": Tensor((4, 96), 0.0, 2.0),
        "blk.*.ffn_down_exps.bias": bias(4, 64),
    }
    model = with_experts(decoder("gpt-oss")).with_keys(WINDOW | YARN).with_tensors(tensors | without("ffn_norm"))
    return model.with_tensors({"blk.*.ffn_down_exps.weight": Tensor((4, 64, 96), deviation=0.01)}, feature=False)


def adapter(model, *names, rank=4):
    tensors = {}
    for name in names:
        *experts, rows, columns = model.tensors[name].shape
        lookup = name == "token_embd.weight"
        tensors[f"{name}.lora_a"] = Tensor((rows, rank) if lookup else (*experts, rank, columns))
        tensors[f"{name}.lora_b"] = Tensor((*experts, columns if lookup else rows, rank), deviation=0.2)
    return Model(
        model.architecture, {}, tensors, {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 8.0}
    )


LLAMA = decoder("llama")
QWEN3 = decoder("qwen3", head_size=32).with_tensors(qk_norms(32))
WIDE = decoder("llama", width=256, hidden=256, layers=1, tied=True)
MIXTRAL = with_experts(LLAMA)

DENSE = {
    "llama": LLAMA,
    "mistral3": decoder("mistral3")
    .with_keys(YARN | {"rope.scaling.original_context_length": 8})
    .with_keys({"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.5}),
    "qwen2": decoder("qwen2").with_tensors(attention_biases()),
    "qwen3": QWEN3,
    "phi3": phi3(),
    "gemma": gemma("gemma"),
    "gemma2": gemma2(),
    "gemma3": gemma3(),
    "gemma4": gemma4(),
    "granite": decoder("granite").with_keys(
        {"embedding_scale": 6.0, "residual_scale": 0.4, "attention.scale": 0.6, "logit_scale": 3.0}
    ),
    "olmo2": olmo2(),
    "smollm3": decoder("smollm3", layers=4),
    "qwen2vl": decoder("qwen2vl").with_tensors(attention_biases()).with_keys({"rope.dimension_sections": [1, 0, 0, 3]}),
    "qwen3vl": decoder("qwen3vl").with_tensors(qk_norms(16)).with_keys({"rope.dimension_sections": [3, 0, 1, 0]}),
    **families.DENSE,
}
MIXTURES = {
    "mixtral": MIXTRAL,
    "qwen2moe": qwen2moe(),
    "qwen3moe": with_experts(decoder("qwen3moe").with_tensors(qk_norms(16))),
    "gpt-oss": gpt_oss(),
    "gemma4-moe": gemma4_moe(),
    **families.MIXTURES,
}
RECURRENT = {"qwen35": qwen35(), "qwen35-equal-heads": qwen35(key_heads=4), **families.RECURRENT}
ARCHITECTURES = DENSE | MIXTURES | RECURRENT  # they have every block between them
OTHERS = families.OTHERS

VARIANTS = {
    "llama-tied-odd-heads": decoder("llama", head_size=24, cached_heads=4, tied=True),
    "llama-biases": LLAMA.with_tensors(
        attention_biases()
        | {
            f"blk.*.{name}.bias": bias(rows)
            for name, rows in [("attn_output", 64), ("ffn_gate", 96), ("ffn_up", 96), ("ffn_down", 64)]
        }
    ),
    "llama-output-scales": LLAMA.with_tensors(
        {f"blk.*.{name}.scale": Tensor((1,), 2.0, 0.1) for name in ("attn_q", "ffn_up")}
    ),
    "rope-base": LLAMA.with_keys({"rope.freq_base": 30.0}),
    "rope-freqs": LLAMA.with_tensors(divisors("rope_freqs", 8, 6)),
    "rope-linear": LLAMA.with_keys({"rope.scaling.factor": 4.0}),
    "rope-yarn": LLAMA.with_keys(YARN),
    "rope-partial": phi3(rotated=8),
    "longrope-long": longrope(original=16),
    "longrope-short": longrope(original=4096),
    "granite-no-rope": DENSE["granite"].with_keys({"rope.scaling.finetuned": False}),
    "olmo3": olmo2(layers=4).with_keys(WINDOW | YARN),
    "gemma2-local-base": gemma2().with_keys({"rope.freq_base_swa": 5.0}),
    "gpt-oss-local-base": gpt_oss().with_keys({"rope.freq_base_swa": 5.0}),
    "gemma4-default-local-base": gemma4(local_base=None).with_keys({"rope.freq_base": 5.0, "rope.scaling.factor": 4.0}),
    "gemma2-27b-depth": gemma("gemma2", layers=46, hidden=8).with_tensors(
        {"blk.*.post_ffw_norm.weight": Tensor((64,), 0.05, 0)}, False
    ),
}

KINDS = [Type.F32, Type.F16, *gguf.quants._type_traits]
TYPES = {kind.name: WIDE.quantized(kind) for kind in [*KINDS, *NewType]} | {
    "mixed": WIDE.quantized(Type.Q6_K, Type.Q4_K, Type.Q5_1, Type.BF16, Type.Q4_0, Type.Q8_0, Type.Q5_K, Type.Q4_1),
    "experts-Q4_K": with_experts(WIDE, hidden=256).quantized(Type.Q4_K),
    "experts-MXFP4": with_experts(WIDE, hidden=256).quantized(Type.MXFP4),
}

_ADAPTED = {
    "lora-llama": (
        LLAMA.quantized(Type.Q4_0),
        "token_embd",
        "output",
        "blk.0.attn_q",
        "blk.0.attn_k",
        "blk.1.ffn_down",
    ),
    "lora-phi3": (DENSE["phi3"], "blk.0.attn_qkv", "blk.1.ffn_up"),
    "lora-mixtral": (MIXTRAL, "blk.0.ffn_up_exps", "blk.1.ffn_down_exps"),
}
ADAPTERS = {case: adapter(base, *(f"{name}.weight" for name in names)) for case, (base, *names) in _ADAPTED.items()}
CASES = ARCHITECTURES | VARIANTS | TYPES | {case: base for case, (base, *_) in _ADAPTED.items()}
EVERY_CASE = CASES | OTHERS
