"""The tiny models that read pictures, and whose results llama.cpp has recorded."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tests.helpers import cases
from tests.helpers.tiny import MERGES, Model, Tensor, bias, decoder, gain, seeded, vocabulary_keys

RECORDING = Path(__file__).parents[1] / "data" / "llama_cpp_pictures.npz"
WIDTH = 32  # of the towers
BEFORE, BETWEEN, AFTER = cases.TOKENS[:5], cases.TOKENS[5:7], cases.TOKENS[7:12]


def picture(name, size):
    """Smooth enough to survive resizing, and different in every patch."""
    coarse = seeded(name).randint(0, 256, (size[1] // 2 + 1, size[0] // 2 + 1, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BILINEAR)


class Case(NamedTuple):
    model: Model
    projector: Model
    sizes: tuple  # of two pictures, which neither ggmlc nor llama.cpp resizes

    def write(self, folder):
        return self.model.write(folder / "model.gguf"), self.projector.write(folder / "mmproj.gguf")

    @property
    def pictures(self):
        return [picture(f"picture {index}", size) for index, size in enumerate(self.sizes)]

    @property
    def parts(self):
        first, second = self.pictures
        return [BEFORE, first, BETWEEN, second, AFTER]


def sampled(vectors):
    """A few tokens from all over a picture, with a few numbers from each part of their vectors."""
    return vectors[:: 1 + len(vectors) // 24, ::4]


def recorded(name, what):
    with np.load(RECORDING) as results:
        return results[f"{name} {what}"]


def with_specials(model, *specials):
    """They take the place of the last merged tokens."""
    keys, places = vocabulary_keys(), slice(256 + len(MERGES) - len(specials), 256 + len(MERGES))
    keys["tokenizer.ggml.tokens"][places], keys["tokenizer.ggml.token_type"][places] = specials, [3] * len(specials)
    return model.with_general(keys | {"tokenizer.ggml.merges": MERGES[: len(MERGES) - len(specials)]})


def _linear(name, rows, columns, biased=True, deviation=None):
    return {f"{name}.weight": Tensor((rows, columns), deviation=deviation)} | (
        {f"{name}.bias": bias(rows)} if biased else {}
    )


def _norms(*names, width=WIDTH, biased=True):
    return {f"{name}.weight": gain(width) for name in names} | {f"{name}.bias": bias(width) for name in names if biased}


def _tower(kind, keys, tensors, layers=2, side=32, patch=4, out=64):
    sizes = {"embedding_length": WIDTH, "feed_forward_length": 48, "block_count": layers, "projection_dim": out}
    sizes |= {"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-5, "image_size": side, "patch_size": patch}
    sizes |= {"image_mean": [0.48, 0.3, 0.6], "image_std": [0.27, 0.4, 0.2]}
    keys = {"projector_type": kind, "has_vision_encoder": True} | {f"vision.{k}": v for k, v in sizes.items()} | keys
    named = {name.replace("*", str(layer)): tensor for name, tensor in tensors.items() for layer in range(layers or 1)}
    return Model("clip", keys, named, {"general.type": "mmproj"})


def _layer(biased=True, gated=False, up="ffn_up", down="ffn_down", deviation=0.3):
    tensors = _linear(f"v.blk.*.{up}", 48, WIDTH, biased) | _linear(f"v.blk.*.{down}", WIDTH, 48, biased)
    for name in "qkv":
        tensors |= _linear(f"v.blk.*.attn_{name}", WIDTH, WIDTH, biased, deviation)
    return (
        tensors
        | _linear("v.blk.*.attn_out", WIDTH, WIDTH, biased)
        | (_linear("v.blk.*.ffn_gate", 48, WIDTH, biased) if gated else {})
    )


def _kernel(patch=4):
    return Tensor((WIDTH, 3, patch, patch), deviation=0.15)


def _siglip(**names):
    tensors = {
        "v.patch_embd.weight": _kernel(),
        "v.patch_embd.bias": bias(WIDTH),
        "v.position_embd.weight": bias(64, WIDTH),
    }
    return tensors | _layer(**names) | _norms("v.blk.*.ln1", "v.blk.*.ln2", "v.post_ln")


def gemma3():
    head = {"mm.soft_emb_norm.weight": gain(WIDTH), "mm.input_projection.weight": Tensor((WIDTH, 64), deviation=0.3)}
    tower = _tower("gemma3", {"use_gelu": True, "vision.projector.scale_factor": 2}, _siglip() | head)
    return Case(with_specials(cases.DENSE["gemma3"], "<start_of_image>", "<end_of_image>"), tower, [(32, 32)] * 2)


def idefics3():
    keys = {"use_gelu": True, "vision.projector.scale_factor": 2, "vision.preproc_image_size": 32}
    tower = _tower("idefics3", keys, _siglip() | _linear("mm.model.fc", 64, 4 * WIDTH, False))
    model = with_specials(cases.LLAMA, "<fake_token_around_image>", "<global-img>", "<image>")
    return Case(model, tower, [(32, 32)] * 2)


def llava():
    """Its feed-forward tensors have each other's names, as in all of LLaVA's own files."""
    tensors = {"v.patch_embd.weight": _kernel(), "v.class_embd": bias(WIDTH), "v.position_embd.weight": bias(17, WIDTH)}
    tensors |= _layer(up="ffn_down", down="ffn_up") | _norms("v.blk.*.ln1", "v.blk.*.ln2", "v.pre_ln")
    tensors |= _linear("mm.0", 64, WIDTH) | _linear("mm.2", 64, 64)
    return Case(cases.LLAMA, _tower("mlp", {"use_gelu": False}, tensors, layers=3, side=16), [(16, 16)] * 2)


_UNSCALED = {"vision.image_mean": [0.0] * 3, "vision.image_std": [1.0] * 3}
_GEMMA4_SIZES = [(120, 84), (60, 168)]  # each has the 280 tokens that the model's processor aims for


def _gemma4_head(out=64):
    return {"v.position_embd.weight": bias(2, 900, WIDTH)} | _linear("mm.input_projection", out, WIDTH, False)


def gemma4(model=cases.DENSE["gemma4"], out=64):
    tensors = {"v.patch_embd.weight": _kernel(2), "v.std_bias": Tensor((WIDTH,), 0, 3), "v.std_scale": gain(WIDTH)}
    tensors |= _layer(biased=False, gated=True) | _gemma4_head(out)
    tensors |= _norms(*(f"v.blk.*.{name}" for name in ("ln1", "ln2", "attn_post_norm", "ffn_post_norm")), biased=False)
    tensors |= {f"v.blk.*.attn_{name}_norm.weight": Tensor((16,), 0.8, 0.2) for name in "qk"}
    limits = {
        "attn_q.input_min": -0.3,
        "attn_q.output_max": 0.4,
        "ffn_down.input_max": 0.2,
        "ffn_down.output_min": -0.1,
    }
    tensors |= {f"v.blk.*.{name}": Tensor((1,), values=[limit]) for name, limit in limits.items()}
    tower = _tower("gemma4v", _UNSCALED, tensors, patch=2, out=out)
    return Case(with_specials(model, "<|image>", "<image|>"), tower, _GEMMA4_SIZES)


def gemma4_causal():
    """As wide as E2B, by which llama.cpp knows that it reads pictures causally."""
    model = cases.gemma4(embedded=0)
    tensors = {
        name: replace(
            tensor,
            shape=(1536, *tensor.shape[1:])
            if "attn_output" in name or "ffn_down" in name
            else (*tensor.shape[:-1], 1536),
        )
        for name, tensor in model.tensors.items()
        if tensor and 64 in tensor.shape
    }
    return gemma4(model.with_keys({"embedding_length": 1536}).with_tensors(tensors), out=1536)


def gemma4_unified():
    tensors = _linear("v.patch_embd", WIDTH, 108) | _norms("v.patch_norm.1", width=108) | _gemma4_head()
    tower = _tower("gemma4uv", _UNSCALED, tensors | _norms("v.patch_norm.2", "v.patch_norm.3"), layers=0, patch=2)
    return Case(with_specials(cases.gemma4(embedded=0), "<|image>", "<image|>"), tower, _GEMMA4_SIZES)


def _qwen(kind, model, keys, tensors, sizes=((40, 24), (24, 56))):
    tensors |= {"v.patch_embd.weight": _kernel(), "v.patch_embd.weight.1": _kernel()}
    tensors |= _linear("mm.0", 4 * WIDTH, 4 * WIDTH) | _linear("mm.2", 64, 4 * WIDTH)
    model = with_specials(model, "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
    return Case(model.with_keys({"rope.freq_base": 20.0}), _tower(kind, keys, tensors), sizes)


def qwen2_5():
    tensors = _layer(gated=True) | _norms("v.blk.*.ln1", "v.blk.*.ln2", "v.post_ln", biased=False)
    model = cases.DENSE["qwen2vl"].with_keys({"rope.dimension_sections": [2, 3, 3, 0]})
    sizes = (40, 24), (136, 120)  # the second has four windows, three of them cut short
    return _qwen("qwen2.5vl_merger", model, {"use_silu": True, "vision.n_wa_pattern": 2}, tensors, sizes)


def qwen3(model, deepstack):
    tensors = {
        name: tensor
        for name, tensor in _siglip().items()
        if not name.startswith(tuple(f"v.blk.*.attn_{x}" for x in "qkv"))
    }
    tensors |= _linear("v.blk.*.attn_qkv", 3 * WIDTH, WIDTH, deviation=0.3)
    if deepstack:
        tensors |= _norms("v.deepstack.*.norm", width=4 * WIDTH)
        tensors |= _linear("v.deepstack.*.fc1", 4 * WIDTH, 4 * WIDTH) | _linear("v.deepstack.*.fc2", 64, 4 * WIDTH)
    return _qwen("qwen3vl_merger", model, {"use_gelu": True}, tensors)


_QWEN3 = decoder("qwen3vl", layers=3).with_tensors(cases.qk_norms(16))
CASES = {
    "gemma3": gemma3(),
    "gemma4": gemma4(),
    "gemma4-causal": gemma4_causal(),
    "gemma4-unified": gemma4_unified(),
    "qwen2.5-vl": qwen2_5(),
    "qwen3-vl": qwen3(_QWEN3.with_keys({"rope.dimension_sections": [3, 3, 2, 0], "n_deepstack_layers": 2}), True),
    "qwen3.5": qwen3(cases.RECURRENT["qwen35"], False),
    "llava": llava(),
    "smolvlm": idefics3(),
}
