"""A model's hyperparameters, read from its keys with llama.cpp's defaults."""

from dataclasses import dataclass

import numpy as np

from ggmlc.frontends.gguf.metadata import Metadata
from ggmlc.frontends.gguf.model_file import ModelFile
from ggmlc.frontends.models.architectures import ARCHITECTURES, Architecture, Scales, Sizes
from ggmlc.support.errors import GgmlcError, UnsupportedModelError, quoted

MAX_LAYERS = 512
MAX_HEAD_SIZE = 4096
MAX_SIZE = 1 << 24

# Keys that converters write and llama.cpp's graph for a language model does not depend on, unless we read them.
_INERT_KEYS = {
    "attention.layer_norm_epsilon",
    "attention.rope_pattern",
    "attention.sliding_window",
    "attention.sliding_window_pattern",
    "deepstack_mapping",
    "expert_feed_forward_length",
    "expert_group_used_count",
    "expert_shared_feed_forward_length",
    "expert_used_count",
    "n_deepstack_layers",
    "rope.freq_base_swa",
    "rope.scaling.finetuned",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_ext_factor",
    "rope.scaling.yarn_log_multiplier",
    "rope.scaling.yarn_truncate",
    "ssm.conv_kernel",
    "ssm.group_count",
    "ssm.inner_size",
    "ssm.state_size",
    "ssm.time_step_rank",
    "tensor_data_layout",
    "vocab_size",
}


@dataclass(frozen=True)
class LayerConfig:
    index: int
    heads: int
    cached_heads: int
    head_size: int
    hidden: int
    window: int | None
    recurrent: bool
    cache_owner: int  # the layer whose keys and values this one attends to


@dataclass(frozen=True)
class Config:
    name: str
    architecture: Architecture
    keys: Metadata  # those of this architecture
    width: int
    trained_context: int
    epsilon: float
    scales: Scales
    layers: tuple[LayerConfig, ...]
    skipped_layers: range  # they predict further tokens for speculation, and are no part of the model's answer


def size(keys: Metadata, key: str, default: int | None = None, *, least: int = 1, most: int = MAX_SIZE) -> int:
    value = keys.integer(key, default)
    if not least <= value <= most:
        raise keys.invalid(key, f"between {least} and {most:,}, not {value:,}")
    return value


def per_layer(keys: Metadata, key: str, layers: int, default: list[int] | None = None, *, least: int = 1) -> list[int]:
    """A key that holds one value for all layers, or a list with one for each."""
    value = keys.get(key)
    if value is None and default is not None:
        return default
    if not isinstance(value, np.ndarray):
        return [size(keys, key, least=least)] * layers
    if len(value) < layers or value.dtype.kind == "f" or not least <= value.min() <= value.max() <= MAX_SIZE:
        raise keys.invalid(key, f"a list of {layers} sizes")
    return [int(item) for item in value[:layers]]


def architecture_name(file: ModelFile) -> str:
    """The architecture of a file that is a language model of a kind we know."""
    name, kind = file.metadata.text("general.architecture"), file.metadata.text("general.type", "model")
    if kind == "adapter":
        raise GgmlcError(f"{file.name} is a LoRA adapter, not a model.", "Give its base model, and this with --lora.")
    if kind == "mmproj" or name == "clip":
        raise GgmlcError(f"{file.name} is a vision projector.", "Give the language model that it was published with.")
    if not file.tensors:
        raise GgmlcError(f"{file.name} holds only a vocabulary, and no weights.", "Give the file of the whole model.")
    if name not in ARCHITECTURES:
        raise UnsupportedModelError(
            f"The architecture {quoted(name)} is not supported.", f"Choose a model of: {', '.join(ARCHITECTURES)}."
        )
    return name


def read_config(file: ModelFile) -> Config:
    name = architecture_name(file)
    architecture, keys = ARCHITECTURES[name], file.metadata.under(name)
    if not keys.flag("attention.causal", True) or keys.integer("pooling_type", 0) > 0:
        raise UnsupportedModelError(f"{file.name} is an embedding or ranking model, and generates no text.")
    if any(key.startswith("prism.hadamard.") for key in file.metadata.values):
        raise UnsupportedModelError(f"{file.name} has Hadamard-rotated weights, which are not supported.")
    if keys.integer("expert_group_count", 0) > 1:
        raise UnsupportedModelError(f"{file.name} routes to groups of experts, which is not supported.")
    width = size(keys, "embedding_length")
    blocks = size(keys, "block_count", most=MAX_LAYERS)
    count = blocks - size(keys, "nextn_predict_layers", 0, least=0, most=blocks - 1)
    layers = _read_layers(architecture, keys, width, count)
    if (epsilon := keys.number("attention.layer_norm_rms_epsilon")) < 0:
        raise keys.invalid("attention.layer_norm_rms_epsilon", "positive")
    return Config(
        name,
        architecture,
        keys,
        width,
        size(keys, "context_length"),
        epsilon,
        architecture.scales(keys, Sizes(width, count, layers[0].heads, layers[0].head_size)),
        layers,
        range(count, blocks),
    )


def require_keys_read(config: Config) -> None:
    if unread := [key for key in config.keys.unread() if key not in _INERT_KEYS]:
        listed = ", ".join(quoted(config.keys.prefix + key) for key in unread[:5])
        raise UnsupportedModelError(f"The model sets {listed}, which may change its answers and is not supported.")


def _read_layers(architecture: Architecture, keys: Metadata, width: int, count: int) -> tuple[LayerConfig, ...]:
    heads = per_layer(keys, "attention.head_count", count)
    cached_heads = per_layer(keys, "attention.head_count_kv", count, heads)
    if any(total % cached for total, cached in zip(heads, cached_heads, strict=True)):
        raise keys.invalid("attention.head_count_kv", "a divisor of the head count")
    hidden = per_layer(keys, "feed_forward_length", count, [0] * count, least=0)
    windows = _read_windows(architecture, keys, count)
    full_size = _head_size(keys, "", width // heads[0])
    windowed_size = _head_size(keys, "_swa", full_size)
    recurrent = _read_recurrent(keys, count) if architecture.recurrent else [0] * count
    shared = (
        size(keys, "attention.shared_kv_layers", 0, least=0, most=max(count - 2, 0))
        if architecture.shares_layers
        else 0
    )
    owners = [i if i < count - shared else count - shared - (2 if windows[i] else 1) for i in range(count)]
    if any((windows[i], cached_heads[i]) != (windows[owner], cached_heads[owner]) for i, owner in enumerate(owners)):
        raise keys.invalid("attention.shared_kv_layers", "a count that leaves a sliding and then a full layer to share")
    return tuple(
        LayerConfig(
            i,
            heads[i],
            cached_heads[i],
            windowed_size if windows[i] else full_size,
            hidden[i],
            windows[i],
            bool(recurrent[i]),
            owners[i],
        )
        for i in range(count)
    )


def _head_size(keys: Metadata, suffix: str, default: int) -> int:
    key_size = size(keys, f"attention.key_length{suffix}", default, most=MAX_HEAD_SIZE)
    if keys.integer(f"attention.value_length{suffix}", key_size) != key_size:
        raise UnsupportedModelError("The model's keys and values differ in size, which is not supported.")
    return key_size


def _read_windows(architecture: Architecture, keys: Metadata, count: int) -> list[int | None]:
    window, pattern_key = architecture.window, "attention.sliding_window_pattern"
    if window is None or not (length := size(keys, "attention.sliding_window", window.size, least=0)):
        return [None] * count
    if isinstance(keys.get(pattern_key), np.ndarray):
        return [length if slides else None for slides in per_layer(keys, pattern_key, count, least=0)]
    period = size(keys, pattern_key, window.period, least=0)
    return [length if period == 0 or (layer + 1) % period else None for layer in range(count)]


def _read_recurrent(keys: Metadata, count: int) -> list[int]:
    period = size(keys, "full_attention_interval", 4)
    return per_layer(keys, "attention.recurrent_layers", count, [(i + 1) % period for i in range(count)], least=0)
