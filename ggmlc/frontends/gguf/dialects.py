"""Brings the files that Ollama and other converters write to the spellings of llama.cpp's own."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from ggmlc.frontends.gguf.metadata import Metadata, Value
from ggmlc.frontends.gguf.model_file import ModelFile
from ggmlc.support.errors import GgmlcError, UnsupportedModelError, quoted
from ggmlc.support.strings import Strings

# No file has this key. It says that YaRN's betas apply, which llama.cpp assumes for only some architectures.
TUNED_YARN = "rope.scaling.yarn_tuned"
ONLY_TEXT = "The file's tensors for pictures or sound were left out. The artefact reads only text."

_ARCHITECTURES = {
    "gptoss": "gpt-oss",
    "olmo3": "olmo2",
    "qwen25vl": "qwen2vl",
    "glmocr": "glm4",
    "glm4moelite": "deepseek2",
    "nemotron_h_omni": "nemotron_h_moe",
}
_KEYS = {
    "attention.head_dim": "attention.key_length",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "rope.mrope_section": "rope.dimension_sections",
    "mrope_sections": "rope.dimension_sections",
}
# Ollama writes these values where a model has no such setting.
_UNSET: dict[str, tuple[object, ...]] = {
    "rope.scaling.type": ("", "default", "mrope"),
    "rope.scaling.yarn_beta_fast": (0,),
    "rope.scaling.yarn_beta_slow": (0,),
    "rope.scaling.mscale": (1,),
    "rope.scaling.extrapolation_factor": (1,),
    "rope.freq_scale": (1,),
}
_KEYS_OF_OTHER_PARTS = re.compile(
    r"(vision|audio|mm)\.|(image|video|vision|audio|sound)_\w*(_id|_index)$|spatial_merge_size$"
    r"|max_position_embeddings$|rope\.mrope_interleaved$|normalize_embeddings$"
)
_TENSORS_OF_OTHER_PARTS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
_TENSORS = {
    r"\.attn_out\.": ".attn_output.",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.ssm_dt$": ".ssm_dt.bias",
    r"\.post_attn_norm\.": ".post_attention_norm.",
    r"\.post_ffn_norm\.": ".post_ffw_norm.",
    r"\.ffn_latent_in\.": ".ffn_latent_down.",
    r"\.ffn_latent_out\.": ".ffn_latent_up.",
    r"\.ffn_gate_inp\.per_expert_scale$": ".ffn_down_exps.scale",
}
_TENSORS_OF = {
    "gpt-oss": {r"\.ffn_norm\.": ".post_attention_norm."},
    **{name: {r"^output_norm\.": "token_embd_norm."} for name in ("lfm2", "lfm2moe")},
}
_PER_TOKEN = [f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")]


class _Draft:
    """A file's keys while they are translated. `own` has those of its architecture, without their prefix."""

    def __init__(self, file: ModelFile, name: str) -> None:
        values, prefix = file.metadata.values, f"{name}."
        self.file, self.name, self.notes = file, name, list[str]()
        self.own = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
        self.others = {key: value for key, value in values.items() if not key.startswith(prefix)}
        self.as_written = Metadata(values, prefix)
        self.has_other_parts = any(tensor.startswith(_TENSORS_OF_OTHER_PARTS) for tensor in file.tensors)

    def assume(self, defaults: Mapping[str, Value]) -> None:
        self.own = {**defaults, **self.own}


def standardized(file: ModelFile) -> tuple[ModelFile, list[str]]:
    """The file as llama.cpp's converter would have written it, and what the user should know of that."""
    if not isinstance(name := file.metadata.get("general.architecture"), str):
        return file, []
    draft, architecture = _Draft(file, name), _ARCHITECTURES.get(name, name)
    _translate_keys(draft)
    _REPAIRS.get(architecture, lambda draft: None)(draft)
    values = draft.others | {f"{architecture}.{key}": value for key, value in draft.own.items()}
    renames = [(re.compile(old), new) for old, new in (_TENSORS | _TENSORS_OF.get(architecture, {})).items()]
    tensors = {}
    for tensor, info in file.tensors.items():
        if not tensor.startswith(_TENSORS_OF_OTHER_PARTS):
            renamed = next((old.sub(new, tensor) for old, new in renames if old.search(tensor)), tensor)
            tensors[tensor if renamed in file.tensors else renamed] = info
    if any(tensor.startswith(("v.", "a.")) for tensor in file.tensors) and tensors:
        draft.notes.append(ONLY_TEXT)
    metadata = Metadata(values | {"general.architecture": architecture})
    return replace(file, metadata=metadata, tensors=tensors or file.tensors), draft.notes


def without_keys(file: ModelFile, keys: list[str]) -> ModelFile:
    """`--ignore-key`. A key may be given without its architecture's prefix."""
    values, prefix = dict(file.metadata.values), f"{file.metadata.text('general.architecture', '')}."
    for key in dict.fromkeys(key.strip(" '\"") for key in keys):
        if not (found := {key, prefix + key} & file.metadata.values.keys()):
            raise GgmlcError(f"{file.name} has no key {quoted(key)}.", "Check the spelling of --ignore-key.")
        values = {name: value for name, value in values.items() if name not in found}
    return replace(file, metadata=Metadata(values))


def _translate_keys(draft: _Draft) -> None:
    own = {key: value for key, value in draft.own.items() if not _KEYS_OF_OTHER_PARTS.match(key)}
    if "rope.scaling.beta_fast" in own and own.get("rope.scaling.type") == "yarn":
        own[TUNED_YARN] = True
    if "attention.head_dim" in own:
        own.setdefault("attention.value_length", own["attention.head_dim"])
    for theirs in [key for key in _KEYS if key in own]:
        own.setdefault(_KEYS[theirs], own.pop(theirs))
    if isinstance(sections := own.get("rope.dimension_sections"), np.ndarray) and len(sections) == 3:
        own["rope.dimension_sections"] = np.append(sections, 0)
    draft.own = {
        key: value for key, value in own.items() if isinstance(value, np.ndarray) or value not in _UNSET.get(key, ())
    }


def _llama(draft: _Draft) -> None:
    """`ollama create` takes the rotary span from the width, which is wrong where the heads have another size."""
    if "attention.head_dim" in draft.as_written:
        draft.own["rope.dimension_count"] = draft.own["attention.key_length"]


def _gemma3(draft: _Draft) -> None:
    """Ollama's early files leave out what its engine assumed."""
    written = draft.as_written
    marks = ("mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base")
    padded = "tokenizer.ggml.add_padding_token" in draft.others
    if not (draft.has_other_parts or padded or any(map(written.__contains__, marks))):
        return
    draft.assume({"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6})
    layers = written.integer("block_count")
    if layers in (34, 48, 62):  # the 4B, 12B and 27B models
        draft.assume({"rope.scaling.factor": 8.0})
    if layers == 26 and draft.own.pop("final_logit_softcapping", 0):
        draft.notes.append("The file gives Gemma 3 1B a soft cap that it was not trained with, so that was left out.")
    if (table := draft.file.tensors.get("token_embd.weight")) is not None:
        for key in _PER_TOKEN:  # the last tokens stand for pictures, and have no embedding
            if isinstance(items := draft.others.get(key), Strings):
                draft.others[key] = items.take(slice(table.shape[0]))


def _gpt_oss(draft: _Draft) -> None:
    if draft.name != "gptoss":
        return
    if "blk.0.ffn_gate_up_exps.weight" in draft.file.tensors:
        raise UnsupportedModelError(
            f"{draft.file.name} has the layout of Ollama's first gpt-oss, which Ollama has since replaced.",
            "Run `ollama pull` for it again.",
        )
    draft.assume({"rope.scaling.type": "yarn"})


def _qwen3vl(draft: _Draft) -> None:
    draft.assume({"rope.dimension_sections": np.array([24, 20, 20, 0])})


def _delta_hybrid(draft: _Draft) -> None:
    """Ollama marks the recurrent layers by giving them no heads of keys."""
    if isinstance(heads := draft.own.get("attention.head_count_kv"), np.ndarray) and not heads.all():
        draft.assume({"attention.recurrent_layers": heads == 0})


def _deepseek2(draft: _Draft) -> None:
    """Ollama's glm4moelite has the two pairs of head sizes the other way round."""
    if draft.name == "glm4moelite":
        size = draft.as_written.size("attention.key_length")
        draft.own |= {"attention.key_length_mla": size, "attention.value_length_mla": size}


def _glm4(draft: _Draft) -> None:
    if draft.name == "glmocr":
        draft.others["tokenizer.ggml.pre"] = "chatglm-bpe"


_REPAIRS: dict[str, Callable[[_Draft], None]] = {
    "llama": _llama,
    "gemma3": _gemma3,
    "gpt-oss": _gpt_oss,
    "qwen3vl": _qwen3vl,
    "qwen3vlmoe": _qwen3vl,
    "qwen35": _delta_hybrid,
    "qwen35moe": _delta_hybrid,
    "qwen3next": _delta_hybrid,
    "deepseek2": _deepseek2,
    "glm4": _glm4,
}
