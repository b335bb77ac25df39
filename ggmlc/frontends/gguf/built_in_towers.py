"""Ollama keeps a vision tower in its model's own file. This reads that tower as llama.cpp's projector file has it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ggmlc.frontends.gguf.metadata import Metadata, Value
from ggmlc.frontends.gguf.model_file import ModelFile


class _Dialect(NamedTuple):
    projector: str
    activation: str
    mean: tuple[float, float, float]  # this and the rest hold unless the file says otherwise
    deviation: tuple[float, float, float]


_HALVES = (0.5, 0.5, 0.5)
_CLIP_MEAN, _CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_DIALECTS = {
    "gemma3": _Dialect("gemma3", "gelu", _HALVES, _HALVES),
    "gemma4": _Dialect("gemma4v", "gelu", (0, 0, 0), (1, 1, 1)),
    "qwen25vl": _Dialect("qwen2.5vl_merger", "silu", _CLIP_MEAN, _CLIP_DEVIATION),
    **dict.fromkeys(
        ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), _Dialect("qwen3vl_merger", "gelu", _HALVES, _HALVES)
    ),
}
_EPSILON, _FULL_ATTENTION_PERIOD = 1e-6, 8
_TENSORS = {
    r"^v\.patch_(embedding|embed|embd_0)\.": "v.patch_embd.",
    r"^v\.patch_embd_1\.weight": "v.patch_embd.weight.1",
    r"^v\.(position_embedding|pos_embed)\.": "v.position_embd.",
    r"^v\.(post_layernorm|merger\.norm|merger\.ln_q)\.": "v.post_ln.",
    r"^v\.merger\.(linear_fc1|mlp\.0)\.": "mm.0.",
    r"^v\.merger\.(linear_fc2|mlp\.2)\.": "mm.2.",
    r"^mm\.mm_": "mm.",
    r"\.(layer_)?norm([12])\.": r".ln\2.",
    r"\.mlp\.(linear_)?fc1\.": ".ffn_up.",
    r"\.mlp\.(linear_)?fc2\.": ".ffn_down.",
    r"\.linear_fc": ".fc",
}


def has_tower(file: ModelFile) -> bool:
    """Whether it has one that ggmlc can read."""
    return file.metadata.text("general.architecture", "") in _DIALECTS and any(
        name.startswith("v.") for name in file.tensors
    )


def as_projector(file: ModelFile) -> ModelFile:
    """A file without such a tower stays as it is."""
    if not has_tower(file):
        return file
    architecture = file.metadata.text("general.architecture")
    dialect, own = _DIALECTS[architecture], file.metadata.under(f"{architecture}.vision")
    full = own.array("fullatt_block_indexes").tolist() if "fullatt_block_indexes" in own else []
    keys: dict[str, Value] = {
        "attention.layer_norm_epsilon": _EPSILON,
        "image_mean": np.array(dialect.mean),
        "image_std": np.array(dialect.deviation),
        "n_wa_pattern": full[0] + 1 if full else _FULL_ATTENTION_PERIOD,
    }
    keys |= {key.removeprefix(own.prefix): value for key, value in own.values.items() if key.startswith(own.prefix)}
    values: dict[str, Value] = {f"clip.vision.{key}": value for key, value in keys.items()}
    values |= {
        "general.architecture": "clip",
        "clip.projector_type": dialect.projector,
        f"clip.use_{dialect.activation}": True,
    }

    # Ollama numbers the deepstack's mergers in turn, and llama.cpp by the layer that each follows.
    layers = own.array("deepstack_visual_indexes").tolist() if "deepstack_visual_indexes" in own else []
    renames = {rf"^v\.deepstack_merger\.{index}\.": f"v.deepstack.{layer}." for index, layer in enumerate(layers)}
    tensors = {
        _renamed(name, renames | _TENSORS): info
        for name, info in file.tensors.items()
        if name.startswith(("v.", "mm."))
    }
    return replace(file, metadata=Metadata(values), tensors=tensors)


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    for old, new in renames.items():
        name = re.sub(old, new, name)
    return name
